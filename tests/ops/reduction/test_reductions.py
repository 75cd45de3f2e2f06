"""Reductions, argmax, topk and softmax on the shapes and options that no recording has."""

import itertools

import pytest
import torch

import meshtwin as ttnn
from helpers import L1, ROW_MAJOR, TILE, compute, error, put, read, small_integers, width_sharded

pytestmark = pytest.mark.filterwarnings("ignore::meshtwin.UnverifiedWarning")
MEANINGS = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}
SHAPES = [(), (1,), (37,), (1, 1), (5, 1), (1, 5), (33, 2), (3, 1, 1), (2, 1, 35), (1, 3, 1, 2), (2, 1, 3, 2, 3)]


def choices_of_dims(rank):
    subsets = [list(each) for size in range(1, rank + 1) for each in itertools.combinations(range(rank), size)]
    return [None, -1, *subsets[:: 3 if rank > 4 else 1]]


@pytest.mark.parametrize(
    ("dtype", "layout"),
    [
        (ttnn.bfloat16, TILE),
        (ttnn.bfloat16, ROW_MAJOR),
        (ttnn.float32, TILE),
        (ttnn.bfloat8_b, TILE),
        (ttnn.int32, TILE),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", MEANINGS)
def test_odd_shapes(chip, name, dtype, layout):
    if (name, dtype) == ("mean", ttnn.int32):
        with pytest.raises(ttnn.Refusal, match="mean takes only"):
            ttnn.mean(put(chip, torch.ones(2, 2), dtype))
        return
    for shape in SHAPES:
        if dtype is ttnn.bfloat8_b and name in ("max", "min"):  # which lose the values of a block that is not full
            shape = (*shape[:-2], *(size + -size % 16 for size in (1, 1, *shape)[-2:]))
        values = small_integers(*shape or (1,)).view(shape) + (4 if name in ("mean", "min") else -4 * (name == "max"))
        x = put(chip, values, dtype, layout=layout)
        for dim, keepdim in itertools.product(choices_of_dims(len(shape)), (False, True)):
            expected = MEANINGS[name](values, tuple(range(len(shape))) if dim is None else dim, keepdim)
            try:
                result = getattr(ttnn, name)(x, dim, keepdim)
            except ttnn.Refusal as refusal:
                assert (name, layout) == ("mean", ROW_MAJOR) and 1 < len(dim) < len(shape), refusal
                assert len(shape) - 1 in [each % len(shape) for each in dim] and "returns zeros" in str(refusal)
                continue
            assert result.shape == list(expected.shape) and result.dtype is dtype, (shape, dim, keepdim)
            assert torch.allclose(read(result), expected, 0.04 * (name == "mean"), 0), (shape, dim, keepdim)


@pytest.mark.parametrize(("name", "shape", "side"), [("max", (2, 3, 5), "5 columns"), ("min", (32,), "1 rows")])
def test_an_extreme_loses_a_block_that_is_not_full(chip, name, shape, side):
    with pytest.warns(ttnn.HazardWarning, match=f"last {side}"):
        result = getattr(ttnn, name)(put(chip, torch.ones(shape), ttnn.bfloat8_b), -1)
    assert not read(result).any()


@pytest.mark.parametrize("name", ["var", "std"])
def test_variances_of_odd_shapes(chip, name):
    for shape in filter(None, SHAPES):
        values = small_integers(*shape)
        x = put(chip, values, ttnn.float32)
        for dim in choices_of_dims(len(shape)):
            expected = getattr(torch, name)(values, dim, correction=0)
            result = getattr(ttnn, name)(x, dim, correction=False)
            assert result.shape == list(expected.shape), (shape, dim)
            assert torch.allclose(read(result), expected, 1e-4, 1e-6), (shape, dim)


@pytest.mark.parametrize("dtype", [ttnn.bfloat16, ttnn.float32], ids=str)
@pytest.mark.parametrize("shape", [(0,), (0, 5), (5, 0), (0, 3, 40), (2, 0, 40)])
def test_empty_tensors(chip, shape, dtype):
    values = torch.zeros(shape)
    x = put(chip, values, dtype)
    for dim, keepdim in itertools.product(range(len(shape)), (False, True)):
        assert torch.equal(read(ttnn.sum(x, dim, keepdim)), values.sum(dim, keepdim))
        assert ttnn.mean(x, dim, keepdim).shape == list(values.sum(dim, keepdim).shape)
        assert ttnn.softmax(x, dim).shape == list(shape)
        for op in (ttnn.max, ttnn.argmax):
            if shape[dim]:
                assert op(x, dim, keepdim).shape == list(values.amax(dim, keepdim).shape)
            else:
                with pytest.raises(ttnn.Refusal, match="an empty dim"):
                    op(x, dim, keepdim)
    assert read(ttnn.sum(x)) == 0


@pytest.mark.parametrize("name", MEANINGS)
def test_shards_and_stale_padding_change_no_value(chip, name):
    values, op = torch.randn(1, 1, 20, 120), getattr(ttnn, name)
    padded = ttnn.from_torch(values, ttnn.bfloat16, layout=TILE, device=chip, pad_value=-99 if name == "min" else 99)
    sharded = put(chip, values, memory=width_sharded([32, 32], 4))
    for dim, keepdim in itertools.product((-1, -2, [2, 3], 0, None), (False, True)):
        expected = read(op(put(chip, values), dim, keepdim))
        assert torch.equal(read(op(padded, dim, keepdim)), expected)
        assert torch.equal(read(op(sharded, dim, keepdim)), expected)
        assert op(sharded, dim, keepdim).is_sharded() and op(sharded, dim, memory_config=L1).memory_config() == L1


@pytest.mark.parametrize("scalar", [0.5, -2.0])
@pytest.mark.parametrize("name", MEANINGS)
def test_scalar(chip, name, scalar):
    values = small_integers(2, 4, 16)
    for dim in (0, 1, 2, [1, 2], [0, 2]):
        assert torch.equal(
            read(getattr(ttnn, name)(put(chip, values), dim, scalar=scalar)), MEANINGS[name](values * scalar, dim)
        )


@pytest.mark.parametrize("scalar", [0.5, -3.0])
@pytest.mark.parametrize("name", ["sum", "max", "min"])
def test_scalar_of_integers(chip, name, scalar):
    values = small_integers(2, 4, 16, largest=99)
    for dim in (0, 2, [1, 2]):
        result = getattr(ttnn, name)(put(chip, values, ttnn.int32), dim, scalar=scalar)
        assert result.dtype is ttnn.int32 and torch.equal(read(result), MEANINGS[name](values * scalar, dim).trunc())


@pytest.mark.parametrize(
    ("dtype", "layout"), [(ttnn.bfloat16, TILE), (ttnn.float32, ROW_MAJOR), (ttnn.int32, ROW_MAJOR)], ids=str
)
def test_argmax_takes_the_first(chip, dtype, layout):
    for shape in SHAPES:
        values = small_integers(*shape or (1,)).view(shape)
        x, dims = put(chip, values, dtype, layout=layout), [*range(len(shape) or 1), *[None] * (layout is ROW_MAJOR)]
        for dim, keepdim in itertools.product(dims, (False, True)):
            result = ttnn.argmax(x, dim, keepdim)
            assert (result.dtype, result.layout) == (ttnn.uint32, ROW_MAJOR)
            assert torch.equal(read(result), values.argmax(dim, keepdim).float()), (shape, dim, keepdim)


def test_argmax_of_nan_and_of_large_unsigned_integers(chip):
    assert read(ttnn.argmax(put(chip, torch.tensor([1, torch.inf, torch.nan, 2]), ttnn.float32), 0)) == 2
    assert read(ttnn.argmax(put(chip, torch.tensor([5, 2**31 + 1, 2**31 - 1]), ttnn.uint32, layout=ROW_MAJOR))) == 1


@pytest.mark.parametrize("dtype", [ttnn.bfloat16, ttnn.bfloat8_b, ttnn.float32], ids=str)
@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize(("dim", "k"), [(-1, 1), (-1, 70), (-1, 0), (1, 33), (0, 1)])
def test_stable_topk(chip, dim, k, largest, dtype):
    values = small_integers(2, 40, 70, largest=9)
    best, indices = ttnn.topk(put(chip, values, dtype), k, dim, largest, stable=True)
    expected = values.sort(dim=dim, descending=largest, stable=True)
    assert torch.equal(read(best), expected.values.narrow(dim, 0, k)) and best.dtype is dtype
    assert torch.equal(read(indices), expected.indices.narrow(dim, 0, k).float())
    assert indices.dtype is (ttnn.uint32 if dtype is ttnn.float32 else ttnn.uint16)


def test_topk_refuses_the_indices_that_ttnn_does(chip):
    values, names = torch.randn(1, 64), put(chip, torch.arange(64)[None], ttnn.uint16)
    with pytest.raises(ttnn.Refusal, match="stable is True"):
        ttnn.topk(put(chip, values), 3, indices_tensor=names, stable=True)
    with pytest.raises(ttnn.Refusal, match=r"tiles of \S*UINT32"):
        ttnn.topk(put(chip, values, ttnn.float32), 3, indices_tensor=names)
    for wrong in (names[:, :32], ttnn.to_layout(names, ttnn.ROW_MAJOR_LAYOUT), put(chip, values)):
        with pytest.raises(ttnn.Refusal, match=r"tiles of \S*UINT16 in the input's shape, \[1, 64\]"):
            ttnn.topk(put(chip, values), 3, indices_tensor=wrong)


def test_topk_with_other_indices_and_long_rows(chip):
    values = torch.randperm(64).float()[None]
    names = put(chip, torch.arange(64)[None] + 1000, ttnn.uint16)
    assert torch.equal(read(ttnn.topk(put(chip, values), 3, indices_tensor=names)[1]), values.topk(3)[1] + 1000.0)
    names = put(chip, torch.arange(64)[None] + 70_000, ttnn.uint32)
    assert torch.equal(read(ttnn.topk(put(chip, values), 3, indices_tensor=names)[1]), values.topk(3)[1] + 70_000.0)
    _, indices = ttnn.topk(put(chip, (torch.arange(70_000) == 69_000).float()[None]), 1)
    assert indices.dtype is ttnn.uint32 and read(indices) == 69_000
    with pytest.raises(ttnn.Refusal, match="k is 65"):
        ttnn.topk(put(chip, values), 65)


@pytest.mark.parametrize("config", [None, compute("HiFi4"), compute("HiFi4", wide=True)], ids=["default", "16", "32"])
@pytest.mark.parametrize(("dtype", "layout"), [(ttnn.bfloat16, ROW_MAJOR), (ttnn.float32, TILE)], ids=str)
def test_softmax_over_any_dim(chip, dtype, layout, config):
    for shape in SHAPES:
        for dim in range(len(shape) or 1):
            takes_rows = (len(shape), dim) in ((0, 0), (4, 3))
            x = put(chip, torch.randn(shape) + 10, dtype, layout=layout if takes_rows else TILE)
            result = ttnn.softmax(x, dim, compute_kernel_config=config)
            assert result.layout is TILE and error(read(result), read(x).softmax(dim)) < 0.04, (shape, dim)


@pytest.mark.parametrize("heads", [2, 3])
def test_a_mask_of_lower_rank_goes_by_batch(chip, heads):
    x, mask = put(chip, torch.randn(2, heads, 5, 40)), torch.randn(2, 1, 40)
    short, full = (ttnn.scale_mask_softmax(x, 0.5, put(chip, each)) for each in (mask, mask[:, None]))
    assert torch.equal(read(short), read(full))


def test_a_causal_mask_may_have_rows_to_spare(chip):
    x, mask = put(chip, torch.randn(1, 2, 5, 32)), torch.full((1, 1, 32, 32), -torch.inf).triu(1)
    result = ttnn.scale_mask_softmax(x, 0.5, put(chip, mask), is_causal_mask=True)
    assert error(read(result), (read(x) / 2 + mask[..., :5, :]).softmax(-1)) < 0.04


def test_a_scale_of_nan_is_a_float32(chip):
    x, mask = put(chip, torch.ones(1, 1, 2, 32)), put(chip, torch.zeros(1, 1, 1, 32))
    assert ttnn.scale_mask_softmax(x, torch.nan, mask).shape == x.shape
