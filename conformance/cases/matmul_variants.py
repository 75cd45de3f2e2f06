"""Values of the other matmuls on one chip: DRAM-sharded, minimal, transposed, batched, activated, sharded.

The rules are in spec/movement.md. `arithmetic` is (fidelity, fp32_dest_acc_en, packer_l1_acc).
"""

from functools import partial

import ttnn

from cases import sample
from cases.builders import DRAM, L1, TILE, compute, config_1d, config_2d, sharded
from cases.matmul import DTYPES

MESH, FABRIC, VALUES = (1, 1), None, True
BANKS = 12


def put(mesh, key, shape, dtype, memory=DRAM, kind="normal", scale=1.0):
    host = ttnn.from_torch(sample(key, shape, kind) * scale, dtype=DTYPES[dtype], layout=TILE)
    return ttnn.to_device(host, mesh, memory_config=memory)


def in_banks(rows, columns):
    """Weights cut by columns over the DRAM banks."""
    return sharded("WIDTH", (BANKS, 1), (rows, 32 * -(-columns // (32 * BANKS))), buffer="DRAM")


def activation(name):
    """SILU, RELU, GELU, or GELU_FAST for the piecewise linear one."""
    if name == "GELU_FAST":
        return ttnn.UnaryWithParam(ttnn.UnaryOpType.GELU, 1.0)
    return name and ttnn.UnaryWithParam(getattr(ttnn.UnaryOpType, name))


def dram_sharded(
    mesh,
    key,
    *,
    m=32,
    k=256,
    n=384,
    grid=(2, 1),
    block_w=2,
    per_core_n=None,
    a="bf16",
    b="bf8",
    out="bf16",
    arithmetic=("HiFi2",),
    bias=False,
    fused=None,
):
    count = grid[0] * grid[1]
    config = ttnn.MatmulMultiCoreReuseMultiCastDRAMShardedProgramConfig(
        in0_block_w=block_w,
        per_core_M=1,
        per_core_N=per_core_n or -(-n // (32 * count)),
        fused_activation=activation(fused),
    )
    return ttnn.linear(
        put(mesh, f"{key}/a", (1, 1, m, k), a, sharded("WIDTH", grid, (32, k // count))),
        put(mesh, f"{key}/b", (1, 1, k, n), b, in_banks(k, n), scale=k**-0.5),
        bias=put(mesh, f"{key}/bias", (1, 1, 1, n), "bf16", in_banks(32, n)) if bias else None,
        program_config=config,
        memory_config=sharded("WIDTH"),
        dtype=DTYPES[out],
        compute_kernel_config=arithmetic and compute(*arithmetic),
    )


def minimal(
    mesh,
    key,
    *,
    m=64,
    k=640,
    n=64,
    blocks=None,
    grid=(2, 2),
    a="bf16",
    b="bf8",
    out=None,
    arithmetic=None,
    bias=False,
    fused=None,
):
    config = blocks and ttnn.MinimalMatmulConfig(
        M_block_size=blocks[0],
        K_block_size=blocks[1],
        N_block_size=blocks[2],
        compute_with_storage_grid_size=ttnn.CoreCoord(*grid),
    )
    return ttnn.experimental.minimal_matmul(
        put(mesh, f"{key}/a", (1, 1, m, k), a),
        put(mesh, f"{key}/b", (1, 1, k, n), b, scale=k**-0.5),
        bias_tensor=put(mesh, f"{key}/bias", (1, n), "bf16") if bias else None,
        fused_activation=activation(fused),
        config=config,
        dtype=out and DTYPES[out],
        compute_kernel_config=arithmetic and compute(*arithmetic),
    )


def product(
    mesh,
    key,
    *,
    left=(1, 1, 32, 128),
    right=(1, 1, 128, 64),
    a="bf16",
    b="bf16",
    out=None,
    a_memory=DRAM,
    b_memory=DRAM,
    arithmetic=None,
    bias=None,
    config=None,
    fused=None,
    grid=None,
    kind="normal",
    **options,
):
    if config:
        options["program_config"] = config()
        if fused:
            options["program_config"].fused_activation = activation(fused)
    if grid:
        options["core_grid"] = ttnn.CoreGrid(x=grid[0], y=grid[1])
    if bias:
        options["bias"] = put(mesh, f"{key}/bias", bias, "bf16")
    return ttnn.linear(
        put(mesh, f"{key}/a", left, a, a_memory, kind),
        put(mesh, f"{key}/b", right, b, b_memory, kind, 0.125),
        dtype=out and DTYPES[out],
        compute_kernel_config=arithmetic and compute(*arithmetic),
        **options,
    )


def reuse(grid, block_w, per_core):
    return ttnn.MatmulMultiCoreReuseProgramConfig(
        compute_with_storage_grid_size=grid,
        in0_block_w=block_w,
        out_subblock_h=1,
        out_subblock_w=1,
        per_core_M=per_core[0],
        per_core_N=per_core[1],
    )


HIFI2, WIDE = ("HiFi2",), ("HiFi4", True)
ONE_CORE = partial(config_1d, (1, 1), 2, (1, 2))


def further_kernels():
    yield "dram-decode", dram_sharded, {}
    yield (
        "dram-bf4-lofi",
        dram_sharded,
        {"b": "bf4", "out": "bf8", "arithmetic": ("LoFi",), "m": 5, "n": 1088, "grid": (4, 2), "block_w": 1},
    )
    yield "dram-fp32-bias", dram_sharded, {"arithmetic": ("HiFi2", True), "bias": True, "n": 320, "block_w": 4}
    yield "dram-no-l1-acc-silu", dram_sharded, {"arithmetic": ("HiFi2", False, False), "out": "bf8", "fused": "SILU"}
    yield "dram-defaults", dram_sharded, {"arithmetic": None, "per_core_n": 5, "block_w": 1, "b": "bf16"}
    yield "dram-block-spans-shards", dram_sharded, {"grid": (4, 1), "block_w": 4}
    yield "minimal-defaults", minimal, {}
    yield "minimal-prefill", minimal, {"blocks": (8, 8, 8), "arithmetic": HIFI2, "m": 160, "n": 96, "a": "bf8"}
    yield "minimal-fp32", minimal, {"blocks": (1, 4, 1), "arithmetic": WIDE, "out": "f32", "b": "bf16", "n": 192}
    yield (
        "minimal-bias",
        minimal,
        {"blocks": (1, 3, 1), "arithmetic": ("HiFi2", False, False), "bias": True, "m": 40, "k": 300, "n": 192},
    )
    yield (
        "minimal-tall-silu",
        minimal,
        {"blocks": (2, 2, 1), "grid": (2, 3), "m": 224, "k": 192, "n": 192, "arithmetic": HIFI2, "fused": "SILU"},
    )


def further_rules():
    turned = {"left": (1, 1, 128, 32), "transpose_a": True, "config": ONE_CORE, "out": "bf16"}
    yield "transpose-a-bf8", product, dict(**turned, a="bf8", arithmetic=HIFI2, kind="wide")
    yield "transpose-a-f32-narrow", product, dict(**turned, a="f32", arithmetic=("HiFi4",))
    yield (
        "plain-transpose-b-bf8",
        product,
        {
            "left": (1, 1, 32, 96),
            "right": (1, 1, 64, 96),
            "a_memory": L1,
            "a": "bf8",
            "b": "bf8",
            "transpose_b": True,
            "kind": "wide",
        },
    )
    yield "fused-gelu", product, {"config": ONE_CORE, "fused": "GELU", "arithmetic": HIFI2}
    yield "after-gelu", product, {"activation": "gelu"}
    yield "grid-gelu", product, {"activation": "gelu", "grid": (2, 1)}
    yield "fused-silu-fp32", product, {"config": ONE_CORE, "fused": "SILU", "arithmetic": WIDE}
    yield "fused-silu-fp32-f32", product, {"config": ONE_CORE, "fused": "SILU", "arithmetic": WIDE, "out": "f32"}
    yield "fused-gelu_fast-fp32", product, {"config": ONE_CORE, "fused": "GELU_FAST", "arithmetic": WIDE}
    yield "bias-32-rows", product, {"bias": (1, 1, 32, 64), "config": ONE_CORE, "arithmetic": WIDE}
    yield "bias-32-rows-default", product, {"bias": (1, 1, 32, 64), "arithmetic": WIDE}
    yield (
        "bias-20-rows",
        product,
        {"left": (1, 1, 20, 128), "bias": (1, 1, 20, 64), "config": ONE_CORE, "arithmetic": WIDE},
    )
    yield (
        "bias-64-rows-reuse",
        product,
        {
            "left": (1, 1, 64, 128),
            "bias": (1, 1, 64, 64),
            "config": partial(reuse, (1, 1), 2, (2, 2)),
            "arithmetic": WIDE,
        },
    )
    yield "bias-f32", product, {"a": "f32", "b": "f32", "bias": (1, 64), "memory_config": L1}


def ordinary():
    yield (
        "bias-64-rows",
        product,
        {
            "left": (1, 1, 64, 128),
            "bias": (1, 1, 64, 64),
            "config": partial(config_1d, (1, 1), 2, (2, 2)),
            "arithmetic": WIDE,
        },
    )
    yield "bias-l1-output", product, {"bias": (1, 64), "memory_config": L1}
    yield (
        "transpose-a-f32",
        product,
        {"left": (1, 1, 128, 32), "transpose_a": True, "a": "f32", "b": "f32", "config": ONE_CORE, "arithmetic": WIDE},
    )
    yield (
        "transpose-b-bf8",
        product,
        {
            "right": (1, 1, 64, 128),
            "transpose_b": True,
            "b": "bf8",
            "config": ONE_CORE,
            "arithmetic": HIFI2,
            "kind": "wide",
        },
    )
    yield (
        "transpose-both-ragged",
        product,
        {"left": (1, 1, 70, 20), "right": (1, 1, 50, 70), "transpose_a": True, "transpose_b": True},
    )
    odd_k = {"left": (1, 1, 32, 96), "right": (1, 1, 96, 64), "a_memory": L1}
    yield "plain", product, dict(**odd_k, a="bf8", b="bf8")
    yield "plain-fp32", product, dict(**odd_k, arithmetic=("HiFi3", True))
    yield "batched", product, {"left": (2, 2, 40, 128), "right": (2, 2, 128, 40)}
    yield "batched-grid", product, {"left": (2, 2, 32, 128), "right": (2, 2, 128, 64), "grid": (2, 2), "a": "bf8"}
    yield "batched-b-only", product, {"left": (1, 1, 32, 128), "right": (1, 3, 128, 64)}
    yield "batched-a-only", product, {"left": (3, 20, 128), "right": (128, 64), "bias": (64,)}
    pairs = {"left": (1, 2, 32, 256), "right": (1, 2, 256, 64), "config": partial(reuse, (2, 1), 2, (1, 2))}
    yield "reuse", product, dict(**pairs, arithmetic=HIFI2, out="bf8")
    yield "reuse-fp32-bias", product, dict(**pairs, arithmetic=WIDE, bias=(1, 1, 1, 64))
    for name in ("SILU", "RELU", "GELU_FAST"):
        yield f"fused-{name.lower()}", product, {"config": ONE_CORE, "fused": name, "arithmetic": HIFI2}
    biased = {"config": ONE_CORE, "bias": (1, 64), "out": "bf8"}
    yield "fused-relu-fp32-bias-bf8", product, dict(**biased, fused="RELU", arithmetic=WIDE)
    yield "fused-silu-bias-bf8", product, dict(**biased, fused="SILU", arithmetic=HIFI2)
    for name in ("silu", "gelu_approx"):
        yield f"after-{name}", product, {"activation": name}
    yield "grid-2d", product, {"left": (1, 1, 64, 256), "right": (1, 1, 256, 128), "grid": (2, 2), "b": "bf8"}
    yield "defaults-f32", product, {"a": "f32", "b": "f32"}
    yield (
        "sharded-width",
        product,
        {
            "left": (1, 1, 32, 256),
            "right": (1, 1, 256, 128),
            "a_memory": sharded("WIDTH", (4, 1), (32, 64)),
            "memory_config": sharded("WIDTH"),
        },
    )
    yield (
        "sharded-height",
        product,
        {
            "left": (1, 1, 64, 128),
            "a_memory": sharded("HEIGHT", (2, 1), (32, 128)),
            "memory_config": sharded("HEIGHT"),
            "b": "bf8",
        },
    )
    yield (
        "sharded-block",
        product,
        {
            "left": (1, 1, 64, 256),
            "right": (1, 1, 256, 64),
            "a_memory": sharded("BLOCK", (2, 2), (32, 128)),
            "config": partial(config_2d, (2, 2), 2, (1, 1)),
            "memory_config": sharded("BLOCK"),
            "arithmetic": HIFI2,
        },
    )
    yield (
        "banked-weights-2d",
        product,
        {
            "left": (1, 1, 64, 256),
            "right": (1, 1, 256, 384),
            "b": "bf8",
            "b_memory": in_banks(256, 384),
            "config": partial(config_2d, (4, 2), 2, (1, 3)),
            "arithmetic": HIFI2,
        },
    )
    yield "vector", product, {"left": (1, 1, 32, 128), "right": (128,), "b": "bf8", "kind": "wide"}


def run(mesh, *, function, key, options):
    return {"out": function(mesh, key, **options)}


def cases(seed):
    for name, function, options in (*further_kernels(), *further_rules(), *ordinary()):
        yield name, partial(run, function=function, key=f"{seed}/{name}", options=options)
