"""Extremes of block floats over several dims, where a stage's padding shares the next one's exponents."""

from functools import partial

import ttnn

from cases import sample
from cases.builders import BF8, TILE

MESH, FABRIC, VALUES = (1, 1), None, True
SHAPE = 3, 16, 32, 64


def one(mesh, key, op, dim, positive):
    """Rows differ in size, so that it shows which of them share an exponent."""
    data = sample(key, SHAPE)
    data = (data.abs() + 4 if positive else data) * 2 ** sample(f"{key}/rows", (*SHAPE[:-1], 1))
    x = ttnn.from_torch(data, dtype=BF8, layout=TILE, device=mesh)
    return {"out": getattr(ttnn, op)(x, dim=dim, keepdim=True)}


def cases(seed):
    for op in ("min", "max"):
        for dim in ([0, 3], [1, 3], [2, 3], [0, 1, 3], [0, 2, 3], [0, 2]):
            for positive in (False, True):
                name = f"{op}-{''.join(map(str, dim))}{'-positive' * positive}"
                yield name, partial(one, key=f"{seed}/{name}", op=op, dim=dim, positive=positive)
