"""The program configs of the norms: one class for an interleaved input, and one for a sharded input."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from meshtwin.spec.configs import Config
from meshtwin.spec.cores import CoreCoord


@dataclass(kw_only=True, eq=False)
class LayerNormDefaultProgramConfig(Config):
    """How a norm of an interleaved tensor takes its sums and its square root."""

    legacy_reduction: bool = False
    legacy_rsqrt: bool = False
    use_welford: bool = False


@dataclass(kw_only=True, eq=False)
class LayerNormShardedMultiCoreProgramConfig(Config):
    """A norm of a sharded tensor. `block_h` and `block_w` are one shard's size in tiles."""

    compute_with_storage_grid_size: CoreCoord | tuple[int, int]
    subblock_w: int
    block_h: int
    block_w: int
    inplace: bool
    legacy_reduction: bool = False
    legacy_rsqrt: bool = False
    use_welford: bool = False


NormConfig: TypeAlias = LayerNormDefaultProgramConfig | LayerNormShardedMultiCoreProgramConfig
