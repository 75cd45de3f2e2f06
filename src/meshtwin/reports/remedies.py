"""A line's worst call, made again with other arguments on a mesh that the program never sees."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from meshtwin.backends.formats import Geometry, format_of, stored_format
from meshtwin.ops._define import dense
from meshtwin.ops._define.declaration import Rows
from meshtwin.ops._define.ideals import found, mapped
from meshtwin.reports.changes import WIDER, Change, changes, name_of
from meshtwin.reports.compared_call import ComparedCall, Signal, Values, between, fitted
from meshtwin.reports.distances import distance, total
from meshtwin.reports.golden import GoldenValues, Handle, Parts, decoded, each_once, unpacked
from meshtwin.rules.placement import MeshTopology, replicated
from meshtwin.runtime import observers, results
from meshtwin.runtime.mesh import MeshDevice, rehearsal_mesh
from meshtwin.runtime.semaphore import GlobalSemaphore
from meshtwin.runtime.settings import current_backend, get_numerics, numerics
from meshtwin.runtime.source import user_line
from meshtwin.runtime.store import Devices, jobs
from meshtwin.runtime.tensor import Tensor
from meshtwin.runtime.weight_queue import GlobalCircularBuffer
from meshtwin.spec import (
    BufferType,
    CoreRangeSet,
    DataType,
    MeshShape,
    SubDevice,
    TensorSpec,
    UnverifiedWarning,
)
from meshtwin.spec.dtypes import INTEGERS

_Ideals = dict[tuple[Devices, DataType | None], list[Parts]]  # by devices, and by the dtype that was widened
_SAMPLE = 2**22  # values of the operands, beyond which further devices or rows are not tried


@dataclass(frozen=True)
class Remedy:
    """A change that TTNN accepts, and the own error that the line's worst call has with it."""

    change: str
    own_error: float
    verified: bool = True  # false if the changed call's bits are a guess


class Case(Protocol):
    def remedies(self) -> Iterator[Remedy]:
        """From the cheapest to the dearest."""


class UploadCase:
    def __init__(self, source: Parts, dtype: DataType) -> None:
        parts = [each.reshape(-1, each.shape[-1] if each.ndim else 1) for each in dict.fromkeys(source.values())]
        step = math.ceil(len(parts) * parts[0].numel() / _SAMPLE)
        self._rows, self._dtype = torch.cat([each[::step] for each in parts]), dtype

    def remedies(self) -> Iterator[Remedy]:
        backend, shape, dtype = current_backend(), tuple(self._rows.shape), self._dtype
        while dtype in WIDER and (dtype is self._dtype or dtype is not DataType.BFLOAT16):
            format = format_of(dtype := WIDER[dtype])
            data = dense.fill(
                backend, backend.empty(1, Geometry.of(shape, format)), format, self._rows.to(backend.device)
            )
            yield Remedy(
                f"dtype={name_of(dtype)}", distance([unpacked(data, format, shape, [0])[0]], [self._rows]).error
            )


@dataclass(eq=False)
class _Saved:
    spec: TensorSpec
    topology: MeshTopology
    parts: Parts | None  # a destination has none
    unrounded: Parts | None  # what it would hold in a wider dtype


