"""A sequence of kernels as CUDA graphs: one, unless it has to stop for the host."""

from __future__ import annotations

import gc
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from triton import TritonError

from meshtwin.backends import reference
from meshtwin.backends.cuda.chains import MOST_SEGMENTS, Chains
from meshtwin.backends.cuda.passes import PassCall
from meshtwin.backends.formats import PANEL, Format, Geometry, Packed, as_torch
from meshtwin.backends.program import Access, Affine, Pass, Primitive, Program, Step
from meshtwin.backends.protocol import Indices

if TYPE_CHECKING:
    from meshtwin.backends.cuda.backend import Cuda

_KEPT = "matmul", "routed_matmul", "attend", "select"


class Graphs:
    """The first play launches each kernel, which compiles it and uploads its tables, and then captures the launches."""

    def __init__(self, backend: Cuda, chained: bool) -> None:
        self._backend, self._chained = backend, chained
        self._parts: list[list[PassCall | Callable[[], None]]] = [[]]  # from one stop to the next
        self._launches: list[list[Callable[[], None]]] = []
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self._tables: dict[bytes, torch.Tensor] = {}  # that the graphs point to
        self._scratch = backend._allocate((0,), torch.uint8)

    def __getattr__(self, name: str) -> Any:
        if (own := getattr(self._backend, name)) is None or name not in _KEPT:
            return own
        return lambda *arguments: self._parts[-1].append(partial(own, *arguments))

    def run(self, program: Program, arrays: Sequence[Packed], jobs: Indices) -> None:
        """Programs run one after another, so they can all use the same scratch memory."""
        shapes = [each.shape(len(jobs)) for each in program.scratch]
        sizes = [-(-int(np.prod(each)) // 128) * 128 for each in shapes]
        if sum(sizes) > len(self._scratch):
            self._scratch = self._backend._allocate((max(sum(sizes), 2 * len(self._scratch)),), torch.uint8)
        blocks = self._scratch[: sum(sizes)].split(sizes)
        scratch = [block[: np.prod(shape)].view(shape) for block, shape in zip(blocks, shapes, strict=True)]
        self._parts[-1] += self._backend._pass_calls(program, [*arrays, *scratch], jobs)

    def copy(self, out: Packed, source: Packed, picks: Indices) -> None:
        self._parts[-1] += self._backend._copy_calls(out, source, picks)

    def add_stop(self, findings: Packed | None) -> int:
        self._parts.append([])
        return len(self._parts) - 2

    def play(self, first: int) -> int | None:
        if first in self._graphs:
            self._graphs[first].replay()
        elif self._parts[first]:
            if not self._launches:
                chains = Chains(self._backend)
                self._launches = [self._linked(each, chains) for each in self._parts]
            with self._backend.keeping_tables(self._tables):
                for launch in self._launches[first]:
                    launch()
                with _capturing() as graph:
                    for launch in self._launches[first]:
                        launch()
            self._graphs[first] = graph
        return first if first + 1 < len(self._parts) else None

    def _linked(self, steps: Sequence[Any], chains: Chains) -> list[Callable[[], None]]:
        """Their launches, with one for each chain of small passes."""
        launches: list[Callable[[], None]] = []
        for are_small, group in itertools.groupby(steps, lambda x: type(x) is PassCall and x.segments <= MOST_SEGMENTS):
            if len(neighbours := list(group)) > 1 and are_small and self._chained:
                launches.append(chains.add(neighbours))
            else:
                launches += [partial(self._backend._launch_pass, x) if type(x) is PassCall else x for x in neighbours]
        return launches


@contextmanager
def _capturing() -> Iterator[torch.cuda.CUDAGraph]:
    """Other threads may go on using the GPU. The collector waits, since freeing an old graph spoils a capture."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            yield graph
    finally:
        if was_collecting:
            gc.enable()


def chains_work(backend: Cuda, rows: int = 4096) -> bool:
    """Whether a graph with a chain gives known answers. Each of its passes reads what other programs have stored."""
    columns, geometry = Affine(0, ((0, 1),)), Geometry(1, rows, Format.INTEGER)

    def turned(source: int, out: int) -> Pass:
        backwards, forwards = Affine(rows - 1, ((2, -1),)), Affine(0, ((2, 1),))
        load = Step(Primitive.LOAD, (), Access(source, Format.INTEGER, None, backwards, columns))
        position, total = Step(Primitive.POSITION, (), forwards), Step(Primitive.ADD, (0, 1), None)
        store = Step(Primitive.STORE, (2,), Access(out, Format.INTEGER, None, forwards, columns))
        return Pass((PANEL, 1, rows), (load, position, total, store))

    program, jobs = Program((turned(0, 1), turned(1, 0)) * 4, (geometry,), ()), np.zeros((1, 0), np.int32)
    expected = np.random.default_rng(0).integers(256, size=geometry.shape(1), dtype=np.uint8)
    actual, graphs = backend.upload(expected), Graphs(backend, chained=True)
    graphs.run(program, [actual], jobs)
    try:
        for _ in range(3):
            graphs.play(0)
            reference.create().run(program, [expected], jobs)
        fault = None if torch.equal(actual.cpu(), as_torch(expected)) else "a chain gave wrong values"
    except (RuntimeError, TritonError) as error:
        fault = str(error)
    if fault:
        warnings.warn(f"traces take a launch for each pass on this GPU ({fault})", RuntimeWarning, stacklevel=2)
    return fault is None
