"""Sharded splits and joins of heads, and the rarer arguments of the caches and of attention."""

import torch
import ttnn

from cases.builders import BF8, BF16, DRAM, F32, ROW_MAJOR, compute, sharded
from cases.field_second import case_maker, integers, put

MESH, FABRIC, VALUES = (1, 1), None, True
X, T, WIDE = ttnn.experimental, ttnn.transformer, compute("HiFi4", True)


def of(mesh, draw, op, *operands, **options):
    """Each operand is a shape, and then what `put` takes."""
    tensors = [put(mesh, draw(f"x{n}", shape), *form) for n, (shape, *form) in enumerate(operands)]
    out = op(*tensors, **options)
    return dict(zip("qkv", out)) if isinstance(out, (tuple, list)) else {"out": out}


def held(shape, memory, dtype=BF16):
    return shape, dtype, ttnn.TILE_LAYOUT, memory


def bert_split(x, **options):
    return X.split_query_key_value_and_split_heads(x, ttnn.CoreCoord(8, 8), **options)


def scores(x, mask=None, op=T.attention_softmax):
    return op(x, head_size=48, attention_mask=mask)


def windows(mesh, draw, rows, ends, chunk=(32, 32), dtype=BF16, index=ttnn.uint32, is_causal=False, queries=None,
            first=None, **options):
    q, k, v = (put(mesh, draw(name, [1, 2, n, 32]), dtype) for name, n in zip("qkv", (queries or rows, rows, rows)))
    if first is not None:
        options["windowed_q_token_offset_tensor"] = integers(mesh, [first])
    config = ttnn.SDPAProgramConfig(compute_with_storage_grid_size=(2, 2), q_chunk_size=chunk[0], k_chunk_size=chunk[1])
    starts = put(mesh, torch.tensor(ends, dtype=torch.int32), index, ROW_MAJOR)
    return {"out": T.scaled_dot_product_attention(
        q, k, v, is_causal=is_causal, cu_window_seqlens=starts, program_config=config, **options)}


def update(mesh, draw, cache, positions, table=None, dtypes=(BF16, BF16), **options):
    users = len(positions)
    stored = put(mesh, draw("cache", cache).round(), dtypes[0])
    x = put(mesh, draw("x", [1, users, cache[1], 32]), dtypes[1], memory=sharded("HEIGHT", (users, 1), (32, 32)))
    if table:
        options["page_table"] = integers(mesh, table)
    return {"out": X.paged_update_cache(stored, x, update_idxs_tensor=integers(mesh, positions), **options)}


def update_both(mesh, draw, cache, positions, dtypes=(BF16, BF16), **options):
    users, operands = len(positions), []
    for y in range(2):
        line = ttnn.CoreRangeSet({ttnn.CoreRange(ttnn.CoreCoord(0, y), ttnn.CoreCoord(users - 1, y))})
        shards = ttnn.ShardSpec(line, [32, 32], ttnn.ShardOrientation.ROW_MAJOR)
        memory = ttnn.MemoryConfig(ttnn.TensorMemoryLayout.HEIGHT_SHARDED, ttnn.BufferType.L1, shards)
        operands.append(put(mesh, draw(f"cache{y}", cache).round(), dtypes[0]))
        operands.append(put(mesh, draw(f"x{y}", [1, users, cache[1], 32]), dtypes[1], memory=memory))
    return dict(zip("kv", X.paged_fused_update_cache(*operands, update_idxs_tensor=integers(mesh, positions), **options)))


def fill(mesh, draw, cache, rows, table, *users, valid=None, **options):
    stored, x = put(mesh, draw("cache", cache).round()), put(mesh, draw("x", [len(users), cache[1], rows, 32]))
    if valid is not None:
        options["valid_seq_len_tensor"] = integers(mesh, [valid])
    return {"out": X.paged_fill_cache(stored, x, integers(mesh, table), batch_idx_tensor=integers(mesh, users), **options)}