class OpCase:
    """It holds values, and no tensor or store."""

    def __init__(self, step: ComparedCall, mesh: MeshDevice, made: Sequence[Handle], golden: GoldenValues) -> None:
        self._function, self._mesh, self._lowest = step.declaration.function, mesh, step.lowest_in_l1
        self._dtype, self._numerics = made[-1].spec.dtype, get_numerics()
        self._sub_devices = [SubDevice([each]) for each in mesh.sub_devices.workers]
        self._together = step.declaration.across_devices
        devices = step.devices(made[0])
        if not self._together:
            distinct = {tuple(id(step.actual[x][device]) for x in step.operands): device for device in devices}
            size = sum(math.prod(each.spec.shape) for each in step.operands)
            devices = tuple(distinct.values())[: max(_SAMPLE // max(size, 1), 1)]
        saved: dict[Handle, _Saved] = {}

        def kept(x: Handle, values: Values) -> Parts | None:
            if x not in values:
                return None
            parts = values[x] if self._together else {device: values[x][device] for device in devices}
            return each_once(parts, torch.clone) if golden.is_edited(x) else parts

        def save(x: Handle) -> _Saved:
            unrounded = kept(x, step.ideal) if x.spec.dtype is self._dtype else None
            return saved.setdefault(x, _Saved(x.spec, x.topology, kept(x, step.actual), unrounded))

        self._arguments: tuple[list[Any], dict[str, Any]] = mapped((list(step.given), step.named), Handle, save)
        self._declaration, self._devices = step.declaration, devices

    def remedies(self) -> Iterator[Remedy]:
        with observers.detached(), numerics(self._numerics):
            ideals: _Ideals = {}
            for change in changes(self._function, *self._arguments, self._dtype, self._mesh.machine):
                with warnings.catch_warnings(record=True) as warned:
                    warnings.simplefilter("always")
                    try:
                        groups = [self._devices] if self._together else [(each,) for each in self._devices]
                        tried = [self._tried(change, each, ideals) for each in groups]
                    except Exception:  # TTNN refuses it, or meshtwin lacks it
                        continue
                error = max(total(each).error for each in zip(*tried, strict=True))
                yield Remedy(str(change), error, all(x.category is not UnverifiedWarning for x in warned))

    def _tried(self, change: Change, devices: Devices, ideals: _Ideals) -> list[Any]:
        mesh = rehearsal_mesh(self._mesh, self._mesh.shape if self._together else MeshShape(1, 1))
        mesh.load_sub_device_manager(mesh.create_sub_device_manager(self._sub_devices, 0))
        sources = mesh.devices if self._together else devices
        tensors: dict[_Saved, Tensor] = {}

        def real_argument(each: Any) -> Any:
            if isinstance(each, _Saved):
                if each not in tensors:
                    tensors[each] = _placed(each, mesh, sources, change.widened)
                return tensors[each]
            if isinstance(each, DataType):
                return WIDER[each] if each is change.widened else each
            if isinstance(each, Signal):
                if isinstance(each.place, CoreRangeSet):
                    return GlobalSemaphore(mesh, each.place, BufferType.L1)
                return GlobalCircularBuffer(mesh, each.place, BufferType.L1)  # it is empty, so the named weight counts
            return mesh

        given, named = mapped(self._arguments, (_Saved, DataType, Signal, MeshDevice), real_argument)
        if (taken := mesh.l1.lowest() - self._lowest) > 0:
            mesh.l1.allocate(mesh, taken, "the program's other tensors", user_line())
        places = devices if self._together else (0,)
        if (key := (devices, change.widened)) not in ideals:
            step = ComparedCall(self._declaration, given, named, mesh)
            step.begin(GoldenValues())
            ideals[key] = [
                each_once(x, lambda y: y.whole() if isinstance(y, Rows) else y)
                for x in step.evaluate(step.actual, places)
            ]
        made = found(self._function(*given, **change.keywords(named)), Tensor)
        pairs = [
            (decoded(Handle(x)), ideal) for x, ideal in zip(made, ideals[key], strict=False) if x.dtype not in INTEGERS
        ]
        return [between(actual, fitted(ideal, actual)) for actual, ideal in pairs]


def case_of(step: ComparedCall, made: Sequence[Handle], golden: GoldenValues) -> Case:
    """The host only converts, and rounds as an upload does."""
    if step.mesh is not None:
        return OpCase(step, step.mesh, made, golden)
    return UploadCase(step.actual[step.operands[0]], made[0].spec.dtype)


def _placed(x: _Saved, mesh: MeshDevice, sources: Devices, widened: DataType | None) -> Tensor:
    spec, held, backend = x.spec, x.parts, current_backend()
    if spec.dtype is widened:
        spec, held = spec.replace(dtype=WIDER[widened]), x.unrounded
    tensor = results.on_mesh(spec, x.topology if len(sources) > 1 else replicated(1), mesh.devices, mesh)
    if held is None:
        tensor.store.clear(backend, (0,) * len(sources))
        return tensor
    parts = [held.get(device, next(iter(held.values()))) for device in sources]
    distinct = {id(each): each for each in parts}
    slots, size, _ = jobs(mesh.devices, tuple(list(distinct).index(id(each)) for each in parts))
    values = dense.storable_values(torch.stack(list(distinct.values())), spec.dtype).to(backend.device)
    dense.fill(backend, tensor.store.claim(backend, slots, size), stored_format(spec), values)
    return tensor
