"""Variances, and the forms of the other reductions that `reductions` leaves out, on one Wormhole chip."""

from functools import partial, reduce

import torch
import ttnn

from cases import sample
from cases.builders import BF8, BF16, DRAM, F32, L1, ROW_MAJOR, TILE, compute, cores, sharded, zeros

MESH, FABRIC, VALUES = (1, 1), None, True
NARROW, FAST = dict(compute_kernel_config=compute("HiFi4")), dict(fast_and_approximate_mode=True)
EIGHT_CORES = dict(sub_core_grids=cores(4, 2))


def one(mesh, key, op, shape, given=BF16, layout=TILE, memory=DRAM, into=None, **keywords):
    data = sample(key, shape or (1,)).reshape(shape) + 0.5
    data = data.to(torch.int32) if given == ttnn.int32 else data
    x = ttnn.to_device(ttnn.from_torch(data, dtype=given, layout=layout), mesh, memory_config=memory)
    if into is not None:
        keywords["out"] = zeros(mesh, shape, into)
    result = reduce(getattr, op.split("."), ttnn)(x, **keywords)
    return {f"out{at}": each for at, each in enumerate(result)} if isinstance(result, (tuple, list)) else {"out": result}


X = dict(shape=(3, 2, 37, 41))
SPREADS = {
    **{f"{op}-{dim}": dict(X, op=op, dim=dim) for op in ("var", "std") for dim in (1, 2, 3)},
    **{f"var-f32-{dim}": dict(X, op="var", dim=dim, given=F32, keepdim=True) for dim in (0, 2, 3)},
    **{f"std-bf8-{dim}": dict(X, op="std", dim=dim, given=BF8) for dim in (1, 2, 3)},
    "std-f32-scaled": dict(X, op="std", dim=-1, given=F32, scalar=-1.7, correction=False, memory_config=L1),
    "var-scaled": dict(X, op="var", dim=-2, scalar=1.7),
    "var-narrow": dict(X, op="var", dim=-1, **NARROW),
    "std-narrow-scaled": dict(X, op="std", dim=-2, scalar=1.7, **NARROW),
    "std-approximate": dict(X, op="std", dim=-1, given=F32, compute_kernel_config=compute(fp32=True, approx=True)),
    "var-rows": dict(X, op="var", dim=-1, layout=ROW_MAJOR),
    "var-rows-f32": dict(X, op="var", dim=-1, layout=ROW_MAJOR, given=F32),
    "var-matrices": dict(op="var", shape=(24, 5, 41), dim=[1, 2]),
    "var-f32-matrices": dict(op="var", shape=(24, 5, 41), dim=[1, 2], given=F32),
    "var-f32-narrow-matrices": dict(op="var", shape=(24, 5, 9), dim=[1, 2], given=F32, correction=False),
    "std-f32-wide-matrices": dict(op="std", shape=(24, 3, 230), dim=[1, 2], given=F32),
    "var-f32-three-dims": dict(op="var", shape=(3, 24, 4, 32), dim=[0, 2, 3], given=F32),
    "var-f32-outer-dims": dict(op="var", shape=(3, 4, 5, 6), dim=[1, 0], given=F32, keepdim=True),
    "std-narrow-matrices": dict(op="std", shape=(24, 5, 41), dim=[1, 2], **NARROW),
    "std-all": dict(X, op="std", given=F32),
    "var-vector": dict(op="var", shape=(70,), given=F32),
    "var-of-one": dict(op="var", shape=(5, 1), dim=1),
    "var-of-one-uncorrected": dict(op="var", shape=(5, 1), dim=1, correction=False),
    "std-rank-0": dict(op="std", shape=()),
    "std-rank-0-uncorrected": dict(op="std", shape=(), correction=False),
    "var-empty": dict(op="var", shape=(3, 0), dim=1),
    "var-shards": dict(op="var", shape=(1, 1, 64, 64), dim=-1, keepdim=True, memory=sharded("HEIGHT", (2, 1), (32, 64))),
    "var-f32-narrow": dict(X, op="var", dim=-1, given=F32, **NARROW),
    "var-int": dict(X, op="var", dim=-1, given=ttnn.int32),
}
Y, TALL, TILE_ALONE = dict(shape=(3, 2, 9, 41)), dict(shape=(1, 1, 700, 32), dim=2, **EIGHT_CORES), dict(shape=(20, 30))
NC = dict(op="experimental.fast_reduce_nc", shape=(3, 5, 32, 32))
SPLIT = dict(op="experimental.fast_reduce_nc_split", shape=(1, 3, 5, 96), dim=1, split_output_width=32)
OTHERS = {
    **{f"{op}-scaled-{name}": dict(Y, op=op, dim=dim, given=dtype, scalar=scalar) for op in ("max", "min")
       for name, dim, dtype, scalar in (("bf16", 3, BF16, 1.7), ("f32", 2, F32, -1.7), ("bf8", 3, BF8, 0.3), ("dims", [1, 3], BF16, -0.3))},
    "max-scaled-narrow": dict(Y, op="max", dim=3, scalar=1.7, **NARROW),
    "max-f32-fast": dict(Y, op="max", dim=3, given=F32, **FAST),
    **{f"{op}-f32-narrow-{dim}": dict(Y, op=op, dim=dim, given=F32, **NARROW) for op in ("max", "min") for dim in (2, 3)},
    "sum-f32-fast-outer": dict(Y, op="sum", dim=0, given=F32, **FAST),
    **{f"{op}-rows-{name}": dict(Y, op=op, layout=ROW_MAJOR, dim=dim, given=dtype) for op in ("sum", "mean")
       for name, dim, dtype in (("dims", [1, 3], BF16), ("matrices", [2, 3], BF16), ("f32-1", 1, F32), ("f32-2", 2, F32))},
    "sum-tall-narrow": dict(TALL, op="sum", **NARROW),
    "mean-tall-narrow": dict(TALL, op="mean", **NARROW),
    "sum-tall-rows": dict(TALL, op="sum", layout=ROW_MAJOR),
    "mean-tall-rows": dict(TALL, op="mean", layout=ROW_MAJOR),
    "sum-tile-bf8": dict(TILE_ALONE, op="sum", given=BF8),
    "mean-tile-bf8": dict(TILE_ALONE, op="mean", given=BF8),
    "sum-tile-f32-fast": dict(TILE_ALONE, op="sum", given=F32, **FAST),
    "mean-tile-f32-narrow": dict(TILE_ALONE, op="mean", given=F32, **NARROW),
    "nc-f32": dict(NC, dims=[0, 1], given=F32),
    "nc-f32-narrow": dict(NC, dims=[1], given=F32, **NARROW),
    "nc-split": SPLIT,
    "nc-split-f32": dict(SPLIT, given=F32, shape=(3, 2, 32, 96), dim=0, split_output_width=64, memory_config=L1),
    "nc-split-bf8-ragged": dict(SPLIT, given=BF8, shape=(1, 3, 32, 70)),
    "nc-split-unaligned": dict(SPLIT, split_output_width=40),
    "nc-split-whole": dict(SPLIT, split_output_width=96),
    "nc-split-last-dim": dict(SPLIT, dim=2),
    "cumsum-out-of-another-dtype": dict(Y, op="cumsum", dim=1, dtype=F32, into=BF16),
}
Z, WHOLE = dict(shape=(5, 6, 7, 41)), dict(shape=(2, 1, 32, 64), given=BF8)
STAGES = {
    **{f"{op}-stages-{''.join(map(str, dims))}": dict(Z, op=op, dim=dims) for op in ("sum", "mean")
       for dims in ([1, 3], [0, 1], [0, 2, 3], [0, 1, 2, 3])},
    "sum-stages-scaled": dict(Z, op="sum", dim=[1, 3], scalar=1.7),
    **{f"{op}-stages-{name}": dict(Z, op=op, dim=[1, 3], **more) for op in ("sum", "mean")
       for name, more in (("narrow", NARROW), ("fast", FAST), ("bf8", dict(given=BF8)), ("rows-f32", dict(given=F32, layout=ROW_MAJOR)))},
    **{f"{op}-stages-rows-{''.join(map(str, dims))}": dict(Z, op=op, dim=dims, layout=ROW_MAJOR) for op in ("sum", "mean")
       for dims in ([1], [0, 1], [0, 1, 2, 3])},
    "sum-stages-rows-scaled": dict(Z, op="sum", dim=[1, 3], scalar=1.7, layout=ROW_MAJOR),
    "sum-stages-rows-f32-matrices": dict(Z, op="sum", dim=[2, 3], given=F32, layout=ROW_MAJOR),
    "sum-stages-rows-f32-long": dict(op="sum", shape=(300, 32), dim=0, given=F32, layout=ROW_MAJOR),
    "mean-stages-rows-long-outer": dict(op="mean", shape=(300, 2, 32), dim=0, layout=ROW_MAJOR),
    **{f"{op}-blocks-ragged-{dim}": dict(Y, op=op, dim=dim, given=BF8) for op in ("max", "min") for dim in (1, 2)},
    **{f"{op}-blocks-scaled": dict(WHOLE, op=op, dim=3, scalar=0.3) for op in ("max", "min")},
    "min-blocks-short": dict(op="min", shape=(9, 64), dim=1, given=BF8),
    "min-blocks-half-tile": dict(op="min", shape=(32, 48), dim=1, given=BF8),
}
LONG, ROWS = dict(op="sum", given=F32, layout=ROW_MAJOR), dict(layout=ROW_MAJOR)
STAGES |= {
    **{f"mean-f32-narrow-{dim}": dict(Y, op="mean", dim=dim, given=F32, **NARROW) for dim in (2, 3)},
    "sum-matrices-narrow-scaled": dict(Z, op="sum", dim=[2, 3], scalar=1.7, **NARROW),
    "sum-matrices-scaled": dict(Z, op="sum", dim=[2, 3], scalar=1.7),
    "sum-stages-scaled-023": dict(Z, op="sum", dim=[0, 2, 3], scalar=1.7),
    "sum-rows-f32-wide": dict(LONG, shape=(20, 600), dim=1),
    "sum-rows-f32-fast-wide": dict(LONG, shape=(20, 600), dim=1, **FAST),
    "sum-rows-int": dict(Y, op="sum", dim=1, given=ttnn.int32, **ROWS),
    "sum-rows-int-last": dict(Y, op="sum", dim=3, given=ttnn.int32, **ROWS),
    "mean-stages-rows-long": dict(op="mean", shape=(2, 300, 1, 32), dim=[0, 1], **ROWS),
    "mean-tall-fast": dict(TALL, op="mean", **FAST),
    "mean-tall-f32-fast": dict(TALL, op="mean", given=F32, **FAST),
    "mean-tall-bf8": dict(TALL, op="mean", given=BF8),
    "mean-tall-rows-f32": dict(TALL, op="mean", given=F32, **ROWS),
    "mean-tall-rows-long": dict(TALL, op="mean", sub_core_grids=cores(2, 1), **ROWS),
    **{f"{op}-blocks-{name}": dict(op=op, shape=(3, 16, 32, 64), dim=dim, given=BF8, keepdim=True) for op in ("max", "min")
       for name, dim in (("rows", 3), ("outer", 0), ("dims", [0, 3]), ("matrices", [2, 3]))},
}
# TTNN accepts these. Its results are wrong, or for cumsum, the destination becomes a tensor of another dtype.
UNSAFE = ("max-scaled-bf8", "min-scaled-bf8", "mean-rows-dims", "sum-stages-rows-scaled", "min-blocks-short",
          "sum-rows-f32-wide", "cumsum-out-of-another-dtype",
          *(f"{op}-blocks-ragged-{dim}" for op in ("max", "min") for dim in (1, 2)))


def cases(seed):
    for name, options in (SPREADS | OTHERS | STAGES).items():
        yield "unsafe-" * (name in UNSAFE) + name, partial(one, key=f"{seed}/{name}", **options)