def cases(seed):
    case, by_height = case_maker(f"heads_more/{seed}"), sharded("HEIGHT")
    split = {"num_heads": 4, "num_kv_heads": 2, "transpose_k_heads": False, "memory_config": by_height}
    columns = held([1, 1, 32, 256], sharded("WIDTH", (2, 1), (32, 128)))
    yield "split-shards", case(of, X.nlp_create_qkv_heads, columns, **split)
    yield "split-shards-of-two", case(
        of, X.nlp_create_qkv_heads, *[held([1, 1, 32, 128], sharded("WIDTH", (2, 1), (32, 64)), BF8)] * 2, **split)
    yield "split-shards-of-few-rows", case(
        of, X.nlp_create_qkv_heads, held([1, 1, 3, 1152], sharded("WIDTH", (3, 1), (32, 384)), F32),
        **split | {"num_heads": 12, "num_kv_heads": 3})
    yield "refuse-split-shards-tied-ambiguous", case(
        of, X.nlp_create_qkv_heads, held([1, 1, 4, 192], sharded("WIDTH", (2, 1), (32, 96))), kv_tied=True,
        **split | {"num_heads": 4})
    yield "split-shards-tied-apart", case(
        of, X.nlp_create_qkv_heads, held([1, 1, 4, 128], sharded("WIDTH", (2, 1), (32, 64))),
        held([1, 1, 4, 64], sharded("WIDTH", (2, 1), (32, 32))), kv_tied=True, **split)
    yield "split-shards-tied-of-one-group", case(
        of, X.nlp_create_qkv_heads, held([1, 1, 4, 128], sharded("WIDTH", (1, 1), (32, 128))), kv_tied=True,
        **split | {"num_heads": 3, "num_kv_heads": 1})
    yield "refuse-split-shards-into-blocks", case(of, X.nlp_create_qkv_heads, columns, **split | {"memory_config": sharded("BLOCK")})
    yield "refuse-split-shards-of-64-rows", case(
        of, X.nlp_create_qkv_heads, held([1, 1, 64, 256], sharded("WIDTH", (2, 1), (64, 128))), **split)
    yield "refuse-split-shards-without-keys", case(
        of, X.nlp_create_qkv_heads, held([1, 1, 4, 128], sharded("WIDTH", (2, 1), (32, 64))), **split | {"num_kv_heads": 0})
    yield "refuse-split-shards-transposed", case(of, X.nlp_create_qkv_heads, columns, **split | {"transpose_k_heads": True})
    yield "refuse-split-shards-interleaved", case(of, X.nlp_create_qkv_heads, columns, **split | {"memory_config": DRAM})
    yield "refuse-split-shards-of-two-groups", case(
        of, X.nlp_create_qkv_heads, held([1, 1, 32, 256], sharded("WIDTH", (1, 1), (32, 256))), **split)
    yield "split-tied", case(
        of, X.nlp_create_qkv_heads, ([1, 1, 8, 128],), num_heads=2, num_kv_heads=2, kv_tied=True, transpose_k_heads=False)
    yield "split-tied-of-two", case(
        of, X.nlp_create_qkv_heads, ([1, 1, 8, 64],), ([1, 1, 8, 32],), num_heads=2, num_kv_heads=1, kv_tied=True,
        transpose_k_heads=False)
    yield "split-tied-transposed", case(
        of, X.nlp_create_qkv_heads, ([1, 1, 32, 64],), num_heads=1, num_kv_heads=1, kv_tied=True)

    yield "refuse-split-tied-ambiguous", case(of, X.nlp_create_qkv_heads, ([1, 1, 8, 192],), num_heads=2, kv_tied=True)

    heads = held([2, 4, 32, 32], sharded("HEIGHT", (2, 2), (64, 32)))
    yield "join-shards", case(of, X.nlp_concat_heads, heads, memory_config=sharded("BLOCK"))
    yield "join-shards-by-width", case(
        of, X.nlp_concat_heads, held([1, 2, 32, 32], sharded("HEIGHT", (2, 1), (32, 32)), BF8), memory_config=sharded("WIDTH"))
    yield "concatenate", case(of, T.concatenate_heads, ([2, 2, 5, 32],))
    yield "concatenate-shards", case(of, T.concatenate_heads, heads, memory_config=sharded("BLOCK"))
    yield "encoder-split", case(of, T.split_query_key_value_and_split_heads, ([2, 5, 192],), num_heads=2)
    blocks = sharded("BLOCK", (1, 2), (32, 192))
    yield "encoder-split-shards", case(
        of, T.split_query_key_value_and_split_heads, held([2, 32, 192], blocks, BF8), num_heads=2, memory_config=by_height)
    yield "bert-split-shards", case(of, bert_split, held([2, 1, 32, 192], blocks, BF8), num_heads=2, memory_config=by_height)
    yield "refuse-bert-split-on-8-columns", case(of, bert_split, ([7, 1, 384, 3072], BF8))
    yield "attention-softmax", case(of, scores, ([1, 2, 5, 40],))
    yield "attention-softmax-masked", case(of, scores, ([1, 2, 5, 40],), ([1, 1, 1, 40],))
    yield "attention-softmax-in-place", case(
        of, lambda x, mask: scores(x, mask, T.attention_softmax_), ([1, 2, 5, 40],), ([1, 1, 1, 40],))
    for name, dtype, config in ("float32", F32, None), ("bf8", BF8, None), ("wide", BF16, WIDE), ("narrow", F32, compute()):
        yield f"softmax-masked-ragged-{name}", case(
            of, lambda x, mask, config=config: ttnn.scale_mask_softmax(x, 0.6171875, mask, compute_kernel_config=config),
            ([1, 1, 32, 60], dtype), ([1, 1, 1, 60],))
    yield "softmax-float32-narrow", case(of, ttnn.softmax, ([1, 1, 32, 64], F32), compute_kernel_config=compute())

    yield "windows", case(windows, 128, [0, 40, 64, 128])
    yield "windows-of-longer-chunks", case(windows, 192, [0, 16, 100, 130, 192], (64, 128), index=ttnn.int32)
    yield "windows-wide-bf8", case(windows, 100, [0, 70, 100], (32, 64), BF8, compute_kernel_config=WIDE)
    yield "windows-ragged", case(windows, 150, [0, 7, 7, 20, 90, 150], (64, 128), scale=0.3)
    yield "windows-wide", case(windows, 200, [0, 50, 170, 200], (128, 64), compute_kernel_config=WIDE)
    yield "windows-causal", case(windows, 200, [0, 50, 170, 200], (64, 128), is_causal=True)
    yield "windows-causal-wide", case(windows, 160, [0, 70, 160], (64, 32), is_causal=True, compute_kernel_config=WIDE)
    yield "windows-from-an-offset", case(windows, 192, [0, 50, 120, 192], (64, 64), queries=70, windowed_q_token_offset=96)
    yield "windows-from-a-tensor", case(windows, 192, [0, 50, 120, 192], (64, 64), is_causal=True, queries=96, first=32)
    yield "refuse-windows-from-inside-a-tile", case(windows, 64, [0, 64], queries=32, windowed_q_token_offset=16)
    yield "refuse-windows-past-the-keys", case(windows, 64, [0, 64], queries=64, windowed_q_token_offset=32)
    yield "refuse-windows-of-one-bound", case(windows, 64, [64])
    yield "windows-of-1024-bounds", case(windows, 32, [0] * 1023 + [32])
    yield "refuse-windows-of-1025-bounds", case(windows, 32, [0] * 1024 + [32])
    yield "offset-without-windows", case(
        of, T.scaled_dot_product_attention, *[([1, 1, 32, 32],)] * 3, windowed_q_token_offset=32)
    yield "refuse-windows-sliding", case(windows, 64, [0, 64], sliding_window_size=8)

    yield "update-pages-of-16", case(update, [4, 2, 16, 32], [21, 3], [[3, 1], [0, 2]])
    yield "update-later-pages-of-16", case(update, [8, 1, 16, 32], [35, 66], [[3, 1, 7, 5], [0, 2, 6, 4]])
    yield "update-shared", case(update, [1, 2, 64, 32], [21, 3, 40], share_cache=True)
    yield "update-shared-one-row-bf8", case(update, [1, 2, 32, 32], [5, 9, 5, -1], dtypes=(BF8, BF16), share_cache=True)
    yield "update-both-shared", case(update_both, [1, 1, 32, 32], [5, 9, 5], share_cache=True)
    yield "update-both-float32-wide", case(update_both, [2, 1, 32, 32], [5, 9], (BF8, F32), compute_kernel_config=WIDE)
    yield "update-plain-float32-wide", case(
        of, lambda cache, x: ttnn.update_cache(cache, x, 3, compute_kernel_config=WIDE), ([2, 1, 32, 32],), ([1, 1, 2, 32], F32))
    yield "refuse-update-shared-of-users", case(update, [2, 1, 32, 32], [21, 3], share_cache=True)
    yield "refuse-update-shared-pages", case(update, [1, 1, 32, 32], [21], [[0]], share_cache=True)
    yield "update-float32-wide", case(update, [2, 1, 32, 32], [21, 3], dtypes=(BF16, F32), compute_kernel_config=WIDE)
    yield "update-float32-wide-bf8", case(update, [2, 1, 32, 32], [21, 3], dtypes=(BF8, F32), compute_kernel_config=WIDE)
    yield "fill-user-in-a-tensor", case(fill, [4, 1, 32, 32], 40, [[3, 1], [0, 2]], 1)
    yield "fill-users", case(fill, [6, 2, 32, 32], 40, [[3, 1], [0, 2], [5, 4]], 2, 0)
    yield "fill-wraps", case(fill, [3, 1, 32, 32], 150, [[2, 0]], 0, cache_position_modulo=64)
    yield "fill-wraps-to-a-length", case(fill, [3, 1, 64, 32], 320, [[2, 0]], 0, cache_position_modulo=128, valid=130)
    yield "refuse-fill-to-a-length", case(fill, [3, 1, 32, 32], 96, [[2, 0, 1]], 0, valid=40)
    yield "refuse-fill-wraps-inside-a-page", case(fill, [3, 1, 64, 32], 64, [[2, 0]], 0, cache_position_modulo=96)
    yield "fill-pages-of-16", case(fill, [4, 1, 16, 32], 64, [[3, 1, 0, 2]], 0)

    wide = {"compute_kernel_config": WIDE}
    for name, op in ("rms", ttnn.rms_norm_pre_all_gather), ("layer", ttnn.layer_norm_pre_all_gather):
        yield f"{name}-first-float32", case(of, op, ([1, 1, 20, 96], F32), dtype=F32, **wide)
        yield f"{name}-first-float32-fast", case(of, op, ([1, 1, 20, 96], F32), dtype=F32, fast_and_approximate_mode=True, **wide)
        yield f"{name}-first-fast", case(of, op, ([1, 1, 20, 96],), fast_and_approximate_mode=True)
        yield f"{name}-first-ragged", case(of, op, ([1, 1, 20, 70],))
        yield f"{name}-first-ragged-filled", case(
            of, lambda x, op=op: op(ttnn.fill_implicit_tile_padding(x, 3.0)), ([1, 1, 20, 70],))
        yield f"{name}-first-float32-residual", case(
            of, lambda x, r, op=op: op(x, residual_input_tensor=r, dtype=F32, **wide), *[([1, 1, 20, 70], F32)] * 2)
        yield f"{name}-first-float32-of-one-tile", case(of, op, ([1, 1, 20, 32], F32), dtype=BF8, **wide)
    yield "rms-second-float32", case(
        of, lambda x: ttnn.rms_norm_post_all_gather(x, ttnn.rms_norm_pre_all_gather(x, **wide), **wide), ([1, 1, 20, 96], F32))
    yield "layer-second-float32", case(
        of, lambda x: ttnn.layer_norm_post_all_gather(x, ttnn.layer_norm_pre_all_gather(x, **wide), **wide),
        ([1, 1, 20, 96], F32))
    yield "layer-second-ragged", case(
        of, lambda x: ttnn.layer_norm_post_all_gather(x, ttnn.layer_norm_pre_all_gather(x)), ([1, 1, 20, 70],))
    yield "layer-norm-of-float32-rows", case(of, ttnn.layer_norm, ([5, 64], F32, ROW_MAJOR))
    yield "layer-norm-of-float32-rows-weighted", case(
        of, lambda x, w, b: ttnn.layer_norm(x, weight=w, bias=b), ([5, 64], F32, ROW_MAJOR), ([1, 64], F32), ([1, 64],))
    yield "refuse-layer-norm-of-float32-rows-narrow", case(
        of, ttnn.layer_norm, ([5, 64], F32, ROW_MAJOR), compute_kernel_config=compute("HiFi4"))
