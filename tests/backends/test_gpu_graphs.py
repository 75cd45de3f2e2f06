"""A trace on the cuda back end is one graph, as a stand-in for the driver sees it."""

import runpy
from unittest import mock

import numpy as np
import pytest
import torch

import meshtwin as ttnn
from examples import declarations
from gpu_driver import Driver
from helpers import PROGRAMS, ROOT, captured, output_of, put, python
from ideals import first_trial
from primitive_cases import CASES
from transformer import random_transformer

pytest.importorskip("triton")
gpu_code = runpy.run_path(str(ROOT / "benchmarks" / "gpu_code.py"))
OPS = declarations(any_ring=True)
WITH_PYTORCH = "sparse_matmul", "topk"  # whose graphs hold its kernels too


@pytest.fixture
def gpu():
    backend = gpu_code["Compiling"](90, gpu_code["BEST"])
    vars(backend).update(resident_programs=264, _chains_work=True)
    return backend


@pytest.mark.parametrize("users", [1, 32])
@pytest.mark.parametrize("shape", [(1, 1), (1, 8), (8, 4)])
def test_a_token_is_one_graph_with_few_launches_for_each_layer(open_mesh, gpu, shape, users):
    def a_warm_replay(layers):
        model, counts = random_transformer(open_mesh(*shape), 8, 8, layers, users=users), []

        def counted(mesh, trace, replay=ttnn.execute_trace):
            counts.append(driver.counted(lambda: replay(mesh, trace, blocking=False)))

        for position in range(3):
            model.decode([1] * users, [position] * users)
        with (
            mock.patch.object(ttnn.backends, "load", return_value=gpu),
            mock.patch.object(ttnn, "execute_trace", counted),
            Driver(gpu, computes=False).installed() as driver,
        ):
            for position in range(3, 7):
                model.decode([1] * users, [position] * users)
        return counts[-1]

    one, two = a_warm_replay(1), a_warm_replay(2)
    assert 10 < two.pop("in graphs") - one.pop("in graphs") <= 30
    assert one == two == {"graphs": 1, "launches": 1}  # which puts the findings aside


@pytest.mark.filterwarnings("ignore::meshtwin.UnverifiedWarning")
@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.slow] * (x not in WITH_PYTORCH)) for x in OPS])
def test_each_op_is_captured_without_an_upload_or_a_wait(open_mesh, gpu, name):
    trial = first_trial(OPS[name], open_mesh)
    mesh = trial.mesh
    with mock.patch.object(ttnn.backends, "load", return_value=gpu), Driver(gpu, computes=False).installed() as driver:
        captured(mesh, trial.run)
        for _ in range(4):
            ttnn.synchronize_device(mesh)
            counts = driver.counted(lambda: ttnn.execute_trace(mesh, *mesh.traces, blocking=False))
    assert counts.keys() <= {"graphs", "in graphs", "launches"} and counts.get("graphs", 0) <= 1


def test_the_profile_names_the_matmul_that_ran(chip, gpu):
    x, w = put(chip, torch.ones(1, 32)), put(chip, torch.ones(32, 32))
    driver = Driver(gpu, computes=False)
    with mock.patch.object(ttnn.backends, "load", return_value=gpu), driver.installed(), ttnn.profile() as profile:
        ttnn.relu(x @ w) @ (w @ w)
    assert [each.kernel for each in profile.ops] == ["one-row", "", "tensor-cores-denormal", "one-row"]
    assert "matmul (one-row)" in profile.table()


def test_a_chain_compiles_with_a_wait_between_its_passes(gpu):
    with mock.patch.multiple(torch.cuda, CUDAGraph=mock.DEFAULT, graph=mock.DEFAULT):
        with mock.patch.object(gpu, "is_asynchronous", True):
            graphs = gpu.sequence()
        CASES["scratch"](graphs, np.random.default_rng(0))
        CASES["copies"](graphs, np.random.default_rng(0))
        graphs.play(0)
    (kernel,) = {each.hash: each for each in gpu.kernels}.values()
    assert "acq_rel" in kernel.asm["ptx"] and "ld.global.nc" not in kernel.asm["ptx"]


def test_graphs_give_the_bits_of_cpu_in_the_interpreter():
    printed = output_of(python(PROGRAMS / "gpu_graph.py", env={"TRITON_INTERPRET": "1"}))
    assert printed.splitlines() == ["[True, True, True] 1", "[3.0]"]


@pytest.mark.slow
def test_a_graph_follows_the_routing_that_it_finds():
    printed = output_of(python(PROGRAMS / "gpu_routed.py", env={"TRITON_INTERPRET": "1"}))
    assert printed.split() == ["True"] * 4 + ["1"]
