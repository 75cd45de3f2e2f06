"""Gathers the commands, and reports a user's mistake in one line."""

import functools
import gc
import os
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer

from meshtwin.cli import acceptance, bench, check, diff, estimate, evaluate, generate, mlp, run, tune
from meshtwin.text import one_line

# What bad input, a missing file or a missing feature raises. Refusals are RuntimeErrors.
_MISTAKES = (ValueError, OSError, RuntimeError, MemoryError, ImportError)

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)


def _register(name: str, command: Callable[..., None], **context_settings: Any) -> None:
    @functools.wraps(command)
    def reporting(**arguments: Any) -> None:
        try:
            command(**{key: _at_home(value) for key, value in arguments.items()})
        except (typer.Exit, typer.Abort, BrokenPipeError):
            raise
        except _MISTAKES as error:
            typer.echo(f"meshtwin {name}: {one_line(str(error)) or type(error).__name__}", err=True)
            raise typer.Exit(1) from error

    app.command(name, context_settings=context_settings)(reporting)


def _at_home(argument: Any) -> Any:
    """A shell leaves the tilde of `--output=~/plan.json` alone."""
    return Path(os.path.expanduser(argument)) if isinstance(argument, Path) else argument


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"meshtwin {version('meshtwin')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")] = False,
) -> None:
    """Run TTNN mesh programs on this machine, with the arithmetic of Wormhole or Blackhole."""


_register("run", run.command, allow_interspersed_args=False)  # what follows the script is the script's
_register("check", check.command)
_register("diff", diff.command)
_register("estimate", estimate.command)
_register("mlp", mlp.command)
_register("generate", generate.command)
_register("eval", evaluate.command)
_register("tune", tune.command)
_register("bench", bench.command)
_register("acceptance", acceptance.command)


def main() -> None:
    gc.freeze()  # What was imported stays, and searching it for garbage costs a command half a second.
    app(prog_name="meshtwin")
