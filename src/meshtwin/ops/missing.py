"""What a program gets when it asks for a name that TTNN may have and meshtwin lacks."""

from __future__ import annotations

import difflib
from collections.abc import Sequence


class MissingName(AttributeError, NotImplementedError):
    """An AttributeError, so that `hasattr` works."""


def missing(prefix: str, name: str, offered: Sequence[str], within: str = "ttnn") -> MissingName:
    nearest = difflib.get_close_matches(name, offered, n=1, cutoff=0)[0]
    return MissingName(f"{prefix}.{name} is not implemented by meshtwin; the nearest that it has is {within}.{nearest}")
