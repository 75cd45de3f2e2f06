"""The reports that a command line asks for, which `meshtwin run` and the pytest plugin both offer."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from meshtwin.reports.comparison import compare
from meshtwin.reports.memory import memory_use

HELP = {
    "--compare": "Hold every op to float32, and print the lines that lose the most accuracy, with remedies.",
    "--compare-json": "Compare, and write every line and call.",
    "--compare-html": "Compare, and write a page with plots and the source.",
    "--memory": "Print what L1 and DRAM hold at their peaks.",
}


def check_files(reports: Mapping[str, Path | None], script: str | None = None) -> None:
    """Refuse now what would lose a file, or the report of a long run."""
    taken = {} if script is None else {Path(script).resolve(): "the script"}
    for option, path in reports.items():
        if path is None:
            continue
        if path in taken or path.suffix == ".py":
            raise ValueError(f"{option} would overwrite {taken.get(path, 'a Python file')}, {path}; name another file")
        if path.exists() and not path.is_file():
            raise ValueError(f"{option} {path} is a folder, a pipe or a device; give a file's name")
        folder = next(each for each in path.parents if each.exists())
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise ValueError(f"{option} cannot write {path}: {folder} is not a folder that may be written")
        taken[path] = f"the file of {option}"


@contextmanager
def reported(
    show: Callable[[str], object], compared: bool, json: Path | None, html: Path | None, memory: bool
) -> Iterator[None]:
    """Report however the block ends: what came before a failure often explains it."""
    comparison = use = None
    process, good_exit = os.getpid(), None
    try:
        with ExitStack() as watching:
            if compared or json or html:
                use = (comparison := watching.enter_context(compare())).memory
            elif memory:
                use = watching.enter_context(memory_use())
            try:
                yield
            except SystemExit as end:
                if end.code not in (None, 0) or os.getpid() != process:
                    raise
                good_exit = end  # which the comparison must not take for a failure
    finally:
        if os.getpid() == process:  # and not a child that the script forked
            if comparison is not None:
                show(comparison.table())
                if json:
                    comparison.write_json(json)
                if html:
                    comparison.write_html(html)
            if memory and use is not None:
                show(use.table())
    if good_exit is not None:
        raise good_exit
