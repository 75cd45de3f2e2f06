"""Run `nn.Transformer` at several sizes, to see whether every call is accepted. No value is checked.

With MESHTWIN_TARGET=ttnn it runs on Tenstorrent's package, for which a mock cluster is enough.
"""

import argparse
import sys
from typing import NamedTuple

import torch

from meshtwin import nn
from meshtwin.nn.target import ttnn

VOCABULARY, CONTEXT = 1000, 256


class Sizes(NamedTuple):
    dim: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    rotary_dim: int | None = None
    has_extras: bool = False  # biases, norms of the heads and a window
    experts: int = 0  # with extras, as in gpt-oss
    top_k: int = 0


SMALL = {
    "heads-32": Sizes(96, 256, 3, 1, 32),
    "heads-64": Sizes(576, 1536, 9, 3, 64),
    "heads-80": Sizes(320, 512, 4, 4, 80, rotary_dim=32),
    "heads-96": Sizes(384, 512, 4, 4, 96),
    "heads-128": Sizes(512, 512, 16, 8, 128, has_extras=True),
    "heads-256": Sizes(256, 512, 4, 1, 256),
    "experts-5": Sizes(96, 100, 3, 1, 32, experts=5, top_k=2),
    "experts-70": Sizes(128, 64, 8, 2, 64, has_extras=True, experts=70, top_k=4),
}
MODELS = SMALL | {
    "phi-3-mini": Sizes(3072, 8192, 32, 32, 96),
    "llama-8b": Sizes(4096, 14336, 32, 8, 128),
    "qwen-14b": Sizes(5120, 13824, 40, 8, 128, has_extras=True),
    "llama-70b": Sizes(8192, 28672, 64, 8, 128),
    "granite-1b": Sizes(1024, 512, 16, 8, 64, experts=32, top_k=8),
    "gpt-oss-20b": Sizes(2880, 2880, 64, 8, 64, has_extras=True, experts=32, top_k=4),
    "qwen3-30b": Sizes(2048, 768, 32, 4, 128, experts=128, top_k=8),
    "mixtral-8x7b": Sizes(4096, 14336, 32, 8, 128, experts=8, top_k=2),
}


def weight(*shape):
    return nn.LazyWeight(torch.zeros(shape, dtype=torch.bfloat16), dtype=None)


def feed_forward(mesh, sizes):
    dim, hidden, experts = sizes.dim, sizes.hidden, sizes.experts
    if not experts:
        mlp = nn.MLP1D if 1 in list(mesh.shape) else nn.MLP2D
        return mlp(weight(dim, hidden), weight(hidden, dim), weight(dim, hidden), mesh_device=mesh)
    extras = {"router_bias": weight(experts), "w1_bias": weight(experts, hidden), "w2_bias": weight(experts, dim)}
    extras |= {"w3_bias": weight(experts, hidden), "swiglu_limit": 7.0, "normalize": False}
    weights = weight(experts, dim, hidden), weight(experts, hidden, dim), weight(experts, dim, hidden)
    options = extras if sizes.has_extras else {}
    return nn.MoE(weight(dim, experts), *weights, top_k=sizes.top_k, mesh_device=mesh, **options)


def one_layer(mesh, sizes):
    dim, _, heads, kv_heads, head_dim, rotary_dim, has_extras, experts, _ = sizes
    on, width, turned = {"mesh_device": mesh}, (heads + 2 * kv_heads) * head_dim, rotary_dim or head_dim
    extras = {"qkv_bias": weight(width), "out_bias": weight(dim), "window": 48}
    extras |= {"q_norm": weight(head_dim), "k_norm": weight(head_dim), "sinks": weight(heads) if experts else None}
    shapes = {"n_heads": heads, "n_kv_heads": kv_heads, "rotary_dim": rotary_dim}
    block = nn.TransformerBlock(
        nn.RMSNorm(weight(dim), **on),
        nn.Attention(
            weight(dim, width), weight(heads * head_dim, dim), **shapes, **on, **(extras if has_extras else {})
        ),
        nn.RMSNorm(weight(dim), **on),
        feed_forward(mesh, sizes),
    )
    rotary = nn.Rotary(10_000 ** -(torch.arange(0, turned, 2) / turned), head_dim, CONTEXT, **on)
    ending = nn.RMSNorm(weight(dim), **on), nn.LMHead(weight(dim, VOCABULARY), **on)
    # A mock cluster cannot capture a trace.
    options = {"users": 2, "prefill_chunk": 64, "trace": False}
    return nn.Transformer(nn.Embedding(weight(VOCABULARY, dim), **on), rotary, [block], *ending, **options)


def converse(model):
    """A prompt of two chunks, decodes with an idle user and without, and the cache's copies."""
    model.prefill(range(70), user=1)
    model.decode([0, 1], [-1, 70])
    model.reorder([1, 1])
    model.decode([2, 3], [71, 71])
    model.evict([4])
    model.deallocate()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mesh", help="rows and columns, such as 1x8")
    parser.add_argument("--model", action="append", choices=MODELS, help="by default, each of the small ones")
    parser.add_argument("--dispatch", choices=["WORKER", "ETH"], help="by default, the machine's")
    args = parser.parse_args()
    shape = ttnn.MeshShape(*map(int, args.mesh.split("x")))
    if max(shape) > 1:
        ttnn.set_fabric_config(ttnn.FabricConfig.FABRIC_1D)
    config = ttnn.DispatchCoreConfig(getattr(ttnn.DispatchCoreType, args.dispatch)) if args.dispatch else None
    mesh = ttnn.open_mesh_device(shape, **({"dispatch_core_config": config} if config else {}))
    refused = False
    for name in args.model or SMALL:
        try:
            converse(one_layer(mesh, MODELS[name]))
            print(f"{ttnn.__name__} accepts {name} on {args.mesh}", flush=True)
        except (RuntimeError, TypeError) as error:
            print(f"{ttnn.__name__} refuses {name} on {args.mesh}: {str(error).split('backtrace:')[0]}", flush=True)
            refused = True
    ttnn.close_mesh_device(mesh)
    sys.exit(refused)


if __name__ == "__main__":
    main()
