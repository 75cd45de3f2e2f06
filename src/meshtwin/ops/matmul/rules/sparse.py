"""The rules of sparse_matmul: which matrices meet, and the kernel that multiplies each pair."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from meshtwin.ops.matmul.rules.costs import MatmulCost
from meshtwin.ops.matmul.rules.kinds import Wide
from meshtwin.ops.matmul.rules.plan import DESTINATION, Product, plan_matmul
from meshtwin.ops.matmul.rules.problem import Pair, Problem
from meshtwin.ops.matmul.rules.request import Request
from meshtwin.rules.costs import Work
from meshtwin.rules.cycles import Cycles
from meshtwin.rules.destination import requested
from meshtwin.rules.memory import check_placeable
from meshtwin.rules.operands import Named, check_dtype, check_interleaved
from meshtwin.spec import DRAM_MEMORY_CONFIG, DataType, Layout, Machine, Refusal, TensorSpec
from meshtwin.spec.dtypes import divisors, tiles

_UNMEASURED = "no sparse_matmul was measured: its products count as one batched matmul"


class Pairing(NamedTuple):
    """Entry n stands for the product of B's matrix n % `group`, or the one that an index there names, with one of A."""

    batch: tuple[int, ...]  # of the result
    group: int
    repeats_a: bool  # each matrix of A meets a whole group. Otherwise entry n takes matrix n

    @property
    def entries(self) -> int:
        return math.prod(self.batch)


@dataclass(frozen=True)
class Sparse(Wide):
    """It goes through the entries one by one, and multiplies those that are set."""

    entries: int = 1
    products: int | None = None  # how many are set, if the arguments tell

    name = "1D sparse"

    def check_shares(self, problem: Problem) -> None:
        super().check_shares(problem)
        if (cores := self.core_count(problem)) > self.grid.x and cores % self.grid.x:
            raise Refusal(
                f"the {cores} cores that get work do not fill whole rows of the {self.grid.x}x{self.grid.y} grid, so "
                f"the multicast would hang; use a grid whose width is one of {divisors(cores)}"
            )

    def operand_tiles(self, problem: Problem) -> Pair:
        blocks = 2 if self.entries > 1 or problem.depth > self.in0_block_w else 1
        return blocks * self.in0_block_w * self.block[0], blocks * self.in0_block_w * self.block[1]


def pairing_of(a: Named, b: Named, a_is_sparse: bool, b_is_sparse: bool, indices: Named | None) -> Pairing:
    if not (a_is_sparse or b_is_sparse):
        raise Refusal("is_input_a_sparse and is_input_b_sparse are both False; set one, or use matmul")
    for each in (a, b):
        if len(each.shape) < 2 or 0 in each.shape:
            raise Refusal(f"{each.name} is {list(each.shape)}; give it one or more matrices that are not empty")
    of_a, of_b = tuple(a.shape[:-2]), tuple(b.shape[:-2])
    if indices is not None:
        of_b = *of_b[:-1], _count_indices(indices, b, b_is_sparse)
    batch = (*of_a, *of_b) if not a_is_sparse else of_b if b_is_sparse else of_a
    return Pairing(batch, math.prod(of_b), not a_is_sparse)


def check_enough_of_a(a: Named, pairing: Pairing) -> None:
    if not pairing.repeats_a and (matrices := math.prod(a.shape[:-2])) < pairing.entries:
        raise Refusal(
            f"input_tensor_a has {matrices} matrices for {pairing.entries} products, so the chip would read other "
            "memory; give it one for each, or set is_input_a_sparse=False"
        )


def _count_indices(indices: Named, b: Named, b_is_sparse: bool) -> int:
    if not b_is_sparse:
        raise Refusal("indices choose among the matrices of input_tensor_b; leave is_input_b_sparse at True")
    if len(b.shape) < 3 or math.prod(b.shape[:-3]) != 1:
        raise Refusal(f"input_tensor_b is {list(b.shape)}; with indices, give it the shape [1, E, K, N]")
    if indices.dtype is not DataType.UINT16 or indices.layout is not Layout.ROW_MAJOR:
        raise Refusal(f"indices is {indices.dtype} in {indices.layout}; give uint16 in ROW_MAJOR_LAYOUT")
    if math.prod(indices.shape[:-1]) != 1 or not 1 <= math.prod(indices.shape) <= b.shape[-3]:
        raise Refusal(f"indices is {list(indices.shape)}; give one row of 1 to {b.shape[-3]}, for the matrices of B")
    return math.prod(indices.shape)


