"""All that the layers know of a chip. TTNN is asked wherever it has an answer; the grid comes from the mesh."""

from __future__ import annotations

from meshtwin.nn.target import ttnn

TILE = ttnn.TILE_SIZE
WIDE_REGISTER_TILES = 4  # what the 32-bit register holds, and so the largest subblock of a matmul
# Circular buffers get about half of a core's L1, which leaves the rest to the caller's tensors.
CIRCULAR_BUFFER_BYTES = 700_000
# A default of Tenstorrent's MLP, which follows from nothing that TTNN tells. Another value would give other bits.
_PREFILL_ROWS = {"WORMHOLE_B0": 1024, "BLACKHOLE": 512}


def tile_bytes(dtype: ttnn.DataType) -> int:
    return ttnn.Tile([TILE, TILE]).get_tile_size(dtype)


def prefill_rows(mesh: ttnn.MeshDevice) -> int:
    """The most rows that Tenstorrent's MLP multiplies in one piece."""
    return _PREFILL_ROWS[mesh.arch().name]
