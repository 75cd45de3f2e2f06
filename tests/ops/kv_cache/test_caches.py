"""KV caches are written in place: among replicas, in traces and across ranks."""

import json
import tracemalloc
import warnings

import pytest
import torch

import meshtwin as ttnn
from decoding import any_bits, indices, per_user, refill, same_values
from helpers import PROGRAMS, TILE, compute, meshtwin, output_of, parts, put, read, small_integers

ops = ttnn.experimental


@pytest.fixture(autouse=True)
def guesses_are_errors(monkeypatch):
    monkeypatch.setattr("meshtwin.runtime.guesses._admitted", set())
    warnings.simplefilter("error", ttnn.UnverifiedWarning)


def test_whatever_shared_the_array_keeps_its_values(chip):
    values, row = small_integers(1, 2, 64, 32), small_integers(1, 2, 1, 32)
    host = ttnn.from_torch(values, ttnn.bfloat8_b)
    cache = ttnn.to_device(host, chip)
    others, view = [host, ttnn.clone(cache)], ttnn.reshape(cache, [2, 1, 64, 32])
    assert ttnn.update_cache(cache, put(chip, row), 40) is cache
    first, expected = ttnn.from_device(cache), values.clone()
    ttnn.update_cache(cache, put(chip, row), 41)
    expected[:, :, 40:41] = row
    assert all(torch.equal(read(each), values) for each in others) and torch.equal(read(first), expected)
    expected[:, :, 41:42] = row
    assert torch.equal(read(cache), expected) and torch.equal(read(view), expected.view(2, 1, 64, 32))


def test_a_cached_file_keeps_its_values(chip, tmp_path):
    for _ in range(3):
        options = {"layout": TILE, "device": chip, "cache_file_name": tmp_path / "empty"}
        cache = ttnn.as_tensor(
            torch.zeros(1, 1, 32, 32), ttnn.bfloat16, memory_config=ttnn.DRAM_MEMORY_CONFIG, **options
        )
        assert not read(cache).any()
        assert read(ttnn.update_cache(cache, put(chip, torch.ones(1, 1, 1, 32)), 3)).sum() == 32


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_replicas_part_when_they_get_other_rows_or_positions(open_mesh, backend):
    mesh, values, rows = open_mesh(1, 4), small_integers(2, 2, 64, 64), small_integers(4, 2, 2, 64, largest=60)
    cache, expected = put(mesh, values), values.repeat(4, 1, 1, 1, 1)
    with ttnn.backend(backend):
        ops.paged_update_cache(cache, per_user(mesh, rows[:1]), update_idxs=[1, 1])
        expected[:, :, :, 1] = rows[0]
        ops.paged_update_cache(ttnn.get_device_tensors(cache)[2], per_user(mesh, rows[1:2]), update_idxs=[2, 2])
        expected[2, :, :, 2] = rows[1]
        positions = indices(mesh, [10, -1, 11, -1, 12, -1, 63, -1], dim=0)
        ops.paged_update_cache(cache, per_user(mesh, rows[:1]), update_idxs_tensor=positions)
        expected[range(4), 0, :, [10, 11, 12, 63]] = rows[0, 0]
        ops.paged_update_cache(cache, per_user(mesh, rows, dim=0), update_idxs=[3, 3])
        expected[:, :, :, 3] = rows
    assert torch.equal(torch.stack(parts(cache)), expected)


def test_an_update_needs_no_memory_for_the_rest_of_the_cache(open_mesh):
    mesh = open_mesh(1, 2)
    cache, pages = ttnn.zeros([2048, 2, 32, 64], ttnn.bfloat8_b, TILE, mesh), indices(mesh, [[5, 2047], [0, 9]])
    x, prompt = per_user(mesh, torch.randn(2, 2, 2, 64), dim=0), put(mesh, torch.randn(1, 2, 40, 64), ttnn.bfloat8_b)
    peaks = []
    for position in (32, 33):
        where = indices(mesh, [position, 7])
        tracemalloc.start()
        ops.paged_fill_cache(cache, prompt, pages)
        ops.paged_update_cache(cache, x, update_idxs_tensor=where, page_table=pages)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    size = cache.volume()
    assert peaks[0] > 2 * size and peaks[1] < size / 100  # the replicas part once


def test_a_new_position_is_not_lowered_again(chip, monkeypatch):
    cache, x, tables = (put(chip, torch.randn(1, 2, rows, 64)) for rows in (64, 1, 64))
    user, tables = per_user(chip, torch.randn(1, 1, 2, 64)), [tables[:, :1]] * 2

    def step(position):
        ttnn.update_cache(cache, x, position)
        ops.paged_update_cache(cache, user, update_idxs=[position])
        ops.rotary_embedding(x, *tables, position)

    step(0)
    monkeypatch.delattr("meshtwin.programs.lowering._ProgramWriter")
    for position in range(1, 64):
        step(position)


