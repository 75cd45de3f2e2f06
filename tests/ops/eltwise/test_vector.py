"""The elementwise ops, beyond their recordings and their ideals: operators, activations and integers."""

import operator
import random

import pytest
import torch
import torch.nn.functional as F

import meshtwin as ttnn
from helpers import FUSABLE, L1, ROW_MAJOR, TILE, compute, config_2d, error, put, read, small_integers, width_sharded

pytestmark = pytest.mark.filterwarnings("ignore::meshtwin.UnverifiedWarning")
Type = ttnn.UnaryOpType
RANGES = {
    ttnn.int32: range(-(2**31), 2**31),
    ttnn.uint32: range(2**32),
    ttnn.uint16: range(2**16),
    ttnn.uint8: range(2**8),
}
COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge"]


def same(a, b):
    return a.dtype is b.dtype and torch.equal(read(a), read(b))


@pytest.mark.parametrize(
    ("symbol", "op"),
    [("add", ttnn.add), ("sub", ttnn.subtract), ("mul", ttnn.mul), ("truediv", ttnn.divide)],
)
def test_arithmetic_operators(chip, symbol, op):
    x, y, written = put(chip, torch.rand(3, 40) + 1), put(chip, torch.rand(3, 40) + 1), getattr(operator, symbol)
    for a, b in ((x, y), (x, 3), (3, x), (0.3, x)):
        assert same(written(a, b), ttnn.rdiv(b, a) if op is ttnn.divide and a is not x else op(a, b))
        assert error(read(written(a, b)), written(*(read(n) if n in {x, y} else n for n in (a, b)))) < 0.01
    assert torch.equal(read(ttnn.neg(x)), -read(x))
    with pytest.raises(TypeError, match="must be a"):
        written(x, "3")


@pytest.mark.parametrize("name", COMPARISONS)
def test_comparison_operators(chip, name):
    a, b, written = small_integers(3, 40), small_integers(3, 40), getattr(operator, name)
    x, y = put(chip, a), put(chip, b)
    for result, expected in ((written(x, y), written(a, b)), (written(x, 1), written(a, 1))):
        assert torch.equal(read(result), expected.float())
    assert torch.equal(read(written(1, x)), written(1, a).float())


def test_tensors_keep_their_identity(chip):
    x, y = put(chip, torch.ones(2, 2)), put(chip, torch.ones(2, 2))
    assert operator.eq(x, None) is False and operator.ne(x, "x") is True
    assert len({x, y, x}) == 2 and {x: 1, y: 2}[y] == 2 and x not in [None, "x"]
    with pytest.raises(TypeError):
        operator.lt(x, None)


def unary_of(kind):
    """The activation, and the op that it stands for."""
    if kind is Type.LEAKY_RELU:
        return ttnn.UnaryWithParam(kind, 0.25), lambda x: ttnn.leaky_relu(x, 0.25)
    if kind is Type.GELU:
        return ttnn.UnaryWithParam(kind, False), ttnn.gelu
    if kind is Type.GELU_TANH:
        return kind, lambda x: ttnn.gelu(x, variant=ttnn.GeluVariant.Tanh)
    return kind, getattr(ttnn, {"RECIP": "reciprocal", "LOGSIGMOID": "log_sigmoid"}.get(kind.name, kind.name.lower()))


@pytest.mark.parametrize("dtype", [ttnn.bfloat16, ttnn.float32], ids=str)
@pytest.mark.parametrize("kind", [*list(Type)[:33], Type.ATAN, Type.SELU, Type.GTZ], ids=lambda each: each.name)
def test_an_activation_is_its_op(chip, kind, dtype):
    activation, op = unary_of(kind)
    x, y = (
        put(chip, torch.rand(5, 64) * 4 - (0 if "LOG" in kind.name or "SQRT" in kind.name else 2), dtype) for _ in "xy"
    )
    assert same(ttnn.add(x, y, activations=[activation]), op(x + y))
    assert same(ttnn.subtract(x, y, input_tensor_a_activations=[activation]), op(x) - y)
    assert same(ttnn.mul(x, y, input_tensor_b_activations=[activation]), x * op(y))
    w, options = (
        put(chip, torch.rand(64, 32) / 16, dtype),
        {"compute_kernel_config": compute(wide=dtype is ttnn.float32)},
    )
    assert same(ttnn.matmul(x, w, activation=activation, **options), op(ttnn.matmul(x, w, **options)))
    fusing = config_2d((1, 1), 2, 1, 1, fused_activation=activation)
    if kind not in FUSABLE:
        with pytest.raises(ttnn.Refusal, match=f"cannot fuse {kind.name}"):
            ttnn.matmul(x, w, program_config=fusing, **options)
        return
    fused = ttnn.matmul(x, w, program_config=fusing, **options)
    assert same(fused, op(ttnn.matmul(x, w, program_config=config_2d((1, 1), 2, 1, 1), **options)))


