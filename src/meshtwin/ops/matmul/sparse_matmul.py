"""sparse_matmul. A program turns the sparsity into routes, which the tuned kernel follows."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from meshtwin.backends.formats import Format
from meshtwin.backends.protocol import NONE, MatmulPlan
from meshtwin.ops._define.builder import Builder, Finding, call_of, ref
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops._define.examples import indices as some_indices
from meshtwin.ops.matmul.products import Multiplier, buffers_of, request
from meshtwin.ops.matmul.rules import sparse
from meshtwin.ops.matmul.rules.plan import DESTINATION
from meshtwin.programs.lowering import Write
from meshtwin.programs.values import Stored, Value, divided, equal, fold, indexed, keep, select, within
from meshtwin.rules.destination import check_destination
from meshtwin.rules.placement import propagate
from meshtwin.runtime.calls import Call
from meshtwin.runtime.commands import RunRoutedMatmul
from meshtwin.runtime.launches import Select, by_numerics, product_jobs
from meshtwin.runtime.operands import Operand, common_devices, destination, present, spec_of
from meshtwin.runtime.resolver import Ref, Resolver
from meshtwin.spec import (
    CoreGrid,
    DataType,
    HazardWarning,
    MatmulMultiCoreReuseMultiCast1DProgramConfig,
    MemoryConfig,
    ProgramConfig,
    Refusal,
    SubDeviceId,
    Tile,
    WormholeComputeKernelConfig,
)

_PADDING_OF_B = "a K beyond that of input_tensor_b, whose padding the chip multiplies, and which counts as zeros here"


@dataclass(frozen=True)
class MultiplyRouted:
    """The tuned matmul, of the pairs of matrices that `routes` names."""

    plan: MatmulPlan
    out: Ref
    a: Ref
    w: Ref
    bias: Ref | None
    routes: Ref

    def resolve(self, resolver: Resolver) -> None:
        numbers = [each.number for each in (self.routes, self.a, self.w, self.bias) if each is not None]
        work = resolver.jobs(*numbers, *resolver.operands)
        table = np.column_stack([product_jobs(work.table[:, 1 : len(numbers)]), work.table[:, 0]]).astype(np.int32)
        arrays = resolver.write(self.out, work.slots), self.a, self.w, self.bias, self.routes
        resolver.issue(RunRoutedMatmul(by_numerics(self.plan), table), *arrays)


def _ideal(
    a: torch.Tensor,
    b: torch.Tensor,
    sparsity: torch.Tensor,
    nnz: int | None = None,
    is_input_a_sparse: bool = False,
    is_input_b_sparse: bool = True,
    indices: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    optional_output_tensor: torch.Tensor | None = None,
) -> torch.Tensor:
    depth = min(a.shape[-1], b.shape[-2])
    left, right = a.reshape(-1, *a.shape[-2:])[..., :depth], b.reshape(-1, *b.shape[-2:])[:, :depth]
    group = torch.arange(len(right)) if indices is None else indices.flatten().long()
    of_b = b.shape[:-2] if indices is None else (*b.shape[:-3], len(group))
    batch = (*a.shape[:-2], *of_b) if not is_input_a_sparse else of_b if is_input_b_sparse else a.shape[:-2]
    flags = sparsity.flatten()
    live = ((flags != 0) | flags.signbit()).nonzero().flatten().tolist() if indices is None else range(math.prod(batch))
    out = a.new_zeros(*batch, a.shape[-2], b.shape[-1])
    is_compact = optional_output_tensor is not None and optional_output_tensor.shape != out.shape
    matrices = out.view(-1, *out.shape[-2:])
    for n in live:
        expert = group[n % len(group)]
        matrices[n] = left[n if is_input_a_sparse else n // len(group)] @ right[expert]
        matrices[n] += 0 if bias is None else F.pad(bias.flatten(0, -3)[expert, 0], (0, b.shape[-1] - bias.shape[-1]))
    return matrices[list(live)][None] if is_compact else out


def _example(a: tuple[int, ...], sparsity: tuple[int, ...], **options: Any) -> Any:
    config = MatmulMultiCoreReuseMultiCast1DProgramConfig(
        compute_with_storage_grid_size=(2, 1),
        in0_block_w=1,
        out_subblock_h=1,
        out_subblock_w=1,
        per_core_M=1,
        per_core_N=1,
        fuse_batch=False,
        mcast_in0=True,
    )
    flags = some_indices(*sparsity, below=2, dtype=DataType.UINT16)
    return example(Like(a), Like((1, 3, 70, 40)), sparsity=flags, program_config=config, **options)


@op(
    _example((1, 2, 5, 70), (1, 2, 1, 3)),
    _example((1, 3, 5, 70), (1, 3), is_input_a_sparse=True),
    _example((2, 3, 1, 70), (2, 3), is_input_a_sparse=True, is_input_b_sparse=False),
    _example(
        (1, 1, 5, 70),
        (1, 3),
        indices=some_indices(2, below=3, dtype=DataType.UINT16),
        bias=Like((3, 1, 40), dtype=DataType.BFLOAT16),
    ),
    ideal=_ideal,
    verified="experts",
    error=0.04,  # LoFi is the default
    any_tile=True,
    guesses=["what `matmul` warns for", "sharded tensors", "a K beyond that of `input_tensor_b`"],
)
def sparse_matmul(
    input_tensor_a: Operand,
    input_tensor_b: Operand,
    *,
    sparsity: Operand,
    program_config: ProgramConfig,
    nnz: int | None = None,
    is_input_a_sparse: bool = False,
    is_input_b_sparse: bool = True,
    memory_config: MemoryConfig | None = None,
    dtype: DataType | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    core_grid: CoreGrid | None = None,
    output_tile: Tile | None = None,
    optional_output_tensor: Operand | None = None,
    global_cb: None = None,
    sub_device_id: SubDeviceId | None = None,
    indices: Operand | None = None,
    bias: Operand | None = None,
) -> Call:
    """The products of those matrices whose entry in `sparsity` has any bit set, by default in LoFi. The other matrices
    of the result are zeros: they take no work, and their weights are not read. The two K need only have as many
    tiles. As in TTNN, `core_grid` is refused. The config's `fused_activation` has no effect, which is a hazard.

    Args:
        input_tensor_a: [a..., M, K], in tiles.
        input_tensor_b: [b..., K, N], in tiles, with E matrices.
        sparsity: Row-major bfloat16, with an entry for each matrix of the result, in rows of E.
        program_config: A MatmulMultiCoreReuseMultiCast1DProgramConfig with `mcast_in0`.
        nnz: The number of set entries on each device. Any other is a hazard, because the chip would hang.
        is_input_a_sparse: Whether A has a matrix for each product. Otherwise each of its matrices meets all of B's.
        is_input_b_sparse: Whether B has a matrix for each product, if A has. Otherwise its matrices repeat.
        optional_output_tensor: With `nnz`, it may be [1, nnz, M, N], and then gets only the products.
        indices: One row-major row of uint16. B[indices] takes the place of B, and `sparsity` is not read.
        bias: With `indices`, [E, 1, N]: a row to add for each matrix of B. Further rows of its tiles are not read.

    Returns:
        [a..., b..., M, N]; if both are sparse, [b..., M, N]; and if only A is, [a..., M, N].

    Example:
        >>> a = ttnn.ones([1, 32], ttnn.bfloat16, ttnn.TILE_LAYOUT, device)
        >>> experts = ttnn.ones([3, 32, 32], ttnn.bfloat16, ttnn.TILE_LAYOUT, device)
        >>> chosen = ttnn.from_torch(torch.tensor([[0.5, 0.0, 2.0]]), ttnn.bfloat16, device=device)
        >>> config = ttnn.MatmulMultiCoreReuseMultiCast1DProgramConfig(
        ...     compute_with_storage_grid_size=(1, 1), in0_block_w=1, out_subblock_h=1, out_subblock_w=1,
        ...     per_core_M=1, per_core_N=1, fuse_batch=False, mcast_in0=True)
        >>> ttnn.to_torch(ttnn.sparse_matmul(a, experts, sparsity=chosen, program_config=config))[:, 0, 0].tolist()
        [32.0, 0.0, 32.0]
    """
    a, b, into = input_tensor_a, input_tensor_b, optional_output_tensor
    operands, sides = present(a, b, sparsity, indices, bias), (a, b, is_input_a_sparse, is_input_b_sparse)
    pairing = sparse.pairing_of(*sides, indices)
    sparse.check_sparsity(sparsity, sparse.pairing_of(*sides, None), is_read=indices is None)
    sparse.check_enough_of_a(a, pairing)
    if nnz is not None:
        sparse.check_nnz(nnz, pairing, indices is not None)
    if bias is not None:
        sparse.check_bias(bias, b, indices is not None)
    given = destination(DESTINATION, into, a, common_devices(*operands))
    configs: dict[str, Any] = {"program_config": program_config, "compute_kernel_config": compute_kernel_config}
    configs |= {"memory_config": memory_config, "dtype": dtype, "output_tile": output_tile, "global_cb": global_cb}
    asked = request(a.spec, b.spec, spec_of(bias), given, core_grid=core_grid, **configs)
    products = nnz if indices is None else pairing.entries
    one, plan, output = sparse.plan_sparse(asked, pairing, products, a.mesh_spec.machine)
    if given is not None:
        output = output.replace(shape=given.shape) if sparse.is_compact(given, output, nnz) else output
        check_destination(DESTINATION, given, output)

    reads = present(a, b, sparsity if indices is None else indices, bias)
    builder, multiplier = Builder.of(reads, output), Multiplier(one, plan)
    left, right, chooser, *row = builder.inputs
    routes, experts = builder.scratch((math.prod(output.shape[:-2]), 2)), math.prod(b.shape[:-2])
    if indices is None:
        _route_by_sparsity(builder, routes, chooser, pairing, nnz)
    else:
        _route_by_indices(builder, routes, chooser, pairing, experts)
    left = _resized(builder, left, a.shape[-2], plan.k)
    row = [_resized(builder, each, 1, b.shape[-1]) for each in row]
    formats = multiplier.plan.formats._replace(a=left.array.format)
    batched = replace(multiplier.plan, formats=formats, a_batches=math.prod(a.shape[:-2]), w_batches=experts)
    arrays = ref(builder.results[0]), ref(left), ref(right), ref(row[0]) if row else None, ref(routes)
    builder.launches.append(MultiplyRouted(batched, *arrays))
    is_sharded = any(each.memory_config.is_sharded() for each in (*(x.spec for x in operands), output))
    return call_of(
        "sparse_matmul",
        reads,
        [output],
        builder.launches,
        [into],
        topologies=[propagate(a.topology, b.topology)],
        guesses=[*multiplier.guesses, *["sharded tensors"] * is_sharded, *[_PADDING_OF_B] * (a.shape[-1] > plan.k)],
        facts=multiplier.facts,
        cost=partial(sparse.cost, one, plan, products),
        hazards=sparse.ignored_activation(asked),
        apart=[(into, each) for each in operands] if into else (),
        buffers=buffers_of(plan),
    )


def _resized(builder: Builder, x: Stored, rows: int, width: int) -> Stored:
    """Within its tiles, with zeros for its padding. bfloat16 holds the values of a block float exactly."""
    if x.shape[-2:] == (rows, width):
        return x
    copy = builder.scratch((*x.shape[:-2], rows, width), Format.BF16 if x.array.format.block_bits else x.array.format)
    builder.run(Write(copy, x.window(-2, 0, rows).padded(-1, 0).resized(width)))
    return copy


def _route_by_sparsity(
    builder: Builder, routes: Stored, sparsity: Stored, pairing: sparse.Pairing, nnz: int | None
) -> None:
    entry, flags = routes.position(0), sparsity.reshape((pairing.entries, 1))
    if nnz is not None:
        unset = equal(flags, 0)
        count = fold(pairing.entries, pairing.entries, (1, 1), lambda so_far, n: so_far + unset.window(0, n))
        message = (
            f"nnz is {nnz}, but sparsity has {{value}} set entries on a device, so the chip would hang; "
            "give that number, or leave out nnz"
        )
        builder.run(findings=[Finding(~equal(count, nnz), count, message, HazardWarning)])
    if (products := routes.shape[0]) < pairing.entries:
        keys, first = builder.scratch((1, pairing.entries)), builder.scratch((1, products))
        builder.run(Write(keys, equal(sparsity.reshape(keys.shape), 0) & 1))
        builder.launches.append(Select(ref(first), ref(keys), pairing.entries, products))
        chosen = first.reshape((products, 1))
        builder.run(_routed(routes, chosen, pairing, unset=indexed(keys.window(-1, 0), 0, chosen)))
    else:
        builder.run(_routed(routes, entry, pairing, unset=equal(keep(flags), 0)))


def _route_by_indices(builder: Builder, routes: Stored, indices: Stored, pairing: sparse.Pairing, experts: int) -> None:
    message = (
        f"indices holds {{unsigned}}, and input_tensor_b has {experts} matrices, so the chip would read other memory; "
        f"use indices below {experts}"
    )
    row = indices.reshape((1, pairing.group))
    builder.run(findings=[Finding(~within(row, experts), row, message, Refusal)])
    builder.run(_routed(routes, routes.position(0), pairing, indices=row))


def _routed(
    routes: Stored, entry: Value, pairing: sparse.Pairing, unset: Value | int = 0, indices: Stored | None = None
) -> Write:
    """Each row gets the matrices of A and of B that its entry stands for."""
    group, place = divided(entry, pairing.group, pairing.entries)
    of_b = place if indices is None else indexed(indices.window(-1, 0), 0, place)
    pair = select(routes.position(-1), of_b, group if pairing.repeats_a else entry)
    return Write(routes, select(unset, NONE, pair))