def test_a_trace_reads_positions_and_pages_at_each_replay(open_mesh):
    mesh, expected = open_mesh(1, 2), torch.zeros(2, 6, 2, 32, 32)
    caches = [put(mesh, each, ttnn.bfloat8_b) for each in expected]
    k, v = (per_user(mesh, torch.zeros(1, 2, 2, 32), row=row) for row in range(2))
    positions, pages = indices(mesh, [-1, -1]), indices(mesh, [[0, 0], [0, 0]])
    ops.paged_fused_update_cache(caches[0], k, caches[1], v, update_idxs_tensor=positions, page_table=pages)
    refill(positions, [999, 999])
    trace = ttnn.begin_trace_capture(mesh)
    ops.paged_fused_update_cache(caches[0], k, caches[1], v, update_idxs_tensor=positions, page_table=pages)
    ttnn.end_trace_capture(mesh, trace)

    def replay(where, table):
        rows = small_integers(2, 1, 2, 2, 32)
        for tensor, values in zip((k, v, positions, pages), (*rows, where, table), strict=True):
            refill(tensor, values)
        ttnn.execute_trace(mesh, trace)
        return rows[:, 0]

    expected[:, 5, :, 31], expected[:, 1, :, 0] = replay([31, 32], [[5, 4], [0, 1]]).unbind(1)
    expected[:, 3, :, 1] = replay([33, -1], [[5, 3], [99, 99]])[:, 0]
    for where, table, message in [
        ([0, 64], [[0, 1], [2, 3]], "position 64"),
        ([0, -2], [[0, 1], [2, 3]], "position -2"),
        ([0, 32], [[0, 1], [2, 6]], "user 1 to page 6"),
        ([0, 32], [[0, 1], [2, -1]], "user 1 to page -1"),
    ]:
        with pytest.raises(ttnn.Refusal, match=message):
            replay(where, table)
    assert all(torch.equal(part, values) for x, values in zip(caches, expected, strict=True) for part in parts(x))


def test_a_refused_write_writes_nothing(open_mesh):
    mesh = open_mesh(1, 2)
    cache, prompt = put(mesh, torch.zeros(2, 1, 32, 32)), put(mesh, torch.ones(1, 1, 64, 32))
    x, pages = per_user(mesh, torch.ones(1, 2, 1, 32)), indices(mesh, [[0, 1]])
    warnings.simplefilter("ignore", ttnn.UnverifiedWarning)
    for call in [
        lambda: ops.paged_fill_cache(cache, prompt, indices(mesh, [[0, 1], [1, 2]], dim=0)),
        lambda: ops.paged_fill_cache(cache, prompt, pages, batch_idx_tensor=indices(mesh, [1])),
        lambda: ops.paged_update_cache(cache, x, update_idxs_tensor=indices(mesh, [0, 0, 0, 32], dim=0)),
        lambda: ops.paged_update_cache(cache, x, update_idxs=[0, 32]),
        lambda: ttnn.update_cache(cache, put(mesh, torch.ones(1, 1, 2, 32)), 32),
    ]:
        with pytest.raises(ttnn.Refusal, match="use 0 to"):
            call()
    assert not torch.stack(parts(cache)).any()


def test_two_users_in_one_tile_are_a_hazard(chip):
    cache, x = put(chip, torch.zeros(2, 1, 32, 32)), per_user(chip, torch.ones(1, 2, 1, 32))
    with pytest.warns(ttnn.HazardWarning, match="same tile of page 1"):
        ops.paged_update_cache(cache, x, update_idxs_tensor=indices(chip, [3, 4]), page_table=indices(chip, [[1], [1]]))
    assert read(cache).any(-1).nonzero().tolist() == [[1, 0, 4]]


@pytest.mark.parametrize("dtype", [ttnn.bfloat16, ttnn.bfloat8_b, ttnn.bfloat4_b])
def test_a_fill_copies_any_value_and_writes_unknown_padding_as_zeros(chip, dtype):
    cache, x = put(chip, torch.ones(3, 2, 32, 64), dtype), put(chip, any_bits(1, 2, 40, 64), dtype)
    for prompt in (x, ttnn.relu(x)):
        rows = read(ops.paged_fill_cache(cache, prompt, indices(chip, [[2, 0]])))
        assert same_values(torch.cat([rows[2], rows[0, :, :8]], 1), read(prompt)[0])
        assert not rows[0, :, 8:].any() and rows[1].all()


def test_an_update_packs_its_own_tile_again_and_no_other(chip):
    cache = put(chip, torch.full((2, 2, 40, 32), 1e-39))
    ops.paged_update_cache(cache, per_user(chip, torch.ones(1, 2, 2, 32)), update_idxs=[39, 0])
    signs = read(cache)[..., 0].view(torch.int32).sign().tolist()
    assert signs == [[[1] * 32 + [0] * 7 + [1]] * 2, [[1] + [0] * 31 + [1] * 8] * 2]


