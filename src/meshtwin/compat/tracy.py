"""What `import tracy` gives: signposts, which mark meshtwin's profile."""

from __future__ import annotations

from typing import Any

from meshtwin.ops._define.missing import missing
from meshtwin.runtime import profile
from meshtwin.runtime.source import user_line

__all__ = ["Profiler", "signpost"]


def signpost(header: object, message: object = None) -> None:
    profile.mark(str(header), "" if message is None else str(message), str(user_line()))


class Profiler:
    """Tracy's own profiler of Python code, which has no effect here."""

    def enable(self) -> None:
        pass

    def disable(self) -> None:
        pass


def __getattr__(name: str) -> Any:
    raise missing("tracy", name, __all__, "tracy")
