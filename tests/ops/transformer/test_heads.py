"""What the recordings of rotary embeddings, heads and embedding do not show."""

import warnings

import pytest
import torch
import torch.nn.functional as F

import meshtwin as ttnn
from decoding import any_bits, indices, on_cores, per_user, refill, same_values
from helpers import L1, ROW_MAJOR, TILE, compute, parts, put, read, small_integers

ops = ttnn.experimental


@pytest.fixture(autouse=True)
def guesses_are_errors(monkeypatch):
    monkeypatch.setattr("meshtwin.runtime.guesses._admitted", set())
    warnings.simplefilter("error", ttnn.UnverifiedWarning)


def padded_with(mesh, values, fill, dtype=ttnn.bfloat16):
    return ttnn.from_torch(values, dtype, layout=TILE, device=mesh, pad_value=fill)


def with_padding(x):
    return read(ttnn.reshape(x, x.padded_shape, x.padded_shape))


def halves_matrix():
    return torch.kron(torch.tensor([[0.0, 1.0], [-1.0, 0.0]]), torch.eye(16))[None, None]


@pytest.mark.parametrize("dtype", [ttnn.bfloat16, ttnn.bfloat8_b, ttnn.float32])
def test_splitting_and_joining_keep_any_value_and_the_padding(chip, dtype):
    x = padded_with(chip, any_bits(2, 1, 20, 256), 0.5, dtype)
    q, k, v = ops.nlp_create_qkv_heads(x, num_heads=2, num_kv_heads=1, transpose_k_heads=False)
    joined = torch.cat([with_padding(ops.nlp_concat_heads(each)) for each in (q, k, v)], -1)
    assert same_values(joined, with_padding(x))


def test_padding_rows_share_the_exponents_of_a_transposed_k(chip):
    values = torch.randn(1, 1, 20, 96)
    x = padded_with(chip, values, 64.0, ttnn.bfloat8_b)
    k = read(ops.nlp_create_qkv_heads(x, num_heads=1)[1])
    assert torch.equal(k, read(ttnn.transpose(x, -1, -2))[:, :, 32:64]) and torch.equal(
        k[..., 16:], k[..., 16:].round()
    )
    with pytest.warns(ttnn.UnverifiedWarning, match="padding rows"):
        ops.nlp_create_qkv_heads(ttnn.exp(x), num_heads=1)


def test_heads_that_are_not_whole_tiles(chip):
    with pytest.warns(ttnn.UnverifiedWarning), pytest.warns(ttnn.HazardWarning, match="pad each head"):
        ops.nlp_create_qkv_heads(put(chip, torch.randn(1, 1, 32, 288)), num_heads=2)
    with pytest.raises(ttnn.Refusal, match="past the end of the result"):
        ops.nlp_concat_heads(put(chip, torch.randn(1, 4, 32, 48)))


def test_rows_that_the_chip_never_writes_hold_zeros_and_raise_no_warning(chip):
    values = small_integers(1, 1, 3, 256)
    q, k, _ = ops.nlp_create_qkv_heads_decode(ttnn.abs(put(chip, values)), num_heads=2, num_kv_heads=1)
    ones, zeros = (put(chip, torch.full((1, 1, 32, 64), each)) for each in (1.0, 0.0))
    rotated = ops.rotary_embedding(k, ones, zeros, 7)
    assert torch.equal(read(rotated), F.pad(read(k), (0, 0, 0, 31)))
    assert torch.equal(read(ops.nlp_concat_heads_decode(q, num_heads=2)), F.pad(values[..., :128].abs(), (0, 0, 0, 29)))


def test_the_cores_of_decode_results(chip):
    def cores(x):
        return [
            (each.start.x, each.start.y, each.end.x, each.end.y) for each in x.memory_config().shard_spec.grid.ranges()
        ]

    grid = ttnn.CoreRangeSet([ttnn.CoreRange((1, 0), (3, 1)), ttnn.CoreRange((5, 0), (6, 7))])
    memory = ttnn.create_sharded_memory_config([32, 32], grid, ttnn.ShardStrategy.HEIGHT, None, True)
    x = put(chip, torch.randn(1, 1, 9, 320))
    q, _, _ = ops.nlp_create_qkv_heads_decode(x, num_heads=8, num_kv_heads=1, memory_config=memory)
    assert cores(q) == [(1, 0, 3, 1), (5, 0, 6, 0), (5, 1, 5, 1)]
    assert cores(ops.nlp_concat_heads_decode(q, num_heads=8, sub_core_grids=grid)) == [(1, 0, 3, 1), (5, 0, 6, 0)]
    with pytest.raises(ttnn.Refusal, match="sub_core_grids"):
        ops.nlp_concat_heads_decode(q, num_heads=8)