def test_a_cache_that_ends_within_a_tile(chip):
    values, prompt = small_integers(2, 2, 40, 64), small_integers(1, 2, 32, 64)
    cache = ttnn.fill_cache(put(chip, values), put(chip, prompt), 0, update_idx=32)
    values[0, :, 32:] = prompt[0, :, :8]
    assert torch.equal(read(cache), values)


def test_a_view_with_hidden_rows_sees_the_write(chip):
    cache = put(chip, torch.zeros(1, 1, 64, 32))
    view = ttnn.reshape(cache, (1, 1, 40, 32), (1, 1, 64, 32))
    ttnn.update_cache(cache, put(chip, torch.ones(1, 1, 1, 32)), 39)
    assert read(view).any(-1).nonzero().tolist() == [[0, 0, 39]]


def test_a_page_of_16_rows_loses_the_next_16_positions(chip):
    cache, where = put(chip, torch.zeros(4, 1, 16, 32)), {"page_table": indices(chip, [[3, 1], [0, 2]])}
    with pytest.warns(ttnn.HazardWarning, match="counts 32 positions to a page"):
        rows = per_user(chip, torch.ones(1, 2, 1, 32))
        ops.paged_update_cache(cache, rows, update_idxs_tensor=indices(chip, [20, 33]), **where)
    assert read(cache).any(-1).nonzero().tolist() == [[2, 0, 1]]


def test_float32_rows_are_chopped(chip):
    cache, x = put(chip, torch.zeros(1, 1, 32, 32)), put(chip, torch.full((1, 1, 1, 32), 1 + 2**-8), ttnn.float32)
    ttnn.update_cache(cache, x, 0)
    ttnn.update_cache(cache, x, 1, compute_kernel_config=compute(wide=True))
    assert read(cache)[0, 0, :2, 0].tolist() == [1, 1 + 2**-7]


def test_ranks_write_and_refuse_as_one_process_does(tmp_path):
    for options in (["--strict"], ["--ranks", 3]):
        output_of(meshtwin("run", *options, PROGRAMS / "shared_cache.py", tmp_path))
    alone = json.loads((tmp_path / "rank0of1.json").read_text())
    assert sum(isinstance(each, str) for each in alone) == 6
    assert [json.loads((tmp_path / f"rank{rank}of3.json").read_text()) for rank in range(3)] == [alone] * 3


@pytest.mark.filterwarnings("error::meshtwin.UnverifiedWarning")
@pytest.mark.parametrize(("position", "page", "row"), [(100, 2, 4), (95, 1, 31), (2**31 - 1, 2, 31), (-1, None, None)])
def test_positions_wrap_round_in_a_float32_cache(chip, position, page, row):
    expected, new = torch.randn(3, 1, 32, 32), torch.randn(1, 1, 1, 32)
    one_core = ttnn.create_sharded_memory_config((32, 32), ttnn.CoreGrid(x=1, y=1), ttnn.ShardStrategy.HEIGHT)
    operands = put(chip, expected, ttnn.float32), put(chip, new, ttnn.float32, memory=one_core)
    where = {
        name: put(chip, torch.tensor(values), ttnn.int32, layout=ttnn.ROW_MAJOR_LAYOUT)
        for name, values in {"update_idxs_tensor": [position], "page_table": [[2, 0, 1]]}.items()
    }
    cache = ttnn.experimental.paged_update_cache(*operands, **where, cache_position_modulo=96)
    if page is not None:
        expected[page, 0, row] = new
    assert torch.equal(ttnn.to_torch(cache), expected)
    with pytest.raises(ttnn.Refusal, match="whole number of pages"):
        ttnn.experimental.paged_update_cache(*operands, **where, cache_position_modulo=48)


def test_only_the_devices_of_mesh_coords_write(open_mesh):
    mesh, row, prompt = open_mesh(2, 2), torch.ones(1, 1, 1, 32), torch.ones(1, 1, 32, 32)
    cache = put(mesh, torch.zeros(1, 1, 64, 32))
    chosen = {ttnn.MeshCoordinate(0, 1), ttnn.MeshCoordinate(1, 0)}
    ops.paged_update_cache(cache, per_user(mesh, row), update_idxs=[40], mesh_coords=chosen)
    assert [each.sum() for each in parts(cache)] == [0, 32, 32, 0]
    ops.paged_fill_cache(cache, put(mesh, prompt), indices(mesh, [[0]]), mesh_coords={ttnn.MeshCoordinate(1, 0)})
    assert [each.sum() for each in parts(cache)] == [0, 32, 33 * 32, 0]
    with pytest.raises(RuntimeError, match=r"mesh_coords has \[2, 0\]"):
        ops.paged_update_cache(cache, per_user(mesh, row), update_idxs=[0], mesh_coords={ttnn.MeshCoordinate(2, 0)})
