"""Line reduce-scatter and all-gather along both axes of a Galaxy. Other mesh groups share the helpers."""

from functools import partial

import ttnn

from cases import sample

MESH, FABRIC, VALUES = (8, 4), "FABRIC_1D", True
DTYPES = {"f32": ttnn.float32, "bf16": ttnn.bfloat16, "bf8": ttnn.bfloat8_b, "bf4": ttnn.bfloat4_b}
TUNING = {"chunks_per_sync": 10, "num_workers_per_link": 2, "num_buffers_per_channel": 2}  # as in MLP2D


def put(mesh, data, dtype, dims, memory=ttnn.DRAM_MEMORY_CONFIG):
    """Convert on the host, then split `data` over the mesh's rows and columns along `dims`."""
    mapper = ttnn.ShardTensor2dMesh(mesh, tuple(mesh.shape), dims)
    tensor = ttnn.from_torch(data, dtype=DTYPES[dtype], layout=ttnn.TILE_LAYOUT, mesh_mapper=mapper)
    return ttnn.to_device(tensor, mesh, memory_config=memory)


def per_device(mesh, key, shape, dtype, kind):
    """Different data of the given rank-4 shape on every device."""
    rows, columns = mesh.shape
    data = sample(key, (rows * shape[0], columns * shape[1], *shape[2:]), kind)
    return put(mesh, data, dtype, (0, 1))


def cores(columns, rows=1):
    return ttnn.CoreRangeSet({ttnn.CoreRange(ttnn.CoreCoord(0, 0), ttnn.CoreCoord(columns - 1, rows - 1))})


def width_sharded(columns, shard_shape):
    shard = ttnn.ShardSpec(cores(columns), shard_shape, ttnn.ShardOrientation.ROW_MAJOR)
    return ttnn.MemoryConfig(ttnn.TensorMemoryLayout.WIDTH_SHARDED, ttnn.BufferType.L1, shard)


def semaphores(mesh, count):
    grid = mesh.compute_with_storage_grid_size()
    return [ttnn.create_global_semaphore(mesh, cores(grid.x, grid.y), 0) for _ in range(count)]


def reduce_scatter(mesh, tensor, axis, *, dim=3, topology=ttnn.Topology.Linear, links=1, **options):
    barrier, *counters = semaphores(mesh, 4)
    result = ttnn.experimental.reduce_scatter_minimal_async(
        tensor,
        persistent_output_buffers=None,
        dim=dim,
        multi_device_global_semaphore=counters,
        barrier_semaphore=barrier,
        num_links=links,
        cluster_axis=axis,
        topology=topology,
        **{**TUNING, **options},
    )
    ttnn.synchronize_device(mesh)  # the semaphores must outlive the operation
    return result


def all_gather(mesh, tensor, axis, *, dim=3, topology=ttnn.Topology.Linear, links=1, **options):
    barrier, *counters = semaphores(mesh, 3)
    result = ttnn.experimental.all_gather_async(
        tensor,
        persistent_output_buffer=None,
        dim=dim,
        multi_device_global_semaphore=counters,
        barrier_semaphore=barrier,
        num_links=links,
        cluster_axis=axis,
        topology=topology,
        **{**TUNING, **options},
    )
    ttnn.synchronize_device(mesh)
    return result


def run(mesh, *, op, key, axis, shape, dtype, kind="normal", fp32=False, **options):
    if fp32:
        options["compute_kernel_config"] = ttnn.WormholeComputeKernelConfig(
            math_fidelity=ttnn.MathFidelity.HiFi4, fp32_dest_acc_en=True
        )
    return {"out": op(mesh, per_device(mesh, key, shape, dtype, kind), axis, **options)}


def cases(seed):
    def case(name, op, axis, shape, dtype, **options):
        return name, partial(run, op=op, key=f"{seed}/{name}", axis=axis, shape=shape, dtype=dtype, **options)

    for dtype in ("bf8", "bf16"):
        for axis in (1, 0):
            for kind in ("normal", "wide", "uniform"):
                shape = (1, 1, 64, 32 * MESH[axis])
                yield case(f"scatter_axis{axis}_{dtype}_{kind}", reduce_scatter, axis, shape, dtype, kind=kind)
    for axis in (1, 0):
        yield case(f"gather_axis{axis}_bf8", all_gather, axis, (1, 1, 64, 32), "bf8", kind="wide", links=2)
    row = (1, 1, 64, 128)
    yield case("scatter_axis1_bf8_fp32_dest", reduce_scatter, 1, row, "bf8", fp32=True)
    yield case("scatter_axis1_f32", reduce_scatter, 1, row, "f32")
    yield case("scatter_axis1_bf16_batched_dim2", reduce_scatter, 1, (2, 2, 128, 32), "bf16", dim=2)
    yield case("scatter_axis1_bf8_two_links", reduce_scatter, 1, (1, 1, 96, 768), "bf8", links=2)
    yield case("gather_axis1_bf16_dim2", all_gather, 1, (1, 1, 32, 32), "bf16", dim=2)
