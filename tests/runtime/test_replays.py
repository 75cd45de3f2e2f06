"""From its second replay on, a trace runs as one sequence of kernels. Nothing may show that but the time."""

import pytest
import torch

import meshtwin as ttnn
from decoding import indices, per_user, refill
from helpers import DRAM, L1, captured, compute, parts, put, python_calls, read, synchronised

REPLAYS = 6


def same(first, second):
    return all(torch.equal(a, b) for a, b in zip(parts(first), parts(second), strict=True))


def test_python_does_no_more_for_a_longer_trace(chip):
    x, weight, counts = put(chip, torch.randn(1, 64)), put(chip, torch.randn(64, 64) / 8), []

    def layers(count):
        y = x
        for _ in range(count):
            y = y + ttnn.silu(ttnn.to_memory_config(ttnn.rms_norm(y), L1) @ weight)
        return y

    for count in (2, 20):
        y, replay = captured(chip, lambda count=count: layers(count))
        for _ in range(REPLAYS):
            refill(x, torch.randn(1, 64))
            calls = python_calls(replay)
        counts.append(calls)
        assert same(y, layers(count))
    assert counts[0] == counts[1]


@pytest.mark.parametrize("keep", [ttnn.from_device, ttnn.clone])
@pytest.mark.parametrize(
    "made", [ttnn.neg, ttnn.clone, lambda x: ttnn.clone(ttnn.neg(x, memory_config=L1), memory_config=DRAM)]
)
def test_a_copy_of_a_result_keeps_its_values(chip, keep, made):
    x = put(chip, torch.zeros(32, 32))
    y, replay = captured(chip, lambda: made(x))
    kept = {}
    for step in range(1, 14):
        refill(x, torch.full((32, 32), float(step)))
        replay()
        if step in (5, 6, 11):
            kept[step] = keep(y)
        assert read(y).abs().unique().tolist() == [step]
    assert {step: read(each).abs().unique().tolist() for step, each in kept.items()} == {5: [5], 6: [6], 11: [11]}


def test_writes_from_outside_and_settings_reach_a_replay(chip):
    total, x, weight = (put(chip, torch.randn(32, 32)) for _ in range(3))
    expected = ttnn.clone(total)
    _, replay = captured(chip, lambda: ttnn.add(total, x @ weight, output_tensor=total))
    ttnn.copy(total, expected)
    for step in range(24):
        if step == 5:
            ttnn.neg(x, output_tensor=x)
        if step == 9:
            refill(weight, torch.randn(32, 32))
        if step == 13:
            for each in (total, expected):
                refill(each, torch.ones(32, 32))
        with (
            ttnn.numerics("fast" if step in (17, 18, 19) else "exact"),
            ttnn.backend("reference" if step == 22 else "cpu"),
        ):
            replay()
            ttnn.add(expected, x @ weight, output_tensor=expected)
        assert same(total, expected), step


@pytest.mark.parametrize("moved_by", ["the host", "the trace, first", "the trace, last"])
def test_decode_follows_its_positions(chip, moved_by):
    """Across pages, and across the lengths at which the keys are shared among more cores."""
    q, fresh = per_user(chip, torch.randn(1, 2, 4, 32)), per_user(chip, torch.randn(1, 2, 2, 32))
    table, start = indices(chip, [[5, 0, 2], [1, 4, 3]]), torch.randn(6, 2, 32, 32)
    config = ttnn.SDPAProgramConfig(compute_with_storage_grid_size=(8, 8), q_chunk_size=32, k_chunk_size=32)

    def step(cache, positions):
        if moved_by == "the trace, first":
            ttnn.plus_one(positions)
        ttnn.experimental.paged_update_cache(cache, fresh, update_idxs_tensor=positions, page_table=table)
        options = {"program_config": config, "compute_kernel_config": compute(), "memory_config": DRAM}
        out = ttnn.transformer.paged_scaled_dot_product_attention_decode(
            q, cache, cache, table, cur_pos_tensor=positions, **options
        )
        if moved_by == "the trace, last":
            ttnn.plus_one(positions)
        return out

    traced, plain = ((put(chip, start), indices(chip, [24, 50])) for _ in range(2))
    out, replay = captured(chip, lambda: step(*traced))
    step(*plain)
    for turn in range(24):
        refill(fresh, torch.randn(1, 2, 2, 32))
        if turn == 20:
            refill(table, [[1, 4, 3], [5, 0, 2]])
        for _, positions in (traced, plain) if moved_by == "the host" else ():
            refill(positions, [24 + turn, -1 if turn == 6 else 50 + turn])
        replay()
        assert same(out, step(*plain)) and same(traced[0], plain[0]), turn
    refill(traced[1], [9999, 3])
    with pytest.raises(ttnn.Refusal, match=r"9999|10000"):
        replay()
    assert same(traced[0], plain[0])


