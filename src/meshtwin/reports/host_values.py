"""Ideals on the host: what PyTorch's tensors would hold if neither the mesh nor a 16-bit module had rounded them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from meshtwin.ops._define.ideals import found, mapped
from meshtwin.reports.places import is_internal

NARROW = torch.bfloat16, torch.float16
_MOST_SOURCES = 64
_MOST_VALUES = 2**28  # of one array that gets an ideal

unwatched = torch._C._DisableTorchDispatch  # a context in which PyTorch's ops are not followed


class Lineage(NamedTuple):
    """Where values come from. The numbers are those of `model.records`."""

    model: frozenset[int] = frozenset()  # the nearest inputs and outputs of modules
    port: frozenset[int] = frozenset()  # the nearest results of the port
    is_computed: bool = False  # by the mesh, in some part, and not only uploaded or moved
    slack: float = 0.0  # how far the ideal may be off, since something was rounded that has no ideal


def merged(lineages: Iterable[Lineage]) -> Lineage:
    every = list(lineages)
    if len(every) < 2:
        return every[0] if every else Lineage()
    model, port, computed, slack = zip(*every, strict=True)
    return Lineage(_latest(model), _latest(port), any(computed), max(slack))


def _latest(sets: Sequence[frozenset[int]]) -> frozenset[int]:
    union = frozenset().union(*sets)
    return union if len(union) <= _MOST_SOURCES else frozenset(sorted(union)[-_MOST_SOURCES:])


@dataclass
class Trail:
    """Of a storage, so that views share it."""

    dtype: torch.dtype
    lineage: Lineage = Lineage()  # noqa: RUF009
    ideal: torch.Tensor | None = None  # flat, and laid out as the storage is
    recorded: dict[Any, int] = field(default_factory=dict)  # the views that a module took or gave, until a write


class Watcher(Protocol):
    @property
    def is_in_module(self) -> bool: ...

    def on_host(self, op: str, lineage: Lineage, ideal: torch.Tensor | None) -> Lineage:
        """An op of PyTorch's has read values of this lineage. Returns that of its result."""


