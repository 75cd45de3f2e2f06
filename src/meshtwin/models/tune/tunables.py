"""What a search may change, in the MLPs alone or in a whole model, and the trials that estimate each change's KL."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cache, cached_property, partial
from typing import Any, NamedTuple, Protocol

import torch

import meshtwin as ttnn
from meshtwin import nn
from meshtwin.models.evaluate.scores import Place, Variant, check_fit
from meshtwin.models.evaluate.text import Passage
from meshtwin.models.evaluate.under_test import divergences
from meshtwin.models.evaluate.under_test_mlp import MLPsAlone
from meshtwin.models.evaluate.under_test_whole import WholeModel
from meshtwin.models.families.decoder import Decoder
from meshtwin.models.mesh import placed
from meshtwin.models.precision.plan import Identity, Plan, Precision, identify
from meshtwin.models.precision.presets import BF8, PRESETS, LayerPrecision, Setting
from meshtwin.models.progress import Progress
from meshtwin.models.tune.sensitivity import Probe, WindowProbe, probe_mlps, probe_whole

Fidelities = Mapping[str, Sequence[str]]  # those worth trying with each dtype, from the largest dtype down
Costs = dict[str, dict[str, float]]  # the estimated KL of a group, by tunable and setting

# HiFi2 reads nothing more of a bfloat4_b weight than LoFi does.
_MLP_ALONE = {"bfloat16": ("HiFi2", "HiFi4"), "bfloat8_b": ("LoFi", "HiFi2", "HiFi3"), "bfloat4_b": ("LoFi", "HiFi3")}
# A whole model keeps to what tt_transformers can be told. It has no HiFi3, and no HiFi4 with the 16-bit register.
_MLP = {"bfloat16": ("HiFi2",), "bfloat8_b": ("LoFi", "HiFi2"), "bfloat4_b": ("LoFi",)}
_ATTENTION = {"bfloat16": ("HiFi2", "HiFi4"), "bfloat8_b": ("LoFi", "HiFi2"), "bfloat4_b": ("LoFi",)}
# The cache's fidelity acts only in a decode, which the search never runs, so it is the presets'.
_CACHE = {"bfloat16": ("HiFi4",), "bfloat8_b": ("HiFi2",), "bfloat4_b": ("HiFi2",)}


class Tunable(NamedTuple):
    keys: tuple[str, ...]  # of a plan, which move together
    fidelities: Fidelities
    size: float  # the values that it stores, in any one unit

    @property
    def name(self) -> str:
        return " ".join(self.keys)

    @property
    def settings(self) -> list[Setting]:
        return [Setting(dtype, fidelity) for dtype, each in self.fidelities.items() for fidelity in each]


class Tunables(Protocol):
    identity: Identity
    groups: list[list[Tunable]]  # each layer's, and in a whole model then the head's

    def costs(self, group: int, mesh: ttnn.MeshDevice) -> Costs: ...

    def close(self) -> None:
        """Free what the trials hold."""


def plan_of(name: str, tunables: Tunables, settings: Sequence[Mapping[str, Setting]], chip: str | None) -> Plan:
    """`settings` has those of each group, by the tunable's name."""
    groups = [{key: each for tunable, each in group.items() for key in tunable.split()} for group in settings]
    return Plan.of(name, tunables.identity, groups[: tunables.identity.layers], groups[-1].get("head"), chip)


class MLPTunables:
    def __init__(self, under_test: MLPsAlone, passage: Passage, progress: Progress) -> None:
        self._subject, self._passage, self._progress, self.identity = under_test, passage, progress, under_test.identity
        self.groups = [[Tunable((key,), _MLP_ALONE, 1) for key in LayerPrecision._fields]] * self.identity.layers

    @cached_property
    def _probes(self) -> list[Probe]:
        self._progress("Taking gradients", 0, 1)
        return probe_mlps(self._subject, self._passage)

    @torch.no_grad()
    def costs(self, group: int, mesh: ttnn.MeshDevice) -> Costs:
        """With the other two projections as in `accuracy`."""
        probe, mlp = self._probes[group], self._subject.sites[group].read()
        self._progress("Trying each layer's settings", group, len(self.groups))
        expected = mlp(probe.x)

        @cache
        def cost(precision: LayerPrecision) -> float:
            with placed(mlp, mesh, precision) as layer:
                return probe.cost(layer.run_torch(probe.x) - expected)

        return {
            tunable.name: {str(each): cost(_turned(PRESETS["accuracy"], tunable, each)) for each in tunable.settings}
            for tunable in self.groups[group]
        }

    def close(self) -> None:
        vars(self).pop("_probes", None)