def test_activations_chain_and_take_parameters(chip):
    x, param = put(chip, torch.randn(5, 64)), ttnn.UnaryWithParam
    for activations, expected in [
        ([Type.NEG, Type.RELU, Type.SQRT], ttnn.sqrt(ttnn.relu(ttnn.neg(x)))),
        ([Type.RELU, Type.NEG], ttnn.neg(ttnn.relu(x))),
        ([Type.GELU], ttnn.gelu(x, variant=ttnn.GeluVariant.FastLut)),
        ([(Type.EXP, True)], ttnn.exp(x, fast_and_approximate_mode=True)),
        ([param(Type.ELU, 0.5)], ttnn.elu(x, alpha=0.5)),
        ([param(Type.SOFTPLUS, 2, 1)], ttnn.softplus(x, beta=2, threshold=1)),
        ([param(Type.ROUND, 1)], ttnn.round(x, decimals=1)),
    ]:
        assert same(ttnn.mul(x, 1, activations=activations), expected), activations
    with pytest.raises(ttnn.Refusal, match="needs its negative_slope"):
        ttnn.add(x, x, activations=[Type.LEAKY_RELU])
    with pytest.raises(ValueError, match=r"cannot take 0\.5 as its decimals"):
        ttnn.add(x, x, activations=[param(Type.ROUND, 0.5)])


@pytest.mark.parametrize("dtype", [ttnn.bfloat16, ttnn.float32], ids=str)
def test_other_parameters_than_the_defaults(chip, dtype):
    x = put(chip, torch.randn(9, 40) * 30, dtype)
    for result, expected in [
        (ttnn.elu(x, alpha=30), F.elu(read(x), 30)),
        (ttnn.softplus(x, beta=0.1, threshold=2), F.softplus(read(x), 0.1, 2)),
        (ttnn.round(x, decimals=-1), torch.round(read(x), decimals=-1)),
        (ttnn.round(x, decimals=1), torch.round(read(x), decimals=1)),
    ]:
        assert error(read(result), expected) < (0.003 if dtype is ttnn.bfloat16 else 1e-5)


def hard_integers(dtype, seed):
    allowed, draw = RANGES[dtype], random.Random(seed)
    edges = [n for n in (0, 1, -1, 2, -7, 2**24 + 1, 2**31 - 1, 2**31, allowed[0], allowed[-1]) if n in allowed]
    return [draw.choice([draw.choice(edges), draw.choice(allowed) >> draw.randrange(32)]) for _ in range(2000)]


def put_integers(mesh, numbers, dtype):
    return put(mesh, torch.tensor(numbers).view(-1, 50), dtype)


def integers(tensor):
    return [wrapped(n, tensor.dtype) for n in ttnn.to_torch(tensor).flatten().tolist()]


def wrapped(n, dtype):
    return (int(n) - RANGES[dtype][0]) % len(RANGES[dtype]) + RANGES[dtype][0]


@pytest.mark.parametrize("dtype", RANGES, ids=str)
@pytest.mark.parametrize("name", ["add", "sub", "mul", "maximum", "minimum", *COMPARISONS])
def test_integer_arithmetic(chip, name, dtype):
    op, meaning = getattr(ttnn, name), {"maximum": max, "minimum": min}.get(name) or getattr(operator, name)
    a, b = hard_integers(dtype, 1), hard_integers(dtype, 2)
    x, y = put_integers(chip, a, dtype), put_integers(chip, b, dtype)
    if (dtype is ttnn.uint8 and name not in COMPARISONS) or (dtype is ttnn.uint16 and name.endswith("imum")):
        with pytest.raises(ttnn.Refusal, match=dtype.name):
            op(x, y)
        return
    assert op(x, y).dtype is (ttnn.uint16 if dtype is ttnn.uint8 else dtype)
    assert integers(op(x, y)) == [wrapped(meaning(*pair), dtype) for pair in zip(a, b, strict=True)]
    for scalar in (3, *[3.0] * (name != "mul"), RANGES[dtype][0], RANGES[dtype][-1]):  # a product would be float32
        assert integers(op(x, scalar)) == [wrapped(meaning(n, int(scalar)), dtype) for n in a]
    with pytest.raises(ttnn.Refusal, match="a whole number from"):
        op(x, RANGES[op(x, y).dtype][-1] + 1)


