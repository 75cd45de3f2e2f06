# mypy: warn-unused-ignores
# pyright: reportUnnecessaryTypeIgnoreComment=true
"""A user's script, which `make lint` checks and nothing runs. Each ignored line must be an error, or mypy fails."""

import torch
import ttnn
from ttnn.model_preprocessing import preprocess_linear_weight
from typing_extensions import assert_type

import meshtwin


def accepted(x: ttnn.Tensor, mesh: ttnn.MeshDevice, semaphores: list[ttnn.global_semaphore]) -> None:
    assert_type(ttnn.matmul(x, x, transpose_b=True, memory_config=ttnn.L1_MEMORY_CONFIG, queue_id=0), ttnn.Tensor)
    assert_type(meshtwin.sub(x, 1, cq_id=ttnn.QueueId(0)), ttnn.Tensor)
    assert_type(ttnn.topk(x, 32), list[ttnn.Tensor])
    assert_type(ttnn.pad(x, [(0, 0), (0, 32)], 0), ttnn.Tensor)
    assert_type(ttnn.experimental.all_gather_async(x, 3, semaphores), ttnn.Tensor)
    assert_type(ttnn.experimental.all_gather_async(x, 3, 1, mesh, ttnn.Topology.Ring, semaphores), ttnn.Tensor)
    q, k, v = meshtwin.experimental.nlp_create_qkv_heads(x, num_heads=4)
    assert_type(ttnn.transformer.scaled_dot_product_attention(q, k, v, is_causal=True), ttnn.Tensor)
    assert_type((2 * x @ x + 1)[0].cpu() == x, ttnn.Tensor)
    assert_type(x.to_torch(), torch.Tensor)
    assert_type(ttnn.device.is_blackhole(), bool)
    assert_type(preprocess_linear_weight(torch.ones(1, 1), dtype=ttnn.bfloat16), ttnn.Tensor)


def refused(x: ttnn.Tensor) -> None:
    ttnn.matmull(x, x)  # type: ignore[attr-defined]
    meshtwin.matmull(x, x)  # type: ignore[attr-defined]
    ttnn.matmul(x, x, transpose_c=True)  # type: ignore[call-arg]
    meshtwin.matmul(x, x, transpose_c=True)  # type: ignore[call-arg]
    ttnn.matmul(x, torch.ones(1))  # type: ignore[arg-type]
    ttnn.pad(x, [(0, 0), (0, 32)], valeu=0)  # type: ignore[call-overload]
    ttnn.experimental.all_gather(x, 3)  # type: ignore[attr-defined]
    meshtwin.transformer.attention(x)  # type: ignore[attr-defined]
    ttnn.device.is_grayskul()  # type: ignore[attr-defined]
    x.to_trch()  # type: ignore[attr-defined]
    x.cpu(blockng=False)  # type: ignore[call-arg]
