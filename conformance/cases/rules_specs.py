"""TensorSpec's ways to shard itself, and what one Wormhole chip tells of itself."""

import random
from functools import partial

import ttnn

MESH, FABRIC, VALUES = (1, 1), None, False
ROWS, COLUMNS = ttnn.ShardOrientation.ROW_MAJOR, ttnn.ShardOrientation.COL_MAJOR
KINDS = [
    (ttnn.bfloat16, ttnn.TILE_LAYOUT),
    (ttnn.bfloat8_b, ttnn.TILE_LAYOUT),
    (ttnn.bfloat16, ttnn.ROW_MAJOR_LAYOUT),
    (ttnn.float32, ttnn.ROW_MAJOR_LAYOUT),
    (ttnn.uint8, ttnn.ROW_MAJOR_LAYOUT),
]


def block(x, y):
    return ttnn.CoreRange(ttnn.CoreCoord(0, 0), ttnn.CoreCoord(x - 1, y - 1))


def cores(x, y):
    return ttnn.CoreRangeSet([block(x, y)])


def told(spec):
    memory = spec.memory_config
    nd, flat = memory.nd_shard_spec, memory.shard_spec
    return {
        "memory": [memory.memory_layout.name, memory.buffer_type.name],
        "nd": [list(nd.shard_shape), nd.grid.num_cores(), nd.orientation.name, nd.shard_distribution_strategy.name],
        "flat": flat and [list(flat.shape), flat.grid.num_cores(), flat.orientation.name],
    }


def sharded(shape, kind, method, arguments, mesh):
    spec = ttnn.TensorSpec(shape, *kind, buffer_type=ttnn.BufferType.L1)
    return told(getattr(spec, method)(*arguments))


def chip(mesh):
    places = [mesh.worker_core_from_logical_core(ttnn.CoreCoord(x, y)) for x, y in [(0, 0), (3, 5), (4, 0), (7, 7)]]
    return {"workers": [[each.x, each.y] for each in places]}


def cases(seed):
    draw = random.Random(seed)
    for number in range(12):
        shape = [draw.randint(1, 4) for _ in range(draw.randint(0, 2))] + [draw.randint(1, 200) for _ in range(2)]
        grid, way = (draw.randint(1, 8), draw.randint(1, 7)), draw.choice([ROWS, COLUMNS])
        dims = draw.sample(range(-len(shape), len(shape)), draw.randint(0, 2))
        shard = [draw.randint(1, size) for size in shape[-draw.randint(2, len(shape)) :]]
        alignment = getattr(ttnn.ShardShapeAlignment, draw.choice(["REQUIRED", "RECOMMENDED"]))
        calls = {
            "across": ("sharded_across_dims", (dims, cores(*grid), way)),
            "except": ("sharded_across_dims_except", (dims, cores(*grid), way)),
            "height": ("height_sharded", (cores(*grid), way)),
            "width": ("width_sharded", (cores(*grid), way)),
            "block": ("block_sharded", (draw.choice([block, cores])(*grid), way)),
            "shape": ("sharded", (shard, cores(*grid), alignment, way)),
            "default": ("sharded", (shard, cores(*grid))),
            "nd": ("sharded", (ttnn.NdShardSpec(shard, cores(*grid), way),)),
        }
        for name, call in calls.items():
            yield f"{name}-{number}", partial(sharded, shape, KINDS[number % len(KINDS)], *call)
    tiles, ragged = KINDS[0], ttnn.num_cores_to_corerangeset(11, (8, 8), True)
    yield "unaligned-rows", partial(sharded, [8, 50], KINDS[2], "sharded", ([3, 7], cores(2, 2), ttnn.ShardShapeAlignment.NONE))
    yield "refuse-unaligned-tiles", partial(sharded, [64, 64], tiles, "sharded", ([3, 7], cores(2, 2), ttnn.ShardShapeAlignment.NONE))
    yield "refuse-block-of-ragged-cores", partial(sharded, [64, 64], tiles, "block_sharded", (ragged,))
    yield "refuse-dim-past-the-rank", partial(sharded, [64, 64], tiles, "sharded_across_dims", ([2], cores(2, 2)))
    yield "shard-of-a-higher-rank", partial(sharded, [64, 64], tiles, "sharded", ([1, 32, 32], cores(2, 2)))
    yield "vector-in-tiles", partial(sharded, [100], tiles, "width_sharded", (cores(2, 1),))
    yield "vector-in-rows", partial(sharded, [100], KINDS[2], "sharded_across_dims", ([0], cores(2, 1)))
    yield "chip", chip
