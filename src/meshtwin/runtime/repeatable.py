"""The mark of an op's work that a trace can record once as native calls, and then play."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from meshtwin.fabric import Fabric
from meshtwin.runtime.store import Store

Function = TypeVar("Function", bound=Callable[..., Any])
# From the stores that the work reads: the very tables that it would hand to the kernels now, and before them whatever
# else of its calls depends on indices. It warns and refuses as the work does.
Tables: TypeAlias = Callable[[Fabric, Sequence[Store]], tuple[Hashable, Sequence[np.ndarray]]]


class Repeats(NamedTuple):
    indices: int = 0  # how many of its last sources are positions or page tables, which only `tables` reads
    tables: Tables | None = None


def repeatable(work: Function, indices: int = 0, tables: Tables | None = None) -> Function:
    """On one rank, this work looks at no value, and writes values only by `run`, `matmul`, `sweep` and `perform`."""
    vars(work)["repeats"] = Repeats(indices, tables)
    return work


def repeats_of(work: Callable[..., Any]) -> Repeats | None:
    return getattr(work, "repeats", None)
