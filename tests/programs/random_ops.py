"""Prints a digest of each of many seeded, random ops on hard data. Every back end must print the same lines."""

import hashlib
import inspect
import itertools
import random
import sys
import warnings
from pathlib import Path

import torch
import ttnn

sys.path.append(str(Path(__file__).parent.parent))
from activations import OF_FLOATS, PARAMETERS
from examples import INTEGERS, declarations, found, instantiated, mapped, random_values, resized, sizes_in, spread
from helpers import FUSABLE
from meshtwin.ops._define.declaration import Like

FLOATS = [ttnn.float32, ttnn.bfloat16, ttnn.bfloat8_b, ttnn.bfloat4_b]
FUNCTIONS = [ttnn.UnaryWithParam(each, *PARAMETERS.get(each.name, ())) for each in OF_FLOATS]
DECLARED = itertools.cycle(declarations().values())
warnings.simplefilter("ignore", ttnn.UnverifiedWarning)
ttnn.set_fabric_config(ttnn.FabricConfig.FABRIC_1D_RING)
CHIP, RING = (ttnn.open_mesh_device(ttnn.MeshShape(1, columns), l1_small_size=1 << 15) for columns in (1, 4))


def data(*shape):
    """Exponents narrow or wide, at the float kernel's limits or float32's; short significands, which tie; zeros."""
    centre, reach = random.choice(
        [(127, 2)] * 4 + [(127, 9)] * 4 + [(127, 30), (90, 3), (96, 3), (156, 3), (60, 9), (127, 128)]
    )
    exponent = torch.randint(centre - reach, centre + reach + 1, shape).clamp(0, 255)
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
        math_approx_mode=random.random() < 0.5,
    )


def activation(choices):
    return random.choice([None, random.choice(choices)])


