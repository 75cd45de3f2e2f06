"""From a call of matmul or linear to a refusal, or to its output spec and everything that decides its bits."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from meshtwin.rules.destination import check_destination, requested
from meshtwin.rules.eltwise import broadcast, elementwise_spec
from meshtwin.rules.matmul.buffers import circular_buffers
from meshtwin.rules.matmul.checks import check_blocking, output_memory
from meshtwin.rules.matmul.defaults import default_blocking
from meshtwin.rules.matmul.problem import Blocking, Problem
from meshtwin.rules.memory import check_placeable
from meshtwin.spec import (
    DRAM_MEMORY_CONFIG,
    BufferType,
    Chip,
    CoreGrid,
    DataType,
    Layout,
    Machine,
    MathFidelity,
    MemoryConfig,
    Refusal,
    TensorSpec,
    UnaryWithParam,
)
from meshtwin.spec.dtypes import BLOCK_FLOATS, FLOATS, TILE_BYTES, tiles

DESTINATION = "optional_output_tensor"


class Compute(NamedTuple):
    """The fields of a compute config that affect values."""

    fidelity: MathFidelity
    wide_register: bool
    packer_l1_acc: bool


class Request(NamedTuple):
    """A call's arguments, as values."""

    a: TensorSpec
    b: TensorSpec
    bias: TensorSpec | None
    transpose_a: bool
    transpose_b: bool
    memory_config: MemoryConfig | None
    dtype: DataType | None
    blocking: Blocking | None
    activation: UnaryWithParam | None
    compute: Compute | None
    core_grid: CoreGrid | None
    destination: TensorSpec | None


@dataclass(frozen=True, eq=False)
class Product:
    """A call that TTNN accepts."""

    output: TensorSpec
    product: TensorSpec  # before a bias that is added separately, which may broadcast it
    problem: Problem
    blocking: Blocking
    circular_bytes: int
    k: int  # in elements
    fidelity: MathFidelity
    fused_bias: bool
    later_activation: UnaryWithParam | None  # a separate op, as a bias is unless it is fused


@lru_cache(maxsize=4096)
def plan_matmul(request: Request, machine: Machine, free_l1: int) -> Product:
    _check_operands(request)
    a_batch, b_batch, (m, k, n), shape = _shapes(request)
    dtype, memory = requested(DESTINATION, request.destination, request.dtype, request.memory_config)
    dtype, memory = dtype or request.a.dtype, memory or DRAM_MEMORY_CONFIG
    if dtype not in FLOATS:
        raise Refusal(f"dtype is {dtype}, but a matmul makes floats; use bfloat16, bfloat8_b, bfloat4_b or float32")
    compute = _compute(request, dtype, machine.chip)
    memories = request.a.memory_config, request.b.memory_config, memory
    tile_bytes = TILE_BYTES[request.a.dtype], TILE_BYTES[request.b.dtype], TILE_BYTES[dtype]
    sizes = max(a_batch, 1), max(b_batch, 1), tiles(m or 1), tiles(k or 1), tiles(n or 1)
    problem = Problem(machine, *sizes, *memories, *tile_bytes, 0, compute.wide_register, compute.packer_l1_acc)
    fused_bias = k > 0 and _fuses_bias(request, problem, n)
    if request.bias is not None and fused_bias:
        problem = problem._replace(bias_tile=TILE_BYTES[request.bias.dtype])

    blocking = request.blocking or default_blocking(problem, request.core_grid, free_l1)
    later_activation = request.activation
    if request.core_grid is not None and later_activation is not None:
        if b_batch > 1:
            raise Refusal("activation with core_grid needs one matrix as input_tensor_b; apply it as a separate op")
        blocking, later_activation = blocking._replace(activation=later_activation), None
    whole = shape if request.bias is None else broadcast(shape, request.bias.shape, "the product and bias")
    try:
        check_blocking(problem, blocking)
        same_size = math.prod(whole) == math.prod(shape)
        product = TensorSpec(whole if same_size else shape, dtype, Layout.TILE, output_memory(problem, blocking))
        check_placeable(product, machine, "the output's memory config")
    except Refusal as refusal:
        if request.blocking is not None:
            raise
        raise Refusal(f"without a program_config TTNN picks {blocking}, and then refuses it: {refusal}") from None

    output = product if same_size else elementwise_spec((product, request.bias or product))
    if request.destination is not None:
        check_destination(DESTINATION, request.destination, output)
        output = request.destination
    circular_bytes = sum(circular_buffers(problem, blocking).values())
    product = output if same_size else product
    return Product(
        output, product, problem, blocking, circular_bytes, k, compute.fidelity, fused_bias, later_activation
    )


