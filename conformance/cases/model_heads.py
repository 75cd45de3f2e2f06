"""The ops on heads that were written for single models, and the products by user of Falcon's decode."""

import torch
import ttnn

from cases.builders import BF4, BF8, BF16, DRAM, F32, L1, ROW_MAJOR, compute, sharded
from cases.field_second import case_maker, put

MESH, FABRIC, VALUES = (1, 1), None, True
X = ttnn.experimental
BY_HEIGHT = sharded("HEIGHT")


def coarse(mesh, draw, name, shape, *form, **more):
    """Few different values, so that recordings of plain moves are small."""
    return put(mesh, (draw(name, shape) * 1.5).round(), *form, **more)


def moved(mesh, draw, name, shapes, *arguments, dtype=BF16, memories=(DRAM, DRAM), fine=False, **options):
    make = (lambda *given, **more: put(mesh, draw(*given), **more)) if fine else (
        lambda *given, **more: coarse(mesh, draw, *given, **more))
    inputs = [make(f"x{n}", shape, dtype=dtype, memory=memory) for n, (shape, memory) in enumerate(zip(shapes, memories))]
    out = getattr(X, name)(*inputs, *arguments, **options)
    return dict(zip("qkv", out)) if isinstance(out, (tuple, list)) else {"out": out}


def falcon_backend(mesh, draw, transpose_key):
    return dict(zip("qkv", ttnn.transformer.split_query_key_value_and_split_heads(
        coarse(mesh, draw, "x", [1, 5, 4672]), num_heads=71, num_kv_heads=1, transpose_key=transpose_key,
        use_falcon7b_backend=True)))


def rotate_half_shape(mesh, draw, dtype):
    """The chip reads its -1 from a tile of this dtype, of which it writes two bytes."""
    return {"shape": list(X.rotate_half(put(mesh, draw("x", [1, 1, 32, 64]), dtype)).shape)}


def by_user(mesh, draw, name, a, b, dtypes=(BF16, BF16), memories=(DRAM, DRAM), grid=(8, 8), **options):
    left, right = (put(mesh, draw(*each[:2]), each[2], memory=each[3]) for each in zip("ab", (a, b), dtypes, memories))
    return {"out": getattr(X, name)(left, right, compute_with_storage_grid_size=ttnn.CoreCoord(*grid), **options)}


def rotary(mesh, draw, shape, table, dtypes=(BF16, BF16), memories=(DRAM, DRAM), **options):
    x = put(mesh, draw("x", shape), dtypes[0], memory=memories[0])
    cos, sin = (put(mesh, draw(name, table), dtypes[1], memory=memories[1]) for name in ("cos", "sin"))
    return {"out": X.rotary_embedding_hf(x, cos, sin, **options)}


def indexed_update(mesh, draw, rows, indices, dtype=BF16, page=32, index_dtype=ttnn.int32):
    tensors = [coarse(mesh, draw, f"{name}{n}", shape, dtype)
               for n in range(2) for name, shape in (("cache", [3, 2, page, 32]), ("x", [1, 2, rows, 32]))]
    places = put(mesh, torch.tensor([indices], dtype=torch.int32), index_dtype, ROW_MAJOR)
    first, second = X.indexed_fused_update_cache(*tensors, places)
    return {"first": first, "second": second, "given": tensors[2]}


