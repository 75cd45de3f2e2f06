"""A call of matmul or linear as values, and what follows from its operands alone."""

from __future__ import annotations

import math
from typing import NamedTuple

from meshtwin.ops.matmul.rules.blocking import Blocking
from meshtwin.rules.memory import check_not_nd
from meshtwin.spec import (
    Chip,
    CoreGrid,
    CoreRangeSet,
    DataType,
    Layout,
    MathFidelity,
    MemoryConfig,
    Refusal,
    TensorSpec,
    Tile,
    UnaryWithParam,
    WormholeComputeKernelConfig,
)
from meshtwin.spec.dtypes import BLOCK_FLOATS, FLOATS
from meshtwin.spec.global_cb import GlobalCbSpec
from meshtwin.spec.value import optional

NO_FIDELITY = "compute_kernel_config has no math_fidelity, so the default is used; set one"


class Compute(NamedTuple):
    """The fields of a compute config that affect values or verdicts."""

    fidelity: MathFidelity
    fp32_dest: bool
    packer_l1_acc: bool
    full_sync: bool = False

    @staticmethod
    def of(config: WormholeComputeKernelConfig | None) -> Compute | None:
        if optional("compute_kernel_config", config, WormholeComputeKernelConfig) is None or config is None:
            return None
        return Compute(config.math_fidelity, config.fp32_dest_acc_en, config.packer_l1_acc, config.dst_full_sync_en)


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
    output_tile: Tile | None
    global_cb: GlobalCbSpec | None = None
    sub_device: CoreRangeSet | None = None


def check_operands(request: Request) -> None:
    for name, spec in (("input_tensor_a", request.a), ("input_tensor_b", request.b)):
        if spec.layout is not Layout.TILE:
            raise Refusal(f"{name} is {spec.layout}, but a matmul takes tiles; use to_layout({name}, TILE_LAYOUT)")
        check_not_nd("a matmul", name, spec.memory_config)
        if not spec.shape:
            raise Refusal(f"{name} has no dims; give it at least one, or use mul")
        if request.activation is not None and spec.memory_config.is_sharded():
            raise Refusal(f"activation cannot be used while {name} is sharded; set the config's fused_activation")
    for name, each in (("input_tensor_a", request.a), ("input_tensor_b", request.b), ("bias", request.bias)):
        if each is not None and each.dtype not in FLOATS:
            raise Refusal(f"{name} is {each.dtype}, but a matmul takes floats; make it with a dtype such as bfloat16")
    if request.core_grid is not None and request.blocking is not None:
        raise Refusal(f"core_grid is {request.core_grid}, but program_config has a grid too; pass only one of them")


def shapes_of(request: Request) -> tuple[int, int, tuple[int, int, int], tuple[int, ...]]:
    """How many matrices A and B have, M, K and N, and the product's shape."""
    a, b = tuple(request.a.shape), tuple(request.b.shape)
    for name, shape, transposed in (("a", a, request.transpose_a), ("b", b, request.transpose_b)):
        if transposed and len(shape) < 2:
            raise Refusal(f"transpose_{name} needs a matrix, but input_tensor_{name} is {list(shape)}; leave it out")
    m, k = a[:-3:-1] if request.transpose_a else (1, *a)[-2:]
    depth, n = b[:-3:-1] if request.transpose_b else b[-2:] if len(b) > 1 else (b[0], 1)
    shapes = f"input_tensor_a is {list(a)} and input_tensor_b is {list(b)}"
    if k != depth:
        raise Refusal(  # programs match on the first sentence, which is TTNN's
            f"The width of the first tensor must be equal to the height of the second tensor. Here {shapes}, "
            f"so K is {k} in one and {depth} in the other; make them equal, or transpose one"
        )
    rank = max(len(a), len(b))
    a_batch, b_batch = ((1,) * (rank - max(len(shape), 2)) + shape[:-2] for shape in (a, b))
    if a_batch != b_batch and 1 not in (math.prod(a_batch), math.prod(b_batch)):
        raise Refusal(f"{shapes}, whose batch dims differ; make them equal, or all 1 in one of the two")
    batch = a_batch if math.prod(b_batch) == 1 else b_batch
    return math.prod(a_batch), math.prod(b_batch), (m, k, n), (*batch, *[m] * (len(a) > 1), *[n] * (len(b) > 1))


def compute_of(request: Request, dtype: DataType, chip: Chip, guesses: list[str]) -> Compute:
    dtypes = {request.a.dtype, request.b.dtype}
    tuned = request.blocking is not None or request.core_grid is not None
    fidelity = MathFidelity.LoFi if tuned or dtypes <= BLOCK_FLOATS else MathFidelity.HiFi2
    if dtypes == {DataType.FLOAT32}:
        fidelity = chip.accurate_fidelity
    fp32_dest = dtype is DataType.FLOAT32
    if request.compute is None and fp32_dest and dtypes != {DataType.FLOAT32}:
        guesses.append("the default compute_kernel_config for a float32 result of other operands")
    return or_default(request.compute, Compute(fidelity, fp32_dest, not fp32_dest), guesses)


def or_default(given: Compute | None, default: Compute, guesses: list[str]) -> Compute:
    if given is None or given.fidelity is not MathFidelity.Invalid:
        return given or default
    guesses.append(NO_FIDELITY)
    return given._replace(fidelity=default.fidelity)


def check_float_result(dtype: DataType) -> None:
    if dtype not in FLOATS:
        raise Refusal(f"dtype is {dtype}, but a matmul makes floats; use bfloat16, bfloat8_b, bfloat4_b or float32")
