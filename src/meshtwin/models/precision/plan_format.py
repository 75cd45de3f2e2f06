"""The JSON of a plan, in each of its versions."""

from __future__ import annotations

import difflib
import json
from collections import Counter
from collections.abc import Collection
from typing import Any

from meshtwin.models.precision.presets import BYTES_PER_WEIGHT, PHASES, AttentionPrecision, LayerPrecision

MAX_BYTES = 2**20  # a thousand layers take two fifths of this
_FORMAT = "meshtwin-plan"
_VERSIONS = (1, 2)
_CHIPS = ("wormhole_b0", "blackhole", None)
_MEANT_BY_VERSION_1 = {"chip": "wormhole_b0", "on_mesh": "mlp"}
_LAYER_KEYS = {"all": (*AttentionPrecision._fields, *LayerPrecision._fields), "mlp": LayerPrecision._fields}
_SEARCH_KEYS = ("mesh", "max_kl", "search_kl", "search_tokens", "context", "machine", "cache_tokens")


def write(fields: dict[str, Any], layers: list[dict[str, Any]]) -> str:
    """One layer to a line, to be read and edited by hand."""
    head = {"format": _FORMAT, "version": _VERSIONS[-1], **fields}
    lines = "".join(f'  "{key}": {json.dumps(value)},\n' for key, value in head.items())
    rows = ",\n".join(f"    {json.dumps(layer)}" for layer in layers)
    return f'{{\n{lines}  "layers": [\n{rows}\n  ]\n}}\n'


def read(data: bytes) -> dict[str, Any]:
    """The checked document, with the keys of the latest version."""
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES} bytes, so it is not a plan")
    try:
        document = json.loads(data, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"it is not JSON in UTF-8 ({error})") from error
    document = _checked_top(document)
    _check_keys("search", document.get("search", {}), (), _SEARCH_KEYS)
    _check_identity(document["model"])
    layers, count = document["layers"], document["model"]["layers"]
    if not isinstance(layers, list) or len(layers) != count:
        found = f"{len(layers)} entries" if isinstance(layers, list) else "no list"
        raise ValueError(f"layers holds {found}, and the model has {count} layers")
    for index, layer in enumerate(layers):
        _check_keys(f"layers[{index}]", layer, _LAYER_KEYS[document["on_mesh"]])
        for name, setting in layer.items():
            _check_setting(f"layers[{index}].{name}", setting)
    if "head" in document:
        _check_setting("head", document["head"])
    return document


def _checked_top(document: Any) -> dict[str, Any]:
    # A later version may have other keys, so its number is the first thing to report.
    version = document.get("version", _VERSIONS[-1]) if isinstance(document, dict) else _VERSIONS[-1]
    if version not in _VERSIONS:
        raise ValueError(f"it has version {version!r}, and this meshtwin reads only the numbers 1 and 2")
    keys = "format", "version", "model", "layers"
    if version == 1:
        _check_keys("the top level of version 1", document, keys, ("search",))
        document |= _MEANT_BY_VERSION_1
    _check_keys("the top level", document, (*keys, "chip", "on_mesh"), ("search", "head"))
    _check_choice("format", document["format"], (_FORMAT,))
    _check_choice("chip", document["chip"], _CHIPS)
    _check_choice("on_mesh", document["on_mesh"], tuple(_LAYER_KEYS))
    if ("head" in document) != (document["on_mesh"] == "all"):
        raise ValueError(f"on_mesh is {document['on_mesh']!r}; the key 'head' is needed with 'all', and only then")
    return document


def _check_identity(fields: Any) -> None:
    _check_keys("model", fields, ("name", "layers", "dim", "hidden_dim"), ("fingerprint",))
    for key in ("layers", "dim", "hidden_dim"):
        if type(fields[key]) is not int:
            raise ValueError(f"model.{key} is {fields[key]!r}, and must be a whole number")


def _check_setting(where: str, fields: Any) -> None:
    _check_keys(where, fields, ("dtype", "fidelity"))
    _check_choice(f"{where}.dtype", fields["dtype"], tuple(BYTES_PER_WEIGHT))
    _check_choice(f"{where}.fidelity", fields["fidelity"], tuple(PHASES))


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


def _check_choice(where: str, value: Any, choices: tuple[str | None, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{where} is {value!r}; choose from {', '.join(each or 'null' for each in choices)}")
