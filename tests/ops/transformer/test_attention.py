"""Attention, beyond what the recordings show."""

import json
import math
import random
import tracemalloc
import warnings
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import meshtwin as ttnn
from decoding import indices, on_cores
from helpers import PROGRAMS, ROW_MAJOR, TILE, compute, error, meshtwin, output_of, parts, put, read

prefill, chunked = ttnn.transformer.scaled_dot_product_attention, ttnn.transformer.chunked_scaled_dot_product_attention
decode = ttnn.transformer.scaled_dot_product_attention_decode
paged_decode = ttnn.transformer.paged_scaled_dot_product_attention_decode
DTYPES = [ttnn.bfloat16, ttnn.bfloat8_b, ttnn.bfloat4_b]


def chunks(q, k, **fields):
    return ttnn.SDPAProgramConfig(compute_with_storage_grid_size=(8, 8), q_chunk_size=q, k_chunk_size=k, **fields)


def random_call(rng, mesh):
    """Of any form, with scores that are flat, peaked, or so far apart that weights reach the smallest floats."""
    users, kv_heads, width = rng.randint(1, 2), rng.randint(1, 2), rng.choice([32, 64])
    heads, keys, form = kv_heads * rng.choice([1, 3, 17]), 32 * rng.randint(1, 6), rng.choice(["prefill", "decode"])
    kernel = compute(rng.choice(["LoFi", "HiFi2", "HiFi3", "HiFi4"]), wide=rng.random() < 0.5)
    kernel.math_approx_mode, masked = rng.random() < 0.5, rng.random() < 0.25
    options = {"compute_kernel_config": kernel, "is_causal": not masked}
    options["sliding_window_size"] = None if masked else rng.choice([None, None, 20, 70])
    fields = {"exp_approx_mode": rng.random() < 0.5, "max_cores_per_head_batch": rng.randint(1, 5)}
    if form == "prefill":
        heads, keys = min(heads, 2 * kv_heads), keys - rng.choice([0, 0, 5])
        q, mask = (users, heads, keys, width), (1, rng.choice([1, heads]), keys, keys)
        options["is_causal"] &= rng.random() < 0.7
        options["program_config"] = chunks(32 * rng.randint(1, 3), 32 * rng.randint(1, 4), **fields)
    else:
        q, mask = (1, users, heads, width), (users, 1, heads, keys)
        options |= {"program_config": chunks(0, 0, **fields), "cur_pos": rng.choices(range(keys), k=users)}
    if masked:
        hidden = (torch.rand(mask) < 0.4) & (torch.arange(keys) > 0)
        options["attn_mask"] = put(mesh, torch.randn(mask).masked_fill(hidden, -torch.inf))
    paged = options["is_causal"] and rng.random() < 0.5
    cache = (3, kv_heads, rng.choice([32, 96]), width) if paged else (users, kv_heads, keys, width)
    tensors = [put(mesh, torch.randn(q) * rng.choice([1, 8, 40]))]
    tensors += [put(mesh, torch.randn(cache), rng.choice(DTYPES)) for _ in "kv"]
    if not paged:
        return prefill if form == "prefill" else decode, tensors, options
    tensors.append(indices(mesh, torch.randint(-1, 3, (users, 18)).tolist()))  # some pages are missing
    if form == "decode":
        options["cur_pos_tensor"] = indices(mesh, options.pop("cur_pos"))
        return paged_decode, tensors, options
    config = options["program_config"]
    del options["is_causal"]
    return chunked, [*tensors, math.lcm(config.q_chunk_size, config.k_chunk_size)], options


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(each, marks=pytest.mark.slow) for each in range(4, 40))])
def test_the_tuned_kernel_has_the_bits_of_the_programs(chip, seed):
    warnings.simplefilter("ignore", ttnn.HazardWarning)
    rng = random.Random(seed)
    torch.manual_seed(seed)
    for _ in range(10):
        function, tensors, options = random_call(rng, chip)
        with ttnn.backend("reference"):
            expected = read(function(*tensors, **options))
        assert torch.equal(read(function(*tensors, **options)), expected), (tensors, options)


