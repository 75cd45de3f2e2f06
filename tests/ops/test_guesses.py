"""A call whose bits nothing fixes says so, and no other does."""

import inspect
import warnings
from functools import partial

import pytest
import torch

import meshtwin as ttnn
from helpers import ROW_MAJOR, compute, put, read

SILU = [ttnn.UnaryOpType.SILU]
fast_tanh = partial(ttnn.tanh, fast_and_approximate_mode=True)


@pytest.fixture(autouse=True)
def as_in_a_new_process(monkeypatch):
    monkeypatch.setattr("meshtwin.runtime.guesses._admitted", set())
    warnings.simplefilter("error", ttnn.UnverifiedWarning)


@pytest.fixture
def operands(chip):
    """bfloat16, float32 and int32."""
    values = torch.arange(1, 65).expand(64, 64)
    return [put(chip, values, dtype) for dtype in (ttnn.bfloat16, ttnn.float32, ttnn.int32)]


def test_each_guess_warns_once_at_the_callers_line(operands):
    x, wide, _ = operands
    with warnings.catch_warnings(record=True) as caught:
        warnings.resetwarnings()
        line = inspect.currentframe().f_lineno + 1
        ttnn.exp(wide, output_tensor=x), fast_tanh(x), ttnn.moreh_norm(wide, 2.0, dim=1)
        fast_tanh(x), fast_tanh(x[:3])
    assert [(x.category, x.filename, x.lineno) for x in caught] == [(ttnn.UnverifiedWarning, __file__, line)] * 3
    effects = ["not only in rounding", "several percent", "last bits"]
    assert all(words in str(each.message) for words, each in zip(effects, caught, strict=True))


def test_an_error_is_raised_for_a_guess_that_has_warned_before(operands):
    with warnings.catch_warnings(record=True):
        warnings.resetwarnings()
        fast_tanh(operands[0])
    with pytest.raises(ttnn.UnverifiedWarning):
        fast_tanh(operands[0])


def test_as_an_error_it_is_raised_every_time_and_nothing_is_written(operands):
    x = operands[0]
    into, tied = x * 0, put(x.device(), torch.zeros(2, 1024))
    places = ttnn.topk(tied, 40, stable=True)
    before = [read(each) for each in (into, *places)]
    for _ in range(2):
        with pytest.raises(ttnn.UnverifiedWarning):
            fast_tanh(x, output_tensor=into)
        with pytest.raises(ttnn.UnverifiedWarning, match=r"equal values.*indices may be others"):
            ttnn.topk(tied, 40, output_tensor=places)
    assert all(map(torch.equal, before, map(read, (into, *places))))


GUESSES = [
    lambda x, wide, n: ttnn.tanh(x, fast_and_approximate_mode=True),
    lambda x, wide, n: ttnn.exp(wide, output_tensor=x),
    lambda x, wide, n: ttnn.divide(x, x, rounding_mode="floor", activations=SILU),
    lambda x, wide, n: ttnn.lcm(n, n),
    lambda x, wide, n: ttnn.pad(n, [(0, 1)], -1),
    lambda x, wide, n: ttnn.pad(n.to(ROW_MAJOR), [(0, 1)], 0.5),
    lambda x, wide, n: ttnn.fill_implicit_tile_padding(n[:5], 2**24 + 1),
    lambda x, wide, n: ttnn.full_like(n, float("nan")),
    lambda x, wide, n: ttnn.pad(x[0], [(0, 1)], 0),
    lambda x, wide, n: ttnn.reshape(x.cpu(), [32, 128]),
    lambda x, wide, n: ttnn.repeat_interleave(x, 2, 0),
    lambda x, wide, n: ttnn.repeat_interleave(x.reshape([1, 1, 1, 64, 64]), 2, 0),
    lambda x, wide, n: ttnn.sum(n, scalar=2.0),
    lambda x, wide, n: ttnn.max(ttnn.typecast(x, ttnn.bfloat8_b), scalar=2.0),
    lambda x, wide, n: ttnn.matmul(x, x, compute_kernel_config=ttnn.WormholeComputeKernelConfig()),
]


@pytest.mark.parametrize("call", GUESSES)
def test_a_guess_warns(operands, call):
    with pytest.raises(ttnn.UnverifiedWarning):
        call(*operands)


def test_what_is_verified_does_not_warn(operands):
    x, wide, n = operands
    ttnn.gelu(x), ttnn.gelu(x, fast_and_approximate_mode=True), ttnn.exp(wide), ttnn.reciprocal(wide), ttnn.relu(wide)
    (
        x + wide,
        wide / wide,
        ttnn.pow(x, x),
        ttnn.pow(x, 0.5),
        n + n,
        n > 3,
        ttnn.mul(x, x, input_tensor_a_activations=SILU),
    )
    ttnn.where(x, x, 0.5), ttnn.clamp(x, 0, 1), ttnn.typecast(n, ttnn.bfloat16), ttnn.typecast(x, ttnn.uint32)
    ttnn.sum(x), ttnn.mean(wide, 0), ttnn.max(x, 1), ttnn.argmax(x, 0), ttnn.topk(x, 3), ttnn.topk(x * 0, stable=True)
    (
        ttnn.pad(n, [(0, 1)], 7),
        ttnn.full_like(n, 7),
        ttnn.repeat_interleave(x.cpu().reshape([2, 32, 64]).to(x.device()), 2, 0),
    )
    ttnn.hardswish(wide), ttnn.atan2(wide, wide), n / n, ttnn.pow(n, 2), ttnn.where(x, x, wide), ttnn.lgamma(wide)
    ttnn.typecast(n, ttnn.uint16), ttnn.typecast(x, ttnn.uint8), ttnn.add(x, x, dtype=ttnn.float32, activations=SILU)
    ttnn.gelu(wide), ttnn.silu(wide), 2 / x, ttnn.softmax(x, 0), ttnn.topk(x * 0), ttnn.sort(x * 0), ttnn.sum(n)
    ttnn.softmax(wide), ttnn.matmul(x, x, activation="silu", compute_kernel_config=compute())
