"""Seeded calls that take a back end through every primitive, on hard words. Each returns the arrays that it wrote.

`python tests/primitive_cases.py BACKEND [--seeds N]` prints how many bytes of each differ from the reference's.
"""

import argparse
from functools import cache, partial
from itertools import product

import numpy as np
import torch

from meshtwin import backends
from meshtwin.backends.formats import PANEL, Format, Geometry, as_torch
from meshtwin.backends.program import ROWS_PER_STEP, Access, Accumulation, Affine, Pass, Primitive, Program, Step
from meshtwin.backends.protocol import NONE, MatmulFormats, MatmulPlan, Rounding, Slices
from meshtwin.backends.reference import Reference

LANE, PANEL_NUMBER, ROW, OUTER, INNER = range(5)  # variables
SIGN = 1 << 31
MAGNITUDES = [0, 1, 31, 32, 0x7FFFFF, 0x800000, 0x3F000000, 0x3F800000, 0x3FFFFFFF, 0x4F000000, 0x7F7FFFFF]
SPECIALS = [sign | each for each in [*MAGNITUDES, 0x7F800000, 0x7F800001, 0x7FFFFFFF] for sign in (0, SIGN)]
REGISTERS = [Accumulation(1, *register) for register in [(False, False), (True, False), (True, True)]]
FIDELITIES = [each._replace(fidelity_phases=fidelity_phases) for fidelity_phases in (1, 2, 3, 4) for each in REGISTERS]


def words(rng, *shape):
    """By rows: exponents close or far apart, in the middle or at either end; short significands, which tie; zeros."""
    by_row = partial(rng.choice, size=(*shape[-2:-1], 1))
    centre, spread = by_row([127] * 6 + [1, 12, 64, 150, 190, 254]), by_row([0, 1, 1, 3, 6, 14, 30, 255])
    exponent = np.clip(centre + rng.integers(-spread, spread + 1, shape), 0, 255)
    fraction = rng.integers(1 << 23, size=shape) & -(1 << by_row([0, 0, 0, 11, 13, 15, 16, 20, 23]))
    fraction ^= np.where(rng.random(shape) < by_row([0, 0, 0, 0.5]), 0x7FFFFF, 0)  # ones, which carry
    bits = rng.integers(2, size=shape) * by_row([0, SIGN, SIGN]) | exponent << 23 | fraction
    bits *= rng.random(shape) >= by_row([0, 0, 0, 0.3, 0.9])
    return np.where(rng.random(shape) < by_row([0, 0, 0, 0.1]), rng.choice(SPECIALS, shape), bits).astype(np.uint32)


def at(offset=0, lane=0, panel=0, row=0, outer=0, inner=0):
    return Affine(offset, tuple(term for term in enumerate((lane, panel, row, outer, inner)) if term[1]))


ROWS, COLUMNS = at(row=1), at(lane=1, panel=PANEL)


class Steps(list):
    def add(self, primitive, *operands, detail=None):
        self.append(Step(primitive, operands, detail))
        return len(self) - 1

    def load(self, array, entry, format=Format.INTEGER, row=ROWS, column=COLUMNS, pitch=0):
        return self.add(Primitive.LOAD, detail=Access(array, format, entry, row, column, pitch))

    def store(self, x, array, entry, format=Format.INTEGER, row=ROWS, column=COLUMNS):
        self.add(Primitive.STORE, x, detail=Access(array, format, entry, row, column))

    def over(self, panels, rows):
        return Pass((PANEL, panels, rows), tuple(self))

    def program(self, panels, rows, *tables):
        return Program((self.over(panels, rows),), (), tables)


def table(*rows):
    return np.array(rows, np.int32)


def placed(backend, array):
    return array.copy() if backend.device.type == "cpu" else torch.from_numpy(array).to(backend.device)


def blank(backend, slots, panels, rows, format=Format.INTEGER):
    """Filled with a byte that shows what was left alone."""
    return placed(backend, np.full(Geometry(panels, rows, format).shape(slots), 0x55, np.uint8))


def packed(backend, bits, format=Format.INTEGER):
    """From `[slot, row, column]`."""
    slots, rows, columns = bits.shape
    reference, source = backends.load("reference"), torch.from_numpy(bits.view(np.int32))[None, :, None]
    source = source if format is Format.INTEGER else source.view(torch.float32)
    out = reference.empty(slots, Geometry.of((rows, columns), format))
    reference.encode(out, format, source, np.arange(slots, dtype=np.int32), Rounding.HOST, 0.0)
    return placed(backend, out)