def test_llamas_rotation_takes_the_padding_rows_along(chip):
    values, tables = torch.randn(1, 2, 20, 64), [put(chip, torch.randn(1, 2, 40, 64)) for _ in range(2)]
    operands = *tables, put(chip, torch.randn(1, 1, 32, 32))
    whole = ops.rotary_embedding_llama(put(chip, F.pad(values, (0, 0, 0, 12), value=0.5)), *operands)
    assert torch.equal(with_padding(ops.rotary_embedding_llama(padded_with(chip, values, 0.5), *operands)), read(whole))


def test_short_tables_meet_their_padding_and_then_zeros(chip):
    x, cos, sin = torch.ones(1, 2, 64, 32), torch.full((1, 2, 20, 32), 2.0), torch.zeros(1, 2, 20, 32)
    with pytest.warns(ttnn.HazardWarning, match="a row for each position"):
        y = ops.rotary_embedding_llama(
            put(chip, x), padded_with(chip, cos, 3), put(chip, sin), put(chip, halves_matrix())
        )
    assert read(y)[0, :, :, 0].tolist() == [[2] * 20 + [3] * 12 + [0] * 32] * 2


def rotated_by_user(x, cos, sin, matrices):
    return x * cos + (x.unflatten(-1, (-1, 32)) @ matrices[:, None]).flatten(-2) * sin


def decode_tables(mesh, cores, cos, sin, matrices):
    tables = [put(mesh, each, memory=on_cores(cores, 64)) for each in (cos, sin)]
    return *tables, put(mesh, matrices.reshape(1, 1, -1, 32), memory=on_cores(cores, 32))


def permutations(count):
    return torch.stack([torch.eye(32)[torch.randperm(32)] for _ in range(count)])


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_fused_q_and_k_meet_the_tables_on_their_own_cores(chip, backend):
    cores, places = [(x, y) for y in range(2) for x in range(4)], ([0, 1, 4, 5], [2, 3, 6, 7])
    values, (cos, sin), matrices = small_integers(2, 1, 4, 3, 64), small_integers(2, 1, 8, 1, 64), permutations(8)
    pair = [put(chip, x, memory=on_cores([cores[i] for i in at], 64)) for x, at in zip(values, places, strict=True)]
    with ttnn.backend(backend):
        results = ops.rotary_embedding_llama_fused_qk(*pair, *decode_tables(chip, cores, cos, sin, matrices))
    assert type(results) is tuple
    for result, x, at in zip(results, values, places, strict=True):
        assert torch.equal(read(result), rotated_by_user(x, cos[:, at], sin[:, at], matrices[at]))


def test_tables_on_other_cores_are_a_hazard(chip):
    x, (cos, sin), matrices = small_integers(1, 2, 3, 64), small_integers(2, 1, 2, 1, 64), permutations(2)
    tables = decode_tables(chip, [(1, 0), (2, 0)], cos, sin, matrices)
    with pytest.warns(ttnn.HazardWarning, match="on the cores of input_tensor"):
        y = read(ops.rotary_embedding_llama(per_user(chip, x), *tables, is_decode_mode=True))
    assert not y[:, 0].any() and torch.equal(y[:, 1:], rotated_by_user(x[:, 1:], cos[:, :1], sin[:, :1], matrices[:1]))


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("fidelity", ["LoFi", "HiFi2", "HiFi3", "HiFi4"])
def test_halves_of_one_tile_are_llamas_rotation(chip, fidelity, wide):
    x, cos, sin = (put(chip, any_bits(1, 1, 256, 32)) for _ in range(3))
    config = {"compute_kernel_config": compute(fidelity, wide)}
    expected = ops.rotary_embedding_llama(x, cos, sin, put(chip, halves_matrix()), **config)
    assert same_values(read(ops.rotary_embedding(x, cos, sin, **config)), read(expected))


