"""Rotary embeddings: Llama's, which pairs neighbouring columns, and Hugging Face's, which pairs the halves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from meshtwin.backends.formats import PANEL, Format
from meshtwin.backends.protocol import MatmulFormats, MatmulPlan
from meshtwin.ops._define.builder import Builder, configured, ref
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops._define.examples import per_user, tile_per_user
from meshtwin.ops.transformer.programs import rotary as programs
from meshtwin.ops.transformer.rules import costs
from meshtwin.ops.transformer.rules import rotary as rules
from meshtwin.ops.transformer.tiled import Recipe, tiled
from meshtwin.programs.kernel import FIDELITY_PHASES, Kernel
from meshtwin.programs.lowering import Write
from meshtwin.programs.moves import Tiles
from meshtwin.programs.values import ZERO, indexed, keep
from meshtwin.rules.placement import propagate
from meshtwin.runtime.calls import Call
from meshtwin.runtime.launches import Multiply
from meshtwin.runtime.operands import Operand, common_devices
from meshtwin.spec import TILE_SIZE, DataType, Layout, MemoryConfig, TensorSpec, WormholeComputeKernelConfig
from meshtwin.spec.value import integer

_FACTS: dict[str, Any] = {"verified": "heads", "within": "experimental", "error": 0.01}
_TABLE = Like((1, 1, 64, 64), -1, 1)
_ALL_BF16 = MatmulFormats(Format.BF16, Format.BF16, Format.BF16)


def _llama_ideal(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, matrix: torch.Tensor, is_decode_mode: bool = False
) -> torch.Tensor:
    turned = x.unflatten(-1, (-1, PANEL)) @ matrix.reshape(-1, 1, PANEL, PANEL)
    rows = 1 if is_decode_mode else x.shape[2]
    return x * cos[:, :, :rows] + turned.flatten(-2) * sin[:, :, :rows]


@op(
    example(Like((2, 3, 40, 64)), _TABLE, _TABLE, Like((1, 1, 32, 32))),
    example(per_user(3, 5, 64), *[per_user(3, 1, 64)] * 2, tile_per_user(3), is_decode_mode=True),
    ideal=_llama_ideal,
    **_FACTS,
)
def rotary_embedding_llama(
    input_tensor: Operand,
    cos_cache: Operand,
    sin_cache: Operand,
    trans_mat: Operand,
    *,
    is_decode_mode: bool = False,
    memory_config: MemoryConfig | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
) -> Call:
    """Llama's rotary embedding: x * cos + (each 32 columns of x @ trans_mat) * sin. In decode, a user meets the tables
    on its own core."""
    name, x = "rotary_embedding_llama", input_tensor
    cos, sin, turn = tables = cos_cache, sin_cache, trans_mat
    t = configured(Kernel(x.mesh_spec.machine.chip), compute_kernel_config)
    if is_decode_mode:
        spec, recipe, hazards = _decode(x, tables, t, memory_config, sharers=1)
        return tiled(name, [x, *tables], [spec], recipe, t=t, cost=costs.rotary, hazards=hazards)
    rules.check_prefill(x, cos, sin, turn, t.fp32_dest)
    short = (
        f"cos_cache has {cos.shape[2]} rows and input_tensor has {x.shape[2]}; the others meet padding or come out "
        "as zeros. Give the tables a row for each position"
    )
    recipe = Recipe((programs.by_position, _setting(t)), (_turned, _setting(t), (0,)), carried=1, shows_padding=True)
    spec, hazards = rules.llama_result(x, memory_config), [short] if cos.shape[2] < x.shape[2] else []
    return tiled(name, [x, *tables], [spec], recipe, t=t, cost=costs.rotary, hazards=hazards)


def _fused_ideal(q: torch.Tensor, k: torch.Tensor, *tables: torch.Tensor) -> list[torch.Tensor]:
    cos, sin, matrix = (each.chunk(2, dim) for each, dim in zip(tables, (1, 1, 2), strict=True))
    return [_llama_ideal(x, cos[i], sin[i], matrix[i], is_decode_mode=True) for i, x in enumerate((q, k))]


@op(
    example(per_user(2, 4, 64), per_user(2, 1, 64, first_core=2), *[per_user(4, 1, 64)] * 2, tile_per_user(4)),
    ideal=_fused_ideal,
    **_FACTS,
    returns=tuple[Operand, Operand],
)
def rotary_embedding_llama_fused_qk(
    q_input_tensor: Operand,
    k_input_tensor: Operand,
    cos_cache: Operand,
    sin_cache: Operand,
    trans_mat: Operand,
    *,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
) -> Call:
    """`rotary_embedding_llama` in decode, of a q and a k on disjoint cores.

    q, k and the tables may all be row-major, if a user's heads have 1024 values in all. Each head then has its own row
    of the tables, and `trans_mat` meets those values as one tile.
    """
    pair, tables = (q_input_tensor, k_input_tensor), (cos_cache, sin_cache, trans_mat)
    t = configured(Kernel(pair[0].mesh_spec.machine.chip), compute_kernel_config)
    rules.check_pair(*pair)
    specs, recipes, hazards = zip(*(_decode(each, tables, t, None, sharers=2) for each in pair), strict=True)
    if common_devices(pair[0], *tables) != common_devices(pair[1], *tables):
        raise NotImplementedError("q and k on different devices are not implemented; use rotary_embedding_llama")
    return tiled(
        "rotary_embedding_llama_fused_qk",
        [*pair, *tables],
        specs,
        *(each._replace(operands=(number, 2, 3, 4)) for number, each in enumerate(recipes)),
        t=t,
        cost=costs.rotary,
        topologies=[propagate(*(each.topology for each in (x, *tables))) for x in pair],
        hazards=[*hazards[0], *hazards[1]],
    )


def _halves_ideal(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, token_index: int | None = None
) -> torch.Tensor:
    x = F.pad(x, (0, 0, 0, -x.shape[2] % TILE_SIZE))
    rows, (first, second) = slice(x.shape[2]) if token_index is None else [token_index], x.chunk(2, -1)
    return x * cos[:, :, rows] + torch.cat([-second, first], -1) * sin[:, :, rows]


@op(
    example(Like((2, 3, 40, 64), dtype=DataType.BFLOAT16), _TABLE, _TABLE),
    example(Like((1, 3, 5, 32), dtype=DataType.BFLOAT16), *[Like((1, 1, 50, 32), -1, 1)] * 2, 45),
    ideal=_halves_ideal,
    **_FACTS,
    guesses=[
        "sharded tables",
        "a compute config other than the default, for a sharded input or for tile rows that the cores share unevenly",
    ],
)
def rotary_embedding(
    input_tensor: Operand,
    cos_cache: Operand,
    sin_cache: Operand,
    token_index: int | None = None,
    *,
    memory_config: MemoryConfig | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
) -> Call:
    """Hugging Face's rotary embedding: x * cos + (minus the second half of x, then the first) * sin. Padding rows
    become rows of the result. As on the chip, the compute config is ignored, except for bfloat16 heads of 32 and by
    cores that get fewer rows than others."""
    x, cos, sin = reads = input_tensor, cos_cache, sin_cache
    token, machine = None if token_index is None else integer("token_index", token_index), x.mesh_spec.machine
    t, spec = Kernel(machine.chip), rules.halves_result(x, cos, sin, token, memory_config, machine)
    asked, obeyed_from = configured(t, compute_kernel_config), None
    if cos.memory_config.is_sharded() or sin.memory_config.is_sharded():
        t.guess("sharded tables")
    if _setting(asked) != _setting(t):
        if x.dtype is DataType.BFLOAT16 and x.spec.padded_shape[-1] == TILE_SIZE:
            obeyed_from = 0
        if x.memory_config.is_sharded():
            t.guess("a compute_kernel_config for a sharded input")
        elif obeyed_from is None and (obeyed_from := rules.first_obedient_row(x.spec, machine)):
            t.guess("a compute_kernel_config, which only the cores that get fewer rows obey")

    recipe = Recipe(
        (programs.by_halves, _setting(asked), obeyed_from, token is not None), () if token is None else (_of_token,)
    )
    guesses, listed = () if obeyed_from is None else asked.guesses, () if token is None else [token]
    return tiled("rotary_embedding", reads, [spec], recipe, listed=listed, t=t, cost=costs.rotary, guesses=guesses)


def _of_token(builder: Builder, inputs: Sequence[Tiles]) -> list[Tiles]:
    """The tables' one row."""
    token = builder.listed(1).view((1,), lambda _: (ZERO,))
    rows = (keep(indexed(each.own.window(-2, 0), token), each.own.array.format) for each in inputs[1:])
    return [inputs[0], *(Tiles(each, each) for each in rows)]


