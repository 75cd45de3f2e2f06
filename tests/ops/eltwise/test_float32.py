"""Float32 functions, for which no table exists, against the true ones. The recordings hold the chip's own bits."""

import pytest
import torch
import torch.nn.functional as F

import meshtwin as ttnn
from helpers import put, read

pytestmark = pytest.mark.filterwarnings("ignore::meshtwin.UnverifiedWarning")
SMALLEST = 2.0**-126
TRUE = {
    **{name: getattr(torch, name) for name in ["exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "rsqrt"]},
    **{name: getattr(torch, name) for name in ["reciprocal", "tanh", "sigmoid", "erf", "sin", "cos", "square"]},
    **{name: getattr(torch, name) for name in ["floor", "ceil", "round", "neg", "abs", "sign", "relu"]},
    **{name: getattr(F, name) for name in ["silu", "elu", "softplus", "mish", "hardswish", "hardsigmoid", "relu6"]},
    "log_sigmoid": F.logsigmoid,
    "gelu": lambda x: x * torch.special.erfc(-x / 2**0.5) / 2,
}


def spread_out():
    """Every exponent, the range where functions bend, and the neighbours of their kinks and zeros."""
    everywhere = (1 + torch.rand(20_000)) * 2.0 ** torch.randint(-126, 127, (20_000,))
    round_numbers = torch.tensor([1.0, 2, 3, 6, 20, torch.pi / 2, torch.pi]).view(torch.int32)
    beside = (round_numbers[:, None] + torch.arange(-50, 50)).int().view(torch.float32).flatten()
    positive = torch.cat([everywhere, torch.rand(20_000) * 4, torch.rand(20_000) * 130, beside])
    return torch.cat([positive, -positive])


def slack(name, x):
    """The absolute error of the chip's algorithm, where it has one that is not relative."""
    if name == "gelu":  # 1 + erf(x) cancels
        return 1e-6 * (x < -0.5)
    if name == "softplus":  # a short polynomial
        return 5e-5 * (x.abs() <= 5)
    if name == "log_sigmoid":  # a short polynomial, and beyond it x itself or the fast exponential
        return torch.where(x < -3.9, 0.021, 0.018) * (x.abs() < 90)
    if name == "mish":  # a quotient, whose roundings add up to five steps
        return 6e-7 * F.mish(x).abs()
    if name in ("hardsigmoid", "hardswish"):  # x / 6 + 1 / 2 cancels
        return 3e-7 * (x < -1)
    return 4e-7 * (x.abs() > 1) if name == "erf" else 0  # a quotient of two polynomials


def is_covered(name, x):
    """Sines lose their phase, softplus overflows far below 0, and silu and mish are 0 where exp would be denormal."""
    covered = {"sin": x.abs() < 1e5, "cos": x.abs() < 1e5, "softplus": x > -2.9e6}
    covered |= dict.fromkeys(["silu", "mish"], (x > -87) | (x < -93))
    return covered.get(name, torch.ones_like(x, dtype=torch.bool))


def steps(actual, true, slack=0.0):
    """The distance in float32 steps. What would be denormal may be zero."""
    step = (2.0 ** (torch.frexp(true)[1] - 24).double()).clamp(min=SMALLEST)
    is_right = (actual == true.float()) | (true.isnan() & ~actual.isfinite()) | ((actual - true).abs() < slack)
    return torch.where(is_right, 0, (actual - true).abs() / step).nan_to_num(torch.inf)


@pytest.mark.parametrize("name", TRUE)
def test_within_a_few_steps(chip, name):
    x = spread_out()
    x = x[is_covered(name, x)]
    off = steps(read(getattr(ttnn, name)(put(chip, x, ttnn.float32))), TRUE[name](x.double()), slack(name, x))
    assert off.max() <= 4, f"{(off > 4).sum()} are off, {name}({x[off.argmax()]}) by {off.max()} steps"


@pytest.mark.parametrize("name", TRUE)
def test_special_values(chip, name):
    x = torch.tensor([0.0, torch.inf, -torch.inf, torch.finfo().max, torch.finfo().min, SMALLEST, -SMALLEST])
    actual, true = read(getattr(ttnn, name)(put(chip, x, ttnn.float32))), TRUE[name](x.double())
    known = is_covered(name, x) & (~true.isnan() | x.isfinite())  # PyTorch misses limits such as silu(-inf)
    assert steps(actual, true, slack(name, x))[known].max() <= 4, (actual, true)
    if name not in ("sign", "relu6", "reciprocal", "erf") and "sigmoid" not in name:  # these give a NaN a value
        assert not read(getattr(ttnn, name)(put(chip, torch.tensor([torch.nan]), ttnn.float32))).isfinite()


def test_float32_is_not_bfloat16(chip):
    y = read(ttnn.silu(put(chip, torch.tensor([1.0, 1.007, 1 + 2**-20]), ttnn.float32)))
    assert y[0] < y[2] < y[1]


def test_powers(chip):
    a, b = torch.rand(99, 64) * 20, torch.randn(99, 64) * 3
    assert steps(read(ttnn.pow(put(chip, a, ttnn.float32), put(chip, b, ttnn.float32))), a.double() ** b).max() < 64
    a, b = torch.tensor([-2.0, -2, -2, 0, 0, 5, torch.inf]), torch.tensor([3, -2, 0.5, 0, 2, 0, 0])
    assert steps(read(ttnn.pow(put(chip, a, ttnn.float32), put(chip, b, ttnn.float32))), a.double() ** b).max() == 0


def test_powers_of_zero(chip):
    a = torch.tensor([[0.0], [-0.0]]).expand(2, 7)
    b = torch.tensor([-3, -2, -0.5, 0.5, 2, 3, torch.nan]).expand(2, 7)
    y = read(ttnn.pow(put(chip, a, ttnn.float32), put(chip, b, ttnn.float32)))
    torch.testing.assert_close(y, a**b, equal_nan=True)
    assert read(ttnn.pow(put(chip, a, ttnn.float32), -0.5)).isnan().all()
