"""Rolls, broadcasts, writes into slices, fills by index, and the other moves that `movement` leaves out.

A case's name ends in its input's dtype. `-odd` inputs hold denormals, infinities and NaN. Some cases are refusals.
TTNN's `nonzero` takes the exponents of bfloat8_b for values.
"""

from functools import partial

import torch
import ttnn

from cases import sample
from cases.builders import BF4, BF8, BF16, DRAM, F32, L1, ROW_MAJOR, TILE, sharded
from cases.movement import Inputs, blocks

MESH, FABRIC, VALUES = (1, 1), None, True
I32, U32, U16 = ttnn.int32, ttnn.uint32, ttnn.uint16
DTYPES = {"f32": F32, "bf16": BF16, "bf8": BF8, "bf4": BF4, "i32": I32, "u32": U32, "u16": U16}
WHOLE, RAGGED, SMALL = (1, 1, 32, 64), (1, 2, 20, 40), (2, 3, 4, 16)
ROUNDS_UP = 1.00585  # to 1.0078125 in bfloat16, and is chopped to 1


class More(Inputs):
    def data(self, shape, source=torch.float32):
        data = super().data(shape, source)
        return (data.abs() * 100).to(torch.int32) if self.dtype in (I32, U32, U16) else data

    def below(self, shape, end, dtype=U32, layout=ROW_MAJOR):
        self.count += 1
        return self.listed((sample(f"{self.key}/{self.count}", shape, "uniform") * end).int(), dtype, layout)

    def listed(self, numbers, dtype=U32, layout=ROW_MAJOR):
        return ttnn.to_device(ttnn.from_torch(torch.as_tensor(numbers).int(), dtype, layout=layout), self.mesh)


def broadcasts():
    def to(x, shape, wanted, layout=TILE, **options):
        return ttnn.experimental.broadcast_to(x(shape, layout), ttnn.Shape(wanted), **options)

    every = "bf16-odd f32-odd bf8 i32"
    yield "broadcast-batch", every + " bf4", lambda x: to(x, (1, 20, 40), (2, 1, 20, 40))
    yield "broadcast-row", every + " bf4 u16", lambda x: to(x, (2, 1, 200), (2, 3, 200))
    yield "broadcast-column", every + " bf4", lambda x: to(x, (200, 1), (200, 3), memory_config=L1)
    yield "broadcast-scalar", "bf16 f32 bf8", lambda x: to(x, (3, 1, 1), (3, 5, 7))
    yield "broadcast-column-padding", "bf16", lambda x: blocks(ttnn.transpose(to(x, (1, 40), (5, 40)), 0, 1))
    yield "broadcast-into", "bf16", lambda x: to(x, (1, 40), (5, 40), output=x((5, 40), memory=L1))
    yield "broadcast-vector", "bf16", lambda x: to(x, (40,), (5, 40))
    yield "broadcast-vector-to-vector", "bf16", lambda x: to(x, (1,), (40,))
    yield "broadcast-rows", "bf16", lambda x: to(x, (1, 40), (5, 40), ROW_MAJOR)
    yield "broadcast-five-dims", "bf16", lambda x: to(x, (1, 40), (2, 1, 1, 5, 40))
    yield "broadcast-mismatch", "bf16", lambda x: to(x, (2, 40), (4, 40))
    yield "broadcast-sharded", "bf16", lambda x: to(x, (1, 32), (32, 32), memory_config=sharded("HEIGHT", (1, 1), (32, 32)))


def rolls():
    tall = sharded("HEIGHT", (2, 1), (32, 64))
    yield "roll-columns", "bf16-odd f32 bf8 i32", lambda x: ttnn.roll(x(RAGGED), 3, -1)
    yield "roll-tiles", "bf16-odd bf8 bf4", lambda x: ttnn.roll(x(WHOLE), -32, 3, memory_config=L1)
    yield "roll-several", "bf16-odd", lambda x: ttnn.roll(x.rows(SMALL), [1, -5, 7], [0, 3, 2])
    yield "roll-flat", "bf16", lambda x: ttnn.roll(x((3, 5, 7)), 11)
    yield "roll-nothing", "bf16", lambda x: ttnn.roll(x(RAGGED, memory=L1), 40, 3)
    yield "roll-shards", "bf16-odd bf8", lambda x: ttnn.roll(x((1, 1, 64, 64), memory=tall), 32, 2)
    yield "roll-shards-mid-tile", "bf16-odd bf8", lambda x: ttnn.roll(x((1, 1, 64, 64), memory=tall), [5], [3])
    yield "roll-sharded-rows", "bf16-odd", lambda x: ttnn.roll(x((1, 1, 64, 64), ROW_MAJOR, tall), 5, 3)
    yield "roll-shards-flat", "bf16", lambda x: ttnn.roll(x((1, 1, 64, 64), memory=tall), 5)
    yield "roll-lengths", "bf16", lambda x: ttnn.roll(x(RAGGED), [1, 2], [0])


