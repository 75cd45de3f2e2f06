"""The choice of tokens, random tensors, and the ops that pick values by their indices."""

import math

import pytest
import torch

import meshtwin as ttnn
from helpers import L1, ROW_MAJOR, parts, put, read, small_integers

pytestmark = pytest.mark.filterwarnings("ignore::meshtwin.UnverifiedWarning")
SHARES = torch.tensor([0.1, 0.4, 0.2, 0.3])  # of the tokens 100 to 103


def rows(mesh, values, dtype=ttnn.uint32):
    return put(mesh, torch.as_tensor(values), dtype, layout=ROW_MAJOR)


def sampler(mesh, k=32, p=1.0, scale=1.0):
    scores = torch.cat([SHARES.log(), torch.full([60], -99.0)]).expand(1, 1, 32, 64)
    settings = rows(mesh, [k] * 32), rows(mesh, [p] * 32, ttnn.bfloat16), rows(mesh, [scale] * 32, ttnn.bfloat16)
    operands = put(mesh, scores), rows(mesh, torch.arange(100, 164).expand(1, 1, 32, 64)), *settings
    return lambda **options: ttnn.sampling(*operands, **options)


def seed_users(mesh, seeds):
    ttnn.manual_seed(rows(mesh, seeds), user_ids=rows(mesh, range(32)))


@pytest.mark.parametrize(
    ("settings", "weights"),
    [({}, SHARES), ({"k": 3}, [0, 4, 2, 3]), ({"p": 0.5}, [0, 4, 0, 3]), ({"scale": 2.0}, SHARES**2)],
)
def test_tokens_come_as_often_as_they_should(open_mesh, settings, weights):
    draw = sampler(mesh := open_mesh(1, 1), **settings)
    seed_users(mesh, range(32))
    tokens = torch.cat([read(draw()).flatten() for _ in range(60)]).long() - 100
    weights = torch.as_tensor(weights).float()
    assert set(tokens.tolist()) == set(weights.nonzero().flatten().tolist())
    assert torch.allclose(tokens.bincount(minlength=4) / len(tokens), weights / weights.sum(), atol=0.04)


def test_seeds_repeat_on_every_device_and_a_trace_goes_on_drawing(open_mesh):
    draw = sampler(mesh := open_mesh(1, 2, trace_region_size=1 << 20))
    seed_users(mesh, range(32))
    first, second = parts(draw()), parts(draw())
    assert torch.equal(*first) and not torch.equal(first[0], second[0])
    trace = ttnn.begin_trace_capture(mesh)
    traced = draw()
    ttnn.end_trace_capture(mesh, trace)
    seed_users(mesh, range(32))
    for expected in (first, second):
        ttnn.execute_trace(mesh, trace)
        assert torch.equal(parts(traced)[1], expected[1])
        seed_users(mesh, [2**32 - 1] * 32)  # which leaves them alone
    ttnn.manual_seed(5, device=mesh)
    assert len(parts(draw())[0].unique()) == 1
    assert len({parts(draw(seed=9))[0].sum().item() for _ in range(8)}) == 1


def first_draw(seed):
    """As the specification has it."""

    def digit(lane, word=2**32 - 1):
        salt, state = 2 * lane - 151 & word, seed
        salt ^= salt << 20 & word
        salt ^= salt << 5 & word
        for _ in range(96 - 2 * lane):
            state = state >> 1 | (1 - (state & 0x80200003).bit_count() % 2) << 31
        x = salt + state & word
        x ^= x >> 16
        x = x + (x << 10) & word
        x ^= x >> 6
        x = x + (x << 13) & word
        x ^= x >> 16
        return min(255, int(torch.tensor(x & 0x7FFFFFFF).float() / 2**23))

    return (256 * digit(0) + digit(1)) / 65536


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_the_first_draw_after_a_seed_is_the_chips(chip, backend):
    """Among 32 equal candidates, the token is the draw's top five bits."""
    seeds = [0, 1, 2**32 - 2, *torch.randint(2**31, [29]).tolist()]
    with ttnn.backend(backend):
        ones, tokens = rows(chip, [1.0] * 32, ttnn.bfloat16), rows(chip, torch.arange(32).expand(1, 1, 32, 32))
        operands = put(chip, torch.zeros(1, 1, 32, 32)), tokens, rows(chip, [32] * 32), ones, ones
        seed_users(chip, seeds)
        assert read(ttnn.sampling(*operands)).flatten().tolist() == [int(32 * first_draw(each)) for each in seeds]
        for given, taken in [(77, 77), (2**32 - 1, 2**32 - 2)]:
            assert read(ttnn.sampling(*operands, seed=given)).unique().tolist() == [int(32 * first_draw(taken))]


def test_the_low_digit_of_a_draw_counts(chip):
    """The second candidate's share is 2^-9, so only a draw in the upper half of the last high digit takes it."""
    seeds = [each for each in range(4000) if first_draw(each) >= 255 / 256][:8]
    scores = torch.tensor([0.0, -6.25, *[-99.0] * 30]).expand(1, 1, 8, 32)
    ones, tokens = rows(chip, [1.0] * 8, ttnn.bfloat16), rows(chip, torch.arange(32).expand(1, 1, 8, 32))
    ttnn.manual_seed(rows(chip, seeds), user_ids=rows(chip, range(8)))
    chosen = read(ttnn.sampling(put(chip, scores), tokens, rows(chip, [2] * 8), ones, ones))
    expected = [int(first_draw(each) > 1 - 2**-9) for each in seeds]
    assert chosen.flatten().tolist() == expected and 0 < sum(expected) < 8


