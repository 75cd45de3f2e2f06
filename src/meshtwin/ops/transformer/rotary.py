"""Rotary embeddings: Llama's, which pairs neighbouring columns, and Hugging Face's, which pairs the halves."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from meshtwin.backends.formats import PANEL, Format, Geometry, Packed
from meshtwin.backends.program import Affine
from meshtwin.backends.protocol import NONE, Backend, Indices, MatmulFormats, MatmulPlan
from meshtwin.fabric import Fabric
from meshtwin.ops._define import arguments
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops._define.examples import per_user, tile_per_user
from meshtwin.ops._define.programmed import configured
from meshtwin.ops._define.tiled import Prelude, as_tuple, tiled
from meshtwin.ops.transformer.programs import rotary as programs
from meshtwin.ops.transformer.rules import rotary as rules
from meshtwin.programs.kernel import FIDELITY_PHASES, Kernel
from meshtwin.programs.lowering import Write, lower
from meshtwin.programs.values import Array, Stored
from meshtwin.runtime.calls import Call, Operand, common_devices, on_mesh
from meshtwin.runtime.repeatable import repeatable
from meshtwin.runtime.store import Store
from meshtwin.spec import TILE_SIZE, DataType, MemoryConfig, WormholeComputeKernelConfig
from meshtwin.spec.value import flag, integer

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
    """x * cos + (each 32 columns of x @ trans_mat) * sin. In decode, a user meets the tables on its own core."""
    name, x = "rotary_embedding_llama", on_mesh("input_tensor", input_tensor)
    cos, sin, turn = tables = _on_mesh(cos_cache=cos_cache, sin_cache=sin_cache, trans_mat=trans_mat)
    arguments.output_options(None, memory_config)
    t = configured(Kernel(x.mesh_spec.machine.chip), compute_kernel_config)
    if flag("is_decode_mode", is_decode_mode):
        return _decode(name, x, tables, t, memory_config, sharers=1)
    rules.check_prefill(x, cos, sin, turn, t.fp32_dest)
    short = (
        f"cos_cache has {cos.shape[2]} rows and input_tensor has {x.shape[2]}; the others meet padding or come out "
        "as zeros. Give the tables a row for each position"
    )
    return tiled(
        name,
        [x, *tables],
        [rules.llama_result(x, memory_config)],
        (programs.by_position, _setting(t)),
        carried=1,
        shows_padding=True,
        prelude=_turning(t, turn, [0]),
        guesses=t.guesses,
        hazards=[short] if cos.shape[2] < x.shape[2] else [],
    )


def _fused_ideal(q: torch.Tensor, k: torch.Tensor, *tables: torch.Tensor) -> list[torch.Tensor]:
    cos, sin, matrix = (each.chunk(2, dim) for each, dim in zip(tables, (1, 1, 2), strict=True))
    return [_llama_ideal(x, cos[i], sin[i], matrix[i], is_decode_mode=True) for i, x in enumerate((q, k))]


@op(
    example(per_user(2, 4, 64), per_user(2, 1, 64, first_core=2), *[per_user(4, 1, 64)] * 2, tile_per_user(4)),
    ideal=_fused_ideal,
    **_FACTS,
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
    """`rotary_embedding_llama` in decode, of a q and a k on disjoint cores."""
    name, pair = (
        "rotary_embedding_llama_fused_qk",
        _on_mesh(q_input_tensor=q_input_tensor, k_input_tensor=k_input_tensor),
    )
    tables = _on_mesh(cos_cache=cos_cache, sin_cache=sin_cache, trans_mat=trans_mat)
    t, devices = (
        configured(Kernel(pair[0].mesh_spec.machine.chip), compute_kernel_config),
        common_devices(*pair, *tables),
    )
    rules.check_pair(*pair)
    q, k = (_decode(name, each, tables, t, None, sharers=2) for each in pair)
    if q.devices != k.devices:
        raise NotImplementedError("q and k on different devices are not implemented; use rotary_embedding_llama")

    @repeatable
    def work(backend: Backend, fabric: Fabric, sources: Sequence[Store], targets: Sequence[Store]) -> None:
        q.work(backend, fabric, [sources[0], *sources[2:]], targets[:1])
        k.work(backend, fabric, sources[1:], targets[1:])

    outputs, hazards = [*q.outputs, *k.outputs], [*q.hazards, *k.hazards]
    return Call(name, [*pair, *tables], outputs, devices, work, t.guesses, hazards, then=as_tuple)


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
    """Hugging Face's form. Padding rows become rows of the result. As on the chip, the compute config is ignored,
    except for bfloat16 heads of 32 and by cores that get fewer rows than others."""
    x, cos, sin = reads = _on_mesh(input_tensor=input_tensor, cos_cache=cos_cache, sin_cache=sin_cache)
    token, machine = None if token_index is None else integer("token_index", token_index), x.mesh_spec.machine
    arguments.output_options(None, memory_config)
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

    def from_token(_: Backend, arrays: list[Packed], __: Indices) -> None:
        arrays[1:3] = [each[:, :, token:][:, :, :1] for each in arrays[1:3]]

    recipe = programs.by_halves, _setting(asked), obeyed_from, token is not None
    guesses = t.guesses if obeyed_from is None else [*t.guesses, *asked.guesses]
    return tiled("rotary_embedding", reads, [spec], recipe, prelude=from_token if token else None, guesses=guesses)


def _on_mesh(**kwargs: Operand) -> list[Operand]:
    return [on_mesh(name, each) for name, each in kwargs.items()]


def _setting(t: Kernel) -> programs.Setting:
    return t.chip, t.fp32_dest, t.fidelity


def _decode(name: str, x: Operand, tables: list[Operand], t: Kernel, asked: MemoryConfig | None, sharers: int) -> Call:
    cos, sin, turn = tables
    held, spec = (
        rules.held_in_decode(x, cos, sin, turn, t.fp32_dest, x.mesh_spec.machine, sharers),
        rules.llama_result(x, asked),
    )
    return tiled(
        name,
        [x, *tables],
        [spec],
        (programs.by_user, _setting(t), held[:2]),
        carried=1,
        prelude=_turning(t, turn, held.matrix),
        guesses=t.guesses,
        hazards=rules.strays(x, cos, turn, held, spec),
    )


def _turning(t: Kernel, turn: Operand, tiles: Sequence[int]) -> Prelude:
    """Puts x @ trans_mat into the result. The rows of x are as many equal batches as there are `tiles` to meet."""
    count, first = len(tiles), tiles[0] * TILE_SIZE
    plan = MatmulPlan(
        _ALL_BF16,
        TILE_SIZE,
        1,
        FIDELITY_PHASES[t.fidelity],
        t.fp32_dest,
        False,
        count,
        count,
        accumulator_bug=t.chip.accumulator_bug,
    )
    stretches, rows = list(programs.runs(tiles)), slice(first, first + count * TILE_SIZE)
    picking = None
    if len(stretches) > 1 or rows.stop > turn.shape[2]:
        given = Stored(Array([turn.shape[2] // TILE_SIZE, TILE_SIZE, TILE_SIZE], Format.BF16, 0, Affine(3)))
        picked = Stored(Array([count, TILE_SIZE, TILE_SIZE], Format.BF16, 1))
        picking = lower([Write(picked.window(0, at, n), given.window(0, tiles[at], n)) for at, n in stretches], 2)

    def prelude(backend: Backend, arrays: list[Packed], table: Indices) -> None:
        x, matrices, out = arrays[0], arrays[3], arrays[4]
        if not len(table):
            return
        if picking is None:
            matrices, slots = matrices[:, :, rows], table[:, 3].tolist()
        else:
            matrices, slots = backend.empty(len(table), Geometry(1, count * TILE_SIZE, Format.BF16)), range(len(table))
            backend.run(picking, (arrays[3], matrices), table)
        panels, as_slots = x.shape[1], (-1, 1, *x.shape[2:])
        products = _products(panels, tuple(table[:, 0].tolist()), tuple(slots))
        backend.matmul(out.reshape(as_slots), x.reshape(as_slots), matrices, None, products, plan)

    return prelude


@lru_cache(maxsize=1024)
def _products(panels: int, inputs: tuple[int, ...], matrices: tuple[int, ...]) -> Indices:
    """One for each panel of each job."""
    pairs = enumerate(zip(inputs, matrices, strict=True))
    table = [(job * panels + at, x * panels + at, w, NONE) for job, (x, w) in pairs for at in range(panels)]
    return np.array(table, np.int32)
