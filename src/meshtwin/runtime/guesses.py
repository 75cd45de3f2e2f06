"""A guess is never called exact: each op says so the first time that it makes one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from meshtwin.runtime.source import warn
from meshtwin.spec import UnverifiedWarning

_admitted: set[str] = set()


def admit(op: str, guesses: Sequence[str]) -> None:
    """Where the warning is an error, it is raised every time."""
    if op not in _admitted:
        warn(
            f"no recording or rule fixes the bits of {op} with this: {'; '.join(guesses)}. It runs with the closest "
            "arithmetic that is known, so its last bits may differ from the chip's",
            UnverifiedWarning,
        )
        _admitted.add(op)


@contextmanager
def afresh() -> Iterator[None]:
    """Inside, every op admits its guess again. Afterwards, it is as if none had."""
    before = set(_admitted)
    _admitted.clear()
    try:
        yield
    finally:
        _admitted.clear()
        _admitted.update(before)
