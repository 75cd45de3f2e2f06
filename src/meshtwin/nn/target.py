"""The one import through which the layers reach TTNN's API. MESHTWIN_TARGET=ttnn points it at the vendor's package."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["ON_VENDOR", "ttnn"]

_TARGET = os.environ.get("MESHTWIN_TARGET") or "meshtwin"
if _TARGET not in ("meshtwin", "ttnn"):
    raise ValueError(f"MESHTWIN_TARGET is {_TARGET!r}; set it to meshtwin (the default) or ttnn")
ON_VENDOR = _TARGET == "ttnn"

if TYPE_CHECKING:
    import meshtwin as ttnn
else:
    try:
        ttnn = import_module(_TARGET)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"MESHTWIN_TARGET=ttnn needs Tenstorrent's ttnn package ({error}); install it, or unset the variable"
        ) from error
