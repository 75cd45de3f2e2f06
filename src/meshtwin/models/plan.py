"""Precision plans: a setting for each projection of each layer, tied to one model, stored as JSON."""

from __future__ import annotations

import difflib
import hashlib
import json
import os
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from meshtwin.models.precision import (
    BYTES_PER_WEIGHT,
    PHASES,
    PRESETS,
    LayerPrecision,
    ModelPrecision,
    Setting,
    whole_preset,
)
from meshtwin.models.sites import Site

FORMAT = "meshtwin-plan"
VERSION = 1
MAX_BYTES = 2**20  # a thousand layers take a fifth of this
_SEARCH_KEYS = ("mesh", "max_kl", "search_kl", "search_tokens", "context")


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
    """The fingerprint covers the signs of one row of each matrix, which are the same in every float dtype."""
    digest = hashlib.sha256()
    for site in sites:
        mlp = site.read()
        for matrix in mlp.matrices:
            digest.update(matrix[:, 0].signbit().numpy().tobytes())
    return Identity(name, len(sites), mlp.dim, mlp.hidden_dim, digest.hexdigest()[:16])


@dataclass(frozen=True)
class Plan:
    name: str  # a preset's, or the file's
    model: Identity
    layers: tuple[LayerPrecision, ...]

    @property
    def weight_bytes(self) -> int:
        return sum(layer.weight_bytes(self.model.dim, self.model.hidden_dim) for layer in self.layers)

    def to_json(self, search: dict[str, Any]) -> str:
        """One layer to a line, to be read and edited by hand."""
        head = {"format": FORMAT, "version": VERSION, "model": self.model._asdict(), "search": search}
        lines = "".join(f'  "{key}": {json.dumps(value)},\n' for key, value in head.items())
        layers = ",\n".join(f"    {json.dumps(layer.to_dict())}" for layer in self.layers)
        return f'{{\n{lines}  "layers": [\n{layers}\n  ]\n}}\n'


@dataclass(frozen=True)
class Precision:
    """A preset or a plan, read and checked, but not yet held against a model."""

    name: str
    plan: Plan | None = None

    @classmethod
    def read(cls, precision: str | os.PathLike[str]) -> Precision:
        if precision in PRESETS:
            return cls(str(precision))
        path = Path(os.path.expanduser(precision))
        if not path.exists() or path.is_dir():
            raise ValueError(f"precision {str(precision)!r} is not accuracy, performance or the path of a plan file")
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        try:
            return cls(str(precision), _parse(str(precision), data))
        except ValueError as error:
            raise ValueError(f"plan {path}: {error}") from error

    @property
    def covers_whole_models(self) -> bool:
        """A plan of version 1 is for the MLPs alone."""
        return self.plan is None

    def whole_for(self, model_name: str, layers: int) -> ModelPrecision:
        if not self.covers_whole_models:
            raise ValueError(
                f"plan {self.name} has version 1, which says nothing of attention or the head; "
                "use it with --on-mesh mlp, or in Python with on_mesh"
            )
        return whole_preset(self.name, model_name, layers)

    def plan_for(self, model: Identity) -> Plan:
        if self.plan is None:
            return Plan(self.name, model, (PRESETS[self.name],) * model.layers)
        own = self.plan.model
        if (own.layers, own.dim, own.hidden_dim) != (model.layers, model.dim, model.hidden_dim):
            raise ValueError(f"plan {self.name} is for {own}, not for {model}; make one with `meshtwin tune`")
        if own.fingerprint and model.fingerprint and own.fingerprint != model.fingerprint:
            raise ValueError(
                f"plan {self.name} is for another model, {own.name}, whose weights differ from those of {model.name}; "
                'make one with `meshtwin tune`, or delete the plan\'s "fingerprint" to apply it all the same'
            )
        return self.plan


def _parse(name: str, data: bytes) -> Plan:
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES} bytes, so it is not a plan")
    try:
        document = json.loads(data, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"it is not JSON in UTF-8 ({error})") from error
    # A later version may have other keys, so its number is the first thing to report.
    if isinstance(document, dict) and document.get("version", VERSION) != VERSION:
        raise ValueError(f"it has version {document['version']!r}, and this meshtwin reads only the number {VERSION}")
    _check_keys("the top level", document, ("format", "version", "model", "layers"), ("search",))
    _check_choice("format", document["format"], (FORMAT,))
    _check_keys("search", document.get("search", {}), (), _SEARCH_KEYS)
    model = _parse_identity(document["model"])
    layers = document["layers"]
    if not isinstance(layers, list) or len(layers) != model.layers:
        found = f"{len(layers)} entries" if isinstance(layers, list) else "no list"
        raise ValueError(f"layers holds {found}, and the model has {model.layers} layers")
    return Plan(name, model, tuple(_parse_layer(f"layers[{index}]", layer) for index, layer in enumerate(layers)))


def _parse_identity(fields: Any) -> Identity:
    _check_keys("model", fields, ("name", "layers", "dim", "hidden_dim"), ("fingerprint",))
    for key in ("layers", "dim", "hidden_dim"):
        if type(fields[key]) is not int:
            raise ValueError(f"model.{key} is {fields[key]!r}, and must be a whole number")
    return Identity(**fields)


def _parse_layer(where: str, fields: Any) -> LayerPrecision:
    _check_keys(where, fields, LayerPrecision._fields)
    for projection, setting in fields.items():
        _check_keys(f"{where}.{projection}", setting, Setting._fields)
        _check_choice(f"{where}.{projection}.dtype", setting["dtype"], tuple(BYTES_PER_WEIGHT))
        _check_choice(f"{where}.{projection}.fidelity", setting["fidelity"], tuple(PHASES))
    return LayerPrecision(**{projection: Setting(**setting) for projection, setting in fields.items()})


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"the key {repeated[0]!r} appears twice in one object; keep one")
    return dict(pairs)


def _check_keys(where: str, fields: Any, required: Collection[str], optional: Collection[str] = ()) -> None:
    known = [*required, *optional]
    if not isinstance(fields, dict):
        raise ValueError(f"{where} must be an object with the keys {', '.join(known)}")
    if unknown := [key for key in fields if key not in known]:
        close = difflib.get_close_matches(unknown[0].lower(), known, n=1)
        advice = f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(known)}"
        raise ValueError(f"{where} has the unknown key {unknown[0]!r}; {advice}")
    if missing := [key for key in required if key not in fields]:
        raise ValueError(f"{where} lacks the key {missing[0]!r}")


def _check_choice(where: str, value: Any, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{where} is {value!r}; choose from {', '.join(choices)}")
