"""moreh_norm, put together from other ops. The chip has a kernel for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.data_movement.conversion import copy, to_memory_config, typecast
from meshtwin.ops.eltwise import binary, unary
from meshtwin.ops.reduction import reductions
from meshtwin.runtime.guesses import LastBits, admit
from meshtwin.runtime.tensor import Tensor
from meshtwin.spec import (
    DRAM_MEMORY_CONFIG,
    DataType,
    Layout,
    MemoryConfig,
    Refusal,
    WormholeComputeKernelConfig,
)

_FLOATS = DataType.BFLOAT16, DataType.FLOAT32
_FACTS: dict[str, Any] = {"verified": None, "stepwise": True, "guesses": ["every call"]}


def _wide(name: str, x: Tensor, dtypes: Sequence[DataType] = _FLOATS) -> Tensor:
    """In float32 and in DRAM, so that the steps neither round nor take L1."""
    if x.layout is not Layout.TILE or x.dtype not in dtypes:
        raise Refusal(f"{name} is {x.dtype} in {x.layout}; give tiles of {' or '.join(map(str, dtypes))}")
    return typecast(to_memory_config(x, DRAM_MEMORY_CONFIG), DataType.FLOAT32)


def _finished(name: str, result: Tensor, x: Tensor, memory: MemoryConfig | None) -> Tensor:
    admit(name, [LastBits("its steps, which are in float32 here")])
    return to_memory_config(typecast(result, x.dtype), memory or x.memory_config())


def _ideal_norm(x: torch.Tensor, p: float, dim: Any = None, keepdim: bool = False) -> Any:
    return torch.linalg.vector_norm(x, p, dim, keepdim)


@op(example(Like(dtype=DataType.BFLOAT16), 2.0, dim=1, keepdim=True), ideal=_ideal_norm, error=0.01, **_FACTS)
def moreh_norm(
    input: Tensor,
    p: float,
    *,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    output: Tensor | None = None,
    memory_config: MemoryConfig | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
) -> Tensor:
    """The length of the vectors along `dim`. Only a `p` of 2 is implemented."""
    if p != 2:
        raise NotImplementedError(f"p={p} is not implemented, only 2; use abs, pow and sum")
    x = _wide("input", input)
    result = _finished("moreh_norm", unary.sqrt(reductions.sum(binary.mul(x, x), dim, keepdim)), input, memory_config)
    return result if output is None else copy(result, output)