@pytest.mark.parametrize("seed", [0, *(pytest.param(each, marks=pytest.mark.slow) for each in range(1, 40))])
def test_the_gpus_kernel_has_the_bits_of_the_tuned_one(chip, seed, monkeypatch):
    """It runs in the emulator, and `cpu` runs the programs around it."""
    pytest.importorskip("triton")
    from gpu_attention import attend_in_emulator

    warnings.simplefilter("ignore", ttnn.HazardWarning)
    rng = random.Random(seed)
    torch.manual_seed(seed)
    calls = [random_call(rng, chip) for _ in range(10)]
    if seed == 0:  # one variant, since each takes seconds to compile
        calls = [(*call, options | {"compute_kernel_config": compute("HiFi2")}) for *call, options in calls]
    expected = [read(function(*tensors, **options)) for function, tensors, options in calls]
    strays = attend_in_emulator(monkeypatch)
    for (function, tensors, options), known in zip(calls, expected, strict=True):
        assert torch.equal(read(function(*tensors, **options)), known), (tensors, options)
    assert len(strays) == len(calls)


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("fidelity", ["LoFi", "HiFi2", "HiFi4"])
def test_tiny_activations_keep_their_bits_in_a_matmul(chip, fidelity, wide):
    """Each row spans its own range, down to where the chip flushes products and sums."""
    exponents = torch.randint(-126, -80, (48, 1)) + (torch.rand(48, 128) ** 6 * torch.randint(0, 80, (48, 1))).floor()
    a = put(chip, (torch.rand(48, 128) + 1) * 2**exponents * (torch.rand(48, 128) < 0.8), ttnn.float32)
    w = put(chip, torch.randn(128, 64) * 2.0 ** torch.randint(-12, 8, (64,)) * (torch.rand(128, 64) < 0.8))
    options = {"compute_kernel_config": compute(fidelity, wide), "dtype": ttnn.float32}
    with ttnn.backend("reference"):
        expected = read(ttnn.matmul(a, w, **options))
    assert 0 < (expected == 0).float().mean() < 0.5
    assert torch.equal(read(ttnn.matmul(a, w, **options)), expected)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("product", ["scores", "output"])
def test_fast_numerics_covers_both_products(chip, backend, product):
    """The other product has nothing to round: V is the identity, or Q is zero."""
    q, k, v = torch.randn(3, 1, 1, 64, 64)
    tensors = [
        put(chip, each) for each in ((q, k, torch.eye(64)[None, None]) if product == "scores" else (0 * q, k, v))
    ]
    options = {"compute_kernel_config": compute("HiFi4"), "program_config": chunks(64, 64)}
    with ttnn.backend(backend):
        exact = read(prefill(*tensors, **options))
        with ttnn.numerics("fast"):
            assert 0 < error(read(prefill(*tensors, **options)), exact) < 0.03


def test_chunks_of_a_prompt_give_the_bits_of_the_whole(chip):
    q, (k, v), order = torch.randn(1, 4, 128, 32), torch.randn(2, 1, 2, 128, 32), torch.randperm(4)
    whole = read(prefill(put(chip, q), put(chip, k), put(chip, v)))
    caches = [put(chip, each.reshape(2, 4, 32, 32).transpose(0, 1)[order]) for each in (k, v)]
    table = indices(chip, [order.argsort().tolist()])
    first = chunked(put(chip, q[:, :, :64]), *caches, table, 0)
    second = chunked(put(chip, q[:, :, 64:]), *caches, table, chunk_start_idx_tensor=indices(chip, [64]))
    assert torch.equal(torch.cat([read(first), read(second)], dim=2), whole)


def test_a_trace_reads_each_devices_positions_and_pages_at_each_replay(open_mesh):
    mesh = open_mesh(1, 2, trace_region_size=1 << 20)
    q, (k, v) = torch.randn(1, 1, 4, 32), torch.randn(2, 6, 1, 32, 32)
    table, positions = indices(mesh, [[0, 0, 0]] * 2, dim=0), indices(mesh, [0, 0], dim=0)
    tensors = put(mesh, q), put(mesh, k), put(mesh, v), table
    paged_decode(*tensors, cur_pos_tensor=positions)
    trace = ttnn.begin_trace_capture(mesh)
    out = paged_decode(*tensors, cur_pos_tensor=positions)
    ttnn.end_trace_capture(mesh, trace)
    for pages, places in (([[5, 1, 2], [0, 3, 4]], [70, 3]), ([[2, 0, 1], [4, 3, 5]], [70, 95])):
        for values, tensor in ((pages, table), (places, positions)):
            ttnn.copy_host_to_device_tensor(indices(mesh, values, dim=0).cpu(), tensor)
        ttnn.execute_trace(mesh, trace)
        for actual, own, place in zip(parts(out), pages, places, strict=True):
            keys, values = (each[own].reshape(1, 1, -1, 32)[:, :, : place + 1] for each in (k, v))
            assert error(actual, scaled_dot_product_attention(q, keys, values)) < 0.04