def test_manual_seed_returns_one_word_and_argmax_has_no_use_multicore(chip):
    out = ttnn.manual_seed(3, device=chip)
    assert (list(out.shape), out.dtype, out.layout) == ([1], ttnn.uint32, ROW_MAJOR)
    with pytest.raises(TypeError, match="use_multicore"):
        ttnn.argmax(rows(chip, [[1.0, 2.0]], ttnn.bfloat16), dim=-1, use_multicore=True)


def test_fast_reduce_nc_sums_the_padding_too(chip):
    values = small_integers(4, 1, 5, 40)
    x = ttnn.from_torch(values, ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=chip, pad_value=2.0)
    expected = torch.full([1, 1, 32, 64], 8.0)
    expected[..., :5, :40] = values.sum(0)
    assert torch.equal(read(ttnn.experimental.fast_reduce_nc(x, dims=[0])), expected)


def test_rand(open_mesh):
    mesh = open_mesh(1, 2)
    a, b = parts(ttnn.rand([64, 64], mesh, low=2, high=3, seed=1))
    assert torch.equal(a, b) and torch.equal(a, parts(ttnn.rand([64, 64], mesh, low=2, high=3, seed=1))[0])
    assert a.min() == 2 and 2.9 < a.max() < 3 and abs(a.mean() - 2.5) < 0.03
    assert not torch.equal(*(parts(ttnn.rand([8], mesh))[0] for _ in range(2)))
    split = ttnn.MeshMapperConfig([ttnn.PlacementReplicate(), ttnn.PlacementShard(0)])
    a, b = parts(ttnn.rand([8], mesh, mesh_mapper=split))
    assert a.shape == (4,) and not torch.equal(a, b)
    with pytest.raises(ttnn.Refusal, match="finite bounds"):
        ttnn.rand([8], mesh, low=1)


def test_indices_outside_the_dim(open_mesh):
    mesh = open_mesh(1, 1)
    x, index = rows(mesh, [[5, 6, 7]], ttnn.int32), rows(mesh, [[2, -1, 2, 3]], ttnn.int32)
    assert read(ttnn.scatter_add(x, 1, index, rows(mesh, [[1, 2, 3, 4]], ttnn.int32))).tolist() == [[5, 6, 11]]
    with pytest.warns(ttnn.HazardWarning, match="index holds 9"):
        assert read(ttnn.gather(x, 1, rows(mesh, [[2, 9, 2, 3]], ttnn.uint32))).tolist() == [[7, 0, 7, 0]]


def test_cumsum_keeps_what_float32_would_lose(open_mesh):
    x = put(open_mesh(1, 1), torch.tensor([2.0**24, 1, 1, 1, 1]), ttnn.float32)
    assert read(ttnn.cumsum(x, 0))[-1] == 2**24 + 4
    assert read(ttnn.cumsum(x, 0, disable_compensated_sum=True))[-1] == 2**24


@pytest.mark.parametrize("name", ["isnan", "isinf", "isfinite"])
def test_questions_about_special_values(open_mesh, name):
    values = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 3e38])
    assert torch.equal(
        read(getattr(ttnn, name)(put(open_mesh(1, 1), values, ttnn.float32))), getattr(torch, name)(values)
    )


def test_logical_not_takes_minus_zero_for_true(chip):
    """As Tenstorrent's simulator does, and PyTorch does not."""
    values = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 3e38])
    assert read(ttnn.logical_not(put(chip, values, ttnn.float32))).tolist() == [0, 0, 0, 1, 0, 0]


def test_reallocate_closes_a_hole(open_mesh):
    mesh, values = open_mesh(1, 1), small_integers(32, 32)
    first, x = put(mesh, values, memory=L1), put(mesh, values, memory=L1)
    hole = first.buffer_address()
    first.deallocate()
    moved = ttnn.move(x)
    assert moved.buffer_address() == hole and not x.is_allocated() and torch.equal(read(moved), values)
    assert ttnn.get_memory_config(moved) == L1 and not ttnn.is_sharded(moved)
    host = ttnn.to_dtype(ttnn.from_torch(values), ttnn.bfloat8_b)
    assert ttnn.get_memory_config(host) is None and torch.equal(read(host), values)


def test_each_device_reads_its_slices_start_from_a_tensor(open_mesh):
    mesh, values = open_mesh(1, 2), small_integers(5, 64)
    x, ends = put(mesh, values, ttnn.int32), rows(mesh, [5, 64])
    starts = put(mesh, torch.tensor([0, 32, 0, 0]), ttnn.int32, dim=0, layout=ROW_MAJOR)
    halves = parts(ttnn.slice(x, starts, ends, slice_dim=1, num_devices=2))
    assert torch.equal(torch.cat(halves[::-1], 1), values)
    with pytest.warns(ttnn.HazardWarning, match="starts within"):
        ttnn.slice(x, rows(mesh, [0, 7]), ends, slice_dim=1, num_devices=2)