def test_only_cores_with_fewer_rows_obey_the_compute_config(chip):
    x, cos, sin = (put(chip, torch.randn(1, heads, 64, 64)) for heads in (35, 1, 1))
    with pytest.warns(ttnn.UnverifiedWarning, match="fewer rows"):
        coarse = ops.rotary_embedding(x, cos, sin, compute_kernel_config=compute("LoFi"))
    differs = (read(coarse) != read(ops.rotary_embedding(x, cos, sin))).view(70, -1).any(1)
    assert differs.tolist() == [False] * 12 + [True] * 58  # 6 of the 64 cores get two tile rows


def test_the_shards_of_halves(chip):
    tables, asked = [put(chip, torch.randn(1, 1, 32, 64))] * 2, ttnn.L1_HEIGHT_SHARDED_MEMORY_CONFIG
    y = ops.rotary_embedding(put(chip, torch.randn(1, 70, 5, 64)), *tables, memory_config=asked)
    assert (list(y.memory_config().shard_spec.shape), y.memory_config().shard_spec.num_cores()) == ([64, 64], 35)
    x = per_user(chip, torch.randn(1, 3, 5, 64), row=2)
    assert ops.rotary_embedding(x, *tables, memory_config=y.memory_config()).memory_config() == x.memory_config()


def test_each_token_index_takes_its_row(chip):
    x, tables = put(chip, torch.randn(1, 2, 32, 64)), torch.randn(2, 1, 1, 40, 64)
    for token in (0, 1, 39):
        repeated = [put(chip, each[:, :, [token] * 32]) for each in tables]
        y = ops.rotary_embedding(x, *(put(chip, each) for each in tables), token)
        assert torch.equal(read(y), read(ops.rotary_embedding(x, *repeated)))


def test_a_trace_looks_up_the_tokens_of_the_day(open_mesh):
    mesh, values = open_mesh(1, 2), small_integers(50, 128, largest=99)
    tokens, weight = indices(mesh, [[0, 0, 0]], ttnn.uint32), put(mesh, values, dim=1, layout=ROW_MAJOR)
    ttnn.embedding(tokens, weight, layout=TILE)
    trace = ttnn.begin_trace_capture(mesh)
    rows = ttnn.embedding(tokens, weight, layout=TILE)
    ttnn.end_trace_capture(mesh, trace)
    refill(tokens, [[49, 3, 3]])
    ttnn.execute_trace(mesh, trace)
    for wrong in (50, 2**32 - 1):
        refill(tokens, [[1, wrong, 1]])
        with pytest.raises(ttnn.Refusal, match=f"index {wrong}, and weight has 50 rows"):
            ttnn.execute_trace(mesh, trace)
    assert torch.equal(torch.cat(parts(rows), -1), values[None, [49, 3, 3]])


def test_what_embedding_drops_is_a_hazard(chip):
    values = small_integers(9, 32)
    weight = put(chip, values, layout=ROW_MAJOR)
    with pytest.warns(ttnn.HazardWarning, match="middle dims"):
        rows = ttnn.embedding(indices(chip, [[[1, 2], [3, 4]]], ttnn.uint32), weight)
    assert torch.equal(read(rows), values[None, [1, 2]])
    with pytest.warns(ttnn.HazardWarning, match="layout=TILE_LAYOUT"):
        rows = ttnn.embedding(indices(chip, [1, 2], ttnn.uint32), weight, dtype=ttnn.float32, memory_config=L1)
    assert rows.dtype is ttnn.bfloat16


@pytest.mark.parametrize("transposed", [True, False])
def test_only_query_heads(chip, transposed):
    x = torch.randn(2, 1, 40, 256).bfloat16()
    options = {"num_heads": 4, "num_kv_heads": 0, "transpose_k_heads": transposed}
    q, k, v = ttnn.experimental.nlp_create_qkv_heads(put(chip, x, ttnn.bfloat16), **options)
    assert torch.equal(ttnn.to_torch(q), x.view(2, 40, 4, 64).transpose(1, 2))
    assert (list(k.shape), list(v.shape)) == ([2, 0, 64, 40] if transposed else [2, 0, 40, 64], [2, 0, 40, 64])


