"""The `reference` back end: the chip's arithmetic in plain NumPy. The other back ends are held to its bytes.

See docs/spec/formats.md and docs/spec/matmul.md.
"""

from collections.abc import Sequence

import numpy as np
import torch

from meshtwin.backends import selection
from meshtwin.backends.denormals import keeping_denormals
from meshtwin.backends.formats import PANEL, Format, Geometry, Packed, as_numpy
from meshtwin.backends.program import Program
from meshtwin.backends.protocol import HOST, NONE, Backend, Indices, Rounding, pad_bits
from meshtwin.backends.reference import conversion, matmul, passes
from meshtwin.backends.reference.rounding import Bits, from_bits, to_bits
from meshtwin.backends.reference.storage import read_bits, write_bits


class Reference:
    name = "reference"
    device = HOST
    reads_transposed = is_asynchronous = False
    attend = sequence = None
    matmul_kernel: str | None = None
    select = staticmethod(selection.select)
    routed_matmul = staticmethod(matmul.routed_matmul)
    matmul = staticmethod(matmul.matmul)

    def empty(self, slots: int, geometry: Geometry) -> Packed:
        return np.empty(geometry.shape(slots), np.uint8)

    def copy(self, out: Packed, source: Packed, picks: Indices) -> None:
        as_numpy(out)[picks == NONE] = 0
        as_numpy(out)[picks != NONE] = as_numpy(source)[picks[picks != NONE]]

    @keeping_denormals()
    def encode(
        self, out: Packed, format: Format, source: torch.Tensor, picks: Indices, rounding: Rounding, pad_value: float
    ) -> None:
        for slot, pick in enumerate(picks.tolist()):
            bits = np.full((out.shape[2], out.shape[1] * PANEL), pad_bits(pad_value, source.dtype), np.uint32)
            bits[:, : source.shape[-1]] = _bits(source[divmod(pick, source.shape[1])].flatten(0, 1))
            if format is not Format.INTEGER:
                bits = to_bits(conversion.on_host(from_bits(bits), format, rounding, source.dtype == torch.float32))
            write_bits(out[slot], format, bits)

    @keeping_denormals()
    def decode(self, out: torch.Tensor, packed: Packed, format: Format, picks: Indices) -> None:
        for index, slot in enumerate(picks.tolist()):
            bits = read_bits(packed[slot], format)[:, : out.shape[-1]]
            if out.dtype == torch.bfloat16:
                out[index].view(torch.int16).numpy().view(np.uint16)[...] = bits >> 16
            else:
                out[index].numpy().view(np.uint32)[...] = bits

    @keeping_denormals()
    def run(self, program: Program, arrays: Sequence[Packed], jobs: Indices) -> None:
        everything = [*map(as_numpy, arrays), *(self.empty(len(jobs), each) for each in program.scratch)]
        chosen = list(enumerate(jobs))
        if program.when is not None:
            words, entry = everything[program.when[0]][:, 0, 0, :4], program.when[1]
            chosen = [(job, row) for job, row in chosen if 0 <= row[entry] < len(words) and words[row[entry]].any()]
        for each in program.passes:
            for job, entries in chosen:
                passes.run(each, program.tables, everything, job, entries)


def _bits(tensor: torch.Tensor) -> Bits:
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(np.uint16).astype(np.uint32) << np.uint32(16)
    return tensor.view(torch.int32).numpy().view(np.uint32)


def create() -> Backend:
    return Reference()
