"""Checks of arguments that several ops share."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, TypeVar

import torch

from meshtwin.runtime.mesh import MeshDevice
from meshtwin.spec import CoreRangeSet, DataType, MemoryConfig, QueueId, Refusal
from meshtwin.spec.tensor import storable
from meshtwin.spec.value import instance, integer, shown

Result = TypeVar("Result")


def output_options(dtype: Any, memory_config: Any, sub_core_grids: Any = None) -> None:
    if dtype is not None:
        storable("dtype", dtype)
    if memory_config is not None and type(memory_config) is not MemoryConfig:
        instance("memory_config", memory_config, MemoryConfig)
    if sub_core_grids is not None:
        instance("sub_core_grids", sub_core_grids, CoreRangeSet)


def number(name: str, value: Any) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {shown(value)}")
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} is too large for any dtype; use a number that a float holds") from None


def queue(name: str, value: Any, mesh: MeshDevice | None) -> None:
    """Ops finish before they return here, so a queue is only checked."""
    if value is None:
        return
    index = value.id if isinstance(value, QueueId) else integer(name, value)
    if mesh is not None and index >= mesh.queues:
        raise Refusal(f"{name} is {index}, but the mesh has {mesh.queues}; open it with more num_command_queues")


def overloaded(op: str, forms: Sequence[Callable[..., Result]], args: Any, kwargs: Any) -> Result:
    """Call the first of an op's forms that takes these arguments."""
    signatures = [inspect.signature(form) for form in forms]
    for form, signature in zip(forms, signatures, strict=True):
        try:
            signature.bind(*args, **kwargs)
        except TypeError:
            continue
        return form(*args, **kwargs)
    choices = " or ".join(f"({', '.join(each.parameters)})" for each in signatures)
    raise TypeError(f"{op} takes {choices}, not {len(args)} arguments by position and {list(kwargs)} by name")


def not_implemented(**arguments: Any) -> None:
    """Refuse any of these arguments that has been given."""
    for name, value in arguments.items():
        if not (value is None or value is False or (isinstance(value, (list, tuple)) and not value)):
            raise NotImplementedError(f"{name} is not implemented; leave it out")


TORCH_INTEGERS = {
    DataType.INT32: torch.int32,
    DataType.UINT32: torch.uint32,
    DataType.UINT16: torch.uint16,
    DataType.UINT8: torch.uint8,
}
