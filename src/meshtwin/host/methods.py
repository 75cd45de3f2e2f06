"""The methods of Tensor that are ops. The runtime cannot import ops, so they are attached here."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Real
from typing import Any, NoReturn

from meshtwin.host import download, on_host, printing, upload
from meshtwin.ops._define.missing import missing
from meshtwin.ops.data_movement import layouts, reshaping, slicing
from meshtwin.ops.eltwise import binary
from meshtwin.ops.matmul import matmul
from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.tensor import Tensor
from meshtwin.spec import Layout, MemoryConfig, QueueId
from meshtwin.spec.value import lacking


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
        return layouts.to_layout(self, where, memory_config=mem_config)
    return upload.to_device(self, where, mem_config, queue_id=cq_id)


def _cpu(self: Tensor, blocking: bool = True, cq_id: QueueId | None = None) -> Tensor:
    """A host tensor with every device's part, as `from_device` gives."""
    return download.from_device(self, blocking, queue_id=cq_id)


def _reshape(self: Tensor, *shape: Any) -> Tensor:
    """The op `reshape`, given a list, a `Shape`, or exactly four separate sizes."""
    if len(shape) == 1 and not isinstance(shape[0], Real):
        return reshaping.reshape(self, shape[0])
    if len(shape) != 4:
        raise TypeError(f"Tensor.reshape takes 4 separate sizes on TTNN, not {len(shape)}; pass them in a list")
    return reshaping.reshape(self, shape)


def _lacks(self: object, name: str) -> NoReturn:
    kind = type(self).__name__
    raise missing(kind, name, [each for each in dir(type(self)) if not each.startswith("_")], kind)


def _comparison(compare: Callable[..., Tensor]) -> Callable[[Tensor, Any], Any]:
    """With anything but a tensor or a number, such as None, Python falls back on identity."""
    return lambda self, other: compare(self, other) if isinstance(other, (Tensor, Real)) else NotImplemented


def _operators() -> dict[str, Callable[..., Any]]:
    operators: dict[str, Callable[..., Any]] = {
        "__neg__": lacking("unary -", "use neg"),
        **dict.fromkeys(("__pow__", "__rpow__"), lacking("**", "use pow")),
        "__matmul__": lambda self, other: matmul.matmul(self, other),
    }
    arithmetic = {
        "add": binary.add,
        "sub": binary.subtract,
        "mul": binary.mul,
        "truediv": binary.divide,
    }
    for name, function in arithmetic.items():
        operators[f"__{name}__"] = lambda self, other, function=function: function(self, other)
        operators[f"__r{name}__"] = lambda self, other, function=function: function(other, self)
    # As in TTNN, these keep the tensor first, which the matrix unit's product can tell.
    operators |= {"__radd__": operators["__add__"], "__rmul__": operators["__mul__"], "__rtruediv__": binary.rdiv}
    return operators | {
        f"__{name}__": _comparison(getattr(binary, name)) for name in ("eq", "ne", "lt", "le", "gt", "ge")
    }


def _refuse_copy(self: object, protocol: int) -> NoReturn:
    raise TypeError("a meshtwin Tensor cannot be copied or pickled; use clone or dump_tensor, or undo on_mesh first")


def attach() -> None:
    MeshDevice.__getattr__ = _lacks  # type: ignore[attr-defined]
    methods = {
        "__new__": staticmethod(on_host.new),
        "__repr__": printing.as_text,
        **{each.__name__: each for each in on_host.METHODS},
        "__getattr__": _lacks,
        "__reduce_ex__": _refuse_copy,
        **_operators(),
        "__getitem__": slicing.getitem,
        "to": _to,
        "cpu": _cpu,
        "to_torch": download.to_torch,
        "reshape": _reshape,
    }
    for name, method in methods.items():
        setattr(Tensor, name, method)
