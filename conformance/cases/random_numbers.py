"""The ops that draw from the chip's generators.

The simulator runs only `dropout`. The others need a mode of SFPSHFT2 that it lacks, so here are only their refusals.
"""

import zlib
from functools import partial

import ttnn

from cases import sample
from cases.builders import BF8, BF16, F32, L1, ROW_MAJOR, TILE

MESH, FABRIC, VALUES = (1, 1), None, True
FEW, MANY = (2, 5, 40), (67, 2, 20)
DTYPES = {"f32": F32, "bf16": BF16, "bf8": BF8}


def programs():
    """Each takes the mesh, a maker of tensors, the dtype and the seed."""
    def randn(shape, **options):
        return lambda mesh, x, dtype, seed: ttnn.randn(shape, mesh, dtype=dtype, seed=seed, **options)

    def dropout(shape, layout=TILE, **options):
        return lambda mesh, x, dtype, seed: ttnn.experimental.dropout(x(shape, layout), 0.3, 1 / 0.7, seed, **options)

    def bernoulli(shape, layout=TILE, **options):
        return lambda mesh, x, dtype, seed: ttnn.bernoulli(x(shape, layout, "uniform"), seed, **options)

    def uniform(shape, low, high, layout=TILE):
        return lambda mesh, x, dtype, seed: ttnn.uniform(x(shape, layout), low, high, seed)

    yield "dropout", "f32 bf16 bf8", dropout(FEW)
    yield "dropout-many", "bf16", dropout(MANY, use_per_device_seed=False, memory_config=L1)
    yield "dropout-rows", "bf16", dropout(FEW, ROW_MAJOR)
    yield "uniform", "bf8", uniform(FEW, -0.3, 7.7)
    yield "uniform-rows", "bf16", uniform(FEW, 0.0, 1.0, ROW_MAJOR)
    yield "uniform-backwards", "bf16", uniform(FEW, 1.0, 0.0)
    yield "bernoulli", "bf8", bernoulli(FEW)
    yield "bernoulli-rows", "bf16", bernoulli(FEW, ROW_MAJOR)
    yield "randn", "bf8", randn(FEW)


def run(program, key, dtype, mesh):
    def x(shape, layout, kind="normal"):
        return ttnn.to_device(ttnn.from_torch(sample(key, shape, kind), dtype, layout=layout), mesh)

    return {"out": program(mesh, x, dtype, zlib.crc32(key.encode()) % 10**9 + 1)}


def cases(seed):
    for name, kinds, program in programs():
        for kind in kinds.split():
            yield f"{name}-{kind}", partial(run, program, f"{seed}/{name}/{kind}", DTYPES[kind])
