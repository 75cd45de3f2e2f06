"""Output specs and refusals of reduce-scatter and all-gather on an 8x4 Galaxy (8 x 9 cores per chip).

The mesh has no wrap-around links. Shapes are per device. `refuse-*` and `unsafe-*` mean the same
as in rules_matmul. `mlp-*` cases return every intermediate of the MLP2D forward pass.
"""

from functools import partial

import torch
import ttnn

from cases.builders import (
    BF8,
    BF16,
    DRAM,
    F32,
    L1,
    ROW_MAJOR,
    TILE,
    compute,
    config_1d,
    config_2d,
    label,
    same_buffer,
    semaphores,
    sharded,
    zeros,
)

MESH, FABRIC, VALUES = (8, 4), "FABRIC_1D", False
LINEAR, RING = ttnn.Topology.Linear, ttnn.Topology.Ring
X = [1, 1, 32, 1024]


def operand(mesh, spec):
    """`spec` is a tensor, a shape as a list, or a tuple of the arguments of `zeros`."""
    if isinstance(spec, ttnn.Tensor):
        return spec
    return zeros(mesh, spec) if isinstance(spec, list) else zeros(mesh, *spec)


def common(mesh, count, barrier, options):
    *handles, spare = semaphores(mesh, count + 1)
    defaults = {
        "dim": 3,
        "cluster_axis": 1,
        "num_links": 1,
        "topology": LINEAR,
        "multi_device_global_semaphore": handles,
    }
    return defaults | {"barrier_semaphore": spare if barrier else None} | options


def scatter(mesh, x=X, count=3, barrier=True, buffers=None, **options):
    buffers = buffers and [operand(mesh, each) for each in buffers]
    out = ttnn.experimental.reduce_scatter_minimal_async(
        operand(mesh, x), persistent_output_buffers=buffers, **common(mesh, count, barrier, options)
    )
    return {"out": out, "shares_buffer": same_buffer(out, buffers[-1])} if buffers else {"out": out}


def gather(mesh, x=X, count=2, barrier=True, buffer=None, **options):
    buffer = buffer and operand(mesh, buffer)
    out = ttnn.experimental.all_gather_async(
        operand(mesh, x), persistent_output_buffer=buffer, **common(mesh, count, barrier, options)
    )
    return {"out": out} if buffer is None else {"out": out, "shares_buffer": same_buffer(out, buffer)}


def deallocated(mesh, collective):
    x = zeros(mesh, X)
    ttnn.deallocate(x)
    return collective(mesh, x)


def labels(mesh, x_dim):
    """Placement labels along MLP2D's first steps. They differ between two spellings of the same dim."""

    def put(shape, dims):
        mapper = ttnn.ShardTensor2dMesh(mesh, mesh_shape=MESH, dims=dims)
        return ttnn.from_torch(torch.zeros(shape), dtype=BF8, layout=TILE, device=mesh, mesh_mapper=mapper)

    x, w = put([1, 1, 32, 512], (None, x_dim)), put([512, 1024], (-1, -2))
    product = ttnn.linear(x, w)
    scattered = scatter(mesh, product)["out"]
    steps = {"x": x, "w": w, "linear": product, "scattered": scattered, "mul": ttnn.mul(scattered, scattered)}
    steps["gathered"] = gather(mesh, scattered)["out"]
    return {name: label(tensor) for name, tensor in steps.items()}


