"""The `cuda` back end: Triton kernels on one GPU, or with TRITON_INTERPRET=1, in Triton's interpreter."""

from __future__ import annotations

import os
from importlib.util import find_spec

import torch

from meshtwin.backends.protocol import Backend


def create() -> Backend:
    if find_spec("triton") is None:
        raise RuntimeError("the cuda back end needs Triton; install meshtwin with its `cuda` extra, or choose `cpu`")
    import triton

    from meshtwin.backends.cuda.backend import Cuda

    if triton.knobs.runtime.interpret:
        return Cuda(torch.device("cpu"))
    if not torch.cuda.is_available():
        cause = "this PyTorch is built without CUDA" if torch.version.cuda is None else "PyTorch finds none"
        raise RuntimeError(f"the cuda back end needs an NVIDIA GPU, and {cause}; choose the `cpu` back end")
    if "LOCAL_RANK" in os.environ:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    return Cuda(torch.device("cuda", torch.cuda.current_device()))
