"""A Transformer's parts by name, for watching, running and replacing them from outside its `forward`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch

from meshtwin.nn.attention import Attention
from meshtwin.nn.embedding import Embedding
from meshtwin.nn.layer import Activations
from meshtwin.nn.lm_head import LMHead
from meshtwin.nn.mlp import GatedMLP
from meshtwin.nn.moe import MoE
from meshtwin.nn.norm import RMSNorm
from meshtwin.nn.sharding import Sharding
from meshtwin.nn.stages import Observer, Spread, Stage
from meshtwin.nn.steps import ForwardStep
from meshtwin.nn.target import ttnn


class _Kind(NamedTuple):
    layers: tuple[type, ...]  # the classes that it may have. A block has none
    takes: str | None
    gives: str


_WHOLE = Spread("", False, "experts")
_NORM = _Kind((RMSNorm,), "stream", "normed")
_BLOCK = _Kind((), "stream", "stream")
_IN_BLOCK = {
    "attention_norm": _NORM,
    "attention": _Kind((Attention,), "normed", "stream"),
    "mlp_norm": _NORM,
    "mlp": _Kind((GatedMLP, MoE), "normed", "stream"),
}
_IN_MODEL = {
    "embedding": _Kind((Embedding,), None, "stream"),
    "norm": _NORM,
    "head": _Kind((LMHead,), "normed", "logits"),
}


@lru_cache
def _kinds_by_name(layers: int) -> dict[str, _Kind]:
    kinds = dict(_IN_MODEL)
    for index in range(layers):
        kinds[f"layers.{index}"] = _BLOCK
        kinds |= {f"layers.{index}.{name}": kind for name, kind in _IN_BLOCK.items()}
    return kinds


class Parts:
    def __init__(self, model: Any) -> None:
        self._model, self._on = model, Sharding(model.mesh_device)
        self.observed = False
        self._spreads = {
            "stream": Spread("h" if self._on.is_line else "d", False, "dim"),
            "normed": Spread("d", False, "dim"),
            "logits": Spread("hd", False, "vocabulary"),
        }
        for name in self._kinds:
            self._check(name, self._find(name))

    @property
    def _kinds(self) -> dict[str, _Kind]:
        return _kinds_by_name(len(self._model.layers))

    @contextmanager
    def observed_by(self, observer: Observer) -> Iterator[None]:
        if self.observed:
            raise ValueError("the model is being observed already; use one observer at a time")
        parts = {name: self._find(name) for name in self._kinds}
        routers: dict[str, Any] = {
            f"{name}.router": part.router for name, part in parts.items() if isinstance(part, MoE)
        }
        patches = [(part, vars(part).get("forward")) for part in (parts | routers).values()]  # the caller's own
        self.observed = True
        for name, router in routers.items():
            router.forward = partial(self._watch_router, observer, name, router.experts, router.forward)
        for name, part in parts.items():
            part.forward = partial(self._watch, observer, name, part.forward)
        try:
            yield
        finally:
            self.observed = False
            for part, patch in patches:
                vars(part).pop("forward", None)
                if patch is not None:
                    part.forward = patch

    def run(self, name: str, x: torch.Tensor, step: ForwardStep) -> torch.Tensor:
        part, kind, on = self._find(name), self._kinds[name], self._on
        if kind.takes is None:
            raise ValueError(f"{name} takes tokens, not rows; observe a prefill to see its output")
        rows = Activations(
            on.mesh, self._model.embedding.dim, on.stream_axis if kind.takes == "stream" else on.dim_axis
        )
        context = [step.mode] if GatedMLP in kind.layers else [step] if kind.layers in ((), (Attention,)) else []
        out = part(rows.from_torch(x, ttnn.bfloat16, ttnn.DRAM_MEMORY_CONFIG), *context)
        return self._stage(name, out, kind.gives).to_torch()

    def replaceable(self, name: str, part: Any) -> Any:
        """The present part, if `part` can take its place."""
        old = self._find(name)
        if self._kinds[name] is _BLOCK:
            raise ValueError(f"{name} is a whole block; replace its parts, such as {name}.mlp")
        if self.observed:
            raise ValueError("the model is being observed; replace its parts before or after that")
        self._check(name, part)
        return old

    def put(self, name: str, part: Any) -> None:
        owner, _, attribute = name.rpartition(".")
        setattr(self._find(owner) if owner else self._model, attribute, part)

    def _find(self, name: str) -> Any:
        if name not in self._kinds:
            raise ValueError(
                f"the model has no part {name!r}; it has {', '.join(_IN_MODEL)}, layers.0 to "
                f"layers.{len(self._model.layers) - 1}, and in each of those {', '.join(_IN_BLOCK)}"
            )
        found = self._model
        for word in name.split("."):
            found = found[int(word)] if word.isdigit() else getattr(found, word)
        return found

    def _check(self, name: str, part: Any) -> None:
        if not (layers := self._kinds[name].layers):
            return
        if not isinstance(part, layers):
            classes = " or ".join(each.__name__ for each in layers)
            raise TypeError(f"{name} must be of the class {classes}, not {type(part).__name__}")
        facts: Any = getattr(part, "config", part)
        if facts.mesh_device.id() != self._on.mesh.id() or facts.dim != self._model.embedding.dim:
            raise ValueError(f"{name} must be on the embedding's mesh, and have its dim, {self._model.embedding.dim}")

    def _watch(
        self, observer: Observer, name: str, forward: Any, x: ttnn.Tensor, *rest: Any, **kwargs: Any
    ) -> ttnn.Tensor:
        kind = self._kinds[name]
        if kind.takes is not None:
            observer(self._stage(f"{name}.input", x, kind.takes))
        out = forward(x, *rest, **kwargs)
        observer(self._stage(f"{name}.out", out, kind.gives))
        return out

    def _watch_router(self, observer: Observer, name: str, experts: int, forward: Any, x: ttnn.Tensor) -> ttnn.Tensor:
        shares, on = forward(x), self._on
        observer(Stage(f"{name}.out", shares, _WHOLE, on.mesh, on.hidden_axis, shares.shape[-2], experts))
        return shares

    def _stage(self, name: str, tensor: ttnn.Tensor, form: str) -> Stage:
        spread = self._spreads[form]
        width = getattr(self._model.head, spread.width)
        return Stage(name, tensor, spread, self._on.mesh, self._on.hidden_axis, tensor.shape[-2], width)
