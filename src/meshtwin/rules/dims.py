"""Dims as callers count them, from either end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from meshtwin.spec import Refusal
from meshtwin.spec.limits import MAX_SIZE
from meshtwin.spec.value import integer


def dim_of(name: str, dim: Any, shape: Sequence[int]) -> int:
    """`dim`, counted from 0."""
    rank = len(shape)
    if not -rank <= integer(name, dim, low=-MAX_SIZE) < rank:
        remedy = f"use {-rank} to {rank - 1}" if rank else "give the tensor a dim first, with reshape"
        raise Refusal(f"{name} is {dim}, which is out of range for a tensor of {list(shape)}; {remedy}")
    return int(dim) % rank


def distinct_dims(name: str, dims: Sequence[Any], shape: Sequence[int], remedy: str = "name each once") -> list[int]:
    counted = [dim_of(name if len(dims) == 1 else f"an entry of {name}", dim, shape) for dim in dims]
    if len(set(counted)) < len(counted):
        raise Refusal(f"{name} {list(dims)} names one dim of a tensor of {list(shape)} twice; {remedy}")
    return counted