def _setting(t: Kernel) -> programs.Setting:
    return t.chip, t.fp32_dest, t.fidelity


def _decode(
    x: Operand, tables: Sequence[Operand], t: Kernel, asked: MemoryConfig | None, sharers: int
) -> tuple[TensorSpec, Recipe, list[str]]:
    """With the hazards."""
    cos, sin, turn = tables
    held = rules.held_in_decode(x, cos, sin, turn, t.fp32_dest, x.mesh_spec.machine, sharers)
    rows, turning = (1, _turned) if x.layout is Layout.TILE else (x.shape[2], _turned_rows)
    recipe = Recipe((programs.by_user, _setting(t), held[:2], rows), (turning, _setting(t), held.matrix), carried=1)
    return (spec := rules.llama_result(x, asked)), recipe, rules.strays(x, cos, turn, held, spec)


def _turned_rows(
    builder: Builder, inputs: Sequence[Tiles], setting: programs.Setting, tiles: Sequence[int]
) -> list[Tiles]:
    """`_turned`, of a row-major x."""
    x = inputs[0].own
    seen = builder.scratch([1, x.shape[1], TILE_SIZE, TILE_SIZE], Format.BF16)
    builder.run(Write(seen, programs.read_as_tiles(x)))
    turned = _turned(builder, [Tiles(seen, seen), *inputs[1:]], setting, tiles)[3].own
    rows = programs.read_as_rows(turned, x.shape)
    return [*inputs[:3], Tiles(rows, rows)]


