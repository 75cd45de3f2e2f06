"""Writes to a KV cache."""

from __future__ import annotations

import itertools
import math
from collections.abc import Set

from meshtwin.rules.index_copies import check_copies, copies
from meshtwin.rules.memory import WIDTH
from meshtwin.rules.operands import (
    ANY_FLOAT,
    NO_BF4,
    PLAIN_FLOATS,
    Named,
    check_dtype,
    check_form,
    check_interleaved,
    check_tiles,
    per_user_shards,
)
from meshtwin.spec import TILE_SIZE, BufferType, DataType, Layout, MeshCoordinate, MeshShape, Refusal, ShardOrientation
from meshtwin.spec.dtypes import whole_tiles


def check_fill(cache: Named, x: Named, user: int, start: int) -> None:
    _check_plain(cache, x)
    check_dtype(x, [cache.dtype])
    check_user("batch_idx", user, cache)
    if start % TILE_SIZE:
        raise Refusal(f"update_idx is {start}; a fill copies whole tiles, so use a multiple of {TILE_SIZE}")
    if start + x.spec.padded_shape[2] > cache.spec.padded_shape[2]:
        raise Refusal(
            f"the {x.shape[2]} rows of {x.name}, from update_idx {start} on, run past the {cache.shape[2]} of "
            f"{cache.name}; allocate a longer cache"
        )


def check_update(cache: Named, x: Named, offset: int) -> None:
    _check_plain(cache, x)
    users = cache.shape[0]
    if whole_tiles(users) != x.spec.padded_shape[2]:
        raise Refusal(f"{x.name} is {list(x.shape)}; give it a row for each of the {users} users of {cache.name}")
    if offset and offset + users > TILE_SIZE:
        raise Refusal(f"batch_offset is {offset}; with {users} users, use at most {max(TILE_SIZE - users, 0)}")


def check_paged_fill(cache: Named, x: Named, pages: Named, users: Named | None, modulo: int | None) -> None:
    _check_cache(cache, pages)
    check_tiles(x, "1, H, S, D" if users is None else "B, H, S, D", [cache.dtype])
    check_interleaved(x)
    (_, heads, rows, width), (_, own_heads, page, own_width) = x.spec.padded_shape, cache.spec.padded_shape
    if heads != own_heads and heads * width == own_heads * own_width:
        raise NotImplementedError(f"{x.name} with other heads than {cache.name} is not implemented; reshape it")
    _check_heads(cache, x)
    if users is not None:
        check_integers(users, DataType.INT32, DataType.UINT32)
        if math.prod(users.shape) != x.shape[0] or (1, *users.shape)[-1] != x.shape[0]:
            raise Refusal(
                f"{users.name} is {list(users.shape)}; give it one row of {x.shape[0]}, as {x.name} has users"
            )
    if modulo is not None:
        _check_modulo(modulo, cache, pages.shape[1])
    elif rows > pages.shape[1] * page:
        raise Refusal(
            f"{x.name} pads to {rows} rows, and {pages.name} gives a user {pages.shape[1]} pages of {page}; give more"
        )


def check_length(length: Named, modulo: int | None) -> None:
    if modulo is None:
        raise Refusal(f"{length.name} needs a cache_position_modulo; give one, or slice the input")
    check_integers(length, DataType.INT32, DataType.UINT32)
    if math.prod(length.shape) != 1 or length.memory_config.buffer_type is not BufferType.DRAM:
        raise Refusal(f"{length.name} is {length.spec}; give it one integer, in DRAM")


def _check_modulo(modulo: int, cache: Named, most_pages: int) -> None:
    page = cache.spec.padded_shape[2]
    if modulo % page or not 0 < modulo <= page * most_pages:
        raise Refusal(
            f"cache_position_modulo is {modulo}; it needs a page_table, and must be a whole number of pages of "
            f"{page} that both the table and {cache.name} have room for"
        )


def ragged_pages(cache: Named, pages: Named | None) -> list[str]:
    rows, padded = cache.shape[2], cache.spec.padded_shape[2]
    if pages is None or rows == padded:
        return []
    return [
        f"the pages of {cache.name} have {rows} rows, but the chip counts {padded} positions to a page, and those "
        f"that fall in the padding are lost. Use pages of a multiple of {TILE_SIZE} rows"
    ]


