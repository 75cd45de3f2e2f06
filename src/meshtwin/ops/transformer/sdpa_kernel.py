"""Tasks through their keys: by a back end's tuned kernel if it has one, and otherwise visit by visit."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from meshtwin.backends.attention import EXTRA_PANELS, AttentionOperands, AttentionPlan, Tasks
from meshtwin.backends.formats import PANEL, Format, Geometry, Packed, as_numpy
from meshtwin.backends.protocol import Backend, Indices
from meshtwin.ops.transformer.programs.attention import Attention
from meshtwin.ops.transformer.sdpa_chunks import Formats, chunk_by_chunk
from meshtwin.programs.kernel import FIDELITY_PHASES
from meshtwin.programs.lowering import Write, lower
from meshtwin.programs.values import Array, Stored
from meshtwin.runtime.settings import get_numerics


def attend(
    backend: Backend, how: Attention, formats: Formats, operands: AttentionOperands, tasks: Tasks, rows: int
) -> Packed:
    """The tasks' states, of so many rows each."""
    states = backend.empty(len(tasks.tasks), Geometry(operands.q.shape[1] + EXTRA_PANELS, rows, Format.F32))
    fast = get_numerics() == "fast"
    if not len(states):
        return states
    if backend.attend is None:
        chunk_by_chunk(backend, how, formats, fast, states, operands, tasks)
    else:
        plan = AttentionPlan(
            formats,
            FIDELITY_PHASES[how.fidelity],
            how.fp32_dest,
            how.chip.accumulator_bug,
            fast,
            how.decode,
            how.half_tiles,
            *_tables(backend, how),
        )
        backend.attend(states, operands, tasks, plan)
    return states


@lru_cache(maxsize=8)
def _tables(backend: Backend, how: Attention) -> list[Indices]:
    """A difference of two scores has so few bits that each function of it is a table."""
    shift = 12 if how.fp32_dest else 16
    shape = (1 << 32 - shift) // PANEL, PANEL
    places = [Stored(Array(shape, Format.F32, number)) for number in range(2)]
    x = (places[0].position(0) * PANEL + places[0].position(1)) << shift
    tables = [backend.empty(1, Geometry.of(shape, Format.F32)) for _ in places]
    program = lower(map(Write, places, (how.weight(x), how.factor(x))), len(places), how.chip)
    backend.run(program, tables, np.zeros((1, 1), np.int32))
    return [as_numpy(each).view(np.int32).reshape(-1) for each in tables]
