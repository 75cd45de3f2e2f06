"""layer_norm with use_welford, its halves in shards, and the norms of the diffusion transformers.

The simulator cannot run use_welford on interleaved bfloat16 with the 32-bit register.
"""

import torch
import ttnn

from cases.builders import BF8, BF16, DRAM, F32, compute, cores, sharded
from cases.field_second import case_maker, put

MESH, FABRIC, VALUES = (1, 1), None, True
X, WIDE, NARROW = ttnn.experimental, compute("HiFi4", True), compute("HiFi4")


def values(mesh, draw, shape, dtype=BF16, memory=DRAM, name="x"):
    return put(mesh, 1 + 2 * draw(name, shape), dtype, memory=memory)


def vectors(mesh, draw, width, names, batch=()):
    return {name: put(mesh, draw(name, [*batch, 1, width])) for name in names}


def blocks(memory, **options):
    (height, width), box = memory.shard_spec.shape, memory.shard_spec.grid.bounding_box().grid_size()
    return ttnn.LayerNormShardedMultiCoreProgramConfig(
        compute_with_storage_grid_size=box, subblock_w=1, block_h=height // 32, block_w=width // 32, inplace=False,
        **options)


def reciprocals(mesh, width):
    return ttnn.create_layer_norm_reciprocals(mesh, cores(8, 8), width)


def welford(mesh, draw, shape, dtype=BF16, memory=DRAM, names=(), residual=False, **options):
    config, width = ttnn.LayerNormDefaultProgramConfig(use_welford=True), shape[-1]
    if memory.is_sharded():
        config, width = blocks(memory, use_welford=True), memory.shard_spec.shape[1]
    if residual:
        options["residual_input_tensor"] = values(mesh, draw, shape, dtype, memory, "residual")
    return {"out": ttnn.layer_norm(
        values(mesh, draw, shape, dtype, memory), epsilon=1e-3, program_config=config,
        recip_tensor=reciprocals(mesh, width), **vectors(mesh, draw, shape[-1], names), **options)}


def statistics(mesh, draw, rows, chips, dtype=BF16, memory=DRAM, tiles=2):
    """In column 0 of each tile: from 0.5 to 1, and from 2 to 3 in the second of a pair."""
    stats = torch.zeros([*rows, chips, tiles, 32])
    stats[..., 0] = (1 + draw("stats", [*rows, chips, tiles], "uniform")) / 2
    stats[..., 1:, 0] = 2 * stats[..., 1:, 0] + 1
    return put(mesh, stats.flatten(-3), dtype, memory=memory)


def first_half(mesh, draw, shape, dtype=BF16, memory=DRAM, residual=False, **options):
    x = values(mesh, draw, shape, dtype, memory)
    if memory.is_sharded():
        options["program_config"] = blocks(memory)
    else:
        options["program_config"] = ttnn.LayerNormDefaultProgramConfig(use_welford=True)
        options["recip_tensor"] = reciprocals(mesh, shape[-1])
    if residual:
        options["residual_input_tensor"] = values(mesh, draw, shape, dtype, memory, "residual")
    return first_columns(ttnn.layer_norm_pre_all_gather(x, **options), not memory.is_sharded()) | {"x": x}


def first_columns(stats, only):
    """Welford's kernels leave the other columns as they find them."""
    if not only:
        return {"out": stats}
    return {"shape": list(stats.shape), "dtype": stats.dtype.name, "out": ttnn.from_torch(
        ttnn.to_torch(stats)[..., ::32].float())}


def second_half(mesh, draw, shape, chips, dtype=BF16, memory=DRAM, names=(), stats_dtype=BF16, **options):
    config, place = ttnn.LayerNormDefaultProgramConfig(use_welford=True), DRAM
    if memory.is_sharded():
        config, place = blocks(memory), sharded("WIDTH", (1, 1), (32, 64 * chips))
    return {"out": ttnn.layer_norm_post_all_gather(
        values(mesh, draw, shape, dtype, memory), statistics(mesh, draw, shape[:-1], chips, stats_dtype, place),
        epsilon=1e-3, program_config=config, **vectors(mesh, draw, shape[-1], names), **options)}


def dit_first(mesh, draw, shape, input_dtype=BF16, **options):
    x = values(mesh, draw, shape, input_dtype)
    return first_columns(X.dit_layernorm_pre_allgather(x, reciprocals(mesh, shape[-1]), **options), True)


def dit_second(mesh, draw, shape, chips, names=(), batch=(), dtypes=(BF16, BF16), **options):
    return {"out": X.dit_layernorm_post_allgather(
        values(mesh, draw, shape, dtypes[0]), statistics(mesh, draw, shape[:-1], chips, dtypes[1]),
        **vectors(mesh, draw, shape[-1], names, batch), **options)}


def activated(mesh, draw, shape, dtype=BF16, memory=DRAM, names=(), **options):
    return {"out": X.dit_rms_norm_unary_fused(
        values(mesh, draw, shape, dtype, memory), **vectors(mesh, draw, shape[-1], names), **options)}


def wan_first(mesh, draw, shape, input_dtype=BF16, **options):
    return {"out": X.wan_fused_rmsnorm_pre_allgather(values(mesh, draw, shape, input_dtype), **options)}


