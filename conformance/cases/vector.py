"""Unary and binary operations beyond those of `eltwise`: see spec/vector.md.

Within each part, a case needs one rule more than those before it.
"""

from functools import partial

import torch
import ttnn

from . import sample
from .eltwise import every_bfloat16
from .formats import RAGGED, SHAPE, edges, truncated, upload

MESH = (1, 1)
FABRIC = None
VALUES = True

PLAIN_UNARY = [
    "exp",
    "gelu",
    "sigmoid",
    "tanh",
    "sqrt",
    "rsqrt",
    "reciprocal",
    "log",
    "sin",
    "cos",
    "erf",
    "softplus",
    "mish",
    "hardswish",
    "hardsigmoid",
    "log1p",
    "expm1",
    "exp2",
    "log2",
    "elu",
    "log_sigmoid",
]
SCALARS = {"ordinary": 0.3, "tie-down": 1.00390625, "tie-up": 1.01171875, "integer": -7, "small": 1e-5}
CORNERS = [0x0000, 0x0001, 0x0080, 0x3F80, 0x4000, 0x7E80, 0x7F7F, 0x7F80, 0x7FC0]  # bfloat16 bits


def case(function, *operands):
    """Each operand is a pair of data and format. `function` returns a tensor, or a dict of them."""

    def program(mesh):
        result = function(*(upload(mesh, data, dtype) for data, dtype in operands))
        return result if isinstance(result, dict) else {"out": result}

    return program


def call(name, *arguments, **options):
    """Looks the name up only when the case runs."""
    return lambda *tensors: getattr(ttnn, name)(*tensors, *arguments, **options)


def each(*names):
    return lambda *tensors: {name: getattr(ttnn, name)(*tensors) for name in names}


def with_scalars(*names):
    return lambda a: {f"{name}-{key}": getattr(ttnn, name)(a, s) for name in names for key, s in SCALARS.items()}


def gelu(variant):
    return lambda a: ttnn.gelu(a, variant=getattr(ttnn.GeluVariant, variant))


def then_silu(name, dtype=None):
    return lambda a, b: getattr(ttnn, name)(
        a, b, activations=[ttnn.UnaryOpType.SILU], dtype=dtype and getattr(ttnn, dtype)
    )


def corners(key, shape=SHAPE):
    """Zeros, denormals, the ends of the range, infinities and NaN, of both signs."""
    bits = torch.tensor(CORNERS + [value - 0x8000 for value in CORNERS], dtype=torch.int16)
    return bits[(sample(key, shape, "uniform").double() * len(bits)).long() % len(bits)].view(torch.bfloat16)


def integers(key, shape, signed=True):
    """Of every length up to 31 bits, or 32 without a sign."""
    length = (sample(f"{key}/length", shape, "uniform").double() * 40).clamp(max=31 if signed else 32).long()
    high, low = (sample(f"{key}/{part}", shape, "uniform").double().mul(1 << 16).long() % (1 << 16) for part in "hl")
    size = (high << 16 | low) >> (32 - length)
    return size * torch.where(sample(f"{key}/sign", shape) < 0, -1, 1) if signed else size


def upload_integers(mesh, data, dtype, layout="TILE"):
    data = data.to(torch.int32 if dtype == "int32" else torch.uint32)
    host = ttnn.from_torch(data, dtype=getattr(ttnn, dtype), layout=getattr(ttnn, f"{layout}_LAYOUT"))
    return ttnn.to_device(host, mesh)


def exactly(results):
    """The harness reads tensors as float32, so list the low 32 bits of integers as well."""
    lists = {
        f"{name}-bits": (ttnn.to_torch(t).to(torch.int64) & 0xFFFFFFFF).flatten().tolist()
        for name, t in results.items()
    }
    return results | lists


def on_integers(function, dtype, operands, mesh):
    return exactly(function(*(upload_integers(mesh, data, dtype) for data in operands)))