def _turned(builder: Builder, inputs: Sequence[Tiles], setting: programs.Setting, tiles: Sequence[int]) -> list[Tiles]:
    """With x @ trans_mat in the place of the last. The rows of x are equal batches, one for each of the `tiles`."""
    (chip, fp32_dest, fidelity), count, x, matrices = setting, len(tiles), inputs[0].own, inputs[3].own
    if [*tiles] != [*range(matrices.shape[2] // TILE_SIZE)] or matrices.shape[2] % TILE_SIZE:
        given = matrices.reshape([matrices.shape[2] // TILE_SIZE, TILE_SIZE, TILE_SIZE])
        matrices = builder.scratch([count, TILE_SIZE, TILE_SIZE], Format.BF16)
        builder.run(
            *(Write(matrices.window(0, at, n), given.window(0, tiles[at], n)) for at, n in programs.runs(tiles))
        )
    plan = MatmulPlan(
        _ALL_BF16,
        TILE_SIZE,
        1,
        FIDELITY_PHASES[fidelity],
        fp32_dest,
        False,
        count,
        count,
        accumulator_bug=chip.accumulator_bug,
    )
    turned = builder.scratch(x.shape, Format.BF16)
    builder.launches.append(Multiply(plan, ref(turned), ref(x), ref(matrices), by_panel=True))
    return [*inputs[:3], Tiles(turned, turned)]
