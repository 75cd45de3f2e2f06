"""Plausible random arguments."""

import contextlib
import math
import random
from pathlib import Path

import torch

import meshtwin as ttnn
from examples import INTEGERS, found

FLOATS = [ttnn.bfloat16, ttnn.bfloat16, ttnn.bfloat8_b, ttnn.bfloat4_b, ttnn.float32]
TORCH_TYPES = [torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.int8, torch.bool, torch.uint8]
SIZES = [1, 1, 2, 3, 31, 32, 32, 32, 33, 64, 64, 96, 128]
pick = random.choice


def sometimes(make, share=0.3):
    return make() if random.random() < share else None


class Makers:
    """Makes plausible arguments. A method whose name is that of a parameter makes values for it."""

    keeps_sizes = False  # of an example, for an op that has yet to give a result

    def __init__(self, folder):
        self.folder = Path(folder)
        self.closed = ttnn.open_device(device_id=0)
        self.dead = [ttnn.zeros([32, 32], device=self.closed)]
        ttnn.close_device(self.closed)
        self.mesh = None
        self.reopen()

    def reopen(self):
        if self.mesh is not None:
            ttnn.close_mesh_device(self.mesh)
            self.dead = [self.dead[0], *self.pool[:2]]
        ttnn.set_fabric_config(ttnn.FabricConfig[pick(["FABRIC_1D", *["FABRIC_1D_RING"] * 6, "DISABLED"])])
        self.mesh = ttnn.open_mesh_device(
            ttnn.MeshShape(*pick([(1, 1), (1, 2), (1, 3), (1, 4), (1, 4), (2, 2), (4, 2)])), l1_small_size=1 << 15
        )
        cores = ttnn.num_cores_to_corerangeset(64, (8, 8))
        self.semaphores = [ttnn.create_global_semaphore(self.mesh, cores, 0) for _ in range(8)]
        self.pool, self.last = [], self.fresh()

    def shape(self):
        leading = [pick([1, 1, 1, 2, 4]) for _ in range(pick([0, 0, 1, 2, 2, 2]))]
        shape = [*leading, pick(SIZES), pick(SIZES)][pick([0] * 18 + [-1, 9]) :]
        if shape and random.random() < 0.04:
            shape[random.randrange(len(shape))] = 0
        return shape

    def values(self, shape=None):
        shape = self.shape() if shape is None else list(shape)
        values = (
            torch.randn(shape[::-1]).permute(list(range(len(shape)))[::-1])
            if random.random() < 0.3
            else torch.randn(shape)
        )
        if random.random() < 0.15:
            values = torch.where(values > 1, pick([math.nan, math.inf, 1e-40, 3e38]), values)
        return values.to(pick(TORCH_TYPES)) if random.random() < 0.15 else values

    def fresh(self, shape=None, dtype=None, layout=None, make=None):
        """`make(shape)` gives its values."""
        dtype = dtype or (pick(INTEGERS) if random.random() < 0.05 else pick(FLOATS))
        layout = layout or (None if random.random() < 0.08 else ttnn.TILE_LAYOUT)
        shape, mapper = self.shape() if shape is None else list(shape), None
        if shape and shape[0] and random.random() < 0.4:
            shape[0], mapper = shape[0] * self.mesh.get_num_devices(), ttnn.ShardTensorToMesh(self.mesh, 0)
        values = (make or self.values)(shape)
        self.last = ttnn.from_torch(values, dtype, layout=layout, device=self.mesh, mesh_mapper=mapper)
        if random.random() < 0.1:
            with contextlib.suppress(ttnn.Refusal):
                self.last = ttnn.to_memory_config(self.last, self.memory_config())
        return self.last

    def again(self):
        return self.fresh(self.last.shape, self.last.dtype, self.last.layout)

    def keep(self, result):
        for each in found(result, ttnn.Tensor):
            if max(each.volume(), *each.shape, 0) <= 2**16:
                self.pool = [*self.pool[-15:], each]

    def operand(self):
        self.last = pick(self.pool) if self.pool and random.random() < 0.5 else self.fresh()
        return self.last

    def dtype(self):
        return pick(INTEGERS) if random.random() < 0.08 else pick(FLOATS)

    def layout(self):
        return pick([ttnn.TILE_LAYOUT, ttnn.TILE_LAYOUT, ttnn.ROW_MAJOR_LAYOUT])

    def memory_config(self):
        if random.random() < 0.6:
            return pick([ttnn.DRAM_MEMORY_CONFIG, ttnn.L1_MEMORY_CONFIG])
        kind, (*leading, width) = pick(["WIDTH", "HEIGHT", "BLOCK"]), (1, 1, *self.last.padded_shape)
        shard = (
            max(1, math.prod(leading)) if kind == "WIDTH" else 32,
            max(1, width) if kind == "HEIGHT" else pick([32, 64]),
        )
        cores = ttnn.CoreRangeSet([ttnn.CoreRange((0, 0), (pick([0, 3, 7, 7, 8]), pick([0, 3, 7])))])
        if random.random() < 0.15:
            blocks = ttnn.NdShardSpec([*pick([[], [1], [1, 2]]), 32, pick([16, 32, 64])], cores)
            return ttnn.MemoryConfig(ttnn.BufferType.L1, blocks)
        spec = sometimes(lambda: ttnn.ShardSpec(cores, shard, pick([*ttnn.ShardOrientation])), 0.8)
        return ttnn.MemoryConfig(
            ttnn.TensorMemoryLayout[f"{kind}_SHARDED"], pick([ttnn.BufferType.L1] * 9 + [*ttnn.BufferType]), spec
        )

    def program_config(self):
        def small():
            return pick([1] * 12 + [2, 4, 0, 3, 2**20])

        fields = {name: small() for name in ("in0_block_w", "out_subblock_h", "out_subblock_w")}
        fields |= {
            "per_core_M": pick([1, 2, 4, 4]),
            "per_core_N": pick([1, 2, 4]),
            "compute_with_storage_grid_size": (8, pick([1, 4, 4, 9])),
        }
        if random.random() < 0.1:
            return ttnn.MatmulMultiCoreReuseProgramConfig(**fields)
        fields |= {
            "fuse_batch": random.random() < 0.5,
            "fused_activation": sometimes(self.function),
            "out_block_w": sometimes(small),
        }
        if random.random() < 0.5:
            return ttnn.MatmulMultiCoreReuseMultiCastProgramConfig(transpose_mcast=random.random() < 0.2, **fields)
        return ttnn.MatmulMultiCoreReuseMultiCast1DProgramConfig(mcast_in0=random.random() < 0.5, **fields)

    def compute_kernel_config(self):
        flags = {name: random.random() < 0.5 for name in ("fp32_dest_acc_en", "packer_l1_acc", "math_approx_mode")}
        return ttnn.WormholeComputeKernelConfig(math_fidelity=pick([*ttnn.MathFidelity]), **flags)

    def function(self):
        kind = pick([*ttnn.UnaryOpType])
        return pick([kind, kind, ttnn.UnaryWithParam(kind, *(self.number() for _ in range(pick([1, 2]))))])

    def activation(self):
        return pick(["relu", "silu", "gelu", "gelu_approx", "tanh", "swish", self.function()])

    def activations(self):
        return [self.function() for _ in range(pick([1, 1, 2]))]

    def core_grid(self):
        return ttnn.CoreGrid(x=pick([1, 4, 8, 9]), y=pick([1, 2, 8]))

    def mesh_mapper(self):
        if random.random() < 0.5:
            return ttnn.ShardTensorToMesh(self.mesh, self.dim())
        return ttnn.ShardTensor2dMesh(self.mesh, self.mesh.shape, [sometimes(self.dim, 0.5) for _ in range(2)])

    def mesh_composer(self):
        return pick(
            [
                ttnn.ConcatMeshToTensor(self.mesh, self.dim()),
                ttnn.ConcatMesh2dToTensor(self.mesh, self.mesh.shape, (0, -1)),
            ]
        )

    def dim(self):
        return pick([-1, -1, -1, -2, -2, 0, 1, 3])

    def number(self):
        return pick([0, 0, 1, 2, -0.0, 1.5, -7, 2**31, math.nan, -math.inf, 1e39])

    def bias(self):
        return self.fresh(pick([list(self.last.shape)[-1:], self.last.shape, [1], [2, 1, 1]]))

    def dims(self):
        return random.sample(range(len(self.last.shape)), len(self.last.shape))

    def rounding_mode(self):
        return pick(["trunc", "floor"])

    def sub_core_grids(self):
        return ttnn.num_cores_to_corerangeset(pick([1, 5, 64]), (8, 8))

    def indices_tensor(self):
        return self.fresh(self.last.shape, pick(INTEGERS), make=lambda shape: torch.randint(99, shape))

    def output_tensor(self):
        return pick([self.last, self.again()])

    def cluster_axis(self):
        return pick([1, 1, 1, 0])

    def topology(self):
        return pick([ttnn.Topology.Ring, *ttnn.Topology])

    def device(self):
        return self.mesh

    def barrier_semaphore(self):
        return self.semaphores[-1]

    def cache_file_name(self):
        return self.folder / "cache"

    optional_output_tensor = persistent_output_buffer = optional_tensor = output_tensor
    input_tensor_a_activations = input_tensor_b_activations = activations
    memory_config_ag = memory_config_mm = intermediate_memory_config = memory_config
    output_dtype, output_layout, pad_value, dim1, dim2 = dtype, layout, number, dim, dim
