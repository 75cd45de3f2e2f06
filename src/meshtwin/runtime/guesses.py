"""A guess is never called exact: each op says so the first time that it makes each one."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from meshtwin.runtime.source import warn
from meshtwin.spec import UnverifiedWarning

_admitted: set[tuple[str, str]] = set()


class LastBits(str):
    """A guess about roundings or the order of sums. One that is a plain string promises nothing of the result."""


class Percent(str):
    """A guess about a coarse approximation, or about sums in few bits."""


class Indices(str):
    """A guess about which of several equal values comes first."""


_EFFECTS: dict[type, str] = {
    LastBits: "its last bits may differ from the chip's",
    Percent: "its values may differ from the chip's by several percent",
    Indices: "its values are the chip's, but its indices may be others",
}


def admit(op: str, guesses: Sequence[str]) -> None:
    """Once for each guess, unless the user has a filter for the warning: then that decides, every time."""
    for guess in guesses:
        effect = _EFFECTS.get(type(guess), "its result may differ from the chip's, and not only in rounding")
        message = f"no recording or rule fixes the bits of {op} with this: {guess}. It runs, but {effect}"
        if _is_filtered(message):
            warn(message, UnverifiedWarning)
        elif (op, guess) not in _admitted:
            warn(message, UnverifiedWarning)
            _admitted.add((op, guess))


def _is_filtered(message: str) -> bool:
    return any(
        issubclass(UnverifiedWarning, category) and (pattern is None or pattern.match(message))
        for _, pattern, category, _, _ in warnings.filters
    )
