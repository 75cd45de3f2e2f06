"""all_gather_matmul_async on a ring of eight chips, beside the same product computed in two steps."""

from functools import partial

import ttnn

from cases import sample
from cases.collectives import put, semaphores, width_sharded

MESH, FABRIC, VALUES = (1, 8), "FABRIC_1D_RING", True
DRAM = ttnn.DRAM_MEMORY_CONFIG


def blocking(family, m, n, block_w, sharded):
    columns = 1 if sharded else max(1, n // 256)
    blocks = {
        "in0_block_w": block_w,
        "out_subblock_h": 1,
        "out_subblock_w": 1,
        "per_core_N": columns,
        "compute_with_storage_grid_size": (8, 4),
        "fused_activation": None,
    }
    if family == "1d":
        return ttnn.MatmulMultiCoreReuseMultiCast1DProgramConfig(
            per_core_M=m // 32, fuse_batch=True, mcast_in0=True, **blocks
        )
    return ttnn.MatmulMultiCoreReuseMultiCastProgramConfig(
        per_core_M=max(1, m // 128), transpose_mcast=False, fuse_batch=False, **blocks
    )


def gather_matmul(
    mesh, *, key, family, m=32, k=512, n=64, block_w=2, weights="bf16", bias=False, fp32=True, sharded=False
):
    """`n` is the width of each device's own weights. `unfused` differs from `out` only by the order of K."""
    memory = width_sharded(8, (m, k // 8)) if sharded else DRAM
    x = sample(f"{key}/x", (1, 1, m, k))
    columns = min(8, k // 256)
    x = put(mesh, x, "bf16", (None, 3), width_sharded(columns, (m, k // 8 // columns)) if sharded else DRAM)
    weight = put(mesh, sample(f"{key}/w", (1, 1, k, 8 * n)), weights, (None, 3))
    options = {
        "bias": put(mesh, sample(f"{key}/bias", (1, 1, 1, 8 * n)), weights, (None, 3)) if bias else None,
        "program_config": blocking(family, m, n, block_w, sharded),
        "compute_kernel_config": ttnn.WormholeComputeKernelConfig(
            math_fidelity=ttnn.MathFidelity.HiFi2, math_approx_mode=True, fp32_dest_acc_en=fp32, packer_l1_acc=True
        ),
    }
    product_memory = ttnn.L1_WIDTH_SHARDED_MEMORY_CONFIG if sharded else DRAM
    barrier, *counters = semaphores(mesh, 3)
    gathered, out = ttnn.experimental.all_gather_matmul_async(
        x,
        weight,
        persistent_output_buffer=None,
        dim=3,
        multi_device_global_semaphore=counters,
        all_gather_core_grid_offset=(0, 4),
        barrier_semaphore=barrier,
        num_links=1,
        topology=ttnn.Topology.Ring,
        memory_config_ag=memory,
        memory_config_mm=product_memory,
        **options,
    )
    ttnn.synchronize_device(mesh)
    unfused = ttnn.linear(gathered, weight, memory_config=product_memory, **options)
    return {"gathered": gathered, "out": out, "unfused": unfused}


def cases(seed):
    variants = {
        "2d": {"family": "2d"},
        "2d_bias": {"family": "2d", "bias": True},
        "1d": {"family": "1d"},
        "2d_dest16": {"family": "2d", "fp32": False},  # 16-bit accumulation makes the order of K plain to see
        "1d_bf4": {"family": "1d", "weights": "bf4"},
        "2d_n1024_bias": {"family": "2d", "n": 1024, "bias": True},
        "1d_n1024": {"family": "1d", "n": 1024},
        "1d_sharded_bf8": {"family": "1d", "k": 1024, "n": 256, "weights": "bf8", "sharded": True},
        "2d_m128_dest16": {"family": "2d", "m": 128, "k": 1024, "fp32": False},
        "1d_sharded_dest16": {"family": "1d", "k": 1024, "n": 256, "weights": "bf8", "sharded": True, "fp32": False},
        "1d_bias_dest16": {"family": "1d", "bias": True, "fp32": False},
        "llama_selfout": {"family": "1d", "k": 8192, "n": 1024, "block_w": 8, "weights": "bf8", "sharded": True},
    }
    for name, options in variants.items():
        yield name, partial(gather_matmul, key=f"{seed}/{name}", **options)
