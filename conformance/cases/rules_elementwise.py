"""Which dtypes, layouts and shapes the operations of `unary`, `binary` and `ternary` take, and what they return."""

import re
from functools import partial

import torch
import ttnn

from .unary import call

MESH = (1, 1)
FABRIC = None
VALUES = False

SHAPE = (1, 2, 32, 64)
UNARY = {
    **{name: call(name) for name in (
        "acos lgamma logit signbit identity bitwise_not trunc deg2rad isposinf hardtanh logical_not_ swiglu var_hw "
        "normalize_global multigammaln"
    ).split()},
    **{name: call(name, 2) for name in (
        "fill relu_max relu_min polygamma leaky_relu bitwise_and bitwise_left_shift logical_right_shift fmod prelu rsub "
        "div_no_nan bias_gelu xlogy ldexp"
    ).split()},
    "clip": call("clip", 1, 2),
    "mac": call("mac", 2, 3),
    "polyval": call("polyval", [1, 2]),
}
BINARY = {
    **{name: call(name) for name in (
        "atan2 hypot nextafter ldexp logaddexp xlogy squared_difference rsub bias_gelu fmod isclose gcd bitwise_or "
        "bitwise_right_shift logical_right_shift div_no_nan rsub_"
    ).split()},
    "addalpha": call("addalpha", 2),
    "lerp": call("lerp", 0.5),
}
TERNARY = {name: call(name) for name in "addcmul addcdiv lerp mac snake_beta".split()}
KINDS = "bfloat16 float32 bfloat8_b int32 uint32 uint16 rows".split()
# TTNN lets these through to a kernel for another kind of number, or for another width.
MISREAD = re.compile(
    r"bitwise_not-1-(.*float.*|rows)|addalpha-2-u?int.*|addcdiv-3-uint.*|(lerp-.|div_no_nan-1)-uint16"
    r"|bitcast-(.*16-.*32|.*32-.*16)"
)


def tensor(mesh, kind="bfloat16", shape=SHAPE):
    """A `kind` is a dtype, in tiles, or "rows" of bfloat16."""
    dtype, layout = (ttnn.bfloat16, ttnn.ROW_MAJOR_LAYOUT) if kind == "rows" else (getattr(ttnn, kind), ttnn.TILE_LAYOUT)
    data = torch.ones(shape, dtype=torch.int32 if "int" in kind else torch.float32)
    return ttnn.to_device(ttnn.from_torch(data, dtype=dtype, layout=layout), mesh)


def of_kinds(function, kinds, mesh):
    return {"out": function(*(tensor(mesh, kind) for kind in kinds))}


def of_shapes(function, shapes, mesh):
    return {"out": function(*(tensor(mesh, shape=shape) for shape in shapes))}


def every_call():
    for count, functions in enumerate((UNARY, BINARY, TERNARY), 1):
        for name, function in functions.items():
            for kind in KINDS:
                yield f"{name}-{count}-{kind}", partial(of_kinds, function, [kind] * count)
            if count > 1:
                yield f"{name}-{count}-mixed", partial(of_kinds, function, ["bfloat16", *["float32"] * (count - 1)])
    for source in ("bfloat16", "float32", "int32", "uint16"):
        for target in ("bfloat16", "float32", "uint32", "uint16"):
            cast = lambda x, target=target: ttnn.bitcast(x, getattr(ttnn, target))
            yield f"bitcast-{source}-{target}", partial(of_kinds, cast, [source])
    for name, function, *shapes in (
        ("glu-3-dims", call("glu"), (2, 32, 64)),
        ("glu-one-tile", call("glu"), (1, 1, 32, 32)),
        ("glu-ragged", call("glu"), (1, 1, 5, 60)),
        ("glu-dim-2", call("glu", 2), (1, 1, 64, 64)),
        ("var_hw-3-dims", call("var_hw"), (2, 32, 64)),
        ("normalize_hw-ragged", call("normalize_hw"), (1, 2, 20, 40)),
        ("polygamma-0", call("polygamma", 0), SHAPE),
        ("polygamma-11", call("polygamma", 11), SHAPE),
        ("polygamma-12", call("polygamma", 12), SHAPE),
        ("prelu-too-few", call("prelu"), SHAPE, (3,)),
        ("prelu-matrix", call("prelu"), (8, 40), (40,)),
        ("outer-vectors", call("outer"), (20,), (40,)),
        ("outer-batches", call("outer"), (3, 20), (3, 40)),
        ("outer-4-dims", call("outer"), (1, 1, 1, 32), (1, 1, 1, 64)),
        ("addcmul-broadcasts", call("addcmul"), (1, 1, 1, 64), (1, 2, 32, 1), (3, 1, 1, 1)),
        ("addcmul-mismatch", call("addcmul"), SHAPE, SHAPE, (1, 2, 32, 32)),
        ("lerp-broadcasts", call("lerp"), (1, 64), SHAPE, (32, 1)),
        ("snake_beta-row", call("snake_beta"), SHAPE, (64,), (64,)),
        ("snake_beta-column", call("snake_beta"), SHAPE, (32, 1), (32, 1)),
    ):
        yield name, partial(of_shapes, function, shapes)
    for name in ("mul", "div", "add", "clamp", "remainder", "fmod"):
        yield f"{name}-whole-float", partial(of_kinds, call(name, 2.0), ["int32"])


def cases(seed):
    for name, program in every_call():
        yield ("unsafe-" if MISREAD.fullmatch(name) else "") + name, program
