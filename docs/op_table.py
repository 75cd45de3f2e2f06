"""Writes the tables of declared ops in reference/api.md, from their declarations. `make docs` runs it."""

import inspect
import re
from collections import defaultdict
from pathlib import Path

from meshtwin.ops._define.catalogue import DECLARED

PAGE = Path(__file__).parent / "reference" / "api.md"
GENERATED = re.compile(r"(?<=<!-- `make docs` writes from here -->\n).*(?=<!-- to here -->)", re.S)
TITLES = {"ccl": "Collectives", "eltwise": "Elementwise", "kv_cache": "KV cache", "moe": "Mixture of experts"}
TITLES |= {"conv": "Convolution", "pool": "Pools and sampling", "ssm": "State spaces"}


def tables():
    """For each family of `ops/`, its ops and their guesses. Ops with the same status and notes share a row."""
    groups, guesses = (defaultdict(lambda: defaultdict(list)) for _ in range(2))
    for name, declaration in sorted(DECLARED.items()):
        first_paragraph = (inspect.getdoc(declaration.function) or "").split("\n\n")[0]
        row = "verified" if declaration.verified else "read from source", " ".join(first_paragraph.split())
        family = declaration.module.split(".")[2]
        groups[family][row].append(f"`{name}`")
        for guess in declaration.guesses:
            guesses[family][guess].append(f"`{name}`")
    lines = []
    for group, rows in sorted(groups.items()):
        title = TITLES.get(group, group.replace("_", " ").capitalize())
        lines += ["", f"### {title}", "", "| names | status | notes |", "|---|---|---|"]
        for (status, notes), names in rows.items():
            lines.append(" | ".join(["", ", ".join(names), status, notes.replace("|", r"\|"), ""]).strip())
        lines += guess_table(guesses[group])
    return "\n".join([*lines, "", ""])


def guess_table(names_by_guess):
    """Guesses that the same ops make share a row."""
    rows = defaultdict(list)
    for guess, names in names_by_guess.items():
        rows[", ".join(names)].append(guess)
    header = ["", "| ops | [warn](#guesses) for |", "|---|---|"] if rows else []
    return [*header, *(f"| {names} | {'; '.join(own)} |" for names, own in sorted(rows.items()))]


def fresh_page():
    return GENERATED.sub(lambda _: tables(), PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(fresh_page())
