"""upsample, by the nearest pixel or bilinearly."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from meshtwin.backends.formats import Format
from meshtwin.backends.protocol import MatmulFormats, MatmulPlan
from meshtwin.ops._define.builder import Builder, call_of, configured, programmed, ref
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.data_movement.conversion import to_memory_config
from meshtwin.ops.sliding_window.programs import padded_image
from meshtwin.ops.sliding_window.rules.cores import Cores
from meshtwin.ops.sliding_window.rules.tensors import check_l1_small, in_rows, in_shards
from meshtwin.ops.sliding_window.rules.window import Pair, Window
from meshtwin.programs.kernel import FIDELITY_PHASES, Kernel
from meshtwin.programs.lowering import Write
from meshtwin.programs.values import ZERO, Stored, Value, entry, indexed, keep
from meshtwin.programs.words import bfloat16_bits
from meshtwin.rules.memory import BLOCK, HEIGHT
from meshtwin.runtime.calls import Call, result_of
from meshtwin.runtime.launches import Multiply
from meshtwin.runtime.operands import Operand
from meshtwin.spec import DataType, Layout, MemoryConfig, Refusal, TensorSpec, Topic, WormholeComputeKernelConfig
from meshtwin.spec.dtypes import ceil_div
from meshtwin.spec.limits import MAX_SIZE

_ONE = 1 << 16  # in fixed point
Scales = tuple[float, float]


def _scales(given: float | Sequence[float]) -> Scales:
    """As TTNN holds them, in float32."""
    scales = [given, given] if isinstance(given, (int, float)) else list(given)
    if len(scales) != 2:
        raise TypeError(f"scale_factor must be a number or (height, width), not {scales}")
    if not all(1 / MAX_SIZE < each < MAX_SIZE for each in scales):
        raise Refusal(f"scale_factor is {given}; give positive numbers of a size that an image can have")
    return float(np.float32(scales[0])), float(np.float32(scales[1]))


def _scaled(size: int, scale: float) -> int:
    return math.floor(np.float32(size) * np.float32(scale))


def _nearest(size: int, scale: float, is_whole: bool) -> np.ndarray:
    """The pixel that each output reads."""
    places = np.arange(_scaled(size, scale))
    return places // int(scale) if is_whole else np.minimum(places * math.ceil(_ONE / scale) // _ONE, size - 1)


def _ideal(x: torch.Tensor, scale_factor: Any, mode: str = "nearest") -> torch.Tensor:
    scales = _scales(scale_factor)
    if mode == "bilinear":
        return F.interpolate(x.permute(0, 3, 1, 2), scale_factor=scales, mode=mode).permute(0, 2, 3, 1)
    is_whole = all(each.is_integer() for each in scales)
    return x[:, _nearest(x.shape[1], scales[0], is_whole)][:, :, _nearest(x.shape[2], scales[1], is_whole)]


_X = Like((2, 5, 4, 40), layout=Layout.ROW_MAJOR)


@op(example(_X, 2), example(_X, (1.5, 0.8)), ideal=_ideal, verified="convolution, convolution_small", error=0.01)
def upsample(
    input_tensor: Operand,
    scale_factor: float | Sequence[float],
    *,
    mode: str = "nearest",
    memory_config: MemoryConfig | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
) -> Any:
    """Images of [N, H, W, C], enlarged and in rows. A sharded input and the bilinear mode need an `l1_small_size`.

    Args:
        scale_factor: A number, or (height, width).
        mode: "nearest", or for whole scales of bfloat16, "bilinear", which is PyTorch's without `align_corners`.
        memory_config: By default the input's, but a bilinear result is sharded by height.

    Example:
        >>> x = ttnn.from_torch(torch.tensor([1.0, 2.0]).view(1, 1, 2, 1), ttnn.bfloat16, device=device)
        >>> ttnn.to_torch(ttnn.upsample(x, (1, 2))).flatten().tolist()
        [1.0, 1.0, 2.0, 2.0]
    """
    x, scales = input_tensor, _scales(scale_factor)
    if mode not in ("nearest", "bilinear"):
        raise Refusal(f"mode is {mode!r}; use 'nearest' or 'bilinear'")
    if len(x.shape) != 4 or 0 in x.shape:
        raise Refusal(f"input_tensor is {list(x.shape)}; expected images of [N, H, W, C]")
    if x.layout is Layout.TILE and x.spec.padded_shape != x.shape:
        raise Refusal(f"input_tensor is {list(x.shape)} in tiles, which have padding; convert it to ROW_MAJOR_LAYOUT")
    shape = x.shape[0], _scaled(x.shape[1], scales[0]), _scaled(x.shape[2], scales[1]), x.shape[3]
    spec, is_whole = TensorSpec(shape, in_rows(x.dtype), Layout.ROW_MAJOR), all(each.is_integer() for each in scales)
    if mode == "bilinear":
        if not is_whole or x.dtype is not DataType.BFLOAT16:
            raise Refusal(f"the bilinear mode needs whole scales and bfloat16, not {list(scales)} and {x.dtype}")
        if x.memory_config.is_sharded() and memory_config is not None and not memory_config.is_sharded():
            raise Refusal(f"memory_config is {memory_config}, but a sharded input needs a sharded one; leave it out")
        result = result_of(_bilinear(x, spec, (int(scales[0]), int(scales[1])), compute_kernel_config))
        return result if memory_config is None else to_memory_config(result, memory_config)
    spec = spec.replace(memory_config=_nearest_memory(x, spec, scales if is_whole else None, memory_config))

    def copies(image: Stored) -> Value:
        origins = image.view(shape, lambda i: (i[0], ZERO, ZERO, i[3]))
        y, across = (entry(_nearest(x.shape[1 + d], scales[d], is_whole), origins.position(1 + d)) for d in (0, 1))
        return indexed(origins, y * x.shape[2] + across)

    return programmed("upsample", [x], spec, copies)


def _nearest_memory(x: Operand, result: TensorSpec, whole: Scales | None, asked: MemoryConfig | None) -> MemoryConfig:
    own, memory = x.memory_config, asked or x.memory_config
    if x.layout is Layout.TILE and (whole is None or own.is_sharded()):
        raise Refusal(
            "input_tensor is in tiles, which needs whole scales and no shards; convert it to ROW_MAJOR_LAYOUT"
        )
    is_quick = whole is not None and own.memory_layout in (HEIGHT, BLOCK)
    if memory.is_sharded() != own.is_sharded() and (is_quick or memory.is_sharded()):
        raise Refusal(f"memory_config is {memory}, and must be sharded if and only if the input is; move it afterwards")
    if own.shard_spec is None or not memory.is_sharded():
        return memory
    (rows, columns), cores = own.shard_spec.shape, Cores.of(own)
    if whole is None or not is_quick:
        return cores.holding(max(ceil_div(math.prod(result.shape[:3]), cores.down), 1), columns)
    check_l1_small(x.mesh_spec.has_l1_small)
    return Cores.of(memory).holding(rows * int(whole[0] * whole[1]), columns)


def _fractions(scale: int) -> np.ndarray:
    """Where each of the outputs that one pixel becomes lies from that pixel, in fixed point."""
    return _ONE // (2 * scale) - _ONE // 2 + np.arange(scale) * (_ONE // scale)


def _bilinear(x: Operand, spec: TensorSpec, scales: Pair, config: WormholeComputeKernelConfig | None) -> Call:
    """Each square of four pixels is a matrix, and a matmul weighs it for each place that an output can have in it."""
    (batch, height, width, channels), machine = x.shape, x.mesh_spec.machine
    if (shards := x.memory_config.shard_spec) is None:
        cores = Cores.counted(HEIGHT, min(machine.cores, batch * height * width), 1, machine.grid)
    elif (cores := Cores.of(x.memory_config)).scheme is not HEIGHT:
        raise Refusal(f"input_tensor lies in {x.memory_config}; the bilinear mode needs it interleaved or by HEIGHT")
    check_l1_small(x.mesh_spec.has_l1_small)
    columns = channels if shards is None else shards.shape[1]
    if columns % 32:
        raise Refusal(f"input_tensor has {columns} channels, and the bilinear mode needs a multiple of 32; pad them")
    spec = in_shards(spec, cores.holding(ceil_div(math.prod(spec.shape[:3]), cores.down), columns))
    t, builder, places = configured(Kernel(machine.chip), config), Builder.of([x], spec), scales[0] * scales[1]
    if t.fp32_dest:
        raise Refusal("the bilinear mode does not take fp32_dest_acc_en; turn it off in compute_kernel_config")
    t.recorded_on_wormhole(Topic.WINDOWS)

    down, across = (np.stack([_ONE - each % _ONE, each % _ONE], 1) for each in map(_fractions, scales))
    factors = [
        bfloat16_bits(each // _ONE / _ONE, nearest=False) for each in np.einsum("ai,bj->abij", down, across).flat
    ]
    weights, squares = builder.scratch((places, 4), Format.BF16), (batch, height + 1, width + 1)
    pixels = builder.scratch((*squares, 2, 2, channels), Format.BF16)
    window = Window(batch, (height, width), (2, 2), padding=((1, 1), (1, 1)))
    image = keep(padded_image(builder.inputs[0], window, None), Format.BF16)
    builder.run(Write(weights, entry(factors, weights.position(0) * 4 + weights.position(1))))
    builder.run(Write(pixels, image.view(pixels.shape, lambda i: (i[0], i[1].plus(i[3]), i[2].plus(i[4]), i[5]))))

    sums = builder.scratch((*squares, *scales, channels), Format.BF16)
    formats, arithmetic = MatmulFormats(*[Format.BF16] * 3), (FIDELITY_PHASES[t.fidelity], t.fp32_dest, False)
    plan = MatmulPlan(formats, 4, 1, *arithmetic, 1, math.prod(squares), accumulator_bug=t.chip.accumulator_bug)
    builder.launches.append(Multiply(plan, ref(sums), ref(weights), ref(pixels)))

    origins = sums.view(spec.shape, lambda i: (i[0], ZERO, ZERO, ZERO, ZERO, i[3]))
    steps = ((width + 1) * places, scales[1]), (places, 1)
    offsets = []
    for dim, (scale, (square_step, place_step)) in enumerate(zip(scales, steps, strict=True)):
        pixel, place = np.divmod(np.arange(spec.shape[1 + dim]), scale)
        square = pixel + 1 + _fractions(scale)[place] // _ONE
        offsets.append(entry(square * square_step + place * place_step, origins.position(1 + dim)))
    builder.run(Write(builder.results[0], indexed(origins, offsets[0] + offsets[1])))
    return call_of("upsample", [x], [spec], builder.launches, t=t)
