"""Mesh mappers, composers, reshape and memory configs on an 8x4 Galaxy.

Mapper and composer cases keep their tensors on the host, so their values are recorded. Cases on
the device return specs only. `refuse-*` and `unsafe-*` mean the same as in rules_matmul.
"""

import math
from functools import partial

import torch
import ttnn

from cases.builders import BF8, BF16, DRAM, F32, L1, ROW_MAJOR, TILE, cores, label, same_buffer, sharded, zeros

MESH, FABRIC, VALUES = (8, 4), None, True


def counting(shape):
    return torch.arange(math.prod(shape), dtype=torch.float32).reshape(shape)


def split_2d(*dims, shape=MESH):
    return lambda mesh: ttnn.ShardTensor2dMesh(mesh, mesh_shape=shape, dims=dims)


def split(dim):
    return lambda mesh: ttnn.ShardTensorToMesh(mesh, dim=dim)


def mapper(*dims, shape=None):
    placements = [ttnn.PlacementReplicate() if dim is None else ttnn.PlacementShard(dim) for dim in dims]
    override = shape and ttnn.MeshShape(list(shape))
    return lambda mesh: ttnn.create_mesh_mapper(mesh, ttnn.MeshMapperConfig(placements, override))


def join_2d(*dims):
    return lambda mesh: ttnn.ConcatMesh2dToTensor(mesh, mesh_shape=MESH, dims=dims)


def join(dim):
    return lambda mesh: ttnn.ConcatMeshToTensor(mesh, dim=dim)


def composer(*dims, shape):
    config = ttnn.MeshComposerConfig(list(dims), ttnn.MeshShape(list(shape)))
    return lambda mesh: ttnn.create_mesh_composer(mesh, config)


def distribute(mesh, shape, how, layout=ROW_MAJOR):
    tensor = ttnn.from_torch(counting(shape), dtype=F32, layout=layout, mesh_mapper=how(mesh))
    return {"tensor": tensor, "parts": len(ttnn.get_device_tensors(tensor)), "label": label(tensor)}


def compose(mesh, shape, how, back):
    tensor = ttnn.from_torch(counting(shape), dtype=F32, layout=TILE, mesh_mapper=how(mesh))
    return {"whole": ttnn.from_torch(ttnn.to_torch(tensor, mesh_composer=back and back(mesh)), dtype=F32)}


def memory_spec(memory):
    shard = memory.shard_spec
    return [memory.memory_layout.name, memory.buffer_type.name] + (
        [] if shard is None else [list(shard.shape), shard.grid.num_cores(), shard.orientation.name]
    )


def on_device(mesh, source, op):
    x = zeros(mesh, *source)
    out = op(x)
    return {
        "shape": list(out.shape),
        "padded_shape": list(out.padded_shape),
        "dtype": out.dtype.name,
        "memory": memory_spec(out.memory_config()),
        "shares_buffer": same_buffer(out, x),
    }


def mappers():
    yield "replicate", [2, 3], ttnn.ReplicateTensorToMesh
    yield "split", [1, 1, 2, 64], split(3)
    yield "split-negative-dim", [64, 3], split(-2)
    yield "split-fewer-parts-than-devices", [5, 4], split(0)
    yield "refuse-split-uneven", [2, 65], split(1)
    yield "refuse-split-dim-out-of-range", [32, 32], split(2)
    yield "split-2d", [1, 1, 16, 8], split_2d(2, 3)
    yield "split-2d-negative-dims", [8, 16], split_2d(-1, -2)
    yield "split-2d-columns-only", [1, 1, 2, 8], split_2d(None, 3)
    yield "split-2d-rows-only", [16, 2], split_2d(0, None)
    yield "split-2d-smaller-mesh", [4, 4], split_2d(0, 1, shape=(2, 2))
    yield "split-2d-other-mesh-shape", [4, 8], split_2d(0, 1, shape=(4, 8))
    yield "refuse-split-2d-uneven", [8, 7], split_2d(0, 1)
    yield "refuse-split-2d-too-few-parts", [4, 4], split_2d(0, 1)
    yield "refuse-split-2d-same-dim", [2, 64], split_2d(1, 1)
    yield "refuse-split-2d-same-dim-negative", [2, 64], split_2d(-1, 1)
    yield "refuse-split-2d-larger-mesh", [8, 8], split_2d(0, 1, shape=(8, 8))
    yield "config-mesh-shape-by-default", [8, 16], mapper(-1, -2)
    yield "config-flat", [2, 64], mapper(-1, shape=[32])
    yield "config-three-axes", [2, 4, 4], mapper(0, None, 2, shape=[2, 4, 4])
    yield "refuse-config-placement-count", [2, 64], mapper(1)


