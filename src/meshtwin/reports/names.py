"""Which of TTNN's names some source files use, found without running them."""

from __future__ import annotations

import ast
import json
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import EnumMeta
from pathlib import Path
from types import ModuleType
from typing import Any

from meshtwin.ops._define.declaration import DECLARED
from meshtwin.ops._define.missing import MissingName

_SUFFIXES = ".py", ".ipynb"
_PACKAGES = "ttnn", "meshtwin"
_MAGIC = re.compile(r"^(\s*)(?:[\w, ]+=\s*)?[%!].*", re.M)  # IPython's own lines
_PYTHON_CELL_MAGICS = "%%time", "%%capture"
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
    result, verdicts = Survey(), {}
    guessed = {each.function for each in DECLARED.values() if not each.verified}
    for file in dict.fromkeys(_files(paths, result.unread)):
        try:
            uses = list(_uses(file))
        except (OSError, SyntaxError, ValueError, RecursionError, MemoryError) as error:
            result.unread[str(file)] = getattr(error, "strerror", None) or str(error) or "it is nested too deeply"
            continue
        result.files += bool(uses)
        for chain, place in uses:
            if chain not in verdicts:
                verdicts[chain] = _look_up(package, chain)
            name, value = verdicts[chain]
            is_missing = isinstance(value, AttributeError)
            kind = (
                result.missing
                if is_missing
                else result.unverified
                if callable(value) and value in guessed
                else result.others
            )
            kind.setdefault(
                name, Use(name, 0, f"{file}{place}", getattr(value, "near", ()) if is_missing else ())
            ).uses += 1
    return result


def _look_up(package: ModuleType, chain: tuple[str, ...]) -> tuple[str, Any]:
    """The name as far as modules and enums lead, with its value or the error. Classes are not looked into."""
    value: Any = package
    for count, name in enumerate(chain, 1):
        try:
            value = getattr(value, name)
        except (MissingName, AttributeError) as error:
            return ".".join(["ttnn", *chain[: count + (not name[0].isupper()) * len(chain)]]), error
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
            files = (Path(folder, name) for name in sorted(names) if name.endswith(_SUFFIXES))
            yield from filter(Path.is_file, files)


def _uses(file: Path) -> Iterator[tuple[tuple[str, ...], str]]:
    data = file.read_bytes()
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise ValueError("it is UTF-16, which Python cannot run; save it as UTF-8")
    if not any(each.encode() in data for each in _PACKAGES):
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of escapes in the program's strings
        cells = _cells(data, file.name) if file.suffix == ".ipynb" else {"": ast.parse(data, file.name)}
    nodes = {cell: _nodes(tree) for cell, tree in cells.items()}
    aliases: dict[str, tuple[str, ...]] = {"ttnn": ()}  # which a star may have imported
    imported: dict[str, list[tuple[int, tuple[str, ...], str]]] = {cell: [] for cell in cells}
    for cell, node in ((cell, node) for cell, each in nodes.items() for node in each):
        for local, chain in _imports(node):
            aliases |= {local: chain} if local else {}
            imported[cell] += [(node.lineno, chain, local)] * bool(chain)
    for cell, each in nodes.items():
        found = [(node.lineno, *_chain(node)) for node in each if isinstance(node, (ast.Attribute, ast.Name))]
        found = [(line, root, aliases[root] + rest) for line, root, rest in found if root in aliases]
        used = {root for _, root, _ in found}
        places = [(line, chain) for line, _, chain in found if chain]
        places += [(line, chain) for line, chain, local in imported[cell] if local not in used]
        yield from ((chain, f"{cell}:{line}") for line, chain in sorted(places))


def _cells(data: bytes, name: str) -> dict[str, ast.AST]:
    try:
        cells = json.loads(data)["cells"]
        sources = {at: "".join(each["source"]) for at, each in enumerate(cells, 1) if each["cell_type"] == "code"}
    except (KeyError, TypeError, json.JSONDecodeError):
        raise ValueError("it is not a notebook of format 4") from None
    trees: dict[str, ast.AST] = {}
    for at, source in sources.items():
        if not source.startswith("%%") or source.startswith(_PYTHON_CELL_MAGICS):
            try:
                trees[f":cell {at}"] = ast.parse(source)
            except SyntaxError:
                plain = _MAGIC.sub(r"\1pass", re.sub(r"(?m)^(\s*)%time(?:it)? ", r"\1", source))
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
    elif isinstance(node, ast.ImportFrom) and not node.level:
        package, *chain = (node.module or "").split(".")
        for each in node.names if package in _PACKAGES else ():
            yield ("", tuple(chain)) if each.name == "*" else (each.asname or each.name, (*chain, each.name))
