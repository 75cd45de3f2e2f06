"""Prints a digest of each fused op's results, along both axes of a mesh. Among ranks, the pipelines must overlap."""

import hashlib
import warnings

import torch

import meshtwin as ttnn
from meshtwin import backends

warnings.simplefilter("error", ttnn.HazardWarning)
warnings.simplefilter("ignore", ttnn.UnverifiedWarning)
torch.manual_seed(0)
ttnn.set_fabric_config(ttnn.FabricConfig.FABRIC_1D_RING)
GRID = ttnn.open_mesh_device(
    ttnn.MeshShape(4, 3), dispatch_core_config=ttnn.DispatchCoreConfig(axis=ttnn.DispatchCoreAxis.COL)
)
NARROW, ops = ttnn.WormholeComputeKernelConfig(math_fidelity=ttnn.MathFidelity.HiFi2), ttnn.experimental
BLOCKS = ttnn.MinimalMatmulConfig(K_block_size=2, compute_with_storage_grid_size=ttnn.CoreCoord(2, 2))
events = []


def watch(owner, name):
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments: (events.append(name), original(*arguments))[1])


def random(mesh, *shape):
    values, mapper = torch.randn(mesh.get_num_devices(), 1, *shape), ttnn.ShardTensorToMesh(mesh, 0)
    return ttnn.from_torch(values, ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=mesh, mesh_mapper=mapper)


def semaphores(mesh, count):
    return [ttnn.create_global_semaphore(mesh, ttnn.num_cores_to_corerangeset(56, (7, 8)), 0) for _ in range(count)]


def show(mesh, op, *args, crosses=True, **options):
    events.clear()
    with ttnn.compare() as report:
        results = op(*args, compute_kernel_config=NARROW, **options)
    assert not report.gaps and max(each.own_error for each in report.lines) < 0.05
    if mesh.fabric.size > 1 and crosses:
        first = events.index("post")
        assert "matmul" in events[first : events.index("flush", first)], events
    values = (ttnn.to_torch(each, mesh_composer=ttnn.ConcatMeshToTensor(mesh, 0)).float() for each in results)
    print(op.__name__, hashlib.sha256(b"".join(each.numpy().tobytes() for each in values)).hexdigest())


watch(backends.load(ttnn.get_backend()), "matmul")
for name in ("post", "flush"):
    watch(GRID.fabric, name)

for axis, size in enumerate(GRID.shape):
    x, w = random(GRID, 130, 64), random(GRID, 64 * size, 128)
    barrier, *counters = semaphores(GRID, 3)
    options = {"multi_device_global_semaphore": counters, "barrier_semaphore": barrier, "num_workers_per_link": 2}
    show(GRID, ops.all_gather_minimal_matmul_async, x, w, config=BLOCKS, cluster_axis=axis, **options)
    barrier, *counters = semaphores(GRID, 4)
    arguments = x, random(GRID, 64, 96 * size), 3, counters, (0, 4)
    options = {"config": BLOCKS, "cluster_axis": axis, "barrier_semaphore": barrier, "crosses": axis == 0}
    show(GRID, ops.minimal_matmul_strided_reduce_scatter_async, *arguments, **options)

arguments = random(GRID, 130, 96), random(GRID, 384, 128), random(GRID, 130, 384), 3, semaphores(GRID, 6), (0, 4)
show(GRID, ops.strided_all_gather_minimal_matmul_async, *arguments, config=BLOCKS, cluster_axis=0)
ttnn.close_mesh_device(GRID)

RING = ttnn.open_mesh_device(ttnn.MeshShape(1, 8))
sizes = {"in0_block_w": 1, "out_subblock_h": 1, "out_subblock_w": 1, "per_core_M": 1, "per_core_N": 9}
config = ttnn.MatmulMultiCoreReuseMultiCastProgramConfig(
    compute_with_storage_grid_size=(8, 2), transpose_mcast=False, **sizes
)
operands = [random(RING, *shape) for shape in ((40, 64), (64, 2304), (40, 2304), (40, 288))]
options = {"program_config": config, "bias": random(RING, 1, 2304)}
show(RING, ops.matmul_reduce_scatter_async, *operands, 3, semaphores(RING, 3), (0, 6), **options)
