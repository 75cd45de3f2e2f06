"""batch_norm, var, std and moreh_norm, put together from other ops. The chip has a kernel for each."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from meshtwin.ops._define import arguments
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.data_movement.conversion import copy, to_memory_config, typecast
from meshtwin.ops.eltwise import binary, unary
from meshtwin.ops.reduction import reductions
from meshtwin.runtime.guesses import LastBits, admit
from meshtwin.runtime.tensor import Tensor
from meshtwin.spec import (
    DRAM_MEMORY_CONFIG,
    CoreRangeSet,
    DataType,
    Layout,
    MemoryConfig,
    Refusal,
    WormholeComputeKernelConfig,
)

_FLOATS = DataType.BFLOAT16, DataType.FLOAT32
_FACTS: dict[str, Any] = {"verified": None, "stepwise": True, "guesses": ["every call"]}
_CHANNELS = Like((1, 3, 1, 1), 0.5, 2, DataType.BFLOAT16)


def _wide(name: str, x: Tensor, dtypes: Sequence[DataType] = _FLOATS) -> Tensor:
    """In float32 and in DRAM, so that the steps neither round nor take L1."""
    if x.layout is not Layout.TILE or x.dtype not in dtypes:
        raise Refusal(f"{name} is {x.dtype} in {x.layout}; give tiles of {' or '.join(map(str, dtypes))}")
    return typecast(to_memory_config(x, DRAM_MEMORY_CONFIG), DataType.FLOAT32)


def _finished(name: str, result: Tensor, x: Tensor, memory: MemoryConfig | None) -> Tensor:
    admit(name, [LastBits("its steps, which are in float32 here")])
    return to_memory_config(typecast(result, x.dtype), memory or x.memory_config())


def _ideal_batch_norm(
    x: torch.Tensor, *, running_mean: Any, running_var: Any, eps: float = 1e-5, weight: Any = 1, bias: Any = 0, **_: Any
) -> torch.Tensor:
    return (x - running_mean) * (running_var + eps).rsqrt() * weight + bias


@op(
    example(
        Like((2, 3, 5, 40), dtype=DataType.BFLOAT16), running_mean=_CHANNELS, running_var=_CHANNELS, bias=_CHANNELS
    ),
    ideal=_ideal_batch_norm,
    error=0.01,
    **_FACTS,
)
def batch_norm(
    input: Tensor,
    *,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    training: bool = False,
    eps: float = 1e-5,
    momentum: float = 0.1,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    output: Tensor | None = None,
    memory_config: MemoryConfig | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
) -> Tensor:
    """Normalises each channel of an [N, C, H, W] by running statistics of [1, C, 1, 1]. Training is not implemented."""
    arguments.not_implemented(training=training)
    if len(input.shape) != 4 or running_mean is None or running_var is None:
        raise Refusal(f"input is {list(input.shape)}; give [N, C, H, W], a running_mean and a running_var")

    def of_channels(name: str, tensor: Tensor) -> Tensor:
        if list(tensor.shape) != (wanted := [1, input.shape[1], 1, 1]):
            raise Refusal(f"{name} is {list(tensor.shape)}; reshape it to {wanted}")
        return _wide(name, tensor)

    gain = unary.rsqrt(binary.add(of_channels("running_var", running_var), eps))
    result = binary.mul(binary.subtract(_wide("input", input), of_channels("running_mean", running_mean)), gain)
    if weight is not None:
        result = binary.mul(result, of_channels("weight", weight))
    if bias is not None:
        result = binary.add(result, of_channels("bias", bias))
    result = _finished("batch_norm", result, input, memory_config)
    return result if output is None else copy(result, output)


def _spread(name: str, ideal: Callable[..., torch.Tensor], doc: str) -> Callable[..., Any]:
    def rule(
        input_tensor: Tensor,
        dim: int | Sequence[int] | None = None,
        keepdim: bool = False,
        *,
        memory_config: MemoryConfig | None = None,
        compute_kernel_config: WormholeComputeKernelConfig | None = None,
        scalar: float = 1.0,
        correction: bool = True,
        sub_core_grids: CoreRangeSet | None = None,
    ) -> Tensor:
        x = _wide("input_tensor", input_tensor, (*_FLOATS, DataType.BFLOAT8_B))
        means = reductions.mean(x, dim, True)
        if (count := math.prod(x.shape) // max(math.prod(means.shape), 1) - correction) < 1:
            raise Refusal(f"dim {dim} of {list(x.shape)} has too few values; give more, or correction=False")
        centred = binary.subtract(x, means)
        result = binary.mul(reductions.sum(binary.mul(centred, centred), dim, keepdim), scalar**2 / count)
        return _finished(name, unary.sqrt(result) if name == "std" else result, input_tensor, memory_config)

    def exact(
        x: torch.Tensor, dim: Any = None, keepdim: bool = False, scalar: float = 1, correction: bool = True
    ) -> Any:
        return ideal(x * scalar, dim, keepdim=keepdim, correction=int(correction))

    rule.__name__, rule.__doc__ = name, doc
    examples = example(Like(), -1), example(Like(), 1, True, correction=False)
    return op(*examples, ideal=exact, error=0.02, **_FACTS)(rule)


var = _spread("var", torch.var, "The variance along `dim`, or of all. With `correction` it divides by one less.")
std = _spread("std", torch.std, "The square root of `var`.")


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
