"""What an op's rule is given, and what it answers. A rule sees no values and no state, so its answers can be kept."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from meshtwin.backends.formats import Format, stored_format
from meshtwin.backends.protocol import Backend
from meshtwin.fabric import Fabric
from meshtwin.rules.placement import MeshTopology
from meshtwin.runtime.mesh import MeshDevice, MeshSpec
from meshtwin.runtime.store import Devices, Store
from meshtwin.runtime.tensor import Tensor, not_a_tensor, on_the_host
from meshtwin.spec import BufferType, Refusal, TensorSpec
from meshtwin.spec.tensor import FULL_TILE

# From the stores that an op reads to those that it writes. It runs at once, or each time that a trace is replayed.
Work: TypeAlias = Callable[[Backend, Fabric, Sequence[Store], Sequence[Store]], None]


def place_of(mesh: MeshDevice | None) -> str:
    return "the host" if mesh is None else f"{mesh} with id {mesh.id()}"


class Operand:
    """A tensor argument, without its values."""

    shown_as = "Tensor"

    def __init__(self, name: str, number: int, tensor: Tensor) -> None:
        self.name, self.number = name, number  # among the call's tensors
        self.spec = spec = tensor.spec
        self.topology, self.devices = tensor.topology, tensor.devices
        self.shape, self.dtype, self.layout, self.memory_config = (
            spec.shape,
            spec.dtype,
            spec.layout,
            spec.memory_config,
        )
        self.format: Format = stored_format(spec)
        mesh = tensor.mesh
        self.place = place_of(mesh)
        self.on_host, self._mesh_spec = mesh is None, None if mesh is None else mesh.mesh_spec

    @property
    def in_words(self) -> str:
        """What other ranks are told, beside its spec."""
        whole = self._mesh_spec is not None and len(self.devices) == len(self._mesh_spec.owners)
        return "tensor" if whole else f"tensor on devices {list(self.devices)}"

    @property
    def mesh_spec(self) -> MeshSpec:
        if self._mesh_spec is None:
            raise on_the_host(self.name)
        return self._mesh_spec


class Output(NamedTuple):
    spec: TensorSpec
    topology: MeshTopology
    into: Operand | None = None  # the caller's destination, which has been checked


class Buffers(NamedTuple):
    """The circular buffers that an op keeps at the bottom of each core's L1."""

    size: int
    refusal: Callable[[int], Refusal]  # given the address of the lowest tensor
    doubt: int = 0  # the bytes more that a prefill's may take, where no rule is known


class Staging(NamedTuple):
    """Memory that an op holds while it runs. It lies above the outputs, and leaves a hole there."""

    buffer_type: BufferType
    size: int
    purpose: str


@dataclass(frozen=True, eq=False)
class Call:
    """A call that has passed every check that needs no state."""

    op: str
    reads: Sequence[Operand]
    outputs: Sequence[Output]
    devices: Devices
    work: Work
    guesses: Sequence[str] = ()  # what no recording or rule fixes
    hazards: Sequence[str] = ()
    apart: Sequence[tuple[Operand, Operand]] = ()  # destinations, each with an operand whose buffer it may not share
    buffers: Buffers | None = None
    staging: Staging | None = None
    # The ops that TTNN runs afterwards: from the call's tensors and its results, to what it returns.
    then: Callable[[Sequence[Tensor], Sequence[Tensor]], Any] | None = None
    config: object = None  # for the profile, as is the next
    link_bytes: int = 0

    @cached_property
    def program(self) -> int:
        """What TTNN's program cache would tell this call from others by."""
        return hash((self.op, str(self.config), *(x.spec for x in self.reads), *(y.spec for y in self.outputs)))


class Alias(NamedTuple):
    """The answer of an op that moves nothing: an operand itself, or with a spec, a view of its buffer."""

    of: Operand
    spec: TensorSpec | None = None
    hazards: Sequence[str] = ()


def operand(name: str, value: object) -> Operand:
    """The argument, if it is a tensor."""
    if type(value) is not Operand:
        raise not_a_tensor(name, value)
    return value


def on_mesh(name: str, value: object) -> Operand:
    """The argument, if it is a tensor on a mesh."""
    if operand(name, value).on_host:
        raise on_the_host(name)
    return operand(name, value)


def check_full_tile(op: str, x: Operand) -> None:
    if x.spec.tile != FULL_TILE:
        raise NotImplementedError(
            f"{x.name} has {x.spec.tile}, and {op} is implemented only for {FULL_TILE}; "
            "make the tensor with that tile, by way of to_torch and from_torch"
        )


def spec_of(optional: Operand | None) -> TensorSpec | None:
    return None if optional is None else optional.spec


def tensor_of(optional: Operand | None, tensors: Sequence[Tensor]) -> Tensor | None:
    return None if optional is None else tensors[optional.number]


def common_devices(first: Operand, *others: Operand) -> Devices:
    """An op runs on the devices of the operand that covers the fewest."""
    devices = first.devices
    for each in others:
        if on_mesh(each.name, each).place != first.place:
            raise Refusal(f"{each.name} is on another mesh: expected {first.place}, got {each.place}")
        if each.devices == devices or set(devices) <= set(each.devices):
            continue
        if not set(each.devices) <= set(devices):
            raise Refusal(
                f"{each.name} is on devices {list(each.devices)} and an earlier operand on {list(devices)}; "
                "one must cover the other"
            )
        devices = each.devices
    return devices


def destination(name: str, into: Operand | None, beside: Operand, devices: Devices) -> TensorSpec | None:
    """The spec of the caller's destination, if there is one, for the rules to hold against the result's."""
    if into is None:
        return None
    check_place(name, operand(name, into), beside.place, devices)
    return into.spec


def check_place(name: str, into: Operand, place: str, devices: Devices) -> None:
    if into.place != place:
        raise Refusal(f"{name} is in the wrong place: expected {place}, got {into.place}")
    if into.devices != devices and not set(devices) <= set(into.devices):
        raise Refusal(f"{name} lacks devices of the operands: expected {list(devices)}, got {list(into.devices)}")