# How many operands each takes, and its details.
ARITHMETIC = {
    **dict.fromkeys([Primitive.AND, Primitive.OR, Primitive.XOR], (2, [None])),
    **dict.fromkeys([Primitive.ADD, Primitive.SUBTRACT, Primitive.MULTIPLY], (2, [None])),
    **dict.fromkeys([Primitive.SHIFT_LEFT, Primitive.SHIFT_RIGHT], (2, [None])),
    **dict.fromkeys([Primitive.MINIMUM, Primitive.MAXIMUM, Primitive.LESS, Primitive.EQUAL], (2, [None])),
    Primitive.SELECT: (3, [None]),
    Primitive.SWAP: (1, [1, 2, 4, 8, 16]),
    Primitive.LOOK_UP: (1, [0, 1, 2]),
    Primitive.MAD: (3, [False, True]),
    Primitive.TO_FLOAT: (1, [None]),
    Primitive.TO_INTEGER: (1, [None]),
    Primitive.ROUND: (1, [7, 8, 11, 24]),
    Primitive.SHARE: (1, [each for each in Format if each.block_bits]),
    Primitive.FADD: (2, REGISTERS[:2]),
    Primitive.ACCUMULATE: (3, REGISTERS),
    Primitive.FMUL: (2, [each for each in FIDELITIES if not each.accumulator_bug]),
    Primitive.ROW_SUM: (3, FIDELITIES),
    Primitive.COLUMN_SUM: (2 + ROWS_PER_STEP, FIDELITIES),
}
# Which operand is added to what, so that it can be made to cancel.
SUMS = {
    Primitive.MAD: (2, lambda x: x[0] * x[1]),
    Primitive.FADD: (1, lambda x: x[0]),
    Primitive.ACCUMULATE: (0, lambda x: x[1] + x[2]),
    Primitive.ROW_SUM: (0, lambda x: x[1, :, :1] * x[2].sum(-1, keepdims=True)),
    Primitive.COLUMN_SUM: (0, lambda x: x[1] * x[2:].sum(0)),
}


def operands_of(primitive, rng):
    count, _ = ARITHMETIC[primitive]
    x = words(rng, count, 256 if primitive is Primitive.COLUMN_SUM else 2048, PANEL)
    if primitive in SUMS:
        addend, rest = SUMS[primitive]
        with np.errstate(all="ignore"):
            opposite = (-rest(x[:, ::3].view(np.float32))).view(np.int32)
        x[addend, ::3] = opposite + rng.integers(-2, 3, opposite.shape) * rng.choice([1, 1, 1 << 13], opposite.shape)
    if primitive is Primitive.MAD:  # products of exactly 25 places, in sums that carry twice
        x[:, 1::16] = 0x3FC00000 | rng.integers(1 << 22, size=x[:, 1::16].shape) & [[[-1 << 10]], [[-1 << 11]], [[-1]]]
        # A vector takes a shortcut only if all of its lanes can. These rows have one sum each, of a smaller addend.
        rows = 0x3F800000 | rng.integers(1 << 23, size=(3, 2048, 1)) | rng.integers(2, size=(3, 2048, 1)) << 31
        rows[2] -= rng.integers(-2, 6, (2048, 1)) << 23
        x = np.concatenate([x, rows.astype(np.uint32).repeat(PANEL, 2)], 1)
        # Sums below the normal numbers, whose significands are all ones or nearly.
        tiny = words(rng, 3, 512, PANEL) & SIGN | np.array([0x1FFFFFFF, 0x1F800000, 0x800000], np.uint32)[:, None, None]
        tiny += (rng.integers(-2, 4, tiny.shape) + (rng.integers(3, size=tiny.shape) << 23)).astype(np.uint32)
        tiny[2, ::2] &= SIGN
        tiny[0, 1::4], tiny[1, 1::4] = 0x3F800000, tiny[2, 3::4]
        # Again one sum in each row, in which a product of about 24 bits, of any size, cancels more or less.
        exponents = np.stack([rng.choice([31, 34, 40, 63, 64, 127, 250, 253], 2048), np.full(2048, 127)])
        cut = rng.integers(6, 18, (2, 2048))
        factors = (exponents << 23 | rng.integers(1 << 23, size=(2, 2048)) >> cut << cut).astype(np.uint32)
        opposite = (-factors.view(np.float32).prod(0)).view(np.uint32)
        addends = opposite + (rng.integers(-1 << 25, 1 << 25, 2048) >> rng.integers(26, size=2048))
        short = np.stack([*factors, addends.astype(np.uint32)])[..., None].repeat(PANEL, 2)
        # Sums that only seem to be such: one carries twice, and one's product has a denormal remainder.
        seeming = np.array([[0x64F31000, 0x1BE4C0AA], [0x40FFE000, 0xB442ABDD], [0x648FA079, 0x10ADF99C]], np.uint32)
        x = np.concatenate([x, tiny, short, seeming[..., None].repeat(PANEL, 2)], 1)
    if primitive is Primitive.FMUL:  # one product in each row, with exponents on both sides of the shortcut's limits
        first = rng.choice([1, 10, 15, 16, 17, 127, 127, 127, 254, 255], 4096)
        nominal = rng.choice([0, 12, 19, 25, 26, 27, 28, 127, 127, 127, 249, 250, 251, 253, 254], 4096)
        exponents = rng.permuted([first, np.clip(nominal + 127 - first, 0, 255)], axis=0)
        rows = exponents << 23 | rng.integers(1 << 32, size=(2, 4096)) & (SIGN | 0x7FFFFF)
        x = np.concatenate([x, rows.astype(np.uint32)[..., None].repeat(PANEL, 2)], 1)
    if count <= 3:  # every combination of special words
        every = np.array(list(product(SPECIALS, repeat=count)), np.uint32).T
        x = np.concatenate([x, np.pad(every, [(0, 0), (0, -every.shape[1] % PANEL)]).reshape(count, -1, PANEL)], 1)
    return x