class WholeTunables:
    """`cache_tokens` is what the cache is to hold, over all users. A fixed head is tt_transformers'."""

    def __init__(
        self,
        under_test: WholeModel,
        passage: Passage,
        place: Place,
        cache_tokens: int,
        fixed_head: bool,
        progress: Progress,
    ) -> None:
        self._subject, self._passage, self._progress, sizes = under_test, passage, progress, under_test.sizes
        self._parts = [_parts_of(each, cache_tokens) for each in sizes[:-1]]
        head = Tunable(("head",), {BF8.dtype: (BF8.fidelity,)} if fixed_head else _ATTENTION, sizes[-1]["head"])
        self.groups = [*([*each["attention"], *each["mlp"]] for each in self._parts), [head]]
        self.identity = under_test.plan(Precision("accuracy"), place.chip()).model  # as yet without reading any weights
        self._held = ExitStack()
        self._decoder: Decoder | None = None
        # The model stays on the mesh at its smallest, so that there is room for the one part that is on trial.
        smallest = [{tunable.name: tunable.settings[-1] for tunable in group} for group in self.groups]
        self._smallest = plan_of("smallest", self, smallest, None)
        check_fit(under_test, Variant(self._smallest, place))
        self.identity = identify(under_test.checkpoint.name, under_test.checkpoint.sites)

    @cached_property
    def _probes(self) -> list[WindowProbe]:
        self._progress("Taking gradients", 0, 1)
        return probe_whole(self._subject.plain, self._passage)

    @torch.no_grad()
    def costs(self, group: int, mesh: ttnn.MeshDevice) -> Costs:
        """With the part's other tunables at their best, whose own error then hides the least."""
        if self._decoder is None:
            self._decoder = self._held.enter_context(self._subject.placed(self._smallest, mesh))
        probes, decoder = self._probes, self._decoder
        self._progress("Trying each layer's settings", group, len(self.groups))
        if group == self.identity.layers:
            return {"head": {str(each): self._head_cost(decoder, each) for each in self.groups[group][0].settings}}

        @cache
        def cost(part: str, precision: Any) -> float:
            base, name = self._smallest.whole, f"layers.{group}.{part}"
            layers = getattr(base, part)
            change: dict[str, Any] = {part: (*layers[:group], precision, *layers[group + 1 :])}
            decoder.set_precision(base._replace(**change))
            trials = [each.branches[name] for each in probes]
            return _mean([(probe.cost(self._error(decoder, name, probe.x, out)), out) for probe, out in trials])

        costs = {}
        for part, tunables in self._parts[group].items():
            best = getattr(self._smallest.whole, part)[group]
            for tunable in tunables:
                best = _turned(best, tunable, Setting("bfloat16", tunable.fidelities["bfloat16"][-1]))
            for tunable in tunables:
                costs[tunable.name] = {str(each): cost(part, _turned(best, tunable, each)) for each in tunable.settings}
        return costs

    def close(self) -> None:
        self._held.close()
        self._decoder = None
        vars(self).pop("_probes", None)

    def _error(self, decoder: Decoder, name: str, x: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
        """No setting changes a router's choice, whose error would drown theirs, so float32 follows that choice."""
        branch = next(each for each in self._subject.plain.branches(len(x)) if each.name == name)
        if branch.choose is None:
            return decoder.transformer.run_part(name, x) - expected
        chunks: list[torch.Tensor] = []

        def note(stage: nn.Stage) -> None:
            if stage.name == branch.choice:
                chunks.append(stage.to_torch())

        with decoder.transformer.observe(note):
            actual = decoder.transformer.run_part(name, x)
        rerouted = (((taken := torch.cat(chunks)) != 0) != branch.choose(x)).any(-1)
        return actual - expected.index_put([rerouted], branch.compute(x[rerouted], taken[rerouted]))

    def _head_cost(self, decoder: Decoder, setting: Setting) -> float:
        """Nothing follows the head, so its KL is measured."""
        decoder.set_precision(self._smallest.whole._replace(head=setting))
        run, plain = partial(decoder.transformer.run_part, "head"), self._subject.plain
        inputs = [each.normed for each in self._probes]
        return _mean([(float(divergences(run(x), plain.head(x)).mean()), x) for x in inputs])


def _parts_of(sizes: dict[str, int], cache_tokens: int) -> dict[str, list[Tunable]]:
    """Those of one layer of a whole model."""
    return {
        "attention": [
            Tunable(("wqkv",), _ATTENTION, sizes["wqkv"]),
            Tunable(("wo",), _ATTENTION, sizes["wo"]),
            Tunable(("cache",), _CACHE, sizes["cache"] * cache_tokens),
        ],
        "mlp": [Tunable(("gate", "up"), _MLP, 2 * sizes["gate"]), Tunable(("down",), _MLP, sizes["down"])],
    }


def _turned(precision: Any, tunable: Tunable, setting: Setting) -> Any:
    return precision._replace(**dict.fromkeys(tunable.keys, setting))


def _mean(by_window: Sequence[tuple[float, torch.Tensor]]) -> float:
    """Each figure counts by the rows of the tensor beside it."""
    return sum(value * len(rows) for value, rows in by_window) / sum(len(rows) for _, rows in by_window)
