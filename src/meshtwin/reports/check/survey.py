"""Which of TTNN's names some source files use, found without running them."""

from __future__ import annotations

import ast
import builtins
import os
import re
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import EnumMeta
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from meshtwin.notebook import code_cells, is_notebook
from meshtwin.ops._define.declaration import DECLARED
from meshtwin.ops._define.missing import MissingName
from meshtwin.ops._define.placeholders import error_of
from meshtwin.reports.check.calls import CallChecker
from meshtwin.reports.check.imports import imported_files

_SUFFIXES = ".py", ".ipynb"
_PACKAGES = "ttnn", "meshtwin"
_OLD_PACKAGE = "tt_lib"  # which TTNN's wheel still ships, and meshtwin has a part of
# IPython's own lines: magics and shell commands, with their continuations, and requests for help.
_MAGIC = re.compile(r"^([ \t]*)(?:(?:[\w, ]+=[ \t]*)?(?:%+[a-zA-Z]|!(?!=))(?:.*\\\n)*.*|\?.*|[\w.*]+\?\??$)", re.M)
_TIMED = re.compile(r"^([ \t]*(?:[\w, ]+=[ \t]*)?)%time(?:it)? +(?:-\w ?\d* +)*", re.M)
_PYTHON_CELL_MAGICS = "%%time", "%%capture", "%%meshtwin"
_MOST_ROOTS = 16
_NOT_THE_PROGRAM = "__pycache__", "site-packages", "node_modules"


@dataclass
class Use:
    name: str
    uses: int
    first: str  # file:line
    instead: Sequence[str] = ()  # names that are near


@dataclass
class Survey:
    files: int = 0  # that use the package
    missing: dict[str, Use] = field(default_factory=dict)
    unverified: dict[str, Use] = field(default_factory=dict)  # ops whose values no recording fixes
    others: dict[str, Use] = field(default_factory=dict)
    unread: dict[str, str] = field(default_factory=dict)  # why, by file


def survey(paths: Sequence[Path], package: ModuleType) -> Survey:
    """Of these files and folders, and of the program's other files that they import."""
    result, look_up = Survey(), cache(partial(_look_up, package))
    guessed = {each.function for each in DECLARED.values() if not each.verified}
    waiting, seen = deque(_files(paths, result.unread)), set()
    listed = [Path(each) for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]
    roots = [
        Path.cwd(),
        *dict.fromkeys((x if x.is_dir() else x.parent).absolute() for x in paths[:_MOST_ROOTS]),
        *listed,
    ]
    while waiting:
        if (real := os.path.realpath(file := waiting.popleft())) in seen:
            continue
        seen.add(real)
        try:
            source = _Source(file, look_up)
            uses = list(source.uses())
        except (OSError, SyntaxError, ValueError, RecursionError, MemoryError) as error:
            result.unread[str(file)] = getattr(error, "strerror", None) or str(error) or "it is nested too deeply"
            continue
        imported = imported_files(file, (node for each in source.nodes.values() for node in each), roots)
        waiting += (_short(x) for x in imported if not {*x.parts}.intersection(_NOT_THE_PROGRAM))
        result.files += bool(uses)
        for name, value, place in uses:
            is_missing, is_guessed = isinstance(value, AttributeError), callable(value) and value in guessed
            kind = result.missing if is_missing else result.unverified if is_guessed else result.others
            near = getattr(value, "near", ()) if is_missing else ()
            kind.setdefault(name, Use(name, 0, f"{file}{place}", near)).uses += 1
    return result


