"""Heads that stay row-major in decode, and positions and page tables that have a copy on each core."""

import pytest
import torch

import meshtwin as ttnn
from decoding import indices, on_cores, per_user, refill
from helpers import ROW_MAJOR, captured, put, read, small_integers

ops = ttnn.experimental
paged_decode = ttnn.transformer.paged_scaled_dot_product_attention_decode
CORES = [(x, y) for y in range(2) for x in range(2)]
TABLE, POSITIONS = [[3, 0], [1, 2]], [[40, 7]]


def rows_on(mesh, values, cores, dtype=ttnn.bfloat16):
    """An equal share of the rows on each core."""
    grid = ttnn.CoreRangeSet([ttnn.CoreRange(each, each) for each in cores])
    shape = [values.numel() // values.shape[-1] // len(cores), values.shape[-1]]
    shards = ttnn.ShardSpec(grid, shape, ttnn.ShardOrientation.ROW_MAJOR)
    memory = ttnn.MemoryConfig(ttnn.TensorMemoryLayout.HEIGHT_SHARDED, ttnn.BufferType.L1, shards)
    return put(mesh, values, dtype, memory, layout=ROW_MAJOR)


def copied(mesh, rows, dtype, cores=CORES):
    return rows_on(mesh, torch.tensor(rows, dtype=torch.int32).repeat(len(cores), 1), cores, dtype)


def rotated(mesh, q, k, cos, sin, matrix, table_cores=CORES):
    pair = rows_on(mesh, q, CORES[:2]), rows_on(mesh, k, CORES[2:])
    tables = (rows_on(mesh, each, table_cores) for each in (cos, sin))
    matrices = put(mesh, matrix.repeat(1, 1, 4, 1), memory=on_cores(CORES, 32))
    return torch.cat([read(x) for x in ops.rotary_embedding_llama_fused_qk(*pair, *tables, matrices)], 1)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(("heads", "width"), [(8, 128), (32, 32), (4, 256)])
def test_the_matrix_meets_a_users_values_as_one_tile(chip, backend, heads, width):
    x, cos, sin = (small_integers(1, 4, heads, width, largest=1) for _ in range(3))
    matrix, i = small_integers(32, 32, largest=1), torch.arange(1024)
    row, column = 16 * (i // 512) + i // 16 % 16, 16 * (i // 256 % 2) + i % 16
    tiles = torch.zeros(4, 32, 32)
    tiles[:, row, column] = x.view(4, 1024)
    expected = x * cos + (tiles @ matrix)[:, row, column].view(x.shape) * sin
    with ttnn.backend(backend):
        assert torch.equal(rotated(chip, x[:, :2], x[:, 2:], cos, sin, matrix), expected)


def test_rows_meet_the_tables_on_their_own_cores(chip):
    x, cos = small_integers(1, 4, 8, 128), small_integers(1, 4, 8, 128)
    out = rotated(chip, x[:, :2], x[:, 2:], cos, cos * 0, torch.eye(32), table_cores=CORES[::-1])
    assert torch.equal(out, x * cos.flip(1))
    with pytest.raises(ttnn.Refusal, match="a row for each of the 8 heads"):
        rotated(chip, x[:, :2], x[:, 2:], cos[:, :, :1], cos[:, :, :1], torch.eye(32))


def update(mesh, positions, table, kv_heads=2):
    torch.manual_seed(1)
    caches, values = [put(mesh, torch.zeros(4, kv_heads, 32, 128)) for _ in "kv"], small_integers(2, 1, 2, 8, 128)
    k, v = rows_on(mesh, values[0], CORES[:2]), rows_on(mesh, values[1], CORES[2:])

    def program():
        ops.paged_fused_update_cache(caches[0], k, caches[1], v, update_idxs_tensor=positions, page_table=table)

    return program, caches, values[:, 0, :, :kv_heads]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_an_update_of_rows_follows_sharded_indices_in_a_trace(chip, backend):
    with ttnn.backend(backend):
        positions = copied(chip, POSITIONS, ttnn.int32)
        program, caches, values = update(chip, positions, copied(chip, TABLE, ttnn.uint16))
        replay = captured(chip, program)[1]
        refill(positions, torch.tensor([[-1, 33]] * 4, dtype=torch.int32))
        replay()
    expected = torch.zeros(2, 4, 2, 32, 128)
    expected[:, 0, :, 8], expected[:, 1, :, 7], expected[:, 2, :, 1] = values[:, 0], values[:, 1], values[:, 1]
    assert torch.equal(torch.stack([*map(read, caches)]), expected)


def attention(mesh, positions, table):
    torch.manual_seed(1)
    q, k, v = per_user(mesh, torch.randn(1, 2, 4, 32)), *(put(mesh, torch.randn(4, 1, 32, 32)) for _ in "kv")
    config = ttnn.SDPAProgramConfig(compute_with_storage_grid_size=(2, 2), q_chunk_size=0, k_chunk_size=32)
    return read(paged_decode(q, k, v, table, cur_pos_tensor=positions, program_config=config))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_sharded_indices_change_no_bit_of_attention(chip, backend):
    with ttnn.backend(backend):
        sharded = attention(chip, copied(chip, POSITIONS, ttnn.int32), copied(chip, TABLE, ttnn.uint16))
        assert torch.equal(sharded, attention(chip, indices(chip, POSITIONS[0]), indices(chip, TABLE)))


@pytest.mark.parametrize("run", [attention, lambda *given: update(*given)[0]()], ids=["attention", "update"])
def test_each_core_needs_the_same_copy(chip, run):
    positions, table = copied(chip, POSITIONS, ttnn.int32), copied(chip, TABLE, ttnn.uint16)
    with pytest.warns(ttnn.HazardWarning, match=r"\[2, 1\] differs from \[0, 1\]"):
        run(chip, rows_on(chip, torch.tensor([[40, 7], [40, 7], [40, 8], [40, 7]]), CORES, ttnn.int32), table)
    with pytest.warns(ttnn.HazardWarning, match=r"page_table.*\[7, 0\] differs from \[1, 0\]"):
        run(chip, positions, rows_on(chip, torch.tensor(TABLE * 3 + [[3, 0], [2, 2]]), CORES, ttnn.uint16))
    with pytest.warns(ttnn.HazardWarning, match=r"core \(1, 1\) has none"):
        run(chip, copied(chip, POSITIONS, ttnn.int32, CORES[:3]), table)
    with pytest.raises(ttnn.Refusal, match="each core needs a whole copy"):
        run(chip, copied(chip, POSITIONS * 2, ttnn.int32), table)
    with pytest.raises(ttnn.Refusal, match="uint16"):
        run(chip, positions, copied(chip, TABLE, ttnn.int32))
    with pytest.raises(ttnn.Refusal, match="int32"):
        run(chip, positions, indices(chip, TABLE, ttnn.uint16))
