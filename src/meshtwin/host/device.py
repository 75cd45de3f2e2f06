"""Opening and closing meshes, and what belongs to a mesh as a whole."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

from meshtwin.ops._define import arguments
from meshtwin.runtime import observers
from meshtwin.runtime.allocator import Allocator
from meshtwin.runtime.commands import report_findings
from meshtwin.runtime.guesses import admit
from meshtwin.runtime.mesh import MeshDevice, open_mesh, rows_and_columns
from meshtwin.runtime.semaphore import GlobalSemaphore
from meshtwin.runtime.settings import current_backend, named_product, product_of, wait_for
from meshtwin.runtime.transfers import between_traces
from meshtwin.spec import (
    BufferType,
    CoreRangeSet,
    DispatchCoreConfig,
    FabricConfig,
    FabricManagerMode,
    FabricReliabilityMode,
    FabricRouterConfig,
    FabricTensixConfig,
    FabricUDMMode,
    MeshCoordinate,
    MeshShape,
    QueueId,
    Refusal,
    SubDeviceId,
    Topic,
)
from meshtwin.spec.chips import with_worker_l1
from meshtwin.spec.cores import cores_of
from meshtwin.spec.limits import MAX_DEVICES
from meshtwin.spec.machines import PRODUCTS, Product
from meshtwin.spec.value import instance, integer, integers, optional
from meshtwin.text import parse_pair

_MAX_SEMAPHORE = 2**32 - 1


@dataclass
class _Process:
    fabric_config: FabricConfig = FabricConfig.DISABLED
    default_device: MeshDevice | None = None
    meshes: WeakKeyDictionary[MeshDevice, Product] = field(default_factory=WeakKeyDictionary)  # open, oldest first


_process = _Process()


def set_fabric_config(
    config: FabricConfig,
    reliability_mode: FabricReliabilityMode = FabricReliabilityMode.STRICT_INIT,
    num_planes: int | None = None,
    fabric_tensix_config: FabricTensixConfig = FabricTensixConfig.DISABLED,
    fabric_udm_mode: FabricUDMMode = FabricUDMMode.DISABLED,
    fabric_manager_mode: FabricManagerMode = FabricManagerMode.DEFAULT,
    router_config: FabricRouterConfig | None = None,
) -> None:
    """Choose the fabric of the meshes that are opened from now on. The other arguments change no result."""
    instance("reliability_mode", reliability_mode, FabricReliabilityMode)
    integer("num_planes", 1 if num_planes is None else num_planes, low=1)
    instance("fabric_tensix_config", fabric_tensix_config, FabricTensixConfig)
    instance("fabric_udm_mode", fabric_udm_mode, FabricUDMMode)
    instance("fabric_manager_mode", fabric_manager_mode, FabricManagerMode)
    optional("router_config", router_config, FabricRouterConfig)
    _process.fabric_config = instance("config", config, FabricConfig)


def open_meshes() -> list[MeshDevice]:
    """With their submeshes."""
    return [each for mesh in list(_process.meshes) for each in mesh._family()]


def get_fabric_config() -> FabricConfig:
    """The fabric that the next mesh will be opened with."""
    return _process.fabric_config


def open_mesh_device(
    mesh_shape: MeshShape | None = None,
    l1_small_size: int = 0,
    trace_region_size: int = 0,
    num_command_queues: int = 1,
    dispatch_core_config: DispatchCoreConfig | None = None,
    offset: MeshCoordinate | None = None,
    physical_device_ids: Sequence[int] = (),
    worker_l1_size: int = 0,
) -> MeshDevice:
    """A mesh of fresh chips, with the fabric that `set_fabric_config` last chose.

    Args:
        mesh_shape: By default the whole machine, or what MESHTWIN_MESH names.
        l1_small_size: The bytes of each core's L1 that are set aside as L1_SMALL.
        trace_region_size: The bytes of each chip's DRAM that are set aside for traces.
        num_command_queues: 1 or 2.
        dispatch_core_config: Which cores dispatch, and so which are left to compute.
        offset: Changes no result.
        physical_device_ids: The chips' ids, row by row.
        worker_l1_size: The bytes of each core's L1 that tensors and circular buffers may use, in place of the usual.

    Returns:
        The mesh, for `close_mesh_device` to close.

    Example:
        >>> galaxy = ttnn.open_mesh_device(ttnn.MeshShape(8, 4))
        >>> galaxy.get_num_devices()
        32
        >>> ttnn.close_mesh_device(galaxy)
    """
    shape = _default_shape() if mesh_shape is None else rows_and_columns("mesh_shape", mesh_shape)
    product = product_of(shape)
    machine = product.opened(dispatch_core_config)
    optional("offset", offset, MeshCoordinate)
    if size := integer("worker_l1_size", worker_l1_size, high=machine.chip.most_worker_l1):
        machine = machine._replace(chip=with_worker_l1(machine.chip, size))
    ids = integers("physical_device_ids", physical_device_ids) or range(shape.mesh_size())
    if len(set(ids)) != len(ids) or len(ids) != shape.mesh_size():
        raise Refusal(f"physical_device_ids is {list(ids)}; name {shape.mesh_size()} different chips, or none")
    if named_product() and max(ids) >= (chips := max(product.devices, get_num_devices())):
        raise Refusal(f"there is no chip {max(ids)}: the machine, {product.name}, has 0 to {chips - 1}")
    options = (
        integer("l1_small_size", l1_small_size, high=machine.chip.l1_usable),
        integer("trace_region_size", trace_region_size, high=machine.chip.dram_banks * machine.chip.dram_bank_size),
        integer("num_command_queues", num_command_queues, 1, 2),
    )
    if len(ids) > 1 and (guesses := machine.chip.guesses(Topic.MESHES)):
        admit("a mesh", guesses)
    mesh = MeshDevice(shape, machine, _process.fabric_config, ids, *options)
    _process.meshes[mesh] = product
    return mesh


def open_device(
    *,
    device_id: int,
    l1_small_size: int = 0,
    trace_region_size: int = 0,
    num_command_queues: int = 1,
    dispatch_core_config: DispatchCoreConfig | None = None,
    worker_l1_size: int = 0,
) -> MeshDevice:
    """A mesh of one chip."""
    ids = [integer("device_id", device_id, high=MAX_DEVICES - 1)]
    options = l1_small_size, trace_region_size, num_command_queues, dispatch_core_config
    return open_mesh_device(MeshShape(1, 1), *options, None, ids, worker_l1_size)


def close_mesh_device(mesh_device: MeshDevice) -> None:
    """Close a mesh and its submeshes. Their tensors can no longer be used."""
    _close(instance("mesh_device", mesh_device, MeshDevice))
    report_findings()  # or a GPU's last refusal would be lost, or blamed on the next mesh


def _close(mesh_device: MeshDevice) -> None:
    for submesh in mesh_device.get_submeshes():
        _close(submesh)
    mesh_device._close()
    _process.meshes.pop(mesh_device, None)
    if _process.default_device is mesh_device:
        _process.default_device = None


def close_device(device: MeshDevice) -> None:
    """Close what `open_device` opened. Its tensors can no longer be used."""
    close_mesh_device(device)


def synchronize_device(
    device: MeshDevice, cq_id: QueueId | int | None = None, sub_device_ids: Sequence[SubDeviceId] = ()
) -> None:
    """Wait for every chip, which ends any race with what came before."""
    mesh = open_mesh("device", device)
    arguments.queue("cq_id", cq_id, mesh)
    awaited = mesh.sub_devices.numbers("sub_device_ids", sub_device_ids)
    between_traces("synchronize_device", mesh)
    mesh.sub_devices.check_wait("synchronize_device", awaited)
    wait_for(current_backend())
    report_findings()
    mesh.hazards.synchronize()
    for observer in observers.active:
        observer._waited_for(mesh)


def SetDefaultDevice(device: MeshDevice | None = None) -> None:
    """Choose the mesh that `GetDefaultDevice` returns, until it is closed."""
    _process.default_device = None if device is None else open_mesh("device", device)


def GetDefaultDevice() -> MeshDevice | None:
    """The mesh that `SetDefaultDevice` chose, or None."""
    return _process.default_device


def get_num_devices() -> int:
    """How many chips the machine has. If none is named, that is MESHTWIN_MESH, and larger meshes open all the same."""
    return system_shape().mesh_size()


def get_arch_name() -> str:
    """The machine's kind of chip: "wormhole_b0" or "blackhole"."""
    return current_product().chip.name


