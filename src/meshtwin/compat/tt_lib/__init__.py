"""TTNN's old package `tt_lib`, as far as tt-metal's models import it."""

from types import ModuleType

from meshtwin.compat.tt_lib import fallback_ops, softmax, utils

fused_ops = ModuleType("tt_lib.fused_ops")
vars(fused_ops).update(softmax=softmax, __path__=[])
vars(fallback_ops).update(fallback_ops=fallback_ops, __path__=[])

SUBMODULES = {
    "fallback_ops": fallback_ops,
    "fallback_ops.fallback_ops": fallback_ops,
    "fused_ops": fused_ops,
    "fused_ops.softmax": softmax,
    "utils": utils,
}