@pytest.mark.parametrize(
    ("pages", "position", "message"),
    [
        ([0, 1], 64, r"cur_pos_tensor\[0\] is 64.* use 0 to 63"),
        ([0, 1], -2, "-1 for an idle user"),
        ([0, 2], 40, r"page_table_tensor\[0, 1\] is 2.* use pages 0 to 1"),
        ([-1, 0], 5, r"page_table_tensor\[0, 0\] is -1"),
    ],
)
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_an_index_out_of_range_is_a_hazard(chip, backend, pages, position, message):
    q, cache = put(chip, torch.randn(1, 1, 4, 32)), put(chip, torch.randn(2, 1, 32, 32))
    with ttnn.backend(backend), pytest.warns(ttnn.HazardWarning, match=message) as caught:
        out = paged_decode(q, cache, cache, indices(chip, [pages]), cur_pos_tensor=indices(chip, [position]))
    assert [each.filename for each in caught] == [__file__]
    assert read(out).isfinite().all()


def test_idle_users_and_unused_pages_need_no_valid_entries(chip):
    q, cache = put(chip, torch.randn(1, 2, 4, 32)), put(chip, torch.randn(2, 1, 32, 32))
    for places in ([31, -1], [-1, -1]):
        out = read(
            paged_decode(q, cache, cache, indices(chip, [[1, 99], [-1, -1]]), cur_pos_tensor=indices(chip, places))
        )
        assert [bool(each.any()) for each in out[0]] == [place >= 0 for place in places]


@pytest.mark.parametrize(
    ("start", "taken", "remedy"),
    [(70, 64, "both chunk sizes"), (-32, 0, "both chunk sizes"), (1 << 30, 128, "add pages")],
)
def test_a_start_that_the_chip_does_not_check_is_a_hazard(chip, start, taken, remedy):
    q, cache = (
        put(chip, torch.randn(1, 1, 32, 32)),
        put(chip, torch.randn(5, 1, 32, 32) * (torch.arange(5) < 4).view(5, 1, 1, 1)),
    )
    with pytest.warns(ttnn.HazardWarning, match=remedy):
        out = chunked(q, cache, cache, indices(chip, [[0, 1, 2, 3]]), chunk_start_idx_tensor=indices(chip, [start]))
    assert torch.equal(read(out), read(chunked(q, cache, cache, indices(chip, [[0, 1, 2, 3, 4]]), taken)))


def test_the_chip_takes_dim_1_of_a_decode_mask_to_be_1(chip):
    q, cache, masks = (
        put(chip, torch.randn(1, 2, 4, 32)),
        put(chip, torch.randn(2, 1, 32, 32)),
        torch.randn(4, 1, 4, 32),
    )
    for count in (1, 2):
        with pytest.warns(ttnn.HazardWarning, match=rf"first {count} of these masks. Make it \[2, 1, 4, 32\]"):
            out = decode(q, cache, cache, is_causal=False, attn_mask=put(chip, masks.view(count, -1, 4, 32)))
        assert torch.equal(
            read(out), read(decode(q, cache, cache, is_causal=False, attn_mask=put(chip, masks[:count])))
        )


def test_a_paged_mask_must_reach_as_far_as_the_table(chip):
    q, cache, mask = (put(chip, torch.randn(shape)) for shape in ((1, 1, 4, 32), (2, 1, 32, 32), (1, 1, 4, 32)))
    with pytest.warns(ttnn.HazardWarning, match="has 32 columns.* Give it 64"):
        paged_decode(q, cache, cache, indices(chip, [[0, 1]]), is_causal=False, attn_mask=mask)


def square(left=0):
    return ttnn.CoreRangeSet([ttnn.CoreRange((left, 0), (left + 1, 1))])


