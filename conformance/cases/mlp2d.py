"""The whole data path of a gated MLP sharded over both axes of a Galaxy, with every intermediate."""

from functools import partial

import ttnn

from cases import sample
from cases.collectives import all_gather, put, reduce_scatter, width_sharded

MESH, FABRIC, VALUES = (8, 4), "FABRIC_1D", True
DRAM = ttnn.DRAM_MEMORY_CONFIG


def project(x, weight, program_config, memory, fidelity="HiFi2"):
    compute = ttnn.WormholeComputeKernelConfig(
        math_fidelity=getattr(ttnn.MathFidelity, fidelity),
        math_approx_mode=False,
        fp32_dest_acc_en=False,
        packer_l1_acc=True,
    )
    return ttnn.linear(
        x,
        weight,
        dtype=ttnn.bfloat8_b,
        program_config=program_config,
        compute_kernel_config=compute,
        memory_config=memory,
    )


def blocking(decode, columns):
    """One output tile per core, and K in blocks of two tiles."""
    blocks = {
        "in0_block_w": 2,
        "out_subblock_h": 1,
        "out_subblock_w": 1,
        "per_core_M": 1,
        "per_core_N": 1,
        "fused_activation": None,
    }
    if decode:
        return ttnn.MatmulMultiCoreReuseMultiCast1DProgramConfig(
            compute_with_storage_grid_size=(columns, 1), fuse_batch=True, mcast_in0=True, **blocks
        )
    return ttnn.MatmulMultiCoreReuseMultiCastProgramConfig(
        compute_with_storage_grid_size=(columns, 2), transpose_mcast=False, fuse_batch=False, **blocks
    )


def mlp(
    mesh, *, key, decode, automatic=False, dim=1024, hidden=1024, weights="weights", up_dtype="bf8", up_fidelity="HiFi2"
):
    """Prefill keeps 64 rows in DRAM; decode keeps 32 rows width-sharded in L1.

    `automatic` leaves blocking and shard shapes to TTNN. The explicit ones fit the default sizes only.
    """
    up_blocks, down_blocks = (None, None) if automatic else (blocking(decode, 4), blocking(decode, 8))
    if not decode:
        loaded, projected, scattered = DRAM, DRAM, DRAM
    elif automatic:
        loaded, projected, scattered = ttnn.L1_MEMORY_CONFIG, ttnn.L1_WIDTH_SHARDED_MEMORY_CONFIG, None
    else:
        loaded, scattered = width_sharded(4, (32, 64)), width_sharded(1, (32, 32))
        projected = ttnn.L1_WIDTH_SHARDED_MEMORY_CONFIG
    scatter = partial(reduce_scatter, mesh, memory_config=scattered, intermediate_memory_config=DRAM)

    x = put(mesh, sample(f"{key}/x", (1, 1, 32 if decode else 64, dim)), "bf8", (None, 3), loaded)
    w1 = put(mesh, sample(f"{key}/w1", (1, 1, dim, hidden), weights), up_dtype, (3, 2))
    w3 = put(mesh, sample(f"{key}/w3", (1, 1, dim, hidden), weights), up_dtype, (3, 2))
    w2 = put(mesh, sample(f"{key}/w2", (1, 1, hidden, dim), weights), "bf8", (2, 3))

    gate_partial = project(x, w1, up_blocks, projected, up_fidelity)
    up_partial = project(x, w3, up_blocks, projected, up_fidelity)
    gate, up = scatter(gate_partial, 1), scatter(up_partial, 1)
    gated = ttnn.mul(
        gate,
        up,
        input_tensor_a_activations=[ttnn.UnaryOpType.SILU],
        dtype=ttnn.bfloat8_b,
        memory_config=gate.memory_config(),
    )
    gathered = all_gather(mesh, gated, 1, links=2, memory_config=gate_partial.memory_config())
    if decode:
        gathered = ttnn.to_memory_config(gathered, ttnn.L1_MEMORY_CONFIG)
    down_partial = project(gathered, w2, down_blocks, projected)
    down = scatter(down_partial, 0)
    out = all_gather(mesh, down, 0, links=2, memory_config=down_partial.memory_config())
    return {
        "gate_partial": gate_partial,
        "up_partial": up_partial,
        "gate": gate,
        "up": up,
        "gated": gated,
        "hidden": gathered,
        "down_partial": down_partial,
        "down": down,
        "out": out,
    }


def cases(seed):
    variants = {
        "bf8": {},
        "bf8_unscaled": {"weights": "normal"},  # standard-normal weights drive SILU into both tails
        "bf4_lofi": {"up_dtype": "bf4", "up_fidelity": "LoFi"},  # the precision Llama-3.1-70B runs at
        "automatic": {"automatic": True},
    }
    for variant, options in variants.items():
        for mode in ("prefill", "decode"):
            name = f"{mode}_{variant}"
            yield name, partial(mlp, key=f"{seed}/{name}", decode=mode == "decode", **options)
