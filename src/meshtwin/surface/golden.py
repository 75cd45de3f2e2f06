"""TTNN's golden functions, which here are the ops' ideals."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

from meshtwin.ops.catalogue import declared_in
from meshtwin.ops.declaration import DECLARED, Declaration
from meshtwin.ops.download import to_torch
from meshtwin.ops.upload import from_torch
from meshtwin.runtime.tensor import Tensor
from meshtwin.spec import Refusal, UnaryOpType, UnaryWithParam
from meshtwin.spec.value import shown

# These say where and how precisely the chip computes, and not what.
_NO_MEANING = (
    *("device", "memory_config", "program_config", "compute_kernel_config", "core_grid", "sub_core_grids"),
    *("output_tensor", "optional_output_tensor", "fast_and_approximate_mode"),
)


def label_ops() -> None:
    """Give each op the attributes that TTNN's have."""
    for name, declaration in reversed(DECLARED.items()):  # so that an op's own name wins over its aliases
        vars(declaration.function).update(
            python_fully_qualified_name=f"ttnn.{name}", golden_function=partial(_golden, declaration)
        )


def _golden(declaration: Declaration, /, *given: Any, **named: Any) -> Any:
    named = {name: value for name, value in named.items() if name not in _NO_MEANING}
    # An ideal may be a function of PyTorch's, which has other names for the tensors.
    for name in list(inspect.signature(declaration.function).parameters)[len(given) :]:
        if not isinstance(named.get(name), (torch.Tensor, list)):
            break
        given += (named.pop(name),)
    return declaration.ideal(*given, **named)


def get_golden_function(operation: Callable[..., Any]) -> Callable[..., Any]:
    """The op's plain meaning, as a function of PyTorch tensors."""
    if (golden := getattr(operation, "golden_function", None)) is None:
        raise Refusal(
            f"{getattr(operation, '__name__', shown(operation))} has no golden function; pass an op of tensors"
        )
    return golden


def get_fallback_function(operation: Callable[..., Any]) -> Callable[..., Any]:
    """The golden function, for tensors of ours. Its results lie where the first tensor does, in its dtype."""
    golden = get_golden_function(operation)

    def on_the_host(*given: Any, **named: Any) -> Any:
        first = next((each for each in tree_leaves((given, named)) if isinstance(each, Tensor)), None)
        if first is None:
            raise TypeError(f"the fallback of {operation.__name__} needs a tensor among its arguments")
        given, named = tree_map_only(Tensor, to_torch, (given, named))
        back = partial(from_torch, dtype=first.dtype, layout=first.layout, device=first.mesh)
        return tree_map_only(torch.Tensor, back, golden(*given, **named))

    return on_the_host


def get_golden_function_for_activation(
    activation: str | UnaryOpType | UnaryWithParam | None,
) -> Callable[..., Any] | None:
    """As in TTNN, an activation's parameters are left out."""
    if activation is None:
        return None
    kind = activation.op_type if isinstance(activation, UnaryWithParam) else activation
    name = (kind.name.lower() if isinstance(kind, UnaryOpType) else str(kind)).removesuffix("_approx")
    if name == "gelu_tanh":
        return partial(F.gelu, approximate="tanh")
    if (function := declared_in("").get({"recip": "reciprocal"}.get(name, name))) is None:
        raise Refusal(f"activation is {shown(activation)}, which has no golden function; name a unary op, as 'relu'")
    return get_golden_function(function)
