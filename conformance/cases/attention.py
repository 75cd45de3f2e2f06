"""Values of scaled dot-product attention on one Wormhole chip: prefill, decode, paged and chunked.

Within each family the first cases add one rule at a time. Every seed runs the same configs on other data.
"""

from functools import partial

import torch
import ttnn

from cases import sample
from cases.builders import compute, sharded

MESH, FABRIC, VALUES = (1, 1), None, True
DTYPES = {"bf16": ttnn.bfloat16, "bf8": ttnn.bfloat8_b, "bf4": ttnn.bfloat4_b}
WIDE = {"fidelity": "HiFi4", "fp32": True}  # Llama's prefill, and its decode when tuned for accuracy
WIDE_APPROX = {"fidelity": "HiFi2", "fp32": True, "approx": True}  # Llama's decode when tuned for speed
NARROW = {"fidelity": "HiFi2"}


def put(mesh, data, dtype="bf16", memory=ttnn.DRAM_MEMORY_CONFIG):
    host = ttnn.from_torch(data, dtype=DTYPES[dtype], layout=ttnn.TILE_LAYOUT)
    return ttnn.to_device(host, mesh, memory_config=memory)


def integers(mesh, data):
    host = ttnn.from_torch(torch.as_tensor(data, dtype=torch.int32), dtype=ttnn.int32, layout=ttnn.ROW_MAJOR_LAYOUT)
    return ttnn.to_device(host, mesh, memory_config=ttnn.DRAM_MEMORY_CONFIG)


def additive_mask(key, shape, hidden):
    """A bias on every key, and `hidden` on a third of them. The first key is always visible."""
    hide = sample(f"{key}/hide", shape, "uniform") < 1 / 3
    hide[..., 0] = False
    return (4 * sample(f"{key}/bias", shape)).masked_fill(hide, hidden)


