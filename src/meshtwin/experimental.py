"""The ops that TTNN keeps under `experimental`."""

from meshtwin.ops._define.catalogue import declared_in as _declared_in
from meshtwin.ops._define.declaration import DECLARED as _DECLARED
from meshtwin.ops._define.placeholders import stand_in as _stand_in
from meshtwin.ops.transformer.bert_heads import concatenate_heads

__all__ = ["concatenate_heads"]
__all__ += _declared_in("experimental")
globals().update(_declared_in("experimental"))


def __getattr__(name: str) -> object:
    return _stand_in("ttnn.experimental", name, lambda: [*(f"experimental.{each}" for each in __all__), *_DECLARED])