def _short(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def _look_up(package: ModuleType, chain: tuple[str, ...]) -> tuple[str, Any]:
    """The name as far as modules and enums lead, with its value or the error. Classes are not looked into."""
    if chain[0] == _OLD_PACKAGE:
        old: Any = import_module("meshtwin.compat.tt_lib")
        for name in chain[1:]:
            old = getattr(old, name, None)
        return ".".join(chain), AttributeError() if old is None else old
    value: Any = package
    for count, name in enumerate(chain, 1):
        try:
            value = getattr(value, name)
        except (MissingName, AttributeError) as error:
            return ".".join(["ttnn", *chain[: count + (not name[0].isupper()) * len(chain)]]), error
        if (lacking := error_of(value)) is not None:
            return ".".join(["ttnn", *chain[:count]]), lacking
        if not isinstance(value, (ModuleType, EnumMeta)):
            break
    return ".".join(["ttnn", *chain[:count]]), value


def _files(paths: Sequence[Path], unread: dict[str, str]) -> Iterator[Path]:
    def note(error: OSError) -> None:
        unread[error.filename] = error.strerror or ""

    for path in paths:
        if not path.is_dir():
            yield path
            continue
        for folder, folders, names in os.walk(path, onerror=note):
            folders[:] = sorted(each for each in folders if not each.startswith(".") and each not in _NOT_THE_PROGRAM)
            files = (Path(folder, name) for name in sorted(names) if name.lower().endswith(_SUFFIXES))
            yield from filter(Path.is_file, files)


class _Source:
    """One file, by cell. A script is one cell without a name."""

    def __init__(self, file: Path, look_up: Callable[[tuple[str, ...]], tuple[str, Any]]) -> None:
        data, self._look_up = file.read_bytes(), look_up
        if data.startswith((b"\xff\xfe", b"\xfe\xff")):
            raise ValueError("it is UTF-16, which Python cannot run; save it as UTF-8")
        self._is_user = any(each.encode() in data for each in (*_PACKAGES, _OLD_PACKAGE))
        self._trees: dict[str, ast.AST] = {}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of escapes in the program's strings
            try:
                self._trees = _cells(data, file.name) if is_notebook(file) else {"": ast.parse(data, file.name)}
            except (SyntaxError, ValueError):
                if self._is_user:
                    raise
        self.nodes = {cell: _nodes(tree) for cell, tree in self._trees.items()}
        self._aliases: dict[str, tuple[str, ...]] = {"ttnn": ()}  # which a star may have imported

    def uses(self) -> Iterator[tuple[str, Any, str]]:
        """Each name, with its value or an AttributeError, and its place in the file."""
        if not self._is_user:
            return
        aliases = self._aliases
        imported: dict[str, list[tuple[int, tuple[str, ...], str]]] = {cell: [] for cell in self.nodes}
        for cell, node in ((cell, node) for cell, each in self.nodes.items() for node in each):
            for local, chain in _imports(node):
                aliases |= {local: chain} if local else {}
                imported[cell] += [(node.lineno, chain, local)] * bool(chain)
        aliases |= self._starred()
        checker = CallChecker(self._resolve)
        for cell, each in self.nodes.items():
            found = [(node.lineno, *_chain(node)) for node in each if isinstance(node, (ast.Attribute, ast.Name))]
            found = [(line, root, aliases[root] + rest) for line, root, rest in found if root in aliases]
            used = {root for _, root, _ in found}
            places = [(line, chain) for line, _, chain in found if chain]
            places += [(line, chain) for line, chain, local in imported[cell] if local not in used]
            yield from ((*self._look_up(chain), f"{cell}:{line}") for line, chain in sorted(places))
            for line, name in sorted(checker.lacking(self._trees[cell])):
                yield name, AttributeError(), f"{cell}:{line}"

    def _starred(self) -> dict[str, tuple[str, ...]]:
        """After `from ttnn import *`, the names that nothing else in the file explains."""
        every = [node for each in self.nodes.values() for node in each if isinstance(node, ast.ImportFrom)]
        stars = [(node.module or "").split(".") for node in every if node.names[0].name == "*"]
        if len(stars) != 1 or stars[0][0] not in _PACKAGES:
            return {}
        read: set[str] = set()
        bound = {*vars(builtins), "__file__", "display", "get_ipython"}
        for node in (node for tree in self._trees.values() for node in ast.walk(tree)):
            if isinstance(node, ast.Name):
                (read if isinstance(node.ctx, ast.Load) else bound).add(node.id)
            else:
                bound |= {str(getattr(node, each, "")).partition(".")[0] for each in ("name", "asname", "arg")}
        return {name: (*stars[0][1:], name) for name in read - bound - self._aliases.keys()}

    def _resolve(self, node: ast.AST) -> tuple[str, Any] | None:
        root, rest = _chain(node)
        if root not in self._aliases or not (chain := self._aliases[root] + rest):
            return None
        name, value = self._look_up(chain)
        return (name, value) if name.count(".") == len(chain) else (name, None)


def _cells(data: bytes, name: str) -> dict[str, ast.AST]:
    trees: dict[str, ast.AST] = {}
    for at, source in code_cells(data).items():
        if not source.lstrip().startswith("%%") or source.lstrip().startswith(_PYTHON_CELL_MAGICS):
            try:
                trees[f":cell {at}"] = ast.parse(source)
            except SyntaxError:
                plain = _MAGIC.sub(lambda x: f"{x[1]}pass" + "\n" * x[0].count("\n"), _TIMED.sub(r"\1", source))
                trees[f":cell {at}"] = ast.parse(plain, f"cell {at} of {name}")
    return trees


def _nodes(tree: ast.AST) -> list[Any]:
    """Imports, and dotted names as wholes. `ast.walk` would take several times as long as parsing does."""
    found: list[Any] = []
    waiting: list[Any] = [tree]
    while waiting:
        node = waiting.pop()
        kind = type(node)
        if kind is list:
            waiting += node
        elif kind in (ast.Name, ast.Import, ast.ImportFrom) or (kind is ast.Attribute and _chain(node)[0]):
            found.append(node)
        elif kind is not ast.Constant and isinstance(node, ast.AST):
            waiting += [getattr(node, name, None) for name in node._fields]
    return found


def _chain(node: Any) -> tuple[str, tuple[str, ...]]:
    """The first name of `a.b.c`, if it starts with one, and the others."""
    names: tuple[str, ...] = ()
    while type(node) is ast.Attribute:
        names, node = (node.attr, *names), node.value
    return node.id if type(node) is ast.Name else "", names


def _imports(node: ast.AST) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each name that it binds to a part of the package, with the way there. A module that it only loads has no name."""
    if isinstance(node, ast.Import):
        for each in node.names:
            package, *chain = each.name.split(".")
            if package in _PACKAGES:
                yield each.asname or "", tuple(chain)
                yield "" if each.asname else package, ()
            elif package == _OLD_PACKAGE:
                yield each.asname or package, (package, *chain) if each.asname else (package,)
    elif isinstance(node, ast.ImportFrom) and not node.level:
        package, *chain = (node.module or "").split(".")
        chain = [package] * (package == _OLD_PACKAGE) + chain
        for each in node.names if package in (*_PACKAGES, _OLD_PACKAGE) else ():
            yield ("", tuple(chain)) if each.name == "*" else (each.asname or each.name, (*chain, each.name))
