"""`meshtwin run`: Python's own command line, with `import ttnn` giving meshtwin."""

import os
import pkgutil
import runpy
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import typer

import meshtwin
from meshtwin import _alias
from meshtwin.cli.cells import Notebook
from meshtwin.cli.options import BackendOption, MachineOption, NumericsOption, RanksOption, settings
from meshtwin.cli.ranks import relaunch
from meshtwin.notebook import is_notebook
from meshtwin.reports.requested import HELP, check_files, reported
from meshtwin.reports.requested_time import TIME_HELP, TimeRequest
from meshtwin.runtime.dry import DRY_HELP

_LAUNCHERS = __name__, runpy.__name__, Notebook.__module__
_CANNOT_OPEN = 2  # Python's exit code


def _file_option(name: str, help: str) -> Any:
    return typer.Option(name, metavar="FILE", dir_okay=False, writable=True, help=help)


def command(
    script: Annotated[
        str, typer.Argument(metavar="SCRIPT", help="A Python file, a notebook, or with -m a module's name.")
    ],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="Passed to the script.")] = None,
    module: Annotated[bool, typer.Option("-m", help="Run a module, as `python -m` does.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Make every HazardWarning an error.")] = False,
    dry: Annotated[bool, typer.Option("--dry", help=DRY_HELP)] = False,
    table: Annotated[bool, typer.Option("--profile", help="Print a table of the ops to standard error.")] = False,
    csv: Annotated[Path | None, _file_option("--profile-csv", "Write one row for each op.")] = None,
    trace: Annotated[Path | None, _file_option("--profile-trace", "Write a timeline that Perfetto opens.")] = None,
    compare: Annotated[bool, typer.Option("--compare", help=HELP["--compare"])] = False,
    json: Annotated[Path | None, _file_option("--compare-json", HELP["--compare-json"])] = None,
    html: Annotated[Path | None, _file_option("--compare-html", HELP["--compare-html"])] = None,
    memory: Annotated[bool, typer.Option("--memory", help=HELP["--memory"])] = False,
    time: Annotated[bool, typer.Option("--time", help=TIME_HELP["--time"])] = False,
    time_json: Annotated[Path | None, _file_option("--time-json", TIME_HELP["--time-json"])] = None,
    time_html: Annotated[Path | None, _file_option("--time-html", TIME_HELP["--time-html"])] = None,
    perf_report: Annotated[
        Path | None, typer.Option("--perf-report", metavar="FOLDER", file_okay=False, help=TIME_HELP["--perf-report"])
    ] = None,
    host_us: Annotated[float | None, typer.Option("--host-us", metavar="N", help=TIME_HELP["--host-us"])] = None,
    machine: MachineOption = None,
    backend: BackendOption = None,
    numerics: NumericsOption = None,
    ranks: RanksOption = None,
) -> None:
    """Run an unchanged TTNN script, with `import ttnn` giving meshtwin. Options go before the script's name."""
    if not module and not os.access(script, os.R_OK):
        cause = "it may not be read" if os.path.exists(script) else "no such file (a module's name goes after -m)"
        typer.echo(f"meshtwin run: cannot open {script!r}: {cause}", err=True)
        raise typer.Exit(_CANNOT_OPEN)
    csv, trace, json, html = (x and x.resolve() for x in (csv, trace, json, html))  # the script may change folder
    timed = TimeRequest.of(Path.cwd(), time, time_json, time_html, perf_report, host_us)
    files = {"--profile-csv": csv, "--profile-trace": trace, "--compare-json": json, "--compare-html": html}
    check_files(files | timed.files(), script)
    notebook = Notebook(script) if not module and is_notebook(script) else None
    if dry and backend not in (None, "dry"):
        raise ValueError(f"--dry computes nothing, so it takes no --backend {backend}; leave one of them out")
    with settings("dry" if dry else backend, numerics, machine, may_be_dry=True):
        relaunch(ranks)
        # Exit handlers and child processes outlive this block, and take their settings from the environment.
        os.environ.update(
            MESHTWIN_BACKEND=meshtwin.get_backend(),
            MESHTWIN_NUMERICS=meshtwin.get_numerics(),
            MESHTWIN_MACHINE=meshtwin.get_machine(),
        )
        if strict:
            os.environ["MESHTWIN_STRICT"] = "1"
        _alias.install()
        _alias.install_for_children()
        sys.argv = [script, *(arguments or [])]
        profiled = _profiled(table, csv, trace) if table or csv or trace else nullcontext()
        with reported(_show, compare, json, html, memory), timed.reported(_show), profiled:
            if notebook is not None:
                _put_first_on_path(os.path.dirname(os.path.realpath(script)))
            _as_main(notebook.run if notebook else partial(_run_module if module else _run_script, script))


def _show(report: str) -> None:
    with suppress(OSError, ValueError):  # the script or its reader may have closed it
        sys.stdout.flush()  # so that in one log, the report follows what the script printed
    print(f"\n{report}", file=sys.stderr)


@contextmanager
def _profiled(table: bool, csv: Path | None, trace: Path | None) -> Iterator[None]:
    """Report the ops however the script ends: those before a failure often explain it."""
    try:
        with meshtwin.profile() as profile:
            try:
                yield
            except SystemExit as end:
                if end.code not in (None, 0):
                    raise  # other ranks may have gone, so the profile must not wait for their part
    finally:
        if table:
            print(profile.table(), file=sys.stderr)
        if csv:
            profile.write_csv(csv)
        if trace:
            profile.write_trace(trace)


def _put_first_on_path(folder: str) -> None:
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = folder  # where Python put our own launcher's folder


def _run_module(name: str) -> None:
    _put_first_on_path(os.getcwd())
    runpy.run_module(name, run_name="__main__", alter_sys=True)


def _run_script(path: str) -> None:
    if pkgutil.get_importer(path) is not None:  # a folder or a zip file, which holds a __main__.py
        _put_first_on_path(os.path.abspath(path))
        runpy.run_path(path, run_name="__main__")
        return
    # runpy would make __file__ relative or argv[0] absolute, and drop the module before the exit handlers run.
    _put_first_on_path(os.path.dirname(os.path.realpath(path)))
    loader = SourceFileLoader("__main__", os.path.abspath(path))
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__, main.__loader__ = loader.path, loader
    exec(compile(loader.get_data(loader.path), loader.path, "exec"), vars(main))


def _as_main(program: Callable[[], None]) -> None:
    """End as Python would if the program raises: with its traceback, and the same exit code."""
    try:
        program()
    except (Exception, KeyboardInterrupt) as error:
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_globals.get("__name__") in _LAUNCHERS:
            frames = frames.tb_next
        if frames is None and isinstance(error, ImportError):  # there was no module to run
            sys.exit(f"meshtwin run: {error}")
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1)
