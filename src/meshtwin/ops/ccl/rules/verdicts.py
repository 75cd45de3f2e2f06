"""What the collectives accept, and their output specs and labels."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

from meshtwin.ops.ccl.rules.ccl_args import Route
from meshtwin.rules.destination import check_destination
from meshtwin.rules.dims import dim_of
from meshtwin.rules.memory import WIDTH, bank_bytes, check_placeable, matrix
from meshtwin.rules.placement import MeshTopology
from meshtwin.spec import (
    TILE_SIZE,
    BufferType,
    DataType,
    Layout,
    MemoryConfig,
    MeshShape,
    PlacementReplicate,
    PlacementShard,
    Refusal,
    ShardSpec,
    TensorSpec,
)
from meshtwin.spec.cores import cores_of
from meshtwin.spec.dtypes import BLOCK_FLOATS, FLOATS, TILE_BYTES

_OUTPUT_MEMORY = "the output's memory config, which is the input's unless one is given,"


class Transfer(NamedTuple):
    output: TensorSpec
    dim: int  # from 0
    whole_tiles: bool  # otherwise TTNN takes a fallback that uses none of the caller's semaphores
    route: Route
    label: str = ""  # for the profile, in place of the route

    def __str__(self) -> str:
        return self.label or f"dim {self.dim}, {'ring' if self.route.ring else 'line'} on axis {self.route.axis}"


@lru_cache(maxsize=4096)
def plan_gather(
    x: TensorSpec, dim: int, route: Route, memory: MemoryConfig | None, name: str, buffer: TensorSpec | None
) -> Transfer:
    dim = dim_of("dim", dim, x.shape)
    memory = memory or (buffer or x).memory_config
    size = x.shape[dim] * route.size
    if buffer is not None and _overhang_takes_the_rest(x, dim, size, buffer):
        size = buffer.shape[-1]
    return Transfer(_output(x, dim, size, memory, route, name, buffer), dim, _in_whole_tiles(x, dim), route)


def check_reversible(plan: Transfer, is_llamas: bool) -> None:
    if is_llamas:
        raise Refusal("the kernel that TTNN takes for these shards cannot reverse; interleave the input or the result")
    shape, unit = plan.output.padded_shape, plan.route.size * TILE_SIZE
    if len(shape) < 4 or shape[3] % unit:
        raise Refusal(
            f"a reversed gather would give {list(plan.output.shape)}; whatever dim is, that needs 4 dims, of which "
            f"the last is a multiple of {unit}. Pad or unsqueeze input_tensor"
        )


def _overhang_takes_the_rest(x: TensorSpec, dim: int, size: int, buffer: TensorSpec) -> bool:
    """A narrower buffer is safe if the chip writes one row of tiles, which runs on into the buffer's own shards."""
    shards, is_one_row = buffer.memory_config.shard_spec, matrix(x)[0] == TILE_SIZE and _in_whole_tiles(x, dim)
    if shards is None or buffer.memory_config.memory_layout is not WIDTH or dim != len(x.shape) - 1 or not is_one_row:
        return False
    return buffer.shape[-1] < size <= shards.num_cores() * shards.shape[1]


@lru_cache(maxsize=4096)
def plan_scatter(
    x: TensorSpec, dim: int, route: Route, memory: MemoryConfig | None, name: str, buffer: TensorSpec | None
) -> Transfer:
    dim = dim_of("dim", dim, x.shape)
    size, spare = divmod(x.shape[dim], route.size)
    _check_summable(x)
    if spare:
        raise Refusal(
            f"dim {dim} of input_tensor {list(x.shape)} does not split evenly over {route.size} devices, and the last "
            f"{spare} would be lost; pad it from {x.shape[dim]} to {(size + 1) * route.size}"
        )
    output = _output(x, dim, size, memory or x.memory_config, route, name, buffer)
    whole_tiles = _in_whole_tiles(output, dim)
    if not whole_tiles and memory is None and x.memory_config.is_sharded():
        raise Refusal(f"input_tensor is sharded, and slices of {size} are not whole tiles; pass a memory_config")
    return Transfer(output, dim, whole_tiles, route)


