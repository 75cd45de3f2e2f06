"""The program configs of the norms: one class for an interleaved input, and one for a sharded input."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from meshtwin.spec.configs import Config
from meshtwin.spec.cores import CoreCoord


@dataclass(kw_only=True, eq=False)
class LayerNormDefaultProgramConfig(Config):
    legacy_reduction: bool = False
    legacy_rsqrt: bool = False
    use_welford: bool = False


@dataclass(kw_only=True, eq=False)
class LayerNormShardedMultiCoreProgramConfig(Config):
    compute_with_storage_grid_size: CoreCoord | tuple[int, int]
    subblock_w: int
    block_h: int
    block_w: int
    inplace: bool
    legacy_reduction: bool = False
    legacy_rsqrt: bool = False
    use_welford: bool = False


NormConfig: TypeAlias = LayerNormDefaultProgramConfig | LayerNormShardedMultiCoreProgramConfig
