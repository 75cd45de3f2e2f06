"""An `nn.Transformer` from weights under Hugging Face's names. It imports nothing that a layer could not."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

from meshtwin import nn
from meshtwin.nn.target import ttnn


def compute(fidelity, wide):
    fidelity = getattr(ttnn.MathFidelity, fidelity)
    return ttnn.WormholeComputeKernelConfig(
        math_fidelity=fidelity, math_approx_mode=False, fp32_dest_acc_en=wide, packer_l1_acc=True
    )


def build(mesh, weight, layers, heads, kv_heads, head_dim, theta, attention=None, **options):
    """With the settings of conformance/cases/llama.py."""
    coarse, on = compute("HiFi2", wide=False), {"mesh_device": mesh}

    def matrix(*names):
        return nn.LazyWeight(torch.cat([weight(f"{name}.weight") for name in names]).T, dtype=ttnn.bfloat8_b)

    def norm(name):
        return nn.RMSNorm(nn.LazyWeight(weight(f"{name}.weight")), compute_kernel_config=compute("HiFi4", True), **on)

    def block(path):
        into, out = matrix(*(f"{path}.self_attn.{each}_proj" for each in "qkv")), matrix(f"{path}.self_attn.o_proj")
        settings = {"qkv_compute_kernel_cfg": coarse, "out_compute_kernel_cfg": coarse, **on, **(attention or {})}
        mlp = (nn.MLP1D if min(mesh.shape) == 1 else nn.MLP2D)(
            *(matrix(f"{path}.mlp.{each}_proj") for each in ("gate", "down", "up")),
            ff1_3_out_dtype=ttnn.bfloat16,
            ccl_dtype=ttnn.bfloat16,
            decode_product_memcfg=ttnn.DRAM_MEMORY_CONFIG,
            **on,
        )
        attend = nn.Attention(into, out, n_heads=heads, n_kv_heads=kv_heads, **settings)
        return nn.TransformerBlock(
            norm(f"{path}.input_layernorm"), attend, norm(f"{path}.post_attention_layernorm"), mlp
        )

    return nn.Transformer(
        nn.Embedding(nn.LazyWeight(weight("model.embed_tokens.weight")), **on),
        nn.Rotary(theta ** (-torch.arange(0, head_dim, 2, dtype=torch.float64) / head_dim), head_dim, 256, **on),
        [block(f"model.layers.{index}") for index in range(layers)],
        norm("model.norm"),
        nn.LMHead(matrix("lm_head"), **on),
        **options,
    )


def random_transformer(mesh, heads=6, kv_heads=3, layers=1, **options):
    """With a dim of 72 and 100 tokens. Each call draws the same weights."""
    generator = torch.Generator().manual_seed(0)
    shapes = {"q_proj": (heads * 24, 72), "o_proj": (72, heads * 24), "down_proj": (72, 100)}
    shapes |= dict.fromkeys(["k_proj", "v_proj"], (kv_heads * 24, 72))

    def weight(name):
        kind = name.split(".")[-2]
        return torch.ones(72) if "norm" in kind else torch.randn(shapes.get(kind, (100, 72)), generator=generator) / 9

    return build(mesh, weight, layers, heads, kv_heads, 24, 10_000, **options)


@contextmanager
def impatient_threads(count):
    """They interrupt each other often, so that a short run meets a race."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(count) as threads:
            yield threads
    finally:
        sys.setswitchinterval(interval)


def converse(model):
    """The logits of a prompt, of its last token alone, and of three decodes, for the last user."""
    user, logits = model.users - 1, []
    logits.append(model.prefill(range(70), user=user, all_positions=True))
    logits.append(model.prefill(range(70), user=user))
    logits += [model.decode([step] * model.users, [-1] * user + [70 + step])[user:] for step in range(3)]
    return torch.cat(logits)
