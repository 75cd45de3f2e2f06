"""The ring matmul of Llama-70B's MLP on one chip, beside a plain matmul of the same operands and blocks."""

import time

import torch

import meshtwin as ttnn

RING = ttnn.CoreRangeSet([ttnn.CoreRange(ttnn.CoreCoord(0, 0), ttnn.CoreCoord(7, 2))])
CORES, TURNS = 24, 15
PRODUCTS = {  # K, N, the weights' dtype, the fidelity, and whether the register has 32 bits
    "w1": (2048, 3584, ttnn.bfloat4_b, ttnn.MathFidelity.LoFi, False),
    "w2": (3584, 2048, ttnn.bfloat8_b, ttnn.MathFidelity.HiFi2, True),
}


def over_ring(width):
    tiles = -(-width // 32 // CORES)
    shards = ttnn.ShardSpec(RING, [32, 32 * tiles], ttnn.ShardOrientation.ROW_MAJOR)
    return tiles, ttnn.MemoryConfig(ttnn.TensorMemoryLayout.WIDTH_SHARDED, ttnn.BufferType.L1, shards)


def calls(device, rows, k, n, dtype, fidelity, fp32_dest):
    (_, of_x), (per_core, of_result) = over_ring(k), over_ring(n)
    x = ttnn.from_torch(torch.randn(1, 1, rows, k), ttnn.bfloat8_b, layout=ttnn.TILE_LAYOUT, device=device)
    w = ttnn.from_torch(torch.randn(k, n), dtype, layout=ttnn.TILE_LAYOUT, device=device)
    sharded = ttnn.to_memory_config(x, of_x)
    compute = ttnn.WormholeComputeKernelConfig(math_fidelity=fidelity, fp32_dest_acc_en=fp32_dest)

    def call(a, is_ring, **options):
        config = ttnn.MatmulMultiCoreReuseMultiCast1DProgramConfig(
            compute_with_storage_grid_size=(8, 3),
            in0_block_w=k // 32,  # one block, as in a ring of one subblock
            out_subblock_h=1,
            out_subblock_w=per_core,
            per_core_M=1,
            per_core_N=per_core,
            fuse_batch=True,
            fused_activation=None,
            mcast_in0=not is_ring,
            gather_in0=is_ring,
        )
        return lambda: ttnn.matmul(a, w, program_config=config, compute_kernel_config=compute, **options)

    return call(sharded, True, memory_config=of_result), call(x, False)


def seconds(call):
    start = time.process_time()
    call()
    return time.process_time() - start


def main():
    device = ttnn.open_device(device_id=0)
    print("| product | rows | ring, ms | plain, ms | ratio |\n|---|---|---|---|---|")
    for name, product in PRODUCTS.items():
        for rows in (32, 1):
            pair = calls(device, rows, *product)
            ring, plain = map(min, zip(*([seconds(each) for each in pair] for _ in range(TURNS)), strict=True))
            print(f"| {name} | {rows} | {ring * 1e3:.2f} | {plain * 1e3:.2f} | {ring / plain:.2f} |")


main()