def check_sparsity(sparsity: Named, pairing: Pairing, is_read: bool) -> None:
    """`pairing` is that without indices, even if the call has some."""
    if sparsity.layout is not Layout.ROW_MAJOR:
        raise Refusal(f"sparsity is {sparsity.layout}; convert it with to_layout(sparsity, ROW_MAJOR_LAYOUT)")
    if (volume := math.prod(sparsity.shape)) != pairing.entries:
        raise Refusal(
            f"sparsity {list(sparsity.shape)} has {volume} entries, and the operands make {list(pairing.batch)} "
            "products; give one entry for each"
        )
    if is_read and sparsity.dtype not in (DataType.BFLOAT16, DataType.UINT16):
        raise Refusal(f"sparsity is {sparsity.dtype}, but the chip reads entries of 16 bits; use bfloat16")
    if is_read and (1, *sparsity.shape)[-1] != pairing.group:
        raise Refusal(
            f"sparsity is {list(sparsity.shape)}, but the chip reads a row of it as one entry for each of the "
            f"{pairing.group} matrices of input_tensor_b; reshape it to a last dim of {pairing.group}"
        )


def check_nnz(nnz: int, pairing: Pairing, has_indices: bool) -> None:
    if has_indices:
        raise Refusal(f"nnz is {nnz}, but indices give the number of products; leave out nnz")
    if not 0 < nnz <= pairing.entries:
        raise Refusal(f"nnz is {nnz}; give the number of set entries, from 1 to {pairing.entries}, or leave it out")


def check_bias(bias: Named, b: Named, has_indices: bool) -> None:
    if not has_indices:
        raise Refusal("bias needs indices, which choose its rows; give those, or add the bias afterwards")
    check_dtype(bias, [DataType.BFLOAT16])
    check_interleaved(bias)
    wanted = [b.shape[-3], 1, b.shape[-1]]
    experts, rows, width = (0, 0, 0, *bias.shape)[-3:]
    in_tiles = math.prod(bias.shape[:-3]), experts, tiles(rows), tiles(width)
    if bias.layout is not Layout.TILE or in_tiles != (1, wanted[0], 1, tiles(wanted[2])):
        raise Refusal(f"bias is {list(bias.shape)} in {bias.layout}; give {wanted} in TILE_LAYOUT")


def plan_sparse(
    asked: Request, pairing: Pairing, products: int | None, machine: Machine
) -> tuple[Request, Product, TensorSpec]:
    """The request and the plan for one pair of matrices, and the spec of the whole result."""
    if type(asked.blocking) is not Wide:
        raise Refusal("program_config must be a MatmulMultiCoreReuseMultiCast1DProgramConfig with mcast_in0=True")
    dtype, memory = requested(DESTINATION, asked.destination, asked.dtype, asked.memory_config)
    settings: dict[str, Any] = vars(asked.blocking) | {"fuse_batch": False, "activation": None}
    a, depth = _one_matrix(asked.a), asked.b.shape[-2]
    one = asked._replace(
        a=a.replace(shape=(a.shape[0], depth)) if tiles(a.shape[1]) == tiles(depth) else a,  # TTNN compares only tiles
        b=_one_matrix(asked.b),
        bias=asked.bias and _one_matrix(asked.bias).replace(shape=(1, asked.b.shape[-1])),
        blocking=Sparse(**settings, entries=pairing.entries, products=products),
        dtype=dtype,
        memory_config=None,
        destination=None,
    )
    plan = plan_matmul(one, machine, 0)
    output = plan.output.replace(shape=(*pairing.batch, *plan.output.shape), memory_config=memory or DRAM_MEMORY_CONFIG)
    check_placeable(output, machine, "the output's memory config")
    return one, plan, output


def ignored_activation(asked: Request) -> list[str]:
    """The hazard of a config that has one."""
    if asked.blocking is None or asked.blocking.activation is None:
        return []
    return [
        f"sparse_matmul ignores fused_activation={asked.blocking.activation}, as it does on hardware, so the products "
        "have none. Leave it out, and apply it as a separate op"
    ]


def cost(one: Request, plan: Product, products: int | None, work: Work) -> Cycles | None:
    """Unknown where only the values of `sparsity` tell how many products there are."""
    if products is None:
        return None
    plain = Wide(**{each.name: getattr(plan.blocking, each.name) for each in fields(Wide)})
    batched = replace(plan, blocking=plain, problem=plan.problem._replace(b_batch=products))
    zeros = work.output.written(work.output.count * (work.output.batch > products))
    return (zeros + (MatmulCost(one, batched)(work) or 0)).doubted(_UNMEASURED)


def _one_matrix(spec: TensorSpec) -> TensorSpec:
    """The kernel reads shards as it reads interleaved memory."""
    return spec.replace(shape=spec.shape[-2:], memory_config=DRAM_MEMORY_CONFIG)


def is_compact(destination: TensorSpec, output: TensorSpec, nnz: int | None) -> bool:
    """Whether the destination has room only for the products."""
    compact = None if nnz is None else [1, nnz, *output.shape[-2:]]
    if list(destination.shape) not in (list(output.shape), compact):
        raise Refusal(
            f"{DESTINATION} is {list(destination.shape)}; give it the result's shape, {list(output.shape)}, "
            f"or with nnz, {compact or '[1, nnz, M, N]'}"
        )
    return destination.shape != output.shape