class HostValues(TorchDispatchMode):
    """Repeats a PyTorch op in float32 if an operand has an ideal, or if a module computes it in 16 bits."""

    supports_higher_order_operators = True

    def __init__(self, watcher: Watcher) -> None:
        super().__init__()
        self._watcher = watcher
        self._trails: WeakKeyDictionary[torch.UntypedStorage, Trail] = WeakKeyDictionary()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # PyTorch would import its compiler, which takes seconds; see the end of this file

    def trail(self, x: torch.Tensor) -> Trail | None:
        trail = self._trails.get(x.untyped_storage()) if self._trails and is_plain(x) else None
        return trail if trail is not None and trail.dtype is x.dtype else None

    def ideal(self, x: torch.Tensor) -> torch.Tensor | None:
        trail = self.trail(x)
        if trail is None or trail.ideal is None or len(trail.ideal) != _length(x):
            return None
        return trail.ideal.as_strided(x.shape, x.stride(), x.storage_offset())

    def mark(self, x: torch.Tensor, lineage: Lineage, ideal: torch.Tensor | None = None) -> Trail:
        """Start a trail for the tensor's storage."""
        self._trails[x.untyped_storage()] = trail = Trail(x.dtype, lineage)
        if ideal is not None and _length(x) <= _MOST_VALUES:
            trail.ideal = _widened_storage(x)
            trail.ideal.as_strided(x.shape, x.stride(), x.storage_offset()).copy_(ideal)
        return trail

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        in_module = self._watcher.is_in_module
        if not (self._trails or in_module) or is_internal(sys._getframe(1)) or not hasattr(func, "_schema"):
            return func(*args, **kwargs)
        finish = None
        with suppress(Exception), unwatched(), torch.inference_mode():
            finish = self._begin(func, args, kwargs, in_module)
        result = func(*args, **kwargs)
        if finish is not None:
            with suppress(Exception), unwatched(), torch.inference_mode():
                finish(result)
        return result

    def _begin(self, func: Any, args: Any, kwargs: Any, in_module: bool) -> Callable[[Any], None] | None:
        """An op that writes an operand is repeated before it does, and any other once it has proved to be no view."""
        operands = [each for each in found((args, kwargs), torch.Tensor) if is_plain(each)]
        name, writes, reads_values = _traits(func)
        trails = [trail for each in operands if (trail := self.trail(each))]
        if not reads_values or not (trails or in_module):
            return None
        lineage = merged(each.lineage for each in trails)
        by_name = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
        written = [each for each in found([by_name.get(each) for each in writes], torch.Tensor) if is_plain(each)]

        def is_rounded(results: list[torch.Tensor]) -> bool:
            if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in name:
                return False
            is_narrow = in_module and any(each.dtype in NARROW for each in (*operands, *results))
            return is_narrow or any(each.ideal is not None for each in trails)

        if written:
            self._write(func, args, kwargs, written, lineage, is_rounded([]))
            return lambda _: self._note_written(name, written)

        def finish(result: Any) -> None:
            taken = {id(each.untyped_storage()) for each in operands}
            results = found(result, torch.Tensor)
            fresh = [at for at, x in enumerate(results) if is_plain(x) and id(x.untyped_storage()) not in taken]
            if results and not fresh:
                return
            if not (floats := [at for at in fresh if results[at].is_floating_point()]):
                self._watcher.on_host(name, lineage, None)
                return
            ideals: list[Any] = [None] * len(results)
            if is_rounded(results):
                with suppress(Exception):
                    ideals = found(self._repeat(func, args, kwargs, []), torch.Tensor)
            for at in floats:
                x, ideal = results[at], ideals[at]
                ideal = ideal if ideal is not None and ideal.shape == x.shape else None
                if trails or ideal is not None:
                    self.mark(x, self._watcher.on_host(name, lineage, x if ideal is None else ideal), ideal)

        return finish

    def _write(
        self, func: Any, args: Any, kwargs: Any, written: list[torch.Tensor], lineage: Lineage, is_rounded: bool
    ) -> None:
        floats = [each for each in written if each.is_floating_point()]
        trails = [self.trail(each) or self.mark(each, lineage) for each in floats]
        is_followed = is_rounded and all(0 < _length(each) <= _MOST_VALUES for each in floats)
        for x, trail in zip(floats, trails, strict=True):
            trail.lineage, trail.recorded = lineage, {}
            trail.ideal = None if not is_followed else _widened_storage(x) if self.ideal(x) is None else trail.ideal
        if floats and is_followed:
            try:
                self._repeat(func, args, kwargs, written)
            except Exception:
                for trail in trails:
                    trail.ideal = None

    def _note_written(self, name: str, written: list[torch.Tensor]) -> None:
        for x in written:
            if (trail := self.trail(x)) is not None:
                ideal = self.ideal(x)
                trail.lineage = self._watcher.on_host(name, trail.lineage, x if ideal is None else ideal)

    def _repeat(self, func: Any, args: Any, kwargs: Any, written: list[torch.Tensor]) -> Any:
        """On ideals, and never writing to a tensor of the program's."""
        updates_statistics = "batch_norm" in func.__name__ or "instance_norm" in func.__name__  # and does not say so

        def widened(each: Any) -> Any:
            if isinstance(each, torch.dtype):
                return torch.float32 if each in NARROW else each
            if (ideal := self.ideal(each)) is not None:
                return ideal
            is_written = updates_statistics or any(each is x for x in written)
            return each.to(torch.float32 if each.dtype in NARROW else each.dtype, copy=is_written)

        given, named = mapped((args, kwargs), (torch.Tensor, torch.dtype), widened)
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*given, **named)
        with torch.random.fork_rng([]):
            return func(*given, **named)


def is_plain(x: torch.Tensor) -> bool:
    """Whether it has a storage with its values."""
    is_ordinary = type(x) is torch.Tensor or type(x) is torch.nn.Parameter
    return is_ordinary and x.layout is torch.strided and not (x.is_meta or x.is_nested or x.is_quantized)


def _length(x: torch.Tensor) -> int:
    return x.untyped_storage().nbytes() // x.element_size()


def _widened_storage(x: torch.Tensor) -> torch.Tensor:
    flat = x.detach().as_strided([_length(x)], [1], 0)
    return flat.to(torch.float32 if x.dtype in NARROW else x.dtype, copy=True)


@cache
def _traits(func: Any) -> tuple[str, list[str], bool]:
    """Its name, the arguments that it writes, and whether its result depends on its operands' values."""
    name = func.__name__.partition(".")[0]
    writes = [each.name for each in func._schema.arguments if each.alias_info and each.alias_info.is_write]
    takes_shape_only = name.startswith("new_") or name.endswith("_like") or torch.Tag.inplace_view in func.tags
    return name, writes, not takes_shape_only


with suppress(AttributeError):  # Within a compiled module, PyTorch's compiler would otherwise trace the mode itself.
    _frames: Any = torch._C._dynamo.eval_frame
    _skip = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.SKIP)
    _frames.set_code_exec_strategy(HostValues.__torch_dispatch__.__code__, _skip)
