"""DeepSeek's sums over experts: on each device into slices, and then of those slices round a ring."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

import torch

from meshtwin.ops._define.builder import Builder, call_of, configured
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.ccl.call import copying, route_of
from meshtwin.ops.ccl.neighbours import from_line, place_in_line, slice_at
from meshtwin.ops.ccl.rules.algorithms import gather_link_bytes
from meshtwin.ops.ccl.rules.ccl_args import CclArgs, Route
from meshtwin.programs.kernel import Kernel, pack
from meshtwin.programs.lowering import Write
from meshtwin.programs.reductions import over_runs, packed
from meshtwin.programs.values import Value, divided, select
from meshtwin.rules.dims import dim_of
from meshtwin.rules.memory import bank_bytes, matrix
from meshtwin.rules.reductions import check_dtype
from meshtwin.runtime.calls import Call, Staging, result_of
from meshtwin.runtime.operands import Operand
from meshtwin.spec import (
    DRAM_MEMORY_CONFIG,
    TILE_SIZE,
    BufferType,
    DataType,
    Layout,
    MemoryConfig,
    NdShardSpec,
    Refusal,
    Topic,
    Topology,
    WormholeComputeKernelConfig,
)
from meshtwin.spec.cores import rectangle
from meshtwin.spec.dtypes import BLOCK_FLOATS, FLOATS, ceil_div

_RING = 8


@op(
    example(Like((5, 2, 32, 96), low=-1), 0, split_size=32),
    ideal=lambda x, dim, split_size: [*x.sum(dim, keepdim=True).split(split_size, -1)],
    verified="experts, experts_ring",
    within="experimental",
    returns=list[Operand],
    error=0.001,
    guesses=["float32"],
)
def deepseek_moe_fast_reduce_nc(
    input_tensor: Operand,
    dim: int,
    *,
    split_size: int,
    output_memory_config: MemoryConfig = DRAM_MEMORY_CONFIG,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
) -> list[Operand]:
    """Sums tiles along a batch dim, which stays with size 1, and returns the sum in slices of `split_size` columns. By
    default it adds in the 32-bit register."""
    x, name, dim = input_tensor, "deepseek_moe_fast_reduce_nc", dim_of("dim", dim, input_tensor.shape)
    check_dtype(name, x.spec, tuple(FLOATS))
    if x.layout is not Layout.TILE or dim >= len(x.shape) - 2:
        raise Refusal(f"dim is {dim} for {x.spec}, but {name} takes a batch dim of tiles; use sum")
    width = x.shape[-1]
    if not 0 < split_size <= width or width % split_size or (split_size % TILE_SIZE and split_size != width):
        raise Refusal(f"split_size is {split_size}; use whole tiles that divide the last dim, {width}")
    shape = [*x.shape[:dim], 1, *x.shape[dim + 1 : -1], split_size]
    specs = [x.spec.replace(shape=shape, memory_config=output_memory_config)] * (width // split_size)
    t = configured(Kernel(x.mesh_spec.machine.chip, fp32_dest=True), compute_kernel_config)
    t.recorded_on_wormhole(Topic.EXPERTS)
    if x.dtype is DataType.FLOAT32:
        t.guess("float32")
    builder = Builder.of([x], *specs)
    total = packed(over_runs(builder.inputs[0], dim, 1, 0, 0, t.accumulate), x.format)
    builder.run(*(Write(each, total.window(-1, n * split_size, split_size)) for n, each in enumerate(builder.results)))
    slices = result_of(call_of(name, [x], specs, builder.launches, t=t))
    return slices if len(specs) > 1 else [slices]


def _shard_width(slices: Sequence[Operand], dim: int, route: Route) -> int:
    x = slices[0]
    if not route.ring or route.size != _RING:
        raise Refusal(
            f"axis {route.axis} is a {'ring' if route.ring else 'line'} of {route.size} devices, but "
            f"deepseek_moe_reduce_scatter needs a ring of {_RING}; use reduce_scatter"
        )
    if len(slices) != _RING or any(each.spec != x.spec for each in slices) or dim != len(x.shape) - 1:
        raise Refusal(
            f"input_tensors has {len(slices)} tensors, and dim is {dim}; give {_RING} slices of the last dim, with one "
            "spec, as deepseek_moe_fast_reduce_nc returns them"
        )
    memory, (height, width) = x.memory_config, matrix(x.spec)
    shard = (
        memory.shard_spec.shape if memory.shard_spec else memory.nd_shard_spec and [*memory.nd_shard_spec.shard_shape]
    )
    is_usable = x.dtype in (DataType.BFLOAT16, *BLOCK_FLOATS) and x.layout is Layout.TILE and height == TILE_SIZE
    if not (shard and is_usable and memory.buffer_type is BufferType.L1) or (
        math.prod(shard) % (2 * TILE_SIZE**2) or ceil_div(width, shard[-1]) > 2 * route.links
    ):
        raise Refusal(
            f"each of input_tensors is {x.spec}; make it one row of tiles of bfloat16 or a block float, in at most "
            f"{2 * route.links} shards in L1, each of an even number of tiles"
        )
    return shard[-1]


_SLICE = Like(
    (1, 1, 32, 128),
    -1,
    1,
    DataType.BFLOAT16,
    Layout.TILE,
    MemoryConfig(BufferType.L1, NdShardSpec([32, 64], rectangle(2, 1))),
)


@op(
    example([_SLICE] * _RING, DRAM_MEMORY_CONFIG, 3),
    ideal=lambda slices, dim: torch.stack(slices).sum(1),
    verified="experts_ring",
    within="experimental",
    across_devices=True,
    error=0.005,
    devices=_RING,
)
def deepseek_moe_reduce_scatter(
    input_tensors: Sequence[Operand],
    output_memory_config: MemoryConfig,
    dim: int,
    *,
    num_links: int | None = None,
    topology: Topology | None = Topology.Ring,
    cluster_axis: int | None = None,
) -> Call:
    """On a ring of 8, the n-th device gets the sum of everyone's n-th slice. Shards go round it in the two directions
    in turn."""
    if not input_tensors:
        raise Refusal(f"input_tensors is empty; give {_RING} slices")
    x, name = input_tensors[0], "deepseek_moe_reduce_scatter"
    route = route_of(x, CclArgs(cluster_axis, topology, num_links))
    width, spec = (
        _shard_width(input_tensors, dim_of("dim", dim, x.shape), route),
        x.spec.replace(memory_config=output_memory_config),
    )
    builder, t = Builder.of(input_tensors, spec), Kernel(route.machine.chip)
    stack, place = builder.scratch((_RING, *x.shape), x.format), place_in_line(builder, route.lines)
    builder.run(*(Write(stack.window(0, n).squeeze(0), each) for n, each in enumerate(builder.inputs)))
    own, *others = (
        slice_at(each, 0, 1, place).squeeze(0) for each in from_line(builder, name, stack, route.lines, x, True)
    )

    def chain(terms: Sequence[Value]) -> Value:
        return reduce(lambda total, term: pack(t.fadd(total, term), x.format), [*terms, own])

    is_odd = divided(own.position(-1), width, x.spec.padded_shape[-1])[0] & 1
    builder.run(Write(builder.results[0], select(is_odd, chain(others), chain(others[::-1]))))
    staging = Staging(BufferType.L1, _RING * bank_bytes(x.spec, route.machine), f"the partial sums of {name}")
    return copying(name, input_tensors, [spec], builder, route, gather_link_bytes(x.spec, route), staging=staging)
