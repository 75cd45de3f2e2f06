"""Options that several commands share."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Annotated

import typer

import meshtwin
from meshtwin.spec.machines import PRODUCTS

MeshOption = Annotated[
    str | None, typer.Option("--mesh", metavar="RxC", help="Rows and columns of chips. Default: the machine's, or 8x4.")
]
BackendOption = Annotated[
    str | None,
    typer.Option("--backend", metavar="cpu|cuda|reference|auto", help="Default: MESHTWIN_BACKEND, or else cpu."),
]
NumericsOption = Annotated[
    str | None,
    typer.Option("--numerics", metavar="exact|fast", help="Default: MESHTWIN_NUMERICS, or else exact."),
]
MachineOption = Annotated[
    str | None,
    typer.Option(
        "--machine", metavar="|".join(PRODUCTS), help="Default: MESHTWIN_MACHINE, or else the size of the mesh chooses."
    ),
]
RanksOption = Annotated[
    int | None,
    typer.Option("--ranks", metavar="N", min=1, help="Spread the mesh over this many local processes."),
]


@contextmanager
def settings(
    backend: str | None, numerics: str | None, machine: str | None = None, may_be_dry: bool = False
) -> Iterator[None]:
    """Apply `--backend`, `--numerics` and `--machine`. One that was not given keeps its default."""
    with ExitStack() as stack:
        stack.enter_context(meshtwin.backend(meshtwin.get_backend() if backend is None else backend))
        if meshtwin.is_dry_run() and not may_be_dry:
            raise ValueError("the back end is dry, and this command needs values; choose cpu")
        stack.enter_context(meshtwin.numerics(meshtwin.get_numerics() if numerics is None else numerics))
        stack.enter_context(meshtwin.machine(meshtwin.get_machine() if machine is None else machine))
        yield


def mesh_or_default(mesh: str | None, machine: str | None) -> str:
    """`--mesh`, or without it, all of the machine that `--machine` or MESHTWIN_MACHINE names, or else a Galaxy."""
    with meshtwin.machine(meshtwin.get_machine() if machine is None else machine):
        product = PRODUCTS.get(meshtwin.get_machine(), PRODUCTS["galaxy"])
    return "x".join(map(str, product.shape)) if mesh is None else mesh
