"""The file in which a search keeps its results so far, so that an interrupted one resumes."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from meshtwin.cli.display import note
from meshtwin.runtime.files import replacing

_VERSION = 1


class Journal:
    """Named JSON values that hold for one `subject`. A file for another subject, or a damaged one, is started anew."""

    def __init__(self, path: Path, subject: object) -> None:
        self._path, self._subject = path, subject
        self._values = _read(path, subject)
        if self._values:
            note(f"Resuming from {path}, which holds {len(self._values)} results.")
        elif path.exists():
            note(f"Starting afresh: {path} is damaged, or is for other weights, text, settings or another release.")

    @staticmethod
    def holds(path: Path, subject: object) -> bool:
        return bool(_read(path, subject))

    def remember(self, name: str, work_out: Callable[[], Any]) -> Any:
        if name not in self._values:
            self._values[name] = work_out()
            document = {"version": _VERSION, "digest": _digest(self._subject, self._values), "values": self._values}
            with replacing(self._path) as draft:
                draft.write_text(json.dumps(document), encoding="utf-8")
        return self._values[name]

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)


def _read(path: Path, subject: object) -> dict[str, Any]:
    try:
        stored = json.loads(path.read_bytes())
        return stored["values"] if stored["digest"] == _digest(subject, stored["values"]) else {}
    except (FileNotFoundError, ValueError, TypeError, KeyError, RecursionError):
        return {}


def _digest(subject: object, values: object) -> str:
    return hashlib.sha256(json.dumps([repr((_VERSION, subject)), values]).encode()).hexdigest()
