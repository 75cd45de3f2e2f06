"""The program's own files that a file imports."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

_NOT_THE_PROGRAM = frozenset(["ttnn", "meshtwin", "tt_lib", "tracy", *sys.stdlib_module_names])


def imported_files(file: Path, nodes: Iterable[ast.AST], roots: Iterable[Path]) -> Iterator[Path]:
    """A module is looked for beside the file, in the folders above it, and in `roots`. Installed packages are not."""
    folder = file.absolute().parent
    places = [folder, *folder.parents, *roots]
    for node in nodes:
        if isinstance(node, ast.Import):
            for each in node.names:
                yield from _found(places, each.name.split("."), [])
        elif isinstance(node, ast.ImportFrom):
            names, parts = [each.name for each in node.names], node.module.split(".") if node.module else []
            bases = [folder, *folder.parents][node.level - 1 : node.level] if node.level else places
            yield from _found(bases, parts, names, is_relative=bool(node.level))


def _found(bases: list[Path], parts: list[str], names: list[str], is_relative: bool = False) -> list[Path]:
    if not is_relative and parts[0] in _NOT_THE_PROGRAM:
        return []
    for base in bases:
        ends = [file for each in (parts, *([*parts, name] for name in names)) if (file := _file(base, each))]
        if ends:
            return [*filter(None, (_file(base, parts[:count]) for count in range(1, len(parts)))), *ends]
    return []


def _file(base: Path, parts: list[str]) -> Path | None:
    path = base.joinpath(*parts)
    choices = [path / "__init__.py", *([path.with_name(f"{path.name}.py")] if parts else [])]
    try:
        return next(filter(Path.is_file, choices), None)
    except OSError:
        return None