def cases(seed):
    case = case_maker(f"model_heads/{seed}")
    grid = ttnn.CoreCoord(8, 8)

    name = "nlp_create_qkv_heads_falcon7b"
    yield "falcon", case(moved, name, [[2, 1, 5, 4672]], dtype=BF8, memory_config=L1)
    yield "refuse-falcon-width", case(moved, name, [[1, 1, 32, 192]])
    yield "falcon-backend", case(falcon_backend, False)
    yield "refuse-falcon-backend-transposed", case(falcon_backend, True)
    name = "nlp_create_qkv_heads_vit"
    yield "vit", case(moved, name, [[2, 1, 40, 2304]])
    yield "refuse-vit-width", case(moved, name, [[1, 1, 32, 192]])
    yield "refuse-vit-sharded-result", case(moved, name, [[1, 1, 32, 2304]], memory_config=BY_HEIGHT)
    name = "concatenate_heads"
    yield "refuse-concatenate-batch", case(moved, name, [[1, 16, 384, 64]], grid)
    yield "refuse-concatenate-shape", case(moved, name, [[7, 2, 32, 64]], grid)
    yield "refuse-concatenate-on-8-columns", case(moved, name, [[7, 16, 384, 64]], ttnn.CoreCoord(8, 8), dtype=BF8)

    name, blocks = "create_qkv_heads", sharded("BLOCK", (2, 2), (32, 256))
    options = dict(num_heads=8, num_kv_heads=4, memory_config=BY_HEIGHT)
    yield "groups", case(moved, name, [[2, 1, 32, 512]], memories=[blocks], **options)
    yield "groups-float32", case(
        moved, name, [[1, 1, 32, 96]], dtype=F32, fine=True, memories=[sharded("BLOCK", (1, 1), (32, 96))],
        num_heads=1, memory_config=BY_HEIGHT)
    yield "groups-by-columns-bf8", case(
        moved, name, [[1, 1, 32, 192]], dtype=BF8, fine=True, memories=[sharded("BLOCK", (1, 2), (32, 96), "COL_MAJOR")],
        num_heads=2, memory_config=BY_HEIGHT)
    yield "groups-ragged", case(
        moved, name, [[1, 1, 20, 96]], memories=[sharded("BLOCK", (1, 1), (32, 96))], num_heads=1,
        transpose_k_heads=False, memory_config=BY_HEIGHT)
    yield "refuse-groups-interleaved", case(moved, name, [[2, 1, 32, 512]], **options)
    yield "refuse-groups-in-blocks", case(moved, name, [[2, 1, 32, 512]], memories=[blocks], num_heads=8, num_kv_heads=4)
    name, shapes = "create_qkv_heads_from_separate_tensors", [[2, 1, 32, 128], [2, 1, 64, 256]]
    two = sharded("BLOCK", (2, 2), (32, 64)), sharded("BLOCK", (2, 2), (64, 128))
    yield "separate", case(moved, name, shapes, memories=two, num_heads=4, memory_config=BY_HEIGHT)
    yield "separate-grouped", case(
        moved, name, [[2, 1, 32, 128], [2, 1, 32, 128]], dtype=BF8, memories=[two[0]] * 2, num_heads=4, num_kv_heads=2,
        transpose_k_heads=False, memory_config=BY_HEIGHT)
    yield "separate-float32", case(
        moved, name, [[1, 1, 32, 32], [1, 1, 32, 64]], dtype=F32, fine=True, num_heads=1, memory_config=BY_HEIGHT,
        memories=[sharded("BLOCK", (1, 1), (32, width)) for width in (32, 64)])
    yield "refuse-separate-interleaved", case(moved, name, shapes, num_heads=4, memory_config=BY_HEIGHT)

    name = "nlp_concat_heads_boltz"
    yield "boltz-concat", case(moved, name, [[2, 32, 32, 32]])
    name = "nlp_create_qkv_heads_boltz"
    yield "boltz-split", case(moved, name, [[1, 32, 32, 192]], num_heads=2, transpose_k_heads=False)
    yield "boltz-split-transposed", case(moved, name, [[1, 32, 32, 256]], num_heads=2, num_kv_heads=1)
    yield "boltz-split-of-two", case(
        moved, name, [[1, 32, 32, 64], [1, 32, 32, 64]], num_heads=2, num_kv_heads=1, transpose_k_heads=False)
    name = "nlp_create_q_heads_split"
    yield "q-split", case(moved, name, [[2, 1, 40, 192]], num_heads=2, split_head_dim=64)
    yield "q-split-bf8", case(moved, name, [[1, 1, 32, 128]], dtype=BF8, num_heads=2, split_head_dim=32, memory_config=L1)
    yield "refuse-q-split-within-a-tile", case(moved, name, [[1, 1, 32, 128]], num_heads=2, split_head_dim=16)
    yield "refuse-q-split-at-the-end", case(moved, name, [[1, 1, 32, 128]], num_heads=2, split_head_dim=64)
    yield "refuse-q-split-bf4", case(moved, name, [[1, 1, 32, 128]], dtype=BF4, num_heads=2, split_head_dim=32)

    yield "rotate-half", case(moved, "rotate_half", [[1, 2, 5, 128]], fine=True)
    yield "unsafe-rotate-half-bf8", case(rotate_half_shape, BF8)
    yield "unsafe-rotate-half-float32", case(rotate_half_shape, F32)
    yield "refuse-rotate-half-of-one-tile", case(moved, "rotate_half", [[1, 1, 32, 32]])

    prefill, table = [1, 2, 20, 64], [1, 1, 32, 64]
    yield "rotary", case(rotary, prefill, table)
    yield "rotary-lofi-wide", case(rotary, prefill, table, compute_kernel_config=compute("LoFi", True))
    yield "rotary-bf8", case(rotary, prefill, table, (BF8, BF16))
    yield "rotary-bf8-tables", case(rotary, prefill, table, (BF16, BF8))
    yield "rotary-float32", case(rotary, prefill, table, (F32, F32), compute_kernel_config=compute("HiFi4", True))
    yield "rotary-one-tile", case(rotary, [2, 1, 20, 32], [1, 1, 64, 32], compute_kernel_config=compute("HiFi2"))
    yield "rotary-sharded-prefill", case(rotary, prefill, table, memories=(sharded("HEIGHT", (2, 1), (32, 64)), DRAM))
    yield "refuse-rotary-short-tables", case(rotary, [1, 1, 64, 64], table)
    yield "refuse-rotary-of-96", case(rotary, [1, 1, 32, 96], [1, 1, 32, 96])
    for width in (32, 128):
        shapes, users = ([1, 2, 5, width], [1, 2, 1, width]), [sharded("HEIGHT", (2, 1), (32, width))] * 2
        yield f"rotary-decode-{width}", case(rotary, *shapes, memories=users, is_decode_mode=True)
    yield "rotary-decode-hifi2-bf8", case(
        rotary, *shapes, (BF8, BF16), users, is_decode_mode=True, compute_kernel_config=compute("HiFi2", True))
    yield "refuse-rotary-decode-interleaved", case(rotary, *shapes, is_decode_mode=True)
    yield "refuse-rotary-decode-shared-tables", case(
        rotary, shapes[0], [1, 1, 1, 128], memories=(users[0], sharded("HEIGHT", (1, 1), (32, 128))), is_decode_mode=True)

    name, a, b, wide = "attn_matmul", [1, 2, 32, 64], [32, 1, 64, 32], compute("HiFi4", True)
    yield "by-user", case(by_user, name, a, b)
    yield "by-user-bf8", case(by_user, name, a, b, (BF8, BF8), memory_config=L1)
    yield "by-user-wide", case(by_user, name, a, b, compute_kernel_config=wide, dtype=BF8)
    yield "by-user-float32", case(by_user, name, [1, 1, 32, 64], b, (F32, F32), compute_kernel_config=wide)
    yield "by-user-ragged", case(by_user, name, [1, 1, 32, 40], [32, 1, 40, 20])
    yield "refuse-by-user-key-heads", case(by_user, name, a, [32, 2, 64, 32])
    name, cache = "attn_matmul_from_cache", [32, 1, 96, 64]
    yield "from-cache-transposed", case(by_user, name, a, cache, (BF16, BF8), num_tokens=40, transpose_hw=True)
    yield "from-cache", case(by_user, name, [1, 1, 32, 64], cache, num_tokens=33, transpose_hw=False)
    yield "refuse-from-cache-too-many", case(by_user, name, a, cache, num_tokens=97, transpose_hw=True)
    yield "refuse-from-cache-other-depth", case(by_user, name, a, cache, num_tokens=32, transpose_hw=False)
    name, a, b = "group_attn_matmul", [1, 4, 32, 64], [32, 2, 64, 32]
    yield "group", case(by_user, name, a, b, memories=(L1, L1))
    yield "group-wide-sharded", case(by_user, name, a, b, compute_kernel_config=wide, dtype=BF8, memory_config=BY_HEIGHT)
    yield "group-float32", case(by_user, name, [1, 2, 32, 64], b, (F32, F32), compute_kernel_config=wide)
    yield "refuse-group-few-cores", case(by_user, name, a, b, grid=(4, 4))
    yield "refuse-group-of-64", case(by_user, name, [1, 1, 64, 32], [64, 1, 32, 32])

    yield "indexed-update", case(indexed_update, 6, [70, -1, 3, 96, 31, 32, 5])
    yield "indexed-update-of-two-tiles", case(indexed_update, 40, list(range(150, 110, -1)), page=64)
    yield "indexed-update-twice", case(indexed_update, 3, [7, 7, 7])
    yield "refuse-indexed-update-bf8", case(indexed_update, 1, [0], BF8)
    yield "refuse-indexed-update-few-indices", case(indexed_update, 2, [0])
    yield "refuse-indexed-update-uint32", case(indexed_update, 1, [0], index_dtype=ttnn.uint32)
    yield "refuse-indexed-update-small-pages", case(indexed_update, 1, [20], page=16)
