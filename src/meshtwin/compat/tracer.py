"""`ttnn.tracer`: PyTorch's calls and ours, in the order in which they ran."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from meshtwin.compat.graph import drawn
from meshtwin.runtime.profile import Profile, profile
from meshtwin.runtime.source import called_by_user
from meshtwin.spec import Refusal


class _Listener(TorchFunctionMode):
    def __init__(self, ours: Profile) -> None:
        super().__init__()
        self.active, self._ours, self._seen = True, ours, 0
        self._calls: list[str] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if self.active and isinstance(result, torch.Tensor) and called_by_user():
            self.calls().append(f"torch.{func.__name__} -> {list(result.shape)} {result.dtype}")
        return result

    def calls(self) -> list[str]:
        fresh, self._seen = self._ours.ops[self._seen :], len(self._ours.ops)
        self._calls += (f"ttnn.{each.op}({each.operands}) -> {each.results}" for each in fresh)
        return self._calls


_last: list[_Listener] = []


@contextmanager
def trace() -> Iterator[None]:
    """List PyTorch's calls and ours inside a `with` block, for `visualize`. Blocks do not nest."""
    if is_tracing_enabled():
        raise ValueError("a trace() block is already open; they do not nest")
    with profile() as ours, _Listener(ours) as listener:
        _last[:] = [listener]
        try:
            yield
        finally:
            disable_tracing()


def is_tracing_enabled() -> bool:
    """Whether a `trace()` block is listing calls."""
    return any(each.active for each in _last)


def disable_tracing() -> None:
    """Stop listing PyTorch's calls before the `trace()` block ends."""
    for each in _last:
        each.active = False


def visualize(*results: object, file_name: str | os.PathLike[str] | None = None) -> Any:
    """A Matplotlib figure of every call of the last `trace()` block, whether or not it led to `results`."""
    if not _last:
        raise Refusal("nothing has been traced; compute the results inside `with trace():`")
    return drawn(_last[0].calls(), file_name)