def written(x, into, start, end, step=(1, 1, 1, 1)):
    return {"out": ttnn.experimental.slice_write(x, into, start, end, list(step)), "into": into}


def slices():
    def part(x, start, end, memory):
        return ttnn.experimental.padded_slice(x, start, end, memory_config=memory)

    tall = sharded("HEIGHT", (2, 1), (32, 32))
    box = [1, 0, 1, 0], [2, 3, 3, 16]
    yield "write-rows", "bf16-odd f32 i32", lambda x: written(x.rows((1, 3, 2, 16)), x.rows(SMALL), *box)
    yield "write-steps", "bf16", lambda x: written(x.rows((2, 2, 2, 4)), x.rows(SMALL), [0, 0, 1, 3], [2, 3, 4, 14], [1, 2, 2, 3])
    yield "write-columns", "bf16", lambda x: written(x.rows((3, 30)), x.rows((5, 70)), [1, 17], [4, 47], [1, 1])
    yield "write-tiles", "bf16-odd", lambda x: written(x((1, 3, 2, 16)), x(SMALL), *box)
    yield "write-rows-in-tiles", "bf16", lambda x: written(x.rows((1, 3, 2, 16)), x(SMALL), *box)
    flat = [0, 2, 0, 0], [1, 4, 32, 32]
    yield "write-sharded-rows", "bf16", lambda x: written(x((1, 1, 64, 32), ROW_MAJOR, tall), x.rows((1, 4, 32, 32)), *flat)
    yield "write-sharded-tiles", "bf16-odd bf8", lambda x: written(x((1, 1, 64, 32), TILE, tall), x((1, 4, 32, 32)), *flat)
    yield "write-other-size", "bf16", lambda x: written(x.rows((1, 3, 3, 16)), x.rows(SMALL), *box)
    yield "write-beyond", "bf16", lambda x: written(x.rows((1, 3, 2, 16)), x.rows(SMALL), [1, 0, 3, 0], [2, 3, 5, 16])
    yield "write-into-shards", "bf16", lambda x: written(x.rows((1, 1, 2, 32)), x((1, 1, 64, 32), ROW_MAJOR, tall), [0] * 4, [1, 1, 2, 32])
    yield "padded-rows", "bf16-odd f32", lambda x: part(x.rows((2, 6, 8, 32)), [0, 1, 0, 0], [2, 5, 8, 32], tall)
    yield "padded-wider", "bf16", lambda x: part(x.rows((2, 6, 8, 16)), [0, 1, 0, 0], [2, 5, 8, 16], tall)
    yield "padded-tiles", "bf16-odd bf8", lambda x: part(x((1, 2, 64, 32)), [0, 0, 7, 0], [1, 2, 39, 32], tall)
    yield "padded-blocks", "bf16", lambda x: part(x.rows((2, 6, 8, 64)), [0, 1, 0, 0], [2, 5, 8, 64], sharded("BLOCK", (2, 2), (32, 32)))
    yield "padded-whole", "bf16", lambda x: part(x.rows((2, 4, 8, 32)), [0, 0, 0, 0], [2, 4, 8, 32], tall)
    yield "padded-interleaved", "bf16", lambda x: part(x.rows(SMALL), [0, 1, 0, 0], [2, 2, 4, 16], L1)
    yield "narrow-batch", "bf16 bf8", lambda x: ttnn.narrow(x((14, 3, 20)), 0, 12, 2)
    yield "narrow-rows", "f32", lambda x: ttnn.narrow(x.rows((1, 30, 8)), -2, -18, 5)
    yield "narrow-between-banks", "bf16", lambda x: ttnn.narrow(x((14, 3, 20)), 0, 3, 2)
    yield "narrow-inner", "bf16", lambda x: ttnn.narrow(x((2, 4, 3, 20)), 1, 0, 2)
    yield "narrow-l1", "bf16", lambda x: ttnn.narrow(x((14, 3, 20), memory=L1), 0, 0, 2)
    yield "narrow-shards", "bf16", lambda x: ttnn.narrow(x((1, 1, 64, 32), memory=tall), 2, 32, 32)
    yield "narrow-in-shards", "bf16", lambda x: ttnn.narrow(x((2, 32, 32), ROW_MAJOR, tall), 1, 8, 4)
    yield "narrow-block-columns", "bf16", lambda x: ttnn.narrow(x((64, 64), memory=sharded("BLOCK", (2, 2), (32, 32))), 1, 32, 32)
    yield "narrow-across-shards", "bf16", lambda x: ttnn.narrow(x((64, 32), ROW_MAJOR, tall), 0, 30, 4)


