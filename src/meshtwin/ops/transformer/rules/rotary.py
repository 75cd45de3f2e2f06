"""Rotary embeddings."""

from __future__ import annotations

import math
from typing import NamedTuple

from meshtwin.rules.memory import HEIGHT, WIDTH, matrix
from meshtwin.rules.operands import (
    ANY_FLOAT,
    Named,
    check_disjoint,
    check_dtype,
    check_form,
    check_interleaved,
    check_tiles,
    height_shards,
)
from meshtwin.rules.shard_cores import cores_in_order, on_cores
from meshtwin.spec import TILE_SIZE, DataType, Layout, Machine, MemoryConfig, Refusal, TensorSpec
from meshtwin.spec.cores import rectangle
from meshtwin.spec.dtypes import divisors, whole_tiles

_BF16 = (DataType.BFLOAT16,)
_WIDEST, _WIDEST_IN_32_BITS = 256, 128


class Held(NamedTuple):
    """For each user, the shard of each table that lies on its core. One that is past the last stands for none."""

    cos: tuple[int, ...]
    sin: tuple[int, ...]
    matrix: tuple[int, ...]


def llama_result(x: Named, asked: MemoryConfig | None) -> TensorSpec:
    own, memory = x.memory_config, asked or x.memory_config
    if memory.memory_layout is not own.memory_layout:
        raise Refusal(f"memory_config is {memory}, and {x.name} is in {own}; move the result with to_memory_config")
    return x.spec.replace(memory_config=memory._with_shards(memory.shard_spec or own.shard_spec))


def check_prefill(x: Named, cos: Named, sin: Named, turn: Named, fp32_dest: bool) -> None:
    check_tiles(x, "B, H, S, D", _BF16)
    _check_llama(x, cos, sin, fp32_dest)
    check_interleaved(x)
    check_tiles(turn, "1, 1, 32, 32", _BF16)
    if cos.shape[1] not in (1, x.shape[1]):
        raise Refusal(f"{cos.name} is {list(cos.shape)}; give it 1 head, or the {x.shape[1]} of {x.name}")
    for each in (cos, sin, turn):
        if each.memory_config.is_sharded():
            _check_shard_height(each, TILE_SIZE)


