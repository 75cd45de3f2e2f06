import os
import warnings

import pytest
import torch

import meshtwin as ttnn


def pytest_configure(config):
    """Parallel workers, and the processes that they start, keep two threads, so that kernels are still shared out.

    An idle thread must sleep: by default it spins, on a core that another worker needs.
    """
    if config.getoption("numprocesses", None):
        for name, value in {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_NUM_THREADS": "1"}.items():
            os.environ.setdefault(name, value)


@pytest.fixture(autouse=True)
def seeded_and_strict():
    """A test that expects a hazard says so."""
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("error", ttnn.HazardWarning)
        yield


@pytest.fixture
def open_mesh():
    opened = []

    def open_one(rows, columns, fabric="FABRIC_1D", **options):
        ttnn.set_fabric_config(ttnn.FabricConfig[fabric])
        opened.append(ttnn.open_mesh_device(ttnn.MeshShape(rows, columns), **options))
        return opened[-1]

    yield open_one
    for mesh in opened:
        ttnn.close_mesh_device(mesh)
    ttnn.set_fabric_config(ttnn.FabricConfig.DISABLED)


@pytest.fixture
def chip(open_mesh):
    return open_mesh(1, 1)


@pytest.fixture
def ring(open_mesh):
    return open_mesh(1, 8)


@pytest.fixture
def galaxy(open_mesh):
    return open_mesh(8, 4)
