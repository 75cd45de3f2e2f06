"""sum, mean, max, min, argmax, topk and softmax: see spec/vector.md.

Within each part, a case needs one rule more than those before it.
"""

from functools import partial

import torch
import ttnn

from . import sample
from .builders import compute
from .formats import upload
from .vector import call, case, corners

MESH = (1, 1)
FABRIC = None
VALUES = True

SHAPE, RAGGED, DEEP = (1, 2, 96, 160), (2, 3, 45, 77), (2, 11, 32, 64)
ROWS, TALL = (1, 1, 32, 160), (1, 1, 127 * 32, 64)
SCALE = 0.30000001192092896  # a float32: scale_mask_softmax refuses 0.3


def configured(name, *arguments, fidelity, fp32=False, approx=False, **options):
    def function(*tensors):
        config = compute(fidelity, fp32=fp32, l1_acc=False, approx=approx)
        return getattr(ttnn, name)(*tensors, *arguments, compute_kernel_config=config, **options)

    return function


def along(*names, dims=(-1, -2), keepdim=True):
    return lambda x: {f"{name}{dim}": getattr(ttnn, name)(x, dim, keepdim) for name in names for dim in dims}


def totals(name):
    """Over all dims of each tensor: one value says little."""
    return lambda *tensors: {str(index): getattr(ttnn, name)(x, None, True) for index, x in enumerate(tensors)}


def in_layout(function, data, layout, mesh):
    host = ttnn.from_torch(data, dtype=ttnn.bfloat16, layout=getattr(ttnn, f"{layout}_LAYOUT"))
    return {"out": function(ttnn.to_device(host, mesh))}


def topk(k):
    return lambda x: dict(zip(("values", "indices"), ttnn.topk(x, k), strict=True))


def masked(name, scale, **options):
    return lambda x, mask: getattr(ttnn, name)(x, scale, mask, **options)


def in_place(data, mesh):
    tensor = upload(mesh, data, "bf16")
    ttnn.softmax_in_place(tensor)
    return {"out": tensor}


