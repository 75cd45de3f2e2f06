"""Latent attention in which K and V have different numbers of heads."""

import ttnn

from cases.builders import BF8, BF16
from cases.field_second import case_maker, put

MESH, FABRIC, VALUES = (1, 1), None, True


def prefill(mesh, draw, heads, dtype=BF16, **options):
    q, k, v = (put(mesh, draw(name, [2, count, 64, width]), BF16 if name == "q" else dtype)
               for name, count, width in zip("qkv", heads, (96, 96, 32)))
    config = ttnn.SDPAProgramConfig(compute_with_storage_grid_size=(4, 2), q_chunk_size=32, k_chunk_size=32)
    return {"out": ttnn.transformer.flash_mla_prefill(q, k, v, program_config=config, **options)}


def cases(seed):
    case = case_maker(f"latent_heads/{seed}")
    yield "values-for-each-query", case(prefill, (4, 1, 4), BF8)
    yield "fewer-values", case(prefill, (4, 2, 1), is_causal=False)
    yield "two-and-three", case(prefill, (6, 2, 3))
    yield "unsafe-values-that-do-not-divide", case(prefill, (4, 1, 3))  # the last query has no values of its own
