"""The mesh device: its shape, its memory, and what is loaded on it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from meshtwin import fabric
from meshtwin.fabric.local import LocalFabric
from meshtwin.runtime.allocator import Allocator
from meshtwin.runtime.buffer import Buffer
from meshtwin.runtime.hazards import Tracker
from meshtwin.runtime.subdevices import SubDevices
from meshtwin.spec import (
    NOC,
    Arch,
    BufferType,
    CoreCoord,
    CoreGrid,
    CoreRangeSet,
    FabricConfig,
    Machine,
    MeshCoordinate,
    MeshShape,
    MeshTraceId,
    Refusal,
    SubDevice,
    SubDeviceId,
    SubDeviceManagerId,
)
from meshtwin.spec.bank_workers import bank_workers
from meshtwin.spec.dtypes import ceil_div
from meshtwin.spec.value import instance, optional

_ids = itertools.count(1)


@dataclass(frozen=True, eq=False)
class MeshSpec:
    """All that an op's rule may know of a mesh. Equal ones are one object, so meshes share their prepared calls."""

    machine: Machine
    shape: MeshShape
    fabric_config: FabricConfig
    owners: tuple[int, ...]
    sub_devices: tuple[CoreRangeSet, ...]  # the cores of those that are loaded
    queues: int
    has_l1_small: bool


_mesh_spec = lru_cache(maxsize=1024)(MeshSpec)


