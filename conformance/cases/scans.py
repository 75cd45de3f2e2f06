"""Products, running totals and losses on one Wormhole chip: values and refusals."""

from functools import partial

import torch
import ttnn

from cases import sample
from cases.builders import BF4, BF8, BF16, DRAM, F32, L1, ROW_MAJOR, TILE, compute, sharded, zeros

MESH, FABRIC, VALUES = (1, 1), None, True
I32 = ttnn.int32
SHARDS = sharded("HEIGHT", (2, 1), (32, 32))


def put(mesh, key, shape, dtype=BF16, layout=TILE, memory=DRAM, near_one=0.0):
    data = sample(key, shape or (1,)).reshape(shape)
    data = 1 + near_one * data if near_one else data
    data = (2 * data).round().to(torch.int32) if dtype in (I32, ttnn.uint32) else data
    return ttnn.to_device(ttnn.from_torch(data, dtype=dtype, layout=layout), mesh, memory_config=memory)


def one(mesh, key, op, shape, args=(), given=BF16, layout=TILE, memory=DRAM, near_one=0.0, into=None, **keywords):
    function = getattr(ttnn.experimental if op == "intimg" else ttnn, op)
    x = put(mesh, key, shape, given, layout, memory, near_one)
    if into is not None:
        keywords[into[0]] = zeros(mesh, *into[1:])
    results = {"out": function(x, *args, **keywords)}
    return results if into is None else results | {"into": keywords[into[0]]}


def loss(mesh, key, op, mode, shape=(2, 9, 40), given=BF16, **keywords):
    a, b = (put(mesh, key + each, shape, given) for each in "ab")
    return {"out": getattr(ttnn, op)(a, b, reduction=getattr(ttnn.LossReductionMode, mode), **keywords)}


P = dict(op="prod", shape=(3, 4, 9, 20), near_one=0.3)
WHOLE = dict(op="prod", shape=(2, 33, 40), near_one=0.02)
C = dict(op="cumprod", shape=(3, 9, 35), near_one=0.3)
S = dict(op="cumsum", shape=(3, 35, 35))
E = dict(op="ema", shape=(1, 2, 5, 70), args=(0.3,))
IMAGE = dict(op="intimg", shape=(1, 3, 4, 256))
ONE = {
    **{f"prod-{dim}": dict(P, dim=dim) for dim in range(4)},
    **{f"prod-{name}-{dim}": dict(P, dim=dim, given=dtype, keepdim=True) for name, dtype in (("f32", F32), ("bf8", BF8)) for dim in (1, 2, 3)},
    "prod-rows": dict(P, dim=-2, layout=ROW_MAJOR, memory=L1),
    "prod-rows-f32": dict(P, dim=1, layout=ROW_MAJOR, given=F32),
    "prod-rank-5": dict(P, shape=(3, 2, 2, 5, 6), dim=0, memory_config=L1),
    "prod-rank-2": dict(P, shape=(6, 40), dim=-1),
    "prod-rank-1": dict(WHOLE, shape=(70,), dim=0, keepdim=True),
    "prod-rank-0": dict(P, shape=()),
    "prod-all": WHOLE,
    "prod-all-one-tile": dict(WHOLE, shape=(32, 32)),
    "prod-all-f32": dict(WHOLE, given=F32),
    "prod-all-bf8": dict(WHOLE, given=BF8),
    "prod-all-bf4": dict(WHOLE, given=BF4, shape=(2, 3, 4), near_one=0.4),
    "prod-all-rows": dict(WHOLE, layout=ROW_MAJOR),
    "prod-all-keepdim": dict(WHOLE, keepdim=True),
    "prod-into": dict(P, shape=(3, 4, 32, 32), into=("output_tensor", (1, 1, 32, 32)), dims=[0, 1]),
    "prod-into-ragged": dict(P, into=("output_tensor", (3, 1, 9, 20)), dims=[1]),
    "prod-into-last-dim": dict(P, into=("output_tensor", (3, 4, 9, 1)), dims=[3]),
    "prod-bf4": dict(P, dim=1, given=BF4),
    "prod-int": dict(P, dim=1, given=I32),
    "prod-bad-dim": dict(P, dim=4),
    "prod-shards": dict(P, shape=(1, 2, 32, 32), dim=1, memory=SHARDS),
    **{f"cumprod-{dim}": dict(C, args=(dim,)) for dim in range(3)},
    "cumprod-f32-reverse": dict(C, args=(-1,), given=F32, reverse_order=True),
    "cumprod-to-f32": dict(C, args=(1,), dtype=F32),
    "cumprod-to-bf16": dict(C, args=(1,), given=F32, dtype=BF16),
    "cumprod-int": dict(C, args=(0,), given=I32),
    "cumprod-int-last": dict(C, args=(2,), given=I32, shape=(2, 3, 8)),
    "cumprod-into": dict(C, args=(1,), into=("out", (3, 9, 35))),
    "cumprod-rows": dict(C, args=(1,), layout=ROW_MAJOR),
    **{f"cumsum-bf8-{dim}": dict(S, args=(dim,), given=BF8, shape=(3, 9, 35)) for dim in range(3)},
    **{f"cumsum-{dim}": dict(S, args=(dim,), shape=(2, 35, 35)) for dim in (1, 2)},
    "cumsum-to-f32": dict(S, args=(1,), dtype=F32, shape=(3, 70)),
    "cumsum-to-bf16": dict(S, args=(2,), given=F32, dtype=BF16, shape=(2, 3, 70)),
    "cumsum-int-to-f32": dict(S, args=(1,), given=I32, dtype=F32, shape=(3, 70)),
    "moreh-cumsum": dict(op="moreh_cumsum", shape=(3, 9, 35), args=(1,)),
    "moreh-cumsum-into": dict(op="moreh_cumsum", shape=(3, 9, 35), args=(0,), given=I32, into=("output", (3, 9, 35), I32)),
    "ema": E,
    "ema-narrow": dict(E, compute_kernel_config=compute(), memory_config=L1),
    "ema-into": dict(E, into=("out", (1, 2, 5, 70)), core_grid=ttnn.CoreGrid(x=2, y=1)),
    "ema-f32": dict(E, given=F32),
    "ema-rows": dict(E, layout=ROW_MAJOR),
    "ema-batch": dict(E, shape=(2, 1, 5, 70)),
    "ema-nan": dict(E, args=(float("nan"),)),
    "intimg": IMAGE,
    "intimg-long": dict(IMAGE, shape=(1, 99, 1, 256)),
    "intimg-tall": dict(IMAGE, shape=(1, 2, 70, 256)),
    "intimg-f32": dict(IMAGE, shape=(1, 50, 34, 256), given=F32),
    "intimg-batch": dict(IMAGE, shape=(2, 3, 4, 256)),
    "intimg-rows": dict(IMAGE, layout=ROW_MAJOR),
    "intimg-bf8": dict(IMAGE, given=BF8),
}
LOSSES = {
    **{f"{op}-{mode.lower()}": dict(op=op, mode=mode) for op in ("l1_loss", "mse_loss") for mode in ("NONE", "MEAN", "SUM")},
    "mse_loss-f32": dict(op="mse_loss", mode="NONE", given=F32, memory_config=L1),
}


def cases(seed):
    for program, table in ((one, ONE), (loss, LOSSES)):
        for name, options in table.items():
            yield name, partial(program, key=f"{seed}/{name}", **options)
