"""What the chip would do for an op, as opposed to what a back end does to get the same bits."""

from __future__ import annotations

from typing import NamedTuple

from meshtwin.rules.costs import Work
from meshtwin.spec import MathFidelity


class Facts(NamedTuple):
    """Counts are those of one chip. They follow a reading of TTNN's source, and no recording holds them."""

    cores: int = 0  # that get work
    fidelity: MathFidelity | None = None  # of an op that has a compute kernel
    fp32_dest: bool = False
    tiles: int = 0  # of the results
    read_bytes: int = 0  # of the operands, whole
    written_bytes: int = 0
    config: object = None  # how the work is cut into blocks
    route: object = None  # of a collective
    link_bytes: int = 0  # on the busiest link, in one direction
    work: Work | None = None  # with its cost rule. A transfer has none


NO_FACTS = Facts()
