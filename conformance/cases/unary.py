"""The unary operations beyond those of `vector`: see spec/elementwise.md."""

from functools import partial

import torch
import ttnn

from . import sample
from .eltwise import every_bfloat16
from .formats import truncated
from .vector import case, corners, exactly, integers

MESH = (1, 1)
FABRIC = None
VALUES = True

SHAPE = (1, 1, 32, 64)


def call(name, *arguments, **options):
    """Looks the name up only when the case runs."""
    return lambda *tensors, **more: getattr(ttnn, name)(*tensors, *arguments, **options, **more)


# Each is recorded on every bfloat16, and on a mixture of float32.
FUNCTIONS = {
    **{name: call(name) for name in (
        "acos asin atan tan acosh asinh atanh cosh sinh cbrt erfc erfinv i0 i1 lgamma digamma log10 logit "
        "hardmish softsign tanhshrink selu xielu frac"
    ).split()},
    "polygamma": call("polygamma", 3),
    "celu": call("celu", alpha=0.7),
    "rpow": call("rpow", 2.3),
    "softshrink": call("softshrink", lambd=0.3),
    "hardshrink": call("hardshrink", lambd=0.3),
    "threshold": call("threshold", 0.3, 1.7),
    "relu_max": call("relu_max", 1.3),
    "erf-fast": call("erf", fast_and_approximate_mode=True),
    "mish-fast": call("mish", fast_and_approximate_mode=True),
    "log-fast": call("log", fast_and_approximate_mode=True),
    "sqrt-fast": call("sqrt", fast_and_approximate_mode=True),
    "sigmoid-fast-exp": call("sigmoid_accurate", True),
}
IN_BFLOAT16 = {
    **{name: call(name) for name in "trunc signbit identity deg2rad isposinf isneginf swish multigammaln".split()},
    **{name: call(name) for name in "eqz nez ltz lez gtz gez logical_not isnan isinf isfinite".split()},
    "hardtanh": call("hardtanh", min_val=-0.3, max_val=1.7),
    "heaviside": call("heaviside", 0.3),
    "relu_min": call("relu_min", 0.3),
    "fill": call("fill", 0.3),
    "elu": call("elu", alpha=0.7),
    "round": call("round", decimals=1),
    "logit-eps": call("logit", eps=0.01),
    "log2-fast": call("log2", fast_and_approximate_mode=True),
}
IN_FLOAT32 = {
    **{name: call(name) for name in "exp2 expm1 mish elu hardsigmoid hardswish log_sigmoid log2 rad2deg".split()},
    "polygamma-10": call("polygamma", 10),
    "rsqrt-fast": call("rsqrt", fast_and_approximate_mode=True),
    "round": call("round", decimals=-1),
}
# These have one kernel for the 32-bit register, whatever the input's dtype.
WIDENED = "acos asin atan tan acosh asinh atanh cosh sinh cbrt erfc erfinv i0 log10 tanhshrink xielu rpow exp2 expm1 mish hardsigmoid log_sigmoid log2 mish-fast rsqrt-fast".split()


def mixture(key, dtype, shape=SHAPE):
    """Ordinary values of several sizes, halves, any bits at all, and the corners of the format."""
    normal, choice = sample(key, shape), sample(f"{key}/choice", shape, "uniform")
    any_bits = (sample(f"{key}/bits", shape, "uniform").double() * 2**16).long() << 16
    any_bits |= (sample(f"{key}/low", shape, "uniform").double() * 2**16).long()
    ends = corners(f"{key}/corners", shape).view(torch.int16).int() << 16
    data = (normal * 3).view(torch.int32)
    for below, other in (
        (0.7, (normal * 0.5).view(torch.int32)),
        (0.45, (normal * 50).view(torch.int32)),
        (0.3, ((normal * 4).round() / 2).view(torch.int32)),
        (0.2, (any_bits - 2**31).int()),
        (0.1, ends),
    ):
        data = torch.where(choice < below, other, data)
    data = data.view(torch.float32)
    return (truncated(data) if dtype == "bf16" else data), dtype


