"""Sets of weak references that drop the dead at once, so that `len` counts the living.

Views and copies are on the path of tiny ops, and `weakref.WeakSet` runs Python code to be made, added to and counted.
"""

from __future__ import annotations

import weakref
from typing import Any, TypeAlias

Alive: TypeAlias = set[weakref.ref[Any]]


def joined(members: Alive | None, founder: object, newcomer: object) -> Alive:
    """`members` with the newcomer. If there are none yet, it starts with the founder."""
    if members is None:
        members = set()
        members.add(weakref.ref(founder, members.discard))
    members.add(weakref.ref(newcomer, members.discard))
    return members
