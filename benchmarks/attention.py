"""Attention at Llama-8B's heads, beside PyTorch's in float32: `python benchmarks/attention.py [tokens]`."""

import sys
import time
from collections.abc import Callable

import torch
from torch.nn.functional import scaled_dot_product_attention

import meshtwin as ttnn

HEADS, KV_HEADS, WIDTH, USERS, PAGE = 32, 8, 128, 32, 32
TURNS = 3


def compare(name: str, ours: Callable[[], object], theirs: Callable[[], object]) -> None:
    """The two take turns, and the best time of each counts."""
    best = [float("inf")] * 2
    for _ in range(TURNS):
        for side, function in enumerate((ours, theirs)):
            start = time.perf_counter()
            function()
            best[side] = min(best[side], time.perf_counter() - start)
    print(f"{name:<52}{best[0] * 1e3:>10.1f} ms{best[1] * 1e3:>10.1f} ms{best[0] / best[1]:>7.2f}", flush=True)


def options(fp32_dest: bool, q_chunk: int, k_chunk: int) -> dict[str, object]:
    return {
        "compute_kernel_config": ttnn.WormholeComputeKernelConfig(
            math_fidelity=ttnn.MathFidelity.HiFi2, fp32_dest_acc_en=fp32_dest
        ),
        "program_config": ttnn.SDPAProgramConfig(
            compute_with_storage_grid_size=(8, 8), q_chunk_size=q_chunk, k_chunk_size=k_chunk, exp_approx_mode=False
        ),
    }


def put(mesh: ttnn.MeshDevice, values: torch.Tensor, dtype: ttnn.DataType = ttnn.bfloat16) -> ttnn.Tensor:
    layout = ttnn.TILE_LAYOUT if values.is_floating_point() else ttnn.ROW_MAJOR_LAYOUT
    return ttnn.from_torch(values, dtype, layout=layout, device=mesh)


def prefill(mesh: ttnn.MeshDevice, tokens: int, fp32_dest: bool, chunk: int, gain: float = 1) -> None:
    q, (k, v) = gain * torch.randn(1, HEADS, tokens, WIDTH), torch.randn(2, 1, KV_HEADS, tokens, WIDTH)
    tensors, given = [put(mesh, each) for each in (q, k, v)], options(fp32_dest, chunk, chunk)
    compare(
        f"prefill, {32 if fp32_dest else 16}-bit register, chunks of {chunk}, scores x{gain:g}",
        lambda: ttnn.transformer.scaled_dot_product_attention(*tensors, **given),
        lambda: scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True),
    )


def decode(mesh: ttnn.MeshDevice, position: int, fp32_dest: bool, dtype: ttnn.DataType) -> None:
    """PyTorch gets each group of heads as rows of one problem, which is its quickest way."""
    keys, pages = position + 1, position // PAGE + 1
    q, k = torch.randn(1, USERS, HEADS, WIDTH), torch.randn(USERS, KV_HEADS, keys, WIDTH)
    v, cache = k.flip(0), torch.randn(pages, KV_HEADS, PAGE, WIDTH).repeat(USERS, 1, 1, 1)
    table = put(mesh, torch.randperm(USERS * pages).reshape(USERS, pages), ttnn.int32)
    tensors = put(mesh, q), put(mesh, cache, dtype), put(mesh, cache, dtype), table
    given = options(fp32_dest, 0, 0) | {"cur_pos_tensor": put(mesh, torch.full((USERS,), position), ttnn.int32)}
    compare(
        f"paged decode, {32 if fp32_dest else 16}-bit register, {dtype.name.lower()} cache",
        lambda: ttnn.transformer.paged_scaled_dot_product_attention_decode(*tensors, **given),
        lambda: scaled_dot_product_attention(q.reshape(USERS, KV_HEADS, -1, WIDTH), k, v),
    )


def tiny_weights(mesh: ttnn.MeshDevice) -> None:
    peaked, flat = (put(mesh, torch.softmax(gain * torch.randn(512, 2048), -1)) for gain in (8, 1))
    w = put(mesh, torch.randn(2048, 512))
    compare("softmax(8 * randn) @ w, beside softmax(randn) @ w", lambda: peaked @ w, lambda: flat @ w)


def main(tokens: int = 2048) -> None:
    mesh = ttnn.open_device(device_id=0)
    print(f"{f'{tokens:,} tokens, HiFi2, {torch.get_num_threads()} threads':<52}{'ours':>13}{'beside':>13}{'ratio':>7}")
    for fp32_dest, chunk, gain in ((False, 32, 1), (False, 256, 1), (True, 256, 1), (True, 256, 8)):
        prefill(mesh, tokens, fp32_dest, chunk, gain)
    for fp32_dest, dtype in ((False, ttnn.bfloat16), (False, ttnn.bfloat8_b), (True, ttnn.bfloat8_b)):
        decode(mesh, tokens, fp32_dest, dtype)
    tiny_weights(mesh)
    ttnn.close_device(mesh)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
