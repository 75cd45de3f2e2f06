"""softmax, and its forms that scale, mask or work in place."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from meshtwin.backends.formats import format_of
from meshtwin.ops._define.builder import configured, cores_for, programmed
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.normalization.programs import softmax as program
from meshtwin.ops.normalization.rules.softmax import check_mask, check_softmax, is_long
from meshtwin.programs.kernel import Kernel, pack
from meshtwin.programs.values import Value, keep
from meshtwin.rules.dims import dim_of
from meshtwin.rules.eltwise import elementwise_spec
from meshtwin.runtime.calls import Call
from meshtwin.runtime.facts import Facts
from meshtwin.runtime.operands import Operand, spec_of
from meshtwin.spec import (
    DataType,
    Layout,
    MemoryConfig,
    SoftmaxDefaultProgramConfig,
    SoftmaxShardedMultiCoreProgramConfig,
    WormholeComputeKernelConfig,
)
from meshtwin.spec.dtypes import tiles

ProgramConfig = SoftmaxDefaultProgramConfig | SoftmaxShardedMultiCoreProgramConfig
FAST_EXP = 0.025
_DEFAULT = SoftmaxDefaultProgramConfig()
_X, _ROW = Like((2, 2, 64, 70)), Like((2, 1, 1, 70))


def _ideal(x: torch.Tensor, dim: int = -1) -> torch.Tensor:
    return torch.softmax(x, dim)


def _masked_ideal(x: torch.Tensor, scale: Any = None, mask: Any = None, is_causal_mask: bool = False) -> torch.Tensor:
    hidden = 0 if mask is None else mask if is_causal_mask else mask[..., :1, :]
    return torch.softmax(x * (1 if scale is None else scale) + hidden, -1)


@op(example(_X), example(_X, 1), example(Like((70,))), ideal=_ideal, verified="reductions", error=FAST_EXP)
def softmax(
    input_tensor: Operand,
    dim: int = -1,
    *,
    memory_config: MemoryConfig | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    numeric_stable: bool = True,
) -> Call:
    """By default, bfloat16 takes the fast exponential, which is off by up to 3%."""
    return _softmax("softmax", input_tensor, compute_kernel_config, numeric_stable, dim=dim, memory=memory_config)


@op(example(_X), ideal=_ideal, verified="reductions", error=FAST_EXP)
def softmax_in_place(
    input_tensor: Operand,
    dim: int = -1,
    *,
    program_config: ProgramConfig = _DEFAULT,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    numeric_stable: bool = True,
) -> Call:
    options: dict[str, Any] = {"dim": dim, "in_place": program_config}
    return _softmax("softmax_in_place", input_tensor, compute_kernel_config, numeric_stable, **options)


@op(example(_X, 0.5, _ROW), ideal=_masked_ideal, verified="reductions", error=FAST_EXP)
def scale_mask_softmax(
    input_tensor: Operand,
    scale: float | None = None,
    mask: Operand | None = None,
    *,
    memory_config: MemoryConfig | None = None,
    is_causal_mask: bool = False,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    numeric_stable: bool = True,
) -> Call:
    """As in TTNN, `scale` must be exactly a float32. The mask's first row serves all, unless `is_causal_mask`."""
    with np.errstate(over="ignore"):
        if scale is not None and abs((nearest := float(np.float32(scale))) - scale) > 0:
            raise TypeError(f"scale is {scale}, but TTNN takes only what is exactly a float32; use {nearest}")
    options = {"scale": scale, "mask": mask, "causal": is_causal_mask, "memory": memory_config}
    return _softmax("scale_mask_softmax", input_tensor, compute_kernel_config, numeric_stable, **options)  # type: ignore[arg-type]


@op(
    example(_X, 0.5, _ROW),
    example(_X, 0.25, Like((2, 1, 64, 70)), is_causal_mask=True),
    ideal=_masked_ideal,
    verified="reductions",
    error=FAST_EXP,
)
def scale_mask_softmax_in_place(
    input_tensor: Operand,
    scale: float | None = None,
    mask: Operand | None = None,
    *,
    program_config: ProgramConfig = _DEFAULT,
    is_causal_mask: bool = False,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    numeric_stable: bool = False,
) -> Call:
    """It also takes a mask with a row for each of the input's."""
    options: dict[str, Any] = {
        "scale": scale,
        "mask": mask,
        "causal": is_causal_mask,
        "in_place": program_config,
    }
    return _softmax("scale_mask_softmax_in_place", input_tensor, compute_kernel_config, numeric_stable, **options)


def _softmax(
    name: str,
    input_tensor: Operand,
    compute: WormholeComputeKernelConfig | None,
    stable: bool,
    *,
    dim: int = -1,
    memory: MemoryConfig | None = None,
    in_place: ProgramConfig | None = None,
    scale: float | None = None,
    mask: Operand | None = None,
    causal: bool = False,
) -> Call:
    x = input_tensor
    shape, chip, reads = x.shape or (1,), x.mesh_spec.machine.chip, [x] if mask is None else [x, mask]
    dim, factor = dim_of("dim", dim, shape), 1.0 if scale is None else scale
    check_softmax(name, x.spec, dim, in_place is not None, masked=name.startswith("scale"))
    check_mask(x.spec, spec_of(mask), scale, takes_full=in_place is not None)
    spec = elementwise_spec((x.spec.replace(layout=Layout.TILE),), None, memory)
    t = configured(Kernel(chip, True, chip.accurate_fidelity, approximate=x.dtype is not DataType.FLOAT32), compute)
    between = (
        DataType.FLOAT32 if t.fp32_dest and (compute is not None or x.dtype is DataType.FLOAT32) else DataType.BFLOAT16
    )
    long = is_long(chip, x.spec, spec_of(mask), between, t.fp32_dest, stable)
    order = [*range(dim), *range(dim + 1, len(shape)), dim]
    if dim < len(shape) - 1 or len(shape) > 4:
        t.guess("another dim than the last, or more than 4 dims")
        t.approximate, long = False, False
    if isinstance(in_place, SoftmaxShardedMultiCoreProgramConfig):
        t.guess("a sharded program_config")
    by_row = mask is not None and causal and mask.shape[-2] >= x.shape[-2]
    if mask is not None and causal and not by_row:
        t.guess("a causal mask that lacks a row for each of the input's")

    def result(scores: Value, hidden: Value | None = None) -> Value:
        if hidden is not None:
            hidden = hidden.window(-2, 0, scores.shape[-2] if by_row else 1)
            while 2 < len(hidden.shape) < len(shape):  # its first dim is the input's first, whatever its rank
                hidden = hidden.split(0, hidden.shape[0], 1)
        y = program.softmax(t, scores.permute(order), hidden, factor, format_of(between), stable, long)
        if dim < len(shape) - 1:
            y = keep(y).permute([order.index(each) for each in range(len(shape))]).padded(-1, 0)
        return pack(y, x.format)

    return programmed(
        name,
        reads,
        spec,
        result,
        None if in_place is None else x,
        t,
        facts=Facts(cores_for(x, spec, tiles(math.prod(x.spec.padded_shape[:-1])))),
    )
