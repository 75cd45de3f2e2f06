"""Output specs and refusals of scaled dot-product attention on one Wormhole chip (N150: 8 x 8 cores).

`refuse-*` cases are refused for the reason in their name. `unsafe-*` cases are accepted by TTNN
although the result is wrong, or can be.
"""

from functools import partial

import ttnn

from cases.attention import integers
from cases.builders import BF4, BF8, BF16, DRAM, F32, L1, ROW_MAJOR, compute, cores, sharded, zeros

MESH, FABRIC, VALUES = (1, 1), None, False
Q, K, MASK = [1, 4, 128, 64], [1, 2, 128, 64], [1, 1, 128, 128]
STEP, CACHE, USERS = [1, 2, 8, 64], [2, 1, 256, 64], sharded("HEIGHT", (2, 1), (32, 64))
CHUNK, CHUNK_PAGES, CHUNK_TABLE = [1, 4, 64, 64], [8, 2, 32, 64], [[*range(8)]]
PAGES, TABLE, POSITIONS = [8, 1, 32, 64], [[0, 1, 2, 3], [4, 5, 6, 7]], [5, 100]


def operand(mesh, spec):
    """`spec` is a shape as a list, or a tuple of the arguments of `zeros`."""
    return zeros(mesh, spec) if isinstance(spec, list) else zeros(mesh, *spec)


def config(q_chunk, k_chunk, grid=(8, 8), **fields):
    """The fields of an SDPAProgramConfig; the program builds it."""
    return dict(compute_with_storage_grid_size=grid, q_chunk_size=q_chunk, k_chunk_size=k_chunk, **fields)


def attend(mesh, op, q, k, v=None, mask=None, positions=None, table=None, **options):
    """`positions` and `table` are lists of integers, or tuples of the arguments of `zeros`."""

    def index(spec):
        return integers(mesh, spec) if isinstance(spec, list) else zeros(mesh, *spec)

    tensors = [operand(mesh, spec) for spec in (q, k, v or k)] + ([index(table)] if table else [])
    if "program_config" in options:
        options["program_config"] = ttnn.SDPAProgramConfig(**options["program_config"])
    if mask:
        options["attn_mask"] = operand(mesh, mask)
    if positions:
        options["cur_pos_tensor"] = index(positions)
    return {"out": getattr(ttnn.transformer, op)(*tensors, **options)}


def prefill(q=Q, k=K, **options):
    return partial(attend, op="scaled_dot_product_attention", q=q, k=k, **options)


def chunked(start, q=CHUNK, k=CHUNK_PAGES, table=CHUNK_TABLE, **options):
    return partial(
        attend, op="chunked_scaled_dot_product_attention", q=q, k=k, table=table, chunk_start_idx=start, **options
    )


def decode(q=STEP, k=CACHE, **options):
    if not options.keys() & {"positions", "is_causal"}:
        options.setdefault("cur_pos", [5] * (q if isinstance(q, list) else q[0])[1])
    return partial(attend, op="scaled_dot_product_attention_decode", q=q, k=k, **options)


def paged(q=STEP, k=PAGES, table=TABLE, positions=POSITIONS, **options):
    return partial(
        attend, op="paged_scaled_dot_product_attention_decode", q=q, k=k, table=table, positions=positions, **options
    )


def prefills():
    yield "prefill", prefill()
    yield "prefill-dtype-follows-q", prefill((Q, BF8), v=(K, BF4))
    yield "prefill-in-l1", prefill((Q, BF16, L1), (K, BF16, L1), memory_config=L1)
    yield "prefill-ragged", prefill([2, 4, 50, 64], [2, 2, 75, 64], is_causal=False, program_config=config(96, 160))
    yield "prefill-mask-per-head", prefill(mask=([1, 4, 128, 128], BF4), is_causal=False)
    yield "prefill-concat-heads", prefill(output_concat_heads=True)
    yield "refuse-prefill-sharded-q", prefill((Q, BF16, sharded("HEIGHT", (4, 1), (128, 64))))
    yield "prefill-sharded-output", prefill(memory_config=sharded("HEIGHT", (4, 1), (128, 64)))
    yield "refuse-prefill-float32", prefill((Q, F32))
    yield "refuse-prefill-row-major", prefill((Q, BF16, DRAM, ROW_MAJOR))
    yield "refuse-prefill-causal-lengths", prefill(k=[1, 2, 256, 64])
    yield "refuse-prefill-batch", prefill([2, 4, 128, 64])
    yield "refuse-prefill-heads", prefill(k=[1, 3, 128, 64])
    yield "refuse-prefill-head-dim-48", prefill([1, 4, 128, 48], [1, 2, 128, 48])
    yield "refuse-prefill-chunk-48", prefill(program_config=config(48, 64))
    yield "refuse-prefill-grid", prefill(program_config=config(64, 64, (9, 8)))
    yield "refuse-prefill-mask-and-causal", prefill(mask=MASK)
    yield "refuse-prefill-mask-and-window", prefill(mask=MASK, is_causal=False, sliding_window_size=32)
    yield "refuse-prefill-mask-one-row", prefill(mask=[1, 1, 1, 128], is_causal=False)
    yield "refuse-prefill-mask-in-l1", prefill(mask=(MASK, BF16, L1), is_causal=False)
    large = {"q": [1, 1, 1024, 128], "k": [1, 1, 1024, 128], "compute_kernel_config": compute("HiFi4", fp32=True)}
    yield "prefill-fits-l1", prefill(**large, program_config=config(256, 448))
    yield "refuse-prefill-exceeds-l1", prefill(**large, program_config=config(256, 480))
    yield "chunked", chunked(128, program_config=config(64, 128))
    yield "refuse-chunked-start-inside-chunk", chunked(64, program_config=config(64, 128))
    yield "refuse-chunked-past-pages", chunked(224)