def look_up_tables(rng):
    return [rng.integers(1 << 32, size=size, dtype=np.uint32) for size in (1, 64, 1 << 16)]


def arithmetic(primitive, backend, rng):
    x, details, steps = operands_of(primitive, rng), ARITHMETIC[primitive][1], Steps()
    count, rows, _ = x.shape
    operands = [steps.load(1, None, row=at(each * rows, row=1)) for each in range(count)]
    for number, detail in enumerate(details):
        steps.store(steps.add(primitive, *operands, detail=detail), 0, None, row=at(number * rows, row=1))
    program = steps.program(1, rows, *look_up_tables(rng))
    out = blank(backend, 1, 1, len(details) * rows)
    backend.run(program, [out, packed(backend, x.reshape(1, -1, PANEL))], table([]))
    return [out]


def together(backend, rng):
    """All in one pass, on two operands of which one is the same in every lane."""
    x, out, steps = packed(backend, words(rng, 1, 64, PANEL)), blank(backend, 1, 1, 64), Steps()
    a, b = steps.load(1, None), steps.load(1, None, column=at(3))
    total = a
    for primitive, (count, details) in ARITHMETIC.items():
        result = steps.add(primitive, *([a, b, total] * count)[:count], detail=details[-1])
        total = steps.add(Primitive.ADD, total, result)
    steps.store(total, 0, None)
    backend.run(steps.program(1, 64, *look_up_tables(rng)), [out, x], table([]))
    return [out]


LOADS = {
    "aligned": {},
    "shifted": {"row": at(3, row=1), "column": COLUMNS.plus(5)},
    "a panel on": {"column": COLUMNS.plus(PANEL)},
    "every other": {"row": at(row=2), "column": COLUMNS.times(2)},
    "backwards": {"row": at(36, row=-1), "column": COLUMNS.times(-1).plus(70)},
    "one column": {"column": at(49)},
    "one row": {"row": at(7)},
    "one value": {"row": at(36), "column": at(95)},
    "transposed": {"row": COLUMNS, "column": ROWS},
    "diagonal": {"row": at(lane=1, row=1)},
    "pitch": {"row": at(), "column": at(-9, lane=1, panel=PANEL, row=50), "pitch": 70},
    "pitch of one": {"row": at(1), "column": COLUMNS, "pitch": 1},
    "one value by pitch": {"row": at(5), "column": at(-75), "pitch": 70},
    "before": {"row": at(-2, row=1), "column": COLUMNS.plus(-40)},
    "after": {"row": at(20, row=1), "column": COLUMNS.plus(2 * PANEL)},
    "beyond 32 bits": {"row": at(row=1 << 32), "column": at(lane=1, panel=1 << 37)},
}


