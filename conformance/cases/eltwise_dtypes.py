"""Elementwise operations on two 32-bit tensors, on narrow integers, and across dtypes: see spec/elementwise.md."""

from functools import partial

import torch
import ttnn

from . import sample
from .formats import DTYPES
from .unary import call, chain, mixture, ordinary, whole
from .vector import exactly

MESH = (1, 1)
FABRIC = None
VALUES = True

FLOATS, INTEGERS = (16, 32), (3, 32)  # the shapes
ENDS = [0, 1, -1, 2, -2, 3, 7, 65536, -65537, 2**24 + 1, 2**31 - 1, 1 - 2**31, -(2**31)]
SPECIAL = {
    "addalpha": call("addalpha", 0.3),
    "subalpha": call("subalpha", 1.7),
    "isclose": call("isclose", rtol=0.5, atol=0.1, equal_nan=True),
    "floor": call("div", rounding_mode="floor"),
    "trunc": call("div", rounding_mode="trunc"),
    "addcmul": call("addcmul", value=3),
    "addcdiv": call("addcdiv", value=0.3),
    "add_silu": lambda a, b: ttnn.add(a, b, activations=[ttnn.UnaryOpType.SILU]),
    "tanh_add": lambda a, b: ttnn.add(a, b, input_tensor_a_activations=[ttnn.UnaryOpType.TANH]),
}
# The dtypes of the operands, and the operations that are recorded with them.
OF_TENSORS = {
    "f32": "lgamma logit hardswish multigammaln",
    "bf8": "tril",
    "uint16": "relu relu6 square abs eqz nez logical_not identity",
    "uint8": "relu relu6 abs identity",
    "f32 f32": """atan2 hypot logaddexp logaddexp2 ldexp xlogy fmod remainder squared_difference bias_gelu nextafter rsub
        pow div_no_nan minimum eq ne lt le ge logical_and logical_or logical_xor addalpha subalpha isclose floor trunc
        tanh_add""",
    "bf16 bf16": "logical_and logical_or logical_xor",
    "bf8 bf8": "floor",
    "f32 bf16": "mul div lt add_silu",
    "bf8 f32": "add mul lt logical_and",
    "int32 bf16": "mul",
    "int32 int32": """mul subtract rsub div floor trunc remainder fmod gcd maximum ge logical_and logical_xor bitwise_and
        squared_difference isclose""",
    "uint32 uint32": "mul remainder minimum ge",
    "uint16 uint16": "eq ne gt ge le logical_and logical_or logical_xor bitwise_and bitwise_or rsub squared_difference",
    "uint8 uint8": "eq lt",
    "f32 f32 f32": "addcdiv lerp mac snake_beta clamp where",
    "int32 int32 int32": "addcmul",
    "uint32 uint32 uint32": "clamp",
    "uint16 uint16 uint16": "where",
    "bf16 bf16 f32": "where lerp addcdiv mac",
    "f32 bf16 bf16": "where lerp addcdiv mac",
    "bf16 f32 f32": "where",
    "bf16 int32 int32": "where",
    "bf8 bf16 bf16": "where",
    "int32 bf16 bf16": "where",
    "int32 f32 f32": "where",
}
WITH_SCALARS = [
    ("pow", "int32", 5), ("pow", "uint32", 5), ("pow", "uint16", 5),
    ("mul", "int32", 2.5), ("mul", "uint32", 2.5), ("div", "int32", 2.5), ("div", "uint32", 2.5), ("div", "int32", 7),
    ("remainder", "int32", 2.5), ("remainder", "int32", -77), ("remainder", "uint32", 77), ("remainder", "f32", -0.7),
    ("fmod", "int32", 2.5), ("minimum", "int32", -70001), ("clamp", "int32", -5, 70001), ("where", "int32", 7, -3),
    ("where", "f32", 1.7, 0.3), ("add", "uint16", 777), ("relu_max", "uint16", 777), ("relu_min", "uint8", 77),
]
RESULTS = """bf16-int32 bf16-uint32 bf16-uint16 bf8-uint16 f32-uint32 f32-uint16 f32-bf16 int32-f32 int32-bf16 int32-uint32
    int32-uint16 uint32-bf8 uint16-bf16""".split()
CASTS = {
    "uint16": "bf16 f32 bf8 bf4 uint8",
    "uint8": "bf16 f32 bf8 int32 uint32 uint16",
    **dict.fromkeys(["int32", "uint32"], "bf8 bf4 uint16 uint8"),
    **dict.fromkeys(["bf16", "f32", "bf8"], "uint16 uint8"),
}