def test_a_cache_that_the_trace_copies_first(chip):
    cache, fresh, at = (
        put(chip, torch.randn(1, 1, 32, 32)),
        per_user(chip, torch.randn(1, 1, 1, 32)),
        indices(chip, [0]),
    )
    copy, replay = captured(
        chip, lambda: ttnn.experimental.paged_update_cache(ttnn.clone(cache), fresh, update_idxs_tensor=at)
    )
    for position in range(REPLAYS):
        refill(at, [position])
        replay()
        assert (read(copy) != read(cache)).any(-1).flatten().nonzero().tolist() == [[position]]


def test_races_are_found_at_every_replay(ring):
    x, buffer = put(ring, torch.randn(1, 1, 32, 256), dim=3), put(ring, torch.zeros(1, 1, 32, 256))
    counters = synchronised(ring, 2)["multi_device_global_semaphore"]
    options = {"persistent_output_buffer": buffer, "dim": 3, "multi_device_global_semaphore": counters}
    ttnn.experimental.all_gather_async(x, **options)
    ttnn.synchronize_device(ring)
    trace = ttnn.begin_trace_capture(ring)
    ttnn.experimental.all_gather_async(x, **options)
    ttnn.end_trace_capture(ring, trace)
    ttnn.execute_trace(ring, trace, blocking=False)
    for _ in range(REPLAYS):
        with pytest.warns(ttnn.HazardWarning, match="same semaphores"):
            ttnn.execute_trace(ring, trace, blocking=False)


def test_positions_that_the_trace_takes_over_for_its_next_replay(chip):
    cache, fresh = put(chip, torch.zeros(1, 1, 32, 32)), per_user(chip, torch.ones(1, 1, 1, 32))
    now, upcoming = indices(chip, [0]), indices(chip, [0])

    def step():
        ttnn.experimental.paged_update_cache(cache, fresh, update_idxs_tensor=now)
        ttnn.copy(upcoming, now)

    _, replay = captured(chip, step)
    for position in range(REPLAYS):
        refill(upcoming, [position + 1])
        replay()
        assert read(cache).any(-1).flatten().nonzero().flatten().tolist() == list(range(position + 1))


@pytest.mark.parametrize("update", [ttnn.copy, lambda x, into: ttnn.abs(x, output_tensor=into)])
def test_a_copy_from_earlier_in_the_trace_keeps_its_values(chip, update):
    x, other = put(chip, torch.zeros(32, 32)), put(chip, torch.ones(32, 32))

    def step():
        y = ttnn.neg(x)
        earlier = ttnn.clone(y)
        update(other, y)
        return earlier, y

    results, replay = captured(chip, step)
    for turn in range(12):
        if turn % 4 == 0:
            refill(x, torch.full((32, 32), turn + 1.0))
        replay()
        assert [read(each).unique().tolist() for each in results] == [[-read(x).max()], [1]], turn


@pytest.mark.parametrize("op", ["update", "attend"])
def test_an_operand_that_later_differs_between_chips(open_mesh, op):
    mesh = open_mesh(1, 2)
    cache, at = put(mesh, torch.randn(2, 1, 32, 32), dim=0), indices(mesh, [3])
    x, own = per_user(mesh, torch.randn(1, 1, 1, 32)), per_user(mesh, torch.randn(2, 1, 1, 32), dim=0)

    def step():
        y, out = ttnn.neg(x), ttnn.neg(cache)
        if op == "update":
            ttnn.experimental.paged_update_cache(out, y, update_idxs_tensor=at)
        else:
            out = ttnn.transformer.scaled_dot_product_attention_decode(y, out, out, cur_pos_tensor=at)
        ttnn.add(y, own, output_tensor=y)
        return out

    expected = step()
    out, replay = captured(mesh, step)
    for _ in range(REPLAYS):
        replay()
        assert same(out, expected)
