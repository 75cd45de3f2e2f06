"""The parts of TTNN's package that are not ops: its submodules, its settings, and what tools and fixtures ask of it."""

from meshtwin.compat.config import (
    CONFIG,
    CONFIG_OVERRIDES,
    CONFIG_PATH,
    Config,
    load_config_from_dictionary,
    load_config_from_json_file,
    manage_config,
    save_config_to_json_file,
)
from meshtwin.compat.distributing import distribute
from meshtwin.compat.events import MeshEvent, event_synchronize, record_event, wait_for_event
from meshtwin.compat.golden import get_fallback_function, get_golden_function
from meshtwin.compat.inert import ReadDeviceProfiler, dump_device_memory_state, tracy_message
from meshtwin.compat.system import (
    CreateDevice,
    GetPCIeDeviceID,
    create_mesh_device,
    get_device_ids,
    get_dram_alignment,
    get_global_semaphore_address,
    get_l1_alignment,
    get_max_worker_l1_unreserved_size,
    get_num_pcie_devices,
    get_pcie_device_ids,
    is_trace_capture_active,
    manage_device,
    using_distributed_env,
    visualize_mesh_device,
)
from meshtwin.host.device import close_device, get_num_devices
from meshtwin.ops.prefetcher.prefetcher import create_global_circular_buffer, dram_prefetcher
from meshtwin.runtime.weight_queue import GlobalCircularBuffer
from meshtwin.spec import StorageType

DEVICE_STORAGE_TYPE = StorageType.DEVICE
CloseDevice, GetNumAvailableDevices, GetNumPCIeDevices = close_device, get_num_devices, get_num_pcie_devices

__all__ = [
    "CONFIG",
    "CONFIG_OVERRIDES",
    "CONFIG_PATH",
    "DEVICE_STORAGE_TYPE",
    "CloseDevice",
    "Config",
    "CreateDevice",
    "GetNumAvailableDevices",
    "GetNumPCIeDevices",
    "GetPCIeDeviceID",
    "GlobalCircularBuffer",
    "MeshEvent",
    "ReadDeviceProfiler",
    "create_global_circular_buffer",
    "create_mesh_device",
    "distribute",
    "dram_prefetcher",
    "dump_device_memory_state",
    "event_synchronize",
    "get_device_ids",
    "get_dram_alignment",
    "get_fallback_function",
    "get_global_semaphore_address",
    "get_golden_function",
    "get_l1_alignment",
    "get_max_worker_l1_unreserved_size",
    "get_num_pcie_devices",
    "get_pcie_device_ids",
    "is_trace_capture_active",
    "load_config_from_dictionary",
    "load_config_from_json_file",
    "manage_config",
    "manage_device",
    "record_event",
    "save_config_to_json_file",
    "tracy_message",
    "using_distributed_env",
    "visualize_mesh_device",
    "wait_for_event",
]
