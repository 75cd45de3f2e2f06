"""Joint attention, and decode with pages of less than a tile."""

import ttnn

from cases.builders import BF8, BF16, compute
from cases.field_second import case_maker, integers, put

MESH, FABRIC, VALUES = (1, 1), None, True


def chunks(q, k, grid=(2, 2), **options):
    return ttnn.SDPAProgramConfig(compute_with_storage_grid_size=grid, q_chunk_size=q, k_chunk_size=k, **options)


def joint(mesh, draw, rows, config, dtypes=(BF16, BF16), heads=(2, 2), strategy="rear", **options):
    tensors = [put(mesh, draw(f"{name}{n}", [1, heads[n], rows[n], 64]), dtypes[n]) for n in range(2) for name in "qkv"]
    return dict(zip(("first", "second"), ttnn.transformer.joint_scaled_dot_product_attention(
        *tensors, joint_strategy=strategy, program_config=config, **options)))


def small_pages(mesh, draw, page, positions, heads=(4, 1), dtype=BF16, **options):
    q = put(mesh, draw("q", [1, len(positions), heads[0], 64]))
    k, v = (put(mesh, draw(name, [16, heads[1], page, 64]), dtype) for name in "kv")
    table = integers(mesh, [[(5 * n + 8 * user) % 16 for n in range(8)] for user in range(len(positions))])
    return {"out": ttnn.transformer.paged_scaled_dot_product_attention_decode(
        q, k, v, table, cur_pos_tensor=integers(mesh, positions), **options)}


def cases(seed):
    case = case_maker(f"attention_more/{seed}")
    yield "joint", case(joint, (64, 32), chunks(32, 32))
    yield "joint-ragged", case(joint, (70, 9), chunks(64, 64), scale=0.1875)
    yield "joint-wide-exact", case(
        joint, (40, 70), chunks(32, 64, exp_approx_mode=False), compute_kernel_config=compute("HiFi4", True))
    yield "joint-bf8", case(joint, (40, 33), chunks(32, 128), (BF8, BF8))
    yield "refuse-joint-inexact-scale", case(joint, (32, 32), chunks(32, 32), scale=0.2)
    yield "refuse-joint-in-front", case(joint, (32, 32), chunks(32, 32), strategy="front")
    yield "refuse-joint-of-two-dtypes", case(joint, (32, 32), chunks(32, 32), (BF16, BF8))
    yield "refuse-joint-of-other-heads", case(joint, (32, 32), chunks(32, 32), heads=(2, 1))
    yield "pages-of-8", case(small_pages, 8, [63, 20], (8, 2), program_config=chunks(32, 64, (4, 2)))
    yield "pages-of-16-bf8-wide", case(
        small_pages, 16, [100, 3], (32, 1), BF8, program_config=chunks(0, 0), compute_kernel_config=compute("HiFi2", True))
    yield "pages-of-12", case(small_pages, 12, [50])