class MeshDevice:
    """A mesh of chips, from `open_mesh_device`. The methods are TTNN's; plain attributes are internal."""

    def __init__(
        self,
        shape: MeshShape,
        machine: Machine,
        fabric_config: FabricConfig,
        device_ids: Sequence[int],
        l1_small_size: int = 0,
        trace_region_size: int = 0,
        num_command_queues: int = 1,
    ) -> None:
        self.shape, self.machine, self.fabric_config = shape, machine, fabric_config
        self.devices = tuple(range(shape.mesh_size()))
        self.fabric = fabric.current()
        self.owners = fabric.owners(shape[0], shape[1], self.fabric.size)
        self.hazards = Tracker()
        self.closed = False
        # Those that TTNN would have built, each with the `family` of its call. None while TTNN's cache is off.
        self.programs: dict[int, object] | None = {}
        self.buffer_numbers = itertools.count(1)
        self.queues, self.trace_region_size = num_command_queues, trace_region_size
        self.traces: dict[MeshTraceId, Any] = {}  # each a trace.Trace, as is the next
        self.capture: Any = None
        self.sub_devices = SubDevices(machine)
        self._id, self._device_ids = next(_ids), list(device_ids)
        self._options = l1_small_size, trace_region_size, num_command_queues
        self._submeshes: list[MeshDevice] = []
        self._parent: MeshDevice | None = None
        self._survey()

        chip = machine.chip
        step = chip.allocation_alignment
        top = chip.l1_size - ceil_div(l1_small_size, step) * step
        dram_end = chip.dram_reserved + chip.dram_bank_size
        dram = dram_end - ceil_div(trace_region_size, chip.dram_banks * step) * step
        self.l1 = Allocator(
            "L1", chip.l1_reserved, top, True, "Deallocate L1 tensors, shard over more cores or use DRAM."
        )
        self.memories = {
            BufferType.L1: self.l1,
            BufferType.L1_SMALL: Allocator(
                "L1_SMALL", top, chip.l1_size, True, "Open the mesh with a larger l1_small_size."
            ),
            BufferType.DRAM: Allocator(
                "DRAM",
                chip.dram_reserved,
                dram,
                False,
                "Deallocate tensors, choose a smaller dtype or split over more devices.",
            ),
            BufferType.TRACE: Allocator(
                "TRACE", dram, dram_end, False, "Open the mesh with a larger trace_region_size."
            ),
        }

    def __repr__(self) -> str:
        return f"MeshDevice({self.shape[0]}x{self.shape[1]} grid, {len(self.devices)} devices)"

    def id(self) -> int:
        """A number that no other mesh of this process has."""
        return self._id

    def arch(self) -> Arch:
        """The kind of its chips."""
        return self.machine.chip.arch

    def get_num_devices(self) -> int:
        """How many chips it has."""
        return len(self.devices)

    def get_device_ids(self) -> list[int]:
        """Its chips' ids, row by row."""
        return list(self._device_ids)

    def get_device_id(self, coord: MeshCoordinate) -> int:
        """The id of the chip at this row and column."""
        return self._device_ids[self._block("coord", coord, MeshShape(1, 1))[0]]

    def compute_with_storage_grid_size(self) -> CoreCoord:
        """The columns and rows of each chip's cores that compute, as x and y."""
        return self.machine.grid

    @property
    def core_grid(self) -> CoreGrid:
        """Each chip's cores that compute."""
        return CoreGrid(x=self.machine.grid.x, y=self.machine.grid.y)

    def dram_grid_size(self) -> CoreCoord:
        """Each chip's DRAM banks, as one row: x is their number."""
        return CoreCoord(self.machine.chip.dram_banks, 1)

    def get_optimal_dram_bank_to_logical_worker_assignment(self, noc: NOC) -> list[CoreCoord]:
        """The core beside each DRAM bank, which is the same for both networks."""
        instance("noc", noc, NOC)
        return bank_workers(self.machine)

    def worker_core_from_logical_core(self, logical_core: CoreCoord) -> CoreCoord:
        """Where a core that computes lies on its chip's network, as kernels address it."""
        core, grid, chip = instance("logical_core", logical_core, CoreCoord), self.machine.grid, self.machine.chip
        if core.x >= grid.x or core.y >= grid.y:
            raise Refusal(f"logical_core is {core}; choose one of the {grid.x} columns and {grid.y} rows that compute")
        return CoreCoord(chip.worker_columns[core.x], chip.first_worker_row + core.y)

    def enable_program_cache(self) -> None:
        """Count the programs that ops build, as a new mesh does. A trace can capture only those."""
        self.programs = self.programs or {}

    def clear_program_cache(self) -> None:
        """Forget the programs, so that ops must run again before a trace can capture them."""
        if self.programs:
            self.programs.clear()

    def disable_and_clear_program_cache(self) -> None:
        """Forget the programs, and keep no more until `enable_program_cache`."""
        self.programs = None

    def num_program_cache_entries(self) -> int:
        """The ops that have run here, told apart by their tensors' specs and their program config."""
        return len(self.programs or ())

    def reshape(self, new_shape: MeshShape) -> None:
        """Arrange the same devices, in the same order, in other rows and columns."""
        shape = rows_and_columns("new_shape", new_shape)
        if shape.mesh_size() != len(self.devices):
            raise Refusal(f"new_shape {list(shape)} must have the {len(self.devices)} devices of {self}")
        owners = fabric.owners(shape[0], shape[1], self.fabric.size)
        if owners != self.owners and any(each.used() for each in self.memories.values()):
            raise Refusal(f"new_shape {list(shape)} moves devices to other ranks; reshape before allocating anything")
        self.shape, self.owners = shape, owners
        self._survey()

    def create_submesh(self, submesh_shape: MeshShape, offset: MeshCoordinate | None = None) -> MeshDevice:
        """A block of this mesh, which closes with it.

        As on TTNN it has allocators of its own, so a tensor that lands on one of its parent's issues a `HazardWarning`.
        """
        open_mesh("the mesh", self)
        shape = rows_and_columns("submesh_shape", submesh_shape)
        block = self._block("offset", optional("offset", offset, MeshCoordinate) or MeshCoordinate(0, 0), shape)
        ids = [self._device_ids[each] for each in block]
        submesh = MeshDevice(shape, self.machine, self.fabric_config, ids, *self._options)
        root = self
        while root._parent is not None:
            root = root._parent
        for other in root._family():
            if not set(ids).isdisjoint(other._device_ids):
                for kind, memory in submesh.memories.items():
                    memory.rivals[other.memories[kind]] = f"{other} with id {other.id()}"
                    other.memories[kind].rivals[memory] = f"{submesh} with id {submesh.id()}"
        submesh._parent = self
        self._submeshes.append(submesh)
        return submesh

    def create_submeshes(self, submesh_shape: MeshShape) -> list[MeshDevice]:
        """The whole mesh, cut into blocks of this shape, row by row."""
        height, width = shape = rows_and_columns("submesh_shape", submesh_shape)
        if self.shape[0] % height or self.shape[1] % width:
            raise Refusal(f"submesh_shape {list(shape)} must divide the mesh's shape {list(self.shape)}")
        corners = itertools.product(range(0, self.shape[0], height), range(0, self.shape[1], width))
        return [self.create_submesh(shape, MeshCoordinate(corner)) for corner in corners]

    def get_submeshes(self) -> list[MeshDevice]:
        """Its submeshes that are still open."""
        return list(self._submeshes)

    def create_sub_device_manager(self, sub_devices: Sequence[SubDevice], local_l1_size: int) -> SubDeviceManagerId:
        """A division of each chip's cores into sub-devices, with the bytes of L1 that they keep for themselves."""
        return open_mesh("the mesh", self).sub_devices.create(sub_devices, local_l1_size)

    def load_sub_device_manager(self, sub_device_manager_id: SubDeviceManagerId) -> None:
        """Put a division into sub-devices in force, so that ops can name them."""
        open_mesh("the mesh", self).sub_devices.load(sub_device_manager_id, self.l1)
        self._survey()

    def clear_loaded_sub_device_manager(self) -> None:
        """Make all cores one sub-device again."""
        self.sub_devices.clear(self.l1)
        self._survey()

    def remove_sub_device_manager(self, sub_device_manager_id: SubDeviceManagerId) -> None:
        """Forget a division that is not loaded."""
        self.sub_devices.remove(sub_device_manager_id)

    def set_sub_device_stall_group(self, sub_device_ids: Sequence[SubDeviceId]) -> None:
        """Have transfers and `synchronize_device` wait for only these, so that a prefetcher can run beside them."""
        self.sub_devices.stall_group = self.sub_devices.numbers("sub_device_ids", sub_device_ids)

    def reset_sub_device_stall_group(self) -> None:
        """Have transfers and `synchronize_device` wait for every sub-device again."""
        self.sub_devices.stall_group = None

    def _family(self) -> list[MeshDevice]:
        return [self, *(each for submesh in self._submeshes for each in submesh._family())]

    def _tell_traces(self, buffer: Buffer) -> None:
        """It has new values, which a trace that writes where it lies would spoil."""
        buffer.spoiled = None
        for each in self.traces.values():
            each.addresses.arrivals.add(buffer)

    def _close(self) -> None:
        """Its tensors may outlive it, but their values need not."""
        self.closed, self.capture = True, None
        self.traces.clear()
        for memory in self.memories.values():
            while memory.rivals:
                del memory.rivals.popitem()[0].rivals[memory]
            for each in memory.owners():
                if isinstance(each, Buffer) and each.freed_at is None:
                    each.store.drop()
        if self._parent is not None:
            self._parent._submeshes.remove(self)
            self._parent = None

    def _survey(self) -> None:
        self.mesh_spec = _mesh_spec(
            self.machine,
            self.shape,
            self.fabric_config,
            self.owners,
            self.sub_devices.workers,
            self.queues,
            self._options[0] > 0,
        )

    def _block(self, name: str, corner: MeshCoordinate, shape: MeshShape) -> list[int]:
        """The devices of the rectangle of `shape` that starts at `corner`."""
        if instance(name, corner, MeshCoordinate).dims() != 2 or any(
            start + size > whole for start, size, whole in zip(corner, shape, self.shape, strict=True)
        ):
            raise Refusal(f"{list(shape)} devices at {name} {list(corner)} do not lie within {self}")
        rows, columns = (range(start, start + size) for start, size in zip(corner, shape, strict=True))
        return [row * self.shape[1] + column for row in rows for column in columns]


def rehearsal_mesh(like: MeshDevice, shape: MeshShape) -> MeshDevice:
    """Empty chips of the same kind, all in this process, on which a report can try calls that no other rank makes."""
    mesh = MeshDevice(shape, like.machine, like.fabric_config, range(shape.mesh_size()), *like._options)
    mesh.fabric, mesh.owners = LocalFabric(like.fabric.timeout), (0,) * shape.mesh_size()
    mesh._survey()
    return mesh


def rows_and_columns(name: str, shape: MeshShape) -> MeshShape:
    if instance(name, shape, MeshShape).dims() != 2:
        raise NotImplementedError(f"{name} {list(shape)} is not implemented; give rows and columns, as MeshShape(1, 8)")
    return shape


def open_mesh(name: str, mesh: object) -> MeshDevice:
    """The argument, if it is a mesh that is still open."""
    checked = instance(name, mesh, MeshDevice)
    if checked.closed:
        raise Refusal(f"{name} is {checked}, which has been closed; open a new one")
    return checked
