"""Verdicts and specs in situations that TTNN's users have reported, on an 8x4 Galaxy. Numbers are tt-metal issues.

Shapes are per device, except where a mapper is given. Collectives run along the 8 devices of axis 0.
"""

from functools import partial

import torch
import ttnn

from cases.builders import BF8, BF16, DRAM, F32, L1, ROW_MAJOR, TILE, label, semaphores, sharded, zeros

MESH, FABRIC, VALUES = (8, 4), "FABRIC_1D", False
LINEAR = ttnn.Topology.Linear


def distributed(mesh, shape, mapper):
    """Converted on the host, so no device op runs."""
    return ttnn.to_device(ttnn.from_torch(torch.zeros(shape), dtype=BF16, layout=TILE, mesh_mapper=mapper), mesh)


def mapped(mesh, shape, dim):
    x = distributed(mesh, shape, ttnn.ShardTensorToMesh(mesh, dim))
    return {"out": x, "parts": [list(part.shape) for part in ttnn.get_device_tensors(x)]}


def replicated(mesh):
    x = distributed(mesh, [32, 64], ttnn.ReplicateTensorToMesh(mesh))
    return {"distribution": list(x.tensor_topology().distribution_shape()), "label": label(x)}


def gather_async(mesh, x, **options):
    return ttnn.experimental.all_gather_async(
        x, multi_device_global_semaphore=semaphores(mesh, 2), num_links=1, topology=LINEAR, **options
    )


def scatter_async(mesh, x, **options):
    return ttnn.experimental.reduce_scatter_minimal_async(
        x, multi_device_global_semaphore=semaphores(mesh, 3), num_links=1, topology=LINEAR, **options
    )


def along_axis_0(mesh, op, x, **options):
    return (partial(op, mesh) if op in (gather_async, scatter_async) else op)(x, cluster_axis=0, **options)


def collective(mesh, op, shape, dtype=BF16, memory=DRAM, layout=TILE, **options):
    return {"out": along_axis_0(mesh, op, zeros(mesh, shape, dtype, memory, layout), **options)}


def labelled(mesh, op, shape, split, **options):
    x = distributed(mesh, shape, ttnn.ShardTensor2dMesh(mesh, mesh_shape=MESH, dims=(split, None)))
    out = along_axis_0(mesh, op, x, **options)
    return {"out": out, "label": label(out)}


def product(mesh, a, b, a_memory=DRAM, b_memory=DRAM, dtype=BF16, bias=None, **options):
    x, w = zeros(mesh, a, dtype, a_memory), zeros(mesh, b, dtype, b_memory)
    return {"out": ttnn.linear(x, w, bias=bias and zeros(mesh, bias, dtype), **options)}


def cases(seed):
    yield "mapper-uneven-split", partial(mapped, shape=[32, 1018], dim=1)  # 22977
    yield "mapper-fewer-rows-than-devices", partial(mapped, shape=[5, 32, 32], dim=0)  # 22977
    yield "mapper-replica-distribution", replicated  # 28755
    yield (
        "label-after-async-gather",
        partial(  # 38371
            labelled, op=gather_async, shape=[1, 1, 32, 512], split=3, dim=-1
        ),
    )
    yield "label-after-all-reduce", partial(labelled, op=ttnn.all_reduce, shape=[8, 1, 32, 256], split=0)  # 50657
    yield "gather-ragged-width", partial(collective, op=ttnn.all_gather, shape=[1, 1, 3, 20], dim=3)  # 21964
    yield (
        "gather-ragged-width-bf8",
        partial(  # 21964
            collective, op=ttnn.all_gather, shape=[1, 1, 32, 40], dtype=BF8, dim=3
        ),
    )
    yield "scatter-into-part-tiles", partial(collective, op=ttnn.reduce_scatter, shape=[1, 1, 32, 272], dim=3)  # 21987
    yield (
        "async-scatter-ragged-rows",
        partial(  # 25212
            collective, op=scatter_async, shape=[1, 1, 80, 64], dtype=F32, dim=2
        ),
    )
    yield (
        "async-scatter-row-major",
        partial(  # 30640
            collective, op=scatter_async, shape=[1, 1, 32, 768], layout=ROW_MAJOR, dim=3
        ),
    )
    yield "all-reduce-one-row", partial(collective, op=ttnn.all_reduce, shape=[1, 1, 1, 64])  # 16326
    yield "all-reduce-ragged", partial(collective, op=ttnn.all_reduce, shape=[1, 1, 35, 70])  # 29692
    wide = sharded("WIDTH", (8, 3), (32, 32))
    yield (
        "scatter-sharded-default-output",
        partial(  # 30634
            collective, op=ttnn.reduce_scatter, shape=[1, 1, 32, 768], memory=wide, dim=3
        ),
    )
    yield "all-reduce-sharded", partial(collective, op=ttnn.all_reduce, shape=[1, 1, 32, 768], memory=wide)  # 30634
    yield (
        "async-scatter-sharded-to-sharded",
        partial(  # 14479
            collective,
            op=scatter_async,
            shape=[1, 1, 32, 768],
            memory=wide,
            dim=3,
            memory_config=sharded("WIDTH", (3, 1), (32, 32)),
        ),
    )
    yield (
        "matmul-batched-to-height-shards",
        partial(  # 17528
            product, a=[1, 6, 40, 70], b=[1, 6, 70, 20], memory_config=sharded("HEIGHT", (6, 2), (32, 32))
        ),
    )
    yield (
        "matmul-batched-to-block-shards",
        partial(  # 32306
            product, a=[3, 100, 32], b=[3, 32, 100], memory_config=sharded("BLOCK", (1, 3), (128, 128))
        ),
    )
    yield (
        "matmul-overrides-output-shards",
        partial(  # 21954, 17536
            product,
            a=[32, 256],
            b=[256, 512],
            a_memory=sharded("WIDTH", (4, 1), (32, 64)),
            memory_config=sharded("WIDTH", (8, 2), (32, 32)),
        ),
    )
    yield (
        "matmul-sharded-input-narrow-output",
        partial(  # 8641
            product, a=[1, 1, 32, 1024], b=[1, 1, 1024, 32], a_memory=sharded("WIDTH", (8, 2), (32, 64))
        ),
    )
    yield (
        "matmul-block-by-width-shards",
        partial(  # 17482
            product,
            a=[2, 1, 64, 128],
            b=[1, 1, 128, 256],
            a_memory=sharded("BLOCK", (4, 2), (64, 32)),
            b_memory=sharded("WIDTH", (4, 1), (128, 64)),
        ),
    )
    yield (
        "linear-bias-near-l1-limit",
        partial(  # 16704
            product, a=[1, 1, 4096, 256], b=[256, 4096], bias=[1, 4096], core_grid=ttnn.CoreGrid(y=8, x=8)
        ),
    )
    yield "matmul-float32-wide-default-blocks", partial(product, a=[1, 24, 256], b=[256, 40000], dtype=F32)  # 16348
    yield (
        "matmul-batched-in-l1-on-a-grid",
        partial(  # 10515
            product,
            a=[4, 6, 448, 64],
            b=[4, 6, 64, 448],
            a_memory=L1,
            b_memory=L1,
            dtype=BF8,
            memory_config=L1,
            core_grid=ttnn.CoreGrid(y=4, x=6),
        ),
    )