def found(x, **options):
    """What follows the count, and the last index, is whatever L1 held."""
    count, indices = ttnn.nonzero(x, **options)
    number = int(ttnn.to_torch(count).flatten()[0])
    shapes = [[list(each.shape), each.dtype.name, each.layout.name, each.memory_config().buffer_type.name] for each in (count, indices)]
    return {"specs": shapes, "count": number, "indices": ttnn.to_torch(indices).flatten()[: 4 * number].tolist()}


def by_index():
    yield "nonzero-rows", "bf16-odd f32 i32", lambda x: found(x.rows((2, 2, 3, 5)))
    yield "nonzero-tiles", "bf16", lambda x: found(x((1, 1, 2, 40), memory=L1), memory_config=L1)
    yield "unsafe-nonzero-blocks", "bf8", lambda x: found(x((1, 1, 2, 5)))
    yield "nonzero-matrix", "bf16", lambda x: found(x.rows((3, 5)))
    yield "nonzero-large", "bf16", lambda x: found(x.rows((1, 1, 256, 256)))
    for name in ("index_fill", "index_fill_new"):
        def fill(x, dim, value, index=None, shape=SMALL, layout=ROW_MAJOR, name=name, **options):
            return getattr(ttnn, name)(x(shape, layout), dim, index or x.listed([2, 0, 2]), value, **options)

        yield f"{name}-columns", "bf16-odd f32", lambda x, fill=fill: fill(x, 3, ROUNDS_UP)
        yield f"{name}-batch", "i32 u32 bf16", lambda x, fill=fill: fill(x, 1, -7, memory_config=L1)
        yield f"{name}-float", "i32", lambda x, fill=fill: fill(x, 1, 2.5)
        yield f"{name}-tiles", "bf16", lambda x, fill=fill: fill(x, 1, 2.5, layout=TILE)
        yield f"{name}-negative-dim", "bf16", lambda x, fill=fill: fill(x, -1, 2.5)
        yield f"{name}-signed-index", "bf16", lambda x, fill=fill: fill(x, 1, 2.5, x.listed([1], I32))
        yield f"{name}-beyond", "bf16", lambda x, fill=fill: fill(x, 2, 2.5, x.listed([1, 9]))
        yield f"{name}-sharded", "bf16", lambda x, fill=fill: fill(x, 2, 2.5, memory_config=sharded("HEIGHT", (2, 1), (12, 16)))
    yield "indexed-rows", "bf16-odd f32", lambda x: ttnn.indexed_fill(x.listed([[[[3, 0, 3]]]]), x.rows((5, 2, 3, 16)), x.rows((3, 2, 3, 16)))
    yield "indexed-tiles", "bf16 bf8", lambda x: ttnn.indexed_fill(x.listed([2, 7], I32), x((2, 3, 5, 40)), x((2, 2, 5, 40)), dim=1)
    yield "indexed-columns", "bf16-odd", lambda x: ttnn.indexed_fill(x.listed([9, 4]), x.rows(SMALL), x.rows((2, 3, 4, 2)), dim=-1)
    yield "indexed-rows-of-tiles", "bf16", lambda x: ttnn.indexed_fill(x.listed([3]), x(SMALL), x((2, 3, 1, 16)), dim=2, memory_config=L1)
    yield "indexed-count", "bf16", lambda x: ttnn.indexed_fill(x.listed([1]), x.rows(SMALL), x.rows(SMALL))
    yield "indexed-three-dims", "bf16", lambda x: ttnn.indexed_fill(x.listed([1]), x.rows((3, 2, 16)), x.rows((1, 2, 16)))
    yield "tosa-gather", "bf16-odd f32", lambda x: ttnn.tosa_gather(x((2, 9, 20)), x.below((2, 5), 9, layout=TILE))
    yield "tosa-gather-ranks", "bf16", lambda x: ttnn.tosa_gather(x(SMALL), x.below((2, 5), 3, layout=TILE))
    yield "tosa-scatter", "bf16-odd f32", lambda x: ttnn.tosa_scatter(x((2, 9, 20)), x.below((2, 5), 9), x((2, 5, 20)))
    yield "tosa-scatter-rows", "bf16", lambda x: ttnn.tosa_scatter(x.rows((2, 9, 20)), x.below((2, 5), 9, I32), x.rows((2, 5, 20)))
    yield "tosa-scatter-sizes", "bf16", lambda x: ttnn.tosa_scatter(x((2, 9, 20)), x.below((2, 5), 9), x((2, 4, 20)))
    isin = ttnn.experimental.isin
    yield "isin", "i32 u32 u16", lambda x: isin(x.below((3, 20), 30, x.dtype), x.below((2, 5), 30, x.dtype))
    yield "isin-inverted-tiles", "i32", lambda x: isin(x.below((3, 20), 30, I32, TILE), x.below((7,), 30, I32), invert=True)
    yield "isin-floats", "bf16 f32", lambda x: isin(x.rows((40,)), x.rows((30,)))
    yield "isin-mixed", "i32", lambda x: isin(x.below((20,), 30, I32), x.below((7,), 30, U32))


