"""BLOCK shards in the matmul that takes matrices in pairs, and low tiles in the one by DRAM bank."""

from functools import partial

import torch
import ttnn

from cases.builders import BF8, BF16, DRAM, TILE, sharded, zeros
from cases.experts import bank_cores, by_height

MESH, FABRIC, VALUES = (1, 1), None, False


def in_pairs(held, memory, mesh):
    config = ttnn.MatmulMultiCoreReuseProgramConfig(
        compute_with_storage_grid_size=(1, 4), in0_block_w=4, out_subblock_h=1, out_subblock_w=2, per_core_M=2, per_core_N=2)
    a, b = zeros(mesh, [1, 1, 256, 128], memory=held), zeros(mesh, [1, 1, 128, 64])
    return {"out": ttnn.matmul(a, b, program_config=config, memory_config=memory)}


def by_bank(height, dtype, mesh):
    here, there = (by_height(ttnn.BufferType.L1, bank_cores(mesh), (height, width)) for width in (128, 32))
    banks = ttnn.CoreRangeSet([ttnn.CoreRange(ttnn.CoreCoord(0, 0), ttnn.CoreCoord(11, 0))])
    tile = ttnn.Tile((height, 32))
    a = ttnn.from_torch(torch.zeros(1, 12, height, 128), BF16, layout=TILE, tile=tile).to(mesh, here)
    b = zeros(mesh, [1, 12, 128, 32], dtype, by_height(ttnn.BufferType.DRAM, banks, (128, 32)))
    config = ttnn.MatmulMultiCoreReuseMultiCastBatchedDRAMShardedProgramConfig(in0_block_w=4, per_core_M=1, per_core_N=1)
    return {"out": ttnn.matmul(a, b, program_config=config, memory_config=there, output_tile=tile)}


def cases(seed):
    inputs = {
        "interleaved": DRAM,
        "column": sharded("BLOCK", (1, 4), (64, 128)),
        "row": sharded("BLOCK", (4, 1), (64, 128), "COL_MAJOR"),
        "blocks": sharded("BLOCK", (2, 4), (64, 64)),
    }
    results = {"interleaved": DRAM, "block": sharded("BLOCK"), "column": sharded("BLOCK", (1, 4), (64, 64)),
               "height": sharded("HEIGHT"), "width": sharded("WIDTH")}
    for name, held in inputs.items():
        for other, memory in results.items():
            yield f"pairs-{name}-to-{other}", partial(in_pairs, held, memory)
    for height in (1, 4, 8, 16):
        for dtype in (BF16, BF8, ttnn.bfloat4_b):
            yield f"bank-{height}-high-{dtype.name}", partial(by_bank, height, dtype)
