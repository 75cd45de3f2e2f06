"""`%load_ext meshtwin`: in Jupyter, `import ttnn` gives meshtwin, and `%%meshtwin` shows the reports under a cell."""

from __future__ import annotations

import shlex
import sys
from contextlib import ExitStack
from typing import Any

from IPython.core.error import UsageError
from IPython.display import display

import meshtwin
from meshtwin import _alias

_REPORTS = {"--compare": "compare", "--memory": "memory_use", "--profile": "profile", "--time": "estimate_time"}
_USAGE = f"give any of {', '.join(_REPORTS)}, or after `%meshtwin` with some of those, `%meshtwin --show`"


class _Shown:
    def __init__(self, report: Any) -> None:
        self._report = report

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        page = {"text/html": self._report._repr_html_()} if hasattr(self._report, "_repr_html_") else {}
        return {"text/plain": self._report.table(), **page}


class _Magic:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._watching: ExitStack | None = None

    def meshtwin(self, line: str, cell: str | None = None) -> None:
        """Show meshtwin's reports: --compare, --memory, --profile or --time.

        `%%meshtwin --compare` covers its own cell. `%meshtwin --compare` covers all cells up to `%meshtwin --show`.
        """
        options = shlex.split(line, comments=True)
        if options == ["--show"] and cell is None and self._watching is not None:
            watching, self._watching = self._watching, None
            watching.close()
        elif not options or not set(options) <= _REPORTS.keys():
            raise UsageError(_USAGE)
        elif cell is not None:
            with _watch(options):
                code = self._shell.transform_cell(cell)
                exec(compile(code, self._shell.compile.cache(code), "exec"), self._shell.user_ns)
        elif self._watching is not None:
            raise UsageError("reports are being made already; end them with `%meshtwin --show`")
        else:
            self._watching = _watch(options)


def _watch(options: list[str]) -> ExitStack:
    """Closing it shows the reports, even if a cell has failed."""
    reports: list[Any] = []
    with ExitStack() as watching:
        watching.callback(lambda: display(*map(_Shown, reports)))
        for option in dict.fromkeys(options):
            reports.append(watching.enter_context(getattr(meshtwin, _REPORTS[option])()))
        return watching.pop_all()


def load_ipython_extension(shell: Any) -> None:
    if sys.modules.get("ttnn", meshtwin) is not meshtwin:
        raise UsageError("another ttnn is imported already; restart the kernel, and run `%load_ext meshtwin` first")
    _alias.install()
    shell.register_magic_function(_Magic(shell).meshtwin, "line_cell")