def plan_exchange(
    x: TensorSpec, joined: int, cut: int, route: Route, memory: MemoryConfig | None, buffer: TensorSpec | None
) -> TensorSpec:
    """The result of an all-to-all that cuts one dim into slices, and joins those along another."""
    if x.layout is not Layout.TILE:
        raise Refusal(f"input_tensor is {x.layout}; convert it with to_layout(input_tensor, TILE_LAYOUT)")
    # TTNN takes half tiles of block floats too, and scrambles them.
    units = {len(x.shape) - 1: TILE_SIZE, len(x.shape) - 2: TILE_SIZE if x.dtype in BLOCK_FLOATS else TILE_SIZE // 2}
    for name, dim, count in (("out_dim", cut, route.size), ("in_dim", joined, 1)):
        if x.shape[dim] % (step := count * units.get(dim, 1)):
            raise Refusal(f"{name} is {dim}, of {x}; on a line of {route.size}, pad that dim to a multiple of {step}")
    shape = [*x.shape]
    shape[cut] //= route.size
    memory, name = memory or (buffer or x).memory_config, "persistent_output_buffer"
    if buffer is not None and memory.buffer_type is not BufferType.DRAM:
        raise Refusal(f"{name} is for a result in {memory}, but it must be in DRAM; move it there, or leave it out")
    return _output(x.replace(shape=shape), joined, shape[joined] * route.size, memory, route, name, buffer)


def plan_copies(x: TensorSpec, route: Route, memory: MemoryConfig | None, dtype: DataType | None = None) -> Transfer:
    """An all-reduce in which every device sums all the copies."""
    _check_summable(x)
    output = x.replace(dtype=dtype or x.dtype, memory_config=memory or x.memory_config)
    check_placeable(output, route.machine, _OUTPUT_MEMORY)
    return Transfer(output, 0, False, route, f"copies, {'ring' if route.ring else 'line'} on axis {route.axis}")


def check_reduction_buffer(x: TensorSpec, buffer: TensorSpec, output: TensorSpec, route: Route) -> None:
    """What all_reduce_async demands when the copies land in the caller's `buffer_tensor`."""
    if route.size % 2:
        raise Refusal(f"with a buffer_tensor the copies are added in pairs, but there are {route.size}; use all_reduce")
    if output.dtype not in FLOATS:
        raise Refusal(f"dtype is {output.dtype}, but the sum is of floats; use a float type")
    _, room, needed = map(_width_shards, ("input_tensor", "buffer_tensor", "memory_config"), (x, buffer, output))
    if not cores_of(needed.grid) <= cores_of(room.grid):
        raise Refusal(f"buffer_tensor is on cores {room.grid}; shard it on all those of the output, {needed.grid}")
    widening = max(1, TILE_BYTES[x.dtype] / TILE_BYTES[buffer.dtype])
    if math.prod(room.shape) < (least := math.ceil(route.size * math.prod(needed.shape) * widening)):
        raise Refusal(
            f"buffer_tensor has shards of {list(room.shape)}, too small for {route.size} copies of the output's, "
            f"{list(needed.shape)}, in {x.dtype}; give each at least {least} elements"
        )


def _width_shards(name: str, spec: TensorSpec) -> ShardSpec:
    shards = spec.memory_config.shard_spec
    if shards is None or spec.memory_config.memory_layout is not WIDTH or spec.layout is not Layout.TILE:
        raise Refusal(
            f"{name} gives {spec.layout} in {spec.memory_config}, but with a buffer_tensor all three tensors must be "
            "tiled and WIDTH sharded; shard it so, or use all_reduce"
        )
    return shards


@lru_cache(maxsize=4096)
def staging_bytes(x: TensorSpec, route: Route, memory: MemoryConfig | None) -> int:
    """What a reduce-scatter's own staging tensor takes of each bank. A line stages both directions apart."""
    copies = 1 if route.ring else 2
    if memory is None and x.memory_config.is_sharded():
        return copies * bank_bytes(x, route.machine)
    first, *others = x.shape if len(x.shape) > 2 else (1, *x.shape)
    return bank_bytes(
        x.replace(shape=(copies * first, *others), memory_config=memory or x.memory_config), route.machine
    )


def check_staging(x: TensorSpec, route: Route, staging: TensorSpec, name: str) -> None:
    copies = 1 if route.ring else 2
    if staging.dtype is not x.dtype:
        raise Refusal(f"{name} is {staging.dtype}; it needs the input's dtype, {x.dtype}")
    if math.prod(staging.padded_shape) < copies * math.prod(x.padded_shape):
        raise Refusal(
            f"{name} is {list(staging.shape)}, and on hardware the partial sums would overrun it; "
            f"on a {'ring' if route.ring else 'line'}, allocate {[copies * x.shape[0], *x.shape[1:]]}"
        )


@lru_cache(maxsize=4096)
def topology_after(topology: MeshTopology, route: Route, rank: int, scattered_dim: int | None) -> MeshTopology:
    """The labels of a scatter's result, or without a dim, of a gather's."""
    label = PlacementReplicate() if scattered_dim is None else PlacementShard(scattered_dim)
    flat = MeshTopology(MeshShape(route.mesh.mesh_size()), (label,))
    if len(topology.placements) == 1 and 1 in route.mesh:
        return flat
    placements = [*topology.placements, PlacementReplicate()][:2]
    other = placements[1 - route.axis]
    if isinstance(other, PlacementShard) and other.dim % rank == scattered_dim:
        return flat if route.axis == 1 else topology
    placements[route.axis] = label
    return MeshTopology(route.mesh, tuple(placements))


def _output(
    x: TensorSpec, dim: int, size: int, memory: MemoryConfig, route: Route, name: str, buffer: TensorSpec | None
) -> TensorSpec:
    output = x.replace(shape=(*x.shape[:dim], size, *x.shape[dim + 1 :]), memory_config=memory)
    check_placeable(output, route.machine, _OUTPUT_MEMORY)
    if buffer is not None:
        check_destination(name, buffer, output)
    return output


def _check_summable(x: TensorSpec) -> None:
    if x.dtype not in FLOATS:
        raise NotImplementedError(f"sums of {x.dtype} are not implemented; make input_tensor a float type")


def _in_whole_tiles(piece: TensorSpec, dim: int) -> bool:
    return piece.layout is Layout.TILE and (dim < len(piece.shape) - 2 or piece.shape[dim] % TILE_SIZE == 0)


def check_interleaved_rows(op: str, x: TensorSpec) -> None:
    if x.layout is not Layout.ROW_MAJOR:
        raise Refusal(f"input_tensor is {x.layout}, but {op} moves rows; use to_layout(input_tensor, ROW_MAJOR_LAYOUT)")
    if x.memory_config.is_sharded():
        raise Refusal(f"input_tensor is in {x.memory_config}, but {op} takes no shards; interleave it first")