def held_in_decode(
    x: Named, cos: Named, sin: Named, turn: Named, fp32_dest: bool, machine: Machine, sharers: int
) -> Held:
    """The tables have a row for each user of so many inputs."""
    layout = x.layout if sharers > 1 else Layout.TILE  # only the fused op takes rows
    check_form(x, "1, B, H, D", _BF16, layout)
    _check_llama(x, cos, sin, fp32_dest)
    shards, (_, users, rows, width) = height_shards(x), x.spec.padded_shape
    if x.shape[-1] % TILE_SIZE:
        raise Refusal(f"the heads of {x.name} are {x.shape[-1]} wide; pad them to {whole_tiles(width)}")
    if layout is Layout.ROW_MAJOR:
        _check_one_tile_each(x, cos)
    if users * sharers > machine.cores:
        raise Refusal(f"{x.name} has {users} users, too many for {machine.cores} cores; decode fewer at a time")
    if cos.shape[1] != users * sharers or cos.shape[2] > TILE_SIZE:
        raise Refusal(f"{cos.name} is {list(cos.shape)}; for {x.name}, make it {[1, users * sharers, 1, width]}")
    check_tiles(turn, "1, 1, 32 * B, 32", _BF16)
    if turn.shape[2] % TILE_SIZE:
        raise Refusal(f"{turn.name} is {list(turn.shape)}; give it a whole tile for each user")
    if shards.shape[0] % rows:
        raise NotImplementedError(f"a user of {x.name} on several cores is not implemented; use shards {rows} high")
    cores = cores_in_order(shards.grid, shards.orientation)
    homes = [cores[user * rows // shards.shape[0]] for user in range(users)]

    def held(table: Named) -> tuple[int, ...]:
        height = TILE_SIZE if table.layout is Layout.TILE else table.shape[2]
        _check_shard_height(table, height)
        own, count = height_shards(table), matrix(table.spec)[0] // height
        numbers = dict(zip(cores_in_order(own.grid, own.orientation), range(count), strict=False))
        return tuple(numbers.get(core, count) for core in homes)

    return Held(held(cos), held(sin), held(turn))


def strays(x: Named, cos: Named, turn: Named, held: Held, result: TensorSpec) -> list[str]:
    """The hazards of a decode whose operands are not on the same cores."""
    users, count, hazards = len(held.cos), cos.shape[1], []
    mixed = held.cos != held.sin or (count == users and held.cos != tuple(range(users))) or len(set(held.cos)) < users
    if mixed or count in held.cos or turn.shape[2] // TILE_SIZE in held.matrix:
        hazards.append(
            f"each core rotates its shard of {x.name} with the shards of the tables that it holds itself, and these "
            f"are another user's, or missing; put {cos.name}, sin_cache and {turn.name} on the cores of {x.name}, "
            "one user on each and in the same order"
        )
    if _places(result) != _places(x.spec):
        hazards.append(
            f"each core writes its own shard of the result, and memory_config has other shards than {x.name}; leave "
            "it out, and move the result with to_memory_config"
        )
    return hazards


def _places(x: TensorSpec) -> object:
    """The same for other ranges of the same cores in the same order."""
    shards = x.memory_config.shard_spec
    return shards and (shards.shape, cores_in_order(shards.grid, shards.orientation))


def check_pair(q: Named, k: Named) -> None:
    check_form(q, "1, B, H, D", _BF16, q.layout)
    check_form(k, f"1, {q.shape[1]}, H, {q.shape[3]}", _BF16, q.layout)
    if q.shape[1] > TILE_SIZE:
        raise Refusal(f"{q.name} has {q.shape[1]} users; decode at most {TILE_SIZE} at a time")
    check_disjoint(q, k)


def _check_llama(x: Named, cos: Named, sin: Named, fp32_dest: bool) -> None:
    width, widest = x.shape[-1], _WIDEST_IN_32_BITS if fp32_dest else _WIDEST
    check_form(cos, f"1, H, S, {width}", _BF16, x.layout)
    check_form(sin, ", ".join(map(str, cos.shape)), _BF16, x.layout)
    if width > widest:
        raise Refusal(
            f"the heads of {x.name} are {width} wide; use at most {_WIDEST}, or {_WIDEST_IN_32_BITS} with "
            "fp32_dest_acc_en"
        )


def _check_shard_height(x: Named, height: int) -> None:
    if height_shards(x).shape[0] != height:
        raise Refusal(f"{x.name} is in {x.memory_config}; use shards that are {height} high")


def _check_one_tile_each(x: Named, cos: Named) -> None:
    """The chip takes the start of each core's row-major shard for one tile."""
    *_, heads, width = x.shape
    if heads * width != TILE_SIZE**2:
        raise Refusal(
            f"{x.name} is row-major, with {heads} heads of {width}; a user's heads must have {TILE_SIZE**2} values in "
            "all, or else be in TILE_LAYOUT"
        )
    _check_shard_height(x, heads)
    if cos.shape[2] < heads:
        raise Refusal(f"{cos.name} is {list(cos.shape)}; give it a row for each of the {heads} heads of {x.name}")


def _check_halves(x: Named, cos: Named, sin: Named) -> None:
    check_tiles(sin, ", ".join(map(str, cos.shape)), [cos.dtype])
    if (width := x.spec.padded_shape[-1]) != TILE_SIZE and width % (2 * TILE_SIZE):
        raise Refusal(f"the heads of {x.name} are {x.shape[-1]} wide; use {TILE_SIZE} or a multiple of {2 * TILE_SIZE}")
    if whole_tiles(cos.shape[-1]) != width:
        raise Refusal(f"{cos.name} is {cos.shape[-1]} wide and {x.name} is {x.shape[-1]}; make them equal")


def turned_result(x: Named, asked: MemoryConfig | None) -> TensorSpec:
    check_interleaved(x)
    check_dtype(x, ANY_FLOAT)
    if x.layout is not Layout.TILE or len(x.shape) < 2 or 0 in x.shape or x.spec.padded_shape[-1] % (2 * TILE_SIZE):
        raise Refusal(f"{x.name} is {x.spec}; give tiles of matrices, whose width is a multiple of {2 * TILE_SIZE}")
    if asked is not None and asked.is_sharded():
        raise Refusal(f"memory_config is {asked}; give an interleaved one, and shard the result afterwards")
    return x.spec.replace(memory_config=asked or x.memory_config)


def halves_by_user(x: Named, cos: Named, sin: Named, asked: MemoryConfig | None) -> tuple[TensorSpec, list[str]]:
    """With the hazards."""
    check_tiles(x, "1, B, H, D", ANY_FLOAT)
    check_tiles(cos, f"1, {x.shape[1]}, S, D", ANY_FLOAT)
    _check_halves(x, cos, sin)
    result = llama_result(x, asked)

    def homes(each: Named) -> object:
        shards = height_shards(each)
        cores = cores_in_order(shards.grid, shards.orientation)
        return [cores[user * each.spec.padded_shape[2] // shards.shape[0]] for user in range(x.shape[1])]

    hazard = (
        f"each core rotates its own shard of {x.name} with its own shards of the tables, into its own shard of the "
        "result, so the chip returns garbage; here it does not. Give all of them the same users on the same cores"
    )
    return result, [] if homes(x) == homes(cos) == homes(sin) and _places(result) == _places(x.spec) else [hazard]


def halves_result(
    x: Named, cos: Named, sin: Named, token: int | None, asked: MemoryConfig | None, machine: Machine
) -> TensorSpec:
    check_tiles(x, "B, H, S, D" if token is None else "1, H, S, D", ANY_FLOAT)
    check_tiles(cos, "1, 1, S, D", ANY_FLOAT)
    _check_halves(x, cos, sin)
    height, width = matrix(x.spec)
    if cos.shape[2] < (needed := x.shape[2] if token is None else token + 1):
        reason = f"{x.name} is {list(x.shape)}" if token is None else f"token_index is {token}"
        raise Refusal(f"{cos.name} has {cos.shape[2]} rows and {reason}; give the tables at least {needed}")
    memory, shards = asked or x.memory_config, x.memory_config.shard_spec
    if WIDTH in (memory.memory_layout, x.memory_config.memory_layout):
        raise Refusal(f"{x.name} is in {x.memory_config} and the result in {memory}; shard neither by WIDTH")
    if shards is not None and (shards.shape[1] != width or height % shards.shape[0]):
        raise Refusal(f"{x.name} has shards of {list(shards.shape)}; make them {width} wide, and divide {height} rows")
    if memory.is_sharded():
        if shards is None:
            count = max(each for each in divisors(height // TILE_SIZE) if each <= machine.cores)
            cores = cores_in_order(rectangle(*machine.grid._xy))[:count]
            shards = on_cores(HEIGHT, cores, height // count, width).shard_spec
        memory = memory._with_shards(shards)
    return x.spec.replace(shape=[*x.spec.padded_shape[:3], x.shape[3]], memory_config=memory)


def first_obedient_row(x: TensorSpec, machine: Machine) -> int | None:
    """Of the padded rows, the first of the cores that get one tile row fewer. Only those obey the compute config."""
    each, extra = divmod(math.prod(x.padded_shape[:-1]) // TILE_SIZE, machine.cores)
    return extra * (each + 1) * TILE_SIZE if each and extra else None
