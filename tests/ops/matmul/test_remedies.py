"""The blocking that a refusal for lack of L1 offers is one that the config can take."""

import pytest

import meshtwin as ttnn
from helpers import DRAM, TILE


def explain_reuse(in0_block_w, free_l1, a_memory=DRAM):
    config = ttnn.MatmulMultiCoreReuseProgramConfig(
        compute_with_storage_grid_size=(1, 1),
        in0_block_w=in0_block_w,
        out_subblock_h=1,
        out_subblock_w=1,
        per_core_M=4,
        per_core_N=4,
    )
    a = ttnn.TensorSpec([128, 256], ttnn.bfloat16, TILE, a_memory)
    b = ttnn.TensorSpec([256, 128], ttnn.bfloat16, TILE)
    return ttnn.explain_matmul(a, b, program_config=config, free_l1=free_l1)


def test_a_config_without_blocks_is_offered_none():
    with pytest.raises(ttnn.Refusal, match=r"This would fit: in0_block_w=2\.$"):
        explain_reuse(8, free_l1=100_000)
    assert explain_reuse(2, free_l1=100_000).circular_buffer_bytes == (2 * 2 * 2 * 4 + 16) * 2048


def test_shards_that_need_all_of_k_are_offered_no_less():
    shards = ttnn.create_sharded_memory_config([128, 256], ttnn.CoreGrid(x=1, y=1), ttnn.ShardStrategy.HEIGHT)
    with pytest.raises(ttnn.Refusal, match="No blocking fits"):
        explain_reuse(8, free_l1=100_000, a_memory=shards)
