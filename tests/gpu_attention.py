"""The GPU's attention kernel in the emulator, without Triton's slow interpreter."""

import torch

from meshtwin.backends.attention import SPAN
from meshtwin.backends.cpu import Cpu
from meshtwin.backends.cuda.attention import Attention
from meshtwin.backends.cuda.backend import Cuda
from meshtwin.backends.cuda.products import Method
from meshtwin.backends.cuda.runners import Emulator
from meshtwin.backends.formats import as_torch


def emulated(method=Method.TENSOR_CORES_DENORMAL):
    gpu = Cuda(torch.device("cpu"))
    gpu.products.runner, allocate = Emulator(), gpu._allocate
    gpu._allocate = lambda shape, dtype: allocate(shape, dtype).fill_(-1)  # scratch may hold anything
    return Attention(gpu, method)


def attend_in_emulator(monkeypatch):
    """Puts it in place of cpu's. The list gains each call's count of rows that were taken in integers."""
    attention, strays = emulated(), []

    def attend(_, states, operands, plan):
        # Blocks run one by one here, so the bits would not show that a chunk outgrew its block's scratch.
        assert as_torch(operands.spans).view(torch.int32)[..., SPAN.index("chunk")].max() <= plan.longest_chunk
        strays.append(int(attention.launch(states, operands, plan).sum()))

    monkeypatch.setattr(Cpu, "attend", attend)
    return strays
