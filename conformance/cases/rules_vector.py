"""Output specs and refusals of the operations in spec/vector.md, on one Wormhole chip.

`refuse-*` cases are refused for the reason in their name.
"""

from dataclasses import dataclass
from typing import Any

import torch
import ttnn

from cases.builders import BF4, BF8, BF16, DRAM, F32, L1, ROW_MAJOR, TILE, same_buffer, sharded, zeros

MESH, FABRIC, VALUES = (1, 1), None, False
I32, U32 = ttnn.int32, ttnn.uint32


@dataclass
class Zeros:
    """An operand, made when the case runs."""

    shape: tuple = (1, 2, 64, 128)
    dtype: Any = None
    memory: Any = None
    layout: Any = None

    def on(self, mesh):
        dtype, memory, layout = (
            default if given is None else given
            for given, default in [(self.dtype, BF16), (self.memory, DRAM), (self.layout, TILE)]
        )
        if dtype not in (I32, U32):
            return zeros(mesh, list(self.shape), dtype, memory, layout)
        host = ttnn.from_torch(torch.zeros(self.shape, dtype=torch.int32), dtype=dtype, layout=layout)
        return ttnn.to_device(host, mesh, memory_config=memory)


def case(name, *arguments, **options):
    def program(mesh):
        def made(value):
            return value.on(mesh) if isinstance(value, Zeros) else value

        given = [made(value) for value in arguments]
        out = getattr(ttnn, name)(*given, **{key: made(value) for key, value in options.items()})
        if name == "topk":
            return {"values": out[0], "indices": out[1]}
        return {"out": out, "shares_buffer": same_buffer(out, given[0])} if name in IN_PLACE else {"out": out}

    return program


IN_PLACE = ("plus_one", "softmax_in_place")
X, ROWS, INTEGERS = Zeros(), Zeros(layout=ROW_MAJOR), Zeros(dtype=I32)
WIDTH_SHARDED = Zeros((1, 1, 32, 128), memory=sharded("WIDTH", (4, 1), (32, 32)))
HEIGHT_SHARDED = Zeros(memory=sharded("HEIGHT", (4, 1), (32, 128)))


def cases(seed):
    yield "unary-keeps-the-spec", case("exp", Zeros(dtype=BF4, memory=L1))
    yield "unary-sharded", case("exp", WIDTH_SHARDED)
    yield "unary-row-major", case("exp", Zeros((3, 5), layout=ROW_MAJOR))
    yield "unary-output-tensor-sets-the-dtype", case("exp", X, output_tensor=Zeros(dtype=F32))
    yield "unary-integers", case("neg", INTEGERS)
    yield "refuse-unary-integers", case("exp", INTEGERS)
    yield "refuse-unary-output-shape", case("exp", X, output_tensor=Zeros((1, 1, 64, 128)))

    yield "binary-broadcasts-both", case("subtract", Zeros((2, 1, 64, 1)), Zeros((3, 1, 128)))
    yield "binary-follows-a", case("subtract", Zeros(dtype=BF8, memory=L1), Zeros(dtype=F32))
    yield "binary-follows-a-sharded-b", case("subtract", Zeros((1, 1, 32, 128)), WIDTH_SHARDED)
    yield "binary-row-major", case("subtract", ROWS, ROWS)
    yield "binary-mixed-layouts", case("subtract", ROWS, X)
    yield "compare-keeps-the-dtype", case("gt", Zeros(dtype=BF8), 0.5)
    yield "divide-integers", case("divide", INTEGERS, INTEGERS)
    yield "multiply-integers-by-a-fraction", case("multiply", INTEGERS, 0.5)
    yield "refuse-binary-shapes", case("subtract", X, Zeros((1, 2, 32, 128)))
    yield "refuse-integers-with-floats", case("add", INTEGERS, X)
    yield "refuse-integers-plus-a-fraction", case("add", INTEGERS, 2.5)
    yield "refuse-nearest-even-add-to-f32", case("add", X, X, dtype=F32, fast_and_approximate_mode=False)
    yield "refuse-maximum-mixed-dtypes", case("maximum", X, Zeros(dtype=F32))
    yield "refuse-rounding-mode", case("div", X, X, rounding_mode="round")
    yield "where-follows-the-true-value", case("where", Zeros(dtype=F32), X, X)
    yield "where-broadcasts", case("where", Zeros((1, 1, 1, 128)), X, Zeros((1, 2, 64, 1)))
    yield "refuse-where-scalar-mixed-dtypes", case("where", X, Zeros(dtype=F32), 0.0)
    yield "refuse-where-row-major", case("where", ROWS, ROWS, ROWS)
    yield "refuse-clamp-without-bounds", case("clamp", X)
    yield "plus-one", case("plus_one", Zeros((2, 32), U32, layout=ROW_MAJOR))
    yield "refuse-plus-one-tiled", case("plus_one", Zeros((32,), I32))

    yield "sum-all", case("sum", X)
    yield "sum-drops-the-dim", case("sum", Zeros(dtype=BF8, memory=L1), -1)
    yield "sum-several-dims", case("sum", X, [0, 3])
    yield "sum-sharded", case("sum", HEIGHT_SHARDED, -1, True)
    yield "sum-row-major", case("sum", ROWS, -1, True)
    yield "max-row-major", case("max", ROWS, -1, True)
    yield "refuse-sum-repeated-dim", case("sum", X, [1, 1])
    yield "refuse-sum-bf4", case("sum", Zeros(dtype=BF4), -1, True)
    yield "refuse-mean-integers", case("mean", INTEGERS, -1)
    yield "argmax", case("argmax", X, -1)
    yield "argmax-all", case("argmax", ROWS)
    yield "refuse-argmax-all-tiled", case("argmax", X)
    yield "refuse-argmax-bf8", case("argmax", Zeros(dtype=BF8), -1)
    yield "topk", case("topk", Zeros((4, 20)), 3)
    yield "topk-f32", case("topk", Zeros(dtype=F32), 8)
    yield "topk-vocabulary", case("topk", Zeros((1, 1, 32, 128256)), 8)
    yield "refuse-topk-beyond-the-row", case("topk", X, 200)
    yield "refuse-topk-row-major", case("topk", ROWS, 8)

    yield "softmax-row-major", case("softmax", ROWS)
    yield "softmax-sharded", case("softmax", HEIGHT_SHARDED)
    yield "softmax-in-place", case("softmax_in_place", X)
    yield "refuse-softmax-bf4", case("softmax", Zeros(dtype=BF4))
    yield "refuse-softmax-in-place-rank-2", case("softmax_in_place", Zeros((64, 128)))
    yield "refuse-scale-without-mask", case("scale_mask_softmax", X, 0.5)
    yield "refuse-scale-that-is-not-a-float32", case("scale_mask_softmax", X, 0.3, Zeros((1, 1, 1, 128)))
    yield "refuse-mask-of-full-height", case("scale_mask_softmax", X, 0.5, Zeros((1, 1, 64, 128)), is_causal_mask=True)
    yield "refuse-mask-per-head", case("scale_mask_softmax", X, 0.5, Zeros((1, 2, 1, 128)))
