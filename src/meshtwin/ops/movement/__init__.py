"""Ops that move values about within each device's part."""

from meshtwin.ops.movement.joining import concat
from meshtwin.ops.movement.permuting import permute, transpose
from meshtwin.ops.movement.reshaping import reshape
from meshtwin.ops.movement.slicing import getitem, slice

__all__ = ["concat", "getitem", "permute", "reshape", "slice", "transpose"]