def dtype_of(name):
    return getattr(ttnn, DTYPES.get(name, name))


def operand(key, dtype, shape):
    if dtype == "uint8":
        return whole(key, "uint16", shape) & 0xFF, dtype
    if "int" in dtype:
        return whole(key, dtype, shape), dtype
    return (ordinary if dtype == "bf8" else mixture)(key, dtype, shape)


def run(function, operands, mesh):
    """Integers that float32 may not hold are listed as well."""

    def upload(data, dtype):
        kind = {"uint32": torch.uint32, "uint8": torch.uint8}.get(dtype, torch.int32 if "int" in dtype else data.dtype)
        return ttnn.to_device(ttnn.from_torch(data.to(kind), dtype=dtype_of(dtype), layout=ttnn.TILE_LAYOUT), mesh)

    results = {"out": function(*(upload(*each) for each in operands))}
    return exactly(results) if results["out"].dtype in (ttnn.int32, ttnn.uint32) else results


def cases(seed):
    def case(name, function, *dtypes, shape=None):
        """Of two operands of one dtype, a tenth of the pairs are equal."""
        key = f"eltwise_dtypes/{seed}/{name}"
        shape = shape or (INTEGERS if any("int32" in each for each in dtypes) else FLOATS)
        operands = [operand(f"{key}/{place}", dtype, shape) for place, dtype in enumerate(dtypes)]
        if dtypes == dtypes[:1] * 2:
            same = sample(f"{key}/same", shape, "uniform") < 0.1
            operands[1] = torch.where(same, operands[0][0], operands[1][0]), dtypes[0]
        return name, partial(run, function, operands)

    def given(name, function, *operands):
        return name, partial(run, function, operands)

    def key(label):
        return f"eltwise_dtypes/{seed}/{label}"

    def some(label, low, high):
        return low + (sample(key(label), INTEGERS, "uniform").double() * (high - low)).long()

    for dtypes, names in OF_TENSORS.items():
        for name in names.split():
            yield case("-".join([name, *dtypes.split()]), SPECIAL.get(name, call(name)), *dtypes.split())
    for name, dtype, *scalars in WITH_SCALARS:
        yield case(f"{name}-{dtype}-by-{scalars[0]}", call(name, *scalars), dtype)
    yield case("div-of-scalar-int32", lambda x: ttnn.div(7, x), "int32")
    yield case("softplus-beta-0", call("softplus", beta=0.0), "bf16")
    yield case("where-int32-bf16-scalar", call("where", 0.3), "int32", "bf16")
    for pair in RESULTS:
        source, target = pair.split("-")
        shape = INTEGERS if "int32" in pair else FLOATS
        yield case(f"add-{source}-to-{target}", call("add", dtype=dtype_of(target)), source, source, shape=shape)
    yield case("gt-bf16-to-uint32", call("gt", dtype=ttnn.uint32), "bf16", "bf16", shape=INTEGERS)
    for source, targets in CASTS.items():
        for target in targets.split():
            shape = INTEGERS if "int32" in target else FLOATS
            yield case(f"typecast-{source}-{target}", call("typecast", dtype_of(target)), source, shape=shape)
    for source, target in (("f32", "bf16"), ("bf16", "int32"), ("bf16", "f32")):
        steps = ("MUL_UNARY_SFPU", 0.3), ("TYPECAST", dtype_of(source).value, dtype_of(target).value)
        yield case(f"chain-{source}-to-{target}", chain(*steps), source, shape=INTEGERS)

    ends = torch.tensor(ENDS).repeat(len(ENDS), 1)
    for name in ("div", "floor", "trunc", "remainder", "fmod"):
        yield given(f"{name}-ends", SPECIAL.get(name, call(name)), (ends.T.contiguous(), "int32"), (ends, "int32"))
    for name, dtype in (
        ("bitwise_left_shift", "int32"),
        ("bitwise_right_shift", "int32"),
        ("bitwise_right_shift", "uint32"),
        ("bitwise_right_shift", "uint16"),
        ("logical_right_shift", "int32"),
    ):
        counts = some("count", -3 * (dtype == "int32"), 36), dtype
        yield given(f"{name}-{dtype}", call(name), operand(key(name), dtype, INTEGERS), counts)
    yield given("lcm", call("lcm"), *((some(each, -32767, 32767), "int32") for each in "ab"))
    for name, shape in (("add", (1, 32)), ("mul", (16, 1)), ("div", (16, 1))):
        operands = operand(key("a"), "f32", FLOATS), operand(key("b"), "f32", shape)
        yield given(f"{name}-f32-broadcast", call(name), *operands)
