"""Verdicts that no recording holds. Each is what TTNN 0.81.1 answered on its mock cluster."""

import pytest
import torch

import meshtwin as ttnn
from helpers import put

pytestmark = pytest.mark.filterwarnings("ignore::meshtwin.UnverifiedWarning")

ROWS, TILE = ttnn.ROW_MAJOR_LAYOUT, ttnn.TILE_LAYOUT


@pytest.fixture
def ones(chip):
    return lambda *shape, dtype=ttnn.bfloat16, layout=TILE: put(chip, torch.ones(shape), dtype, layout=layout)


@pytest.mark.parametrize(
    ("shape", "layout", "dtype", "call", "remedy"),
    [
        ([64, 70], ROWS, ttnn.bfloat16, ttnn.softmax, "last of 4 dims"),
        ([2, 2, 64, 70], ROWS, ttnn.bfloat16, lambda x: ttnn.softmax(x, -2), "last of 4 dims"),
        ([2, 33, 70], ROWS, ttnn.bfloat16, lambda x: ttnn.cumsum(x, -1), "takes tiles"),
        ([64, 64], ROWS, ttnn.bfloat16, lambda x: ttnn.add(x, x, output_tensor=x), "new result"),
        ([2, 33, 80], ROWS, ttnn.bfloat16, lambda x: ttnn.mul_(x, 0.5), "new result"),
        ([2, 33, 70], TILE, ttnn.bfloat8_b, ttnn.sort, "bfloat16"),
        ([64, 64], TILE, ttnn.int32, lambda x: ttnn.divide(x, 2, dtype=ttnn.int32), "rounding_mode"),
        ([2, 33, 80], TILE, ttnn.int32, lambda x: ttnn.divide_(x, x), "rounding_mode"),
    ],
)
def test_refused(ones, shape, layout, dtype, call, remedy):
    with pytest.raises(ttnn.Refusal, match=remedy):
        call(ones(*shape, dtype=dtype, layout=layout))


@pytest.mark.parametrize(("dims", "layout"), [(0, ROWS), ([0, 1], ROWS), ([1, 2], ROWS), (None, ROWS), ([2, 3], TILE)])
def test_the_layout_of_a_mean_of_rows(ones, dims, layout):
    mean = ttnn.mean(ones(2, 3, 33, 70, layout=ROWS), dims)
    assert mean.layout is layout and (ttnn.to_torch(mean).float() - 1).abs().max() < 0.05


def test_the_dtypes_of_results(ones):
    blocks = ones(64, 64, dtype=ttnn.bfloat8_b)
    assert ttnn.scatter(blocks, -1, ones(32, 32, dtype=ttnn.uint32), blocks).dtype is ttnn.bfloat16
    assert ttnn.topk(ones(32, 64), 32, indices_tensor=ones(32, 64, dtype=ttnn.int32))[1].dtype is ttnn.int32
    into = ones(32, 32), ones(32, 32, dtype=ttnn.int32)
    assert ttnn.topk(ones(32, 64), 32, output_tensor=into)[1].dtype is ttnn.int32


@pytest.mark.parametrize(("a", "b"), [([1, 1, 32, 32], [32, 32]), ([2, 32, 32], [1, 2, 32, 32]), ([32], [32, 32])])
def test_the_reuse_config_needs_operands_of_one_rank(ones, a, b):
    sizes = dict.fromkeys(("in0_block_w", "out_subblock_h", "out_subblock_w", "per_core_M", "per_core_N"), 1)
    config = ttnn.MatmulMultiCoreReuseProgramConfig(compute_with_storage_grid_size=(8, 8), **sizes)
    with pytest.raises(ttnn.Refusal, match="same rank"):
        ttnn.matmul(ones(*a), ones(*b), program_config=config)
    assert ttnn.matmul(ones(32, 32), ones(32), program_config=config).shape == [32]
