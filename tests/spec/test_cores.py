"""The order of a CoreRangeSet. The expected ranges and verdicts are those of TTNN 0.81.1, on its mock cluster."""

import pickle

import pytest
import torch

import meshtwin as ttnn
from helpers import put, read, small_integers

HEIGHT, WIDTH, BLOCK = (ttnn.TensorMemoryLayout[f"{kind}_SHARDED"] for kind in ("HEIGHT", "WIDTH", "BLOCK"))
FORWARDS, BACKWARDS, JOINED = [(0, 0, 0, 0), (1, 0, 1, 0)], [(1, 0, 1, 0), (0, 0, 0, 0)], [(0, 0, 1, 0)]


def cores(boxes):
    return ttnn.CoreRangeSet(type(boxes)(ttnn.CoreRange(box[:2], box[2:]) for box in boxes))


def boxes_of(grid):
    return [(each.start.x, each.start.y, each.end.x, each.end.y) for each in grid.ranges()]


def tiles_on(boxes, layout=HEIGHT):
    shards = ttnn.ShardSpec(cores(boxes), [32, 32], ttnn.ShardOrientation.ROW_MAJOR)
    return ttnn.MemoryConfig(layout, ttnn.BufferType.L1, shards)


@pytest.mark.parametrize("make", [cores, tiles_on])
def test_only_the_same_ranges_in_the_same_order_are_equal(make):
    assert len({make(boxes) for boxes in (FORWARDS, BACKWARDS, JOINED, FORWARDS)}) == 3
    assert pickle.loads(pickle.dumps(make(BACKWARDS))) == make(BACKWARDS) != make(FORWARDS)


def test_a_set_is_sorted_by_x_first():
    assert boxes_of(cores({(4, 1, 4, 1), (3, 4, 5, 6)})) == [(3, 4, 5, 6), (4, 1, 4, 1)]


def test_the_ranges_of_derived_sets():
    assert boxes_of(cores([(3, 1, 4, 2)]).merge(cores([(1, 3, 2, 4)]))) == [(1, 3, 2, 4), (3, 1, 4, 2)]
    assert cores(BACKWARDS).merge(cores([])) == cores(JOINED)
    around = boxes_of(cores([(0, 0, 4, 4)]).subtract(cores([(2, 2, 2, 2)])))
    assert around == [(0, 0, 1, 4), (3, 0, 4, 4), (2, 0, 2, 1), (2, 3, 2, 4)]
    assert boxes_of(ttnn.split_work_to_cores(cores(FORWARDS), 2, True)[1]) == FORWARDS


def test_contains_ignores_the_order():
    assert cores(BACKWARDS).contains(cores(JOINED)) and cores(BACKWARDS).contains(ttnn.CoreRange((0, 0), (1, 0)))
    assert not cores(BACKWARDS).contains(ttnn.CoreRange((0, 0), (2, 0)))


def test_a_call_is_not_answered_by_one_with_another_order(chip):
    values, scales = small_integers(1, 2, 32, 32), torch.tensor([1.0, 2.0]).view(1, 2, 1, 1)

    def rotated(order, order_of_tables):
        x, turn = (put(chip, each, memory=tiles_on(order)) for each in (values, torch.zeros(1, 1, 64, 32)))
        cos = put(chip, scales.expand(1, 2, 1, 32), memory=tiles_on(order_of_tables))
        result = ttnn.experimental.rotary_embedding_llama(x, cos, cos, turn, is_decode_mode=True)
        assert boxes_of(result.memory_config().shard_spec.grid) == order
        return read(result)

    with pytest.warns(ttnn.HazardWarning, match="another user's"):
        assert torch.equal(rotated(FORWARDS, BACKWARDS), values * scales.flip(1))
    for order in (FORWARDS, BACKWARDS):
        assert torch.equal(rotated(order, order), values * scales)


def test_moves_and_files_keep_the_order(chip, tmp_path):
    values = small_integers(64, 32)
    for order in (FORWARDS, BACKWARDS, JOINED):
        moved = ttnn.to_memory_config(put(chip, values, memory=tiles_on(FORWARDS)), tiles_on(order))
        ttnn.dump_tensor(tmp_path / "x.tensorbin", moved)
        place = {"layout": ttnn.TILE_LAYOUT, "device": chip, "memory_config": tiles_on(order)}
        cached = ttnn.as_tensor(values, ttnn.bfloat16, cache_file_name=tmp_path / "w", **place)
        for each in (moved, ttnn.load_tensor(tmp_path / "x.tensorbin", device=chip), cached):
            assert boxes_of(each.memory_config().shard_spec.grid) == order
            assert torch.equal(read(each), values)


def test_block_shards_need_one_range(chip):
    with pytest.raises(ttnn.Refusal, match="given as one CoreRange"):
        put(chip, torch.ones(32, 64), memory=tiles_on(FORWARDS, BLOCK))


def test_a_matmuls_destination_may_have_other_ranges_but_no_other_order(chip):
    """TTNN accepts the other order too, but each core still writes its columns to its own shard."""
    a, b = small_integers(32, 32), small_integers(32, 64)
    sizes = dict.fromkeys(("in0_block_w", "out_subblock_h", "out_subblock_w", "per_core_M", "per_core_N"), 1)
    config = ttnn.MatmulMultiCoreReuseMultiCast1DProgramConfig(
        compute_with_storage_grid_size=(2, 1), fuse_batch=True, mcast_in0=True, **sizes
    )

    def product_on(order):
        into = put(chip, torch.zeros(32, 64), memory=tiles_on(order, WIDTH))
        return ttnn.matmul(put(chip, a), put(chip, b), program_config=config, optional_output_tensor=into)

    assert torch.equal(read(product_on(FORWARDS)), a @ b)
    with pytest.raises(ttnn.Refusal, match="cannot hold the result"):
        product_on(BACKWARDS)
