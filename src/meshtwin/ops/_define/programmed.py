"""Calls whose work is one program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from meshtwin.backends.formats import Format, Geometry, Packed, format_of
from meshtwin.backends.program import Affine
from meshtwin.backends.protocol import Backend
from meshtwin.fabric import Fabric
from meshtwin.ops._define import dense
from meshtwin.ops.matmul.rules.request import NO_FIDELITY
from meshtwin.programs.kernel import Kernel
from meshtwin.programs.lowering import Write, lower
from meshtwin.programs.values import Array, Stored, Value
from meshtwin.rules.placement import propagate
from meshtwin.runtime.calls import Call, Operand, Output, common_devices
from meshtwin.runtime.repeatable import repeatable
from meshtwin.runtime.store import Store, jobs
from meshtwin.spec import Chip, MathFidelity, TensorSpec, WormholeComputeKernelConfig
from meshtwin.spec.value import optional


def programmed(
    op: str,
    reads: Sequence[Operand],
    spec: TensorSpec,
    result: Callable[..., Value],
    into: Operand | None = None,
    t: Kernel | None = None,
    **facts: Any,
) -> Call:
    """Each device stores `result(*its parts of reads)`, which has been packed. `t` brings its guesses."""
    return written(op, reads, spec, lambda place, *values: [Write(place, result(*values))], into, t, **facts)


def written(
    op: str,
    reads: Sequence[Operand],
    spec: TensorSpec,
    writes: Callable[..., Sequence[Write]],
    into: Operand | None = None,
    t: Kernel | None = None,
    **facts: Any,
) -> Call:
    """`programmed`, for a result that is written in parts: by `writes(the result, *the operands)`."""
    devices = common_devices(*reads)
    values = [Stored(Array(each.shape, each.format, number, Affine(number))) for number, each in enumerate(reads)]
    place = Stored(Array(spec.shape, format_of(spec.dtype), len(reads)))
    program = lower(writes(place, *values), len(reads) + 1, chip_of(reads[0]))

    @repeatable
    def work(backend: Backend, _: Fabric, sources: Sequence[Store], targets: Sequence[Store]) -> None:
        arrays, slots = [], []
        for each in sources:
            arrays.append(each.data)
            slots.append(each.slots)
        result_slots, size, table = jobs(devices, *slots)
        arrays.append(targets[0].claim(backend, result_slots, size, sources))
        backend.run(program, arrays, table)

    output = Output(spec, propagate(*(each.topology for each in reads)), into)
    guesses = (*(t.guesses if t else ()), *facts.pop("guesses", ()))
    return Call(op, reads, (output,), devices, work, guesses, **facts)


def chip_of(x: Operand) -> Chip | None:
    return None if x.on_host else x.mesh_spec.machine.chip


def converter(
    shape: Sequence[int], source: Format, target: Format, function: Callable[[Stored], Value], chip: Chip | None = None
) -> Callable[..., Packed]:
    """A step within another op's work: `function` of every slot of an array, into a new array or a given one."""
    value = function(Stored(Array(shape, source, 0)))
    program = lower([Write(Stored(Array(value.shape, target, 1)), value)], 2, chip)
    geometry = Geometry.of(value.shape, target)

    def convert(backend: Backend, data: Packed, out: Packed | None = None) -> Packed:
        out = backend.empty(len(data), geometry) if out is None else out
        backend.run(program, (data, out), dense.every(len(data))[:, None])
        return out

    return convert


def configured(default: Kernel, config: WormholeComputeKernelConfig | None) -> Kernel:
    """The kernel that a `compute_kernel_config` asks for."""
    if optional("compute_kernel_config", config, WormholeComputeKernelConfig) is None or config is None:
        return default
    t = Kernel(default.chip, config.fp32_dest_acc_en, config.math_fidelity, config.math_approx_mode)
    if t.fidelity is MathFidelity.Invalid:
        t.fidelity = default.fidelity
        t.guess(NO_FIDELITY)
    return t


def on_dense(
    shape: Sequence[int], result: Sequence[int], target: Format, function: Callable[[Stored], Value], chip: Chip
) -> Callable[[Backend, torch.Tensor], torch.Tensor]:
    """A `converter` between PyTorch tensors: from float32 `[jobs, *shape]` to `[jobs, *result]`, on the CPU."""
    convert = converter(shape, Format.F32, target, function, chip)

    def run(backend: Backend, values: torch.Tensor) -> torch.Tensor:
        data = backend.empty(len(values), Geometry.of(shape, Format.F32))
        data = convert(backend, dense.fill(backend, data, Format.F32, values.to(backend.device)))
        return dense.values(backend, data, target, result, dense.every(len(values))).cpu()

    return run
