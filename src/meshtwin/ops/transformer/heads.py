"""Splitting a projection into heads, and joining heads again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from meshtwin.backends.formats import BLOCK
from meshtwin.ops._define import arguments
from meshtwin.ops._define.builder import Builder, Finding
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops._define.examples import in_columns, indices, per_user
from meshtwin.ops.transformer.programs import heads as programs
from meshtwin.ops.transformer.rules import costs
from meshtwin.ops.transformer.rules import heads as rules
from meshtwin.ops.transformer.tiled import Recipe, tiled
from meshtwin.programs.moves import Tiles
from meshtwin.programs.values import within
from meshtwin.rules.memory import HEIGHT, WIDTH
from meshtwin.rules.shard_cores import on_cores
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand, present
from meshtwin.spec import TILE_SIZE, BufferType, CoreRangeSet, HazardWarning, MemoryConfig, Refusal, TensorSpec
from meshtwin.spec.value import integer

_FACTS: dict[str, Any] = {"verified": "heads, heads_more", "within": "experimental"}


def split_ideal(
    x: torch.Tensor, *kv: torch.Tensor, num_heads: int, num_kv_heads: int | None = None, transpose_k_heads: bool = True
) -> list[torch.Tensor]:
    num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
    heads = torch.cat([x, *kv], -1)[:, 0].unflatten(-1, (num_heads + 2 * num_kv_heads, -1)).transpose(1, 2)
    q, k, v = heads.split([num_heads, num_kv_heads, num_kv_heads], 1)
    return [q, k.mT if transpose_k_heads else k, v]


def _ideal_split(
    *inputs: torch.Tensor,
    num_heads: int,
    num_kv_heads: int | None = None,
    transpose_k_heads: bool = True,
    kv_tied: bool = False,
    input_spec: TensorSpec | None = None,
) -> list[torch.Tensor]:
    kv_heads = num_heads if num_kv_heads is None else num_kv_heads
    groups = kv_heads if input_spec and input_spec.memory_config.is_sharded() else 1
    counts = [each // groups for each in (num_heads, kv_heads, 0 if kv_tied else kv_heads)]
    columns = torch.cat([x[:, 0].unflatten(-1, (groups, -1)) for x in inputs], -1)
    q, k, v = (x.flatten(2, 3).transpose(1, 2) for x in columns.unflatten(-1, (sum(counts), -1)).split(counts, 3))
    return [q, k.mT if transpose_k_heads else k, k if kv_tied else v]


@op(
    example(Like((2, 1, 40, 256)), num_heads=2, num_kv_heads=1),
    example(Like((1, 1, 5, 128)), num_heads=2, kv_tied=True),
    example(
        Like((1, 1, 5, 128), memory_config=on_cores(WIDTH, [(0, 0)], TILE_SIZE, 128)),
        num_heads=2,
        num_kv_heads=1,
        transpose_k_heads=False,
        memory_config=MemoryConfig(HEIGHT, BufferType.L1),
    ),
    example(Like((1, 1, 33, 128)), Like((1, 1, 33, 64)), num_heads=4, num_kv_heads=1, transpose_k_heads=False),
    ideal=_ideal_split,
    **_FACTS,
    returns=tuple[Operand, Operand, Operand],
    guesses=["heads that are not whole tiles"],
)
def nlp_create_qkv_heads(
    input: Operand,
    input_kv: Operand | None = None,
    *,
    num_heads: int,
    num_kv_heads: int | None = None,
    transpose_k_heads: bool = True,
    kv_tied: bool = False,
    memory_config: MemoryConfig | None = None,
    output_tensors: Sequence[Operand | None] | None = None,
) -> Call:
    """Splits a projection [B, 1, S, W] into (q, k, v), each [B, heads, S, D]. By default k is transposed, and so packed
    again. With `num_kv_heads=0`, k and v are empty, and with `kv_tied`, v has k's columns. In shards, each core holds a
    key head's queries, key and value, and the results have one head on each core."""
    x, kv, transposed, reads = input, input_kv, transpose_k_heads, present(input, input_kv)
    counts = head_counts(num_heads, num_kv_heads, int(kv is not None))
    specs, width = rules.split(x, kv, *counts, transposed, kv_tied, memory_config, x.mesh_spec.machine.grid)
    shows = bool(x.format.block_bits and x.shape[2] % BLOCK)
    if x.memory_config.is_sharded():
        recipe = Recipe((programs.split_shards, kv_tied), carried=len(reads))
        facts: dict[str, Any] = {"hazards": rules.stray_groups(x, specs[1])}
    else:
        recipe = Recipe((programs.split, width, transposed, kv_tied), carried=len(reads), shows_padding=shows)
        facts = {"cost": costs.split_heads, **_ragged_heads(x, width)}
    return tiled("nlp_create_qkv_heads", reads, specs, recipe, into=three_places(output_tensors), **facts)


