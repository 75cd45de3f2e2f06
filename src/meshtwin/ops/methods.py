"""The methods of Tensor that are ops. The runtime cannot import ops, so they are attached here."""

from __future__ import annotations

from functools import partial
from typing import Any, NoReturn

import torch

from meshtwin.ops import conversion, download, eltwise, matmul, movement, upload
from meshtwin.ops.missing import missing
from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.tensor import Tensor
from meshtwin.spec import DataType, Layout, MemoryConfig, QueueId


def _new(
    cls: type[Tensor],
    tensor: torch.Tensor,
    data_type: DataType | None = None,
    device: MeshDevice | None = None,
    layout: Layout | None = None,
    mem_config: MemoryConfig | None = None,
) -> Tensor:
    return upload.from_torch(
        upload.host_source(tensor), data_type, device=device, layout=layout, memory_config=mem_config
    )


def _to(
    self: Tensor,
    device: MeshDevice | Layout | None = None,
    mem_config: MemoryConfig | None = None,
    cq_id: QueueId | None = None,
    *,
    target_layout: Layout | None = None,
) -> Tensor:
    """`to_device`, or with a layout, `to_layout`."""
    where: Any = target_layout if device is None else device
    if isinstance(where, Layout):
        return conversion.to_layout(self, where, memory_config=mem_config)
    return upload.to_device(self, where, mem_config, queue_id=cq_id)


def _cpu(self: Tensor, blocking: bool = True, cq_id: QueueId | None = None) -> Tensor:
    return download.from_device(self, blocking, queue_id=cq_id)


def _reshape(self: Tensor, *shape: Any) -> Tensor:
    return movement.reshape(self, shape[0] if len(shape) == 1 and not isinstance(shape[0], int) else shape)


def _describe(self: Tensor) -> str:
    where = self.buffer.mesh or "the host"
    return f"Tensor({self.spec}, {len(self.devices)} parts on {where}{', deallocated' * (not self.is_allocated())})"


def _lacks(self: object, name: str) -> NoReturn:
    kind = type(self).__name__
    raise missing(kind, name, [each for each in dir(type(self)) if not each.startswith("_")], kind)


def _lacks_operator(symbol: str, *operands: object) -> NoReturn:
    raise NotImplementedError(f"{symbol} of tensors is not implemented by meshtwin; it has +, * and @")


def _refuse_copy(self: object, protocol: int) -> NoReturn:
    raise TypeError("a meshtwin Tensor cannot be copied or pickled; use clone or dump_tensor, or undo on_mesh first")


def attach() -> None:
    MeshDevice.__getattr__ = _lacks  # type: ignore[attr-defined]
    for name, symbol in {"sub": "-", "rsub": "-", "neg": "-", "truediv": "/", "rtruediv": "/", "pow": "**"}.items():
        setattr(Tensor, f"__{name}__", staticmethod(partial(_lacks_operator, symbol)))
    methods = {
        "__new__": staticmethod(_new),
        "__repr__": _describe,
        "__getattr__": _lacks,
        "__reduce_ex__": _refuse_copy,
        "__add__": lambda self, other: eltwise.add(self, other),
        "__radd__": lambda self, other: eltwise.add(other, self),
        "__mul__": lambda self, other: eltwise.mul(self, other),
        "__rmul__": lambda self, other: eltwise.mul(other, self),
        "__matmul__": lambda self, other: matmul.matmul(self, other),
        "__getitem__": movement.getitem,
        "to": _to,
        "cpu": _cpu,
        "to_torch": download.to_torch,
        "reshape": _reshape,
    }
    for name, method in methods.items():
        setattr(Tensor, name, method)
