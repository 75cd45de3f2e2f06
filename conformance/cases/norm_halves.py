"""The halves of a layer_norm across chips. One chip stands for several, by statistics that lie side by side."""

import torch
import ttnn

from cases.builders import BF16, F32, ROW_MAJOR, TILE, compute
from cases.field_second import case_maker, put

MESH, FABRIC, VALUES = (1, 1), None, True


def first(mesh, draw, shape, dtype=BF16, residual=False, config=None, result=BF16):
    other = put(mesh, draw("residual", shape), dtype) if residual else None
    return {"out": ttnn.layer_norm_pre_all_gather(
        put(mesh, draw("x", shape) + 0.5, dtype), dtype=result, residual_input_tensor=other,
        compute_kernel_config=config)}


def second(mesh, draw, shape, chips, dtype=BF16, stats=BF16, vectors=(), layout=ROW_MAJOR, config=None):
    parts = [draw(f"x{chip}", shape) + 0.5 for chip in range(chips)]
    sums = [each.double().sum(-1, keepdim=True).float() for part in parts for each in (part * part, part)]
    gathered = torch.cat([torch.nn.functional.pad(each, (0, 31)) for each in sums], -1)
    rows = (1, 1, -1, 32) if layout == ROW_MAJOR else (1, 1, 1, -1)
    given = {name: put(mesh, draw(name, shape[-1:]).reshape(rows), layout=layout) for name in vectors}
    return {"out": ttnn.layer_norm_post_all_gather(
        put(mesh, parts[0], dtype), put(mesh, gathered, stats), epsilon=1e-5, compute_kernel_config=config, **given)}


def cases(seed):
    case, wide, both = case_maker(f"norm_halves/{seed}"), compute("HiFi3", fp32=True), ("weight", "bias")
    yield "first-residual", case(first, [1, 2, 40, 128], residual=True)
    yield "first-wide-bf8", case(first, [1, 1, 32, 160], ttnn.bfloat8_b, config=wide, result=F32)
    yield "second-plain", case(second, [1, 1, 32, 96], 1)
    yield "second-three-chips", case(second, [1, 2, 40, 96], 3, vectors=both)
    yield "second-wide", case(second, [1, 1, 32, 64], 4, stats=F32, vectors=both, layout=TILE, config=wide)
    yield "second-bf8-bias-alone", case(second, [1, 1, 32, 64], 2, ttnn.bfloat8_b, vectors=["bias"])