class MemoryView(NamedTuple):
    """How much of one memory is in use, as `get_memory_view` gives it."""

    num_banks: int
    total_bytes_per_bank: int
    total_bytes_allocated_per_bank: int
    total_bytes_free_per_bank: int
    largest_contiguous_bytes_free_per_bank: int
    block_table: list[dict[str, str]]


def get_memory_view(device: MeshDevice, buffer_type: BufferType) -> MemoryView:
    """The size of one of a chip's memories, and how much of it is in use now."""
    mesh = open_mesh("device", device)
    memory = mesh.memories[instance("buffer_type", buffer_type, BufferType)]
    in_l1 = buffer_type in (BufferType.L1, BufferType.L1_SMALL)
    banks, total, used = mesh.machine.cores if in_l1 else mesh.machine.chip.dram_banks, memory.capacity(), memory.used()
    return MemoryView(banks, total, used, total - used, memory.largest_gap(), _block_table(memory))


def _block_table(memory: Allocator) -> list[dict[str, str]]:
    """Addresses count from the start of what may be allocated, as TTNN's do. Blocks are numbered in their order."""
    held = {address: size for address, (size, _, _) in memory.held().items()}
    edges = sorted({memory.limit - memory.capacity(), memory.limit, *held, *(at + size for at, size in held.items())})
    return [
        {
            "blockID": str(number),
            "address": str(start - memory.base),
            "size": str(end - start),
            "prevID": str(number - 1),
            "nextID": str(number + 1 if end < memory.limit else -1),
            "allocated": "yes" if start in held else "no",
        }
        for number, (start, end) in enumerate(itertools.pairwise(edges))
    ]