def decodes():
    yield "decode", decode()
    yield "decode-sharded-q", decode((STEP, BF16, USERS))
    yield "decode-sharded-output", decode((STEP, BF16, USERS), memory_config=USERS)
    yield "decode-l1-output", decode(memory_config=L1)
    yield "decode-not-causal", decode(is_causal=False, mask=[2, 1, 8, 256])
    yield "unsafe-decode-mask-users-in-dim-1", decode(is_causal=False, mask=[1, 2, 8, 256])
    yield "unsafe-decode-share-cache", decode(k=[1, 1, 256, 64], share_cache=True)
    yield (
        "decode-sub-grid",
        decode((STEP, BF16, USERS), program_config=config(0, 64, (4, 2), sub_core_grids=cores(4, 2))),
    )
    yield "refuse-decode-short-position-list", decode(cur_pos=[5])
    yield "refuse-decode-short-position-tensor", decode(positions=[5])
    yield "decode-heads-do-not-divide-cores", decode([1, 20, 32, 64], [20, 8, 256, 64])
    yield "unsafe-decode-q-on-other-cores", decode((STEP, BF16, sharded("HEIGHT", (1, 2), (32, 64))))
    yield "refuse-decode-gqa-sharded-output", decode((STEP, BF16, USERS), [2, 2, 256, 64], memory_config=USERS)
    yield "refuse-decode-gqa-bf8-q", decode((STEP, BF8), [2, 2, 256, 64])
    yield "refuse-decode-heads", decode(k=[2, 3, 256, 64])
    yield "refuse-decode-q-in-l1", decode((STEP, BF16, L1))
    yield "refuse-decode-q-width-sharded", decode((STEP, BF16, sharded("WIDTH", (2, 1), (64, 32))))
    yield "refuse-decode-cache-in-l1", decode(k=(CACHE, BF16, L1))
    yield "refuse-decode-batch", decode(k=[3, 1, 256, 64])
    yield "refuse-decode-position-past-cache", decode(cur_pos=[5, 256])
    yield "refuse-decode-idle-in-list", decode(cur_pos=[5, -1])
    yield "refuse-decode-keys-48", decode(k=[2, 1, 48, 64])
    yield "refuse-decode-chunk-96", decode(k=[2, 1, 384, 64], program_config=config(0, 96))
    yield "refuse-decode-chunk-does-not-divide", decode(k=[2, 1, 384, 64], program_config=config(0, 256))
    yield "refuse-decode-fewer-cores-than-users", decode(program_config=config(0, 64, (1, 1)))
    yield "refuse-decode-mask-and-causal", decode(mask=[2, 1, 8, 256])
    large = {"q": [1, 1, 32, 128], "k": [1, 1, 2048, 128]}
    yield "decode-fits-l1", decode(**large, program_config=config(0, 1024, max_cores_per_head_batch=11))
    yield "refuse-decode-exceeds-l1", decode(**large, program_config=config(0, 1024, max_cores_per_head_batch=12))
    yield "paged", paged(program_config=config(0, 0))
    yield "paged-not-causal", paged(positions=None, is_causal=False)
    yield "refuse-paged-not-causal-chunk-0", paged(positions=None, is_causal=False, program_config=config(0, 0))
    yield "refuse-paged-no-position", paged(positions=None)
    yield "refuse-paged-positions-and-table-rows", paged(table=[[0, 1, 2, 3]])
    yield "refuse-paged-table-dtype", paged(table=([2, 4], BF16, DRAM, ROW_MAJOR))


def cases(seed):
    yield from prefills()
    yield from decodes()
