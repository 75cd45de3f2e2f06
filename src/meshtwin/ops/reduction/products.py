"""prod. The matrix unit multiplies whole tiles, and for the product of all, the host finishes the last one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from meshtwin.backends.formats import PANEL, Format
from meshtwin.backends.program import ROWS_PER_STEP, Affine
from meshtwin.ops._define.builder import programmed
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.data_movement.rules.movement import KERNEL_RANK
from meshtwin.ops.reduction.programs import without
from meshtwin.programs.kernel import Kernel, pack, share
from meshtwin.programs.moves import with_dim_at
from meshtwin.programs.reductions import packed, with_size
from meshtwin.programs.values import ZERO, Stored, Value, constant, equal, fold, keep, select
from meshtwin.programs.words import chop8, cut, even8, times
from meshtwin.rules.destination import check_destination
from meshtwin.rules.dims import dim_of
from meshtwin.rules.operands import ANY_FLOAT, NO_BF4
from meshtwin.rules.reductions import check_dtype, reduced_shape
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand, destination
from meshtwin.spec import DataType, Layout, MathFidelity, MemoryConfig, Refusal, TensorSpec
from meshtwin.spec.dtypes import tiles


def _ideal(x: torch.Tensor, dim: int | None = None, keepdim: bool = False, dims: Sequence[int] | None = None) -> Any:
    for each in dims or ():
        x = x.prod(each, keepdim=True)
    if dims:
        return x
    return x.prod().reshape([1] * x.ndim * keepdim) if dim is None else x.prod(dim, keepdim)


def _into(
    input_tensor: Operand, output_tensor: Operand, *, dims: Sequence[int], memory_config: MemoryConfig | None = None
) -> Call:
    x = input_tensor
    if not dims:
        return _product(x, None, False, memory_config)
    _check(x, NO_BF4)
    if len(x.shape) != 4 or x.layout is not Layout.TILE or not set(dims) <= {0, 1}:
        raise Refusal(f"dims is {list(dims)} for {x.spec}; give 0, 1 or both for tiles of 4 dims, or use dim")
    order, given = sorted(set(dims), reverse=True), destination("output_tensor", output_tensor, x, x.devices)
    spec = x.spec.replace(shape=reduced_shape(x.shape, order, True), memory_config=output_tensor.memory_config)
    check_destination("output_tensor", given, spec)
    t = _kernel(x)

    def result(value: Value) -> Value:
        for dim in order:
            value = keep(_with_ones(_along(t, _with_ones(value, x.format), dim, x.format), x.format), x.format)
        return value

    return programmed("prod", [x], spec, result, output_tensor, t)


@op(
    example(Like((2, 3, 5, 40), 0.5, 1.5), 1),
    example(Like((2, 40, 3), 0.5, 1.5), -1, True),
    ideal=_ideal,
    verified="scans, products_blocks",
    overloads=[_into],
    error=0.02,
)
def prod(
    input_tensor: Operand, dim: int | None = None, keepdim: bool = False, *, memory_config: MemoryConfig | None = None
) -> Call:
    """The product along `dim`, or of all values, in tiles. With an `output_tensor`, `dims` lists batch dims."""
    return _product(input_tensor, dim, keepdim, memory_config)


def _check(x: Operand, dtypes: Sequence[DataType]) -> None:
    check_dtype("prod", x.spec, dtypes)
    if x.memory_config.is_sharded():
        raise Refusal(f"input_tensor is {x.spec}, but prod takes interleaved memory; use sharded_to_interleaved")


def _kernel(x: Operand, is_of_all: bool = False) -> Kernel:
    chip, is_wide = x.mesh_spec.machine.chip, is_of_all or x.dtype is not DataType.BFLOAT16
    return Kernel(chip, is_wide, chip.accurate_fidelity if is_wide else MathFidelity.HiFi4)


def _product(x: Operand, dim: int | None, keepdim: bool, memory: MemoryConfig | None) -> Call:
    _check(x, NO_BF4 if dim is not None else ANY_FLOAT)
    rank, format = len(x.shape), x.format
    dims = list(range(rank)) if dim is None else [dim_of("dim", dim, x.shape or (1,))]
    if format.block_bits and rank > KERNEL_RANK and dim is not None and dims[0] >= rank - 2:
        raise Refusal(
            f"input_tensor is {x.spec} and dim is {dim}, for which TTNN's prod returns garbage; reshape it to "
            f"{KERNEL_RANK} dims, or typecast it to bfloat16"
        )
    layout, t = Layout.TILE if rank else x.layout, _kernel(x, len(dims) == rank)
    spec = TensorSpec(reduced_shape(x.shape, dims, keepdim), x.dtype, layout, memory or x.memory_config)

    def result(value: Stored) -> Value:
        if not rank:
            return value
        if 0 in x.shape:
            return packed(constant(1.0).expand(spec.shape), format)
        if len(dims) == rank:
            return _of_all(t, value, format)
        if dims[0] < rank - 1:
            products = _with_ones(_along(t, _with_ones(value, format), dims[0], format), format)
            return without(products, () if keepdim else dims)
        # The dim is moved out of the tiles and back, so block floats meet other neighbours on the way.
        filled = keep(_with_ones(value, format), format) if format.block_bits else value
        turned = keep(_with_ones(with_dim_at(filled, dims[0], 0), format), format)
        products = keep(_with_ones(_along(t, turned, 0, format), format), format)
        return packed(products.reshape(spec.shape), format)

    return programmed("prod", [x], spec, result, None, t)


def _with_ones(x: Value, format: Format) -> Value:
    """Packed, with ones in the padding, which block floats share their exponent with."""
    return pack(x.padded(-1, 1.0), format) if format.block_bits else packed(x, format)


def _next(t: Kernel, total: Value, factor: Value, is_first: Value, format: Format) -> Value:
    """The product so far goes back from the register to an operand."""
    return select(is_first, cut(factor), t.fmul(cut(total) if format is Format.F32 else chop8(total), factor))


def _along(t: Kernel, x: Value, dim: int, format: Format) -> Value:
    def multiply(total: Value, at: Affine) -> Value:
        return _next(t, total, x.window(dim, at), equal(x.position(dim).window(dim, at), 0), format)

    return fold(x.shape[dim], 0, with_size(x.shape, dim, 1), multiply)


def _of_all(t: Kernel, x: Stored, format: Format) -> Value:
    matrices = x.reshape((math.prod(x.shape[:-2]), *(1, *x.shape)[-2:]))
    filled, counts = matrices.padded(-1, 1.0).padded(-2, 1.0), (matrices.shape[0], *map(tiles, matrices.shape[1:]))
    in_turn = filled.view(
        (*counts, PANEL, PANEL), lambda i: (i[0], i[1].times(PANEL).plus(i[3]), i[2].times(PANEL).plus(i[4]))
    )
    stack = keep(share(in_turn, format), format).reshape((math.prod(counts), PANEL, PANEL))
    rest = Format.BF16 if format is Format.BF16 else Format.F32
    tile, face = keep(pack(_along(t, stack, 0, format), rest), rest), ROWS_PER_STEP
    by_faces = tile.view(
        (2, 2, face, face, 1), lambda i: (ZERO, i[0].times(face).plus(i[2]), i[1].times(face).plus(i[3]))
    )
    values = keep(by_faces, rest).reshape((PANEL * PANEL, 1))

    def multiply(total: Value, at: Affine) -> Value:
        product = times(total, values.window(0, at))
        return even8(product) if rest is Format.BF16 else product

    return packed(fold(PANEL * PANEL, 1.0, (1, 1), multiply), format)
