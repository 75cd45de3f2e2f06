"""Calls of the C++ core itself, with arrays, indices and programs that mostly agree."""

import contextlib
import math
import random
from importlib import import_module
from unittest import mock

import numpy as np

from fuzzing.makers import pick
from meshtwin.backends.program import Primitive

_NUMBERS = [-1, 0, 1, 2, 3, 5, 19, 20, 24, 31, 32, 33, 511, 512, 2**15, 2**31, 2**33, 2**40, 2**59, -(2**59), -(2**63)]
_MOST_POINTS = 2**19  # a larger grid may be right, but takes long
_SEGMENT_BYTES = 128, 64, 34, 18, 128  # of each format


class CoreCalls:
    """Its programs are those that the API has just run, mutated."""

    def __init__(self):
        # Only now, since importing the back end loads the core, of which the caller may want another build.
        self.native, self.cpu = import_module("meshtwin._native"), import_module("meshtwin.backends.cpu")
        self.cores = [self.native.Core(name) for name in self.native.instruction_sets()]
        self.runs, self.activations = [], []

    @contextlib.contextmanager
    def watching(self):
        run, matmul = self.cpu.Cpu.run, self.cpu.Cpu.matmul

        def watched_run(backend, program, arrays, jobs):
            shapes = [*(each.shape for each in arrays), *(each.shape(len(jobs)) for each in program.scratch)]
            if sum(map(math.prod, shapes)) < 2**18:
                self.runs = [*self.runs[-30:], (program, shapes, jobs)]
            run(backend, program, arrays, jobs)

        def watched_matmul(backend, out, a, w, bias, jobs, plan, *more):
            self.activations = [*self.activations[-30:], *[plan.activation] * bool(plan.activation)]
            matmul(backend, out, a, w, bias, jobs, plan, *more)

        with mock.patch.multiple(self.cpu.Cpu, run=watched_run, matmul=watched_matmul):
            yield

    def call(self):
        """Only a TypeError, a ValueError or a BufferError may come of it."""
        calls = self._transfer, self._matmul, self._routed, self._attend, self._move
        pick([*calls, *[self._run] * 3 * bool(self.runs)])(pick(self.cores), pick([1, 2, 3, 0, -5]))

    def _transfer(self, core, threads):
        rows, panels, format = pick([1, 5, 40]), pick([1, 2]), random.randrange(5)
        packed = _packed(2, panels, rows, _SEGMENT_BYTES[format])
        dense = np.zeros((2, 1, 1, rows, 32 * panels - pick([0, 3, 32])), pick([np.int32, np.int16, np.float64]))
        if random.random() < 0.5:
            core.encode(packed, _count(format), dense, _indices(2), _count(pick([0, 1, 2])), 0, threads)
        else:
            core.decode(dense.reshape(2, rows, dense.shape[-1]), packed, _count(format), _indices(2), threads)

    def _matmul(self, core, threads):
        rows, panels, formats = pick([1, 5, 40]), pick([1, 2]), [random.randrange(4) for _ in range(4)]
        sizes = (panels, rows), (2, rows), (panels, 64), (panels, rows)
        arrays = [_packed(2, *size, _SEGMENT_BYTES[each]) for size, each in zip(sizes, formats, strict=True)]
        programs = [*self.activations * 9, *(each[0] for each in self.runs[-1:])]
        activation = self._program(pick(programs)) if programs and random.random() < 0.7 else None
        plan = (
            _count(64),
            _count(1),
            _count(2),
            *random.choices([False, True], k=2),
            True,
            _count(1),
            _count(1),
            activation,
        )
        partial_products = pick(
            [(None, None, None), (_indices(2, 2), _indices(2, 2) * 2, _packed(2, panels, rows, 128))]
        )
        plan, some_panels = (*plan, random.random() < 0.3), pick([None, None, _indices(pick([0, 1, 2]))])
        ring = False, pick([None, _indices(pick([panels, 1]))]), random.random() < 0.7
        core.matmul(
            *arrays, [*map(_count, formats)], _indices(2, 4), *plan, *partial_products, threads, some_panels, *ring
        )

    def _routed(self, core, threads):
        rows, panels, formats = pick([1, 5, 40]), pick([1, 2]), [random.randrange(4) for _ in range(4)]
        sizes = (panels, 3 * rows), (2, 2 * rows), (panels, 2 * 64), (panels, 2)
        arrays = [_packed(2, *size, _SEGMENT_BYTES[each]) for size, each in zip(sizes, formats, strict=True)]
        routes = pick([_packed(2, 1, 3, 128), (_indices(2, 1, 3, 32) * pick([1, 1, 2, -1])).view(np.uint8)])
        plan = *map(_count, (64, 1, 2)), *random.choices([False, True], k=3), _count(2), _count(2), pick([False, True])
        core.routed_matmul(*arrays, routes, [*map(_count, formats)], _indices(2, 5), *plan, threads)

    def _attend(self, core, threads):
        rows, panels, formats = pick([1, 5, 32]), pick([1, 2]), [random.randrange(4) for _ in range(4)]
        sizes = (panels, 40), (panels, 128), (panels, 128), (2, 40)
        arrays = [_packed(2, *size, _SEGMENT_BYTES[each]) for size, each in zip(sizes, formats, strict=True)]
        task = [1, 8, 0, 1, pick([-1, 1]), 3, pick([-1, 1]), 1, 1, 0]
        span = [rows, pick([0, 1]), 4, pick([1, 3]), pick([0, 2]), 1]
        span += [pick([-(2**31), -5, 0, 40, 99, 2**31 - 1]) for _ in range(4)] + [0] * 22
        tasks, spans = (np.array([[min(_count(each), 2**31 - 1) for each in row]], np.int32) for row in (task, span))
        spans[:, 2] %= 1000  # a later end may be right, but takes long
        pages = pick([None, _packed(2, 1, 2, 128), *[(_indices(2, 1, 2, 32) * pick([1, 69, -1])).view(np.uint8)] * 3])
        flags = [random.random() < 0.5 for _ in range(6)]
        tables = [np.random.randint(-(2**31), 2**31, _count(2**20 if flags[0] else 2**16) % 2**21, np.int32)] * 2
        arrays += spans.view(np.uint8).reshape(1, 1, 1, -1), pages
        work = tasks, _count(2), _count(pick([32, 40])), _count(1 if pages is None else 3), _count(2), *flags, *tables
        core.attend(_packed(1, panels + 2, rows, 128), *arrays, [*map(_count, formats)], *work, threads)

    def _move(self, core, threads):
        rows, size = pick([1, 5, 40]), pick(_SEGMENT_BYTES)
        if random.random() < 0.5:
            core.copy(_packed(3, 2, rows, size), _packed(2, 2, rows, size), _indices(3) - pick([0, 1]), threads)
        else:
            core.select(_packed(2, 1, rows, 128), _packed(2, 3, rows, 128), _count(70), _count(pick([1, 32])), threads)

    def _run(self, core, threads):
        program, shapes, jobs = pick(self.runs)
        arrays = [_packed(*each) for each in shapes]
        arrays = pick([arrays] * 20 + [arrays[:-1], arrays[::-1], [*arrays[1:], pick([None, b"x", 3])]])
        jobs = pick(
            [jobs] * 9 + [_indices(*jobs.shape), jobs - 2, jobs[:, :0], jobs[:0], jobs[::-1], jobs[0:1].ravel(), None]
        )
        core.run(self._program(program), arrays, jobs, threads)

    def _program(self, program):
        passes, tables = [_as_lists(self.cpu.assemble(each)) for each in program.passes], list(program.tables)
        for _ in range(pick([0, 1, 1, 1, 2, 4])):
            _mutate(passes)
        if tables and random.random() < 0.1:
            tables[0] = pick([tables[0][:1], tables[0][:9], tables[0][:0], tables[0][::2], tables[0].astype(np.int64)])
        when = pick([program.when] * 9 + [(_count(1), _count(0))])
        made = self.native.Program(passes, tables[: pick([None] * 20 + [-1])], when)
        if max(map(_points, passes), default=0) > _MOST_POINTS:
            raise ValueError("too long a program to run")
        return made