def mlp(mesh, dim, hidden, rows, ff1=None, ff2=None, ff1_scatter=None, ff2_scatter=None, x_memory=None):
    decode = rows == 32
    linear = partial(
        ttnn.linear, dtype=BF8, compute_kernel_config=compute(), memory_config=sharded("WIDTH") if decode else DRAM
    )
    tuning = {"chunks_per_sync": 10, "num_workers_per_link": 2, "num_buffers_per_channel": 2}
    reduce = partial(scatter, mesh, intermediate_memory_config=DRAM, **tuning)
    collect = partial(gather, mesh, num_links=2, **tuning)
    steps = {}

    def step(name, result):
        steps[name] = result["out"] if isinstance(result, dict) else result
        return steps[name]

    x = zeros(mesh, [1, 1, rows, dim // 4], BF8, x_memory or (L1 if decode else DRAM))
    if rows >= 1024:
        x = step("folded", ttnn.reshape(x, [1, rows // 1024, 1024, -1]))
    up = step("ff1", linear(x, zeros(mesh, [dim // 4, hidden // 8], BF8), program_config=ff1))
    y = step("ff1_scattered", reduce(up, memory_config=ff1_scatter))
    y = step(
        "gated",
        ttnn.mul(y, y, input_tensor_a_activations=[ttnn.UnaryOpType.SILU], dtype=BF8, memory_config=y.memory_config()),
    )
    y = step("gated_gathered", collect(y, memory_config=up.memory_config()))
    if decode:
        y = step("interleaved", ttnn.to_memory_config(y, L1))
    down = step("ff2", linear(y, zeros(mesh, [hidden // 8, dim // 4], BF8), program_config=ff2))
    if rows >= 1024:
        down = step("unfolded", ttnn.reshape(down, [1, 1, rows, dim // 4]))
    y = step("ff2_scattered", reduce(down, cluster_axis=0, memory_config=ff2_scatter or down.memory_config()))
    y = step("ff2_gathered", collect(y, cluster_axis=0, memory_config=down.memory_config()))
    if ff2_scatter:
        step("out", ttnn.to_memory_config(y, ff2_scatter))
    return steps


def reduce_scatters():
    wide = (X, BF8, sharded("WIDTH", (8, 1), (32, 128)))
    staging, result = [2, 1, 32, 1024], [1, 1, 32, 256]
    yield "scatter-axis-0", {"cluster_axis": 0, "x": (X, F32, L1)}
    yield "scatter-dim-0", {"x": [8, 1, 32, 64], "dim": 0}
    yield "scatter-negative-dim", {"x": [1, 1, 256, 64], "dim": -2}
    yield "scatter-rank-2", {"x": [32, 1024], "dim": 1}
    yield "scatter-half-tile-slices", {"x": [1, 1, 256, 128], "cluster_axis": 0}
    yield "scatter-row-major", {"x": (X, BF16, DRAM, ROW_MAJOR)}
    yield "scatter-keeps-shard-spec", {"x": wide}
    yield "scatter-four-links", {"num_links": 4}
    yield "scatter-ring-becomes-line", {"topology": RING, "cluster_axis": 0}
    yield "scatter-persistent", {"buffers": [staging, result], "barrier": False}
    yield "refuse-scatter-two-semaphores", {"count": 2}
    yield "refuse-scatter-four-semaphores", {"count": 4}
    yield "refuse-scatter-axis-2", {"cluster_axis": 2}
    yield "refuse-scatter-no-axis-no-route", {"cluster_axis": None}
    yield "refuse-scatter-dim-4", {"dim": 4}
    yield "refuse-scatter-indivisible-width", {"x": [1, 1, 64, 130]}
    yield "refuse-scatter-indivisible-batch", {"x": [1, 6, 32, 64], "dim": 1}
    yield "refuse-scatter-zero-links", {"num_links": 0}
    yield "refuse-scatter-five-links", {"num_links": 5}
    yield "refuse-scatter-shard-spec-too-small", {"memory_config": sharded("WIDTH", (2, 1), (32, 64))}
    yield "refuse-scatter-persistent-output-shape", {"buffers": [staging, X]}
    yield "refuse-scatter-persistent-output-dtype", {"buffers": [staging, (result, BF8)]}
    yield "refuse-scatter-persistent-output-memory", {"buffers": [staging, (result, BF16, L1)]}
    yield "refuse-scatter-persistent-staging-dtype", {"buffers": [(staging, BF8), result]}
    yield "unsafe-scatter-persistent-staging-too-small", {"buffers": [[1, 1, 32, 32], result]}
    yield "unsafe-scatter-drops-columns", {"x": [1, 1, 32, 127]}
    yield "unsafe-scatter-no-barrier-no-buffers", {"barrier": False}


def all_gathers():
    wide, result = (X, BF8, sharded("WIDTH", (8, 1), (32, 128))), [1, 1, 32, 4096]
    yield "gather-axis-0", {"cluster_axis": 0, "x": (X, F32, L1)}
    yield "gather-dim-1", {"dim": 1}
    yield "gather-negative-dim", {"dim": -2}
    yield "gather-rank-2-half-tile", {"x": [16, 256], "dim": 0}
    yield "gather-unaligned-width", {"x": [1, 1, 32, 48]}
    yield "gather-row-major", {"x": (X, BF16, DRAM, ROW_MAJOR)}
    yield "gather-to-shards", {"x": wide, "memory_config": sharded("WIDTH", (8, 4), (32, 128))}
    yield "gather-four-links", {"num_links": 4}
    yield "gather-ring-becomes-line", {"topology": RING}
    yield "gather-persistent", {"buffer": result, "barrier": False}
    yield "refuse-gather-one-semaphore", {"count": 1}
    yield "refuse-gather-three-semaphores", {"count": 3}
    yield "refuse-gather-axis-2", {"cluster_axis": 2}
    yield "refuse-gather-no-axis-no-route", {"cluster_axis": None}
    yield "refuse-gather-dim-4", {"dim": 4}
    yield "refuse-gather-zero-links", {"num_links": 0}
    yield "refuse-gather-five-links", {"num_links": 5}
    yield "refuse-gather-outgrows-shard-spec", {"x": wide}
    yield "refuse-gather-persistent-too-large", {"buffer": [1, 1, 32, 8192]}
    yield "refuse-gather-persistent-height", {"buffer": [1, 1, 64, 4096]}
    yield "refuse-gather-persistent-dtype", {"buffer": (result, BF8)}
    yield "refuse-gather-persistent-memory", {"buffer": (result, BF16, L1), "memory_config": DRAM}
    yield "unsafe-gather-persistent-too-small", {"buffer": [1, 1, 32, 2048]}
    yield "unsafe-gather-no-barrier-no-buffer", {"barrier": False}


def mlps():
    small, large = {"dim": 4096, "hidden": 14336}, {"dim": 8192, "hidden": 28672}
    for model, sizes in (("8b", small), ("70b", large)):
        for rows in (32, 512, 2048):
            yield f"mlp-{model}-{rows}", dict(sizes, rows=rows)
    yield (
        "mlp-70b-32-tuned",
        dict(
            large,
            rows=32,
            x_memory=sharded("WIDTH", (8, 2), (32, 128)),
            ff1=config_1d((8, 2), 4, (1, 7)),
            ff2=config_1d((8, 2), 7, (1, 4)),
            ff1_scatter=sharded("WIDTH", (7, 4), (32, 128)),
            ff2_scatter=sharded("WIDTH", (8, 1), (32, 256)),
        ),
    )
    yield (
        "mlp-70b-512-tuned",
        dict(
            large,
            rows=512,
            ff1=config_2d((8, 4), 8, (4, 28), fuse_batch=False),
            ff2=config_2d((8, 4), 8, (4, 32), fuse_batch=False),
        ),
    )


def cases(seed):
    for program, section in ((scatter, reduce_scatters), (gather, all_gathers), (mlp, mlps)):
        for name, arguments in section():
            yield name, partial(program, **arguments)
    yield "refuse-scatter-deallocated", partial(deallocated, collective=scatter)
    yield "refuse-gather-deallocated", partial(deallocated, collective=gather)
    yield "labels-positive-dim", partial(labels, x_dim=3)
    yield "labels-negative-dim", partial(labels, x_dim=-1)