def config(k, one_a_for_many_b=False):
    fields = {"in0_block_w": k, "out_subblock_h": 1, "out_subblock_w": 1, "per_core_M": 1, "fuse_batch": False}
    fields["compute_with_storage_grid_size"] = 8, 4
    if one_a_for_many_b:
        return ttnn.MatmulMultiCoreReuseMultiCast1DProgramConfig(**fields, per_core_N=3, mcast_in0=False)
    return ttnn.MatmulMultiCoreReuseMultiCastProgramConfig(
        **fields, per_core_N=1, transpose_mcast=False, fused_activation=activation(FUSABLE)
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
    op, dtype = random.choice([ttnn.add, ttnn.subtract, ttnn.mul, ttnn.mul, ttnn.divide]), random.choice(FLOATS)
    must_be_fast = op in (ttnn.add, ttnn.subtract) and dtype is not ttnn.bfloat16
    return op(
        put(rows, columns),
        put(random.choice([rows, rows, 1]), random.choice([columns, columns, 1])),
        dtype=dtype,
        fast_and_approximate_mode=must_be_fast or random.random() < 0.5,
        **{name: [random.choice(FUNCTIONS)] for name in names if random.random() < 0.2},
    )


def linear():
    block, blocks, columns = random.choice([1, 2]), random.choice([1, 2, 3]), size()
    k, batches = 32 * block * blocks - random.choice([0, 0, 5]), random.choice([(1, 1)] * 5 + [(2, 1), (1, 2), (2, 2)])
    rows, transpose_a, transpose_b = size(), random.random() < 0.2, random.random() < 0.2
    return ttnn.linear(
        put(batches[0], *(rows, k)[:: -1 if transpose_a else 1]),
        put(batches[1], *(k, columns)[:: -1 if transpose_b else 1]),
        bias=put(random.choice([1, rows]), columns) if random.random() < 0.4 else None,
        transpose_a=transpose_a,
        transpose_b=transpose_b,
        dtype=random.choice(FLOATS),
        program_config=config(block, one_a_for_many_b=batches == (1, 2)),
        compute_kernel_config=compute(),
    )


def minimal():
    k, columns = random.choice([20, 64, 91, 160]), random.choice([7, 70, 160])
    return ttnn.experimental.minimal_matmul(
        put(random.choice([1, 2]), size(), k),
        put(k, columns),
        bias_tensor=put(columns) if random.random() < 0.4 else None,
        fused_activation=activation(FUNCTIONS),
        config=ttnn.MinimalMatmulConfig(K_block_size=random.choice([1, 2, 3]), compute_with_storage_grid_size=(2, 2)),
        dtype=random.choice(FLOATS),
        compute_kernel_config=compute(),
    )


def scatter():
    x = put(4, random.choice([3, 40]), random.choice([100, 128, 640]), mesh=RING, dim=0)
    topology = random.choice([ttnn.Topology.Ring, ttnn.Topology.Linear])
    return ttnn.reduce_scatter(x, 2, topology=topology, compute_kernel_config=compute())


def semaphores(mesh):
    while True:
        yield ttnn.create_global_semaphore(mesh, ttnn.num_cores_to_corerangeset(64, (8, 8)), 0)


def fused():
    barrier, *counters = itertools.islice(semaphores(RING), 3)
    operands = put(1, 1, size(), 128, mesh=RING, dim=3), put(1, 1, 128, 4 * size(), mesh=RING, dim=3)
    options = {"barrier_semaphore": barrier, "program_config": config(1), "compute_kernel_config": compute()}
    return ttnn.experimental.all_gather_matmul_async(*operands, None, 3, counters, (0, 4), **options)[1]


def declared():
    """The next declared op. If it refuses several random forms of its examples, it gets one as it stands."""
    declaration = next(DECLARED)
    mesh = RING if declaration.across_devices or random.random() < 0.2 else CHIP
    for _ in range(9):
        example = random.choice(declaration.examples)
        if not any(like.memory_config for like in found(example, Like)):  # shards fit only their own sizes
            example = resized(example, {each: size() for each in sizes_in(example) if 8 < each < 200})
        given, named = with_data(example, mesh, random.choice(FLOATS))
        try:
            return declaration.function(*given, **options(declaration.function, len(given)) | named)
        except (ttnn.Refusal, NotImplementedError):
            continue
    plain = mapped(declaration.examples[0], Like, lambda like: like._replace(dtype=like.dtype or ttnn.bfloat16))
    given, named = with_data(plain, mesh, ttnn.bfloat16)
    return declaration.function(*given, **named)


def with_data(example, mesh, usual):
    def tensor(like):
        count = mesh.get_num_devices()
        values = random_values(like, count) if like.dtype in INTEGERS else data(count, *like.shape)
        dtype = like.dtype or random.choice([usual, usual, random.choice(FLOATS)])
        layout = ttnn.TILE_LAYOUT if dtype in FLOATS[2:] else like.layout
        return spread(mesh, values, dtype, layout, device=mesh, memory_config=like.memory_config)

    return instantiated(example, tensor, semaphores(mesh))


def options(function, given):
    chosen = {}
    for each in list(inspect.signature(function).parameters.values())[given:]:
        if each.name == "compute_kernel_config" and random.random() < 0.7:
            chosen[each.name] = compute()
        elif isinstance(each.default, bool) and random.random() < 0.3:
            chosen[each.name] = not each.default
    return chosen


def words(part):
    values = ttnn.to_torch(part).contiguous()
    if not values.is_floating_point():
        return values.long()
    bits = values.view(torch.int16).int() << 16 if values.dtype == torch.bfloat16 else values.view(torch.int32)
    return torch.where(bits << 1 == 0, 0, bits)  # -0 and +0 are one value to the chip


OPS = [linear, upload, convert, binary, linear, scatter, binary, minimal, fused, *[declared] * 6]
for seed in range(int(sys.argv[1])):
    random.seed(seed)
    torch.manual_seed(seed)
    op, digest = OPS[seed % len(OPS)], hashlib.sha256()
    for result in found(op(), ttnn.Tensor):
        for part in ttnn.get_device_tensors(result):
            digest.update(words(part).numpy().tobytes())
    print(seed, op.__name__, digest.hexdigest()[:16])