def _as_lists(nested):
    return [_as_lists(each) for each in nested] if isinstance(nested, (list, tuple)) else nested


def _mutate(listed):
    if not listed:
        return
    at = random.randrange(len(listed))
    if isinstance(listed[at], list) and random.random() < 0.93:
        _mutate(listed[at])
    elif isinstance(listed[at], int) and random.random() < 0.85:
        listed[at] = pick([pick(_NUMBERS), listed[at] + pick([-1, 1]), -listed[at], random.randrange(34)])
    else:
        listed[at : at + 1] = pick([[], [listed[at], _as_lists(pick(listed))], [_as_lists(pick(listed))], [None]])


def _points(listed):
    """No fewer than a pass has, with every turn of its loops."""
    (grid, _, _, instructions, *_), turns = listed, {}
    for primitive, _, variable, count, *_ in instructions:
        if primitive == Primitive.LOOP:
            turns[variable] = max(turns.get(variable, 1), count)
    return math.prod([*grid, *turns.values()])


def _count(usual):
    return usual if random.random() < 0.97 else pick([0, -1, 1, 7, 2**31 - 1, 2**40])


def _packed(*sizes):
    array = np.random.randint(0, 256, [max(0, min(_count(size), 9 + size)) for size in sizes], np.uint8)
    read_only = np.broadcast_to(array, array.shape)
    return pick([array] * 50 + [array[::-1], array[:, :, ::-1], array[..., ::-1], array.astype(np.int32), read_only])


def _indices(*shape):
    values = [min(_count(pick([0, 1])), 2**31 - 1) for _ in range(math.prod(shape))]
    return np.array(values, np.int32).reshape(shape)
