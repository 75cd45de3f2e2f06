"""A collective's sums that one device makes alone, of copies that lie along the first dim."""

from __future__ import annotations

from collections.abc import Sequence

from meshtwin.backends.formats import Format
from meshtwin.backends.program import Affine
from meshtwin.programs.conversions import typecast
from meshtwin.programs.kernel import Kernel, pack
from meshtwin.programs.reductions import over_runs, tree_sum
from meshtwin.programs.values import Array, Index, Steps, Stored, Value, fold
from meshtwin.programs.words import cut
from meshtwin.spec import Chip, DataType


def listed(count: int, shape: Sequence[int], format: Format, first: int = 0) -> Value:
    """The slots of the program's first array that a job lists from entry `first` on, along a new first dim."""

    def at(steps: Steps, index: Index) -> int:
        return steps.element(Stored(Array(shape, format, 0, index[0].plus(first))), index[1:])

    return Value((count, *shape), at, is_cheap=True)


def in_pairs(t: Kernel, copies: Value) -> Value:
    """The register, after it has taken the copies two at a time. Of an odd number, it starts as the first."""
    pairs, spare = divmod(copies.shape[0], 2)

    def add(total: Value, pair: Affine) -> Value:
        return t.accumulate(total, *(copies.window(0, pair.times(2).plus(spare + i)).squeeze(0) for i in (0, 1)))

    return fold(pairs, cut(copies.window(0, 0).squeeze(0)) if spare else 0, copies.shape[1:], add)


def in_turn(chip: Chip, dtype: DataType, copies: Value) -> Value:
    """The packed sum, as TTNN's ordinary ops make it of gathered copies. Block floats are summed as bfloat16."""
    if dtype is DataType.FLOAT32:
        return tree_sum(copies, 0).squeeze(0)
    total = pack(over_runs(copies, 0, 1, 0, 0, Kernel(chip).accumulate).squeeze(0), Format.BF16)
    return total if dtype is DataType.BFLOAT16 else typecast(total, DataType.BFLOAT16, dtype)
