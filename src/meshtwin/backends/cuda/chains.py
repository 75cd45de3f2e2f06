"""Neighbouring passes in one launch. Its programs all stay on the GPU at once, and wait for each other after a pass.

One kernel serves all the chains of a trace. It holds each kind of pass once, and reads the arguments from a table.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import torch
import triton
import triton.language as tl

from meshtwin.backends.cuda.access import ARRAY_FIELDS
from meshtwin.backends.cuda.arithmetic import Block
from meshtwin.backends.cuda.formats import Traits
from meshtwin.backends.cuda.passes import PassCall, define

if TYPE_CHECKING:
    from meshtwin.backends.cuda.backend import Cuda

_Kind: TypeAlias = tuple[Any, tuple[Traits, ...]]  # a pass's function, and the formats of its arrays
_HEAD = "kind", "segments", "numbers", "jobs", "job_count", "entries"  # of a row of the table. The arrays follow

MOST_SEGMENTS = 1 << 14  # of a pass in a chain. A larger one outlasts a launch, and wants more programs


class Chains:
    def __init__(self, backend: Cuda) -> None:
        self._backend = backend
        self._calls: list[PassCall] = []

    def add(self, calls: Sequence[PassCall]) -> Callable[[], None]:
        """What launches these calls as one chain, once all chains have been added."""
        backend, first, most = self._backend, len(self._calls), max(each.segments for each in calls)
        self._calls += calls
        (run, warps), arrivals = backend._pass_block(most), backend.upload(np.zeros(1, np.int64))
        programs = min(math.ceil(most / run), backend.resident_programs)

        def launch() -> None:
            """As a cooperative grid, so that the driver refuses programs that cannot all stay."""
            (kernel, table), options = self._kernel_and_table, {"RUN": run, "launch_cooperative_grid": True}
            backend.launch(kernel, programs, warps, table, first, first + len(calls), arrivals, **options)

        return launch

    @cached_property
    def _kernel_and_table(self) -> tuple[Any, torch.Tensor]:
        kinds = [(each.function, tuple(traits for _, traits in each.arrays)) for each in self._calls]
        distinct = sorted(set(kinds), key=lambda each: (each[0].fn.__name__, repr(each[1])))
        width = len(_HEAD) + len(ARRAY_FIELDS) * max(len(formats) for _, formats in distinct)
        table = np.zeros((len(kinds), width), np.int64)
        for row, call, kind in zip(table, self._calls, kinds, strict=True):
            head = distinct.index(kind), call.segments, call.numbers.data_ptr(), call.jobs.data_ptr(), *call.table_shape
            values = [*head, *(field for array, _ in call.arrays for field in self._backend._fields(array))]
            row[: len(values)] = values
        return _kernel(distinct, width), self._backend.upload(table)


def _kernel(kinds: Sequence[_Kind], width: int) -> Any:
    links = {link.fn.__name__: link for link in itertools.starmap(_link, kinds)}
    cases = [
        (f"        if kind == {at}:", f"            {name}(row, first_block, RUN)") for at, name in enumerate(links)
    ]
    body = (
        "at = first.to(tl.int64)",
        "while at < end:",
        f"    row, first_block = table + at * {width}, tl.full((), 0, tl.int64)",
        "    kind, segments = tl.load(row), tl.load(row + 1)",
        "    while (first_block + tl.program_id(0)) * RUN < segments:",
        *itertools.chain(*cases),
        "        first_block += tl.num_programs(0)",
        "    at += 1",
        "    if at < end:",
        "        wait_for_all(arrivals)",
    )
    parameters = "table", "first: tl.int64", "end: tl.int64", "arrivals", "RUN: tl.constexpr"
    return define("chain", parameters, body, wait_for_all=wait_for_all, **links)


def _link(function: Any, formats: Sequence[Traits]) -> Any:
    """A pass with its arguments from a row of the table. It is not inlined, since a long function compiles slowly."""
    names, arguments = {function.fn.__name__: function}, list[str]()
    for at, traits in enumerate(formats):
        start, name = len(_HEAD) + at * len(ARRAY_FIELDS), "FORMAT_{}_{}_{}".format(*vars(traits).values())
        arguments += *(f"tl.load(row + {start + each})" for each in range(len(ARRAY_FIELDS))), name
        names[name] = traits
    numbers, jobs, *table_shape = (f"tl.load(row + {at})" for at in range(2, len(_HEAD)))
    arguments += f"{numbers}.to(tl.pointer_type(tl.int64))", f"{jobs}.to(tl.pointer_type(tl.int32))", *table_shape
    call = f"{function.fn.__name__}({', '.join(arguments)}, first_block, RUN)"
    return triton.jit(define("link", ("row", "first_block", "RUN: tl.constexpr"), (call,), **names).fn, noinline=True)


@triton.jit
def wait_for_all(arrivals: Block) -> None:
    """Afterwards each program sees all that the others stored. The counter only grows, so it needs no reset."""
    tl.debug_barrier()
    programs = tl.num_programs(0).to(tl.int64)
    goal = (tl.atomic_add(arrivals, 1, sem="acq_rel") // programs + 1) * programs
    while tl.atomic_add(arrivals, 0, sem="acquire") < goal:
        pass
    tl.debug_barrier()