def loads(format, backend, rng):
    """From within a larger array, which must not show."""
    x, steps = packed(backend, words(rng, 3, 2 * 41, 5 * PANEL), format)[:, 1:4, 2:76:2], Steps()
    for number, kind in enumerate(LOADS.values()):
        steps.store(steps.load(1, at(1), format, **kind), 0, at(), row=at(number * 35, row=1))
    out = blank(backend, 3, 2, len(LOADS) * 35)
    backend.run(steps.program(2, 35), [out, x], table([1, 2], [2, NONE], [0, 0]))
    return [out]


def stores(format, backend, rng):
    """Unrounded words: inside a window of a larger array, over its edges, and in place."""
    x, out = packed(backend, words(rng, 2, 70, 4 * PANEL)), blank(backend, 5, 4, 64, format)
    both, steps = packed(backend, words(rng, 3, 70, 4 * PANEL), format), Steps()
    value = steps.load(1, at())
    steps.store(value, 0, at(1), format)
    steps.store(value, 0, at(2), format, at(-3, row=1), COLUMNS.plus(-PANEL))
    steps.store(steps.add(Primitive.XOR, steps.load(2, None, format), value), 2, None, format)
    backend.run(steps.program(4, 70), [out[:, 1:3, 2:62], x, both], table([1, 3, NONE], [0, 0, 2]))
    return [out, both]


def offsets(rng, low, high, *shape):
    """Among them the most distant."""
    near = rng.integers(low, high, shape)
    return np.where(rng.random(shape) < 0.05, rng.choice([-SIGN, SIGN - 1], shape), near).astype(np.int32)


def indexed_loads(format, backend, rng):
    """Rows and columns of each lane's own, and one row for a whole segment."""
    x, steps = packed(backend, words(rng, 2, 41, 3 * PANEL), format), Steps()
    where = packed(backend, offsets(rng, -40, 70, 1, 35, 2 * PANEL).view(np.uint32))
    own, other, one = (steps.load(2, at(1), column=each) for each in (COLUMNS, COLUMNS.times(-1).plus(63), at()))
    for number, further in enumerate([(own, other), (one, steps.add(Primitive.CONSTANT, detail=0)), (one, one)]):
        value = steps.add(Primitive.LOAD, *further, detail=Access(1, format, at(), ROWS, COLUMNS))
        steps.store(value, 0, None, row=at(number * 35, row=1))
    out = blank(backend, 3, 2, 3 * 35)
    backend.run(steps.program(2, 35), [out, x, where], table([1, 0], [NONE, 0], [0, 0]))
    return [out]


def indexed_stores(format, backend, rng):
    """No two points reach the same place, and some reach none."""
    rows = np.stack([rng.permutation(70)[:20] - 5 - np.arange(20) for _ in range(2 * PANEL)], 1).astype(np.int32)
    x, out, steps = packed(backend, words(rng, 1, 20, 2 * PANEL)), blank(backend, 1, 2, 60, format), Steps()
    steps.add(Primitive.STORE, steps.load(1, None), steps.load(2, None), detail=Access(0, format, None, ROWS, COLUMNS))
    backend.run(steps.program(2, 20), [out, x, packed(backend, rows[None].view(np.uint32))], table([]))
    return [out]


def conditional(backend, rng):
    """Only the jobs whose word is set."""
    x, out, steps = packed(backend, words(rng, 3, 4, PANEL)), blank(backend, 3, 1, 4), Steps()
    steps.store(steps.load(1, None), 0, None)
    flags = packed(backend, np.array([0, 1 << 20], np.uint32).repeat(PANEL).reshape(2, 1, PANEL))
    backend.run(Program((steps.over(1, 4),), (), (), when=(2, 0)), [out, x, flags], table([0], [1], [NONE]))
    return [out]


def copies(backend, rng):
    out = blank(backend, 4, 2, 9, Format.BF8)
    backend.copy(out, packed(backend, words(rng, 3, 9, 2 * PANEL), Format.BF8), table(2, NONE, 0, 2))
    return [out]


