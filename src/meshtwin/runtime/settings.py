"""The two process-wide settings: which back end computes, and with which numerics."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from meshtwin import backends
from meshtwin.backends.protocol import Backend


class _Setting:
    """A choice among names. Its default comes from the environment, at first use, or is the first name."""

    def __init__(self, what: str, variable: str, names: tuple[str, ...]) -> None:
        self._what, self._variable, self._names = what, variable, names
        self.value: str | None = None

    def _checked(self, name: str, origin: str) -> str:
        if name not in self._names:
            raise ValueError(f"{origin} is {name!r}, but the choices are {', '.join(self._names)}")
        return name

    def get(self) -> str:
        if self.value is None:
            self.value = self._checked(os.environ.get(self._variable) or self._names[0], self._variable)
        return self.value

    @contextmanager
    def set(self, name: str) -> Iterator[None]:
        before, self.value = self.value, self._checked(name, self._what)
        try:
            yield
        finally:
            self.value = before


_numerics = _Setting("numerics", "MESHTWIN_NUMERICS", ("exact", "fast"))
_backend = _Setting("the back end", "MESHTWIN_BACKEND", backends.NAMES)


@contextmanager
def numerics(name: str) -> Iterator[None]:
    """Use "exact" or "fast" numerics inside a `with` block, in every thread."""
    with _numerics.set(name):
        yield


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Compute on "cpu", "reference" or "cuda" inside a `with` block, in every thread."""
    with _backend.set(name):
        backends.load(name)
        yield


def get_numerics() -> str:
    """The name of the numerics in force."""
    return _numerics.get()


def get_backend() -> str:
    """The name of the back end in force."""
    return _backend.get()


def current_backend() -> Backend:
    return backends.load(_backend.value or _backend.get())
