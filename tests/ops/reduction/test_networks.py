"""The chip's sorting networks, on shapes that no recording has. The recordings hold the order of equal values."""

import pytest
import torch

import meshtwin as ttnn
from helpers import parts, put, read

pytestmark = pytest.mark.filterwarnings("error::meshtwin.UnverifiedWarning")


def check(x, dim, found, expected):
    values, indices = read(found[0]), ttnn.to_torch(found[1]).long()
    assert torch.equal(values, expected) and torch.equal(x.gather(dim, indices), expected)
    assert indices.sort(dim).values.diff(dim=dim).all(), "an index comes twice"


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(("shape", "dim"), [((3, 5), 1), ((2, 70, 3), 1), ((300,), 0)])
def test_sort(chip, shape, dim, descending):
    x = torch.randint(-9, 9, shape).float()
    x[x == 8], x[x == -9] = torch.inf, -torch.inf
    check(x, dim, ttnn.sort(put(chip, x), dim, descending), x.sort(dim, descending).values)


@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize(("shape", "k", "dim"), [((3, 96), 96, 1), ((160, 2), 40, 0), ((2, 2048), 7, 1)])
def test_topk(chip, shape, k, dim, largest):
    x = torch.randint(-99, 99, shape).float()
    check(x, dim, ttnn.topk(put(chip, x, ttnn.float32), k, dim, largest), x.topk(k, dim, largest).values)


def test_each_device_ranks_its_own_rows(open_mesh):
    mesh, x = open_mesh(1, 2), torch.randint(-9, 9, (2, 3, 96)).float()
    mapper = ttnn.ShardTensorToMesh(mesh, 0)
    split = ttnn.from_torch(x, ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=mesh, mesh_mapper=mapper)
    for rank in (lambda each: ttnn.topk(each, 8), ttnn.sort):
        assert torch.equal(torch.cat(list(parts(rank(split)[1]))), parts(rank(put(mesh, x))[1])[0])
