"""Ops that move values, beyond what the recordings show: on any shape, on several devices, and through views."""

import random
import tracemalloc
import warnings

import pytest
import torch
import torch.nn.functional as F

import meshtwin as ttnn
from helpers import L1, ROW_MAJOR, TILE, parts, put, read, small_integers

BLOCKS = [ttnn.bfloat8_b, ttnn.bfloat4_b]
DTYPES = [ttnn.float32, ttnn.bfloat16, *BLOCKS]
MOVES = {
    "reshape rows": (lambda x: ttnn.reshape(x, [6, 5, 40]), lambda x: x.reshape(6, 5, 40)),
    "reshape columns": (lambda x: x.reshape([-1, 24]), lambda x: x.reshape(-1, 24)),
    "permute": (lambda x: ttnn.permute(x, [1, 0, 2]), lambda x: x.permute(1, 0, 2)),
    "transpose": (lambda x: ttnn.transpose(x, -1, 0), lambda x: x.transpose(-1, 0)),
    "concat batch": (lambda x: ttnn.concat([x, x[:1]]), lambda x: torch.cat([x, x[:1]])),
    "slice of tiles": (lambda x: x[1:, :9, 32:], lambda x: x[1:, :9, 32:]),
    "pad within tiles": (lambda x: ttnn.pad(x, [2, 16, 64], [0, 0, 0], 2), lambda x: F.pad(x, (0, 24, 0, 1), value=2)),
    "clone": (lambda x: ttnn.clone(x, dtype=ttnn.bfloat16, memory_config=L1), lambda x: x),
    "host and back": (lambda x: x.cpu().to(x.device()), lambda x: x),
    "scalars": (lambda x: 2 * x + 1, lambda x: 2 * x + 1),
    "relu": (ttnn.relu, torch.relu),
}
NOT_FOR_BFLOAT4 = {
    "concat rows": (lambda x: ttnn.concat([x, x[:, :3]], 1), lambda x: torch.cat([x, x[:, :3]], 1)),
    "concat columns": (lambda x: ttnn.concat([x, x], -1), lambda x: torch.cat([x, x], -1)),
    "index": (lambda x: x[1, ..., -3:], lambda x: x[1, ..., -3:]),
    "pad by tiles": (
        lambda x: ttnn.pad(x, [(0, 1), (0, 40), (0, 30)], 3),
        lambda x: F.pad(x, (0, 30, 0, 40, 0, 1), value=3),
    ),
    "rows and back": (lambda x: ttnn.to_layout(x.to(ROW_MAJOR), TILE), lambda x: x),
    "repeat": (lambda x: ttnn.repeat(x, [2, 3]), lambda x: x.repeat(1, 2, 3)),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", MOVES | NOT_FOR_BFLOAT4)
def test_each_device_moves_its_own_part(open_mesh, name, dtype):
    ours, theirs = (MOVES | NOT_FOR_BFLOAT4)[name]
    values = small_integers(4, 15, 40)
    x = put(open_mesh(1, 2), values, dtype, dim=0)
    if name in NOT_FOR_BFLOAT4 and dtype is ttnn.bfloat4_b:
        with pytest.raises(ttnn.Refusal, match=r"bfloat4_b .*typecast"):
            ours(x)
        return
    for actual, part in zip(parts(ours(x)), values.chunk(2), strict=True):
        assert torch.equal(actual, theirs(part))


def random_move(rng, shape, layout):
    """A pair of functions, ours and PyTorch's."""
    rank = len(shape)
    dim, order = rng.randrange(-rank, rank), rng.sample(range(rank), rank)
    counts = rng.choices([1, 1, 2, 3], k=rank + rng.randrange(2))
    starts = [rng.choice([0, 32 * (n > 32), rng.randrange(n)]) for n in shape]
    index = tuple(slice(start, rng.randint(start + 1, n)) for start, n in zip(starts, shape, strict=True))
    margins = [(rng.choice([0, 2]) * (layout is ROW_MAJOR), rng.choice([0, 1, 32])) for _ in shape]
    flat = [size for pair in reversed(margins) for size in pair]
    return rng.choice(
        [
            (lambda x: x[index], lambda x: x[index]),
            (lambda x: ttnn.permute(x, order, 1.0), lambda x: x.permute(order)),
            (lambda x: ttnn.concat([x, x, x], dim), lambda x: torch.cat([x, x, x], dim)),
            (lambda x: ttnn.pad(x, margins, 0), lambda x: F.pad(x, flat)),
            (lambda x: ttnn.repeat(x, counts), lambda x: x.repeat(counts)),
            (lambda x: ttnn.repeat_interleave(x, 3, dim), lambda x: x.repeat_interleave(3, dim)),
            (lambda x: ttnn.reshape(x, shape[::-1], pad_value=2.0), lambda x: x.reshape(shape[::-1])),
            (lambda x: ttnn.chunk(x, 3, dim)[-1], lambda x: x.chunk(3, dim)[-1]),
            (lambda x: ttnn.unsqueeze(x, dim), lambda x: x.unsqueeze(dim)),
            (lambda x: ttnn.squeeze(x), lambda x: x.squeeze()),
            (lambda x: ttnn.full_like(x, 3), lambda x: torch.full_like(x, 3)),
        ]
    )


@pytest.mark.filterwarnings("ignore::meshtwin.UnverifiedWarning")
@pytest.mark.parametrize("dtype", [*DTYPES[:3], ttnn.int32, ttnn.uint16])
def test_random_moves_agree_with_torch(chip, dtype):
    rng = random.Random(dtype.name)
    for _ in range(150):
        rank = rng.randint(1, 5)
        shape = rng.choices([1, 2, 3], k=max(rank - 2, 0)) + rng.choices([1, 5, 32, 33, 64, 70], k=min(rank, 2))
        layout = TILE if dtype in BLOCKS else rng.choice([TILE, ROW_MAJOR])
        values, (ours, theirs) = small_integers(*shape).abs(), random_move(rng, shape, layout)
        assert torch.equal(read(ours(put(chip, values, dtype, layout=layout))), theirs(values)), (shape, layout)


def tiles_of(x):
    """With the padding."""
    return read(ttnn.reshape(x, x.padded_shape, x.padded_shape))


@pytest.mark.parametrize("dtype", DTYPES[:3])
def test_what_the_padding_holds(chip, dtype):
    values = small_integers(2, 40, 50)
    x, zero_padded = put(chip, values, dtype), F.pad(values, (0, 14, 0, 24))
    assert torch.equal(tiles_of(x), zero_padded)
    assert torch.equal(tiles_of(x[:, :5, :7]), values[:, :32, :32])
    assert torch.equal(tiles_of(x[1:, 32:35]), zero_padded[1:, 32:])
    assert torch.equal(tiles_of(ttnn.transpose(x[:, :5, :7], 1, 2)), values[:, :32, :32].mT)
    assert torch.equal(tiles_of(ttnn.concat([x[:, :5, :7]] * 2)), values[:, :32, :32].repeat(2, 1, 1))
    assert torch.equal(tiles_of(ttnn.clone(x[:, :5, :7], dtype=ttnn.float32)), values[:, :32, :32])
    assert torch.equal(tiles_of(x[:, :5, :7].cpu().to(chip)), values[:, :32, :32])
    with_twos = F.pad(values, (0, 14, 0, 24), value=2)
    assert torch.equal(tiles_of(ttnn.from_torch(values, dtype, layout=TILE, device=chip, pad_value=2)), with_twos)
    assert torch.equal(tiles_of(ttnn.to_layout(x.to(ROW_MAJOR), TILE, dtype, pad_value=2)), with_twos)
    assert torch.equal(tiles_of(ttnn.fill_implicit_tile_padding(x, 2)), with_twos)
    assert torch.equal(tiles_of(x), zero_padded if dtype in BLOCKS else with_twos)


def in_shards(shape, strategy):
    return ttnn.create_sharded_memory_config(shape, ttnn.CoreGrid(y=1, x=2), ttnn.ShardStrategy[strategy])


def test_a_slice_of_everything_makes_the_shards_that_are_asked_for(chip):
    values = small_integers(64, 96)
    (y,) = ttnn.split(put(chip, values), 64, memory_config=ttnn.L1_WIDTH_SHARDED_MEMORY_CONFIG)
    assert list(y.memory_config().shard_spec.shape) == [64, 32] and torch.equal(read(y), values)
    assert ttnn.slice(y, [0, 0], [64, 96]).buffer_address() == y.buffer_address()


@pytest.mark.parametrize("dtype", DTYPES[1:3])
def test_a_pad_within_tiles_moves_only_into_shards_or_out_of_them(chip, dtype):
    values, shards = small_integers(60, 64), in_shards((64, 64), "WIDTH")
    x = put(chip, values, dtype)
    assert ttnn.pad(x, [(0, 2), (0, 0)], 1, memory_config=L1).memory_config() == x.memory_config()
    y = ttnn.pad(x, [(0, 2), (0, 0)], 1, memory_config=shards)
    z = ttnn.pad(y, [(0, 2), (0, 0)], 1, memory_config=L1)
    assert (y.memory_config(), z.memory_config()) == (shards, L1)
    assert torch.equal(read(z), F.pad(values, (0, 0, 0, 4), value=1))


def test_a_view_keeps_its_shards(chip):
    own, other = in_shards((64, 64), "WIDTH"), in_shards((64, 64), "HEIGHT")
    x = ttnn.to_memory_config(put(chip, small_integers(64, 64)), own)
    view = ttnn.reshape(x, [2, 32, 64], memory_config=other)
    assert (view.memory_config(), view.buffer_address()) == (own, x.buffer_address())
    assert ttnn.reshape(x, [64, 64], memory_config=other).memory_config() == other


@pytest.mark.filterwarnings("ignore::meshtwin.UnverifiedWarning")
def test_interleaved_rows_pass_the_register(chip):
    host = ttnn.from_torch(torch.full((1, 3, 40), 2.0**-130), ttnn.bfloat16, layout=TILE, pad_value=2)
    x = host.to(chip)
    assert read(ttnn.repeat_interleave(x, 2, 0)).all()
    assert not tiles_of(ttnn.repeat_interleave(x, 2, 1)).any()


def test_an_empty_slice_shows_no_padding(chip):
    assert put(chip, torch.ones(20, 40))[32:32].shape == [0, 40]


def test_padding_that_no_rule_gives_is_zeros_with_a_warning(chip):
    y = put(chip, torch.ones(5, 32)) + 1
    with pytest.warns(ttnn.UnverifiedWarning, match="fill_implicit_tile_padding") as caught:
        assert torch.equal(tiles_of(y), F.pad(torch.full((5, 32), 2.0), (0, 0, 0, 27)))
    assert [each.filename for each in caught] == [__file__]
    with pytest.warns(ttnn.UnverifiedWarning, match="padding rows"):
        ttnn.transpose(ttnn.typecast(y, ttnn.bfloat8_b), 0, 1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ttnn.transpose(y, 0, 1)
        assert tiles_of(ttnn.fill_implicit_tile_padding(y, 7))[-1, 0] == 7


def test_a_view_that_hides_rows_shares_its_buffer(open_mesh):
    mesh, values = open_mesh(1, 2), small_integers(4, 32, 40)
    x = put(mesh, values, dim=0)
    few = ttnn.reshape(x, (2, 5, 40), (2, 32, 64))
    assert few.buffer_address() == x.buffer_address()
    ttnn.add(x, 1, output_tensor=x)
    assert torch.equal(torch.cat(parts(few)), values[:, :5] + 1)
    ttnn.copy(put(mesh, values[:, 9:14], dim=0), few)
    assert torch.equal(torch.cat(parts(x)), F.pad(values[:, 9:14], (0, 0, 0, 27)))
    ttnn.deallocate(few)
    assert not x.is_allocated()


def test_a_trace_reads_a_view_that_hides_rows_afresh(open_mesh):
    chip = open_mesh(1, 1, trace_region_size=1 << 20)
    x = put(chip, torch.zeros(32, 64))
    ttnn.neg(x + 1)
    trace = ttnn.begin_trace_capture(chip)
    y = ttnn.neg(ttnn.reshape(x + 1, ttnn.Shape([3, 64])))
    ttnn.end_trace_capture(chip, trace)
    for _ in range(2):
        values = small_integers(32, 64)
        ttnn.copy_host_to_device_tensor(ttnn.from_torch(values, ttnn.bfloat16, layout=TILE), x)
        ttnn.execute_trace(chip, trace)
        assert torch.equal(read(y), -(values[:3] + 1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ttnn.reshape(x, [5, 64]), "cannot hold the 2,048 elements"),
        (lambda x: ttnn.reshape(x, [40, 64], [64, 64]), r"no more than the \[32, 64\]"),
        (lambda x: ttnn.reshape(x, [5, 64], [5, 64]), "must be whole tiles"),
        (lambda x: x[:, :100], "clamps no bound; use 0 to 64"),
        (lambda x: x.cpu()[::2], "host tensor takes only 1"),
        (lambda x: ttnn.concat([x, x], output_tensor=x), "takes no output_tensor"),
        (lambda x: ttnn.ones_like(x, optional_tensor=x[:5]), "optional_tensor cannot hold"),
        (lambda x: ttnn.arange(0, 5, 0), "never leads from 0 to 5"),
        (lambda x: ttnn.arange(2**40), "from 0 to 2147483647"),
    ],
)
def test_refusals_name_the_remedy(chip, call, message):
    with pytest.raises((ttnn.Refusal, ValueError), match=message):
        call(put(chip, torch.zeros(32, 64)))


@pytest.mark.parametrize(
    "move",
    [
        lambda x: x[2048:2080],
        lambda x: x[7:9, 5:900:3],
        lambda x: ttnn.pad(x[:33], [(0, 40), (0, 1)], 1.0),
        lambda x: ttnn.concat([x[:32], x[64:70]]),
    ],
)
def test_a_part_of_a_large_tensor_costs_its_own_memory(chip, move):
    """The host's arrays are NumPy's, which reports them to tracemalloc."""
    x = ttnn.zeros([4096, 2048], ttnn.bfloat16, TILE, chip)
    tracemalloc.start()
    try:
        result = move(x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 2 * result.logical_volume() <= peak < 2 * x.volume() / 10


def test_groups_that_ttnn_ignores_warn(chip):
    a, b = small_integers(32, 64), small_integers(32, 32)
    with pytest.warns(ttnn.HazardWarning, match="ignores groups=2"):
        joined = ttnn.concat([put(chip, a), put(chip, b)], -1, groups=2)
    assert torch.equal(read(joined).float(), torch.cat([a, b], -1).float())


def test_a_write_into_a_slice_spares_copies_and_the_columns_beside_it(open_mesh):
    mesh = open_mesh(1, 2)
    old, new = small_integers(3, 100), small_integers(4, 9)
    into = put(mesh, old, layout=ROW_MAJOR)
    kept = ttnn.clone(into)
    ttnn.experimental.slice_write(put(mesh, new, dim=0, layout=ROW_MAJOR), into, [0, 40], [3, 83], [2, 5])
    for part, own, written in zip(parts(into), parts(kept), new.chunk(2), strict=True):
        assert torch.equal(own.float(), old.float())
        own[::2, 40:83:5] = written
        assert torch.equal(part, own)
