"""How long an elementwise op takes on silicon: section 7 of docs/spec/time.md."""

from __future__ import annotations

from collections.abc import Sequence

from meshtwin.rules.costs import Work
from meshtwin.rules.cycles import Cycles
from meshtwin.spec.dtypes import ceil_div

_FUSED_RELU = "a ReLU that is fused into an add can be off by 2 to 10 times"


def unary(work: Work) -> Cycles:
    """Any op that runs on the vector unit."""
    return _elementwise(work, 0, [work.op])


def binary(on_matrix_unit: bool, activations: Sequence[str], work: Work) -> Cycles:
    own = (work.machine.chip.rates.fpu_tile, activations) if on_matrix_unit else (0, [work.op, *activations])
    return _elementwise(work, *own).doubted(_FUSED_RELU, work.op == "add" and "RELU" in activations)


def _elementwise(work: Work, tile: float, functions: Sequence[str]) -> Cycles:
    out, rates = work.output, work.machine.chip.rates
    tile += sum(rates.copy_tile + work.function(each) for each in functions)
    height, width = (1, 1, *out.spec.shape)[-2:]
    tile += sum(rates.broadcast for each in work.reads if (1, 1, *each.shape)[-2] == 1 < height)
    reads = [(x, out.count if (1, *x.spec.shape)[-1] == width else x.count) for x in work.inputs]
    cores = work.cores_on(out.tiles)
    return work.stream(cores, ceil_div(out.tiles, cores) * tile, reads=reads)
