"""Which experts a device holds, and which tokens are theirs. Values are integers, and a flag is all ones or zero."""

from __future__ import annotations

from collections.abc import Callable

from meshtwin.backends.formats import Format
from meshtwin.programs.reductions import combined
from meshtwin.programs.values import (
    NOWHERE,
    ZERO,
    Stored,
    Value,
    Word,
    equal,
    fold,
    indexed,
    keep,
    less,
    select,
    smaller,
    within,
)
from meshtwin.spec.limits import MAX_SIZE

ABSENT = -1  # the local number of an expert that another device holds


def kept(x: Value) -> Stored:
    return keep(x, Format.INTEGER)


def _over_columns(x: Stored, initial: Word, width: int, body: Callable[[Value, Value, Value], Value]) -> Value:
    """`body(so far, a column of x, its number)` for each column in turn. So far has x's rows, and this width."""
    shape = *x.shape[:-1], width
    return fold(
        x.shape[-1],
        initial,
        shape,
        lambda carried, n: body(carried, x.window(-1, n).expand(shape), x.position(-1).window(-1, n).expand(shape)),
    )


def count_before(flags: Stored) -> Value:
    """For each element, how many to its left are set."""
    own = flags.position(-1)
    return _over_columns(flags, 0, flags.shape[-1], lambda count, flag, at: count - (flag & less(at, own)))


def local_numbers(mapping: Stored, device: Value) -> Stored:
    """One row, with each expert's number among those of the device, or ABSENT."""
    experts, devices = mapping.shape[-2:]
    column = mapping.view((1, experts), lambda i: (*[ZERO] * (len(mapping.shape) - 2), i[1], ZERO))
    holds = kept(~equal(indexed(column, 0, device), 0) & less(device, devices))
    return kept(select(holds, count_before(holds), ABSENT))


def numbers_of(numbers: Stored, experts: Value) -> Value:
    """The local numbers of these experts."""
    first, known = numbers.view(experts.shape, lambda _: (ZERO, ZERO)), within(experts, numbers.shape[-1])
    return select(known, indexed(first, 0, experts & known), ABSENT).padded(-1, ABSENT)


def any_in_row(flags: Value) -> Value:
    return combined(flags, -1, 0, Value.__or__)


def rows_to_return(numbers: Stored, metadata: Stored, count: int, only_lowest: bool) -> Value:
    """For each token and each of its experts: how far below the token's first row its answer lies, or NOWHERE.

    The device has `count` answers for each token. With `only_lowest`, that is one, for the lowest of its experts.
    """
    local, own = kept(numbers_of(numbers, metadata)), metadata.position(-1)
    is_repeat = _over_columns(metadata, 0, own.shape[-1], lambda seen, x, at: seen | equal(x, metadata) & less(at, own))
    if only_lowest:
        lowest = combined(select(less(ABSENT, local), local, MAX_SIZE), -1, MAX_SIZE, smaller)
        return select(equal(local, lowest) & ~is_repeat, 0, NOWHERE)
    return select(within(local, count) & ~is_repeat, local * metadata.shape[0], NOWHERE)


def local_experts(numbers: Stored, count: int) -> Stored:
    """One row, with the device's first experts in ascending order. Any that it lacks are ABSENT."""
    own = numbers.resized(count).position(-1)
    return kept(_over_columns(numbers, ABSENT, count, lambda found, x, at: select(equal(x, own), at, found)))


def is_chosen(metadata: Stored, experts: Stored) -> Value:
    """For each token, whether it has each of one row of experts."""
    return _over_columns(metadata, 0, experts.shape[-1], lambda found, x, _: found | equal(x, experts))
