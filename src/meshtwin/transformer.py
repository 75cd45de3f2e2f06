"""The ops that TTNN keeps under `transformer`."""

from meshtwin.ops._define.catalogue import declared_in as _declared_in
from meshtwin.ops._define.declaration import DECLARED as _DECLARED
from meshtwin.ops._define.missing import missing as _missing

__all__ = list(_declared_in("transformer"))
globals().update(_declared_in("transformer"))


def __getattr__(name: str) -> object:
    raise _missing("ttnn.transformer", name, [*(f"transformer.{each}" for each in __all__), *_DECLARED])
