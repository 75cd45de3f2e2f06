"""The `cpu` back end: the C++ core in `csrc/`, on as many threads as PyTorch uses."""

from __future__ import annotations

import os
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import torch

from meshtwin.backends.activations import table
from meshtwin.backends.protocol import (
    Activation,
    Backend,
    BinaryPlan,
    Format,
    Indices,
    MatmulPlan,
    Packed,
    ReducePlan,
    Rounding,
    Slices,
    pad_bits,
)

_native = import_module("meshtwin._native")
_BITS = {torch.float32: torch.int32, torch.bfloat16: torch.int16}


class Cpu:
    name = "cpu"
    device = torch.device("cpu")

    def __init__(self, instruction_set: str) -> None:
        self.instruction_set = instruction_set
        self.core = _native.Core(instruction_set)

    def empty(self, slots: int, panels: int, rows: int, format: Format) -> Packed:
        # NumPy asks for huge pages, which makes the first touch of a large array several times cheaper.
        return torch.from_numpy(np.empty((slots, panels, rows, int(format)), np.uint8))

    def encode(self, out: Packed, source: torch.Tensor, picks: Indices, rounding: Rounding, pad_value: float) -> None:
        bits, padding = source.view(_BITS[source.dtype]).numpy(), pad_bits(pad_value, source.dtype)
        self.core.encode(out.numpy(), bits, picks, rounding, padding, torch.get_num_threads())

    def decode(self, out: torch.Tensor, packed: Packed, picks: Indices) -> None:
        self.core.decode(out.view(_BITS[out.dtype]).numpy(), packed.numpy(), picks, torch.get_num_threads())

    def convert(self, out: Packed, x: Packed, jobs: Indices, rounding: Rounding, activation: Activation) -> None:
        self.core.convert(out.numpy(), x.numpy(), jobs, rounding, _function(activation), torch.get_num_threads())

    def binary(self, out: Packed, a: Packed, b: Packed, jobs: Indices, plan: BinaryPlan) -> None:
        functions = _function(plan.before_a), _function(plan.before_b), _function(plan.after)
        self.core.binary(out.numpy(), a.numpy(), b.numpy(), jobs, plan.arithmetic, *functions, torch.get_num_threads())

    def reduce(self, out: Packed, pool: Packed, plan: ReducePlan) -> None:
        threads = torch.get_num_threads()
        self.core.reduce(out.numpy(), pool.numpy(), plan.chains, plan.own, plan.wide, plan.matrix_rows, threads)

    def matmul(
        self,
        out: Packed,
        a: Packed,
        w: Packed,
        bias: Packed | None,
        jobs: Indices,
        plan: MatmulPlan,
        slices: Slices | None = None,
    ) -> None:
        self.core.matmul(
            *(out.numpy(), a.numpy(), w.numpy(), _array(bias), jobs),
            *(plan.k, plan.block_tiles, plan.phases, plan.wide, plan.packer_l1_acc, plan.a_batches, plan.w_batches),
            *(_function(plan.activation), plan.fast),
            *((None, None, None) if slices is None else (slices.order, slices.spans, _array(slices.carry))),
            torch.get_num_threads(),
        )


def _array(packed: Packed | None) -> Any:
    return None if packed is None else packed.numpy()


@cache
def _function(activation: Activation) -> Any:
    if activation in (Activation.NONE, Activation.RELU):
        return activation is Activation.RELU or None
    return table(activation).astype(np.uint32) << 16


def instruction_sets() -> list[str]:
    """Those that this CPU runs, the best first."""
    return _native.instruction_sets()


def create() -> Backend:
    usable = instruction_sets()
    chosen = os.environ.get("MESHTWIN_ISA") or usable[0]
    if chosen not in usable:
        raise ValueError(f"MESHTWIN_ISA is {chosen!r}, but this CPU runs {', '.join(usable)}; choose one, or unset it")
    return Cpu(chosen)