def check_paged_update(
    cache: Named, x: Named, pages: Named | None, modulo: int | None, is_shared: bool, fused: Layout | None
) -> None:
    """`fused` is the layout of the fused op's inputs. Only that op takes rows, and sharded indices."""
    is_sharded = fused is not None and pages is not None and pages.memory_config.is_sharded()
    _check_cache(cache, pages, is_sharded)
    check_form(x, "1, B, 8, 128" if fused is Layout.ROW_MAJOR else "1, B, H, D", PLAIN_FLOATS, fused or Layout.TILE)
    if per_user_shards(x).orientation is not ShardOrientation.ROW_MAJOR:
        raise Refusal(f"{x.name} is in {x.memory_config}; use ShardOrientation.ROW_MAJOR")
    _, users, heads, width = x.spec.padded_shape
    if width != cache.spec.padded_shape[3] or heads < cache.shape[1]:
        raise Refusal(f"{x.name} is {list(x.shape)}; give it the heads of {cache.name}, {list(cache.shape)}")
    if pages is not None and is_sharded:
        check_copies(pages.name, pages.spec, DataType.UINT16, users)
    if is_shared and (pages is not None or cache.shape[0] != 1):
        raise Refusal(f"share_cache takes a [1, H, S, D] without a page_table, and {cache.name} is {list(cache.shape)}")
    if not is_shared and (owner := pages or cache).shape[0] != users * copies(owner.spec):
        raise Refusal(f"{owner.name} is {list(owner.shape)}; give its dim 0 the {users} users of {x.name}")
    if modulo is not None:
        _check_modulo(modulo, cache, 0 if pages is None else min(pages.shape[1], cache.shape[0]))
    elif pages is not None and pages.shape[1] > cache.shape[0]:
        raise Refusal(f"{pages.name} gives a user {pages.shape[1]} pages; use at most the cache's {cache.shape[0]}")


def check_positions(
    listed: tuple[int, ...], tensor: Named | None, pages: Named | None, users: int, may_be_sharded: bool
) -> None:
    if bool(listed) == (tensor is not None):
        raise Refusal("give the positions either in update_idxs or in update_idxs_tensor")
    if tensor is None and pages is not None:
        raise Refusal("page_table does not go with a list of positions; pass update_idxs_tensor")
    name, shape = ("update_idxs", [len(listed)]) if tensor is None else (tensor.name, list(tensor.shape))
    if tensor is not None and may_be_sharded and tensor.memory_config.is_sharded():
        check_copies(name, tensor.spec, DataType.INT32, rows=1)
        shape = shape[1:]
    elif tensor is not None:
        check_integers(tensor, DataType.INT32)
        if tensor.memory_config.buffer_type is not BufferType.DRAM:
            raise Refusal(f"{tensor.name} is in {tensor.memory_config}; move it to DRAM")
    if (shape or [1]) != [users]:  # a tensor of rank 0 serves one user
        raise Refusal(f"{name} gives positions of the shape {shape}; give one position to each of the {users} users")


def check_user(name: str, user: int, of: Named) -> None:
    if not 0 <= user < of.shape[0]:
        raise Refusal(no_user(name, user, of.name, of.shape[0]))


def check_position(name: str, position: int, length: int) -> None:
    if not 0 <= position < length:
        raise Refusal(no_position(name, position, length))


def no_user(name: str, user: object, of: str, users: int) -> str:
    return f"{name} names user {user}, but {of} has {users}; use 0 to {users - 1}"


def no_position(name: str, position: object, length: int) -> str:
    return (
        f"{name} names position {position}, but a user has room for {length}, so the chip would overwrite other "
        f"memory; use 0 to {length - 1}, or give each user more room"
    )


def no_page(user: str, cache: str, pages: int) -> str:
    return (
        f"page_table sends {user} to page {{value}}, but {cache} has {pages}, so the chip would overwrite other "
        f"memory; use 0 to {pages - 1}"
    )


def check_integers(x: Named, *dtypes: DataType) -> None:
    check_dtype(x, dtypes)
    if x.layout is not Layout.ROW_MAJOR:
        raise Refusal(f"{x.name} is {x.layout}; make it with layout=ROW_MAJOR_LAYOUT")
    if x.memory_config.is_sharded():
        raise NotImplementedError(f"a sharded {x.name} is not implemented; put it in DRAM_MEMORY_CONFIG")


def _check_cache(cache: Named, pages: Named | None, has_copies: bool = False) -> None:
    check_tiles(cache, "B, H, S, D" if pages is None else "pages, H, P, D", ANY_FLOAT)
    check_interleaved(cache)
    if pages is None:
        return
    if not has_copies:
        check_integers(pages, DataType.INT32)
    if len(pages.shape) != 2:
        raise Refusal(f"{pages.name} is {list(pages.shape)}; give it the shape [users, pages of each]")


def _check_plain(cache: Named, x: Named) -> None:
    _check_cache(cache, None)
    check_dtype(cache, NO_BF4)
    check_tiles(x, "1, H, S, D", NO_BF4)
    _check_heads(cache, x)
    if x.memory_config.memory_layout is WIDTH:
        raise Refusal(f"{x.name} is in {x.memory_config}; interleave it, or shard it by HEIGHT")


def _check_heads(cache: Named, x: Named) -> None:
    if x.spec.padded_shape[1::2] != cache.spec.padded_shape[1::2]:
        raise Refusal(f"{x.name} is {list(x.shape)} and {cache.name} is {list(cache.shape)}; make dims 1 and 3 equal")


def chosen_devices(coordinates: Set[MeshCoordinate] | None, mesh: MeshShape) -> tuple[int, ...] | None:
    """1 for each device that `mesh_coords` names, and 0 for the others."""
    if coordinates is None:
        return None
    places, named = [*itertools.product(*map(range, mesh))], {tuple(each) for each in coordinates}
    if outside := named.difference(places):
        raise Refusal(f"mesh_coords has {list(min(outside))}; give coordinates of the {mesh[0]}x{mesh[1]} mesh")
    return tuple(int(each in named) for each in places)