def create_global_semaphore(
    mesh_device: MeshDevice, cores: CoreRangeSet, initial_value: int, buffer_type: BufferType = BufferType.L1
) -> GlobalSemaphore:
    """A counter at one L1 address on these cores of every chip, for the asynchronous collectives.

    Args:
        mesh_device: The mesh whose collectives will use it.
        cores: The cores that hold it.
        initial_value: Changes no result here.
        buffer_type: L1 or L1_SMALL.

    Returns:
        The semaphore, which holds its L1 for as long as it lives.

    Example:
        >>> cores = ttnn.num_cores_to_corerangeset(64, mesh.compute_with_storage_grid_size())
        >>> semaphores = [ttnn.create_global_semaphore(mesh, cores, 0) for _ in range(2)]
    """
    mesh = open_mesh("mesh_device", mesh_device)
    integer("initial_value", initial_value, high=_MAX_SEMAPHORE)
    grid, named = mesh.machine.grid, cores_of(instance("cores", cores, CoreRangeSet))
    if not named or any(x >= grid.x or y >= grid.y for x, y in named):
        raise Refusal(f"cores is {cores}; name one or more within (0,0)-({grid.x - 1},{grid.y - 1})")
    if instance("buffer_type", buffer_type, BufferType) not in (BufferType.L1, BufferType.L1_SMALL):
        raise Refusal(f"buffer_type is {buffer_type}; a semaphore lives in L1 or L1_SMALL")
    between_traces("create_global_semaphore", mesh)
    return GlobalSemaphore(mesh, cores, buffer_type)


def reset_global_semaphore_value(global_semaphore: GlobalSemaphore, reset_value: int) -> None:
    """Checks its arguments. A semaphore's value has no effect here."""
    open_mesh("the semaphore's mesh", instance("global_semaphore", global_semaphore, GlobalSemaphore).mesh)
    integer("reset_value", reset_value, high=_MAX_SEMAPHORE)


def current_product() -> Product:
    """The machine that is named, or else that of the newest open mesh, or else of the default one."""
    newest, named = next(reversed(list(_process.meshes.values())), None), named_product()
    return newest if newest and (named or newest).name == newest.name else product_of(system_shape())


def system_shape() -> MeshShape:
    return MeshShape(*named.shape) if (named := named_product()) and not named.cabled else _default_shape()


def _default_shape() -> MeshShape:
    if not (text := os.environ.get("MESHTWIN_MESH")):
        return MeshShape(*(named_product() or PRODUCTS["galaxy"]).shape)
    try:
        return MeshShape(*parse_pair(text))
    except ValueError:
        raise ValueError(f"MESHTWIN_MESH is {text!r}; set it to rows x columns, such as 8x4") from None
