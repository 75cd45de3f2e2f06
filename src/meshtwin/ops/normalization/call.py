"""What every norm does with its arguments before it chooses a kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from meshtwin.backends.formats import format_of
from meshtwin.ops._define.builder import configured, cores_for
from meshtwin.ops.eltwise.activations import activated
from meshtwin.ops.normalization.programs import norms as program
from meshtwin.ops.normalization.rules.buffers import overflow
from meshtwin.ops.normalization.rules.checks import Norm, check_config, check_operands, result_memory
from meshtwin.ops.normalization.rules.shards import check_blocks, sharing
from meshtwin.programs.kernel import Kernel, pack
from meshtwin.programs.values import Stored, Value
from meshtwin.rules.memory import check_placeable
from meshtwin.runtime.calls import Buffers
from meshtwin.runtime.facts import Facts
from meshtwin.runtime.operands import Operand, spec_of
from meshtwin.spec import (
    DataType,
    LayerNormShardedMultiCoreProgramConfig,
    Layout,
    MathFidelity,
    MemoryConfig,
    TensorSpec,
    UnaryWithParam,
    WormholeComputeKernelConfig,
)
from meshtwin.spec.dtypes import tiles
from meshtwin.spec.norm_configs import NormConfig

_OPTIONAL = "residual_input_tensor", "weight", "bias", "stats"  # in the order of Norm's fields


class NormCall:
    """The checked tensors and configs of one call. `optional` has its other tensors, by the arguments' names."""

    def __init__(
        self,
        op: str,
        input_tensor: Operand,
        config: NormConfig | None,
        compute: WormholeComputeKernelConfig | None,
        **optional: Operand | None,
    ) -> None:
        self.x = x = input_tensor
        self._given = {name: each for name, each in optional.items() if each is not None}
        self.reads = [x, *self._given.values()]
        self.norm = norm = Norm(op, x.spec, *(spec_of(self._given.get(name)) for name in _OPTIONAL))
        self.machine = machine = x.mesh_spec.machine
        self.t = t = configured(Kernel(machine.chip, norm.is_centred, MathFidelity.HiFi4, not norm.is_centred), compute)
        check_operands(norm)
        check_config(norm, config)
        self.shared, self.into = sharing(norm, machine), None
        self.hazards: list[str] = []
        self.facts = Facts(cores_for(x, x.spec, tiles(math.prod(x.spec.padded_shape[:-1]))))  # a core takes whole rows
        if isinstance(config, LayerNormShardedMultiCoreProgramConfig) and (shards := x.memory_config.shard_spec):
            full_sync = compute is not None and compute.dst_full_sync_en
            check_blocks(config, shards, machine, machine.chip.register_tiles(t.fp32_dest, full_sync))
            self.into = x if config.inplace else None

    def result_spec(self, dtype: DataType | None, memory: MemoryConfig | None) -> TensorSpec:
        own = self.x.spec
        spec = own.replace(dtype=dtype or own.dtype, memory_config=result_memory(own, memory))
        if self.into is None:
            check_placeable(spec, self.machine)
            return spec
        if (spec.dtype, spec.memory_config) != (own.dtype, own.memory_config):
            self.hazards.append(
                f"{self.norm.op} is asked for {spec}, but with inplace=True the result is the input, {own}; "
                "set inplace=False in program_config"
            )
        return own

    def epsilon(self, epsilon: float) -> float:
        if math.isnan(epsilon):
            self.t.guess("an epsilon that is NaN")
        return epsilon

    def value(self, name: str, tensors: Sequence[Stored]) -> Value | None:
        """One of the optional tensors, as the kernel reads it. `tensors` stand for `reads`."""
        if (operand := self._given.get(name)) is None:
            return None
        stored = tensors[self.reads.index(operand)]
        if name in self.norm.vectors:
            return program.vector(self.t, stored, operand.layout is Layout.TILE, self.norm.width)
        return program.read(self.t, stored)

    def finished(
        self,
        rows: program.Normalised,
        epsilon: float,
        tensors: Sequence[Stored],
        spec: TensorSpec,
        biased: bool = True,
        activation: UnaryWithParam | None = None,
    ) -> Value:
        weight, bias = self.value("weight", tensors), self.value("bias", tensors) if biased else None
        y = program.finish(self.t, rows, epsilon, weight, bias)
        return pack(y if activation is None else activated(self.t, [activation], y, spec.dtype), format_of(spec.dtype))

    def buffers(self, size: int, remedy: str) -> Buffers:
        return Buffers(size, partial(overflow, self.norm.op, self.machine.chip, size, remedy))


def ideal_finish(x: torch.Tensor, mean_square: torch.Tensor, epsilon: float, weight: Any, bias: Any) -> torch.Tensor:
    y, width = x * torch.rsqrt(mean_square + epsilon), x.shape[-1]
    y = y if weight is None else y * weight.flatten()[:width]
    return y if bias is None else y + bias.flatten()[:width]
