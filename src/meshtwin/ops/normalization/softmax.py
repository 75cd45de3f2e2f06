"""softmax, and its forms that scale, mask or work in place."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np
import torch

from meshtwin.backends.formats import format_of
from meshtwin.ops._define.builder import configured, cores_for, programmed
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.normalization.programs import softmax as program
from meshtwin.ops.normalization.rules import costs
from meshtwin.ops.normalization.rules.buffers import overflow
from meshtwin.ops.normalization.rules.softmax import (
    check_blocks,
    check_cyclic_mask,
    check_mask,
    check_mask_of_shards,
    check_softmax,
    fits_general_kernel,
    is_long,
    long_buffers,
)
from meshtwin.programs.kernel import Kernel, pack
from meshtwin.programs.values import Stored, Value
from meshtwin.rules.dims import dim_of
from meshtwin.rules.eltwise import elementwise_spec
from meshtwin.rules.memory import HEIGHT
from meshtwin.rules.shard_cores import on_cores
from meshtwin.runtime.calls import Buffers, Call
from meshtwin.runtime.facts import Facts
from meshtwin.runtime.operands import Operand, spec_of
from meshtwin.spec import (
    TILE_SIZE,
    DataType,
    Layout,
    MathFidelity,
    MemoryConfig,
    SoftmaxDefaultProgramConfig,
    SoftmaxShardedMultiCoreProgramConfig,
    Topic,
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


_GUESSES = ("a causal mask without a row for each of the input's",)


@op(
    example(_X),
    example(_X, 1),
    example(Like((70,))),
    ideal=_ideal,
    verified="reductions, softmax_masks",
    error=FAST_EXP,
    guesses=_GUESSES,
)
def softmax(
    input_tensor: Operand,
    dim: int = -1,
    *,
    memory_config: MemoryConfig | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    numeric_stable: bool = True,
) -> Call:
    """exp(x), over its sum along `dim`. Along the last dim, bfloat16 takes an exponential that is off by up to 3%.

    Args:
        input_tensor: bfloat16, bfloat8_b or float32 on a device.
        dim: The dim that sums to 1.
        memory_config: Where the result lies; by default, as the input does.
        compute_kernel_config: The fidelity, the register, and in `math_approx_mode`, the kind of exponential.
        numeric_stable: Whether the largest value is subtracted first.

    Returns:
        Tiles of the input's shape and dtype.

    Example:
        >>> x = ttnn.from_torch(torch.tensor([[3.0, 3.0]]), ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)
        >>> ttnn.to_torch(ttnn.softmax(x, dim=-1)).tolist()
        [[0.5, 0.5]]
    """
    return _softmax("softmax", input_tensor, compute_kernel_config, numeric_stable, dim=dim, memory=memory_config)


@op(example(_X), ideal=_ideal, verified="reductions, softmax_masks", error=FAST_EXP, guesses=_GUESSES)
def softmax_in_place(
    input_tensor: Operand,
    dim: int = -1,
    *,
    program_config: ProgramConfig = _DEFAULT,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    numeric_stable: bool = True,
) -> Call:
    """`softmax` along the last of 4 dims, written into the input. A sharded config defaults to the 16-bit register."""
    options: dict[str, Any] = {"dim": dim, "in_place": program_config}
    return _softmax("softmax_in_place", input_tensor, compute_kernel_config, numeric_stable, **options)


@op(
    example(_X, 0.5, _ROW),
    ideal=_masked_ideal,
    verified="reductions, softmax_masks, heads_more, norms_rare",
    error=FAST_EXP,
    guesses=_GUESSES,
)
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
    """The softmax of x * `scale` + `mask` along the last dim. As in TTNN, `scale` must be exactly a float32. The
    mask's first row serves all, unless `is_causal_mask`."""
    _check_exact(scale)
    options = {"scale": scale, "mask": mask, "causal": is_causal_mask, "memory": memory_config}
    return _softmax("scale_mask_softmax", input_tensor, compute_kernel_config, numeric_stable, **options)  # type: ignore[arg-type]


