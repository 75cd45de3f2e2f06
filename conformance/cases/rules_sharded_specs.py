"""The shards that a TensorSpec's own methods choose."""

import random
from functools import partial

import ttnn

from cases.builders import BF8, BF16, F32, ROW_MAJOR, TILE, cores

MESH, FABRIC, VALUES = (1, 1), None, False
METHODS = "sharded", "sharded_nd", "sharded_across_dims", "sharded_across_dims_except", "height_sharded", "width_sharded", "block_sharded"


def run(method, key, mesh):
    draw = random.Random(key)
    shape = [draw.choice([1, 2, 3]) for _ in range(draw.randrange(3))] + [draw.choice([20, 64, 100, 256]) for _ in range(2)]
    dtype, layout = draw.choice([(BF16, TILE), (BF8, TILE), (BF16, ROW_MAJOR), (F32, ROW_MAJOR)])
    spec = ttnn.TensorSpec(shape, dtype, layout, ttnn.BufferType.L1)
    grid, orientation = cores(draw.randint(1, 4), draw.randint(1, 4)), getattr(ttnn.ShardOrientation, draw.choice(["ROW_MAJOR", "COL_MAJOR"]))
    shard = [draw.randint(1, size) for size in shape]
    alignment = getattr(ttnn.ShardShapeAlignment, draw.choice(["REQUIRED", "RECOMMENDED"]))
    if method == "sharded":
        spec = spec.sharded(shard, grid, alignment, orientation)
    elif method == "sharded_nd":
        spec = spec.sharded(ttnn.NdShardSpec(shard, grid, orientation))
    elif "dims" in method:
        spec = getattr(spec, method)(draw.sample(range(-len(shape), 0), 2), grid, orientation)
    else:
        spec = getattr(spec, method)(grid, orientation)
    memory = spec.memory_config
    nd, plain = memory.nd_shard_spec, memory.shard_spec
    return {
        "nd": [list(nd.shard_shape), nd.orientation.name, nd.shard_distribution_strategy.name],
        "plain": [memory.memory_layout.name, plain and list(plain.shape)],
    }


def cases(seed):
    for method in METHODS:
        for number in range(8):
            yield f"{method}-{number}", partial(run, method, f"{seed}/{method}/{number}")
