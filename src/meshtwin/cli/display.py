"""Tables on standard output and progress on standard error. Whatever they are given is text, never markup."""

from __future__ import annotations

import json
import math
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from meshtwin.text import printable

_SECONDS_BETWEEN_LINES = 10
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def say(*lines: str) -> None:
    for line in lines:
        print(printable(line))


def note(line: str) -> None:
    print(printable(line), file=sys.stderr)


def stream(text: str) -> None:
    """A piece of a model's answer. Its lines, tabs and joiners stay, and what could drive a terminal is spelt out."""
    print(_CONTROLS.sub(lambda found: printable(found[0]), text), end="", flush=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> None:
    """Columns after the first `text_columns` hold numbers. No cell is cut or wrapped, however narrow the terminal."""
    lines = [[printable(cell) for cell in row] for row in (headings, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        cells = [cell + gaps[at] if at < text_columns else gaps[at] + cell for at, cell in enumerate(line)]
        print("  ".join(cells).rstrip())


def print_json(document: dict[str, Any]) -> None:
    """Strict JSON, in which a figure that is not finite is null."""
    print(json.dumps(json.loads(json.dumps(document), parse_constant=lambda _: None), indent=2))


def megabytes(size: int) -> str:
    return f"{size / 1e6:.{max(1, 2 - math.floor(math.log10(size / 1e6)))}f}"


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """Yields `progress(task, done, total)`: a bar on a terminal, and in a log a line every ten seconds."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    row = bar.add_task("", total=None)
    last_line = time.monotonic()

    def draw(task: str, done: int, total: int) -> None:
        if done == total:
            bar.stop()
        else:
            bar.update(row, description=printable(task), completed=done, total=total)
            bar.start()

    def log(task: str, done: int, total: int) -> None:
        nonlocal last_line
        if done < total and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            note(f"{task}: {done}/{total}")
            last_line = time.monotonic()

    try:
        yield draw if console.is_terminal else log
    finally:
        if console.is_terminal:
            bar.stop()
