"""Where this process stands among those that share the mesh."""

from meshtwin import fabric

__all__ = ["count", "rank"]


def rank() -> int:
    """This process's number, from 0. Let rank 0 alone write files."""
    return fabric.current().rank


def count() -> int:
    """How many processes run this program: 1 without `--ranks` or torchrun."""
    return fabric.current().size
