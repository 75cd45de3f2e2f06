"""`moe`, where TTNN's mock cluster answered what the recordings leave open."""

import pytest
import torch

import meshtwin as ttnn
from helpers import put, read


def test_masks_are_rows_of_any_rank_and_the_result_is_not_sharded(chip):
    x, experts, places = put(chip, torch.randn(1, 1, 32, 64)), torch.randn(64), torch.randn(32)
    masks = [put(chip, each.view(1, 1, 1, -1)) for each in (experts, places)]
    assert torch.equal(read(ttnn.moe(x, put(chip, experts[None]), put(chip, places))), read(ttnn.moe(x, *masks)))
    sharded = ttnn.create_sharded_memory_config((32, 32), ttnn.CoreGrid(y=1, x=1), ttnn.ShardStrategy.HEIGHT)
    with pytest.raises(ttnn.Refusal, match="cannot be sharded"):
        ttnn.moe(x, *masks, memory_config=sharded)
