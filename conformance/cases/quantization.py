"""`quantize` and its kin, `bcast` and `alt_complex_rotate90`: see spec/elementwise.md."""

from functools import partial

import torch
import ttnn

from . import sample
from .eltwise_dtypes import dtype_of, operand, run
from .unary import call, ordinary

MESH = (1, 1)
FABRIC = None
VALUES = True

SHAPE = (6, 32)


def bcast(math_op, dim, **options):
    return lambda a, b: ttnn.bcast(a, b, getattr(ttnn.BcastOpMath, math_op), getattr(ttnn.BcastOpDim, dim), **options)


def calls(key):
    def scales(label, count):
        return sample(key(label), (count,), "uniform") * 0.1 + 0.01, "f32"

    def levels(label, shape, size):
        return (sample(key(label), shape) * size).long(), "int32"

    q, one_scale, one_zero = levels("q", SHAPE, 60), scales("scale", 1), levels("zero", (1,), 9)
    rows = scales("row scales", SHAPE[0]), levels("row zeros", SHAPE[:1], 9)
    columns = scales("column scales", SHAPE[1]), levels("column zeros", SHAPE[1:], 9)
    for dtype in ("bf16", "f32"):
        x, to = operand(key("x"), dtype, SHAPE), {"dtype": dtype_of(dtype)}
        yield f"quantize-{dtype}", call("quantize", 0.0371, -7), x
        yield f"quantize-scales-{dtype}", call("quantize", 5, axis=0), x, rows[0]
        yield f"quantize-tensors-{dtype}", call("quantize", axis=1), ordinary(key("x"), dtype, SHAPE), *columns
        yield f"dequantize-{dtype}", call("dequantize", 0.0371, -7, **to), operand(key("n"), "int32", SHAPE)
        yield f"dequantize-tensors-{dtype}", call("dequantize", axis=0, **to), q, *rows
        yield f"rotate-{dtype}", call("alt_complex_rotate90"), x
    x, small = ordinary(key("x"), "bf16", SHAPE), operand(key("bytes"), "uint8", SHAPE)
    yield "quantize-bf8", call("quantize", 0.0371, -7), ordinary(key("x"), "bf8", SHAPE)
    yield "quantize-one-zero", lambda x, zero: ttnn.quantize(x, 0.0371, zero), x, one_zero
    yield "quantize-to-uint8", call("quantize", 0.0371, 100, dtype=ttnn.uint8), x
    yield "dequantize-uint8", call("dequantize", 0.0371, 100), small
    yield "dequantize-one-scale", call("dequantize", 5), q, one_scale
    yield "requantize", call("requantize", 0.0371, -7, 0.05, 3), q
    yield "requantize-uint8", call("requantize", 0.0371, 100, 0.05, 30, dtype=ttnn.uint8), small
    yield "requantize-channels", call("requantize", axis=1), q, *columns, scales("new", SHAPE[1]), columns[1]
    yield "requantize-to-channels", call("requantize", axis=1), q, one_scale, one_zero, *columns
    yield "requantize-single-tensors", call("requantize"), q, one_scale, one_zero, scales("new", 1), one_zero
    yield "rotate-bf8", call("alt_complex_rotate90"), ordinary(key("x"), "bf8", SHAPE)
    yield "rotate-odd", call("alt_complex_rotate90"), ordinary(key("x"), "bf16", (5, 7))
    for math_op, dim, shape, dtype in (
        ("ADD", "H", (1, 1, 8, 32), "bf16"),
        ("MUL", "H", (1, 2, 1, 32), "bf16"),
        ("SUB", "W", (1, 1, 8, 1), "bf16"),
        ("MUL", "W", (1, 1, 8, 32), "bf16"),
        ("MUL", "HW", (1, 1, 1, 1), "bf16"),
        ("ADD", "HW", (1, 1, 8, 32), "bf8"),
        ("MUL", "H", (1, 1, 8, 32), "bf8"),
        ("MUL", "H", (1, 1, 1, 32), "f32"),
        ("ADD", "W", (1, 1, 8, 1), "f32"),
    ):
        operands = operand(key("a"), dtype, (1, 2, 8, 32)), operand(key("b"), dtype, shape)
        yield f"bcast-{math_op}-{dim}-{dtype}", bcast(math_op, dim), *operands
    a, row = ordinary(key("a"), "bf16", (1, 2, 8, 32)), ordinary(key("b"), "bf8", (1, 1, 1, 32))
    yield "bcast-MUL-H-mixed", bcast("MUL", "H"), a, row

    yield "refused-quantize-integers", call("quantize", 0.5, 1), q
    yield "refused-quantize-to-floats", call("quantize", 0.5, 1, dtype=ttnn.float32), x
    yield "refused-quantize-axis-of-a-number", call("quantize", 0.5, 1, axis=0), x
    yield "refused-quantize-scales-without-axis", call("quantize", 1), x, rows[0]
    yield "refused-quantize-other-axis", call("quantize", axis=1), x, *rows
    yield "refused-quantize-float-zero", call("quantize"), x, one_scale, one_scale
    yield "refused-quantize-channels-to-uint8", call("quantize", axis=0, dtype=ttnn.uint8), x, *rows
    yield "refused-dequantize-floats", call("dequantize", 0.5, 1), x
    yield "refused-dequantize-to-bf8", call("dequantize", 0.5, 1, dtype=ttnn.bfloat8_b), q
    yield "refused-requantize-half-by-channel", call("requantize", axis=1), q, columns[0], one_zero, *columns
    yield "refused-rotate-integers", call("alt_complex_rotate90"), q
    yield "refused-softcap-on-wormhole", call("softcap", 2.0), x
    yield "refused-situ_glu-on-wormhole", call("situ_glu", 2.0, 3.0), x, x
    yield "refused-bcast-integers", bcast("ADD", "H"), (a[0].long(), "int32"), (row[0].long(), "int32")
    yield "refused-bcast-two-tiles", bcast("ADD", "H"), a, (torch.ones(1, 1, 64, 32), "bf16")
    yield "refused-bcast-some-batches", bcast("ADD", "H"), (torch.ones(2, 2, 8, 32), "bf16"), a


def cases(seed):
    for name, function, *operands in calls(lambda label: f"quantization/{seed}/{label}"):
        yield name, partial(run, function, operands)
