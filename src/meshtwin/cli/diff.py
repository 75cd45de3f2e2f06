"""`meshtwin diff`: whether two tensor files, or two folders of them, hold the same bits."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from meshtwin.cli.display import print_json, say
from meshtwin.reports.differences import differences
from meshtwin.text import counted, one_line

_TROUBLE = 2  # as for diff(1), so that a script can tell it from a difference


def command(
    a: Annotated[Path, typer.Argument(metavar="A", help="A tensor file, or a folder of .tensorbin files.")],
    b: Annotated[Path, typer.Argument(metavar="B", help="Another, from TTNN or from meshtwin.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Compare two tensor files, or folders of them, bit by bit. Exit with 1 if they differ, and 2 if one is unread."""
    found = []
    try:
        for each in differences(a, b):
            found.append(each)
            if not as_json and each.verdict != "same":
                say(one_line(f"{each.name}: {each.verdict}: {each.detail}"))
    except (OSError, ValueError) as error:
        typer.echo(f"meshtwin diff: {one_line(str(error))}", err=True)
        raise typer.Exit(_TROUBLE) from None
    verdicts = Counter(each.verdict for each in found)
    is_same = verdicts.keys() == {"same"}
    if as_json:
        print_json({"format_version": 1, "same": is_same, "files": [*map(asdict, found)]})
    elif is_same:
        say(
            f"Every bit is the same: {counted(sum(x.values for x in found), 'value')} in {counted(len(found), 'file')}."
        )
    else:
        say(f"{counted(len(found), 'file')}: {', '.join(f'{count:,} {name}' for name, count in verdicts.items())}.")
    raise typer.Exit(_TROUBLE if "unreadable" in verdicts else int(not is_same))
