"""`meshtwin run`: Python's own command line, with `import ttnn` giving meshtwin."""

import os
import runpy
import signal
import sys
import warnings
from collections.abc import Callable
from functools import partial
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Annotated

import typer

import meshtwin
from meshtwin import _stand_in
from meshtwin.cli.options import BackendOption, NumericsOption, RanksOption, settings

_NO_SUCH_SCRIPT = 2  # Python's exit code


def command(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python file, or with -m a module's name.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="Passed to the script.")] = None,
    module: Annotated[bool, typer.Option("-m", help="Run a module, as `python -m` does.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Make every HazardWarning an error.")] = False,
    backend: BackendOption = None,
    numerics: NumericsOption = None,
    ranks: RanksOption = None,
) -> None:
    """Run an unchanged TTNN script, with `import ttnn` giving meshtwin."""
    if not module and not os.path.exists(script):
        typer.echo(f"meshtwin run: there is no file {script!r}; to run a module, put -m before its name", err=True)
        raise typer.Exit(_NO_SUCH_SCRIPT)
    with settings(backend, numerics):
        # The script's own threads and child processes take their defaults from the environment.
        os.environ.update(MESHTWIN_BACKEND=meshtwin.get_backend(), MESHTWIN_NUMERICS=meshtwin.get_numerics())
        if strict:
            warnings.simplefilter("error", meshtwin.HazardWarning)
        _stand_in.install()
        _stand_in.install_for_children()
        sys.argv = [script, *(arguments or [])]
        _as_main(partial(_run_module if module else _run_script, script))


def _put_first_on_path(folder: str) -> None:
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = folder  # where Python put our own launcher's folder


def _run_module(name: str) -> None:
    _put_first_on_path(os.getcwd())
    try:
        runpy.run_module(name, run_name="__main__", alter_sys=True)
    except ImportError as error:
        if _drop_our_frames(error).__traceback__ is None:
            sys.exit(f"meshtwin run: {error}")
        raise


def _run_script(path: str) -> None:
    if os.path.isdir(path):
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
        sys.excepthook(type(error), _drop_our_frames(error), error.__traceback__)
        sys.exit(128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1)


def _drop_our_frames(error: BaseException) -> BaseException:
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals.get("__name__") in (__name__, runpy.__name__):
        frames = frames.tb_next
    return error.with_traceback(frames)
