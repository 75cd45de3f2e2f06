"""`meshtwin check`: whether a program's names are here, before it runs."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import meshtwin
from meshtwin.cli.display import print_json, say
from meshtwin.reports.check.survey import Use, survey
from meshtwin.text import columns, counted


def command(
    paths: Annotated[
        list[Path], typer.Argument(metavar="PATH...", help="Python files, notebooks, or folders of them.")
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """List the ttnn names, keywords and methods that some source uses and meshtwin lacks. Exit with 1 if any."""
    paths = [each.expanduser() for each in paths]
    for each in paths:
        if not each.exists():
            raise FileNotFoundError(f"there is no file or folder {str(each)!r}")
    found = survey(paths, meshtwin)
    missing, unverified = (sorted(x.values(), key=lambda each: -each.uses) for x in (found.missing, found.unverified))
    names = len(missing) + len(unverified) + len(found.others)
    if as_json:
        lists = {"missing": [*map(asdict, missing)], "unverified": [*map(asdict, unverified)]}
        print_json({"format_version": 1, "files": found.files, "names": names, **lists, "unread": found.unread})
    else:
        _list("missing", missing)
        _list("unverified", unverified)
        say(*(f"Could not read {file}: {why}" for file, why in found.unread.items()))
        counts = f"{len(missing) or 'none'} missing, {len(unverified) or 'none'} unverified"
        say(
            f"{counted(names, 'ttnn name')} in {counted(found.files, 'file')}: {counts}."
            if names
            else "No file that was read uses ttnn."
        )
    raise typer.Exit(1 if missing or found.unread else 0)


def _list(heading: str, uses: list[Use]) -> None:
    if uses:
        rows = [(x.name, f"{x.uses:,}", x.first + "".join(f"  (there is {each})" for each in x.instead)) for x in uses]
        say(*columns([(heading, "uses", "first at"), *rows], "<><"), "")
