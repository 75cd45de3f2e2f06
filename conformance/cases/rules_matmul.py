"""Output specs and refusals of matmul and linear on one Wormhole chip (N150: 8 x 8 cores).

`refuse-*` cases are refused for the reason in their name. `unsafe-*` cases are accepted by TTNN
although the result is wrong, or can be. `random-*` cases go either way.
"""

import random
from functools import partial

import torch
import ttnn

from cases.builders import (
    BF4,
    BF8,
    BF16,
    DRAM,
    F32,
    L1,
    ROW_MAJOR,
    TILE,
    compute,
    config_1d,
    config_2d,
    same_buffer,
    sharded,
    zeros,
)

MESH, FABRIC, VALUES = (1, 1), None, False
WIDTH, HEIGHT, BLOCK = sharded("WIDTH"), sharded("HEIGHT"), sharded("BLOCK")


def operand(mesh, spec):
    """`spec` is a shape as a list, or a tuple of the arguments of `zeros`."""
    return zeros(mesh, spec) if isinstance(spec, list) else zeros(mesh, *spec)


def product(mesh, a, b, op="linear", bias=None, into=None, resident=0, **options):
    """`resident` is how many bytes of every core's L1 another tensor holds during the call."""
    held = zeros(mesh, [2048, resident // 64], BF16, L1) if resident else None
    a, b = operand(mesh, a), operand(mesh, b)
    if bias:
        options["bias"] = operand(mesh, bias)
    if into:
        options["optional_output_tensor"] = into = operand(mesh, into)
    out = getattr(ttnn, op)(a, b, **options)
    del held
    return {"out": out} if into is None else {"out": out, "shares_buffer": same_buffer(out, into)}


def case(a, b, **options):
    return partial(product, a=a, b=b, **options)


def host_operand(mesh):
    weights = ttnn.from_torch(torch.zeros(64, 64), dtype=BF16, layout=TILE)
    return {"out": ttnn.matmul(zeros(mesh, [64, 64]), weights)}


def deallocated(mesh, which):
    tensors = [zeros(mesh, [64, 64]) for _ in range(3)]
    ttnn.deallocate(tensors[which])
    return {"out": ttnn.matmul(*tensors[:2], optional_output_tensor=tensors[2] if which == 2 else None)}


def into_own_input(mesh):
    a = zeros(mesh, [64, 64])
    out = ttnn.matmul(a, zeros(mesh, [64, 64]), optional_output_tensor=a)
    return {"out": out, "shares_buffer": same_buffer(out, a)}


A, B, OUT = [1, 1, 64, 128], [1, 1, 128, 256], [1, 1, 64, 256]
ROW, SQUARE = [1, 1, 32, 512], [1, 1, 512, 512]
ROW_WIDTH_SHARDED = (ROW, BF16, sharded("WIDTH", (8, 1), (32, 64)))
SQUARE_HEIGHT_SHARDED = (SQUARE, BF16, sharded("HEIGHT", (8, 1), (64, 512)))
SQUARE_BLOCK_SHARDED = (SQUARE, BF16, sharded("BLOCK", (4, 4), (128, 128)))


def shapes_and_types():
    yield "shape-unaligned", case([1, 1, 33, 70], [1, 1, 70, 5], op="matmul")
    yield "shape-vector-a", case([128], [128, 256], op="matmul")
    yield "shape-b-has-higher-rank", case([64, 128], B, op="matmul")
    yield "shape-batched-a", case([2, 3, 64, 128], [128, 256])
    yield "shape-batched-both", case([2, 3, 64, 128], [2, 3, 128, 256], op="matmul")
    yield "shape-batched-b-only", case(A, [1, 3, 128, 256], op="matmul")
    yield "shape-transposes", case([1, 1, 128, 64], [1, 1, 256, 128], transpose_a=True, transpose_b=True)
    yield "dtype-follows-a", case((A, BF8), (B, F32))
    yield "memory-default-is-dram", case((A, BF16, L1), (B, BF4, L1))
    yield "activation", case(A, B, activation="silu", dtype=BF8, memory_config=L1)
    yield "refuse-k-mismatch", case(A, [1, 1, 96, 256])
    yield "refuse-k-mismatch-within-a-tile", case([1, 1, 64, 120], B)
    yield "refuse-batch-mismatch", case([1, 2, 64, 128], [1, 3, 128, 256], op="matmul")
    yield "refuse-row-major-a", case((A, BF16, DRAM, ROW_MAJOR), B)
    yield "refuse-integer-a", case((A, ttnn.int32), B)
    yield "refuse-host-operand", host_operand
    yield "refuse-deallocated-a", partial(deallocated, which=0)


def biases():
    yield "bias-rank-1", case(A, B, bias=[256])
    yield "bias-raises-rank", case([64, 128], [128, 256], bias=[1, 1, 1, 256])
    yield "bias-full-matrix", case(A, B, bias=OUT)
    yield "bias-with-batched-b", case([1, 2, 64, 128], [1, 2, 128, 256], bias=[1, 1, 1, 256])
    yield "bias-row-major", case(A, B, bias=([1, 1, 1, 256], BF16, DRAM, ROW_MAJOR))
    yield "refuse-bias-width", case(A, B, bias=[1, 1, 1, 128])
    yield "refuse-bias-height", case(A, B, bias=[1, 1, 96, 256])


def default_sharded_outputs():
    yield "default-width", case(ROW, [512, 1792], memory_config=WIDTH)
    yield "default-width-ragged", case(ROW, [512, 4128], memory_config=WIDTH)
    yield "default-width-ignores-given-spec", case(ROW, SQUARE, memory_config=sharded("WIDTH", (2, 1), (32, 256)))
    yield "default-height", case([4096, 128], [128, 64], memory_config=HEIGHT)
    yield "default-block", case([1024, 256], [256, 1024], memory_config=BLOCK)
    yield "default-width-sharded-a", case(ROW_WIDTH_SHARDED, [512, 1024], memory_config=WIDTH)
    yield "default-height-sharded-a", case(SQUARE_HEIGHT_SHARDED, [512, 128], memory_config=HEIGHT)
    yield "default-block-sharded-a", case(SQUARE_BLOCK_SHARDED, [512, 256], memory_config=BLOCK)
    yield "default-sharded-a-no-memory-config", case(ROW_WIDTH_SHARDED, SQUARE)
    yield "default-core-grid", case(ROW, [512, 1024], core_grid=ttnn.CoreGrid(x=4, y=2), memory_config=WIDTH)
    yield "refuse-default-width-picks-2d", case([1024, 256], [256, 1024], memory_config=WIDTH)
    yield "refuse-default-width-picks-bad-subblock", case([256, 64], [64, 14336], memory_config=WIDTH)
    yield "refuse-default-height-picks-wide", case(ROW, [512, 1792], memory_config=HEIGHT)


def program_configs():
    row, square = partial(case, ROW, SQUARE), partial(case, SQUARE, SQUARE)
    yield "1d-width", row(program_config=config_1d((4, 2), 2, (1, 3)), memory_config=WIDTH)
    yield "1d-height", square(program_config=config_1d((8, 1), 2, (3, 16), mcast_in0=False), memory_config=HEIGHT)
    yield "2d-block", square(program_config=config_2d((8, 8), 2, (6, 4), (2, 4)), memory_config=BLOCK)
    yield (
        "2d-block-transposed",
        square(program_config=config_2d((8, 8), 2, (8, 4), transpose=True), memory_config=BLOCK),
    )
    yield "2d-out-blocks", square(program_config=config_2d((2, 2), 4, (8, 8), (2, 2), (4, 2)))
    yield "refuse-block-w-zero", row(program_config=config_1d((8, 1), 0, (1, 2)))
    yield "refuse-block-w-not-dividing-k", row(program_config=config_1d((8, 1), 3, (1, 2)))
    yield "refuse-subblock-not-dividing", square(program_config=config_2d((4, 4), 2, (4, 4), (1, 3)))
    yield "refuse-subblock-over-8", square(program_config=config_2d((4, 4), 2, (4, 4), (4, 4)))
    yield (
        "refuse-subblock-over-4-with-fp32",
        square(program_config=config_2d((4, 4), 2, (4, 4), (2, 4)), compute_kernel_config=compute(fp32=True)),
    )
    yield "refuse-out-block-not-dividing", square(program_config=config_2d((2, 2), 4, (8, 8), (1, 1), (3, 8)))
    yield "refuse-grid-beyond-device", square(program_config=config_2d((8, 9), 2, (2, 2)))
    yield "refuse-2d-too-few-columns", square(program_config=config_2d((3, 4), 2, (4, 4)))
    yield "refuse-2d-too-few-rows", square(program_config=config_2d((4, 3), 2, (4, 4)))
    yield "refuse-1d-too-few-cores", row(program_config=config_1d((7, 1), 2, (1, 2)))
    yield "refuse-1d-wide-splits-rows", square(program_config=config_1d((8, 8), 2, (8, 2)))
    yield "refuse-1d-tall-splits-columns", square(program_config=config_1d((8, 8), 2, (2, 8), mcast_in0=False))
    yield "refuse-1d-wide-height-output", row(program_config=config_1d((8, 1), 2, (1, 2)), memory_config=HEIGHT)
    yield "refuse-2d-width-output", row(program_config=config_2d((8, 1), 2, (1, 2)), memory_config=WIDTH)
    yield (
        "refuse-sharded-output-subblock",
        square(program_config=config_2d((4, 4), 2, (4, 4), (2, 2)), memory_config=BLOCK),
    )
    yield (
        "refuse-config-and-core-grid",
        row(program_config=config_1d((8, 1), 2, (1, 2)), core_grid=ttnn.CoreGrid(x=8, y=1)),
    )
    yield (
        "refuse-fuse-batch-with-batched-b",
        case([1, 2, 64, 128], [1, 2, 128, 256], op="matmul", program_config=config_2d((4, 4), 2, (2, 2))),
    )


def sharded_inputs():
    wide, block = partial(case, ROW_WIDTH_SHARDED, SQUARE), partial(case, SQUARE_BLOCK_SHARDED, SQUARE)
    yield "sharded-a-fewer-output-cores", wide(program_config=config_1d((8, 1), 2, (1, 4)), memory_config=WIDTH)
    yield "sharded-a-block", block(program_config=config_2d((4, 4), 2, (4, 4)), memory_config=BLOCK)
    yield "refuse-sharded-a-with-activation", wide(activation="relu")
    yield "refuse-sharded-a-block-w", wide(program_config=config_1d((8, 1), 4, (1, 2)))
    yield "refuse-sharded-a-no-fuse-batch", wide(program_config=config_1d((8, 1), 2, (1, 2), fuse_batch=False))
    yield "refuse-sharded-a-width-in-2d", wide(program_config=config_2d((8, 1), 2, (1, 2)))
    yield "refuse-sharded-a-output-layout", wide(memory_config=HEIGHT)
    yield "refuse-sharded-a-per-core-m", block(program_config=config_2d((4, 4), 2, (8, 4)))
    yield "refuse-sharded-a-orientation", block(program_config=config_2d((4, 4), 2, (4, 4), transpose=True))
    yield (
        "refuse-sharded-b-without-config",
        case(ROW_WIDTH_SHARDED, (SQUARE, BF16, sharded("WIDTH", (8, 1), (512, 64)))),
    )


def l1_limits():
    """Here a block of m x n tiles needs 2m + 2n + mn bf16 tiles of circular buffers. L1 has room for 680."""

    def one_core(m, n, **options):
        return case([32 * m, 64], [64, 32 * n], program_config=config_2d((1, 1), 1, (m, n)), **options)

    yield "buffers-just-fit", one_core(17, 34)
    yield "refuse-buffers-one-tile-too-large", one_core(3, 135)
    yield "refuse-buffers-too-large-with-fp32", one_core(16, 16, compute_kernel_config=compute(fp32=True))
    yield "buffers-just-clear-l1-tensor", one_core(16, 16, resident=360 * 2048)
    yield "refuse-buffers-clash-with-l1-tensor", one_core(16, 16, resident=361 * 2048)
    yield "refuse-buffers-clash-with-own-output", one_core(17, 34, memory_config=L1)
    yield "l1-tensor-just-fits", lambda mesh: {"out": zeros(mesh, [2048, 680 * 32], BF16, L1)}
    yield "refuse-l1-tensor-too-large", lambda mesh: {"out": zeros(mesh, [2048, 681 * 32], BF16, L1)}
    yield "refuse-l1-output-too-large", case([8192, 32], [32, 8192], memory_config=L1)
    yield "refuse-l1-output-shard-too-large", one_core(27, 27, memory_config=BLOCK)


def destinations():
    fits, other = sharded("WIDTH", (8, 1), (32, 64)), sharded("WIDTH", (4, 1), (32, 128))
    row = partial(case, ROW, SQUARE, program_config=config_1d((8, 1), 2, (1, 2)))
    yield "into-matmul", case(A, B, op="matmul", into=OUT)
    yield "into-with-bias-and-activation", case(A, B, into=OUT, bias=[1, 1, 1, 256], activation="relu")
    yield "into-with-full-bias", case(A, B, into=OUT, bias=OUT)
    yield "into-sets-dtype-and-memory", case(A, B, into=(OUT, F32, L1))
    yield "into-l1-overrides-explicit-dram", case(A, B, into=(OUT, BF16, L1), memory_config=DRAM)
    yield "into-sharded", row(into=(ROW, BF16, fits))
    yield "into-lower-rank", case(A, B, into=[64, 256])
    yield "refuse-into-dtype", case(A, B, into=(OUT, BF8), dtype=BF16)
    yield "refuse-into-memory", case(A, B, into=OUT, memory_config=L1)
    yield "refuse-into-sharded-without-spec", row(into=(ROW, BF16, fits), memory_config=WIDTH)
    yield "refuse-into-too-small", case(A, B, into=[1, 1, 64, 64])
    yield "refuse-into-too-large", case(A, B, into=[1, 1, 64, 512])
    yield "refuse-into-deallocated", partial(deallocated, which=2)
    yield "unsafe-into-transposed-shape", case(A, B, into=[1, 1, 256, 64])
    yield "unsafe-into-row-major", case(A, B, into=(OUT, BF16, DRAM, ROW_MAJOR))
    yield "unsafe-into-other-shard-spec", row(into=(ROW, BF16, other))
    yield "unsafe-into-own-input", into_own_input


def divisors(value, limit):
    return [each for each in range(1, limit + 1) if value % each == 0]


def draw(rng):
    """A plausible call, with at most one deliberate mistake. Large blocks can also overflow L1."""
    family = rng.choice(["default", "wide", "wide", "tall", "2d", "2d"])
    x, y = rng.choice([2, 4, 7, 8]), rng.choice([2, 3, 4, 8])
    m, n = rng.choice([1, 1, 2, 4, 6, 8, 16]), rng.choice([1, 2, 3, 4, 8, 12, 20])
    block_w, fp32 = rng.choice([1, 2, 2, 4, 8]), rng.random() < 0.3
    used = rng.randint(2, x * y)
    rows, columns = {"wide": (1, used), "tall": (used, 1)}.get(family, (y, x))
    kind = {"wide": "WIDTH", "tall": "HEIGHT", "2d": "BLOCK"}.get(family) or rng.choice(["WIDTH", "HEIGHT", "BLOCK"])
    if family == "default":
        rows, columns = rng.choice([(1, x), (1, x * y), (y, x), (x * y, 1)])
    mt, kt, nt = m * rows, block_w * rng.choice([1, 2, 3, 8]), n * columns
    a_memory = rng.choice([DRAM, DRAM, L1])
    if family != "default" and rng.random() < 0.3:
        width, kt = kt, kt * (1 if family == "tall" else x)
        grid = (x, 1) if family == "wide" else (x, y)
        a_memory = sharded(kind, grid, (32 * m, 32 * width))
    sub_w = rng.choice(divisors(n, 4 if fp32 else 8))
    sub_h = rng.choice(divisors(m, (4 if fp32 else 8) // sub_w)) if sub_w == n else 1
    options = {
        "memory_config": rng.choice([DRAM, L1, sharded(kind)]),
        "dtype": rng.choice([None, BF16, BF8]),
        "compute_kernel_config": compute(fp32=fp32, l1_acc=rng.random() < 0.5),
    }
    height, width, extra_k = 32 * mt - rng.choice([0, 0, 0, 7]), 32 * nt - rng.choice([0, 0, 0, 20]), 0
    if rng.random() < 0.25:
        options["bias"] = [1, 1, 1, width]
    match rng.randrange(14):
        case 0:
            block_w += rng.choice([1, 3])
        case 1:
            sub_w += rng.choice([1, 2])
        case 2:
            sub_h *= rng.choice([2, 4])
        case 3:
            x, y = rng.choice([(x - 1, y), (x, y - 1), (x + 2, y), (x, y + 6)])
        case 4:
            m = max(1, m + rng.choice([-1, 1]) * sub_h)
        case 5:
            n = max(1, n + rng.choice([-1, 1]) * sub_w)
        case 6 | 7:
            options["memory_config"] = sharded(rng.choice(["WIDTH", "HEIGHT", "BLOCK"]))
        case 8:
            options["resident"] = 2048 * rng.randrange(500, 670)
        case 9:
            extra_k = rng.choice([0, 1, 32])
    if family == "2d":
        options["program_config"] = config_2d((x, y), block_w, (m, n), (sub_h, sub_w))
    elif family != "default":
        options["program_config"] = config_1d((x, y), block_w, (m, n), (sub_h, sub_w), mcast_in0=family == "wide")
    a = ([1, 1, height, 32 * kt], rng.choice([BF16, BF16, BF8]), a_memory)
    b = ([1, 1, 32 * kt + extra_k, width], rng.choice([BF16, BF8, BF4]))
    return case(a, b, **options)


def cases(seed):
    if seed == 0:
        for section in (
            shapes_and_types,
            biases,
            default_sharded_outputs,
            program_configs,
            sharded_inputs,
            l1_limits,
            destinations,
        ):
            yield from section()
    for index in range(100):
        yield f"random-{seed}-{index:02}", draw(random.Random(1000 * seed + index))
