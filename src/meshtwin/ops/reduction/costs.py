"""How long a sum, a mean or an extreme takes on silicon: section 7 of docs/spec/time.md."""

from __future__ import annotations

from meshtwin.rules.costs import Work
from meshtwin.rules.cycles import Cycles
from meshtwin.spec.dtypes import ceil_div


def reduction(work: Work) -> Cycles:
    a, out = work.inputs[0], work.output
    cores = work.cores_on(out.tiles)
    share = ceil_div(out.tiles, cores) * a.tiles / out.tiles
    return work.stream(cores, share * work.machine.chip.rates.fpu_tile, reads=[(a, share * cores)])
