"""The table that `layer_norm` asks for with `use_welford`."""

from __future__ import annotations

import torch

from meshtwin.host.upload import from_torch
from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.tensor import Tensor
from meshtwin.spec import (
    BufferType,
    CoreRangeSet,
    DataType,
    Layout,
    MemoryConfig,
    ShardOrientation,
    ShardSpec,
    TensorMemoryLayout,
)
from meshtwin.spec.value import integer


def create_layer_norm_reciprocals(device: MeshDevice, core_range_set: CoreRangeSet, width: int) -> Tensor:
    """1 / 1 to 1 / `width` in float32, as a row in the L1 of each of these cores."""
    shards = ShardSpec(core_range_set, (1, integer("width", width, low=1)), ShardOrientation.ROW_MAJOR)
    memory = MemoryConfig(TensorMemoryLayout.HEIGHT_SHARDED, BufferType.L1, shards)
    rows = torch.arange(1, width + 1, dtype=torch.float64).reciprocal().float().repeat(shards.num_cores(), 1)
    return from_torch(rows, DataType.FLOAT32, layout=Layout.ROW_MAJOR, device=device, memory_config=memory)
