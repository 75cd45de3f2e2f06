"""Tensor files between TTNN and meshtwin. Run it with either as `ttnn`; it needs a mesh of 2x4, and a mock will do.

tensor_files.py write FOLDER    # each case's .tensorbin, and in `seen.json`, what this package reads from it
tensor_files.py check FOLDER    # that this package reads the same from the other's files
"""

import hashlib
import json
import math
import sys
from pathlib import Path

import torch
import ttnn

TILE, ROWS = ttnn.TILE_LAYOUT, ttnn.ROW_MAJOR_LAYOUT
INTEGERS = "uint8", "uint16", "uint32", "int32"


def values(shape, dtype="float32"):
    counts = torch.arange(math.prod(shape)).reshape(shape) * 7919 % 1009
    if dtype in INTEGERS:
        return {"uint8": counts % 256, "uint16": counts * 64, "uint32": counts << 21, "int32": counts - 500}[
            dtype
        ].int()
    return (counts - 500) / 37 * 2.0 ** (counts % 5)


def cores(columns, rows=1):
    return ttnn.CoreRangeSet([ttnn.CoreRange(ttnn.CoreCoord(0, 0), ttnn.CoreCoord(columns - 1, rows - 1))])


def sharded(layout, grid, shape, orientation="ROW_MAJOR"):
    shards = ttnn.ShardSpec(grid, shape, getattr(ttnn.ShardOrientation, orientation))
    return ttnn.MemoryConfig(getattr(ttnn.TensorMemoryLayout, f"{layout}_SHARDED"), ttnn.BufferType.L1, shards)


def cases(mesh):
    def made(shape, dtype="bfloat16", layout=TILE, **options):
        return ttnn.from_torch(values(shape, dtype), getattr(ttnn, dtype), layout=layout, **options)

    for dtype in ("float32", "bfloat16", *INTEGERS):
        yield f"{dtype}-rows", made((2, 3, 5), dtype, ROWS)
        yield f"{dtype}-tiles", made((19, 20), dtype)
    for dtype in ("bfloat16", "bfloat8_b", "bfloat4_b"):
        yield f"{dtype}-ragged", made((2, 33, 40), dtype) if dtype != "bfloat16" else made((2, 3, 40))
        yield f"{dtype}-padded-with-3", made((5, 20), dtype, pad_value=3.0)
        yield f"{dtype}-transposed-tile", made((32, 32), dtype, tile=ttnn.Tile([32, 32], transpose_tile=True))
        for tile in ([16, 32], [32, 16], [4, 32], [1, 32]):
            yield f"{dtype}-tile-{tile[0]}x{tile[1]}", made((7, 40), dtype, tile=ttnn.Tile(tile))
    yield "scalar", made((), layout=ROWS)
    yield "vector-tiles", made((40,), "bfloat8_b")
    yield "rank-5", made((2, 1, 3, 2, 4), layout=ROWS)
    yield "l1", made((4, 8), layout=ROWS, memory_config=ttnn.L1_MEMORY_CONFIG)
    yield "width-shards-of-rows", made((4, 40), layout=ROWS, memory_config=sharded("WIDTH", cores(2), [4, 32]))
    yield "height-shards-of-rows", made((5, 16), layout=ROWS, memory_config=sharded("HEIGHT", cores(2), [4, 16]))
    yield (
        "block-shards",
        made((64, 96), "bfloat4_b", memory_config=sharded("BLOCK", cores(2, 2), [32, 64], "COL_MAJOR")),
    )
    for name, layout, shard in (("tiles", TILE, [2, 32, 32]), ("rows", ROWS, [2, 4, 32])):
        memory = ttnn.MemoryConfig(ttnn.BufferType.L1, ttnn.NdShardSpec(ttnn.Shape(shard), cores(2)))
        yield f"nd-shards-of-{name}", made((3, 4, 24), layout=layout, memory_config=memory)
    placements = [ttnn.PlacementShard(0), ttnn.PlacementShard(1)]
    mappers = {
        "replicated": ttnn.ReplicateTensorToMesh(mesh),
        "split": ttnn.ShardTensorToMesh(mesh, 1),
        "split-over-some": ttnn.ShardTensorToMesh(mesh, 0),
        "split-both-ways": ttnn.ShardTensor2dMesh(mesh, (2, 4), (1, 0)),
        "split-one-way": ttnn.ShardTensor2dMesh(mesh, (2, 4), (None, -1)),
        "on-a-corner": ttnn.create_mesh_mapper(
            mesh, ttnn.MeshMapperConfig(placements, ttnn.MeshShape(2, 2), ttnn.MeshCoordinate(0, 1))
        ),
        "reshaped": ttnn.create_mesh_mapper(mesh, ttnn.MeshMapperConfig(placements, ttnn.MeshShape(4, 2))),
    }
    for name, mapper in mappers.items():
        yield f"mesh-{name}", made((4, 24), layout=ROWS, mesh_mapper=mapper)
    yield "mesh-blocks", made((4, 24), "bfloat4_b", mesh_mapper=mappers["split-one-way"])


def seen(path, mesh):
    x = ttnn.load_tensor(path)
    parts = b"".join(ttnn.to_torch(each).double().numpy().tobytes() for each in ttnn.get_device_tensors(x))
    topology, memory = x.tensor_topology(), x.memory_config()
    shards = memory.shard_spec
    return {
        "values": hashlib.sha256(parts).hexdigest()[:16],
        "spec": [list(x.shape), x.dtype.name, x.layout.name, list(x.tile.tile_shape) if x.layout == TILE else None],
        "memory": [memory.memory_layout.name, memory.buffer_type.name],
        "shards": shards and [list(shards.shape), shards.num_cores(), shards.orientation.name],
        "distribution": list(topology.distribution_shape()),
        "placements": [getattr(each, "dim", None) for each in topology.placements()],
        "devices": [list(each) for each in topology.mesh_coords()],
        "on the mesh": list(ttnn.load_tensor(path, device=mesh).padded_shape),
    }


def write(folder, mesh):
    folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for name, x in cases(mesh):
        ttnn.dump_tensor(path := folder / f"{name}.tensorbin", x)
        rows.append(f"{json.dumps(name)}: {json.dumps(seen(path, mesh))}")
    (folder / "seen.json").write_text("{\n" + ",\n".join(rows) + "\n}\n")


def mismatches(folder, mesh):
    for name, expected in json.loads((folder / "seen.json").read_text()).items():
        found = seen(folder / f"{name}.tensorbin", mesh)
        yield from ((name, key, found[key], value) for key, value in expected.items() if found[key] != value)


if __name__ == "__main__":
    action, folder, mesh = sys.argv[1], Path(sys.argv[2]), ttnn.open_mesh_device(ttnn.MeshShape(2, 4))
    problems = write(folder, mesh) if action == "write" else list(mismatches(folder, mesh))
    ttnn.close_mesh_device(mesh)
    print(*problems or [f"{len(list(folder.glob('*.tensorbin')))} files, no mismatch"], sep="\n")
    sys.exit(bool(problems))
