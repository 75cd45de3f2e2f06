"""What `dispatch_core_config` does to a mesh, and where DRAM's addresses lie."""

import pytest
import torch

import meshtwin as ttnn
from helpers import L1, TILE, config_2d, put, read, small_integers

WORKER, ETH, ROW, COL = (
    ttnn.DispatchCoreType.WORKER,
    ttnn.DispatchCoreType.ETH,
    ttnn.DispatchCoreAxis.ROW,
    ttnn.DispatchCoreAxis.COL,
)
BY_COLUMN = ttnn.DispatchCoreConfig(axis=COL)


@pytest.mark.parametrize(
    ("shape", "type", "axis", "grid"),
    [
        ((1, 1), None, COL, (7, 9)),
        ((1, 8), None, COL, (7, 8)),
        ((8, 4), WORKER, COL, (7, 10)),
        ((1, 8), WORKER, ROW, (8, 7)),
        ((1, 8), WORKER, None, (8, 7)),
        ((1, 8), None, ROW, (8, 8)),
        ((1, 8), ETH, None, (8, 8)),
        ((1, 1), WORKER, ROW, (8, 8)),
        ((8, 4), None, None, (8, 9)),
    ],
)
def test_dispatch_cores_change_the_grid(open_mesh, shape, type, axis, grid):
    mesh = open_mesh(*shape, dispatch_core_config=ttnn.DispatchCoreConfig(type, axis))
    for each in (mesh, mesh.create_submesh(ttnn.MeshShape(1, 1))):
        assert each.compute_with_storage_grid_size() == ttnn.CoreCoord(*grid)


def test_ethernet_cores_do_not_dispatch_from_a_column():
    with pytest.raises(ttnn.Refusal, match="only WORKER cores"):
        ttnn.DispatchCoreConfig(ETH, COL)


def test_ops_use_the_changed_grid(open_mesh):
    mesh = open_mesh(8, 4, dispatch_core_config=BY_COLUMN).create_submesh(ttnn.MeshShape(1, 1))
    x, w = small_integers(320, 32, largest=1), small_integers(32, 224, largest=1)
    a, b = put(mesh, x), put(mesh, w)
    assert torch.equal(read(ttnn.matmul(a, b, program_config=config_2d((7, 10), 1, 1, 1))), x @ w)
    with pytest.raises(ttnn.Refusal, match="from 1x1 to 7x10"):
        ttnn.matmul(a, b, program_config=config_2d((8, 9), 1, 2, 1))
    assert ttnn.explain_matmul(a, b).program_config.compute_with_storage_grid_size == ttnn.CoreCoord(7, 10)
    from_specs = ttnn.explain_matmul(a.spec, b.spec, mesh_shape=(8, 4), dispatch_core_config=BY_COLUMN)
    assert from_specs == ttnn.explain_matmul(a.spec, b)
    one_more_tile_than_banks = ttnn.empty([32, 32 * 71], ttnn.bfloat16, TILE, mesh, L1)
    assert one_more_tile_than_banks.buffer_address() == 1_499_136 - 2 * 2048


def test_dram_starts_above_what_is_reserved(chip):
    first, second = (put(chip, torch.zeros(32, 32)) for _ in range(2))
    assert (first.buffer_address(), second.buffer_address()) == (1_048_640, 1_048_640 + 2048)
