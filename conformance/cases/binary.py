"""The binary operations beyond those of `vector`: see spec/elementwise.md."""

from functools import partial

import torch
import ttnn

from . import sample
from .unary import SHAPE, call, mixture, on_integers, ordinary, whole, widened
from .vector import case

MESH = (1, 1)
FABRIC = None
VALUES = True

FUNCTIONS = {
    **{name: call(name) for name in (
        "atan2 hypot logaddexp logaddexp2 ldexp xlogy fmod remainder squared_difference bias_gelu nextafter rsub pow"
    ).split()},
    "addalpha": call("addalpha", 0.3),
    "isclose": call("isclose", rtol=0.5, atol=0.1, equal_nan=True),
    "divide-floor": call("div", rounding_mode="floor"),
}
IN_BFLOAT16 = {
    "subalpha": call("subalpha", 1.7),
    "div_no_nan": call("div_no_nan"),
    "divide-trunc": call("div", rounding_mode="trunc"),
    "clamped_silu_glu": call("clamped_silu_glu", 2.3),
    "clip": lambda a, b: ttnn.clip(a, b, None),
}
WITH_A_SCALAR = {
    "fmod": call("fmod", 0.7),
    "rsub": call("rsub", 0.3),
    "prelu": call("prelu", 0.3),
    "bias_gelu": call("bias_gelu", 0.3),
    "div_no_nan": call("div_no_nan", 0.3),
    "polyval": call("polyval", [0.3, -1.1, 2.7]),
}


def pair(key, dtype):
    """A tenth of the pairs are equal."""
    (a, _), (b, _) = mixture(f"{key}/a", dtype), mixture(f"{key}/b", dtype)
    return (a, dtype), (torch.where(sample(f"{key}/same", SHAPE, "uniform") < 0.1, a, b), dtype)


def cases(seed):
    def key(label):
        return f"binary/{seed}/{label}"

    def some(label, low, high):
        return low + (sample(key(label), (4, 32), "uniform").double() * (high - low)).long()

    for name, function in FUNCTIONS.items():
        for dtype in ("bf16", "f32"):
            yield f"{name}-{dtype}", case(function, *pair(key(name), dtype))
    for name, function in IN_BFLOAT16.items():
        yield f"{name}-bf16", case(function, *pair(key(name), "bf16"))
    for name, function in WITH_A_SCALAR.items():
        yield f"{name}-scalar", case(function, mixture(key(name), "bf16"))
    for name in ("logaddexp", "logaddexp2", "xlogy", "remainder", "pow"):
        yield f"{name}-widened", case(widened(call(name)), *pair(key(name), "bf16"))
    yield "pow-scalar-f32", case(call("pow", -2.3), mixture(key("pow"), "f32"))
    yield "fmod-scalar-f32", case(call("fmod", -0.7), mixture(key("fmod"), "f32"))
    for name in ("hypot", "ldexp", "atan2"):
        yield f"{name}-bf8", case(call(name), ordinary(key("a"), "bf8"), ordinary(key("b"), "bf8"))
    yield "prelu-channels", case(call("prelu"), ordinary(key("a"), "bf16", (1, 3, 8, 32)), ordinary(key("b"), "bf16", (3,)))
    yield "outer", case(call("outer"), ordinary(key("a"), "bf16", (20,)), ordinary(key("b"), "bf16", (40,)))

    for name, dtype in (("and", "int32"), ("or", "uint32"), ("xor", "uint16")):
        operands = whole(key("a"), dtype), whole(key("b"), dtype)
        yield f"bitwise_{name}-{dtype}", partial(on_integers, call(f"bitwise_{name}"), dtype, operands)
    for name, dtype in (
        ("bitwise_left_shift", "int32"),
        ("bitwise_left_shift", "uint16"),
        ("bitwise_right_shift", "int32"),
        ("bitwise_right_shift", "uint32"),
        ("logical_right_shift", "int32"),
    ):
        operands = whole(key("a"), dtype), some("count", -3 * (dtype == "int32"), 36)
        yield f"{name}-{dtype}", partial(on_integers, call(name), dtype, operands)
    for name, scalar in (("bitwise_xor", -77), ("bitwise_right_shift", 40)):
        yield f"{name}-scalar", partial(on_integers, call(name, scalar), "int32", [whole(key("a"), "int32")])
    a, b = whole(key("a"), "int32"), whole(key("b"), "int32")
    for name, function in (("fmod", call("fmod")), ("divide-floor", call("div", rounding_mode="floor")),
                           ("divide-trunc", call("div", rounding_mode="trunc"))):
        yield f"{name}-int32", partial(on_integers, function, "int32", [a, torch.where(b == 0, 7, b)])
    factor = some("factor", 1, 60)
    yield "gcd", partial(on_integers, call("gcd"), "int32", [a // 64 * factor, b // 64 * factor])
    yield "lcm", partial(on_integers, call("lcm"), "int32", [some(each, -500, 500) * factor for each in "ab"])
    yield "squared_difference-int32", partial(on_integers, call("squared_difference"), "int32", [a, b])
    for name in ("add", "subtract", "multiply", "lt"):
        yield f"{name}-uint16", partial(on_integers, call(name), "uint16", [whole(key(each), "uint16") for each in "ab"])
