"""The process-wide settings: which back end computes, with which numerics, and as which machine."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from meshtwin import backends
from meshtwin.backends.protocol import Backend
from meshtwin.spec import MeshShape
from meshtwin.spec.machines import PRODUCTS, Product, product_for


class _Setting:
    """A choice among names. Its default comes from the environment, at first use, or is the first name.

    A thread follows its own innermost block, or if it has none, the open block that began last.
    """

    def __init__(self, what: str, variable: str, names: tuple[str, ...], resolve: Callable[[str], str] = str) -> None:
        self._what, self._variable, self._names, self._resolve = what, variable, names, resolve
        self.value: str | None = None  # if it is known, and the same in every thread
        self._default: str | None = None
        self._blocks: dict[object, tuple[int, str]] = {}  # each with its thread and its choice, oldest first
        self._lock = threading.RLock()

    def _checked(self, name: str, origin: str) -> str:
        if not isinstance(name, str) or name.lower() not in self._names:
            raise ValueError(f"{origin} is {name!r}, but the choices are {', '.join(self._names)}")
        return self._resolve(name.lower())

    def get(self) -> str:
        if (value := self.value) is not None:
            return value
        with self._lock:
            if blocks := list(self._blocks.values()):
                return dict(blocks).get(threading.get_ident(), blocks[-1][1])
            self.value = self._default = self._checked(os.environ.get(self._variable) or self._names[0], self._variable)
            return self._default

    @contextmanager
    def set(self, name: str) -> Iterator[None]:
        block = object()
        with self._lock:
            self._blocks[block] = threading.get_ident(), self._checked(name, self._what)
            self._settle()
        try:
            yield
        finally:
            with self._lock:
                del self._blocks[block]
                self._settle()

    def _settle(self) -> None:
        choices: set[str | None] = {*dict(self._blocks.values()).values()} or {self._default}
        self.value = choices.pop() if len(choices) == 1 else None


_numerics = _Setting("numerics", "MESHTWIN_NUMERICS", ("exact", "fast"))
_backend = _Setting("the back end", "MESHTWIN_BACKEND", (*backends.NAMES, backends.AUTO), backends.resolved)
_machine = _Setting("the machine", "MESHTWIN_MACHINE", ("auto", *PRODUCTS))


@contextmanager
def numerics(name: str) -> Iterator[None]:
    """Use "exact" or "fast" numerics inside a `with` block, and in threads that are in none.

    Example:
        >>> with ttnn.numerics("fast"):
        ...     ttnn.get_numerics()
        'fast'
    """
    with _numerics.set(name):
        yield


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Compute on "cpu", "reference" or "cuda" inside a `with` block, and in threads that are in none.

    "auto" takes a GPU that has passed its checks, or else the CPU, and says which.

    Example:
        >>> with ttnn.backend("reference"):
        ...     ttnn.get_backend()
        'reference'
    """
    with _backend.set(name):
        current_backend()
        yield


@contextmanager
def machine(name: str) -> Iterator[None]:
    """Open meshes on this machine, such as "t3k", inside a `with` block. With "auto", a mesh's size chooses.

    Example:
        >>> with ttnn.machine("t3k"):
        ...     ttnn.get_num_devices()
        8
    """
    with _machine.set(name):
        yield


def get_machine() -> str:
    """The name of the machine in force, or "auto"."""
    return _machine.get()


def get_numerics() -> str:
    """The name of the numerics in force."""
    return _numerics.get()


def get_backend() -> str:
    """The name of the back end in force. For "auto", that of the one it took."""
    return _backend.get()


def current_backend() -> Backend:
    return backends.load(_backend.value or _backend.get())


def wait_for(backend: Backend) -> None:
    """Return once the back end has finished all that it was given."""
    if backend.device.type == "cuda":
        torch.cuda.synchronize(backend.device)


def named_product() -> Product | None:
    return PRODUCTS.get(_machine.get())


def product_of(shape: MeshShape) -> Product:
    """The machine on which a mesh of this shape would open."""
    named = named_product()
    return product_for(math.prod(shape)) if named is None else named.holding(tuple(shape))
