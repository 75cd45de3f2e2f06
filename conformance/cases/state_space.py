"""The three ops of Mamba's state-space block on one Wormhole chip: values and refusals."""

from functools import partial

import ttnn

from cases import sample
from cases.builders import BF8, BF16, DRAM, F32, L1, ROW_MAJOR, TILE, sharded

MESH, FABRIC, VALUES = (1, 1), None, True
HIDDEN, LOFI = 5120, dict(math_fidelity=ttnn.MathFidelity.LoFi)


def put(mesh, data, dtype=BF16, memory=DRAM, layout=TILE):
    return ttnn.to_device(ttnn.from_torch(data, dtype=dtype, layout=layout), mesh, memory_config=memory)


def multiply(mesh, key, widths, rows=32, given=BF16, **keywords):
    a, b = (put(mesh, sample(f"{key}{at}", (1, 1, rows, width)), given) for at, width in enumerate(widths))
    return {"out": ttnn.experimental.repeat_and_interleave_eltwise_mul(a, b, **keywords)}


def sums(mesh, key, shape=(1, 1, 32, 2048), given=BF16, **keywords):
    return {"out": ttnn.experimental.hc_sum_reduce(put(mesh, sample(key, shape), given), **keywords)}


def scan(mesh, key, rows=64, width=64, given=BF16, state=BF16, in_shards=True, **keywords):
    def memory(height):
        return sharded("WIDTH", (2, 1), (height, width // 2)) if in_shards else DRAM

    a = put(mesh, sample(key + "a", (1, 1, rows, width), "uniform"), given, memory(rows))
    bx = put(mesh, sample(key + "b", (1, 1, rows, width)), given, memory(rows))
    h = put(mesh, sample(key + "h", (1, 1, 1, width)), state, memory(1), ROW_MAJOR)
    return {"out": ttnn.experimental.prefix_scan(a, bx, h, **keywords), "state": h}


CASES = {
    "multiply-mamba-both": partial(multiply, widths=(32, HIDDEN), rows=5),
    "multiply-mamba-repeat": partial(multiply, widths=(32, 32 * HIDDEN), dtype=BF8, **LOFI),
    "multiply-mamba-interleave": partial(multiply, widths=(32 * HIDDEN, HIDDEN), given=BF8, **LOFI),
    "multiply-other-width": partial(multiply, widths=(32, 64)),
    "multiply-f32": partial(multiply, widths=(32, HIDDEN), given=F32),
    "sums": partial(sums, shape=(1, 1, 64, 2048)),
    "sums-bf8": partial(sums, given=BF8, memory_config=L1, **LOFI),
    "sums-narrow": partial(sums, shape=(1, 1, 32, 64)),
    "sums-ragged": partial(sums, shape=(1, 1, 5, 1024)),
    "sums-batch": partial(sums, shape=(2, 1, 32, 1024)),
    "scan": scan,
    "scan-bf8": partial(scan, given=BF8, **LOFI),
    "scan-wide": partial(scan, rows=32, width=2112),
    "scan-interleaved": partial(scan, in_shards=False),
    "scan-f32-state": partial(scan, state=F32),
}


def cases(seed):
    for name, program in CASES.items():
        yield name, partial(program, key=f"{seed}/{name}")
