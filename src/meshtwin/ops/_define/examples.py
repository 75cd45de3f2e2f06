"""The operands of these ops' examples."""

from __future__ import annotations

from typing import Any

from meshtwin.ops._define.declaration import Like
from meshtwin.rules.memory import HEIGHT, WIDTH
from meshtwin.rules.shard_cores import on_cores
from meshtwin.spec import TILE_SIZE, DataType, Layout


def per_user(users: int, heads: int, width: int, first_core: int = 0) -> Like:
    cores = [(first_core + user, 0) for user in range(users)]
    return Like((1, users, heads, width), memory_config=on_cores(HEIGHT, cores, heads, width))


def tile_per_user(users: int) -> Like:
    return per_user(users, TILE_SIZE, TILE_SIZE)._replace(shape=(1, 1, users * TILE_SIZE, TILE_SIZE))


def in_columns(width: int, cores: int, first_row: int = 0, rows: int = TILE_SIZE, **like: Any) -> Like:
    """A matrix in WIDTH shards, on rows of four cores."""
    places = [(core % 4, first_row + core // 4) for core in range(cores)]
    return Like((1, 1, rows, width), memory_config=on_cores(WIDTH, places, rows, width // cores), **like)


def indices(*shape: int, below: int, dtype: DataType = DataType.INT32) -> Like:
    return Like(shape, 0, below, dtype, Layout.ROW_MAJOR)
