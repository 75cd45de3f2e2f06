"""Transports: bytes between ranks, with no knowledge of what they mean."""

from __future__ import annotations

import os
from functools import cache

from meshtwin.fabric.blocks import owners
from meshtwin.fabric.local import LocalFabric
from meshtwin.fabric.protocol import Fabric, Parcel

__all__ = ["Fabric", "Parcel", "current", "launched", "owners", "timeout"]

DEFAULT_TIMEOUT = 300.0
JOINED = "_MESHTWIN_RANK_PID"  # tells a rank's child processes that the launcher's variables are not for them
_TIMEOUT_RANGE = 1, 7 * 24 * 3600


def timeout() -> float:
    """MESHTWIN_TIMEOUT, in seconds."""
    text = os.environ.get("MESHTWIN_TIMEOUT") or DEFAULT_TIMEOUT
    shortest, longest = _TIMEOUT_RANGE
    try:
        if shortest <= float(text) <= longest:
            return float(text)
    except ValueError:
        pass
    raise ValueError(f"MESHTWIN_TIMEOUT is {text!r}; set it to a number of seconds from {shortest} to {longest}")


def launched() -> bool:
    """Whether a launcher such as torchrun started this process as one of several ranks."""
    if os.environ.get(JOINED, str(os.getpid())) != str(os.getpid()):
        return False
    return "RANK" in os.environ and "MASTER_ADDR" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


@cache
def current() -> Fabric:
    """This process's transport. Under a launcher, the first call waits for the other ranks."""
    if not launched():
        return LocalFabric(timeout())
    from meshtwin.fabric.distributed import DistributedFabric

    os.environ[JOINED] = str(os.getpid())
    return DistributedFabric(timeout())
