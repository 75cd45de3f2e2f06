"""What a program gets when it asks for a name that TTNN may have and meshtwin lacks."""

from __future__ import annotations

import difflib
from collections.abc import Sequence

_LONGEST = 100  # of a name, as far as it is compared
_NEAR = 0.86  # one slip in a long name. In a short one it makes another op: sin, sinh


class MissingName(AttributeError, NotImplementedError):
    """An AttributeError, so that `hasattr` works."""

    near: Sequence[str] = ()


def missing(prefix: str, name: str, offered: Sequence[str], within: str = "ttnn") -> MissingName:
    """`offered` are the names `within` that it may have been meant for. One in another namespace is near too."""
    lasts: dict[str, str] = {}
    for each in offered:
        lasts.setdefault(each.rpartition(".")[2].lower(), each)
    asked = name.lower()[:_LONGEST]
    swaps = (f"{asked[:at]}{asked[at + 1]}{asked[at]}{asked[at + 2 :]}" for at in range(len(asked) - 1))
    exact = [each for each in (asked, f"get_{asked}", f"{asked}_async", *swaps) if each in lasts]
    near = [f"{within}.{lasts[each]}" for each in exact[:1] or difflib.get_close_matches(asked, lasts, 1, _NEAR)]
    error = MissingName(f"{prefix}.{name} is not implemented by meshtwin" + "".join(f"; it has {x}" for x in near))
    error.near = near
    return error
