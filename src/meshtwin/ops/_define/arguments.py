"""Checks that annotations cannot make, and those of the host's functions, which are not declared."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.queues import check_queue
from meshtwin.spec import DataType, MemoryConfig
from meshtwin.spec.tensor import storable
from meshtwin.spec.value import optional

Result = TypeVar("Result")


def output_options(dtype: Any, memory_config: Any) -> None:
    if dtype is not None:
        storable("dtype", dtype)
    optional("memory_config", memory_config, MemoryConfig)


def queue(name: str, value: Any, mesh: MeshDevice | None) -> None:
    check_queue(name, value, None if mesh is None else mesh.queues)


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
