"""Where a move puts its result, and when it is refused. Each is what TTNN 0.81.1 answered on its mock cluster."""

import pytest
import torch

import meshtwin as ttnn
from helpers import DRAM, L1, put

ROWS, TILE = ttnn.ROW_MAJOR_LAYOUT, ttnn.TILE_LAYOUT


def shards(kind, grid, shape):
    cores = ttnn.CoreRangeSet([ttnn.CoreRange((0, 0), (grid[0] - 1, grid[1] - 1))])
    layout = getattr(ttnn.TensorMemoryLayout, f"{kind}_SHARDED")
    return ttnn.MemoryConfig(layout, ttnn.BufferType.L1, ttnn.ShardSpec(cores, shape, ttnn.ShardOrientation.ROW_MAJOR))


def numbered(chip, shape, layout, memory):
    values = (torch.arange(torch.Size(shape).numel()) % 251).reshape(shape).bfloat16()
    return values, put(chip, values, ttnn.bfloat16, layout=layout, memory=memory)


def into_rows(x):
    return ttnn.to_layout(x, ROWS)


def twice(x):
    return ttnn.concat([x, x], -1)


TRANSPOSED, IN_ROWS = (lambda x: ttnn.transpose(x, -2, -1), lambda x: x.mT), (into_rows, lambda x: x)
PERMUTED = lambda x: ttnn.permute(x, [1, 0]), lambda x: x.T
WIDENED = lambda x: ttnn.pad(x, [(0, 14)], 0), lambda x: torch.nn.functional.pad(x, (0, 14))
CHUNK = lambda x: ttnn.chunk(x, 4, 1)[1], lambda x: x.chunk(4, 1)[1]
SPLIT = lambda x: ttnn.split(x, 4, 1)[1], lambda x: x.split(4, 1)[1]


@pytest.mark.parametrize(
    ("shape", "layout", "memory", "calls", "expected"),
    [
        ([64, 40], TILE, shards("HEIGHT", (2, 1), (32, 64)), PERMUTED, shards("WIDTH", (2, 1), (64, 32))),
        ([1, 128], TILE, shards("WIDTH", (4, 1), (32, 32)), PERMUTED, L1),
        ([1, 64], ROWS, shards("BLOCK", (2, 1), (1, 32)), PERMUTED, L1),
        ([1, 7, 32], ROWS, shards("HEIGHT", (1, 1), (7, 32)), TRANSPOSED, shards("HEIGHT", (1, 1), (32, 7))),
        ([2, 3, 50, 64], TILE, shards("HEIGHT", (2, 1), (192, 64)), IN_ROWS, shards("HEIGHT", (2, 1), (150, 64))),
        ([1, 1, 64, 64], TILE, shards("HEIGHT", (2, 1), (32, 64)), WIDENED, shards("HEIGHT", (2, 1), (32, 96))),
        ([1, 128, 64], TILE, shards("HEIGHT", (4, 1), (32, 64)), CHUNK, shards("HEIGHT", (4, 1), (32, 64))),
        ([32, 8], TILE, shards("HEIGHT", (1, 1), (32, 32)), SPLIT, DRAM),
    ],
)
def test_the_memory_of_a_result(chip, shape, layout, memory, calls, expected):
    values, x = numbered(chip, shape, layout, memory)
    result = calls[0](x)
    assert result.memory_config() == expected and torch.equal(ttnn.to_torch(result), calls[1](values))


@pytest.mark.parametrize(
    ("shape", "layout", "memory", "call", "reason"),
    [
        ([1, 2, 1, 64], TILE, shards("BLOCK", (2, 2), (32, 32)), into_rows, "only for one matrix"),
        ([128], TILE, shards("HEIGHT", (1, 1), (32, 128)), into_rows, "vector"),
        ([2, 64, 8], TILE, shards("WIDTH", (1, 1), (128, 32)), twice, "multiple of 32 bytes"),
        (
            [2, 7, 8],
            TILE,
            shards("HEIGHT", (2, 1), (32, 32)),
            lambda x: ttnn.fill_implicit_tile_padding(x, 0),
            "filled",
        ),
        ([1, 32, 64], TILE, shards("HEIGHT", (1, 1), (32, 64)), lambda x: ttnn.chunk(x, 4, 2), "whole tiles"),
    ],
)
def test_refused(chip, shape, layout, memory, call, reason):
    with pytest.raises(ttnn.Refusal, match=reason):
        call(numbered(chip, shape, layout, memory)[1])


@pytest.mark.parametrize(("width", "layout"), [(32, TILE), (8, ROWS)])
def test_tiles_join_rows(chip, width, layout):
    (one, tiles), (other, rows) = numbered(chip, [64, 64], TILE, L1), numbered(chip, [64, width], ROWS, L1)
    joined = ttnn.concat([tiles, rows], 1)
    assert joined.layout is layout and torch.equal(ttnn.to_torch(joined), torch.cat([one, other], 1))


def test_a_gather_of_block_floats_warns_or_is_refused(chip):
    x, index = put(chip, torch.ones(32, 64), ttnn.bfloat8_b), put(chip, torch.zeros(32, 4), ttnn.uint32)
    with pytest.warns(ttnn.HazardWarning, match="garbage"):
        assert ttnn.to_torch(ttnn.gather(x, 1, index)).eq(1).all()
    with pytest.raises(ttnn.Refusal, match="what L1 held"):
        ttnn.gather(x, 1, put(chip, torch.zeros(29, 17), ttnn.uint32))


def test_nine_dims(chip):
    values, x = numbered(chip, [2, 1, 1, 2, 1, 1, 1, 2, 3], ROWS, DRAM)
    order = [*reversed(range(9))]
    assert torch.equal(ttnn.to_torch(ttnn.permute(x, order)), values.permute(order))