@op(
    example(_X, 0.5, _ROW),
    example(_X, 0.25, Like((2, 1, 64, 70)), is_causal_mask=True),
    ideal=_masked_ideal,
    verified="reductions, softmax_masks, norms_rare",
    error=FAST_EXP,
    guesses=_GUESSES,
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
    """`scale_mask_softmax`, written into the input. It also takes a mask with a row for each of the input's. With a
    sharded config, a causal mask may be sharded as the input is, and another may be row-major [B, 1, W / 32, 32]."""
    options: dict[str, Any] = {
        "scale": scale,
        "mask": mask,
        "causal": is_causal_mask,
        "in_place": program_config,
    }
    return _softmax("scale_mask_softmax_in_place", input_tensor, compute_kernel_config, numeric_stable, **options)


def _cyclic_ideal(x: torch.Tensor, scale: float, mask: torch.Tensor) -> torch.Tensor:
    rows = torch.arange(math.prod(x.shape[:-1])).view(x.shape[:-1]) % mask.shape[-2]
    return torch.softmax(x * scale + mask.flatten(0, -2)[rows], -1)


@op(
    example(
        Like((1, 3, 64, 64), memory_config=on_cores(HEIGHT, [(0, 0), (1, 0)], 96, 64)),
        0.5,
        Like((1, 1, 64, 64)),
        program_config=SoftmaxShardedMultiCoreProgramConfig(
            compute_with_storage_grid_size=(2, 1), subblock_w=1, block_h=3, block_w=2
        ),
    ),
    ideal=_cyclic_ideal,
    verified="softmax_masks",
    error=FAST_EXP,
)
def scale_causal_mask_hw_dims_softmax_in_place(
    input_tensor: Operand,
    scale: float | None = None,
    mask: Operand | None = None,
    *,
    program_config: ProgramConfig = _DEFAULT,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    numeric_stable: bool = False,
) -> Call:
    """`scale_mask_softmax_in_place` of shards, whose rows meet those of one interleaved [1, 1, H, W] mask in turn, over
    and over. `scale` must be exactly a float32."""
    _check_exact(scale)
    options: dict[str, Any] = {"scale": scale, "mask": mask, "causal": True, "in_place": program_config, "cyclic": True}
    name = "scale_causal_mask_hw_dims_softmax_in_place"
    return _softmax(name, input_tensor, compute_kernel_config, numeric_stable, **options)


def _check_exact(scale: float | None) -> None:
    with np.errstate(over="ignore"):
        if scale is not None and abs((nearest := float(np.float32(scale))) - scale) > 0:
            raise TypeError(f"scale is {scale}, but TTNN takes only what is exactly a float32; use {nearest}")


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
    cyclic: bool = False,
) -> Call:
    x = input_tensor
    shape, chip, reads = x.shape or (1,), x.mesh_spec.machine.chip, [x] if mask is None else [x, mask]
    dim, factor = dim_of("dim", dim, shape), 1.0 if scale is None else scale
    check_softmax(name, x.spec, dim, in_place is not None, masked=name.startswith("scale"))
    spec = elementwise_spec((x.spec.replace(layout=Layout.TILE),), None, memory)
    is_sharded = isinstance(in_place, SoftmaxShardedMultiCoreProgramConfig)
    if cyclic and mask is not None:
        check_cyclic_mask(x.spec, mask.spec, scale, is_sharded)
    elif mask is not None and is_sharded and (mask.layout is Layout.ROW_MAJOR or mask.memory_config.is_sharded()):
        check_mask_of_shards(x.spec, mask.spec, causal)
    else:
        check_mask(x.spec, spec_of(mask), scale, takes_full=in_place is not None)
    is_float32, is_general = x.dtype is DataType.FLOAT32, dim < len(shape) - 1 or len(shape) > 4
    wide = is_float32 or not is_sharded
    t = configured(Kernel(chip, wide, chip.accurate_fidelity if wide else MathFidelity.HiFi4, not is_float32), compute)
    between = (
        DataType.FLOAT32 if t.fp32_dest and (compute is not None or x.dtype is DataType.FLOAT32) else DataType.BFLOAT16
    )
    long = not is_sharded and is_long(chip, x.spec, spec_of(mask), between, t.fp32_dest, stable)
    hazards = []
    if isinstance(in_place, SoftmaxShardedMultiCoreProgramConfig):
        check_blocks(in_place, x.spec)
        if shape[-1] % TILE_SIZE:
            hazards.append(
                f"the rows of input_tensor are {shape[-1]} wide, and with a sharded program_config their padding takes "
                "a share of the sum, as on the chip. Leave program_config out, or hide the padding with a mask"
            )
    needs = None
    if long and not is_general:
        size = long_buffers(chip, x.spec, spec_of(mask), between, t.fp32_dest, stable)
        needs = Buffers(size, partial(overflow, name, chip, size, "use bfloat16"))
    if is_general or is_sharded:
        t.recorded_on_wormhole(Topic.OTHER_SOFTMAXES)
    by_tile = is_general and dim >= len(shape) - 2 and not fits_general_kernel(chip, x.spec, dim, t.fp32_dest)
    by_row = mask is not None and causal and (cyclic or mask.shape[-2] >= x.shape[-2])
    if mask is not None and causal and not by_row:
        t.guess("a causal mask that lacks a row for each of the input's")

    def result(scores: Stored, given: Stored | None = None) -> Value:
        if is_general:
            return pack(program.general_softmax(t, scores, dim, by_tile), x.format)
        hidden = None
        if given is not None and mask is not None:
            if cyclic:
                hidden = program.cyclic_rows(given, shape)
            elif is_sharded and mask.layout is Layout.ROW_MAJOR:
                hidden = program.joined_rows(given, shape)
            else:
                hidden = given.window(-2, 0, scores.shape[-2] if by_row else 1)
            while 2 < len(hidden.shape) < len(shape):  # its first dim is the input's first, whatever its rank
                hidden = hidden.split(0, hidden.shape[0], 1)
        return pack(
            program.softmax(t, scores, hidden, factor, format_of(between), stable, long, not is_sharded), x.format
        )

    return programmed(
        name,
        reads,
        spec,
        result,
        None if in_place is None else x,
        t,
        cost=costs.softmax,
        variant=dim,
        hazards=hazards,
        buffers=needs,
        facts=Facts(cores_for(x, spec, tiles(math.prod(x.spec.padded_shape[:-1])))),
    )