def copies():
    yield "assign", "bf16-odd f32", lambda x: ttnn.assign(x(RAGGED), memory_config=L1)
    yield "assign-dtype", "f32 bf16", lambda x: ttnn.assign(x(RAGGED), memory_config=DRAM, dtype=BF8)
    yield "assign-into", "f32", lambda x: ttnn.assign(x(RAGGED), x(RAGGED, memory=L1, dtype=BF16))
    yield "assign-output", "bf16", lambda x: ttnn.assign(x.rows(SMALL), memory_config=DRAM, output_tensor=x.rows(SMALL))
    yield "assign-rows-dtype", "bf16", lambda x: ttnn.assign(x.rows(SMALL), memory_config=DRAM, dtype=F32)
    turned = ttnn.experimental.transpose_rm
    yield "transpose-rm", "bf16-odd f32-odd i32", lambda x: turned(x((1, 32, 64), ROW_MAJOR, L1))
    yield "transpose-rm-ragged", "bf16", lambda x: turned(x.rows(RAGGED))
    yield "transpose-rm-tiles", "bf16", lambda x: turned(x(WHOLE))


def fills():
    def full(x, value, shape=(3, 40), **options):
        return ttnn.moreh_full(list(shape), value, x.mesh, **{"dtype": x.dtype} | options)

    yield "full", "bf16 f32 i32 u32 bf8", lambda x: full(x, ROUNDS_UP)
    yield "full-integer", "bf16 f32 i32", lambda x: full(x, -259, layout=ROW_MAJOR, memory_config=L1)
    yield "full-large-integer", "i32", lambda x: full(x, 2**24 + 1)
    yield "full-defaults", "bf16", lambda x: ttnn.moreh_full([3, 40], 2.0, x.mesh)
    yield "full-padding", "bf16", lambda x: ttnn.reshape(full(x, 3.0), ttnn.Shape([32, 40]))
    yield "full-padding-shown", "bf16", lambda x: ttnn.reshape(full(x, 3.0, (3, 32)), ttnn.Shape([32, 32]))
    yield "full-vector", "bf16", lambda x: full(x, 1.0, [40])
    yield "full-like", "bf16 f32 i32 u32 bf8", lambda x: ttnn.moreh_full_like(x((3, 40), memory=L1), ROUNDS_UP)
    yield "full-like-other", "bf16", lambda x: ttnn.moreh_full_like(x((3, 40)), 5, I32, ROW_MAJOR, L1)
    yield "full-like-rows", "bf16", lambda x: ttnn.moreh_full_like(x.rows((3, 40)), 5, F32)
    yield "full-like-vector", "bf16", lambda x: ttnn.moreh_full_like(x.rows((40,)), 5)
    numbers = [ROUNDS_UP, -2.5, 3.0, 259.0, 1e-3, 7.0]
    yield "buffer", "bf16 f32 bf8 i32", lambda x: ttnn.from_buffer(numbers, [2, 3], x.dtype, x.mesh)
    yield "buffer-integers", "bf16 i32 u32 u16", lambda x: ttnn.from_buffer([1, 2, 3, 259], [2, 2], x.dtype, x.mesh, TILE, L1)
    yield "buffer-short", "f32", lambda x: ttnn.from_buffer(numbers, [2, 4], F32, x.mesh)


def run(program, key, dtype, odd, mesh):
    result = program(More(mesh, key, dtype, odd))
    return result if isinstance(result, dict) else {"out": result}


def cases(seed):
    for family in (broadcasts, rolls, slices, by_index, copies, fills):
        for name, kinds, program in family():
            for kind in kinds.split():
                dtype, _, odd = kind.partition("-")
                yield f"{name}-{kind}", partial(run, program, f"{seed}/{name}/{kind}", DTYPES[dtype], bool(odd))