def test_shards_are_split_by_key_head_and_must_lie_on_the_first_cores(chip):
    values, options = small_integers(1, 1, 32, 256), {"num_heads": 4, "num_kv_heads": 2, "transpose_k_heads": False}
    column = ttnn.create_sharded_memory_config(values.shape, ttnn.CoreGrid(x=1, y=2), ttnn.ShardStrategy.WIDTH)
    x = put(chip, values, memory=column)
    with pytest.warns(ttnn.HazardWarning, match="the chip reads it on"):
        results = ops.nlp_create_qkv_heads(x, memory_config=ttnn.L1_HEIGHT_SHARDED_MEMORY_CONFIG, **options)
    heads = values.view(1, 32, 8, 32).transpose(1, 2)
    for result, taken in zip(results, ([0, 1, 4, 5], [2, 6], [3, 7]), strict=True):
        assert torch.equal(read(result), heads[:, taken])


def test_sharded_heads_are_joined_on_their_cores(chip):
    x, grid = torch.randn(1, 4, 32, 32).bfloat16(), ttnn.CoreGrid(x=2, y=1)
    heads = ttnn.create_sharded_memory_config(x.shape, grid, ttnn.ShardStrategy.HEIGHT)
    sharded = put(chip, x, ttnn.bfloat16, memory=heads)
    joined = ttnn.experimental.nlp_concat_heads(sharded, memory_config=ttnn.L1_WIDTH_SHARDED_MEMORY_CONFIG)
    assert joined.memory_config() == ttnn.create_sharded_memory_config((32, 128), grid, ttnn.ShardStrategy.WIDTH)
    assert torch.equal(ttnn.to_torch(joined)[:, 0], x.transpose(1, 2).flatten(2))
    with pytest.raises(ttnn.Refusal, match="WIDTH or BLOCK"):
        ttnn.experimental.nlp_concat_heads(sharded)


@pytest.mark.filterwarnings("error::meshtwin.HazardWarning")
def test_a_rotation_may_name_its_cores_in_other_ranges(chip):
    def on(*ranges):
        grid = ttnn.CoreRangeSet([ttnn.CoreRange((first, 0), (last, 0)) for first, last in ranges])
        shards = ttnn.ShardSpec(grid, (32, 32), ttnn.ShardOrientation.ROW_MAJOR)
        return ttnn.MemoryConfig(ttnn.TensorMemoryLayout.HEIGHT_SHARDED, ttnn.BufferType.L1, shards)

    shapes = (1, 2, 1, 32), (1, 2, 1, 32), (1, 2, 1, 32), (1, 1, 64, 32)
    operands = [put(chip, torch.ones(shape), ttnn.bfloat16, memory=on((0, 1))) for shape in shapes]
    ttnn.experimental.rotary_embedding_llama(*operands, is_decode_mode=True, memory_config=on((0, 0), (1, 1)))
    with pytest.raises(ttnn.HazardWarning, match="its own shard of the result"):
        ttnn.experimental.rotary_embedding_llama(*operands, is_decode_mode=True, memory_config=on((1, 1), (0, 0)))


def test_indices_in_bfloat16_lose_their_fraction(chip):
    table = torch.randn(100, 32).bfloat16()
    indices = put(chip, torch.tensor([[99, 0, 2.75]]), ttnn.bfloat16, layout=ttnn.ROW_MAJOR_LAYOUT)
    assert torch.equal(ttnn.to_torch(ttnn.embedding(indices, put(chip, table, ttnn.bfloat16)))[0], table[[99, 0, 2]])


def test_berts_heads_are_joined_on_a_chip_with_12_columns(open_mesh):
    values = small_integers(7, 16, 384, 64)
    with ttnn.machine("p150"):
        chip = open_mesh(1, 1, dispatch_core_config=ttnn.DispatchCoreConfig(ttnn.DispatchCoreType.ETH))
        joined = ops.concatenate_heads(put(chip, values), ttnn.CoreCoord(12, 9))
    assert torch.equal(read(joined), values.transpose(1, 2).flatten(2)[:, None])
