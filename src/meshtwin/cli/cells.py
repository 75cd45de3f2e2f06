"""Runs a notebook's cells in order, as one program."""

from __future__ import annotations

import ast
import asyncio
import inspect
import linecache
import os
import sys
import traceback
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

from meshtwin.notebook import code_cells

_FLAGS = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT


class Notebook:
    """A file that is no notebook is a ValueError at once."""

    def __init__(self, path: str) -> None:
        self._path, self._main = Path(path).absolute(), ModuleType("__main__")
        try:
            self._cells = code_cells(self._path.read_bytes())
        except ValueError as error:
            raise ValueError(f"cannot run {path!r}: {error}") from None

    def run(self) -> None:
        """In the notebook's folder, as Jupyter does. A cell's last expression is printed."""
        os.chdir(self._path.parent)
        sys.modules["__main__"], names = self._main, vars(self._main)
        names.update(display=_display, get_ipython=lambda: self._shell)
        sys.excepthook = traceback.print_exception  # Python's own would look for the cells' source on the disk
        for number, source in self._cells.items():
            file = f"{self._path}:cell {number}"
            linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
            try:
                tree = compile(source, file, "exec", _FLAGS | ast.PyCF_ONLY_AST, dont_inherit=True)
            except SyntaxError:
                tree = compile(self._plain(source), file, "exec", _FLAGS | ast.PyCF_ONLY_AST, dont_inherit=True)
            assert isinstance(tree, ast.Module)
            last = tree.body[-1] if tree.body else None
            is_shown = isinstance(last, ast.Expr) and not source.rstrip().endswith(";")
            steps = [(ast.Module(tree.body[: len(tree.body) - is_shown], []), "exec")]
            steps += [(ast.Expression(last.value), "eval")] if is_shown and isinstance(last, ast.Expr) else []  # type: ignore[list-item]
            for part, mode in steps:
                code = compile(part, file, mode, _FLAGS, dont_inherit=True)
                result = eval(code, names)
                if (result := asyncio.run(result) if code.co_flags & inspect.CO_COROUTINE else result) is not None:
                    _display(result)

    def _plain(self, source: str) -> str:
        """With IPython's own syntax as calls, on the same lines."""
        from IPython.core.inputtransformer2 import TransformerManager

        return "\n" * (len(source) - len(source.lstrip("\n"))) + TransformerManager().transform_cell(source)

    @cached_property
    def _shell(self) -> Any:
        """Only a notebook that has magics waits for it to start."""
        from IPython.core.interactiveshell import InteractiveShell
        from traitlets.config import Config

        class Shell(InteractiveShell):
            def enable_matplotlib(self, gui: Any = None) -> tuple[str, str]:
                """There is no page to draw on."""
                import matplotlib

                matplotlib.use("agg")
                return "inline", "agg"

            def showtraceback(self, *args: Any, **kwargs: Any) -> None:
                """A magic that runs a cell, as %%time does, would print its error and go on."""
                raise

        config = Config({"HistoryManager": {"enabled": False}, "InteractiveShell": {"colors": "nocolor"}})
        return Shell.instance(user_module=self._main, config=config)


def _display(*values: Any, **_: Any) -> None:
    for each in values:
        print(repr(each))
