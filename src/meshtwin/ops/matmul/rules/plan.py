"""From a call of matmul or linear to a refusal, or to its output spec and everything that decides its bits."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import lru_cache

from meshtwin.ops.matmul.rules.blocking import Blocking
from meshtwin.ops.matmul.rules.defaults import default_blocking
from meshtwin.ops.matmul.rules.fusion import check_fused_activation, fuses_bias
from meshtwin.ops.matmul.rules.kinds import Reuse
from meshtwin.ops.matmul.rules.problem import Problem
from meshtwin.ops.matmul.rules.request import Request, check_float_result, check_operands, compute_of, shapes_of
from meshtwin.ops.matmul.rules.ring import Ring
from meshtwin.ops.matmul.rules.tiles import check_later_ops, check_tiles, output_tile, product_tile
from meshtwin.rules.destination import check_destination, requested
from meshtwin.rules.eltwise import broadcast, elementwise_spec
from meshtwin.rules.memory import check_placeable, check_shards
from meshtwin.rules.shard_cores import cores_in_order
from meshtwin.spec import (
    DRAM_MEMORY_CONFIG,
    BufferType,
    Machine,
    MathFidelity,
    Refusal,
    ShardSpec,
    TensorSpec,
    Topic,
    UnaryWithParam,
)
from meshtwin.spec.dtypes import TILE_BYTES, ceil_div, tiles

DESTINATION = "optional_output_tensor"


@dataclass(frozen=True, eq=False)
class Product:
    """A call that TTNN accepts."""

    output: TensorSpec
    product: TensorSpec  # before a bias that is added separately, which may broadcast it
    problem: Problem
    blocking: Blocking
    cores: int  # that multiply
    circular_bytes: int
    k: int  # in elements
    fidelity: MathFidelity
    fused_bias: bool
    later_activation: UnaryWithParam | None  # a separate op, as a bias is unless it is fused
    guesses: tuple[str, ...]  # what could change a value, and was only read from TTNN's source


@lru_cache(maxsize=4096)
def plan_matmul(request: Request, machine: Machine, free_l1: int) -> Product:
    check_operands(request)
    a_batch, b_batch, (m, k, n), shape = shapes_of(request)
    dtype, memory = requested(DESTINATION, request.destination, request.dtype, request.memory_config)
    dtype, memory = dtype or request.a.dtype, memory or DRAM_MEMORY_CONFIG
    check_float_result(dtype)
    guesses: list[str] = []
    compute = compute_of(request, dtype, machine.chip, guesses)
    memories = request.a.memory_config, request.b.memory_config, memory
    tile_bytes = TILE_BYTES[request.a.dtype], TILE_BYTES[request.b.dtype], TILE_BYTES[dtype]
    tile = product_tile(request, guesses)
    height, width = tile.tile_shape
    sizes = max(a_batch, 1), max(b_batch, 1), ceil_div(m or 1, height), tiles(k or 1), ceil_div(n or 1, width)
    registers = compute.fp32_dest, compute.packer_l1_acc, compute.full_sync
    problem = Problem(
        machine,
        *sizes,
        *memories,
        *tile_bytes,
        0,
        *registers,
        request.transpose_a,
        tile,
        output_tile(request, tile, memory),
        request.global_cb,
        request.sub_device,
    )
    fused = request.bias if k > 0 and fuses_bias(request, problem, (m, n), guesses) else None
    if fused is not None:
        problem = problem._replace(bias_tile=TILE_BYTES[fused.dtype])

    blocking, later_activation = _blocking(request, problem, free_l1, guesses)
    reads_in_place = fused is not None and blocking.reads_bias_shards and fused.memory_config.is_sharded()
    problem = problem._replace(  # only now, since TTNN's defaults reckon with the bytes of full tiles
        a_tile=request.a.tile.get_tile_size(request.a.dtype),
        b_tile=request.b.tile.get_tile_size(request.b.dtype),
        out_tile=tile.get_tile_size(dtype),
        bias_tile=0 if fused is None or reads_in_place else tile.get_tile_size(fused.dtype),
    )
    whole = shape if request.bias is None else broadcast(shape, request.bias.shape, "the product and bias")
    same_size = math.prod(whole) == math.prod(shape)
    try:
        check_tiles(request, problem, blocking, fused)
        _check_ring(request, blocking)
        blocking.check(problem)
        _check_ranks(request)
        _check_transposes(request, problem, blocking, guesses)
        if fused is not None:
            blocking.check_bias(problem, fused.memory_config)
        product = TensorSpec(
            whole if same_size else shape,
            dtype,
            blocking.output_layout,
            blocking.output_memory(problem),
            tile=problem.output_tile,
        )
        check_placeable(product, machine, "the output's memory config")
    except Refusal as refusal:
        if request.blocking is not None:
            raise
        raise Refusal(f"without a program_config TTNN picks {blocking}, and then refuses it: {refusal}") from None
    check_later_ops(product, request.bias if fused is None else None, later_activation is not None)
    guesses += blocking.guesses(problem)
    if problem.b_memory.is_sharded() and problem.b_memory.buffer_type is BufferType.DRAM:
        guesses += machine.chip.guesses(Topic.SHARDS_IN_DRAM)
    if request.transpose_a:
        guesses += machine.chip.guesses(Topic.OTHER_MATMULS)

    output = product if same_size else elementwise_spec((product, request.bias or product))
    if request.destination is not None:
        check_destination(DESTINATION, request.destination, _in_ranges_of(request.destination, output))
        output = request.destination
    return Product(
        output=output,
        product=output if same_size else product,
        problem=problem,
        blocking=blocking,
        cores=blocking.core_count(problem),
        circular_bytes=sum(blocking.circular_buffers(problem).values()),
        k=k,
        fidelity=compute.fidelity,
        fused_bias=fused is not None,
        later_activation=later_activation,
        guesses=tuple(dict.fromkeys(guesses)) if k and math.prod(shape) else (),
    )


def _blocking(
    request: Request, problem: Problem, free_l1: int, guesses: list[str]
) -> tuple[Blocking, UnaryWithParam | None]:
    """With the activation that it fuses, and then the one that is left for an op of its own."""
    blocking = request.blocking or default_blocking(problem, request.core_grid, free_l1, guesses)
    later = request.activation
    if request.core_grid is not None and later is not None:
        if problem.b_batch > 1:
            raise Refusal("activation with core_grid needs one matrix as input_tensor_b; apply it as a separate op")
        blocking, later = replace(blocking, activation=later), None
    check_fused_activation(blocking.activation)
    return blocking, later


def _check_ranks(request: Request) -> None:
    a, b = request.a.shape, request.b.shape
    if isinstance(request.blocking, Reuse) and len(a) != max(len(b), 2):
        raise Refusal(
            f"input_tensor_a is {list(a)} and input_tensor_b is {list(b)}, but MatmulMultiCoreReuseProgramConfig needs "
            "the same rank; unsqueeze one of them"
        )


def _check_ring(request: Request, blocking: Blocking) -> None:
    extras = {"bias": request.bias, "transpose_a": request.transpose_a, "transpose_b": request.transpose_b}
    for name, value in extras.items():
        if value and isinstance(blocking, Ring):
            raise Refusal(f"a program_config with gather_in0 takes no {name}; apply that as an op of its own")


def _in_ranges_of(destination: TensorSpec, output: TensorSpec) -> TensorSpec:
    """A destination may cut the output's cores into other rectangles. In another order, it would be shuffled."""
    given, made = destination.memory_config.shard_spec, output.memory_config.shard_spec
    if (
        not given
        or not made
        or cores_in_order(given.grid, made.orientation) != cores_in_order(made.grid, made.orientation)
    ):
        return output
    shards = ShardSpec(given.grid, made.shape, made.orientation)
    return output.replace(memory_config=output.memory_config._with_shards(shards))


def _check_transposes(request: Request, problem: Problem, blocking: Blocking, guesses: list[str]) -> None:
    folds_batch = blocking.fuse_batch and not blocking.whole_matrices and problem.a_batch > 1
    if request.transpose_a and folds_batch and problem.rows > 1:
        raise Refusal(
            f"transpose_a cannot fuse a batch of {problem.a_batch} matrices that are {problem.rows} tiles high; "
            "set fuse_batch=False, or transpose input_tensor_a first"
        )
    for letter, spec, transposed in (("a", request.a, request.transpose_a), ("b", request.b, request.transpose_b)):
        if not transposed:
            continue
        name, (*batch, height, width) = f"input_tensor_{letter}", spec.shape
        if spec.memory_config.is_sharded():
            guesses.append("an operand that is both sharded and transposed")
        if blocking.transposes_first:
            check_shards(spec.replace(shape=(*batch, width, height)), f"the memory config of the transposed {name}")
        if blocking.transposes_first and request.bias is not None:
            if height != width:
                raise Refusal(f"this kernel takes no bias with transpose_{letter}; transpose {name} first")
            guesses.append("a bias with a transposed operand in the plain kernel")