def to_floats(data, dtype, mesh):
    tensor = upload_integers(mesh, data, dtype)
    return {target: ttnn.typecast(tensor, getattr(ttnn, target)) for target in ("bfloat16", "float32")}


def to_integers(data, source, mesh):
    tensor = upload(mesh, data, source)
    return exactly({target: ttnn.typecast(tensor, getattr(ttnn, target)) for target in ("int32", "uint32")})


def plus_one(data, mesh):
    plain, skipping = (upload_integers(mesh, data, "int32", "ROW_MAJOR") for _ in range(2))
    ttnn.plus_one(plain)
    ttnn.plus_one(skipping, skip_negative_entries=True)
    return exactly({"plain": plain, "skipping": skipping})


def cases(seed):
    def key(label):
        return f"vector/{seed}/{label}"

    def data(label, dtype="bf16", kind="wide", shape=SHAPE):
        return edges(key(f"{label}/{kind}"), shape, kind), dtype

    def coarse(label, dtype="bf16"):
        """Halves, so that many pairs are equal and many values are zero."""
        return (sample(key(label), SHAPE) * 3).round() / 2 + 0.0, dtype

    every = every_bfloat16(key("every")), "bf16"
    for name in PLAIN_UNARY:
        yield f"unary-{name}", case(call(name), every)
    yield "unary-exp-fast", case(call("exp", fast_and_approximate_mode=True), every)
    yield "unary-rsqrt-fast", case(call("rsqrt", fast_and_approximate_mode=True), every)
    yield "unary-gelu-tanh", case(gelu("Tanh"), every)
    yield "unary-gelu-fast", case(gelu("FastLut"), every)
    yield "unary-signs", case(each("neg", "abs", "sign"), every)
    yield "unary-whole-numbers", case(each("floor", "ceil", "round"), every)
    yield "unary-square", case(call("square"), every)
    yield "unary-relus", case(lambda x: {"relu6": ttnn.relu6(x), "leaky": ttnn.leaky_relu(x, 0.01)}, every)
    yield "unary-bf8", case(each("exp", "gelu"), data("a", "bf8"))
    yield "unary-bf8-ragged", case(call("exp"), (-data("a", "bf8", "normal", RAGGED)[0].abs() - 2, "bf8"))
    yield "unary-f32", case(each("exp", "reciprocal"), data("a", "f32"))

    a, b, a8 = data("a"), data("b"), data("a", "bf8")
    a32, b32, divisor = data("a", "f32"), data("b", "f32"), data("b", kind="normal")
    column, row = data("b", shape=(1, 1, 32, 1)), data("a", shape=(1, 1, 1, 128))
    yield "subtract-bf16", case(call("subtract"), a, b)
    yield "add-nearest-even", case(call("add", fast_and_approximate_mode=False), data("a", kind="ties"), b)
    yield "divide-bf16", case(call("divide"), a, divisor)
    yield "divide-bf8", case(call("divide"), a8, data("b", "bf8", "carry"))
    yield "divide-fast", case(call("divide", fast_and_approximate_mode=True), a, divisor)
    yield "maximum-minimum", case(each("maximum", "minimum"), a, b)
    yield "compare-bf16", case(each("eq", "ne", "gt", "le"), coarse("a"), coarse("b"))
    yield "compare-bf8", case(call("lt"), coarse("a", "bf8"), coarse("b"))
    yield "where-tensors", case(call("where"), coarse("c"), a, b)

    yield "scalar-add-subtract", case(with_scalars("add", "subtract"), a)
    yield "scalar-multiply-divide", case(with_scalars("multiply", "divide"), a)
    yield "scalar-bf8", case(with_scalars("add", "multiply"), a8)
    yield (
        "scalar-on-the-left",
        case(lambda x: {"subtract": ttnn.subtract(0.3, x), "divide": ttnn.divide(0.3, x)}, divisor),
    )
    yield "scalar-compare", case(with_scalars("gt"), (1 + coarse("a")[0] / 64, "bf16"))
    yield (
        "scalar-maximum-clamp",
        case(lambda x: {"maximum": ttnn.maximum(x, 0.3), "clamp": ttnn.clamp(x, -0.3, 1.01171875)}, a),
    )
    yield (
        "scalar-where",
        case(lambda c, x: {"false": ttnn.where(c, x, 0.3), "both": ttnn.where(c, 0.3, 1.01171875)}, coarse("c"), a),
    )
    yield "pow-whole", case(lambda x: {str(n): ttnn.pow(x, n) for n in (2.0, 3)}, a)
    yield "pow-scalar", case(lambda x: {str(n): ttnn.pow(x, n) for n in (2.5, 4, -1)}, a)
    yield "pow-tensor", case(call("pow"), a, coarse("b"))

    yield "broadcast-column", case(each("subtract", "multiply"), a, column)
    yield "broadcast-row-and-column", case(call("add"), row, column)
    yield "broadcast-one-value-bf8", case(call("multiply"), a8, data("b", kind="normal", shape=(1, 1, 1, 1)))
    yield "broadcast-batches", case(call("subtract"), data("a", shape=(2, 1, 5, 23)), data("b", shape=(3, 5, 23)))
    yield (
        "broadcast-padding-bf8",
        case(lambda x: ttnn.add(x, -7), (7 + data("a", kind="normal", shape=RAGGED)[0] / 4, "bf8")),
    )

    yield "f32-add-subtract-multiply", case(each("add", "subtract", "multiply"), a32, b32)
    yield "f32-divide", case(call("divide"), a32, data("b", "f32", "normal"))
    yield "f32-scalar", case(lambda x: {"add": ttnn.add(x, 0.3), "divide": ttnn.divide(x, 0.3)}, a32)
    yield (
        "f32-select",
        case(
            lambda c, x, y: {"where": ttnn.where(c, x, y), "gt": ttnn.gt(x, y), "maximum": ttnn.maximum(x, y)},
            coarse("c", "f32"),
            a32,
            b32,
        ),
    )
    yield "f32-with-bf16", case(call("add"), a32, b)
    yield "bf16-with-f32", case(each("add", "multiply"), a, b32)
    yield "activation-after-add", case(then_silu("add"), a, b)
    yield "activation-after-multiply-to-bf8", case(then_silu("multiply", "bfloat8_b"), a, b)

    small = (1, 1, 2, 48)
    i, j = (integers(key(label), small) for label in "ij")
    u, v = (integers(key(label), small, signed=False) for label in "uv")
    yield "int32", partial(on_integers, each("add", "lt"), "int32", (i, j))
    yield "uint32", partial(on_integers, each("add", "lt"), "uint32", (u, v))
    yield "int32-plus-one", partial(plus_one, torch.cat([i.flatten()[:29], torch.tensor([-1, 0, (1 << 31) - 1])]))
    yield "typecast-from-int32", partial(to_floats, integers(key("i"), SHAPE), "int32")
    yield "typecast-from-uint32", partial(to_floats, integers(key("u"), SHAPE, signed=False), "uint32")
    yield "typecast-f32-to-integers", partial(to_integers, i * sample(key("f"), small) * 1.5, "f32")
    yield "typecast-bf16-to-integers", partial(to_integers, i * sample(key("f"), small) * 1.5, "bf16")

    x, y = (corners(key("x")), "bf16"), (corners(key("y")), "bf16")
    x32, y32 = ((values.nan_to_num(1, torch.inf, -torch.inf).float(), "f32") for values, _ in (x, y))
    yield "special-arithmetic", case(each("subtract", "divide", "maximum", "minimum"), x, y)
    yield "special-compare", case(each("eq", "ne", "gt", "le"), x, y)
    yield "special-clamp-one-bound", case(call("clamp", min=0.3), x)
    yield "special-where", case(call("where"), x, y, (truncated(a[0]), "bf16"))
    yield "special-broadcast", case(each("subtract", "multiply"), x, (corners(key("y"), (1, 1, 32, 1)), "bf16"))
    yield "special-f32", case(each("add", "multiply", "divide"), x32, y32)