@pytest.mark.parametrize("dtype", [ttnn.uint32, ttnn.uint16, ttnn.uint8], ids=str)
@pytest.mark.parametrize("mode", ["floor", "trunc"])
def test_unsigned_division_is_refused(chip, mode, dtype):
    x = put_integers(chip, hard_integers(dtype, 1), dtype)
    with pytest.raises(ttnn.Refusal, match=dtype.name):
        ttnn.divide(x, x, rounding_mode=mode)


@pytest.mark.parametrize("mode", ["floor", "trunc"])
def test_integer_division(chip, mode):
    dtype = ttnn.int32
    a, b = hard_integers(dtype, 1), [n or 5 for n in hard_integers(dtype, 2)]
    result = ttnn.divide(put_integers(chip, a, dtype), put_integers(chip, b, dtype), rounding_mode=mode)
    quotients = [m // n if mode == "floor" or (m < 0) == (n < 0) else -(-m // n) for m, n in zip(a, b, strict=True)]
    assert result.dtype is dtype and integers(result) == [wrapped(each, dtype) for each in quotients]


@pytest.mark.parametrize("dtype", [ttnn.int32, ttnn.uint32, ttnn.uint16], ids=str)
def test_integer_powers(chip, dtype):
    numbers = hard_integers(dtype, 4)
    x = put_integers(chip, numbers, dtype)
    for exponent in (0, 1, 2.0, 13):
        assert integers(ttnn.pow(x, exponent)) == [wrapped(n ** int(exponent), dtype) for n in numbers]
    for exponent in (-1, 0.5, x):
        with pytest.raises(ttnn.Refusal, match="whole and not negative"):
            ttnn.pow(x, exponent)


def test_a_number_on_the_left(chip):
    x = put(chip, torch.randn(32, 64) + 9, ttnn.bfloat8_b)
    assert torch.equal(read(0.3 * x), read(x * 0.3)) and not torch.equal(read(0.3 * x), read(ttnn.mul(0.3, x)))


def test_unsigned_integers_and_integers_beside_floats(chip):
    a = torch.randint(0, 60_000, (3, 40))
    n, half = put(chip, a, ttnn.uint32), put(chip, torch.full((3, 40), 0.5), ttnn.float32)
    assert torch.equal(ttnn.to_torch(ttnn.square(n)).long() % 2**32, a * a) and same(ttnn.abs(n), n)
    assert torch.equal(read(ttnn.relu6(n)).long(), a.clamp(max=6))
    assert torch.equal(read(n * half), a / 2) and torch.equal(read(n / half), a * 2.0)


def test_broadcasts_beyond_six_dims(chip):
    def ones(*batch):
        return put(chip, torch.ones(*batch, 1, 1, 1, 4, 8))

    with pytest.warns(ttnn.HazardWarning, match="garbage"):
        ttnn.add(ones(2, 1), ones(2, 3))
    with pytest.raises(ttnn.Refusal, match="last 6 dims"):
        ttnn.add(ones(1, 3), ones(2, 3))


def test_integers_that_give_floats(chip):
    a = torch.randint(-999, 999, (3, 40))
    x = put(chip, a, ttnn.int32)
    for result, expected in [
        (x / 8, a / 8),
        (x / x[:1], a / a[:1]),
        (x * 0.5, a * 0.5),
        (ttnn.clamp(x, -0.5, 7), a.clamp(-0.5, 7)),
        (ttnn.divide(x, 2.5, rounding_mode="floor"), (a / 2.5).floor()),
        (ttnn.where(x > 0, 0.5, 1), torch.where(a > 0, 0.5, 1)),
    ]:
        assert result.dtype is ttnn.float32 and error(read(result), expected) < 1e-7
    with pytest.raises(ttnn.Refusal, match="whole number"):
        x + 0.5
    with pytest.raises(ttnn.Refusal, match="cannot mix"):
        x + put(chip, a.float())


@pytest.mark.parametrize("dtype", [ttnn.bfloat16, ttnn.float32], ids=str)
@pytest.mark.parametrize("mode", ["floor", "trunc"])
def test_rounding_mode_of_floats(chip, mode, dtype):
    a, b = torch.arange(-120.0, 120).expand(14, -1), torch.tensor([*range(-7, 0), *range(1, 8)]).float()[:, None]
    result = ttnn.divide(put(chip, a, dtype), put(chip, b, dtype), rounding_mode=mode)
    assert torch.equal(read(result), torch.div(a, b, rounding_mode=mode))


@pytest.mark.parametrize("source", RANGES, ids=str)
def test_typecast_of_integers(chip, source):
    numbers = hard_integers(source, 3)
    x = put_integers(chip, numbers, source)
    assert torch.equal(read(ttnn.typecast(x, ttnn.float32)).flatten(), torch.tensor(numbers).float())
    assert torch.allclose(read(ttnn.typecast(x, ttnn.bfloat16)).flatten(), torch.tensor(numbers).float(), 2**-8, 0)
    for target in (ttnn.int32, ttnn.uint32):
        assert integers(ttnn.typecast(x, target)) == [wrapped(n, target) for n in numbers]


@pytest.mark.parametrize("target", [ttnn.int32, ttnn.uint32], ids=str)
@pytest.mark.parametrize("source", [ttnn.bfloat16, ttnn.float32], ids=str)
def test_typecast_to_integers(chip, source, target):
    edges = torch.tensor([2.0**31, -(2.0**31), 2.0**32, 2.0**32 - 256, 0.999, -0.999, torch.inf, -torch.inf])
    x = put(chip, torch.cat([edges, torch.randn(999) * 2 ** (torch.rand(999) * 36)]), source)
    low, high = RANGES[target][0], RANGES[target][-1]
    assert integers(ttnn.typecast(x, target)) == [int(min(max(each, low), high)) for each in read(x).tolist()]


@pytest.mark.parametrize("layout", [TILE, ROW_MAJOR], ids=str)
@pytest.mark.parametrize(
    ("a", "b"), [((), ()), ((), (3, 5)), ((1,), (40,)), ((2, 1, 40), (33, 1)), ((1, 1), (2, 3, 1)), ((0, 5), (1, 5))]
)
def test_broadcasts(chip, a, b, layout):
    a, b = small_integers(*a or (1,)).view(a), small_integers(*b or (1,)).view(b)
    x, y = put(chip, a, layout=layout), put(chip, b)
    assert torch.equal(read(x - y), a - b) and torch.equal(read(y - x), b - a)
    assert torch.equal(read(ttnn.where(y, y, ttnn.to_layout(x, TILE))), torch.where(b != 0, b, a))
    assert torch.equal(read(ttnn.clamp(x, y, y + 1)), torch.clamp(a, b, b + 1))


@pytest.mark.parametrize(("given", "held"), [((1, 1, 3, 40), (3, 40)), ((3, 40), (1, 1, 3, 40)), ((1, 1), ())])
def test_a_destination_may_differ_in_leading_ones(chip, given, held):
    x = put(chip, torch.randn(given))
    for op, others in [(ttnn.exp, ()), (ttnn.add, (x,)), (ttnn.where, (x, 2)), (ttnn.clamp, (0, 1))]:
        into = put(chip, torch.zeros(held))
        op(x, *others, output_tensor=into)
        assert torch.equal(read(into), read(op(x, *others)).view(held))


def test_where_follows_one_operands_memory(chip):
    values = small_integers(1, 1, 32, 128)
    plain, sharded = put(chip, values, memory=L1), put(chip, values, memory=width_sharded([32, 32], 4))
    for operands, model in [
        ((sharded, plain, 0), plain),
        ((plain, 0, sharded), sharded),
        ((plain, sharded, sharded), sharded),
        ((sharded, plain, plain), sharded),
    ]:
        assert ttnn.where(*operands).memory_config() == model.memory_config()


@pytest.mark.parametrize("op", [ttnn.relu, lambda x, **options: ttnn.mul(x, 1.0, **options)])
def test_rows_that_are_cut_anew_are_a_hazard(chip, op):
    x = put(chip, torch.rand(32, 256), layout=ttnn.ROW_MAJOR_LAYOUT)
    assert torch.equal(read(op(x, memory_config=ttnn.L1_HEIGHT_SHARDED_MEMORY_CONFIG)), read(x))
    with pytest.warns(ttnn.HazardWarning, match="parts of 256 values and writes them in parts of 32"):
        op(x, memory_config=ttnn.L1_BLOCK_SHARDED_MEMORY_CONFIG)