def _ideal_regions(x: torch.Tensor, num_heads: int, split_head_dim: int) -> Sequence[torch.Tensor]:
    return x[:, 0].unflatten(-1, (num_heads, -1)).transpose(1, 2).tensor_split([split_head_dim], -1)


@op(
    example(Like((2, 1, 40, 192)), num_heads=2, split_head_dim=64),
    ideal=_ideal_regions,
    verified="model_heads",
    within="experimental",
    returns=tuple[Operand, Operand],
)
def nlp_create_q_heads_split(
    input: Operand, *, num_heads: int, split_head_dim: int, memory_config: MemoryConfig | None = None
) -> Call:
    """The heads of a [B, 1, S, W] in two parts: the first `split_head_dim` columns of each, and the others."""
    heads, first = integer("num_heads", num_heads, low=1), integer("split_head_dim", split_head_dim)
    specs = rules.regions(input, heads, first, memory_config, input.mesh_spec.machine.grid)
    return tiled("nlp_create_q_heads_split", [input], specs, Recipe((programs.regions,), carried=1))


def by_user_ideal(
    x: torch.Tensor, batch_offset: Any = None, slice_size: int | None = None, **counts: Any
) -> list[torch.Tensor]:
    first = 0 if batch_offset is None else int(batch_offset.flatten()[0])
    users = x[:, :, first:][:, :, :slice_size]
    return [each.transpose(1, 2) for each in split_ideal(users, transpose_k_heads=False, **counts)]


@op(
    example(Like((1, 1, 5, 512)), num_heads=4, num_kv_heads=2),
    example(in_columns(384, 4), num_heads=4, num_kv_heads=1, batch_offset=indices(1, below=24), slice_size=8),
    ideal=by_user_ideal,
    verified="heads, galaxy_steps",
    within="experimental",
    returns=tuple[Operand, Operand, Operand],
)
def nlp_create_qkv_heads_decode(
    input_tensor: Operand,
    *,
    num_heads: int,
    num_kv_heads: int | None = None,
    output_tensors: Sequence[Operand] | None = None,
    overlap_qk_coregrid: bool | None = True,
    batch_offset: Operand | None = None,
    slice_size: int | None = None,
    memory_config: MemoryConfig | None = None,
) -> Call:
    """Splits a projection [1, 1, B, W] into (q, k, v), each [1, B, heads, D] with one user on each core. Only the cores
    of `memory_config` count. With `batch_offset`, each device takes only `slice_size` users, from the one it names."""
    x = input_tensor
    if x.memory_config.is_sharded() and (batch_offset is None) != (slice_size is None):
        raise Refusal("batch_offset and slice_size go together; pass both, or neither")
    if not x.memory_config.is_sharded():
        arguments.not_implemented(batch_offset=batch_offset, slice_size=slice_size)
    overlap = overlap_qk_coregrid is not False
    specs, _ = rules.split_by_user(
        x, *head_counts(num_heads, num_kv_heads, 1), overlap, memory_config, x.mesh_spec.machine.grid, slice_size
    )
    return by_user("nlp_create_qkv_heads_decode", x, batch_offset, specs, three_places(output_tensors))


