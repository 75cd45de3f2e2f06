"""`to_json` and `from_json`, for the values that have them in TTNN. Code makes cache keys of them."""

from __future__ import annotations

import inspect
import json
from enum import Enum
from typing import Any

from meshtwin import spec

_MATMULS = [getattr(spec, name) for name in spec.__all__ if name.startswith("MatmulMultiCore")]
_KINDS: list[Any] = [spec.CoreCoord, spec.CoreRange, spec.CoreRangeSet, spec.ShardSpec, spec.MemoryConfig, *_MATMULS]
_KINDS.append(spec.NdShardSpec)
# The values that these fields hold, unless they are plain.
_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("start", "end", "compute_with_storage_grid_size"), spec.CoreCoord),
    **dict.fromkeys(("grid", "hop_cores", "allowed_worker_cores"), spec.CoreRangeSet),
    "orientation": spec.ShardOrientation,
    "memory_layout": spec.TensorMemoryLayout,
    "buffer_type": spec.BufferType,
    "shard_spec": spec.ShardSpec,
    "nd_shard_spec": spec.NdShardSpec,
    "shard_distribution_strategy": spec.ShardDistributionStrategy,
    "fused_activation": spec.UnaryWithParam,
}
_MEMORY_FLAGS = {"created_with_nd_shard_spec": False, "per_core_allocation": False}
_NAMES = {
    spec.CoreCoord: ("x", "y"),
    spec.CoreRange: ("start", "end"),
    spec.ShardSpec: ("grid", "shape", "orientation"),
    spec.NdShardSpec: ("shard_shape", "grid", "orientation", "shard_distribution_strategy"),
    spec.MemoryConfig: ("memory_layout", "buffer_type", "shard_spec"),
    **{kind: tuple(inspect.signature(kind).parameters) for kind in _MATMULS},
}


def _plain(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, spec.CoreRangeSet):
        return list(map(_plain, value.ranges()))
    if isinstance(value, spec.Shape):
        return list(value)
    if isinstance(value, spec.UnaryWithParam):
        return {"op_type": value.op_type.value, "param": value.params}
    if type(value) not in _NAMES:
        return value
    fields = {name: _plain(getattr(value, name)) for name in _NAMES[type(value)]}
    if isinstance(value, spec.MemoryConfig) and value.nd_shard_spec is not None:
        del fields["shard_spec"]
        return (
            fields | _MEMORY_FLAGS | {"created_with_nd_shard_spec": True, "nd_shard_spec": _plain(value.nd_shard_spec)}
        )
    if isinstance(value, spec.MemoryConfig):
        return {name: each for name, each in fields.items() if each is not None} | _MEMORY_FLAGS
    return fields


def _renumbered(kind: Any, plain: Any) -> Any:
    """Release 0.2.0 wrote a member's place in its enumeration. Its text is told from TTNN's by the keys."""
    if kind is spec.UnaryWithParam and "params" in plain:
        return {"op_type": list(spec.UnaryOpType)[plain["op_type"]].value, "param": plain["params"]}
    if kind is spec.MemoryConfig and not _MEMORY_FLAGS.keys() & plain.keys():
        return plain | {name: list(_FIELDS[name])[plain[name]].value for name in ("memory_layout", "buffer_type")}
    return plain


def _restored(kind: Any, plain: Any) -> Any:
    if kind is None or plain is None:
        return plain
    if kind is spec.CoreRangeSet:
        return kind([_restored(spec.CoreRange, each) for each in plain])
    if issubclass(kind, Enum):
        return kind(plain)
    plain = _renumbered(kind, plain)
    if kind is spec.UnaryWithParam:
        return kind(spec.UnaryOpType(plain["op_type"]), *plain["param"])
    if plain.get("created_with_nd_shard_spec") and not plain.get("per_core_allocation"):
        return kind(*(_restored(_FIELDS[name], plain[name]) for name in ("buffer_type", "nd_shard_spec")))
    for name in _MEMORY_FLAGS:
        if plain.get(name):
            raise NotImplementedError(f"from_json of a memory config with {name} is not implemented; construct it")
    fields = {name: _restored(_FIELDS.get(name), plain[name]) for name in _NAMES[kind] if name in plain}
    return kind(**fields) if kind in _MATMULS else kind(*fields.values())


def to_json(self: Any) -> str:
    """The value as JSON text, with TTNN's keys and its numbers for enumerations."""
    return json.dumps(_plain(self), separators=(",", ":"), sort_keys=True)


def from_json(cls: Any, json_string: str) -> Any:
    """The value that `to_json` wrote this text for."""
    return _restored(cls, json.loads(json_string))


def attach() -> None:
    for kind in _KINDS:
        kind.to_json, kind.from_json = to_json, classmethod(from_json)