def _check_operands(request: Request) -> None:
    for name, spec in (("input_tensor_a", request.a), ("input_tensor_b", request.b)):
        if spec.layout is not Layout.TILE:
            raise Refusal(f"{name} is {spec.layout}, but a matmul takes tiles; use to_layout({name}, TILE_LAYOUT)")
        if not spec.shape:
            raise Refusal(f"{name} has no dims; give it at least one, or use mul")
        if request.activation is not None and spec.memory_config.is_sharded():
            raise Refusal(f"activation cannot be used while {name} is sharded; set the config's fused_activation")
    for name, each in (("input_tensor_a", request.a), ("input_tensor_b", request.b), ("bias", request.bias)):
        if each is not None and each.dtype not in FLOATS:
            raise Refusal(f"{name} is {each.dtype}, but a matmul takes floats; make it with a dtype such as bfloat16")
    if request.core_grid is not None and request.blocking is not None:
        raise Refusal(f"core_grid is {request.core_grid}, but program_config has a grid too; pass only one of them")


def _shapes(request: Request) -> tuple[int, int, tuple[int, int, int], tuple[int, ...]]:
    """How many matrices A and B have, M, K and N, and the product's shape."""
    a, b = tuple(request.a.shape), tuple(request.b.shape)
    for name, shape, transposed in (("a", a, request.transpose_a), ("b", b, request.transpose_b)):
        if transposed and len(shape) < 2:
            raise Refusal(f"transpose_{name} needs a matrix, but input_tensor_{name} is {list(shape)}; leave it out")
    m, k = a[:-3:-1] if request.transpose_a else (1, *a)[-2:]
    depth, n = b[:-3:-1] if request.transpose_b else b[-2:] if len(b) > 1 else (b[0], 1)
    shapes = f"input_tensor_a is {list(a)} and input_tensor_b is {list(b)}"
    if k != depth:
        raise Refusal(f"{shapes}, so K is {k} in one and {depth} in the other; make them equal, or transpose one")
    rank = max(len(a), len(b))
    a_batch, b_batch = ((1,) * (rank - max(len(shape), 2)) + shape[:-2] for shape in (a, b))
    if a_batch != b_batch and 1 not in (math.prod(a_batch), math.prod(b_batch)):
        raise Refusal(f"{shapes}, whose batch dims differ; make them equal, or all 1 in one of the two")
    batch = a_batch if math.prod(b_batch) == 1 else b_batch
    return math.prod(a_batch), math.prod(b_batch), (m, k, n), (*batch, *[m] * (len(a) > 1), *[n] * (len(b) > 1))


def _compute(request: Request, dtype: DataType, chip: Chip) -> Compute:
    given, dtypes = request.compute, {request.a.dtype, request.b.dtype}
    if given is not None and given.fidelity is not MathFidelity.Invalid:
        return given
    tuned = request.blocking is not None or request.core_grid is not None
    fidelity = MathFidelity.LoFi if tuned or dtypes <= BLOCK_FLOATS else MathFidelity.HiFi2
    if dtypes == {DataType.FLOAT32}:
        fidelity = chip.accurate_fidelity
    wide = dtype is DataType.FLOAT32
    return Compute(fidelity, wide, not wide) if given is None else given._replace(fidelity=fidelity)


def _fuses_bias(request: Request, problem: Problem, columns: int) -> bool:
    """Without a config, TTNN's source fuses only where it knows that it will not pick the plain kernel."""
    bias = request.bias
    if bias is None or bias.layout is not Layout.TILE or len(request.b.shape) < 2:
        return False
    if bias.shape[-1:] != (columns,) or math.prod(bias.shape) != columns:
        return False
    if request.blocking is not None:
        return request.blocking.family != "reuse"
    if request.core_grid is not None:
        return problem.b_batch == 1
    in_l1 = problem.out_memory.buffer_type is BufferType.L1
    return problem.all_dram or (problem.a_memory.is_sharded() and not in_l1)
