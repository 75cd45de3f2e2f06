"""Activation tables: 65,536 entries each, from the bfloat16 bits of the input to those of the output."""

from functools import cache
from importlib.resources import files

import numpy as np
import numpy.typing as npt
import torch

from meshtwin.backends.protocol import Activation

_MEASURED = {Activation.RELU: "relu", Activation.SILU: "silu", Activation.GELU_APPROX: "gelu"}


@cache
def table(activation: Activation) -> npt.NDArray[np.uint16]:
    if activation is Activation.GELU:
        return _true_gelu()
    with (files("meshtwin.backends") / "tables" / "activations.npz").open("rb") as stored:
        return np.load(stored)[_MEASURED[activation]]


def _true_gelu() -> npt.NDArray[np.uint16]:
    """No recording fixes the accurate GELU, so this is the true function, rounded to nearest."""
    bits = np.arange(1 << 16, dtype=np.uint16)
    x = torch.from_numpy(bits.view(np.int16)).view(torch.bfloat16).double()
    x = torch.where(x.isfinite(), x, torch.from_numpy(np.where(bits >> 15, -1.0, 1.0)) * 2.0**128)
    y = x * torch.special.ndtr(x)
    y[y.abs() < 2.0**-126] = 0
    return y.bfloat16().view(torch.int16).numpy().view(np.uint16)