def selections(backend, rng):
    """With many equal keys."""
    keys, outs = packed(backend, offsets(rng, -9, 9, 2, 5, 3 * PANEL).view(np.uint32)), []
    for count in (1, 33, 70):
        outs.append(blank(backend, 2, -(-count // PANEL), 5))
        backend.select(outs[-1], keys, 70, count)
    return outs


def loops(backend, rng):
    """Nested, over slots and rows, with turns that do not commute; and one with no turns."""
    x, out, steps = packed(backend, words(rng, 3, 9, 2 * PANEL), Format.BF16), blank(backend, 2, 2, 5), Steps()
    factor = steps.add(Primitive.CONSTANT, detail=0x9E3779B1)
    outer = steps.add(Primitive.LOOP, factor, detail=(OUTER, 3))
    inner = steps.add(Primitive.LOOP, steps.add(Primitive.SWAP, outer, detail=4), detail=(INNER, 2))
    value = steps.load(1, at(1, outer=1), Format.BF16, at(row=1, inner=3))
    position = steps.add(Primitive.POSITION, detail=at(-7, 1, 1 << 33 | 5, -3, 1 << 31, 11))
    mixed = steps.add(Primitive.ADD, steps.add(Primitive.MULTIPLY, inner, factor), value)
    inner = steps.add(Primitive.END, inner, steps.add(Primitive.XOR, mixed, position))
    outer = steps.add(Primitive.END, outer, steps.add(Primitive.SUBTRACT, inner, outer))
    never = steps.add(Primitive.LOOP, outer, detail=(OUTER, 0))
    steps.store(steps.add(Primitive.END, never, factor), 0, at())
    backend.run(steps.program(2, 5), [out, x], table([1, 2, NONE, 0], [0, 1, 1, 2]))
    return [out]


def scratch(backend, rng):
    """A pass reads across what the one before it stored. The jobs have no entries, and an operand repeats one row."""
    x = as_torch(packed(backend, words(rng, 3, 1, 2 * PANEL))).expand(3, 2, 40, -1)
    out, first, second = blank(backend, 3, 2, 64), Steps(), Steps()
    position = first.add(Primitive.POSITION, detail=at(row=1 << 16))
    first.store(first.add(Primitive.ADD, first.load(1, None), position), 2, None, Format.BF16)
    second.store(second.load(2, None, Format.BF16, COLUMNS, ROWS), 0, None)
    program = Program((first.over(2, 40), second.over(2, 64)), (Geometry(2, 40, Format.BF16),), ())
    backend.run(program, [out, x], table([], [], []))
    return [out]


def nothing(backend, rng):
    """No jobs, and then an operand with no rows."""
    outs, steps = [blank(backend, 1, 1, 3), blank(backend, 1, 1, 3)], Steps()
    steps.store(steps.load(1, at()), 0, at())
    for out, jobs in zip(outs, (table([0])[:0], table([0])), strict=True):
        backend.run(steps.program(1, 3), [out, blank(backend, 1, 1, 0)], jobs)
    return outs


def activation(backend, rng, fast=False):
    """In a matmul of small integers, whose sums are the same in `fast`."""
    steps = Steps()
    x = steps.add(Primitive.ARGUMENT)
    index = steps.add(Primitive.SHIFT_RIGHT, x, steps.add(Primitive.CONSTANT, detail=20))
    scaled = steps.add(Primitive.MAD, x, steps.add(Primitive.LOOK_UP, index, detail=0), x, detail=True)
    shared = steps.add(Primitive.SHARE, steps.add(Primitive.SWAP, scaled, detail=16), detail=Format.BF8)
    steps.add(Primitive.RESULT, steps.add(Primitive.FADD, shared, x, detail=REGISTERS[1]))
    program = Program((Pass((PANEL, 1), tuple(steps)),), (), (rng.standard_normal(64, np.float32).view(np.uint32),))
    formats = MatmulFormats(Format.F32, Format.BF16, Format.BF8, Format.BF4)
    a, w, bias = (
        packed(backend, rng.integers(-3, 4, shape).astype(np.float32).view(np.uint32), format)
        for shape, format in zip([(1, 2, 20), (1, 20, 70), (1, 1, 70)], formats[1:], strict=True)
    )
    out = blank(backend, 1, 3, 2, Format.F32)
    plan = MatmulPlan(formats, 20, 1, 1, True, False, 1, 1, program, fast, accumulator_bug=True)
    backend.matmul(out, a, w, bias, table([0, 0, 0, 0]), plan)
    return [out]


def some_panels(backend, rng, fast=False):
    """Two of three panels, backwards from a short last block, with a bias whose rows repeat."""
    formats = MatmulFormats(Format.BF16, Format.BF16, Format.BF8, Format.BF16)
    a, w, bias = (
        packed(backend, rng.integers(-9, 10, shape).astype(np.float32).view(np.uint32), format)
        for shape, format in zip([(1, 6, 70), (1, 70, 96), (1, 3, 96)], formats[1:], strict=True)
    )
    out, plan = (
        blank(backend, 1, 3, 6, Format.BF16),
        MatmulPlan(formats, 70, 2, 1, False, True, fast=fast, accumulator_bug=True),
    )
    backend.matmul(out, a, w, bias, table([0, 0, 0, 0]), plan, Slices(table([1, 0]), table([0, 2]), None, table(2, 0)))
    return [out]


def routed(rows, backend, rng):
    """Two jobs, of which each repeats a matrix of A and one of W, and has routes that lead nowhere."""
    formats = MatmulFormats(Format.BF8, Format.BF16, Format.BF8, Format.BF16)
    a, w, bias = (
        packed(backend, rng.standard_normal(shape, np.float32).view(np.uint32), format)
        for shape, format in zip([(2, 2 * rows, 40), (2, 3 * 40, 50), (2, 3, 50)], formats[1:], strict=True)
    )
    pairs = np.array([[[1, 2], [NONE, 0], [1, 0]], [[0, 3], [0, 1], [2, 1]]], np.int32)
    out, plan = (
        blank(backend, 3, 2, 3 * rows, Format.BF8),
        MatmulPlan(formats, 40, 1, 2, False, True, 2, 3, accumulator_bug=True),
    )
    backend.routed_matmul(out, a, w, bias, packed(backend, pairs), table([2, 0, 1, 0, 0], [0, 1, 0, 1, 1]), plan)
    return [out]


def minus_one_unit(backend, rng):
    """A step that totals minus one last place, with the quirk and without. The second scale is not an ordinary one."""
    formats, outs = MatmulFormats(Format.F32, Format.BF16, Format.BF16), []
    for scale, accumulator_bug in product([1, 2.0**50], [False, True]):
        a, w = np.zeros((1, 1, 16), np.float32), np.full((1, 16, PANEL), scale, np.float32)
        a[0, 0, [0, 1, 8]] = 1, -1, -(2.0**-23)
        outs.append(blank(backend, 1, 1, 1, Format.F32))
        operands = [packed(backend, each.view(np.uint32), Format.BF16) for each in (a, w)]
        plan = MatmulPlan(formats, 16, 1, 1, True, False, accumulator_bug=accumulator_bug)
        backend.matmul(outs[-1], *operands, None, table([0, 0, 0, NONE]), plan)
    return outs


def transfers(format, backend, rng):
    bits, picks, results = torch.from_numpy(words(rng, 2, 2, 3, 50, 7).view(np.int32)), table(3, 0, 3), []
    sources = (
        [bits] if format is Format.INTEGER else [bits.view(torch.float32), (bits >> 16).short().view(torch.bfloat16)]
    )
    for source, rounding in product(sources, Rounding):
        results.append(blank(backend, 3, 2, 21, format))
        backend.encode(results[-1], format, source.to(backend.device).mT, picks, rounding, 3.3)
    for dtype in dict.fromkeys([format.dense, sources[0].dtype]):
        results.append(torch.zeros((2, 21, 50), dtype=dtype, device=backend.device))
        backend.decode(results[-1], results[0], format, table(1, 2))
    return results


CASES = {
    **{each.name: partial(arithmetic, each) for each in ARITHMETIC},
    **{
        f"{case.__name__}-{each.name}": partial(case, each)
        for case in (loads, stores, indexed_loads, indexed_stores, transfers)
        for each in Format
    },
    **{case.__name__: case for case in (conditional, copies, selections)},
    **{case.__name__: case for case in (together, loops, scratch, nothing, activation, some_panels, minus_one_unit)},
    **{f"routed-{rows}": partial(routed, rows) for rows in (1, 5)},
    "activation-fast": partial(activation, fast=True),
    "some_panels-fast": partial(some_panels, fast=True),
}


def outcome(name, backend, seed=0):
    """The bytes of all that the case wrote."""
    arrays = CASES[name](backend, np.random.default_rng(seed))
    return torch.cat([as_torch(each).cpu().view(torch.uint8).flatten() for each in arrays]).numpy()


@cache
def expected(name, seed=0):
    return outcome(name, backends.load("reference"), seed)


def primitives_in(names):
    programs = []

    class Listening(Reference):
        def run(self, program, arrays, jobs):
            programs.append(program)

        def matmul(self, out, a, w, bias, jobs, plan, slices=None):
            programs.extend([plan.activation] if plan.activation else [])

    for name in names:
        outcome(name, Listening())
    return {step.primitive for program in programs for each in program.passes for step in each.steps}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("backend", choices=backends.NAMES)
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    backend = backends.load(options.backend)
    for name in CASES:
        print(name, sum(np.count_nonzero(outcome(name, backend, s) != expected(name, s)) for s in range(options.seeds)))


if __name__ == "__main__":
    main()
