"""`to_json` and `from_json`, for the values that have them in TTNN. Code makes cache keys of them."""

from __future__ import annotations

import inspect
import json
from enum import Enum
from typing import Any

from meshtwin import spec

_MATMULS = [getattr(spec, name) for name in spec.__all__ if name.startswith("MatmulMultiCore")]
_KINDS: list[Any] = [spec.CoreCoord, spec.CoreRange, spec.CoreRangeSet, spec.ShardSpec, spec.MemoryConfig, *_MATMULS]
# The values that these fields hold, unless they are plain.
_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("start", "end", "compute_with_storage_grid_size"), spec.CoreCoord),
    **dict.fromkeys(("grid", "hop_cores", "allowed_worker_cores"), spec.CoreRangeSet),
    "orientation": spec.ShardOrientation,
    "memory_layout": spec.TensorMemoryLayout,
    "buffer_type": spec.BufferType,
    "shard_spec": spec.ShardSpec,
    "fused_activation": spec.UnaryWithParam,
    "op_type": spec.UnaryOpType,
}
_NAMES = {
    spec.CoreCoord: ("x", "y"),
    spec.CoreRange: ("start", "end"),
    spec.ShardSpec: ("grid", "shape", "orientation"),
    spec.MemoryConfig: ("memory_layout", "buffer_type", "shard_spec"),
    spec.UnaryWithParam: ("op_type", "params"),
    **{kind: tuple(inspect.signature(kind).parameters) for kind in _MATMULS},
}


def _plain(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, spec.CoreRangeSet):
        return list(map(_plain, value.ranges()))
    if getattr(value, "nd_shard_spec", None) is not None and value.shard_spec is None:
        raise NotImplementedError("to_json of an NdShardSpec is not implemented; use repr")
    return {name: _plain(getattr(value, name)) for name in _NAMES[type(value)]} if type(value) in _NAMES else value


def _restored(kind: Any, plain: Any) -> Any:
    if kind is None or plain is None:
        return plain
    if kind is spec.CoreRangeSet:
        return kind([_restored(spec.CoreRange, each) for each in plain])
    if issubclass(kind, Enum):
        return kind(plain)
    fields = {name: _restored(_FIELDS.get(name), plain[name]) for name in _NAMES[kind] if name in plain}
    if kind is spec.UnaryWithParam:
        return kind(fields["op_type"], *fields["params"])
    return kind(**fields) if kind in _MATMULS else kind(*fields.values())


def attach() -> None:
    for kind in _KINDS:
        kind.to_json = lambda self: json.dumps(_plain(self), separators=(",", ":"), sort_keys=True)
        kind.from_json = classmethod(lambda cls, json_string: _restored(cls, json.loads(json_string)))
