"""How long an embedding takes on silicon: section 7 of docs/spec/time.md."""

from __future__ import annotations

import math

from meshtwin.rules.costs import Work
from meshtwin.rules.cycles import Cycles
from meshtwin.spec import TILE_SIZE


def embedding(work: Work) -> Cycles:
    (tokens, table), out = work.inputs, work.output
    cores, pages = work.cores_on(out.strips), math.prod(tokens.spec.shape)
    return work.stream(cores, out.tiles / cores * work.machine.chip.rates.copy_tile, TILE_SIZE, [(table, pages)])
