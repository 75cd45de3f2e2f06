"""Small ops that one or two of tt-metal's models call."""

import ttnn

from cases.builders import BF16, ROW_MAJOR
from cases.field_second import case_maker, put

MESH, FABRIC, VALUES = (1, 1), None, True
BF8 = ttnn.bfloat8_b


def segformer(mesh, draw, shape, dtype=BF16, **options):
    """The chip never writes the other two results."""
    q, k, v = ttnn.experimental.nlp_create_qkv_heads_segformer(put(mesh, draw("x", shape), dtype), **options)
    return {"q": q, "shapes": [list(k.shape), list(v.shape)]}


def cache_slice(mesh, draw, shape, start, end, dtype=BF16):
    out = ttnn.experimental.nlp_kv_cache_load_slice(
        put(mesh, draw("x", shape), dtype), seq_len_start=start, seq_len_end=end)
    return {"out": out, "cores": [[each.end.x, each.end.y] for each in out.memory_config().shard_spec.grid.ranges()]}


def corner(mesh, draw, sizes, *values, dtype=BF16):
    like = put(mesh, draw("x", [1, 1, 32, 32]), dtype, ROW_MAJOR)
    return {"out": (ttnn.fill_rm if values else ttnn.fill_ones_rm)(*sizes, like, *values)}


def cases(seed):
    case = case_maker(f"model_steps/{seed}")
    yield "segformer", case(segformer, [2, 1, 64, 96])
    yield "segformer-ragged-bf8", case(segformer, [1, 1, 40, 64], BF8, memory_config=ttnn.L1_MEMORY_CONFIG)
    yield "cache-slice", case(cache_slice, [5, 2, 128, 64], 32, 96)
    yield "cache-slice-bf8", case(cache_slice, [1, 2, 64, 32], 0, 32, BF8)
    yield "refuse-cache-slice-within-a-tile", case(cache_slice, [1, 2, 64, 32], 0, 40)
    yield "corner", case(corner, (2, 1, 32, 64, 5, 40), 1.337, -0.1)
    yield "corner-of-ones", case(corner, (1, 2, 6, 32, 6, 7))
    yield "refuse-corner-too-wide", case(corner, (1, 1, 32, 32, 1, 33))
    yield "refuse-corner-of-float32", case(corner, (1, 1, 32, 32, 1, 1), dtype=ttnn.float32)
