"""What the collectives of Galaxy's Llama accept and return. See sections 4 and 5 of docs/spec/galaxy.md."""

from __future__ import annotations

import math
from collections.abc import Sequence

from meshtwin.ops.ccl.rules.ccl_args import Route
from meshtwin.ops.ccl.rules.verdicts import Transfer
from meshtwin.rules.memory import HEIGHT, WIDTH, bank_bytes, check_placeable
from meshtwin.rules.shard_cores import Core, cores_in_order, on_cores
from meshtwin.spec import (
    TILE_SIZE,
    BufferType,
    CoreRange,
    CoreRangeSet,
    DataType,
    Layout,
    Machine,
    MemoryConfig,
    Refusal,
    ShardOrientation,
    ShardSpec,
    TensorSpec,
)
from meshtwin.spec.cores import rectangle
from meshtwin.spec.dtypes import FLOATS, TILE_BYTES, ceil_div, whole_tiles

PACKETS = "intermediate_packet_buffer"
LINE = 4  # the devices that the kernels are written for
USERS, HEADS, HEAD_WIDTH = 8, 8, 128  # of each
_QKV_SHAPE, _QKV_SHARD = (1, 1, LINE * USERS, (HEADS + 2) * HEAD_WIDTH), (LINE * USERS, 64)
_PACKET_BYTES, _QKV_PACKETS_BYTES = 4352, LINE * 4096
_USERS_CORES = [((1, 0), (3, 1)), ((1, 2), (2, 2))]
_RING_CORES = [(6, y) for y in (6, 7, 9, 0, 1, 2, 4, 5)] + [(5, y) for y in (5, 6, 7, 9, 0, 1, 2, 4)]
_RING_SHARD = TILE_SIZE, 64
_RING_GRID = CoreRangeSet([CoreRange(core, core) for core in _RING_CORES])
RING_MEMORY = MemoryConfig(WIDTH, BufferType.L1, ShardSpec(_RING_GRID, _RING_SHARD, ShardOrientation.ROW_MAJOR))


# The gathers for which TTNN has a kernel of Llama's: the input's padded shape, the kind of shards, and then the shape
# and the number of the input's shards and of the result's.
_LLAMAS_GATHERS = (
    ((1, 1, 32, 960), WIDTH, (32, 32), 30, (32, 160), 24),
    ((1, 8, 32, 128), HEIGHT, (32, 128), 8, (32, 128), 32),
    ((1, 1, 32, 32), WIDTH, (32, 32), 1, (32, 128), 1),
)


def is_llamas_gather(x: TensorSpec, result: TensorSpec) -> bool:
    """That kernel counts on the first of the caller's semaphores alone."""
    one, other = x.memory_config, result.memory_config
    if one.shard_spec is None or other.shard_spec is None or x.layout is not Layout.TILE:
        return False
    shards = (size for each in (one.shard_spec, other.shard_spec) for size in (each.shape, each.num_cores()))
    is_alike = one.memory_layout is other.memory_layout and one.buffer_type is other.buffer_type is BufferType.L1
    return is_alike and (x.padded_shape, one.memory_layout, *shards) in _LLAMAS_GATHERS


