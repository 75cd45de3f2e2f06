"""The TensorSpec that users make and see. Rules work on its base class, whose shapes are tuples."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, cast

from meshtwin.spec import tensor
from meshtwin.spec.enums import Layout
from meshtwin.spec.shapes import Shape


class TensorSpec(tensor.TensorSpec):
    """The shape, dtype, layout, memory config and tile of one device's part of a tensor.

    It takes TTNN's forms, `(shape, dtype, layout, buffer_type)`, `(shape, dtype, layout, memory_layout, shard_spec,
    buffer_type)` and `(shape, dtype, layout, nd_shard_spec, buffer_type)`, and also
    a whole `MemoryConfig` after the layout.
    """

    shape: Shape  # type: ignore[assignment]
    padded_shape: Shape  # type: ignore[assignment]

    def _freeze(self, **fields: Any) -> None:
        shards, nd = fields["memory_config"].shard_spec, fields["memory_config"].nd_shard_spec
        step = shards.shape[1] if shards else nd.shard_shape[-1] if nd else 0
        if step and fields["layout"] is Layout.ROW_MAJOR:  # TTNN counts the last shard's spare columns
            *leading, width = fields["padded_shape"]
            fields["padded_shape"] = *leading, width + -width % step
        super()._freeze(**fields | {name: Shape(fields[name]) for name in ("shape", "padded_shape")})

    def replace(self, **changes: Any) -> TensorSpec:
        """A copy with another shape, dtype, layout, memory_config or tile."""
        return public(super().replace(**changes))


def internal(spec: tensor.TensorSpec) -> tensor.TensorSpec:
    """A user's spec, for the rules."""
    return tensor.TensorSpec.replace(spec)


@lru_cache(maxsize=4096)
def public(spec: tensor.TensorSpec) -> TensorSpec:
    """The same spec, for a user."""
    shown = TensorSpec(spec.shape, spec.dtype, spec.layout, spec.memory_config, tile=spec.tile)
    return shown if spec.arrangement is None else cast(TensorSpec, shown.padded_to(spec.padded_shape, spec.arrangement))
