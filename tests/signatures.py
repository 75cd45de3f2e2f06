"""TTNN's names and calls, as conformance/tables has them."""

import re
from pathlib import Path
from typing import NamedTuple

TABLES = Path(__file__).resolve().parent.parent / "conformance" / "tables"


class Argument(NamedTuple):
    name: str
    type: str
    default: str | None  # as the table spells it
    by_position: bool
    by_name: bool


class Form(NamedTuple):
    """One line of the table. `inspect.Signature` cannot hold it: a required argument may follow an optional one."""

    name: str
    arguments: list[Argument]

    @property
    def positional(self):
        return [each.name for each in self.arguments if each.by_position]

    def takes(self, given, named):
        filled = self.positional[: len(given)]
        open_to_names = {each.name for each in self.arguments if each.by_name} - {*filled}
        required = {each.name for each in self.arguments if each.default is None}
        return len(filled) == len(given) and {*named} <= open_to_names and required <= {*filled, *named}


def _split(text):
    """At the commas outside brackets."""
    pieces, depth = [""], 0
    for letter in text:
        depth += (letter in "([{") - (letter in ")]}")
        if letter == "," and not depth:
            pieces.append("")
        else:
            pieces[-1] += letter
    return [each.strip() for each in pieces if each]


def _form(name, text):
    pieces, arguments = _split(text), []
    for at, piece in enumerate(pieces):
        if piece not in ("*", "/"):
            fields = re.fullmatch(r"(\w+)(?:: (.+?))?(?: ?= ?(.+))?", piece)
            by_position, by_name = "*" not in pieces[:at], "/" not in pieces[at:]
            arguments.append(Argument(fields[1], fields[2] or "", fields[3], by_position, by_name))
    return Form(name, arguments)


_TEXT = (TABLES / "signatures.txt").read_text()
FORMS = [_form(*each) for each in re.findall(r"^([\w.]+)\((.*)\)(?: -> .*)?$", _TEXT, re.M)]
MEMBERS = {
    f"{enum}.{member}" for enum, listed in re.findall(r"^(\w+): (.*)", _TEXT, re.M) for member in listed.split(", ")
}
NAMES = {*re.findall(r"^[\w.]+$", (TABLES / "names.txt").read_text(), re.M), *MEMBERS, *(each.name for each in FORMS)}


def forms_of(name):
    return [each for each in FORMS if each.name == name]