def cases(seed):
    def key(label):
        return f"reductions/{seed}/{label}"

    def data(shape=SHAPE, dtype="bf16", kind="wide"):
        return sample(key(f"{shape}/{kind}"), shape, kind), dtype

    def scores(shape=ROWS, dtype="bf16"):
        return sample(key(f"scores/{shape}"), shape) * 3, dtype

    def coarse(shape):
        """Halves, so that the largest values of a row are often equal."""
        return (sample(key(f"coarse/{shape}"), shape) * 2).round() / 2 + 0.0

    yield "max-min", case(along("max", "min"), data())
    yield "sum-rows", case(call("sum", -1, True), data())
    yield "sum-columns", case(call("sum", -2, True), data())
    yield "sum-rows-narrow", case(configured("sum", -1, True, fidelity="HiFi4"), data())
    yield "sum-columns-narrow", case(configured("sum", -2, True, fidelity="HiFi4"), data())
    yield "sum-rows-lofi", case(configured("sum", -1, True, fidelity="LoFi", fp32=True), data())
    yield "mean", case(along("mean"), data())
    yield "sum-scalar", case(call("sum", -1, True, scalar=0.3), data())
    yield (
        "sum-long",
        case(
            lambda x, y: {"rows": ttnn.sum(x, -1, True), "columns": ttnn.sum(y, -2, True)},
            data((1, 1, 32, 4096), kind="uniform"),
            data((1, 1, 4096, 32), kind="uniform"),
        ),
    )
    yield "sum-bf8", case(along("sum"), data(dtype="bf8"))
    yield "sum-bf8-without-keepdim", case(call("sum", -1), data(dtype="bf8"))
    yield "min-bf8", case(call("min", -2, True), data(dtype="bf8", kind="normal"))
    yield "sum-row-major", partial(in_layout, call("sum", -1, True), data((1, 2, 96, 352))[0], "ROW_MAJOR")
    yield "mean-row-major", partial(in_layout, call("mean", -2, True), data((1, 2, 352, 96))[0], "ROW_MAJOR")
    yield "sum-mean-f32", case(along("sum", "mean"), data(dtype="f32"))
    yield "mean-tall", case(call("mean", -2, True), data(TALL))
    yield "mean-tall-f32", case(call("mean", -2, True), data(TALL, "f32"))
    yield "max-f32", case(call("max", -1, True), data(dtype="f32"))
    yield "sum-f32-fast", case(call("sum", -1, True, fast_and_approximate_mode=True), data(dtype="f32"))
    yield "ragged-mean", case(along("mean"), data(RAGGED))
    yield "ragged-max-without-keepdim", case(call("max", -1), (-data(RAGGED)[0].abs() - 1, "bf16"))
    yield "outer-sum", case(call("sum", 1, True), data(DEEP))
    yield "outer-sum-narrow", case(configured("sum", 1, True, fidelity="HiFi4"), data(DEEP))
    yield "outer-sum-f32", case(call("sum", 1, True), data(DEEP, "f32"))
    yield "outer-mean-max", case(along("mean", "max", dims=(1,)), data(DEEP))
    yield (
        "both-dims",
        case(
            lambda x: {name: getattr(ttnn, name)(x, [-2, -1], True) for name in ("sum", "mean")}, data((4, 8, 64, 96))
        ),
    )
    yield "all-dims", case(totals("sum"), *((sample(key(f"all/{n}"), DEEP), "bf16") for n in range(6)))
    yield "all-dims-one-tile", case(totals("mean"), *((sample(key(f"one/{n}"), (20, 32)), "bf16") for n in range(6)))
    yield "special-max-min", case(along("max", "min", dims=(-2,)), (corners(key("x"), (1, 1, 3, 256)), "bf16"))

    yield "argmax-ties", partial(in_layout, call("argmax", -1), coarse((1, 2, 32, 100)), "ROW_MAJOR")
    yield "argmax-tiled", partial(in_layout, call("argmax", -1), coarse((1, 2, 32, 100)), "TILE")
    distinct = sample(key("distinct"), (1, 1, 32, 128)).argsort(stable=True) - 64.0
    yield "topk-distinct", case(topk(8), (distinct, "bf16"))
    yield "topk-values-with-ties", case(lambda x: ttnn.topk(x, 8)[0], (coarse((1, 1, 32, 128)), "bf16"))

    yield "softmax", case(call("softmax"), scores())
    yield "softmax-unstable", case(call("softmax", numeric_stable=False), scores())
    yield "softmax-hifi4-fp32", case(configured("softmax", fidelity="HiFi4", fp32=True), scores())
    yield "softmax-hifi4-fp32-approx", case(configured("softmax", fidelity="HiFi4", fp32=True, approx=True), scores())
    yield "softmax-narrow", case(configured("softmax", fidelity="HiFi2"), scores())
    yield "softmax-narrow-approx", case(configured("softmax", fidelity="HiFi4", approx=True), scores())
    yield "softmax-rank-2", case(call("softmax"), scores((32, 160)))
    yield "softmax-ragged", case(call("softmax"), scores((1, 2, 45, 77)))
    yield "softmax-bf8", case(call("softmax"), scores(dtype="bf8"))
    yield "softmax-f32", case(call("softmax"), scores(dtype="f32"))
    yield "softmax-in-place", partial(in_place, scores()[0])
    yield "softmax-long", case(call("softmax"), scores((1, 1, 32, 32 * 330)))
    yield "softmax-long-ragged", case(call("softmax"), scores((1, 1, 32, 32 * 330 - 5)))
    yield "softmax-long-fp32", case(configured("softmax", fidelity="HiFi4", fp32=True), scores((1, 1, 32, 32 * 330)))
    hidden = sample(key("hidden"), (1, 1, 1, 160)) > 0.5
    yield (
        "softmax-scale-mask",
        case(
            masked("scale_mask_softmax", SCALE),
            scores(),
            (torch.where(hidden, -1e4, scores((1, 1, 1, 160))[0]), "bf16"),
        ),
    )
    causal = torch.full((1, 1, 64, 64), -torch.inf).triu(1), "bf16"
    yield (
        "softmax-causal-in-place",
        case(masked("scale_mask_softmax_in_place", SCALE, is_causal_mask=True), scores((1, 2, 64, 64)), causal),
    )
