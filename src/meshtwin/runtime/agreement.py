"""Arguments and host values in words that are the same on every rank, if they are the same. One rank needs none."""

from __future__ import annotations

import zlib
from enum import Enum
from numbers import Number

import numpy as np
import torch

from meshtwin.spec.configs import Config
from meshtwin.spec.value import Frozen

_VALUES_AT_ONCE = 1 << 22
_PRINTABLE = Number, str, Enum, Frozen, Config, slice, range, np.bool_, type(None)


def in_words(argument: object) -> str:
    if isinstance(argument, np.ndarray):
        argument = argument.tolist()
    if isinstance(argument, torch.Tensor):
        return f"{list(argument.shape)} {argument.dtype} with checksum {_checksum(argument.detach(), 0):08x}"
    if isinstance(argument, (list, tuple)):
        return f"[{', '.join(map(in_words, argument))}]"
    if isinstance(argument, dict):
        return ", ".join(f"{name}={in_words(each)}" for name, each in sorted(argument.items()) if each is not None)
    if isinstance(argument, _PRINTABLE):
        return str(argument)
    return getattr(argument, "in_words", type(argument).__name__)  # a default repr would hold an address


def _checksum(values: torch.Tensor, before: int) -> int:
    """Of the values in their logical order, copied a part at a time. A broadcast dim counts once."""
    if not values.numel() or values.is_meta:
        return before
    values = values[tuple(slice(None if stride else 1) for stride in values.stride())]
    before = zlib.crc32(str(list(values.shape)).encode(), before)  # which dims those were
    values = values.squeeze()
    if values.numel() > _VALUES_AT_ONCE:
        for part in values.split(max(1, _VALUES_AT_ONCE // values[0].numel())):
            before = _checksum(part, before)
        return before
    flat = values.contiguous().cpu().as_strided([values.numel()], [1])
    return zlib.crc32(flat.view(torch.uint8).numpy().data, before)
