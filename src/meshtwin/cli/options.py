"""Options that several commands share."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Annotated

import typer

import meshtwin

MeshOption = Annotated[str, typer.Option("--mesh", metavar="RxC", help="Rows and columns of chips, such as 8x4.")]
BackendOption = Annotated[
    str | None,
    typer.Option("--backend", metavar="cpu|cuda|reference", help="Default: MESHTWIN_BACKEND, or else cpu."),
]
NumericsOption = Annotated[
    str | None,
    typer.Option("--numerics", metavar="exact|fast", help="Default: MESHTWIN_NUMERICS, or else exact."),
]
RanksOption = Annotated[
    int | None,
    typer.Option("--ranks", metavar="N", min=1, help="Spread the mesh over this many local processes."),
]


def parse_mesh(text: str) -> tuple[int, int]:
    """The rows and columns that `--mesh` names."""
    match = re.fullmatch(r"\s*([1-9][0-9]{0,8})\s*[xX×]\s*([1-9][0-9]{0,8})\s*", text)
    if match is None:
        raise ValueError(f"--mesh {text!r} is not a mesh; give rows x columns, each 1 or more, such as 8x4 or 1x8")
    return int(match[1]), int(match[2])


@contextmanager
def settings(backend: str | None, numerics: str | None) -> Iterator[None]:
    """Apply `--backend` and `--numerics`. One that was not given keeps its default."""
    with ExitStack() as stack:
        stack.enter_context(meshtwin.backend(meshtwin.get_backend() if backend is None else backend))
        stack.enter_context(meshtwin.numerics(meshtwin.get_numerics() if numerics is None else numerics))
        yield
