"""Back ends: the arithmetic, on packed buffers, with no knowledge of meshes."""

from functools import cache
from importlib import import_module

from meshtwin.backends.protocol import Backend

NAMES = ("cpu", "reference", "cuda")


@cache
def load(name: str) -> Backend:
    """The back end of this name. Each module is imported on first use and offers `create()`."""
    if name not in NAMES:
        raise ValueError(f"there is no back end {name!r}; set MESHTWIN_BACKEND or --backend to {', '.join(NAMES)}")
    return import_module(f"meshtwin.backends.{name}").create()
