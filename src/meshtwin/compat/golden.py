"""TTNN's golden functions, which here are the ops' ideals."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from meshtwin.host.download import to_torch
from meshtwin.host.upload import from_torch
from meshtwin.ops._define.declaration import DECLARED, Declaration
from meshtwin.ops._define.ideals import ideal_result
from meshtwin.ops.eltwise.activations import ideal_activated
from meshtwin.rules.activations import activation_of
from meshtwin.runtime.tensor import Tensor
from meshtwin.spec import Refusal, UnaryOpType, UnaryWithParam
from meshtwin.spec.value import shown

_INFINITE_OUTSIDE_THEIR_DOMAIN = "acos", "asin", "acosh"  # in bfloat16, as TTNN's goldens and its packer have it
# TTNN's goldens of the other in-place ops leave their first operand alone.
_OVERWRITING = "eq_", "ne_", "lt_", "le_", "gt_", "ge_", "logical_and_", "logical_or_", "logical_xor_", "logical_not_"


def label_ops(package: Mapping[str, Any]) -> None:
    """Give each op the attributes that TTNN's have. Compilers find any other function again by its label too."""
    for name in package["__all__"]:
        if isinstance(package[name], FunctionType):
            vars(package[name]).setdefault("python_fully_qualified_name", f"ttnn.{name}")
    for name, declaration in reversed(DECLARED.items()):  # so that an op's own name wins over its aliases
        vars(declaration.function).update(
            python_fully_qualified_name=f"ttnn.{name}", golden_function=_golden(name, declaration)
        )


def _golden(name: str, declaration: Declaration) -> Callable[..., Any]:
    ideal = partial(ideal_result, declaration)

    def in_place(first: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return first.copy_(ideal(first, *args, **kwargs))

    def packed(*args: Any, **kwargs: Any) -> torch.Tensor:
        result = ideal(*args, **kwargs)
        return result.masked_fill(result.isnan(), torch.inf) if result.dtype is torch.bfloat16 else result

    if name in _OVERWRITING:
        return in_place
    return packed if name in _INFINITE_OUTSIDE_THEIR_DOMAIN else ideal


def get_golden_function(operation: Callable[..., Any]) -> Callable[..., Any]:
    """The op's plain meaning, as a function of PyTorch tensors.

    Example:
        >>> ttnn.get_golden_function(ttnn.relu)(torch.tensor([-1.0, 2.0])).tolist()
        [0.0, 2.0]
    """
    if (golden := getattr(operation, "golden_function", None)) is None:
        raise Refusal(
            f"{getattr(operation, '__name__', shown(operation))} has no golden function; pass an op of tensors"
        )
    return golden


def get_fallback_function(operation: Callable[..., Any]) -> Callable[..., Any]:
    """The golden function, for tensors of ours. Its results lie where the first tensor does, in its dtype."""
    golden = get_golden_function(operation)

    def on_the_host(*args: Any, **kwargs: Any) -> Any:
        first = next((each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)), None)
        if first is None:
            raise TypeError(f"the fallback of {operation.__name__} needs a tensor among its arguments")
        args, kwargs = tree_map_only(Tensor, to_torch, (args, kwargs))
        back = partial(from_torch, dtype=first.dtype, layout=first.layout, device=first.mesh)
        return tree_map_only(torch.Tensor, back, golden(*args, **kwargs))

    return on_the_host


def get_golden_function_for_activation(
    activation: str | UnaryOpType | UnaryWithParam | None,
) -> Callable[..., Any] | None:
    """A fused activation's plain meaning, as a function of a PyTorch tensor. None gives None."""
    if activation is None:
        return None
    return partial(ideal_activated, [activation_of("activation", activation)])
