"""The `cuda` back end, on one GPU. With TRITON_INTERPRET=1 it runs on the host: in Triton's interpreter, and for the
CUDA C++ kernels, in an emulator.
"""

from __future__ import annotations

import os
import shutil
import warnings
from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch

from meshtwin.backends.protocol import Backend

if TYPE_CHECKING:
    from meshtwin.backends.cuda.backend import Cuda

_HOPPER = 9  # the first whose tensor cores add 16 products at a time


def create() -> Backend:
    backend = untried()
    from meshtwin.backends.cuda import trials
    from meshtwin.backends.cuda.products import Choice

    products = backend.products
    if backend.interpreted:  # the tests have tried the emulator
        products.choice = Choice(*(each[0] for each in trials.candidates(products.runner is not None).values()))
        return _with_attention(backend)
    found = trials.findings(backend)
    products.choice = trials.choose(found)
    if faults := [each for each in found if each.fault and getattr(products.choice, each.rows) is trials.Method.TRITON]:
        lost = "; ".join(f"{each.method.value}: {each.fault}" for each in faults)
        warnings.warn(f"the GPU's matmul takes the slower Triton kernel ({lost})", RuntimeWarning, stacklevel=2)
    return _with_attention(backend)


def _with_attention(backend: Cuda) -> Cuda:
    """Its kernel multiplies as the matmul of many rows does, if that is on the tensor cores."""
    from meshtwin.backends.cuda import trials
    from meshtwin.backends.cuda.attention import Attention

    if (method := backend.products.choice.many_rows) is trials.Method.TRITON:
        return backend
    if fault := None if backend.interpreted else trials.finding(backend, trials.ATTENTION, method).fault:
        warnings.warn(f"the GPU's attention takes a slow loop on the host ({fault})", RuntimeWarning, stacklevel=3)
    else:
        backend.attend = Attention(backend, method)
    return backend


def untried() -> Cuda:
    """The back end, before any matmul kernel is chosen."""
    if find_spec("triton") is None:
        raise RuntimeError("the cuda back end needs Triton; install meshtwin with its `cuda` extra, or choose `cpu`")
    import triton

    from meshtwin.backends.cuda.backend import Cuda
    from meshtwin.backends.cuda.compilers import host_compiler
    from meshtwin.backends.cuda.runners import Driver, Emulator

    if triton.knobs.runtime.interpret:
        backend = Cuda(torch.device("cpu"))
        backend.products.runner = Emulator() if shutil.which(host_compiler()[0]) else None
        return backend
    if not torch.cuda.is_available():
        cause = "this PyTorch is built without CUDA" if torch.version.cuda is None else "PyTorch finds none"
        raise RuntimeError(f"the cuda back end needs an NVIDIA GPU, and {cause}; choose the `cpu` back end")
    if "LOCAL_RANK" in os.environ:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    backend = Cuda(torch.device("cuda", torch.cuda.current_device()))
    if torch.version.hip is None and torch.cuda.get_device_capability(backend.device)[0] >= _HOPPER:
        backend.products.runner = Driver(backend.device)
    return backend
