"""KV caches, plain and paged. Each op writes into the cache and returns it."""

from __future__ import annotations

from collections.abc import Sequence, Set
from typing import Any

import torch

from meshtwin.ops._define import arguments
from meshtwin.ops._define.declaration import Like, Rows, example, op
from meshtwin.ops._define.examples import indices, per_user
from meshtwin.ops.kv_cache import rules
from meshtwin.ops.kv_cache.cache_writes import SKIP, Fill, Update, cache_call
from meshtwin.rules.index_copies import missing_copies
from meshtwin.rules.operands import check_disjoint, height_shards
from meshtwin.rules.shard_cores import cores_in_order
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand, present
from meshtwin.spec import DataType, MeshCoordinate, Refusal, WormholeComputeKernelConfig
from meshtwin.spec.dtypes import ceil_div, whole_tiles
from meshtwin.spec.value import integer, integers

_CACHE, _PAGES = Like((3, 2, 64, 64), dtype=DataType.BFLOAT16), Like((5, 2, 64, 64), dtype=DataType.BFLOAT8_B)
_EXPERIMENTAL: dict[str, Any] = {"verified": "heads, heads_more", "within": "experimental"}


def _rows(cache: torch.Tensor, blocks: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """The numbers of these rows of these blocks, in each head in turn."""
    return ((blocks * cache.shape[1] + torch.arange(cache.shape[1])[:, None]) * cache.shape[2] + rows).flatten()


def _filled(cache: torch.Tensor, x: torch.Tensor, pages: torch.Tensor, positions: torch.Tensor) -> Rows:
    """`pages` has a row for each of the input's users, and `positions` an entry for each of its padded rows."""
    height, page = cache.shape[2], whole_tiles(cache.shape[2])
    blocks, rows = pages[:, positions // page], positions % page
    is_written, is_own = (blocks != SKIP) & (positions != SKIP) & (rows < height), torch.arange(len(rows)) < x.shape[2]
    own, padding = (
        torch.cat([_rows(cache, user[taken], rows[taken]) for user, taken in zip(blocks, chosen, strict=True)])
        for chosen in (is_written & is_own, is_written & ~is_own)
    )
    values = torch.cat([user[:, taken[: x.shape[2]]].flatten(0, 1) for user, taken in zip(x, is_written, strict=True)])
    return Rows(cache, own, values, padding)


def _ideal_fill(cache: torch.Tensor, x: torch.Tensor, user: int, update_idx: int = 0) -> Rows:
    return _filled(cache, x, torch.tensor([[user]]), update_idx + torch.arange(whole_tiles(x.shape[2])))


def _ideal_paged_fill(
    cache: torch.Tensor,
    x: torch.Tensor,
    pages: torch.Tensor,
    batch_idx: int = 0,
    batch_idx_tensor: Any = None,
    cache_position_modulo: int | None = None,
    valid_seq_len_tensor: Any = None,
) -> Rows:
    users = [batch_idx] if batch_idx_tensor is None else batch_idx_tensor.flatten().long()
    positions, page = torch.arange(end := whole_tiles(x.shape[2])), whole_tiles(cache.shape[2])
    if valid_seq_len_tensor is not None and (length := int(valid_seq_len_tensor)) > 0:
        end = min(ceil_div(length, page) * page, end)
    if modulo := cache_position_modulo:
        positions = torch.where((end - modulo <= positions) & (positions < end), positions % modulo, SKIP)
    return _filled(cache, x, pages.long()[users], positions)


@op(
    example(Like((3, 2, 96, 64)), Like((1, 2, 32, 64)), 1, update_idx=32),
    ideal=_ideal_fill,
    verified="heads",
)
def fill_cache(cache_tensor: Operand, input_tensor: Operand, batch_idx: int, *, update_idx: int = 0) -> Call:
    """Writes whole tiles of one user in place, so the input's padding rows overwrite the cache too."""
    cache, x = cache_tensor, input_tensor
    user, start = integer("batch_idx", batch_idx), integer("update_idx", update_idx)
    rules.check_fill(cache, x, user, start)
    return cache_call("fill_cache", [(cache, x)], Fill(), [user, start])


@op(
    example(Like((5, 2, 64, 64)), Like((1, 2, 64, 64)), indices(3, 1, below=5), batch_idx=2),
    example(
        *(Like((5, 2, 64, 64)), Like((1, 2, 200, 64)), indices(3, 1, below=5)),
        batch_idx_tensor=indices(1, below=3),
        cache_position_modulo=64,
        valid_seq_len_tensor=indices(1, below=200),
    ),
    ideal=_ideal_paged_fill,
    **_EXPERIMENTAL,
)
def paged_fill_cache(
    cache_tensor: Operand,
    input_tensor: Operand,
    page_table: Operand,
    *,
    batch_idx_tensor: Operand | None = None,
    batch_idx: int = 0,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    mesh_coords: Set[MeshCoordinate] | None = None,
    block_size: int | None = None,
    cache_position_modulo: int | None = None,
    valid_seq_len_tensor: Operand | None = None,
) -> Call:
    """Writes one user's prompt into a paged cache, in place: `fill_cache` from position 0, through the user's pages. A
    page numbered -1 is skipped. `batch_idx_tensor` names a user for each of the input's. With `cache_position_modulo`,
    only so many of the last rows stay, which end with the page that `valid_seq_len_tensor` reaches."""
    cache, x, length = cache_tensor, input_tensor, valid_seq_len_tensor
    user, modulo = integer("batch_idx", batch_idx), cache_position_modulo
    arguments.not_implemented(block_size=block_size)
    rules.check_paged_fill(cache, x, page_table, batch_idx_tensor, modulo)
    if batch_idx_tensor is None:
        rules.check_user("batch_idx", user, page_table)
    if length is not None:
        rules.check_length(length, modulo)
    fill, where = Fill(modulo, length is not None), batch_idx_tensor or [user, 0]
    return cache_call("paged_fill_cache", [(cache, x)], fill, where, page_table, length, only=mesh_coords)


def _updated(
    cache: torch.Tensor,
    x: torch.Tensor,
    update_idxs: Any = (),
    update_idxs_tensor: Any = None,
    page_table: Any = None,
    cache_position_modulo: int | None = None,
    share_cache: bool | None = None,
) -> Rows:
    positions = update_idxs if update_idxs_tensor is None else update_idxs_tensor.flatten().tolist()
    if cache_position_modulo:
        positions = [at if at == SKIP else at % cache_position_modulo for at in positions]
    (_, heads, height, width), page = cache.shape, whole_tiles(cache.shape[2])
    users = [n for n, at in enumerate(positions[: x.shape[1]]) if at != SKIP and at % page < height]
    if share_cache:
        users = sorted({positions[n]: n for n in users}.values())
    blocks = [n * (not share_cache) if page_table is None else int(page_table[n, positions[n] // page]) for n in users]
    places = zip(blocks, users, strict=True)
    rows = [(block * heads + head) * height + positions[n] % page for block, n in places for head in range(heads)]
    values = x[0, :, :heads] if len(users) == x.shape[1] else x[0, users, :heads]
    return Rows(cache, torch.tensor(rows, dtype=torch.int64), values.reshape(-1, width))


@op(
    example(_CACHE, Like((1, 2, 3, 64)), 37),
    ideal=lambda cache, x, position, batch_offset=0: _updated(
        cache, x.transpose(1, 2)[:, batch_offset:], [position] * len(cache)
    ),
    verified="heads, heads_more",
)
def update_cache(
    cache: Operand,
    input: Operand,
    update_idx: int,
    *,
    batch_offset: int = 0,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
) -> Call:
    """Writes one position of every user in place, from a [1, H, B, D]. It rounds as the packer does, not as
    `typecast`."""
    x = input
    position, offset = integer("update_idx", update_idx), integer("batch_offset", batch_offset)
    rules.check_update(cache, x, offset)
    rules.check_position("update_idx", position, cache.shape[2])
    update = Update(2, cache.shape[0], offset, _has_fp32_dest(compute_kernel_config))
    return cache_call("update_cache", [(cache, x)], update, [position] * update.users)


@op(
    example(_CACHE, per_user(3, 2, 64), update_idxs_tensor=indices(3, below=64)),
    example(_PAGES, per_user(1, 2, 64), update_idxs_tensor=indices(1, below=192), page_table=indices(1, 3, below=5)),
    example(Like((1, 2, 64, 64)), per_user(3, 2, 64), update_idxs=[40, 7, 40], share_cache=True),
    ideal=_updated,
    **_EXPERIMENTAL,
)
def paged_update_cache(
    cache_tensor: Operand,
    input_tensor: Operand,
    *,
    update_idxs: Sequence[int] = (),
    update_idxs_tensor: Operand | None = None,
    share_cache: bool | None = None,
    page_table: Operand | None = None,
    batch_offset: int = 0,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    mesh_coords: Set[MeshCoordinate] | None = None,
    block_size: int | None = None,
    num_kv_heads: int | None = None,
    cache_position_modulo: int | None = None,
) -> Call:
    """Writes one row for each user and head into a cache, in place, each user at its own position. Without a
    `page_table`, the cache is plain. It rounds as `update_cache` does.

    Args:
        cache_tensor: [pages, H, rows of a page, D], or if plain, [B, H, positions, D].
        input_tensor: [1, B, H, D], in HEIGHT shards with one user on each core.
        update_idxs: Each user's position, for a plain cache.
        update_idxs_tensor: The same as int32 rows in DRAM, where -1 skips the user.
        share_cache: Whether all users write into a plain cache of one user, in turn.
        page_table: Int32 rows of [B, pages of each].
        mesh_coords: The only devices that write, if not all.
        cache_position_modulo: The position, a multiple of a page's rows, at which a user's pages start again.

    Returns:
        The cache.

    Example:
        >>> cache = ttnn.zeros([1, 1, 64, 32], layout=ttnn.TILE_LAYOUT, device=device)
        >>> one_core = ttnn.create_sharded_memory_config((32, 32), ttnn.CoreGrid(y=1, x=1), ttnn.ShardStrategy.HEIGHT)
        >>> row = ttnn.ones([1, 1, 1, 32], layout=ttnn.TILE_LAYOUT, device=device, memory_config=one_core)
        >>> cache = ttnn.experimental.paged_update_cache(cache, row, update_idxs=[2])
        >>> ttnn.to_torch(cache)[0, 0, :4, 0].tolist()
        [0.0, 0.0, 1.0, 0.0]
    """
    pair = cache_tensor, input_tensor
    arguments.not_implemented(block_size=block_size, num_kv_heads=num_kv_heads)
    where = update_idxs, update_idxs_tensor, page_table, batch_offset, bool(share_cache)
    return _per_user("paged_update_cache", [pair], *where, compute_kernel_config, mesh_coords, cache_position_modulo)


@op(
    example(
        *(_CACHE, per_user(3, 2, 64), _CACHE, per_user(3, 2, 64, first_core=3)), update_idxs_tensor=indices(3, below=64)
    ),
    ideal=lambda k_cache, k, v_cache, v, **where: [_updated(k_cache, k, **where), _updated(v_cache, v, **where)],
    **_EXPERIMENTAL,
    returns=tuple[Operand, Operand],
    guesses=["row-major float32"],
)
def paged_fused_update_cache(
    cache_tensor1: Operand,
    input_tensor1: Operand,
    cache_tensor2: Operand,
    input_tensor2: Operand,
    *,
    update_idxs: Sequence[int] = (),
    update_idxs_tensor: Operand | None = None,
    share_cache: bool | None = None,
    page_table: Operand | None = None,
    batch_offset: int = 0,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    mesh_coords: Set[MeshCoordinate] | None = None,
) -> Call:
    """Writes a token's keys and values at once: `paged_update_cache` of two caches, from inputs on disjoint cores.

    The inputs may both be row-major, as [1, B, 8, 128]. The positions and the page table may be in HEIGHT shards in
    L1, with a whole copy on each of the inputs' cores: int32 of [cores, B], and uint16 of [cores * B, pages of each].
    """
    pairs = [
        (cache_tensor1, input_tensor1),
        (cache_tensor2, input_tensor2),
    ]
    check_disjoint(input_tensor1, input_tensor2)
    where = update_idxs, update_idxs_tensor, page_table, batch_offset, bool(share_cache)
    return _per_user("paged_fused_update_cache", pairs, *where, compute_kernel_config, mesh_coords)


def _per_user(
    op: str,
    pairs: Sequence[tuple[Operand, Operand]],
    update_idxs: Sequence[int],
    tensor: Operand | None,
    page_table: Operand | None,
    batch_offset: int,
    is_shared: bool,
    config: WormholeComputeKernelConfig | None,
    only: Set[MeshCoordinate] | None,
    modulo: int | None = None,
) -> Call:
    listed = integers("update_idxs", update_idxs)
    if integer("batch_offset", batch_offset):
        raise Refusal(f"batch_offset is {batch_offset}, which {op} does not take; leave it out")
    fused = pairs[0][1].layout if len(pairs) > 1 else None
    for cache, x in pairs:
        rules.check_paged_update(cache, x, page_table, modulo, is_shared, fused)
        rules.check_positions(listed, tensor, page_table, x.shape[1], may_be_sharded=fused is not None)
        for position in listed:
            rules.check_position("update_idxs", position, cache.shape[2])
    cores = [core for _, x in pairs for core in cores_in_order(height_shards(x).grid)]
    hazards = [each for x in present(tensor, page_table) for each in missing_copies(x.name, x.spec, cores)]
    update = Update(1, pairs[0][1].shape[1], 0, _has_fp32_dest(config), modulo, is_shared)
    return cache_call(op, pairs, update, tensor or listed, page_table, hazards=hazards, only=only)


def _has_fp32_dest(config: WormholeComputeKernelConfig | None) -> bool:
    return config is not None and config.fp32_dest_acc_en