def wan_second(mesh, draw, shape, chips, heads=1, names=(), rope=None, stats_dtype=BF16, **options):
    if rope:
        options["transformation_mat"] = put(mesh, draw("matrix", [1, 1, 32, 32]) / 4)
        options |= {name: put(mesh, draw(name, [1, 1, shape[2], shape[3] // heads]), rope) for name in ("rope_cos", "rope_sin")}
    return {"out": X.wan_fused_rmsnorm_post_allgather(
        values(mesh, draw, shape), statistics(mesh, draw, shape[:-1], chips, stats_dtype, tiles=1),
        num_heads_per_device=heads, **vectors(mesh, draw, shape[-1], names), **options)}


def cases(seed):
    case, both = case_maker(f"norms_more/{seed}"), ("weight", "bias")
    wide, narrow = {"compute_kernel_config": WIDE}, {"compute_kernel_config": NARROW}
    yield "welford-narrow", case(welford, [20, 96], names=both, **narrow)
    yield "welford-float32-residual", case(welford, [20, 96], F32, residual=True)
    yield "welford-float32-affine", case(welford, [20, 70], F32, names=both)
    yield "welford-float32-2048", case(welford, [2, 2048], F32)
    yield "welford-float32-narrow", case(welford, [20, 64], F32, **narrow)
    yield "welford-float32-2048-residual", case(welford, [3, 2048], F32, names=both, residual=True)
    line, square = sharded("WIDTH", (3, 1), (32, 64)), sharded("WIDTH", (2, 2), (32, 32))
    yield "welford-sharded", case(welford, [32, 192], memory=line, names=both)
    yield "welford-sharded-narrow", case(welford, [32, 192], memory=line, residual=True, **narrow)
    yield "welford-sharded-ragged", case(welford, [32, 170], memory=line)
    yield "welford-two-stages", case(welford, [32, 128], memory=square)
    yield "welford-blocks", case(welford, [128, 64], memory=sharded("BLOCK", (2, 2), (64, 32)))
    yield "welford-sharded-float32", case(welford, [32, 128], F32, square, residual=True)
    yield "welford-sharded-1024-bf8", case(welford, [32, 1024], BF8, sharded("WIDTH", (1, 1), (32, 1024)))
    yield "welford-sharded-float32-ragged", case(welford, [32, 170], F32, line, names=both)
    yield "welford-float32-blocks", case(welford, [64, 96], F32, sharded("BLOCK", (3, 1), (64, 32)))

    shape = [1, 1, 32, 192]
    yield "sharded-first", case(first_half, shape, memory=line)
    yield "sharded-first-residual-wide", case(first_half, [1, 1, 32, 128], BF8, square, True, **wide)
    yield "sharded-second", case(second_half, shape, 3, memory=line, names=both)
    yield "sharded-second-wide", case(second_half, [1, 1, 32, 128], 2, BF8, square, ("bias",), **wide)
    yield "refuse-sharded-first-of-64-rows", case(first_half, [1, 1, 64, 64], memory=sharded("WIDTH", (2, 1), (64, 32)))
    shape = [1, 2, 20, 96]
    yield "welford-first-ragged-bf8", case(first_half, [1, 1, 20, 70], BF8)
    yield "welford-first", case(first_half, shape)
    yield "welford-first-residual-wide", case(first_half, shape, residual=True, dtype=BF16, **wide)
    yield "welford-first-float32", case(first_half, [1, 1, 32, 70], F32, **wide)
    yield "welford-second", case(second_half, shape, 3, names=both)
    yield "welford-second-wide", case(second_half, shape, 2, stats_dtype=F32, **wide)

    yield "dit-first", case(dit_first, shape)
    yield "dit-first-float32", case(dit_first, shape, F32, dtype=F32, **wide)
    yield "dit-second", case(dit_second, shape, 3)
    yield "dit-second-by-batch-wide", case(dit_second, shape, 3, both, [2], (BF16, F32), **wide)
    yield "dit-second-float32", case(dit_second, [1, 1, 20, 64], 2, both, (), (F32, BF16), **wide)
    yield "refuse-dit-second-weight-alone", case(dit_second, shape, 2, ("weight",))
    yield "activated-silu", case(activated, shape, names=("weight",), activation="silu")
    yield "activated-gelu-float32", case(activated, [20, 64], F32, activation="gelu")
    yield "activated-sharded", case(activated, [32, 192], memory=line, names=both, activation=ttnn.UnaryOpType.SILU)
    yield "activated-by-nothing", case(activated, [20, 64])

    shape = [1, 1, 20, 192]
    yield "wan-first", case(wan_first, shape, dtype=F32)
    yield "wan-first-narrow", case(wan_first, shape, **narrow)
    yield "refuse-wan-first-bf8", case(wan_first, shape, BF8)
    yield "wan-second", case(wan_second, shape, 3, 2, ("weight",), stats_dtype=F32)
    yield "wan-second-rope", case(wan_second, shape, 2, 3, ("weight",), F32, dtype=F32)
    yield "wan-second-rope-narrow", case(wan_second, shape, 3, 1, (), BF16, **narrow)
    yield "refuse-wan-second-batch", case(wan_second, [2, 1, 32, 64], 2)