def composers():
    yield "join", [2, 64], split(1), join(-1)
    yield "join-replicas", [1, 3], ttnn.ReplicateTensorToMesh, join(0)
    yield "join-2d", [8, 16], split_2d(-1, -2), join_2d(-1, -2)
    yield "join-2d-replicas", [1, 1, 2, 8], split_2d(None, 3), join_2d(1, 3)
    yield "join-first-row", [1, 1, 2, 8], split_2d(None, 3), composer(0, 3, shape=[1, 4])
    yield "join-2d-swapped-dims", [16, 8], split_2d(0, 1), join_2d(1, 0)
    yield "refuse-join-2d-same-dim", [16, 8], split_2d(0, 1), join_2d(1, 1)
    yield "refuse-join-dim-out-of-range", [2, 64], split(1), join(2)
    yield "refuse-join-without-composer", [2, 64], split(1), None


def device_ops():
    def reshape(*shape):
        return lambda x: ttnn.reshape(x, shape)

    def move(*arguments):
        return lambda x: ttnn.to_memory_config(x, *arguments)

    row, wide = [1, 1, 32, 1024], sharded("WIDTH", (8, 1), (32, 128))
    yield "reshape-whole-tiles", ([1, 1, 128, 64], BF8), reshape(1, 2, 64, -1)
    yield "reshape-last-dim", ([1, 1, 64, 64], BF16, L1), reshape(1, 1, 32, 128)
    yield "reshape-splits-tiles", ([1, 1, 32, 64], BF8), reshape(1, 2, 16, 64)
    yield "reshape-sharded-drops-dims", (row, BF8, wide), reshape(32, 1024)
    yield "refuse-reshape-volume", (row,), reshape(1, 1, 32, 512)
    yield "refuse-reshape-two-unknowns", (row,), reshape(1, 1, -1, -1)
    yield "move-same-config", (row,), move(DRAM)
    yield "unsafe-move-same-config-ignores-dtype", (row, BF16, L1), move(L1, BF8)
    yield "move-interleaved-with-dtype", (row,), move(L1, BF8)
    yield "move-to-shards-with-dtype", (row,), move(wide, BF8)
    yield "move-from-shards-with-dtype", (row, BF16, wide), move(L1, BF8)
    yield "move-between-shards", (row, BF8, wide), move(sharded("WIDTH", (8, 4), (32, 32)))
    yield "move-between-shards-with-dtype", (row, BF16, wide), move(sharded("WIDTH", (8, 4), (32, 32)), BF8)
    yield "move-to-more-cores-than-shards", (row,), move(sharded("WIDTH", (8, 4), (32, 128)))
    yield "refuse-move-too-few-cores", (row,), move(sharded("WIDTH", (4, 1), (32, 128)))
    yield "refuse-move-shard-height", (row,), move(sharded("WIDTH", (8, 1), (256, 128)))
    yield "refuse-move-shard-not-whole-tiles", (row,), move(sharded("WIDTH", (8, 8), (32, 16)))
    yield "refuse-move-grid-beyond-device", (row,), move(sharded("WIDTH", (8, 10), (32, 32)))
    yield "refuse-move-without-shard-spec", (row,), move(sharded("WIDTH"))


def sharded_config(mesh, shape, grid, strategy, **options):
    memory = ttnn.create_sharded_memory_config(shape, grid, getattr(ttnn.ShardStrategy, strategy), **options)
    return {"memory": memory_spec(memory)}


def sharded_configs():
    grid, columns = ttnn.CoreGrid(x=4, y=2), {"orientation": ttnn.ShardOrientation.COL_MAJOR}
    as_shard = {"use_height_and_width_as_shard_shape": True}
    yield "shards-width", ([1, 2, 32, 1024], grid, "WIDTH"), {}
    yield "shards-height", ([1, 2, 256, 64], grid, "HEIGHT"), {}
    yield "shards-block-by-columns", ([256, 512], grid, "BLOCK"), columns
    yield "shards-given-shape-by-columns", ([32, 128], cores(4, 2), "WIDTH"), as_shard | columns
    yield "refuse-shards-indivisible", ([32, 100], grid, "WIDTH"), {}
    yield "refuse-shards-range-set-needs-shard-shape", ([32, 1024], cores(4, 2), "WIDTH"), {}


def cases(seed):
    for name, shape, how in mappers():
        yield name, partial(distribute, shape=shape, how=how)
    yield "split-2d-pads-each-part", partial(distribute, shape=[24, 20], how=split_2d(0, 1), layout=TILE)
    for name, shape, how, back in composers():
        yield name, partial(compose, shape=shape, how=how, back=back)
    for name, source, op in device_ops():
        yield name, partial(on_device, source=source, op=op)
    for name, (shape, grid, strategy), options in sharded_configs():
        yield name, partial(sharded_config, shape=shape, grid=grid, strategy=strategy, **options)
