"""What the machine is, and TTNN's other ways to open and close it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from meshtwin.host.device import (
    close_mesh_device,
    current_product,
    get_num_devices,
    open_device,
    open_mesh_device,
    system_shape,
)
from meshtwin.runtime.mesh import MeshDevice, open_mesh
from meshtwin.runtime.semaphore import GlobalSemaphore
from meshtwin.runtime.settings import product_of
from meshtwin.spec import NOC, Arch, CoreCoord, DispatchCoreConfig, MeshShape
from meshtwin.spec.enums import ClusterType
from meshtwin.spec.value import instance, integer
from meshtwin.text import columns

DEFAULT_L1_SMALL_SIZE = DEFAULT_TRACE_REGION_SIZE = DEFAULT_WORKER_L1_SIZE = 0


class SystemMeshDescriptor:
    """The whole machine. One host has all of it, however many ranks share the work."""

    def shape(self) -> MeshShape:
        """The rows and columns of the machine's chips."""
        return system_shape()

    def local_shape(self) -> MeshShape:
        """The part of the machine that this host has, which is all of it."""
        return system_shape()

    def all_local(self) -> bool:
        """Whether this host has every chip, which it always has."""
        return True


def get_cluster_type() -> ClusterType:
    """The kind of machine, such as `ClusterType.T3K`."""
    return current_product().cluster


def is_wormhole_b0(device: MeshDevice | None = None) -> bool:
    """Whether the chips of this mesh, or of the machine, are Wormholes."""
    return _arch(device) is Arch.WORMHOLE_B0


def is_blackhole(device: MeshDevice | None = None) -> bool:
    """Whether the chips of this mesh, or of the machine, are Blackholes."""
    return _arch(device) is Arch.BLACKHOLE


def is_grayskull(device: MeshDevice | None = None) -> bool:
    """Always false. TTNN has dropped this name, and torch-ttnn still asks."""
    _arch(device)
    return False


def get_device_ids() -> list[int]:
    """The ids of all the machine's chips."""
    return list(range(get_num_devices()))


def get_num_pcie_devices() -> int:
    """How many of the machine's chips the host reaches directly, over PCIe."""
    chips = get_num_devices()
    product = product_of(system_shape())
    return max(1, chips * product.on_pcie // product.devices)


def get_pcie_device_ids() -> list[int]:
    """The ids of the chips that the host reaches directly, over PCIe."""
    return list(range(get_num_pcie_devices()))


def GetPCIeDeviceID(device_id: int) -> int:
    """The chip through which the host reaches this one."""
    return integer("device_id", device_id, high=get_num_devices() - 1) % get_num_pcie_devices()


def visualize_mesh_device(mesh_device: MeshDevice) -> None:
    """Print each chip's id and coordinates, in the mesh's rows and columns."""
    height, width = instance("mesh_device", mesh_device, MeshDevice).shape
    ids = mesh_device.get_device_ids()
    rows = [[f"{ids[y * width + x]} at ({y}, {x})" for x in range(width)] for y in range(height)]
    print(mesh_device, *columns(rows, ">" * width), sep="\n")


def using_distributed_env() -> bool:
    """TTNN's own launcher for several hosts is never in use."""
    return False


def get_dram_alignment() -> int:
    """The alignment of addresses in DRAM, in bytes."""
    return current_product().chip.dram_alignment


def get_l1_alignment() -> int:
    """The alignment of addresses in L1, in bytes."""
    return current_product().chip.l1_alignment


def get_max_worker_l1_unreserved_size() -> int:
    """The bytes of a core's L1 that tensors and circular buffers may use."""
    return current_product().chip.l1_usable


def get_global_semaphore_address(global_semaphore: GlobalSemaphore) -> int:
    """Where the semaphore lies in the L1 of its cores."""
    return instance("global_semaphore", global_semaphore, GlobalSemaphore).address


def is_trace_capture_active(device: MeshDevice) -> bool:
    """Whether the mesh is between `begin_trace_capture` and `end_trace_capture`."""
    return instance("device", device, MeshDevice).capture is not None


def get_optimal_dram_bank_to_logical_worker_assignment(device: MeshDevice, noc: NOC) -> list[CoreCoord]:
    """The core beside each DRAM bank."""
    return open_mesh("device", device).get_optimal_dram_bank_to_logical_worker_assignment(noc)


def CreateDevice(
    device_id: int,
    num_command_queues: int = 1,
    l1_small_size: int = 0,
    trace_region_size: int = 0,
    dispatch_core_config: DispatchCoreConfig | None = None,
    *,
    worker_l1_size: int = 0,
) -> MeshDevice:
    """`open_device`, with its arguments by position."""
    return open_device(
        device_id=device_id,
        l1_small_size=l1_small_size,
        trace_region_size=trace_region_size,
        num_command_queues=num_command_queues,
        dispatch_core_config=dispatch_core_config,
        worker_l1_size=worker_l1_size,
    )


@contextmanager
def manage_device(device_id: int) -> Iterator[MeshDevice]:
    """One chip, open inside a `with` block."""
    yield from _closing(open_device(device_id=device_id))


@contextmanager
def create_mesh_device(*args: Any, **kwargs: Any) -> Iterator[MeshDevice]:
    """`open_mesh_device`, for a `with` block."""
    yield from _closing(open_mesh_device(*args, **kwargs))


def _closing(mesh: MeshDevice) -> Iterator[MeshDevice]:
    try:
        yield mesh
    finally:
        close_mesh_device(mesh)


def _arch(device: MeshDevice | None) -> Arch:
    return current_product().chip.arch if device is None else instance("device", device, MeshDevice).arch()
