"""grid_sample and rotate on one Wormhole chip: values and refusals."""

from functools import partial

import torch
import ttnn

from cases import sample
from cases.builders import BF16, DRAM, F32, L1, ROW_MAJOR, TILE, compute, sharded

MESH, FABRIC, VALUES = (1, 1), None, True


def put(mesh, data, dtype=BF16, layout=ROW_MAJOR, memory=DRAM):
    return ttnn.to_device(ttnn.from_torch(data, dtype=dtype, layout=layout), mesh, memory_config=memory)


def grid_sample(mesh, key, shape=(2, 5, 7, 32), points=(2, 3, 4), per_row=1, dtype=BF16, grid_dtype=F32, layout=ROW_MAJOR,
                memory=DRAM, grid_memory=DRAM, prepared=False, lattice=False, **keywords):
    x = put(mesh, sample(key, shape), dtype, layout, memory)
    places = 2.6 * sample(key + "grid", (*points, 2), "uniform") - 1.3
    places = (places * 8).round() / 8 if lattice else places
    batched, seen = (*points[:2], points[2] // per_row, -1), {}
    if prepared:
        shared = {name: keywords[name] for name in ("mode", "align_corners") if name in keywords}
        host = ttnn.prepare_grid_sample_grid(ttnn.from_torch(places, dtype=grid_dtype), list(shape), **shared)
        seen["prepared"] = ttnn.to_torch(host).view(torch.int16).flatten().tolist()
        grid = ttnn.to_device(ttnn.reshape(host, batched), mesh, memory_config=grid_memory)
    else:
        grid = put(mesh, places.reshape(batched), grid_dtype, memory=grid_memory)
    return seen | {"out": ttnn.grid_sample(x, grid, use_precomputed_grid=prepared, **keywords)}


def rotate(mesh, key, angle=33.0, shape=(2, 5, 7, 32), dtype=BF16, layout=ROW_MAJOR, memory=DRAM, **keywords):
    return {"out": ttnn.rotate(put(mesh, sample(key, shape), dtype, layout, memory), angle, **keywords)}


NEAREST = dict(mode="nearest", prepared=True, points=(2, 2, 16), per_row=8, shape=(2, 5, 9, 32))
GRIDS = {
    "plain": {},
    "many-points": dict(points=(2, 20, 24), shape=(2, 37, 53, 32)),
    "bf16-grid": dict(grid_dtype=BF16, grid_memory=L1),
    "aligned": dict(align_corners=True),
    "lattice": dict(lattice=True, shape=(2, 4, 8, 32)),
    "f32": dict(dtype=F32),
    "f32-wide-register": dict(dtype=F32, compute_kernel_config=compute("HiFi3", fp32=True)),
    "f32-narrow-register": dict(dtype=F32, compute_kernel_config=compute("HiFi4")),
    "lofi": dict(compute_kernel_config=compute("LoFi")),
    "wide-register": dict(compute_kernel_config=compute("HiFi4", fp32=True)),
    "wide": dict(shape=(2, 3, 3, 288), points=(2, 1, 3)),
    "batched": dict(per_row=2, memory_config=L1),
    "batched-channels": dict(per_row=4, batch_output_channels=True),
    "prepared": dict(prepared=True),
    "prepared-aligned-batched": dict(prepared=True, align_corners=True, per_row=2, batch_output_channels=True),
    "sharded-grid": dict(grid_memory=sharded("HEIGHT", (3, 1), (4, 8)), points=(2, 3, 8), per_row=4),
    "sharded-grid-channels": dict(grid_memory=sharded("HEIGHT", (3, 1), (4, 8)), points=(2, 3, 8), per_row=4, batch_output_channels=True),
    "sharded-input": dict(memory=sharded("HEIGHT", (2, 1), (35, 32))),
    "nearest": dict(NEAREST, dtype=F32),
    "nearest-lattice": dict(NEAREST, lattice=True, shape=(2, 4, 8, 32)),
    "nearest-aligned-lattice": dict(NEAREST, lattice=True, align_corners=True, batch_output_channels=True),
    "nearest-unprepared": dict(NEAREST, prepared=False),
    "channels-24": dict(shape=(2, 5, 7, 24)),
    "tiles": dict(layout=TILE),
    "other-batch": dict(points=(1, 3, 4)),
    "border": dict(padding_mode="border"),
    "channels-of-one-point": dict(batch_output_channels=True),
    "prepared-from-bf16": dict(prepared=True, grid_dtype=BF16),
    "width-shards": dict(shape=(2, 5, 7, 64), memory=sharded("WIDTH", (2, 1), (70, 32))),
}
SMOOTH = dict(interpolation_mode="bilinear")
ROTATIONS = {
    "nearest": dict(shape=(2, 11, 14, 5)),
    "nearest-quarter": dict(angle=90.0, shape=(1, 6, 9, 16), fill=0.7),
    "nearest-centre-f32": dict(angle=-200.0, center=(2.3, 1.0), dtype=F32, memory_config=L1),
    "nearest-fill-f32": dict(dtype=F32, fill=0.7),
    "nearest-shards": dict(memory=sharded("HEIGHT", (2, 1), (35, 32))),
    "nearest-width-shards": dict(shape=(2, 5, 7, 64), memory=sharded("WIDTH", (2, 1), (70, 32))),
    "bilinear": dict(SMOOTH, shape=(1, 11, 14, 32)),
    "bilinear-fill": dict(SMOOTH, angle=-100.0, center=(2.3, 1.0), fill=0.7),
    "bilinear-f32": dict(SMOOTH, dtype=F32, fill=0.7),
    "bilinear-16-channels": dict(SMOOTH, shape=(1, 5, 7, 16)),
    "bilinear-48-channels": dict(SMOOTH, shape=(1, 5, 7, 48)),
    "bilinear-shards": dict(SMOOTH, memory=sharded("HEIGHT", (2, 1), (35, 32))),
    "bilinear-wide": dict(SMOOTH, shape=(1, 2, 2, 288)),
    "expand": dict(expand=True),
    "tiles": dict(layout=TILE),
    "rank-3": dict(shape=(5, 7, 32)),
    "bicubic": dict(interpolation_mode="bicubic"),
}


def cases(seed):
    for prefix, program, table in (("grid-", grid_sample, GRIDS), ("rotate-", rotate, ROTATIONS)):
        for name, options in table.items():
            yield prefix + name, partial(program, key=f"{seed}/{prefix}{name}", **options)