def by_user(
    op: str, x: Operand, batch_offset: Operand | None, specs: Sequence[TensorSpec], into: Sequence[Operand | None] = ()
) -> Call:
    """The call that splits some of a projection's users into heads."""
    recipe = Recipe((programs.split_by_user,))
    if batch_offset is not None:
        rules.check_batch_offset(batch_offset)
        recipe = recipe._replace(before=(_check_offset, x.shape[2] - specs[0].shape[1]))
    return tiled(op, present(x, batch_offset), specs, recipe, cost=costs.split_by_user, into=into)


def _check_offset(builder: Builder, inputs: Sequence[Tiles], most: int) -> Sequence[Tiles]:
    offset = programs.first_integer(inputs[1].own)
    message = f"batch_offset is {{value}}, so the chip reads past the last user, and returns garbage; use 0 to {most}"
    builder.run(findings=[Finding(~within(offset, most + 1), offset, message, HazardWarning)])
    return inputs


@op(
    example(Like((2, 3, 40, 64))),
    ideal=lambda x: x.transpose(1, 2).flatten(2)[:, None],
    **_FACTS,
    guesses=["heads that are not whole tiles"],
)
def nlp_concat_heads(input_tensor: Operand, *, memory_config: MemoryConfig | None = None) -> Call:
    """Puts the heads of a [B, H, S, D] side by side, as [B, 1, S, H * D]."""
    x = input_tensor
    spec = rules.joined(x, memory_config)
    facts = _ragged_heads(x, x.shape[-1]) if x.shape[1] > 1 else {}
    return tiled(
        "nlp_concat_heads", [x], [spec], Recipe((programs.joined,), carried=1), cost=costs.joined_heads, **facts
    )


@op(
    example(per_user(4, 6, 64), num_heads=5),
    ideal=lambda x, num_heads: F.pad(x[:, :, :num_heads].flatten(2), (0, 0, 0, TILE_SIZE - x.shape[1]))[None],
    verified="heads",
    within="experimental",
    guesses=["an `output_tensor` with rows to spare"],
)
def nlp_concat_heads_decode(
    input_tensor: Operand,
    *,
    num_heads: int,
    memory_config: MemoryConfig | None = None,
    output_tensor: Operand | None = None,
    sub_core_grids: CoreRangeSet | None = None,
) -> Call:
    """Puts each user's heads side by side: from [1, B, H, D] to [1, 1, 32, num_heads * D] with one head on each core,
    whatever `memory_config` says. The chip never writes the rows from B on; they hold zeros here."""
    x, heads = input_tensor, integer("num_heads", num_heads, low=1)
    spec = rules.joined_by_user(x, heads, sub_core_grids, x.mesh_spec.machine.grid)
    kept = output_tensor is not None and x.shape[1] < TILE_SIZE
    guesses = ["the rows of output_tensor that belong to no user"] if kept else []
    recipe = Recipe((programs.joined_by_user, heads), shows_padding=True)
    return tiled(
        "nlp_concat_heads_decode", [x], [spec], recipe, into=[output_tensor], guesses=guesses, cost=costs.joined_by_user
    )


def head_counts(num_heads: int, num_kv_heads: int | None, fewest_kv: int) -> tuple[int, int]:
    heads = integer("num_heads", num_heads, low=1)
    return heads, heads if num_kv_heads is None else integer("num_kv_heads", num_kv_heads, low=fewest_kv)


def three_places(output_tensors: Sequence[Operand | None] | None) -> Sequence[Operand | None]:
    given = output_tensors or ()
    if len(given) not in (0, 3):
        raise Refusal(f"output_tensors has {len(given)} entries; give one each for q, k and v")
    return given


def _ragged_heads(x: Operand, width: int) -> dict[str, Any]:
    hazard = (
        f"the heads of {x.name} are {width} wide, and the chip moves whole tiles, so columns land in the wrong heads; "
        f"pad each head to a multiple of {TILE_SIZE}, or use reshape and permute"
    )
    return {"hazards": [hazard], "guesses": ["heads that are not whole tiles"]} if width % TILE_SIZE else {}
