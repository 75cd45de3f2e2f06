"""The rarer arguments of the norms and of softmax."""

import ttnn

from cases.builders import BF8, BF16, DRAM, F32, ROW_MAJOR, TILE, compute, sharded
from cases.field_second import case_maker, put
from cases.heads_more import of
from cases.norms_more import blocks

MESH, FABRIC, VALUES = (1, 1), None, True
WIDE = compute("HiFi4", True)
HALVES = {
    "rms": (ttnn.rms_norm_pre_all_gather, ttnn.rms_norm_post_all_gather),
    "layer": (ttnn.layer_norm_pre_all_gather, ttnn.layer_norm_post_all_gather),
}


def halves(mesh, draw, kind, shape, dtype=BF16, memory=DRAM, vectors=(), **options):
    x = put(mesh, draw("x", shape), dtype, memory=memory)
    if memory.is_sharded():
        options["program_config"] = blocks(memory)
    affine = {
        name: put(mesh, draw(name, [1, 1, 1, shape[-1]] if layout == TILE else [1, 1, shape[-1] // 32, 32]), layout=layout)
        for name, layout in zip(("weight", "bias"), vectors)}
    stats = HALVES[kind][0](x, **options)
    return {"stats": stats, "out": HALVES[kind][1](x, stats, **affine, **options)}


def filled_shards(mesh, draw, kind, memory):
    host = ttnn.from_torch(draw("x", [1, 1, 32, 100]), dtype=BF16, layout=TILE, pad_value=3.0)
    return {"out": HALVES[kind][0](ttnn.to_device(host, mesh, memory_config=memory), program_config=blocks(memory))}


def softmax_of_shards(mesh, draw, width, dtype=BF16, spread=1, mask=None, **options):
    columns = -(-width // 32)
    memory = sharded("HEIGHT", (2, 1), (32, 32 * columns))
    x = put(mesh, spread * draw("x", [2, 1, 32, width]), dtype, memory=memory)
    config = ttnn.SoftmaxShardedMultiCoreProgramConfig(
        compute_with_storage_grid_size=(2, 1), subblock_w=1, block_h=1, block_w=columns)
    masked = () if mask is None else (0.75, put(mesh, draw("mask", [2, 1, 1, width]), mask))
    return {"out": ttnn.scale_mask_softmax_in_place(x, *masked, program_config=config, numeric_stable=True, **options)}


def cases(seed):
    case, wide = case_maker(f"norms_rare/{seed}"), {"compute_kernel_config": WIDE}
    two = sharded("WIDTH", (2, 1), (32, 64))
    for kind in HALVES:
        yield f"{kind}-halves-rows-and-tiles", case(halves, kind, [1, 1, 8, 64], vectors=(ROW_MAJOR, TILE))
        yield f"{kind}-halves-tiles-and-rows", case(halves, kind, [1, 1, 8, 64], vectors=(TILE, ROW_MAJOR))
        yield f"{kind}-halves-float32-shards", case(halves, kind, [1, 1, 32, 128], F32, two, **wide)
        yield f"{kind}-halves-ragged-shards", case(halves, kind, [1, 1, 32, 100], BF16, two)
        yield f"{kind}-first-ragged-shards-filled", case(filled_shards, kind, two)
    yield "negative-epsilon", case(of, ttnn.rms_norm, ([32, 32],), epsilon=-0.9)
    yield "streamed-rows", case(of, ttnn.layer_norm, ([2, 8192], BF16, ROW_MAJOR))
    for kind, op in ("rms", ttnn.rms_norm), ("layer", ttnn.layer_norm):
        yield f"{kind}-streamed-float32-residual", case(
            of, lambda x, r, op=op: op(x, residual_input_tensor=r, **wide), *[([2, 6144], F32)] * 2)
        for name, dtypes in ("input", (F32, BF16)), ("residual", (BF16, F32)):
            yield f"{kind}-streamed-only-{name}-float32", case(
                of, lambda x, r, op=op: op(x, residual_input_tensor=r, **wide), *[([1, 6144], each) for each in dtypes])
    yield "softmax-shards-far-apart", case(softmax_of_shards, 96, BF8, 500, compute_kernel_config=compute("HiFi4", approx=True))
    yield "softmax-shards-ragged", case(softmax_of_shards, 50)
    yield "softmax-shards-ragged-masked", case(softmax_of_shards, 50, mask=BF16)
    for name, dtype in ("bf16", BF16), ("float32", F32):
        yield f"softmax-long-ragged-masked-{name}", case(
            of, lambda x, mask: ttnn.scale_mask_softmax(x, 0.6171875, mask), ([1, 1, 4, 7999], dtype), ([1, 1, 1, 7999],))
    yield "softmax-long-ragged-masked-wide", case(
        of, lambda x, mask: ttnn.scale_mask_softmax(x, 0.6171875, mask, **wide), ([1, 1, 4, 6001],), ([1, 1, 1, 6001],))
    yield "softmax-long-ragged-masked-unstable", case(
        of, lambda x, mask: ttnn.scale_mask_softmax(x, 0.6171875, mask, numeric_stable=False),
        ([1, 1, 4, 6001], F32), ([1, 1, 1, 6001], F32))
    yield "softmax-long-in-place", case(of, ttnn.softmax_in_place, ([1, 1, 1, 12000],))
