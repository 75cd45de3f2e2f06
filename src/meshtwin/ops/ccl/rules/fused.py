"""What all_gather_matmul_async demands beyond the rules of its gather and of its matmul."""

from __future__ import annotations

from functools import lru_cache

from meshtwin.ops.ccl.rules.algorithms import RECORDED_RING
from meshtwin.ops.ccl.rules.ccl_args import Route
from meshtwin.ops.matmul.rules.blocking import Blocking
from meshtwin.ops.matmul.rules.plan import Product
from meshtwin.spec import (
    TILE_SIZE,
    CoreCoord,
    MatmulMultiCoreReuseMultiCast1DProgramConfig,
    MemoryConfig,
    Refusal,
    TensorMemoryLayout,
    TensorSpec,
    Topology,
)
from meshtwin.spec.dtypes import divisors, whole_tiles


def check_call(
    x: TensorSpec, weight: TensorSpec, dim: int, blocking: Blocking | None, topology: Topology | None, route: Route
) -> None:
    for name, spec in (("input_tensor", x), ("weight_tensor", weight)):
        if len(spec.shape) != 4 or spec.shape[:2] != (1, 1) or 0 in spec.shape:
            raise Refusal(f"{name} is {list(spec.shape)}; the fused op takes one matrix, as [1, 1, rows, columns]")
    if dim != 3:
        raise Refusal(f"dim is {dim}; the fused op gathers K, so use dim=3")
    if blocking is None or not blocking.multicasts:
        raise Refusal("the fused op needs a 1D or 2D multicast program_config; nn.AllGatherLinear picks one for you")
    if topology is not Topology.Ring:
        raise Refusal(f"topology is {topology}; the fused op runs only as Topology.Ring")
    if route.size == 2:
        raise Refusal("the fused op needs a ring, and two chips are always a line; use all_gather and matmul")
    if not route.ring:
        raise Refusal(
            f"the fused op needs a ring, and this line of {route.size} does not wrap round; "
            "call set_fabric_config(FabricConfig.FABRIC_1D_RING) before opening the mesh"
        )
    if x.shape[-1] % TILE_SIZE:
        raise Refusal(
            f"input_tensor is {x.shape[-1]} wide on each device, and on hardware the matmul would misread slices that "
            f"are not whole tiles; pad it to {whole_tiles(x.shape[-1])}, and the weight's rows to match"
        )


def unchecked_shards(memory: MemoryConfig, program_config: object) -> MemoryConfig:
    """Without a persistent buffer, TTNN never checks the shards that are asked of the product, and makes its own."""
    is_1d = isinstance(program_config, MatmulMultiCoreReuseMultiCast1DProgramConfig)
    if is_1d and memory.memory_layout is TensorMemoryLayout.BLOCK_SHARDED:  # only its grid shows that it is a line
        return memory
    return MemoryConfig(memory.memory_layout, memory.buffer_type)


def unrecorded_order(route: Route) -> list[str]:
    return [] if route.size == RECORDED_RING else [f"a ring of {route.size} devices"]


def check_buffer(buffer: TensorSpec, route: Route) -> None:
    shards = buffer.memory_config.shard_spec
    if shards is not None and shards.num_cores() != route.size:
        raise Refusal(
            f"persistent_output_buffer is sharded on {shards.num_cores()} cores; use {route.size}, one for each slice"
        )


@lru_cache(maxsize=1024)
def check_pipeline(plan: Product, route: Route, offset: CoreCoord, workers: int) -> None:
    k, slice_tiles = plan.blocking.in0_block_w, plan.problem.depth // route.size
    if slice_tiles % k:
        raise Refusal(
            f"in0_block_w is {k}, but a device's slice has {slice_tiles} tiles, and on hardware a block would be read "
            f"before all of it has landed; use one of {divisors(slice_tiles)}"
        )
    # Each link has workers for both directions, and several workers need a core that multiplexes them.
    grid, count = route.machine.grid, 2 * route.links * (workers + (workers > 1))
    last = offset.x + min(count, grid.x) - 1, offset.y + (count - 1) // grid.x
    busy = plan.blocking.output_cores(plan.problem).bounding_box()
    inside = offset.x <= busy.end.x and offset.y <= busy.end.y
    if inside or last[0] >= grid.x or last[1] >= grid.y:
        raise Refusal(
            f"all_gather_core_grid_offset is ({offset.x}, {offset.y}), which puts the gather's {count} cores "
            f"{'among those of the matmul' if inside else f'off the {grid.x}x{grid.y} grid'}; "
            f"start them in a free row below the matmul's cores, {busy}"
        )
