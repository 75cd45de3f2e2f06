"""Back ends: the arithmetic, on packed buffers, with no knowledge of meshes."""

import os
import sys
from functools import cache
from importlib import import_module

import torch

from meshtwin.backends.protocol import Backend

NAMES = ("cpu", "reference", "cuda", "dry")
AUTO = "auto"


@cache
def load(name: str) -> Backend:
    """The back end of this name. Each module is imported on first use and offers `create()`."""
    if name not in NAMES:
        raise ValueError(f"there is no back end {name!r}; set MESHTWIN_BACKEND or --backend to {', '.join(NAMES)}")
    return import_module(f"meshtwin.backends.{name}").create()


def resolved(name: str) -> str:
    """One of NAMES, also for AUTO."""
    return _automatic() if name == AUTO else name


@cache
def _automatic() -> str:
    """A GPU whose matmul has passed its trial, or else the CPU. It says which, once."""
    try:
        if not torch.cuda.is_available():
            raise RuntimeError("PyTorch finds no NVIDIA GPU")
        if (device := load("cuda").device).type != "cuda":
            raise RuntimeError("TRITON_INTERPRET is set")
        name, reason = "cuda", f"the {torch.cuda.get_device_name(device)} passed its checks"
    except RuntimeError as error:
        name, reason = "cpu", str(error).partition("; choose")[0]
    if os.environ.get("RANK", "0") == "0":
        print(f"meshtwin: computing on {name}: {reason}", file=sys.stderr)
    return name