@pytest.mark.parametrize(
    ("cores", "height", "order", "sub_grid", "is_sound"),
    [
        (square(), 32, "ROW_MAJOR", None, True),
        (square(3), 32, "ROW_MAJOR", square(3), True),
        (square(), 32, "COL_MAJOR", None, False),
        (square(), 64, "ROW_MAJOR", None, False),
        (square(3), 32, "ROW_MAJOR", None, False),
        (square(), 32, "ROW_MAJOR", square(3), False),
    ],
)
def test_each_user_of_a_sharded_q_must_lie_where_the_chip_reads_it(chip, cores, height, order, sub_grid, is_sound):
    shards = ttnn.ShardSpec(cores, [height, 32], ttnn.ShardOrientation[order])
    memory = ttnn.MemoryConfig(ttnn.TensorMemoryLayout.HEIGHT_SHARDED, ttnn.BufferType.L1, shards)
    q, cache = put(chip, torch.randn(1, 4, 4, 32), memory=memory), put(chip, torch.randn(4, 1, 32, 32))
    config = chunks(0, 0, sub_core_grids=sub_grid)
    config.compute_with_storage_grid_size = 2, 2
    with nullcontext() if is_sound else pytest.warns(ttnn.HazardWarning, match="one user from each of the first 4"):
        decode(q, cache, cache, cur_pos=[5] * 4, program_config=config)


def sharded_table(mesh, dtype):
    return put(mesh, torch.zeros(2, 32, dtype=torch.int32), dtype, on_cores([(0, 0)], 32), layout=ROW_MAJOR)


DECODE_REFUSALS = {
    r"cur_pos is \[\]": lambda m, *x: decode(*x),
    r"cur_pos is \[0, 32\]": lambda m, *x: decode(*x, cur_pos=[0, 32], is_causal=False),
    r"cur_pos is \[32\]": lambda m, *x: decode(*x, cur_pos=[32], cur_pos_tensor=indices(m, [0, 0])),
    "leave share_cache out": lambda m, *x: decode(*x, cur_pos=[0, 0], share_cache=True),
    "in 2 dims": lambda m, *x: paged_decode(*x, indices(m, 0), is_causal=False),
    "sharded, make it uint16": lambda m, *x: paged_decode(*x, sharded_table(m, ttnn.int32), is_causal=False),
}


@pytest.mark.parametrize("message", DECODE_REFUSALS)
def test_decode_refusals(chip, message):
    q, cache = put(chip, torch.randn(1, 2, 4, 32)), put(chip, torch.randn(2, 1, 32, 32))
    with pytest.raises(ttnn.Refusal, match=message):
        DECODE_REFUSALS[message](chip, q, cache, cache)


def test_a_layer_with_sharded_heads_gives_the_same_on_two_ranks(tmp_path):
    for options in ([], ["--ranks", 2]):
        output_of(meshtwin("run", "--strict", *options, PROGRAMS / "sharded_heads.py", tmp_path))
    alone = json.loads((tmp_path / "rank0of1.json").read_text())
    assert [json.loads((tmp_path / f"rank{rank}of2.json").read_text()) for rank in range(2)] == [alone] * 2
    whole, *steps = map(torch.tensor, alone)
    assert error(torch.cat(steps, 2), whole[:, :, 31:34]) < 0.05  # decoding a token gives what prefill gave for it


def peak_bytes(function):
    """The host's arrays are NumPy's, which reports them to tracemalloc. The first call makes the tables."""
    function()
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_decode_does_not_copy_the_cache(chip):
    q, cache = put(chip, torch.randn(1, 1, 4, 64)), ttnn.zeros([1, 1, 1 << 15, 64], ttnn.bfloat16, TILE, chip)
    assert 0 < peak_bytes(lambda: decode(q, cache, cache, cur_pos=[30_000])) < 2 * cache.volume() / 20


def test_prefill_takes_memory_in_proportion_to_the_sequence(chip):
    short, long = (ttnn.zeros([1, 1, length, 32], ttnn.bfloat16, TILE, chip) for length in (256, 2560))
    assert peak_bytes(lambda: prefill(long, long, long)) < 11 * peak_bytes(lambda: prefill(short, short, short))


@pytest.mark.parametrize("scale", [0.1, 1, np.float32(0.1), np.float64(0.5)])
def test_a_chunk_takes_only_a_scale_that_is_a_float32(chip, scale):
    q, cache = (put(chip, torch.ones(pages, 1, 32, 32), ttnn.bfloat16) for pages in (1, 2))
    table = put(chip, torch.tensor([[0, 1]]), ttnn.int32, layout=ttnn.ROW_MAJOR_LAYOUT)
    with pytest.raises(TypeError, match="exactly a float32"):
        ttnn.transformer.chunked_scaled_dot_product_attention(q, cache, cache, table, 0, scale=scale)
    ttnn.transformer.chunked_scaled_dot_product_attention(q, cache, cache, table, 0, scale=float(np.float32(scale)))
    ttnn.transformer.scaled_dot_product_attention(q, q, q, scale=scale)