def slice_width(x: TensorSpec, devices: int) -> int:
    """Where the shards do not divide the width, it counts as that of evenly filled cores."""
    width, shards = x.shape[-1], x.memory_config.shard_spec
    if shards is not None and width % shards.shape[1]:
        width = shards.num_cores() * ceil_div(width // TILE_SIZE, shards.num_cores()) * TILE_SIZE
    return width // devices


def plan_llama_scatter(
    x: TensorSpec, packets: TensorSpec, dim: int, route: Route, memory: MemoryConfig | None
) -> tuple[Transfer, list[Core]]:
    """With the cores of the buffer that add up the packets."""
    shards, room = _check_scatter(x, packets, dim, route)
    if x.layout is not Layout.TILE or x.dtype not in FLOATS or x.shape[-1] % route.size:
        raise Refusal(f"input_tensor is {x}; give tiles of floats, in a width that {route.size} devices divide")
    width, per_core = slice_width(x, route.size), shards.shape[1] // TILE_SIZE
    read = ceil_div(ceil_div(x.shape[-1], shards.shape[1]), route.size) * shards.shape[1]
    if memory is None:
        first = cores_in_order(rectangle(*route.machine.grid._xy))[: max(width // TILE_SIZE, 1)]
        memory = on_cores(WIDTH, first, TILE_SIZE, TILE_SIZE)
    _row_of_tiles("memory_config", memory)
    check_placeable(output := x.replace(shape=(*x.shape[:-1], width), memory_config=memory), route.machine)
    if read != width or read * route.size > shards.num_cores() * shards.shape[1]:
        raise Refusal(
            f"input_tensor is {x}, and its slices are {width} wide, but the chip reads {read} for each from whole "
            f"shards, and returns garbage. Shard it over a multiple of {route.size} cores, as narrowly as fits"
        )
    packet = min(_PACKET_BYTES // TILE_BYTES[x.dtype], ceil_div(width // TILE_SIZE, route.links))
    if packet % per_core and per_core < packet:
        raise Refusal(
            f"input_tensor has shards of {per_core} tiles, which travel in packets of {packet}; make them divide that, "
            "or exceed it"
        )
    if bank_bytes(packets, route.machine) < (least := route.size * packet * TILE_BYTES[x.dtype]):
        raise Refusal(
            f"{PACKETS} has shards of {list(room.shape)}, too small for {route.size} packets of {packet} tiles; give "
            f"each at least {least:,} bytes"
        )
    if room.num_cores() < (count := ceil_div(width // TILE_SIZE, packet)):
        raise Refusal(
            f"{PACKETS} lies on {room.num_cores()} cores, and the chip would hang: each of a slice's {count} packets "
            "needs its own. Shard it over that many"
        )
    return Transfer(output, 3, True, route), cores_in_order(room.grid)[:count]


def scattered_heads(
    x: TensorSpec, packets: TensorSpec, dim: int, route: Route, heads: Sequence[int], memory: MemoryConfig | None
) -> list[TensorSpec]:
    """q, k and v, which all have the shape of q. `heads` counts those of q, and of k or v."""
    shards, room = _check_scatter(x, packets, dim, route)
    if x.layout is not Layout.ROW_MAJOR:
        raise Refusal(f"input_tensor is {x.layout}; make it row-major, as a ring matmul does with untilize_out")
    if memory is None or memory.shard_spec is None or memory.memory_layout is not HEIGHT:
        raise Refusal(f"qkv_memory_config is {memory}; give HEIGHT shards, whose cores the results then take in turn")
    given = x.shape, x.dtype, shards.shape, route.size, tuple(heads)
    if given != (wanted := (_QKV_SHAPE, DataType.BFLOAT16, _QKV_SHARD, LINE, (HEADS, 1))):
        raise _built_in("the input's shape, dtype and shards, the line's length and the heads", wanted, given)
    if bank_bytes(packets, route.machine) < _QKV_PACKETS_BYTES:
        raise Refusal(
            f"{PACKETS} has shards of {list(room.shape)}, too small for a packet from each device; give each at least "
            f"{_QKV_PACKETS_BYTES:,} bytes"
        )
    return [
        x.replace(shape=(1, USERS, HEADS, HEAD_WIDTH), memory_config=_per_user(cores, HEADS, HEAD_WIDTH))
        for cores in _in_turn("qkv_memory_config", memory.shard_spec, USERS)
    ]


def reduced_heads(
    total: TensorSpec, heads: int, kv_heads: int | None, users: int, memory: MemoryConfig, machine: Machine
) -> list[TensorSpec]:
    """Of `all_reduce_create_qkv_heads`. Without `kv_heads`, TTNN reckons with as many as q has, and returns one."""
    count = heads + 2 * (heads if kv_heads is None else kv_heads)
    if total.dtype is not DataType.BFLOAT16:
        raise Refusal(f"the sum is {total.dtype}, but heads are cut only from bfloat16; pass dtype=ttnn.bfloat16")
    if not 0 < (kv_heads or 1) <= heads <= TILE_SIZE or kv_heads == 0 or total.shape[-1] % (count * TILE_SIZE):
        raise Refusal(
            f"input_tensor is {list(total.shape)}, num_heads {heads} and num_kv_heads {kv_heads}; use 1 to {TILE_SIZE} "
            "heads of whole tiles that fill its width, with no more for k and v than for q"
        )
    if memory.shard_spec is None or memory.memory_layout is not HEIGHT:
        raise Refusal(f"final_memory_config is {memory}; give HEIGHT shards, whose cores the results take in turn")
    width, counts = total.shape[-1] // count, (heads, kv_heads or 1, kv_heads or 1)
    specs = [
        total.replace(shape=(1, users, each, width), memory_config=_per_user(cores, whole_tiles(heads), width))
        for each, cores in zip(counts, _in_turn("final_memory_config", memory.shard_spec, users), strict=True)
    ]
    for each in specs:
        check_placeable(each, machine, "final_memory_config")
    return specs


def plan_concat(x: TensorSpec, dim: int, heads: int, memory: MemoryConfig, route: Route) -> tuple[Transfer, list[str]]:
    """With the hazards."""
    shards = x.memory_config.shard_spec
    boxes = [(each.start._xy, each.end._xy) for each in shards.grid.ranges()[:2]] if shards else []
    if x.memory_config.memory_layout is not HEIGHT or boxes != _USERS_CORES:
        raise Refusal(f"input_tensor is in {x.memory_config}; shard it by HEIGHT on the rectangles {_USERS_CORES}")
    if len(x.shape) != 4 or (x.shape[0], x.shape[1], x.shape[3]) != (1, USERS, HEAD_WIDTH):
        raise Refusal(f"input_tensor is {list(x.shape)}; make it [1, {USERS}, heads, {HEAD_WIDTH}]")
    if x.shape[2] < HEADS:
        raise _built_in("the heads of each user", [HEADS], [x.shape[2]])
    if route.machine.grid.y <= max(y for _, y in _RING_CORES):
        raise Refusal(
            f"all_gather_concat writes to the cores {_RING_CORES}, and the chip has {route.machine.grid.y} rows; "
            "open a Galaxy with DispatchCoreAxis.COL"
        )
    if memory.shard_spec is None:
        raise Refusal(f"memory_config is {memory}; give WIDTH shards on the cores of the ring matmul that follows")
    given = x.dtype, x.layout, dim % 4, heads, route.size
    if given != (wanted := (DataType.BFLOAT16, Layout.ROW_MAJOR, 1, HEADS, LINE)):
        raise _built_in("the input's dtype and layout, dim, num_heads and the line's length", wanted, given)
    output = TensorSpec((1, 1, LINE * USERS, HEADS * HEAD_WIDTH), x.dtype, Layout.TILE, memory)
    check_placeable(output, route.machine)
    ranges = [(each.start._xy, each.end._xy) for each in memory.shard_spec.grid.ranges()[: len(_RING_CORES)]]
    is_built_in = ranges == [(core, core) for core in _RING_CORES] and memory.shard_spec.shape == _RING_SHARD
    hazard = (
        f"all_gather_concat has its result's cores built in, so with memory_config {memory} the chip returns garbage "
        f"or hangs; here it does not. Use shards of {list(_RING_SHARD)}, on single cores that start {_RING_CORES}"
    )
    return Transfer(output, 2, True, route), [] if is_built_in else [hazard]


def check_concat_buffer(buffer: TensorSpec, machine: Machine) -> None:
    """Each device's users land on its own quarter of the cores."""
    cores = shards.num_cores() if (shards := buffer.memory_config.shard_spec) else 0
    least = LINE * USERS * HEADS * HEAD_WIDTH * 2
    if (cores % LINE and cores > 1) or cores * bank_bytes(buffer, machine) < least:
        raise Refusal(
            f"buffer_tensor is {buffer}, but the users of {LINE} devices land in it; shard at least {least:,} bytes "
            f"over a multiple of {LINE} cores"
        )


def _check_scatter(x: TensorSpec, packets: TensorSpec, dim: int, route: Route) -> tuple[ShardSpec, ShardSpec]:
    if len(x.shape) != 4 or dim not in (3, -1) or math.prod(x.shape[:2]) != 1:
        raise Refusal(f"input_tensor is {list(x.shape)} and dim is {dim}; give [1, 1, rows, width] and dim=3")
    if route.axis != 1 or route.size not in (2, LINE):
        raise Refusal(
            f"cluster_axis {route.axis} has {route.size} devices; use cluster_axis=1, with 2 or {LINE} columns"
        )
    return _row_of_tiles("input_tensor", x.memory_config), _row_of_tiles(PACKETS, packets.memory_config)


def _row_of_tiles(name: str, memory: MemoryConfig) -> ShardSpec:
    shards = memory.shard_spec
    if shards is None or shards.shape[0] != TILE_SIZE or memory.buffer_type is not BufferType.L1:
        raise Refusal(f"{name} gives {memory}; it needs WIDTH shards in L1 that are {TILE_SIZE} rows high")
    return shards


def _in_turn(name: str, shards: ShardSpec, users: int) -> list[list[Core]]:
    """The cores of q, of k and of v."""
    cores, corner = cores_in_order(shards.grid), shards.grid.bounding_box().start._xy
    cores = cores[cores.index(corner) :] if corner in cores else []
    if len(cores) < 3 * users:
        raise Refusal(f"{name} has {len(cores)} cores from {corner} on; q, k and v need {users} each, so give it more")
    return [cores[start : start + users] for start in range(0, 3 * users, users)]


def _per_user(cores: Sequence[Core], height: int, width: int) -> MemoryConfig:
    memory = on_cores(HEIGHT, cores, height, width)
    shards = memory.shard_spec
    return (
        memory if shards is None else memory._with_shards(ShardSpec(shards.grid, (height, width), shards.orientation))
    )


def _built_in(what: str, wanted: Sequence[object], given: Sequence[object]) -> Refusal:
    wrong = [f"{one} and not {other}" for one, other in zip(wanted, given, strict=True) if one != other]
    return Refusal(
        f"this op has Llama-70B's sizes built in, and with others the chip returns garbage or hangs. Among {what}, it "
        f"needs {'; '.join(wrong)}. Use those, or the general collectives"
    )
