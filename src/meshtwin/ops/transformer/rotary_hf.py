"""The newer ops of Hugging Face's rotary embedding, which pairs the halves of a head."""

from __future__ import annotations

from typing import Any

import torch

from meshtwin.ops._define.builder import configured
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops._define.examples import per_user
from meshtwin.ops.transformer.programs import rotary as programs
from meshtwin.ops.transformer.rules import rotary as rules
from meshtwin.ops.transformer.tiled import Recipe, tiled
from meshtwin.programs.kernel import Kernel
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand
from meshtwin.spec import DataType, MemoryConfig, WormholeComputeKernelConfig

_FACTS: dict[str, Any] = {"verified": "model_heads", "within": "experimental", "error": 0.01}
_TABLE = Like((1, 1, 64, 64), -1, 1)


def _ideal_turned(x: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def _ideal(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, is_decode_mode: bool = False) -> torch.Tensor:
    rows = 1 if is_decode_mode else x.shape[2]
    return x * cos[:, :, :rows] + _ideal_turned(x) * sin[:, :, :rows]


@op(example(Like((2, 3, 40, 64), dtype=DataType.BFLOAT16)), ideal=_ideal_turned, **_FACTS)
def rotate_half(input: Operand, *, memory_config: MemoryConfig | None = None) -> Call:
    """Minus the second half of each row, and then the first. On the chip, it works only for bfloat16."""
    spec, recipe = rules.turned_result(input, memory_config), (programs.halves_swapped, input.mesh_spec.machine.chip)
    hazard = (
        f"input is {input.dtype}, but the chip's factor of -1 works only for bfloat16, so the first half of its result "
        "is garbage; here it is not. Typecast the input"
    )
    hazards = [] if input.dtype is DataType.BFLOAT16 else [hazard]
    return tiled("rotate_half", [input], [spec], Recipe(recipe, carried=1), hazards=hazards)


@op(
    example(Like((2, 3, 40, 64)), _TABLE, _TABLE),
    example(per_user(3, 5, 64), *[per_user(3, 1, 64)] * 2, is_decode_mode=True),
    ideal=_ideal,
    **_FACTS,
)
def rotary_embedding_hf(
    input_tensor: Operand,
    cos_cache: Operand,
    sin_cache: Operand,
    *,
    is_decode_mode: bool = False,
    memory_config: MemoryConfig | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
) -> Call:
    """x * cos + `rotate_half`(x) * sin, with the input's shape. In decode, x is [1, B, H, D] and the tables are
    [1, B, 1, D], in HEIGHT shards on the same cores."""
    x, cos, sin = reads = input_tensor, cos_cache, sin_cache
    machine, hazards = x.mesh_spec.machine, list[str]()
    t = configured(Kernel(machine.chip), compute_kernel_config)
    if is_decode_mode:
        spec, hazards = rules.halves_by_user(x, cos, sin, memory_config)
    else:
        spec = rules.halves_result(x, cos, sin, None, memory_config, machine).replace(shape=x.shape)
    recipe = Recipe((programs.by_halves, (t.chip, t.fp32_dest, t.fidelity), 0, is_decode_mode))
    return tiled("rotary_embedding_hf", reads, [spec], recipe, t=t, hazards=hazards)
