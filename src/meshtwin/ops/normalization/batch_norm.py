"""batch_norm: each channel of images, by running statistics or by the batch's own."""

from __future__ import annotations

from typing import Any

import torch

from meshtwin.ops._define.builder import configured, programmed
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.eltwise import binary, unary
from meshtwin.ops.normalization.programs import batches as program
from meshtwin.ops.reduction.reductions import mean
from meshtwin.programs.kernel import Kernel
from meshtwin.programs.values import Stored, Value
from meshtwin.rules.destination import check_destination
from meshtwin.rules.operands import PLAIN_FLOATS, check_dtype, check_interleaved, check_tiles
from meshtwin.runtime.calls import Call, result_of
from meshtwin.runtime.operands import Operand, common_devices, destination, present
from meshtwin.spec import DataType, Layout, MemoryConfig, Refusal, WormholeComputeKernelConfig

_X, _CHANNELS = Like((2, 3, 5, 40), dtype=DataType.BFLOAT16), Like((1, 3, 1, 1), 0.5, 2, DataType.BFLOAT16)


def _ideal(
    x: torch.Tensor,
    *,
    running_mean: Any = None,
    running_var: Any = None,
    training: bool = False,
    eps: float = 1e-5,
    weight: Any = None,
    bias: Any = None,
    **_: Any,
) -> torch.Tensor:
    def first(each: torch.Tensor) -> torch.Tensor:
        return each[:1, :, :1, :1]

    if training:
        running_var, running_mean = torch.var_mean(x, (0, 2, 3), correction=0, keepdim=True)
    y = (x - first(running_mean)) * (first(running_var) + eps).rsqrt()
    y = y if weight is None else y * first(weight)
    return y if bias is None else y + first(bias)


@op(
    example(_X, running_mean=_CHANNELS, running_var=_CHANNELS, bias=_CHANNELS),
    example(_X, training=True, weight=_CHANNELS),
    ideal=_ideal,
    verified="batch_norm",
    error=0.01,
)
def batch_norm(
    input: Operand,
    *,
    running_mean: Operand | None = None,
    running_var: Operand | None = None,
    training: bool = False,
    eps: float = 1e-5,
    momentum: float = 0.1,
    weight: Operand | None = None,
    bias: Operand | None = None,
    output: Operand | None = None,
    memory_config: MemoryConfig | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
) -> Call:
    """Normalises each channel of an [N, C, H, W] by running statistics of [1, C, 1, 1]. In `training` it takes the
    batch's own, and moves the running ones towards them in place."""
    x, memory = input, memory_config or input.memory_config
    _check(x, present(running_mean, running_var, weight, bias), memory)
    t = configured(Kernel(x.mesh_spec.machine.chip, True), compute_kernel_config)
    if training:
        statistics = _of_batch(x, memory, compute_kernel_config)
        if running_mean is not None:
            result_of(_moved(t, running_mean, statistics[0], momentum))
        if running_var is not None:
            count = x.shape[0] * x.shape[2] * x.shape[3]
            unbiased = binary.mul(statistics[1], count / max(count - 1, 1), memory_config=memory)
            result_of(_moved(t, running_var, unbiased, momentum))
    elif running_mean is None or running_var is None:
        raise Refusal("batch_norm needs a running_mean and a running_var; pass both, or training=True")
    else:
        statistics = running_mean, running_var
    reads, spec = [x, *statistics, *present(weight, bias)], x.spec.replace(memory_config=memory)
    if (given := destination("output", output, x, common_devices(*reads))) is not None:
        check_destination("output", given, spec := spec.replace(memory_config=given.memory_config))

    def result(images: Stored, centre: Stored, variance: Stored, *affine: Stored) -> Value:
        factor, offset = affine[0] if weight else None, affine[-1] if bias else None
        return program.normalised(t, images, centre, variance, eps, factor, offset)

    return programmed("batch_norm", reads, spec, result, output, t)


def _check(x: Operand, channels: list[Operand], memory: MemoryConfig) -> None:
    check_dtype(x, PLAIN_FLOATS)
    if len(x.shape) != 4 or x.layout is not Layout.TILE:
        raise Refusal(f"input is {x.spec}; give tiles of [N, C, H, W]")
    for each in channels:
        check_tiles(each, f"1, {x.shape[1]}, H, W", PLAIN_FLOATS)
    for each in (x, *channels):
        check_interleaved(each)
    if memory.is_sharded():
        raise Refusal(f"memory_config is {memory}; give an interleaved one, and shard the result afterwards")


def _of_batch(x: Operand, memory: MemoryConfig, compute: WormholeComputeKernelConfig | None) -> tuple[Operand, Operand]:
    """The mean and the variance."""
    options: dict[str, Any] = {"memory_config": memory, "compute_kernel_config": compute}

    def of_channels(each: Operand) -> Operand:
        return mean(mean(each, [2, 3], True, **options), 0, True, **options)

    centre = of_channels(x)
    return centre, of_channels(unary.square(binary.subtract(x, centre, memory_config=memory), memory_config=memory))


def _moved(t: Kernel, running: Operand, fresh: Operand, momentum: float) -> Call:
    def result(old: Stored, new: Stored) -> Value:
        return program.moved(t, old, new, momentum)

    return programmed("running_statistics", [running, fresh], running.spec, result, running, t)
