"""What an op's rule is given. It sees no values and no state, so its answer can be kept."""

from __future__ import annotations

from typing import Annotated, Any, TypeAlias

from meshtwin.backends.formats import Format, stored_format
from meshtwin.rules.placement import MeshTopology
from meshtwin.runtime.mesh import MeshDevice, MeshSpec
from meshtwin.runtime.store import Devices
from meshtwin.runtime.tensor import Tensor, on_the_host
from meshtwin.spec import CoreRangeSet, Refusal, TensorSpec
from meshtwin.spec.global_cb import GlobalCbSpec
from meshtwin.spec.tensor import FULL_TILE


def place_of(mesh: MeshDevice | None) -> str:
    return "the host" if mesh is None else f"{mesh} with id {mesh.id()}"


class Scope:
    """One call of a public op. Its tensors are numbered: the arguments, and then the results of its `steps`."""

    def __init__(self, free_l1: int = 0) -> None:
        self.free_l1, self.sees_l1 = free_l1, False  # whether a rule that it calls depends on those bytes
        self.count = 0
        self.steps: list[Any] = []


class Operand:
    """A tensor on a mesh, without its values."""

    shown_as = "Tensor"
    name = ""  # of the argument

    def __init__(
        self,
        scope: Scope,
        spec: TensorSpec,
        topology: MeshTopology,
        devices: Devices,
        place: str,
        mesh: MeshSpec | None,
    ) -> None:
        self.scope, self.number, scope.count = scope, scope.count, scope.count + 1
        self.spec, self.topology, self.devices, self.place, self._mesh_spec = spec, topology, devices, place, mesh
        self.shape, self.dtype, self.layout, self.memory_config = (
            spec.shape,
            spec.dtype,
            spec.layout,
            spec.memory_config,
        )
        self.format: Format = stored_format(spec)
        self.on_host = mesh is None

    @staticmethod
    def of(tensor: Tensor, scope: Scope) -> Operand:
        mesh = tensor.mesh
        mesh_spec = None if mesh is None else mesh.mesh_spec
        return Operand(scope, tensor._spec, tensor.topology, tensor.devices, place_of(mesh), mesh_spec)

    def beside(self, spec: TensorSpec, topology: MeshTopology, devices: Devices) -> Operand:
        """A new tensor in the same place."""
        return Operand(self.scope, spec, topology, devices, self.place, self._mesh_spec)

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


AnyOperand: TypeAlias = Annotated[Operand, "on a mesh or on the host"]


class Resource:
    """An argument that is a mesh or belongs to one, by its number among those."""

    shown_as = in_words = ""

    def __init__(self, number: int, mesh: MeshDevice) -> None:
        self.number, self.place = number, place_of(mesh)


class Mesh(Resource):
    shown_as = in_words = "MeshDevice"


class Semaphore(Resource):
    shown_as = in_words = "GlobalSemaphore"
    noun = "semaphore"

    def __init__(self, number: int, mesh: MeshDevice, cores: CoreRangeSet) -> None:
        super().__init__(number, mesh)
        self.cores = cores


class GlobalCb(Resource):
    shown_as = in_words = "GlobalCircularBuffer"
    noun = "circular buffer"

    def __init__(self, number: int, mesh: MeshDevice, layout: GlobalCbSpec) -> None:
        super().__init__(number, mesh)
        self.layout = layout


def on_mesh(x: Operand) -> Operand:
    if x.on_host:
        raise on_the_host(x.name)
    return x


def check_full_tile(op: str, x: Operand) -> None:
    if x.spec.tile != FULL_TILE:
        raise NotImplementedError(
            f"{x.name} has {x.spec.tile}, and {op} is implemented only for {FULL_TILE}; "
            "make the tensor with that tile, by way of to_torch and from_torch"
        )


def present(*optional: Operand | None) -> list[Operand]:
    return [each for each in optional if each is not None]


def spec_of(optional: Operand | None) -> TensorSpec | None:
    return None if optional is None else optional.spec


def common_devices(first: Operand, *others: Operand) -> Devices:
    """An op runs on the devices of the operand that covers the fewest."""
    devices = first.devices
    for each in others:
        if on_mesh(each).place != first.place:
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
    check_place(name, into, beside.place, devices)
    return into.spec


def check_place(name: str, into: Operand, place: str, devices: Devices) -> None:
    if into.place != place:
        raise Refusal(f"{name} is in the wrong place: expected {place}, got {into.place}")
    if into.devices != devices and not set(devices) <= set(into.devices):
        raise Refusal(f"{name} lacks devices of the operands: expected {list(devices)}, got {list(into.devices)}")
