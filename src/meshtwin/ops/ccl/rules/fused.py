"""What the fused ops demand beyond the rules of their collective and of their matmul."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache

from meshtwin.ops.ccl.rules.algorithms import RECORDED_RING
from meshtwin.ops.ccl.rules.ccl_args import Route
from meshtwin.ops.matmul.rules.blocking import Blocking
from meshtwin.ops.matmul.rules.plan import Product
from meshtwin.spec import (
    TILE_SIZE,
    CoreCoord,
    CoreRange,
    MatmulMultiCoreReuseMultiCast1DProgramConfig,
    MemoryConfig,
    MMSignalAggregatorMode,
    Refusal,
    TensorMemoryLayout,
    TensorSpec,
    Topology,
)
from meshtwin.spec.dtypes import TILE_BYTES, ceil_div, divisors, whole_tiles

_MOST_BYTES_FOR_TWO_WORKERS = 256 * 1024  # on a link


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
    check_ring(topology, route, "all_gather and matmul")
    check_whole_tiles(x)


def check_ring(topology: Topology | None, route: Route, instead: str) -> None:
    if topology is not Topology.Ring:
        raise Refusal(f"topology is {topology}; the fused op runs only as Topology.Ring")
    if route.size == 2:
        raise Refusal(f"the fused op needs a ring, and two chips are always a line; use {instead}")
    if not route.ring:
        raise Refusal(
            f"the fused op needs a ring, and this line of {route.size} does not wrap round; "
            "call set_fabric_config(FabricConfig.FABRIC_1D_RING) before opening the mesh"
        )


def check_whole_tiles(x: TensorSpec) -> None:
    """Of a gather's input."""
    if x.shape[-1] % TILE_SIZE:
        raise Refusal(
            f"input_tensor is {x.shape[-1]} wide on each device, and on hardware the matmul would misread slices that "
            f"are not whole tiles; pad it to {whole_tiles(x.shape[-1])}, and the weight's rows to match"
        )


def check_one_matrix(x: TensorSpec, dim: int) -> None:
    """Of a strided collective's input."""
    if len(x.shape) != 4 or x.shape[:2] != (1, 1):
        raise Refusal(f"input_tensor is {list(x.shape)}; the fused op takes one matrix, as [1, 1, rows, columns]")
    if dim != 3:
        raise Refusal(f"dim is {dim}; the fused op's collective runs along the columns, so use dim=3")


def check_scattered_product(product: TensorSpec, dim: int, route: Route) -> None:
    if dim != 3 or len(product.shape) != 4 or 0 in product.shape:
        raise Refusal(f"dim is {dim}, and the product is {list(product.shape)}; the fused op scatters dim 3 of 4")
    if (columns := product.shape[3]) % (unit := route.size * TILE_SIZE):
        raise Refusal(
            f"weight_tensor has {columns} columns, which are not whole tiles for each of {route.size} devices; pad it "
            f"to {ceil_div(columns, unit) * unit}"
        )


def check_block(block: int, width: int, must_divide: bool) -> None:
    """K_block_size, against a device's tiles of K."""
    if block > width or (must_divide and width % block):
        raise Refusal(
            f"K_block_size is {block}, but a device has {width} tiles of K; give a config with "
            f"{f'one of {divisors(width)}' if must_divide else 'at most that many'}"
        )


def check_senders(grid: CoreCoord, transposes: bool, workers: int, route: Route) -> None:
    """In all_gather_minimal_matmul_async, one side of the grid sends, in a group for each link."""
    count, whole = grid.x if transposes else grid.y, route.machine.grid
    if grid.y == whole.y and (transposes or grid.x == whole.x):
        raise Refusal(
            f"compute_with_storage_grid_size is {grid.x}x{grid.y}, but the gather needs the chip's last row; give a "
            f"config with at most {whole.y - 1} rows"
        )
    if ceil_div(count, workers) != route.links:
        raise Refusal(
            f"the grid has {count} cores that send, which must make num_links={route.links} groups of "
            f"num_workers_per_link={workers}; use num_links=1 and num_workers_per_link={count}, or another such pair"
        )


def chunk_widths(columns: int, chunks: int, sizes: Sequence[int] = ()) -> list[int]:
    """Of the parts in which a product is returned."""
    widths = [*sizes] or [columns // chunks] * min(chunks, columns)
    is_cut = bool(sizes) or chunks > 1
    if len(widths) != chunks or sum(widths) != columns or (is_cut and any(x % TILE_SIZE or not x for x in widths)):
        raise Refusal(
            f"chunks is {chunks}{f' and chunk_sizes is {list(sizes)}' * bool(sizes)}; cut the product's {columns} "
            f"columns into that many parts of whole tiles"
        )
    return widths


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
    busy = plan.blocking.output_cores(plan.problem).bounding_box()
    check_offset("all_gather_core_grid_offset", offset, busy, route, link_cores(route, workers))


def link_cores(route: Route, workers: int, always_multiplexes: bool = False) -> int:
    """Each link has workers for both directions, and several workers need a core that multiplexes them."""
    return 2 * route.links * (workers + (workers > 1 or always_multiplexes))


def _fit(count: int, offset: CoreCoord, grid: CoreCoord) -> bool:
    return offset.x + min(count, grid.x) <= grid.x and offset.y + (count - 1) // grid.x < grid.y


def strided_gather_signals(
    x: TensorSpec, route: Route, offset: CoreCoord, busy: CoreRange, workers: int | None, mode: MMSignalAggregatorMode
) -> int:
    """How many semaphores a strided gather takes. With aggregators, which are two more cores, each worker has one."""
    moved = math.prod(x.padded_shape) * TILE_BYTES[x.dtype] / TILE_SIZE**2 * (route.size - 1)
    workers = workers or (4 if moved / route.links / (1 + route.ring) > _MOST_BYTES_FOR_TWO_WORKERS else 2)
    cores = link_cores(route, workers, always_multiplexes=True)
    is_auto = mode is MMSignalAggregatorMode.Auto
    aggregates = _fit(cores + 2, offset, route.machine.grid) if is_auto else mode is MMSignalAggregatorMode.On
    check_offset("strided_all_gather_core_grid_offset", offset, busy, route, cores + 2 * aggregates)
    return 2 + 2 * route.links * workers * aggregates


def check_offset(name: str, offset: CoreCoord, busy: CoreRange, route: Route, count: int) -> None:
    """The collective's cores, row by row from `offset`, may not be among the `busy` ones of the matmul."""
    grid, inside = route.machine.grid, offset.x <= busy.end.x and offset.y <= busy.end.y
    if inside or not _fit(count, offset, grid):
        raise Refusal(
            f"{name} is ({offset.x}, {offset.y}), which puts the collective's {count} cores "
            f"{'among those of the matmul' if inside else f'off the {grid.x}x{grid.y} grid'}; "
            f"start them in a free row below the matmul's cores, {busy}"
        )
