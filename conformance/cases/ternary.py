"""The operations of three operands, beyond `where`: see spec/elementwise.md."""

from functools import partial

import ttnn

from .unary import call, mixture, on_integers, ordinary, whole, widened
from .vector import case

MESH = (1, 1)
FABRIC = None
VALUES = True

FUNCTIONS = {
    "addcmul": call("addcmul", value=0.3),
    "addcdiv": call("addcdiv", value=0.3),
    **{name: call(name) for name in ("lerp", "mac", "snake_beta")},
}


def cases(seed):
    def key(label):
        return f"ternary/{seed}/{label}"

    for name, function in FUNCTIONS.items():
        for dtype in ("bf16", "f32"):
            yield f"{name}-{dtype}", case(function, *(mixture(key(f"{name}/{each}"), dtype) for each in "abc"))
    a, b, c = (mixture(key(each), "bf16") for each in "abc")
    row, column = ordinary(key("row"), "bf16", (1, 1, 1, 64)), ordinary(key("column"), "bf16", (1, 1, 32, 1))
    yield "addcmul-plain", case(call("addcmul"), a, b, c)
    yield "addcmul-row", case(FUNCTIONS["addcmul"], a, b, row)
    yield "addcmul-column", case(FUNCTIONS["addcmul"], a, column, c)
    yield "lerp-scalar", case(call("lerp", 0.3), a, b)
    yield "mac-scalar", case(lambda x, y: ttnn.mac(x, 0.3, y), a, b)
    yield "mac-scalars", case(call("mac", 0.3, 1.7), a)
    for name in FUNCTIONS:
        yield f"{name}-widened", case(widened(FUNCTIONS[name]), a, b, c)
    yield "clamp-tensors", case(call("clamp"), a, b, c)
    blocks = [ordinary(key(each), "bf8") for each in "abc"]
    for name in ("addcmul", "addcdiv", "lerp"):
        yield f"{name}-bf8", case(FUNCTIONS[name], *blocks)
    yield "addcmul-int32", partial(
        on_integers, call("addcmul", value=3), "int32", [whole(key(each), "int32") for each in "abc"])