def ordinary(key, dtype, shape=SHAPE):
    return sample(key, shape) * 2, dtype


def on_integers(function, dtype, operands, mesh):
    kind = torch.uint32 if dtype == "uint32" else torch.int32
    hosts = [ttnn.from_torch(x.to(kind), dtype=getattr(ttnn, dtype), layout=ttnn.TILE_LAYOUT) for x in operands]
    return exactly({"out": function(*(ttnn.to_device(each, mesh) for each in hosts))})


def whole(key, dtype, shape=(4, 32)):
    return integers(key, shape, dtype == "int32") & 0xFFFF if dtype == "uint16" else integers(key, shape, dtype == "int32")


def chain(*steps):
    return lambda x: ttnn.unary_chain(
        x, [ttnn.UnaryWithParam(getattr(ttnn.UnaryOpType, name), *values) for name, *values in steps])


def widened(function):
    """Into a float32 tensor, which puts bfloat16 operands through the kernel of the 32-bit register."""

    def program(*tensors):
        out = ttnn.from_torch(
            torch.zeros(*tensors[0].shape), dtype=ttnn.float32, layout=ttnn.TILE_LAYOUT, device=tensors[0].device())
        return function(*tensors, output_tensor=out)

    return program


def bitcast(dtype):
    return lambda x: ttnn.bitcast(x, getattr(ttnn, dtype))


def cases(seed):
    def key(label):
        return f"unary/{seed}/{label}"

    every = every_bfloat16(key("every")), "bf16"
    for name, function in FUNCTIONS.items():
        yield f"{name}-exhaustive", case(function, every)
        yield f"{name}-f32", case(function, mixture(key(name), "f32"))
    for name, function in IN_BFLOAT16.items():
        yield f"{name}-bf16", case(function, mixture(key(name), "bf16"))
    for name, function in IN_FLOAT32.items():
        yield f"{name}-f32", case(function, mixture(key(name), "f32"))
    for name in WIDENED:
        yield f"{name}-widened-exhaustive", case(widened((FUNCTIONS | IN_FLOAT32)[name]), every)
    steps = ("MUL_UNARY_SFPU", 0.3), ("ADD_UNARY_SFPU", 1.1), ("RSUB", 0.7), ("DIV_UNARY_SFPU", 3.0), ("MAXIMUM", -1.3)
    yield "chain-arithmetic", case(chain(*steps, ("SUB_UNARY_SFPU", 0.1)), mixture(key("chain"), "bf16"))
    yield "chain-functions", case(chain(("RELU",), ("EXP", 0.0), ("POWER", 2.0)), ordinary(key("chain"), "bf16"))
    yield "chain-comparison", case(chain(("UNARY_GE", 0.5)), mixture(key("chain"), "bf16"))
    for name in ("atan", "cbrt"):
        yield f"{name}-bf8", case(call(name), ordinary(key(name), "bf8"))
    for name in ("glu", "reglu", "geglu", "swiglu"):
        yield name, case(call(name), ordinary(key(name), "bf16", (1, 2, 20, 64)))
    for name in ("var_hw", "std_hw", "normalize_hw", "normalize_global"):
        yield name, case(call(name), ordinary(key(name), "bf16", (1, 2, 32, 64)))
    for name, function, dtype in (
        ("bitwise_not", call("bitwise_not"), "int32"),
        ("signbit", call("signbit"), "int32"),
        ("relu_max", call("relu_max", 1000), "int32"),
        ("relu_min", call("relu_min", -1000), "int32"),
        ("fill", call("fill", -70001), "int32"),
        ("bitcast", bitcast("int32"), "uint32"),
    ):
        yield f"{name}-{dtype}", partial(on_integers, function, dtype, [whole(key(name), dtype)])
    yield "bitcast-bf16", case(bitcast("uint16"), mixture(key("bitcast"), "bf16"))
    yield "bitcast-f32", case(lambda x: exactly({"out": bitcast("uint32")(x)}), mixture(key("bitcast"), "f32", (4, 32)))
