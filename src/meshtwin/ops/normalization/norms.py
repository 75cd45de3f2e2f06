"""rms_norm and layer_norm, of rows that lie on one chip."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from meshtwin.ops._define.builder import programmed
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.normalization.call import NormCall, ideal_finish
from meshtwin.ops.normalization.programs import norms as program
from meshtwin.ops.normalization.programs import welford
from meshtwin.ops.normalization.programs.sharded_mean import centred_and_masked, sharded_mean
from meshtwin.ops.normalization.rules import buffers, costs
from meshtwin.ops.normalization.rules.shards import Sharing
from meshtwin.programs.kernel import pack
from meshtwin.programs.values import Stored, Value, keep
from meshtwin.programs.words import cut, plus
from meshtwin.rules.memory import bank_bytes
from meshtwin.runtime.calls import Buffers, Call
from meshtwin.runtime.guesses import LastBits
from meshtwin.runtime.operands import Operand
from meshtwin.spec import (
    TILE_SIZE,
    BufferType,
    DataType,
    Layout,
    MemoryConfig,
    Refusal,
    TensorSpec,
    Topic,
    UnaryWithParam,
    WormholeComputeKernelConfig,
)
from meshtwin.spec.norm_configs import NormConfig

_X, _ROW = Like((2, 33, 70)), Like((1, 70))
_EXAMPLES = example(_X), example(_X, epsilon=0.5, weight=_ROW, bias=_ROW, residual_input_tensor=_X)
_WIDEST_IN_TWO_PASSES = 64 * TILE_SIZE  # TTNN may stream wider rows, with another kernel
_ERROR = 0.01  # the 16-bit register's sums, and the rough reciprocal square root


def ideal_norm(
    x: torch.Tensor,
    weight: Any = None,  # TTNN's golden function takes it by position too
    *,
    centred: bool,
    epsilon: float = 1e-12,
    bias: Any = None,
    residual_input_tensor: Any = None,
    **_: Any,  # TTNN's golden function ignores other keywords
) -> torch.Tensor:
    x = x if residual_input_tensor is None else x + residual_input_tensor
    x = x - x.mean(-1, keepdim=True) if centred else x
    return ideal_finish(x, x.square().mean(-1, keepdim=True), epsilon, weight, bias)


_GUESSES = (
    "an `epsilon` that is NaN",
    "a tensor without dims",
    "rows that stream only because the result is in L1",
)


@op(*_EXAMPLES, ideal=partial(ideal_norm, centred=False), verified="norms, norms_rare", error=_ERROR, guesses=_GUESSES)
def rms_norm(
    input_tensor: Operand,
    *,
    epsilon: float = 1e-12,
    weight: Operand | None = None,
    bias: Operand | None = None,
    residual_input_tensor: Operand | None = None,
    memory_config: MemoryConfig | None = None,
    program_config: NormConfig | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    free_l1: int = 0,
) -> Call:
    """Each row, over the root of its mean square. The default 8-bit sum is
    [off by several percent](../explanation/arithmetic.md#norms) on wide rows.

    Args:
        input_tensor: Floats on a device, interleaved, or sharded by WIDTH or BLOCK.
        epsilon: What is added under the root.
        weight: A factor for each column.
        bias: What is added to each column afterwards.
        residual_input_tensor: What is added to the input first.
        memory_config: Where the result lies; by default, as the input does.
        program_config: The blocks of a sharded input.
        compute_kernel_config: The fidelity and the register.

    Returns:
        A tensor of the input's shape and dtype.

    Example:
        >>> x = ttnn.from_torch(torch.tensor([[4.0, -4.0]]), ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)
        >>> ttnn.to_torch(ttnn.rms_norm(x, epsilon=1e-5)).tolist()
        [[1.0, -1.0]]
    """
    tensors = {"residual_input_tensor": residual_input_tensor, "weight": weight, "bias": bias}
    call = NormCall("rms_norm", input_tensor, program_config, compute_kernel_config, **tensors)
    return normalised(call, epsilon, memory_config, free_l1)


@op(
    *_EXAMPLES,
    ideal=partial(ideal_norm, centred=True),
    verified="norms, norms_more, heads_more, norms_rare",
    error=_ERROR,
    guesses=[
        *_GUESSES,
        "`use_welford` for interleaved rows, unless they are float32 and at most 2048 wide",
        "a row-major input that is streamed, with a residual or in float32",
    ],
)
def layer_norm(
    input_tensor: Operand,
    *,
    epsilon: float = 1e-12,
    weight: Operand | None = None,
    bias: Operand | None = None,
    residual_input_tensor: Operand | None = None,
    memory_config: MemoryConfig | None = None,
    program_config: NormConfig | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    recip_tensor: Operand | None = None,
    free_l1: int = 0,
) -> Call:
    """Each row less its mean, over its standard deviation.

    Args:
        input_tensor: Floats on a device, interleaved, or sharded by WIDTH or BLOCK.
        epsilon: What is added under the root.
        weight: A factor for each column.
        bias: What is added to each column afterwards.
        residual_input_tensor: What is added to the input first.
        memory_config: Where the result lies; by default, as the input does.
        program_config: The blocks of a sharded input.
        compute_kernel_config: The fidelity and the register.
        recip_tensor: 1 / n for each column, which `use_welford` needs. That takes the sums on the vector unit, but
            TTNN ignores it with the 16-bit register, and for shards other than float32.

    Returns:
        A tensor of the input's shape and dtype.

    Example:
        >>> x = ttnn.from_torch(torch.tensor([[1.0, 5.0]]), ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)
        >>> ttnn.to_torch(ttnn.layer_norm(x, epsilon=1e-5)).tolist()
        [[-1.0, 1.0]]
    """
    tensors = {"residual_input_tensor": residual_input_tensor, "weight": weight, "bias": bias}
    call = NormCall("layer_norm", input_tensor, program_config, compute_kernel_config, **tensors)
    if program_config is not None and program_config.use_welford:
        if recip_tensor is None:
            raise Refusal("program_config has use_welford=True, but recip_tensor is None; pass one, or turn that off")
        x = input_tensor
        if x.layout is not Layout.TILE:
            raise Refusal(f"input_tensor is {x.layout}, but use_welford takes tiles; use to_layout, or turn that off")
        is_obeyed = call.t.fp32_dest and (call.shared is None or x.dtype is DataType.FLOAT32)
        if is_obeyed and x.shape and 0 not in x.shape:
            return _by_welford(call, epsilon, memory_config)
    return normalised(call, epsilon, memory_config, free_l1)


def _by_welford(call: NormCall, epsilon: float, memory: MemoryConfig | None) -> Call:
    t, x, shared = call.t, call.x, call.shared
    spec, epsilon, is_exact = call.result_spec(None, memory), call.epsilon(epsilon), x.dtype is DataType.FLOAT32
    needs = None if shared is None else _sharded_buffers(call, spec, shared)
    t.recorded_on_wormhole(Topic.FUNCTIONS)
    if not is_exact:
        t.guess(LastBits("use_welford for interleaved bfloat16 or bfloat8_b, which the simulator cannot run"))
    if shared is None and call.norm.width > _WIDEST_IN_TWO_PASSES:
        t.guess(LastBits(f"use_welford for interleaved rows that are more than {_WIDEST_IN_TWO_PASSES} wide"))

    def result(*tensors: Stored) -> Value:
        rows, residual = program.read(t, tensors[0]), call.value("residual_input_tensor", tensors)
        rows = rows if residual is None else plus(rows, residual) if is_exact else t.fadd(rows, residual)
        rows = rows if isinstance(rows, Stored) else keep(rows, t.format)
        if shared is None:
            return call.finished(welford.on_one_core(t, rows, is_exact), epsilon, tensors, spec)
        vectors = call.value("weight", tensors), call.value("bias", tensors)
        return pack(
            program.affine(t, welford.in_shards(t, shared, rows, epsilon), *vectors, call.norm.width),
            x.format,
        )

    return _call(call, spec, result, needs)


def normalised(
    call: NormCall, epsilon: float, memory: MemoryConfig | None, free_l1: int, activation: UnaryWithParam | None = None
) -> Call:
    t, norm, shared = call.t, call.norm, call.shared
    spec, epsilon = call.result_spec(None, memory), call.epsilon(epsilon)
    if not norm.x.shape:
        t.guess("a tensor without dims")
    if shared is None:
        mean, needs = partial(program.mean_on_one_core, t), _resident_buffers(call, spec, free_l1)
    else:
        mean, needs = partial(sharded_mean, t, shared), _sharded_buffers(call, spec, shared)

    is_untilized = norm.x.layout is Layout.ROW_MAJOR and norm.x.dtype is DataType.FLOAT32  # through the matrix unit
    if is_untilized and not t.fp32_dest:
        raise Refusal(f"input_tensor is rows of {norm.x.dtype}, which need fp32_dest_acc_en; set it, or use tiles")

    bits = 11 if norm.residual is not None and norm.residual.dtype is DataType.FLOAT32 else 8

    def result(*tensors: Stored) -> Value:
        given = t, program.read(t, tensors[0]), call.value("residual_input_tensor", tensors), norm.is_centred
        if shared is not None and norm.is_centred and norm.width % TILE_SIZE:
            rows = centred_and_masked(t, shared, *given[1:3])
        else:
            rows = program.streamed(*given, bits) if needs is None else program.resident(*given, mean)
        y = call.finished(rows, epsilon, tensors, spec, activation=activation)
        return cut(y) if is_untilized else y

    return _call(call, spec, result, needs)


def _call(call: NormCall, spec: TensorSpec, result: Callable[..., Value], needs: Buffers | None) -> Call:
    facts: dict[str, Any] = {"hazards": call.hazards, "buffers": needs, "facts": call.facts, "cost": costs.norm}
    return programmed(call.norm.op, call.reads, spec, result, call.into, call.t, **facts)


def _resident_buffers(call: NormCall, spec: TensorSpec, free_l1: int) -> Buffers | None:
    """None if the rows are streamed. TTNN decides that once it has allocated the result."""
    t, norm = call.t, call.norm
    size = buffers.resident(norm, t.chip, t.fp32_dest)
    result_bytes = bank_bytes(spec, call.machine) if spec.memory_config.buffer_type is BufferType.L1 else 0
    streams = buffers.streams(norm, size, free_l1 - result_bytes)
    if streams != buffers.streams(norm, size, free_l1):
        t.guess("rows that are streamed only if the result takes the lowest place in L1")
    is_float32 = any(each is not None and each.dtype is DataType.FLOAT32 for each in (norm.x, norm.residual))
    if streams and (norm.is_centred or (is_float32 and norm.residual is not None)):
        t.recorded_on_wormhole(Topic.STREAMED_LAYER_NORM)
    if streams and norm.x.layout is Layout.ROW_MAJOR and (is_float32 or norm.residual is not None):
        t.guess("a row-major input that is streamed, with a residual or in float32")
    return None if streams else call.buffers(size, "give weight and bias in TILE_LAYOUT, so that rows can be streamed")


def _sharded_buffers(call: NormCall, spec: TensorSpec, shared: Sharing) -> Buffers:
    norm, own = call.norm, call.x.memory_config
    if norm.is_centred:
        call.t.guesses += call.t.chip.guesses(Topic.SHARDED_LAYER_NORM)
    if not shared.is_rectangle and shared.height > 1:
        call.hazards.append(
            f"{norm.op} has input_tensor in {own}, whose cores are not a rectangle. On the chip, rows after the first "
            f"{TILE_SIZE} then sum in what an idle core happens to hold; here that is zero. Use a full rectangle"
        )
    if spec.memory_config != own:
        call.hazards.append(
            f"{norm.op} has input_tensor in {own} and memory_config {spec.memory_config}. The chip does not reshard, "
            "so its result is garbage; here it is not. Leave memory_config out, and reshard with to_memory_config"
        )
    return call.buffers(buffers.sharded(norm, shared, call.t.fp32_dest), "shard the input over more cores")
