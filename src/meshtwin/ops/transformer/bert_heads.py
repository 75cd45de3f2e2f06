"""BERT's join of heads. It is not a declared op, because those have examples that Wormhole accepts."""

from __future__ import annotations

from meshtwin.ops.data_movement.conversion import copy
from meshtwin.ops.transformer.heads import nlp_concat_heads
from meshtwin.runtime.mesh import open_mesh
from meshtwin.runtime.queues import on_a_queue
from meshtwin.runtime.tensor import Tensor, allocated
from meshtwin.spec import TILE_SIZE, CoreCoord, DataType, MemoryConfig, Refusal
from meshtwin.spec.cores import core_coord

_HEADS, _BATCHES = [16, 384, 64], range(7, 10)


@on_a_queue
def concatenate_heads(
    input_tensor: Tensor,
    compute_with_storage_grid_size: CoreCoord,
    *,
    memory_config: MemoryConfig | None = None,
    output_tensor: Tensor | None = None,
) -> Tensor:
    """BERT's `nlp_concat_heads`, of a [7 to 9, 16, 384, 64]. It needs 12 columns of cores, so Wormhole refuses it."""
    x = allocated("input_tensor", input_tensor)
    asked = core_coord("compute_with_storage_grid_size", compute_with_storage_grid_size)
    shape, grid = list(x.padded_shape), open_mesh("input_tensor", x.mesh).compute_with_storage_grid_size()
    if shape[1:] != _HEADS or shape[0] not in _BATCHES or x.dtype not in (DataType.BFLOAT16, DataType.BFLOAT8_B):
        raise Refusal(
            f"input_tensor is {shape} of {x.dtype}; give 7 to 9 times {_HEADS} of bfloat16 or bfloat8_b, or use "
            "nlp_concat_heads"
        )
    across = shape[2] // TILE_SIZE
    if max(across, asked.x) > grid.x or max(shape[0], asked.y) > grid.y:
        raise Refusal(
            f"concatenate_heads takes {across}x{shape[0]} cores, compute_with_storage_grid_size is {asked.x}x"
            f"{asked.y}, and the device has {grid.x}x{grid.y}; use nlp_concat_heads"
        )
    result = nlp_concat_heads(x, memory_config=memory_config)
    return result if output_tensor is None else copy(result, output_tensor)
