"""How long work tells its caller where it stands."""

from collections.abc import Callable
from typing import TypeAlias

Progress: TypeAlias = Callable[[str, int, int], None]  # what is being done, steps finished, steps in all


def silent(task: str, done: int, total: int) -> None:
    """Report to nobody."""
