"""Writes the tables of declared ops in reference/api.md, from their declarations. `make docs` runs it."""

import inspect
import re
from collections import defaultdict
from pathlib import Path

from meshtwin.ops._define.catalogue import DECLARED

PAGE = Path(__file__).parent / "reference" / "api.md"
GENERATED = re.compile(r"(?<=<!-- `make docs` writes from here -->\n).*(?=<!-- to here -->)", re.S)
TITLES = {"ccl": "Collectives", "eltwise": "Elementwise", "kv_cache": "KV cache", "moe": "Mixture of experts"}
TITLES |= {"conv": "Convolution", "pool": "Pools and sampling"}


def tables():
    """One for each family of `ops/`. Ops with the same status and notes share a row."""
    groups = defaultdict(lambda: defaultdict(list))
    for name, declaration in sorted(DECLARED.items()):
        first_paragraph = (inspect.getdoc(declaration.function) or "").split("\n\n")[0]
        row = "verified" if declaration.verified else "read from source", " ".join(first_paragraph.split())
        groups[declaration.module.split(".")[2]][row].append(f"`{name}`")
    lines = []
    for group, rows in sorted(groups.items()):
        title = TITLES.get(group, group.replace("_", " ").capitalize())
        lines += ["", f"### {title}", "", "| names | status | notes |", "|---|---|---|"]
        for (status, notes), names in rows.items():
            lines.append(" | ".join(["", ", ".join(names), status, notes.replace("|", r"\|"), ""]).strip())
    return "\n".join([*lines, "", ""])


def fresh_page():
    return GENERATED.sub(lambda _: tables(), PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(fresh_page())
