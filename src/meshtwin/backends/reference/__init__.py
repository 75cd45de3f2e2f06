"""The `reference` back end: the chip's arithmetic in plain NumPy. The other back ends are held to its bytes."""

import numpy as np
import torch

from meshtwin.backends.protocol import (
    PANEL,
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
)
from meshtwin.backends.reference import conversion, elementwise, matmul, reduction
from meshtwin.backends.reference.rounding import Values, from_bits, to_bits
from meshtwin.backends.reference.storage import format_of, read, write


class Reference:
    name = "reference"
    device = torch.device("cpu")

    def empty(self, slots: int, panels: int, rows: int, format: Format) -> Packed:
        return torch.empty((slots, panels, rows, format), dtype=torch.uint8)

    def encode(self, out: Packed, source: torch.Tensor, picks: Indices, rounding: Rounding, pad_value: float) -> None:
        format, columns = format_of(out), source.shape[-1]
        padding = _values(torch.tensor([pad_value], dtype=torch.float64).float())
        if source.dtype == torch.bfloat16:
            padding = conversion.convert(padding, Format.BF16, Rounding.HOST, from_float32=True)
        for slot, pick in enumerate(picks.tolist()):
            x = np.full((out.shape[2], out.shape[1] * PANEL), padding[0])
            x[:, :columns] = _values(source[divmod(pick, source.shape[1])].flatten(0, 1))
            write(out[slot], conversion.convert(x, format, rounding, source.dtype == torch.float32))

    def decode(self, out: torch.Tensor, packed: Packed, picks: Indices) -> None:
        for index, slot in enumerate(picks.tolist()):
            bits = to_bits(read(packed[slot])[:, : out.shape[-1]])
            if out.dtype == torch.bfloat16:
                out[index].view(torch.int16).numpy().view(np.uint16)[...] = bits >> 16
            else:
                out[index].numpy().view(np.uint32)[...] = bits

    def convert(self, out: Packed, x: Packed, jobs: Indices, rounding: Rounding, activation: Activation) -> None:
        for index, slot in enumerate(jobs[:, 0].tolist()):
            values = elementwise.activate(read(x[slot]), activation)
            write(out[index], conversion.convert(values, format_of(out), rounding, format_of(x) is Format.F32))

    def binary(self, out: Packed, a: Packed, b: Packed, jobs: Indices, plan: BinaryPlan) -> None:
        for index, (a_slot, b_slot) in enumerate(jobs.tolist()):
            operands = _activated(a[a_slot], plan.before_a), _activated(b[b_slot], plan.before_b)
            register = elementwise.activate(elementwise.combine(*operands, plan.arithmetic), plan.after)
            write(out[index], conversion.pack(register, format_of(out)))

    def reduce(self, out: Packed, pool: Packed, plan: ReducePlan) -> None:
        for job in range(len(plan.own)):
            write(out[job], reduction.reduce(pool, plan, job))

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
        matmul.matmul(out, a, w, bias, jobs, plan, slices)


def _values(tensor: torch.Tensor) -> Values:
    if tensor.dtype == torch.bfloat16:
        return from_bits(tensor.view(torch.int16).numpy().view(np.uint16).astype(np.uint32) << np.uint32(16))
    return from_bits(tensor.view(torch.int32).numpy().view(np.uint32))


def _activated(slot: Packed, activation: Activation) -> Values:
    """An operand after its input activation, whose result goes back into the operand's own format."""
    if activation is Activation.NONE:
        return read(slot)
    return conversion.pack(elementwise.activate(read(slot), activation), format_of(slot))


def create() -> Backend:
    return Reference()
