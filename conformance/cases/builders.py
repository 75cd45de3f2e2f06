"""Short constructors shared by the groups that test specs and refusals. Not a group itself."""

import torch
import ttnn

BF16, BF8, BF4, F32 = ttnn.bfloat16, ttnn.bfloat8_b, ttnn.bfloat4_b, ttnn.float32
TILE, ROW_MAJOR = ttnn.TILE_LAYOUT, ttnn.ROW_MAJOR_LAYOUT
DRAM, L1 = ttnn.DRAM_MEMORY_CONFIG, ttnn.L1_MEMORY_CONFIG


def cores(x, y):
    """The rectangle of x columns and y rows that starts at core (0, 0)."""
    return ttnn.CoreRangeSet({ttnn.CoreRange(ttnn.CoreCoord(0, 0), ttnn.CoreCoord(x - 1, y - 1))})


def sharded(kind, grid=None, shard=None, orientation="ROW_MAJOR", buffer="L1"):
    """A WIDTH, HEIGHT or BLOCK sharded memory config. Without a grid, the op picks the shard spec."""
    where = getattr(ttnn.TensorMemoryLayout, f"{kind}_SHARDED"), getattr(ttnn.BufferType, buffer)
    if grid is None:
        return ttnn.MemoryConfig(*where)
    spec = ttnn.ShardSpec(cores(*grid), list(shard), getattr(ttnn.ShardOrientation, orientation))
    return ttnn.MemoryConfig(*where, spec)


def zeros(mesh, shape, dtype=BF16, memory=DRAM, layout=TILE):
    """Zeros of this shape on every device. Converted on the host, so no device op runs."""
    host = ttnn.from_torch(torch.zeros(shape, dtype=torch.bfloat16), dtype=dtype, layout=layout)
    return ttnn.to_device(host, mesh, memory_config=memory)


def compute(fidelity="HiFi2", fp32=False, l1_acc=True, approx=False):
    return ttnn.WormholeComputeKernelConfig(
        math_fidelity=getattr(ttnn.MathFidelity, fidelity),
        math_approx_mode=approx,
        fp32_dest_acc_en=fp32,
        packer_l1_acc=l1_acc,
    )


def _blocks(grid, block_w, per_core, subblock, block):
    fields = {
        "compute_with_storage_grid_size": grid,
        "in0_block_w": block_w,
        "per_core_M": per_core[0],
        "per_core_N": per_core[1],
        "out_subblock_h": subblock[0],
        "out_subblock_w": subblock[1],
        "fused_activation": None,
    }
    return fields | ({"out_block_h": block[0], "out_block_w": block[1]} if block else {})


def config_1d(grid, block_w, per_core, subblock=(1, 1), block=None, mcast_in0=True, fuse_batch=True):
    """Sizes are in tiles; pairs are (height, width), except the grid, which is (x, y)."""
    return ttnn.MatmulMultiCoreReuseMultiCast1DProgramConfig(
        **_blocks(grid, block_w, per_core, subblock, block), mcast_in0=mcast_in0, fuse_batch=fuse_batch
    )


def config_2d(grid, block_w, per_core, subblock=(1, 1), block=None, transpose=False, fuse_batch=True):
    return ttnn.MatmulMultiCoreReuseMultiCastProgramConfig(
        **_blocks(grid, block_w, per_core, subblock, block), transpose_mcast=transpose, fuse_batch=fuse_batch
    )


def semaphores(mesh, count):
    grid = mesh.compute_with_storage_grid_size()
    return [ttnn.create_global_semaphore(mesh, cores(grid.x, grid.y), 0) for _ in range(count)]


def label(tensor):
    """The tensor's placement on each mesh axis: the sharded dim as stored, or None for a replica."""
    placements = tensor.tensor_topology().placements()
    return [each.dim if isinstance(each, ttnn.PlacementShard) else None for each in placements]


def same_buffer(one, other):
    same_kind = one.memory_config().buffer_type == other.memory_config().buffer_type
    return same_kind and one.buffer_address() == other.buffer_address()
