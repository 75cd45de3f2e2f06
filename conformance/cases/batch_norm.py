"""batch_norm, in inference and in training."""

import ttnn

from cases.builders import BF8, BF16, F32, L1, compute, sharded
from cases.field_second import case_maker, put

MESH, FABRIC, VALUES = (1, 1), None, True
ALL = "running_mean", "running_var", "weight", "bias"


def batch_norm(mesh, draw, shape, names=ALL, dtypes=(BF16, BF16), channels=None, **options):
    channels = channels or [1, shape[1], 1, 1]
    given = {name: put(mesh, 0.2 + 3 * draw(name, channels, "uniform"), dtypes[1]) for name in names}
    out = ttnn.batch_norm(put(mesh, 1 + 2 * draw("x", shape), dtypes[0]), **given, **options)
    return {"out": out} | {name: given[name] for name in ALL[:2] if name in given and options.get("training")}


def cases(seed):
    case, shape, narrow = case_maker(f"batch_norm/{seed}"), [2, 9, 3, 34], compute("HiFi4")
    yield "bf16", case(batch_norm, shape, eps=0.3)
    yield "plain", case(batch_norm, shape, ALL[:2], memory_config=L1)
    yield "float32", case(batch_norm, shape, dtypes=(F32, F32), eps=0.3)
    yield "float32-statistics", case(batch_norm, shape, dtypes=(BF16, F32), eps=0.3)
    yield "float32-input", case(batch_norm, shape, dtypes=(F32, BF16), eps=0.3)
    yield "narrow", case(batch_norm, shape, eps=0.3, compute_kernel_config=narrow)
    yield "narrow-lofi-approximate", case(batch_norm, shape, compute_kernel_config=compute("LoFi", approx=True))
    yield "narrow-float32", case(batch_norm, shape, dtypes=(F32, F32), compute_kernel_config=narrow)
    yield "wide-approximate", case(batch_norm, shape, compute_kernel_config=compute("HiFi2", True, approx=True))
    yield "statistics-of-a-tile", case(batch_norm, shape, channels=[1, 9, 2, 5])
    yield "training", case(batch_norm, shape, training=True, momentum=0.3)
    yield "training-without-statistics", case(batch_norm, [3, 2, 33, 5], (), training=True)
    yield "training-float32", case(batch_norm, shape, ALL[1:], (F32, F32), training=True)
    yield "training-narrow", case(batch_norm, shape, training=True, momentum=0.3, compute_kernel_config=narrow)
    yield "refuse-bf8", case(batch_norm, shape, dtypes=(BF8, BF16))
    yield "refuse-without-statistics", case(batch_norm, shape, ALL[1:])
    yield "refuse-other-channels", case(batch_norm, shape, channels=[1, 8, 1, 1])
    yield "refuse-3-dims", case(batch_norm, shape[1:])
    yield "refuse-sharded-result", case(batch_norm, [1, 1, 32, 32], memory_config=sharded("HEIGHT", (1, 1), (32, 32)))