def paged(key, caches, page):
    """Cuts [batch, heads, keys, dim] caches into shuffled pages. Returns them and the page table."""
    batch, heads, keys, dim = caches[0].shape
    order = sample(f"{key}/pages", (batch * keys // page,)).argsort()
    cut = [x.reshape(batch, heads, -1, page, dim).transpose(1, 2).reshape(-1, heads, page, dim) for x in caches]
    return [x[order] for x in cut], order.argsort().reshape(batch, -1)


def configs(kernel, chunks, exp_approx, grid, **fields):
    options = {"compute_kernel_config": compute(**kernel)} if kernel else {}
    if chunks:
        options["program_config"] = ttnn.SDPAProgramConfig(
            compute_with_storage_grid_size=grid,
            q_chunk_size=chunks[0],
            k_chunk_size=chunks[1],
            exp_approx_mode=exp_approx,
            **fields,
        )
    return options


def prefill(
    mesh,
    *,
    key,
    batch=1,
    heads=(1, 1),
    rows=128,
    keys=None,
    dim=64,
    q="bf16",
    kv="bf16",
    gain=1.0,
    kind="normal",
    kernel=WIDE,
    chunks=(64, 64),
    exp_approx=False,
    grid=(8, 8),
    mask=None,
    hidden=-float("inf"),
    start=None,
    **options,
):
    keys = keys or rows
    query = put(mesh, gain * sample(f"{key}/q", (batch, heads[0], rows, dim), kind), q)
    caches = [sample(f"{key}/{name}", (batch, heads[1], keys, dim), kind) for name in "kv"]
    options |= configs(kernel, chunks, exp_approx, grid)
    if start is not None:
        caches, table = paged(key, caches, 32)
        return {
            "out": ttnn.transformer.chunked_scaled_dot_product_attention(
                query, *(put(mesh, x, kv) for x in caches), integers(mesh, table), start, **options
            )
        }
    if mask:
        options |= {
            "attn_mask": put(mesh, additive_mask(key, (batch, 1, rows, keys), hidden), mask),
            "is_causal": False,
        }
    return {"out": ttnn.transformer.scaled_dot_product_attention(query, *(put(mesh, x, kv) for x in caches), **options)}


def decode(
    mesh,
    *,
    key,
    positions,
    heads=(32, 1),
    keys=256,
    dim=64,
    q="bf16",
    kv="bf16",
    gain=1.0,
    kind="normal",
    kernel=WIDE,
    chunk=32,
    exp_approx=False,
    grid=(8, 8),
    cores=16,
    as_tensor=False,
    page=None,
    shard=False,
    mask=None,
    **options,
):
    batch = len(positions)
    memory = sharded("HEIGHT", (batch, 1), (32, dim)) if shard else ttnn.DRAM_MEMORY_CONFIG
    query = put(mesh, gain * sample(f"{key}/q", (1, batch, heads[0], dim), kind), q, memory)
    caches = [sample(f"{key}/{name}", (batch, heads[1], keys, dim), kind) for name in "kv"]
    options |= configs(kernel, chunk is not None and (0, chunk), exp_approx, grid, max_cores_per_head_batch=cores)
    if shard == "both":
        options["memory_config"] = memory
    if mask:
        bias = additive_mask(key, (batch, 1, heads[0], keys), -float("inf"))
        options |= {"attn_mask": put(mesh, bias, mask), "is_causal": False}
    elif as_tensor or page:
        options["cur_pos_tensor"] = integers(mesh, positions)
    else:
        options["cur_pos"] = positions
    if page:
        caches, table = paged(key, caches, page)
        out = ttnn.transformer.paged_scaled_dot_product_attention_decode(
            query, *(put(mesh, x, kv) for x in caches), integers(mesh, table), **options
        )
    else:
        out = ttnn.transformer.scaled_dot_product_attention_decode(
            query, *(put(mesh, x, kv) for x in caches), **options
        )
    if -1 in positions:  # an idle user's rows are whatever the memory held
        active = [user for user, position in enumerate(positions) if position >= 0]
        out = ttnn.from_torch(ttnn.to_torch(out)[:, active], dtype=ttnn.bfloat16, layout=ttnn.TILE_LAYOUT)
    return {"out": out}


def wide_prefill():
    yield "one-tile", {"rows": 32, "dim": 32, "chunks": (32, 32), "is_causal": False}
    yield "causal-one-chunk", {"rows": 64}
    yield "two-chunks", {"rows": 32, "keys": 128, "chunks": (32, 64), "is_causal": False}
    yield "llama-128", {"heads": (4, 2), "dim": 128, "q": "bf8", "kv": "bf8", "gain": 2.0, "scale": 128**-0.5}
    yield "llama-768", {"rows": 768, "kv": "bf8", "chunks": (256, 256), "gain": 3.0}
    yield "mask", {"rows": 64, "keys": 128, "mask": "bf16", "scale": 0.3}
    yield (
        "ragged",
        {"rows": 50, "keys": 75, "is_causal": False, "kind": "wide", "kernel": {"fidelity": "HiFi2", "fp32": True}},
    )
    yield "approx", {"rows": 100, "chunks": (32, 64), "kernel": WIDE_APPROX, "exp_approx": True, "gain": 2.0}
    yield "chunked", {"heads": (2, 1), "rows": 64, "keys": 256, "start": 128, "q": "bf8", "kv": "bf8"}
    yield "window", {"rows": 160, "sliding_window_size": 50}
    yield "peaked", {"rows": 160, "sliding_window_size": 50, "gain": 40.0}
    yield (
        "tall-chunks",
        {"rows": 256, "dim": 32, "chunks": (128, 32), "kv": "bf4", "kernel": {"fidelity": "LoFi", "fp32": True}},
    )


def narrow_prefill():
    yield "one-tile", {"rows": 32, "dim": 32, "chunks": (32, 32), "is_causal": False, "kernel": NARROW}
    yield "defaults", {"batch": 2, "heads": (2, 1), "rows": 70, "dim": 32, "kernel": None, "chunks": None}
    yield "accurate", {"dim": 128, "kernel": {"fidelity": "HiFi4"}, "q": "bf8", "kv": "bf8", "gain": 2.0}
    yield "split-product", {"rows": 640, "chunks": (128, 256), "kernel": NARROW, "exp_approx": None}
    yield "mask", {"rows": 64, "keys": 96, "mask": "bf8", "hidden": -50.0, "scale": 0.3, "kernel": NARROW}
    yield "window", {"rows": 160, "sliding_window_size": 50, "kernel": NARROW}
    yield (
        "split-ragged",
        {"rows": 96, "keys": 370, "chunks": (96, 256), "is_causal": False, "kernel": NARROW, "exp_approx": True},
    )
    yield (
        "split-chunked",
        {"rows": 256, "keys": 768, "start": 512, "dim": 128, "chunks": (256, 512), "kv": "bf8", "kernel": None},
    )
    yield "peaked", {"batch": 2, "heads": (2, 1), "rows": 70, "dim": 32, "kernel": None, "chunks": None, "gain": 40.0}
    yield "odd-chunks", {"rows": 288, "dim": 32, "chunks": (96, 192), "kernel": {"fidelity": "HiFi3"}}
    yield "lofi", {"kernel": {"fidelity": "LoFi"}}
    yield (
        "centred-window",
        {"rows": 192, "dim": 32, "is_causal": False, "sliding_window_size": 70, "kernel": NARROW, "grid": (1, 1)},
    )


def decoding():
    yield "one-tile", {"positions": [31], "dim": 32, "cores": 1}
    yield "one-core", {"positions": [4, 40, 200], "chunk": 64, "cores": 1}
    yield "tree", {"positions": [40, 95, 150, 255], "cores": 5, "gain": 2.0}
    yield "few-heads", {"positions": [10, 100, 255], "heads": (8, 1), "chunk": 64, "cores": 2}
    yield "narrow-one-core", {"positions": [4, 40, 200], "chunk": 64, "cores": 1, "kernel": NARROW}
    yield "narrow-tree", {"positions": [40, 95, 150, 255], "cores": 5, "gain": 2.0, "kernel": NARROW}
    llama = {"keys": 1024, "kv": "bf8", "chunk": 0, "page": 32, "shard": True, "gain": 2.0}
    yield "llama-8b", dict(positions=[70, 900], heads=(32, 8), dim=128, kernel=WIDE_APPROX, scale=128**-0.5, **llama)
    yield "llama-70b", dict(positions=[0, 33, 64, 127, 128, 300, 700, 1023], heads=(8, 1), dim=128, **llama)
    yield "llama-1b-narrow", dict(positions=[20, 50, 130, 1000], heads=(16, 4), kernel=NARROW, **llama)
    yield "defaults", {"positions": [7, 600, 1535], "heads": (8, 2), "keys": 1536, "kernel": None, "chunk": None}
    yield (
        "defaults-paged",
        {"positions": [7, 500], "heads": (32, 4), "keys": 512, "page": 64, "kernel": None, "chunk": None},
    )
    yield "idle-user", {"positions": [77, -1, 200, -1], "heads": (8, 1), "as_tensor": True, "shard": "both", "chunk": 0}
    yield "mask", {"positions": [0, 0], "heads": (8, 1), "mask": "bf16", "chunk": 64, "cores": 2, "kernel": NARROW}
    yield (
        "approx",
        {"positions": [90, 255], "cores": 2, "kernel": WIDE_APPROX, "exp_approx": True, "q": "bf8", "kv": "bf8"},
    )
    yield "window", {"positions": [20, 100, 255], "chunk": 64, "cores": 2, "sliding_window_size": 70}
    yield "llama-32-users", dict(positions=[*range(3, 256, 8)], heads=(32, 8), **llama | {"keys": 256, "shard": False})
    yield (
        "few-heads-narrow-hifi4",
        {"positions": [170, 400, 511], "heads": (16, 1), "keys": 512, "cores": 13, "kernel": {"fidelity": "HiFi4"}},
    )
    yield (
        "64-heads",
        {"positions": [100, 511], "heads": (64, 2), "keys": 512, "dim": 32, "chunk": 128, "cores": 3, "kernel": NARROW},
    )
    yield "long-chunk", {"positions": [300, 1023], "keys": 1024, "dim": 32, "chunk": 256, "cores": 2}
    yield (
        "paged-window",
        {"positions": [20, 69, 150, 400], "keys": 512, "chunk": 0, "page": 32, "sliding_window_size": 70},
    )
    yield "defaults-64-cores", {"positions": [1170], "keys": 1184, "kernel": None, "chunk": None}
    yield "peaked", {"positions": [40, 95, 150, 255], "cores": 5, "gain": 40.0}
    yield "narrow-peaked", {"positions": [40, 95, 150, 255], "cores": 5, "gain": 40.0, "kernel": NARROW}


def unsafe():
    """TTNN attends to keys that it should not."""
    yield "mask-padding", prefill, {"rows": 64, "keys": 100, "mask": "bf8", "hidden": -1e9, "kernel": NARROW}
    yield "window-padding", prefill, {"rows": 200, "dim": 32, "is_causal": False, "sliding_window_size": 71}
    yield (
        "window-sees-ahead",
        decode,
        {"positions": [20, 100, 150, 500], "keys": 512, "chunk": 0, "page": 32, "sliding_window_size": 70},
    )


def cases(seed):
    families = [("wide", prefill, wide_prefill), ("decode", decode, decoding), ("narrow", prefill, narrow_prefill)]
    for family, program, ladder in families:
        for name, options in ladder():
            yield f"{family}-{name}", partial(program, key=f"{seed}/{family}-{name}", **options)
    for name, program, options in unsafe():
        yield f"unsafe-{name}", partial(program, key=f"{seed}/unsafe-{name}", **options)
