"""The rotary embedding: tables of angles on the mesh, and the turn that they give to q and k."""

from __future__ import annotations

from typing import NamedTuple

import torch

from meshtwin.nn.chip import TILE
from meshtwin.nn.layer import Layer, check_count, find_mesh
from meshtwin.nn.lazy_weight import grow, round_up
from meshtwin.nn.sharding import free
from meshtwin.nn.target import ttnn

MAX_HEAD_DIM = 256  # of TTNN's rotary embedding


class Angles(NamedTuple):
    cos: ttnn.Tensor
    sin: ttnn.Tensor
    quarter_turn: ttnn.Tensor  # the matrix that maps each pair of columns (a, b) to (-b, a)


class Rotary(Layer):
    """Turns pair i of a head's columns by position * frequencies[i], and scales it by `scale`.

    Columns beyond the last pair stay as they are. There are tables for the first `context` positions.
    """

    def __init__(
        self,
        frequencies: torch.Tensor,
        head_dim: int,
        context: int,
        *,
        scale: float = 1.0,
        mesh_device: ttnn.MeshDevice | None = None,
    ) -> None:
        check_count("head_dim", head_dim, 2, MAX_HEAD_DIM)
        check_count("context", context)
        if not isinstance(frequencies, torch.Tensor) or frequencies.ndim != 1 or 2 * len(frequencies) > head_dim:
            raise ValueError(f"frequencies must be a torch vector of at most head_dim / 2 = {head_dim // 2} values")
        self.mesh_device = mesh = find_mesh(mesh_device)
        self.head_dim, self.rotary_dim, self.context = head_dim, 2 * len(frequencies), context
        self._width = round_up(head_dim, TILE)
        positions = torch.arange(context, dtype=torch.float64, device=frequencies.device)
        angles = torch.outer(positions, frequencies.double()).repeat_interleave(2, dim=1)
        self._tables = [
            ttnn.from_torch(table.float(), ttnn.bfloat16, layout=ttnn.ROW_MAJOR_LAYOUT, device=mesh)
            for table in (grow(scale * angles.cos(), [self._width], 1.0), grow(scale * angles.sin(), [self._width]))
        ]
        turn = torch.block_diag(*[torch.tensor([[0, 1], [-1, 0]]).float()] * (TILE // 2))
        self._quarter_turn = ttnn.from_torch(turn[None, None], ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=mesh)

    def forward(self, x: ttnn.Tensor, angles: Angles) -> ttnn.Tensor:
        """`x` is [1, heads, rows, width], or with one user on each core, [1, users, heads, width]."""
        return ttnn.experimental.rotary_embedding_llama(x, *angles, is_decode_mode=x.is_sharded())

    def by_row(self, positions: ttnn.Tensor) -> Angles:
        """For a prefill, from row-major uint32 [1, rows]."""
        cos, sin = (ttnn.unsqueeze_to_4D(each) for each in self._look_up(positions))
        return Angles(cos, sin, self._quarter_turn)

    def by_user(self, positions: ttnn.Tensor) -> Angles:
        """For a decode, from row-major uint32 [1, users]."""
        users = positions.shape[-1]
        memory = per_user(self.mesh_device, users, TILE, self._width)
        cos, sin = (
            ttnn.to_memory_config(ttnn.reshape(each, [1, users, 1, self._width]), memory)
            for each in self._look_up(positions)
        )
        turns = ttnn.repeat(self._quarter_turn, [1, 1, users, 1])
        return Angles(cos, sin, ttnn.to_memory_config(turns, per_user(self.mesh_device, users, TILE, TILE)))

    def deallocate(self) -> None:
        """Free the tables for good."""
        free(*self._tables, self._quarter_turn)

    def _look_up(self, positions: ttnn.Tensor) -> list[ttnn.Tensor]:
        return [ttnn.embedding(positions, table, layout=ttnn.TILE_LAYOUT) for table in self._tables]


def per_user(mesh: ttnn.MeshDevice, users: int, height: int, width: int) -> ttnn.MemoryConfig:
    """One shard on each of the first cores, row by row."""
    cores = ttnn.num_cores_to_corerangeset(users, mesh.compute_with_storage_grid_size(), row_wise=True)
    shards = ttnn.ShardSpec(cores, [height, width], ttnn.ShardOrientation.ROW_MAJOR)
    return ttnn.MemoryConfig(ttnn.TensorMemoryLayout.HEIGHT_SHARDED, ttnn.BufferType.L1, shards)
