"""A tensor as text, in TTNN's format."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from meshtwin.backends.protocol import NONE
from meshtwin.ops._define import arguments, dense
from meshtwin.runtime import dry
from meshtwin.runtime.settings import current_backend
from meshtwin.runtime.tensor import Tensor
from meshtwin.runtime.transfers import between_traces
from meshtwin.spec import MeshCoordinate
from meshtwin.spec.value import instance, integer, shown

_OPENING = "ttnn.Tensor("
_EDGE = 2  # entries at each end of a dim, in the short profile
_PROFILES = "empty", "short", "full"
_SCIENTIFIC = {"true": True, "false": False, "none": None, "default": None}
_MOST_DIGITS = 150  # which show any float32 exactly


@dataclass
class _Options:
    profile: str = "short"
    scientific: bool | None = None
    precision: int = 4


_options = _Options()


def set_printoptions(*, profile: str, sci_mode: bool | str | None = None, precision: int | None = None) -> None:
    """As in TTNN, what is left out returns to its default."""
    if instance("profile", profile, str).lower() not in _PROFILES:
        raise ValueError(f"profile must be one of {_PROFILES}, not {shown(profile)}")
    if not isinstance(sci_mode, bool | str | None) or str(sci_mode).lower() not in _SCIENTIFIC:
        raise ValueError(f"sci_mode must be True, False, or None or 'default' to choose, not {shown(sci_mode)}")
    _options.precision = _Options.precision if precision is None else integer("precision", precision, high=_MOST_DIGITS)
    _options.profile, _options.scientific = profile.lower(), _SCIENTIFIC[str(sci_mode).lower()]


def as_text(x: Tensor) -> str:
    """Each part that this process holds. It asks no other rank and notes no read, so one rank may print alone."""
    closing = f", shape={x.shape}, dtype=DataType::{x.dtype.name}, layout=Layout::{x.layout.name})"
    if not x.is_allocated():
        return f"{_OPENING}<buffer is not allocated>{closing}"
    mesh, store, backend = x.mesh, x.store, current_backend()
    if mesh is not None:
        between_traces("printing a tensor", mesh)
    own = [device for device in x.devices if store.slots[device] != NONE]
    bodies = dict.fromkeys((store.slots[device] for device in own), "...")
    if dry.is_dry_run():
        dry.warn_of_zeros()
        zeros = np.broadcast_to(np.zeros((), int if x.dtype in arguments.TORCH_INTEGERS else float), x._spec.shape)
        bodies = dict.fromkeys(bodies, "..." if _options.profile == "empty" else _body(zeros))
    elif _options.profile != "empty":
        store.bring(backend)
        for slot in bodies:
            part = dense.values(backend, store.data, store.geometry.format, x._spec.shape, np.array([slot], np.int32))
            bodies[slot] = _body(part[0].cpu().to(arguments.TORCH_INTEGERS.get(x.dtype, torch.float32)).numpy())
    lines = []
    for device in own:
        if mesh is not None and len(mesh.devices) > 1:
            place = MeshCoordinate(divmod(device, mesh.shape[1]))
            lines.append(f"device_id: {mesh.get_device_id(place)}, {place}")
        lines.append(_OPENING + bodies[store.slots[device]] + closing)
    return "\n".join(lines) or f"{_OPENING}<on other ranks>{closing}"


def _body(values: np.ndarray) -> str:
    digits, scientific = _options.precision, _options.scientific
    if values.dtype.kind != "f":
        return _nested(values, "5d", 0)
    if scientific is None:
        sizes = np.abs(values[np.isfinite(values) & (values != 0)])
        least, most = (float(sizes.min()), float(sizes.max())) if sizes.size else (1.0, 1.0)
        scientific = most / least > 1e3 or most > 1e8 or least < 1e-4
    return _nested(values, f"{digits + 7}.{digits}e" if scientific else f"{digits + 3}.{digits}f", 0)


def _nested(values: np.ndarray, style: str, depth: int) -> str:
    if not values.ndim:
        return format(values.item(), style)
    if _options.profile == "short" and len(values) > 2 * _EDGE:
        entries = [_nested(each, style, depth + 1) for each in (*values[:_EDGE], *values[-_EDGE:])]
        entries.insert(_EDGE, " ..." if values.ndim == 1 else "...")
    else:
        entries = [_nested(each, style, depth + 1) for each in values]
    between = " " if values.ndim == 1 else "\n" * min(values.ndim - 1, 2) + " " * (len(_OPENING) + depth + 1)
    return "[" + f",{between}".join(entries) + "]"
