"""Prints a digest of each of many seeded, random ops on hard data. Every back end must print the same lines."""

import hashlib
import random
import sys

import torch
import ttnn

FLOATS = [ttnn.float32, ttnn.bfloat16, ttnn.bfloat8_b, ttnn.bfloat4_b]
FUNCTIONS = [ttnn.UnaryOpType.SILU, ttnn.UnaryOpType.GELU, ttnn.UnaryOpType.RELU]
ttnn.set_fabric_config(ttnn.FabricConfig.FABRIC_1D_RING)
CHIP, RING = (ttnn.open_mesh_device(ttnn.MeshShape(1, columns)) for columns in (1, 4))


def data(*shape):
    """Exponents narrow or wide, at the float kernel's limits or float32's; short significands, which tie; zeros."""
    centre, spread = random.choice(
        [(127, 2)] * 4 + [(127, 9)] * 4 + [(127, 30), (90, 3), (96, 3), (156, 3), (60, 9), (127, 128)]
    )
    exponent = torch.randint(centre - spread, centre + spread + 1, shape).clamp(0, 255)
    fraction = torch.randint(1 << 23, shape) & -(1 << random.choice([0, 0, 16, 20, 22]))
    bits = exponent << 23 | fraction | torch.randint(random.choice([1, 2, 2]), shape) << 31
    bits *= torch.rand(shape) >= random.choice([0, 0, 0.3, 0.95])
    if shape[-1] > 64 and random.random() < 0.2:
        bits[..., 32:64] = 0
    return bits.to(torch.int32).view(torch.float32)


def put(*shape, mesh=CHIP, dim=None):
    mapper = None if dim is None else ttnn.ShardTensorToMesh(mesh, dim)
    return ttnn.from_torch(data(*shape), random.choice(FLOATS), layout=ttnn.TILE_LAYOUT, mesh_mapper=mapper).to(mesh)


def size():
    return random.choice([1, 2, 3, 7, 13, 32, 33, 50, 64, 70])


def compute():
    return ttnn.WormholeComputeKernelConfig(
        math_fidelity=ttnn.MathFidelity[random.choice(["LoFi", "HiFi2", "HiFi3", "HiFi4"])],
        fp32_dest_acc_en=random.random() < 0.5,
        packer_l1_acc=random.random() < 0.5,
    )


def config(k):
    return ttnn.MatmulMultiCoreReuseMultiCastProgramConfig(
        compute_with_storage_grid_size=(8, 4),
        in0_block_w=k,
        out_subblock_h=1,
        out_subblock_w=1,
        per_core_M=1,
        per_core_N=1,
        transpose_mcast=False,
        fuse_batch=False,
        fused_activation=random.choice([None, None, None, *FUNCTIONS]),
    )


def upload():
    source = data(2, size(), size())
    source = random.choice([source, source.mT, (source.view(torch.int32) >> 16).short().view(torch.bfloat16).mT])
    mapper = random.choice([None, ttnn.ReplicateTensorToMesh(CHIP)])
    options = {"layout": ttnn.TILE_LAYOUT, "device": CHIP, "pad_value": random.choice([0, 3.3]), "mesh_mapper": mapper}
    return ttnn.from_torch(source, random.choice(FLOATS), **options)


def convert():
    x, dtype = put(size(), size()), random.choice(FLOATS)
    return ttnn.typecast(x, dtype) if random.random() < 0.5 else ttnn.to_memory_config(x, ttnn.L1_MEMORY_CONFIG, dtype)


def binary():
    rows, columns = size(), size()
    names = "input_tensor_a_activations", "input_tensor_b_activations", "activations"
    op, dtype = random.choice([ttnn.add, ttnn.mul]), random.choice(FLOATS)
    return op(
        put(rows, columns),
        put(random.choice([rows, rows, 1]), columns),
        dtype=dtype,
        fast_and_approximate_mode=random.random() < 0.5 or (op is ttnn.add and dtype != ttnn.bfloat16),
        **{name: [random.choice(FUNCTIONS)] for name in names if random.random() < 0.2},
    )


def linear():
    block, blocks, columns = random.choice([1, 2]), random.choice([1, 2, 3]), size()
    k, batches = 32 * block * blocks - random.choice([0, 0, 5]), random.choice([(1, 1)] * 5 + [(2, 1), (1, 2), (2, 2)])
    return ttnn.linear(
        put(batches[0], size(), k),
        put(batches[1], k, columns),
        bias=put(columns) if random.random() < 0.3 else None,
        dtype=random.choice(FLOATS),
        program_config=config(block),
        compute_kernel_config=compute(),
    )


def scatter():
    x = put(4, random.choice([3, 40]), random.choice([100, 128, 640]), mesh=RING, dim=0)
    topology = random.choice([ttnn.Topology.Ring, ttnn.Topology.Linear])
    return ttnn.reduce_scatter(x, 2, topology=topology, compute_kernel_config=compute())


def fused():
    barrier, *counters = (
        ttnn.create_global_semaphore(RING, ttnn.num_cores_to_corerangeset(1, (8, 8)), 0) for _ in range(3)
    )
    operands = put(1, 1, size(), 128, mesh=RING, dim=3), put(1, 1, 128, 4 * size(), mesh=RING, dim=3)
    options = {"barrier_semaphore": barrier, "program_config": config(1), "compute_kernel_config": compute()}
    return ttnn.experimental.all_gather_matmul_async(*operands, None, 3, counters, (0, 4), **options)[1]


OPS = [linear, upload, convert, binary, linear, scatter, binary, linear, fused]
for seed in range(int(sys.argv[1])):
    random.seed(seed)
    torch.manual_seed(seed)
    op, digest = OPS[seed % len(OPS)], hashlib.sha256()
    for part in ttnn.get_device_tensors(op()):
        values = ttnn.to_torch(part).contiguous()
        bits = values.view(torch.int16).int() << 16 if values.dtype == torch.bfloat16 else values.view(torch.int32)
        digest.update(torch.where(bits << 1 == 0, 0, bits).numpy().tobytes())  # -0 and +0 are one value to the chip
    print(seed, op.__name__, digest.hexdigest()[:16])
