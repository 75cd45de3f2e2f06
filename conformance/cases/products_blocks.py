"""Products of block floats that lie below 1, where it shows that the padding's ones share their exponents."""

from functools import partial

import ttnn

from cases import sample
from cases.builders import BF8, TILE

MESH, FABRIC, VALUES = (1, 1), None, True


def one(mesh, key, op, shape, dim, size):
    x = ttnn.from_torch(size * (1 + 0.1 * sample(key, shape)), dtype=BF8, layout=TILE, device=mesh)
    return {"out": ttnn.prod(x, dim, True) if op == "prod" else ttnn.cumprod(x, dim)}


CASES = {
    **{f"prod-{dim}": dict(op="prod", shape=(3, 4, 9, 20), dim=dim, size=0.7) for dim in range(4)},
    **{f"prod-short-{dim}": dict(op="prod", shape=(2, 2, 3, 2), dim=dim, size=0.4) for dim in (2, 3, None)},
    "prod-tall": dict(op="prod", shape=(2, 2, 37, 3), dim=3, size=0.4),
    "prod-rank-2": dict(op="prod", shape=(20, 3), dim=1, size=0.4),
    "prod-whole-blocks": dict(op="prod", shape=(2, 2, 5, 16), dim=3, size=0.9),
    "prod-whole-tiles": dict(op="prod", shape=(2, 2, 5, 32), dim=3, size=0.95),
    **{f"prod-rank-5-{dim}": dict(op="prod", shape=(2, 2, 3, 5, 3), dim=dim, size=0.4) for dim in (0, 2)},
    # TTNN accepts these, and returns garbage.
    **{f"unsafe-prod-rank-5-{dim}": dict(op="prod", shape=(2, 2, 3, 5, 3), dim=dim, size=0.4) for dim in (3, 4)},
    **{f"cumprod-{dim}": dict(op="cumprod", shape=(3, 5, 4), dim=dim, size=0.7) for dim in (0, 2)},
}


def cases(seed):
    for name, options in CASES.items():
        yield name, partial(one, key=f"{seed}/{name}", **options)
