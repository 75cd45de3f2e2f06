"""Charts as files, in the format that their names ask for."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from meshtwin.cli.model_options import check_output
from meshtwin.runtime.files import replacing
from meshtwin.text import printable

_FORMATS = ".png", ".svg", ".pdf"


def check_chart(option: str, path: Path, *inputs: Path | None) -> None:
    check_output(option, path, *inputs)
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"{option} {path} names no format of chart; end it in {', '.join(_FORMATS)}")


def plain(text: str) -> str:
    """Matplotlib would read what lies between dollar signs as mathematics."""
    return printable(text).replace("$", r"\$")


@contextmanager
def chart(path: Path, title: str, panels: int, rows: int = 1) -> Iterator[list[Any]]:
    """Yields the axes of `rows` rows of so many panels, and then writes the file."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(2 + 3.6 * panels, 3.8 * rows), layout="constrained")
    figure.suptitle("\n".join(map(plain, title.split("\n"))))
    axes = list(figure.subplots(rows, panels, squeeze=False).flat)
    for each in axes:
        each.spines[["top", "right"]].set_visible(False)
    yield axes
    with replacing(path) as draft:
        figure.savefig(draft, format=path.suffix[1:].lower(), dpi=110)
