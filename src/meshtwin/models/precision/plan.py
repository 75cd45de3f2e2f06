"""Precision plans: a setting for each matrix and cache of each layer, tied to one model and one kind of chip."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import meshtwin as ttnn
from meshtwin.models.checkpoint.loading import Checkpoint, Site
from meshtwin.models.families.architecture import Architecture
from meshtwin.models.precision import plan_format
from meshtwin.models.precision.presets import (
    PRESETS,
    AttentionPrecision,
    LayerPrecision,
    ModelPrecision,
    Setting,
    describe_preset,
    whole_preset,
)


class Identity(NamedTuple):
    """What ties a plan to its model. The name is for people: a copy in a folder is the same model."""

    name: str
    layers: int
    dim: int
    hidden_dim: int
    fingerprint: str | None = None

    def __str__(self) -> str:
        return f"{self.name} ({self.layers} layers of {self.dim} x {self.hidden_dim})"


def identify(name: str, sites: Sequence[Site]) -> Identity:
    """The fingerprint covers the signs of one row of each MLP's matrices, or of each first expert's.

    Those are the same in every float dtype.
    """
    digest = hashlib.sha256()
    for site in sites:
        mlp = site.read()
        if (matrices := mlp.matrices)[0].is_meta:  # only the config is known
            return Identity(name, len(sites), (last := sites[-1].read()).dim, last.hidden_dim)
        for matrix in matrices:
            digest.update(matrix[:, 0].signbit().numpy().tobytes())
    return Identity(name, len(sites), mlp.dim, mlp.hidden_dim, digest.hexdigest()[:16])


def chip_of(mesh: ttnn.MeshDevice | None) -> str:
    """Without a mesh, the chip of the machine in force."""
    return ttnn.get_arch_name() if mesh is None else mesh.arch().name.lower()


@dataclass(frozen=True)
class Plan:
    name: str  # a preset's, or the file's
    model: Identity
    layers: tuple[LayerPrecision, ...]  # of the MLPs
    attention: tuple[AttentionPrecision, ...] = ()
    head: Setting | None = None  # None in a plan for the MLPs alone
    chip: str | None = None  # None suits any

    @classmethod
    def of(
        cls, name: str, model: Identity, layers: Sequence[Mapping[str, Setting]], head: Setting | None, chip: str | None
    ) -> Plan:
        def each_layer(kind: Any) -> tuple[Any, ...]:
            return tuple(kind(*(layer[key] for key in kind._fields)) for layer in layers)

        return cls(name, model, each_layer(LayerPrecision), each_layer(AttentionPrecision) if head else (), head, chip)

    @property
    def on_mesh(self) -> str:
        return "mlp" if self.head is None else "all"

    @property
    def whole(self) -> ModelPrecision:
        assert self.head is not None
        return ModelPrecision(self.attention, self.layers, self.head)

    @property
    def by_layer(self) -> list[dict[str, Setting]]:
        """Each layer's settings, under their keys in the file."""
        attention = [each._asdict() for each in self.attention] or [{}] * len(self.layers)
        return [first | mlp._asdict() for first, mlp in zip(attention, self.layers, strict=True)]

    @property
    def mlp_bytes(self) -> int:
        return sum(layer.weight_bytes(self.model.dim, self.model.hidden_dim) for layer in self.layers)

    def to_dict(self) -> dict[str, Any]:
        """The settings alone."""
        layers = [{key: setting.to_dict() for key, setting in layer.items()} for layer in self.by_layer]
        return ({"head": self.head.to_dict()} if self.head else {}) | {"layers": layers}

    def to_json(self, search: dict[str, Any]) -> str:
        fields = {"chip": self.chip, "on_mesh": self.on_mesh, "model": self.model._asdict(), "search": search}
        fields |= self.to_dict()
        layers: Any = fields.pop("layers")
        return plan_format.write(fields, layers)


@dataclass(frozen=True)
class Precision:
    """A preset or a plan, read and checked, but not yet held against a model."""

    name: str
    plan: Plan | None = None

    @classmethod
    def read(cls, precision: str | os.PathLike[str]) -> Precision:
        if not isinstance(precision, str | os.PathLike):
            raise TypeError(f"precision is {precision!r}; give accuracy, performance or the path of a plan file")
        if precision in PRESETS:
            return cls(str(precision))
        path = Path(os.path.expanduser(precision))
        if not path.exists() or path.is_dir():
            raise ValueError(f"precision {str(precision)!r} is not accuracy, performance or the path of a plan file")
        with path.open("rb") as file:
            data = file.read(plan_format.MAX_BYTES + 1)
        try:
            document = plan_format.read(data)
        except ValueError as error:
            raise ValueError(f"plan {path}: {error}") from error
        layers = [{key: Setting(**each) for key, each in layer.items()} for layer in document["layers"]]
        head = Setting(**document["head"]) if "head" in document else None
        name, model = str(precision), Identity(**document["model"])
        return cls(name, Plan.of(name, model, layers, head, document["chip"]))

    @property
    def covers_whole_models(self) -> bool:
        return self.plan is None or self.plan.on_mesh == "all"

    def preset_for(self, model: str) -> str | None:
        """Which variant of a preset the model of this name gets. None for a plan."""
        return describe_preset(self.name, model) if self.plan is None else None

    def label(self, model: str) -> str:
        return f"precision {self.name}" if (preset := self.preset_for(model)) is None else f"precision: {preset}"

    def suits(self, chip: str) -> bool:
        return self.plan is None or self.plan.chip in (None, chip)

    def check_chip(self, chip: str) -> None:
        if self.plan is not None and not self.suits(chip):
            raise ValueError(
                f"plan {self.name} was made for the chip {self.plan.chip}, and this machine has {chip}, which rounds "
                'differently; make one with `meshtwin tune --machine`, or in a plan of version 2 set "chip" to null'
            )

    def whole_for(self, checkpoint: Checkpoint, chip: str) -> Plan:
        """A preset needs none of the weights."""
        if not self.covers_whole_models:
            raise ValueError(
                f'plan {self.name} has version 1 or "on_mesh": "mlp", so it says nothing of attention or the head; '
                "use it with --on-mesh mlp, or in Python with on_mesh"
            )
        sizes = Architecture.of(checkpoint)
        if self.plan is not None:
            self._check(self.plan, identify(checkpoint.name, checkpoint.sites), chip)
            return self.plan
        preset = whole_preset(self.name, checkpoint.name, sizes.layers)
        model = Identity(checkpoint.name, sizes.layers, sizes.dim, sizes.hidden_dim)
        return Plan(self.name, model, preset.mlp, preset.attention, preset.head)

    def plan_for(self, model: Identity, chip: str) -> Plan:
        """For the MLPs alone."""
        if self.plan is None:
            return Plan(self.name, model, whole_preset(self.name, model.name, model.layers).mlp)
        self._check(self.plan, model, chip)
        return replace(self.plan, attention=(), head=None)

    def _check(self, plan: Plan, model: Identity, chip: str) -> None:
        self.check_chip(chip)
        own = plan.model
        if (own.layers, own.dim, own.hidden_dim) != (model.layers, model.dim, model.hidden_dim):
            raise ValueError(f"plan {self.name} is for {own}, not for {model}; make one with `meshtwin tune`")
        if own.fingerprint and model.fingerprint and own.fingerprint != model.fingerprint:
            raise ValueError(
                f"plan {self.name} is for another model, {own.name}, whose weights differ from those of {model.name}; "
                'make one with `meshtwin tune`, or delete the plan\'s "fingerprint" to apply it all the same'
            )
