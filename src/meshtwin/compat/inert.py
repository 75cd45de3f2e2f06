"""Names that drive the vendor's own profilers, reports and caches. Real code calls them, and here they do nothing."""

from __future__ import annotations

from meshtwin.runtime.mesh import MeshDevice, open_mesh
from meshtwin.runtime.source import warn

SQLITE_CONNECTION = None
DEVICE_IDS_IN_DATABASE: set[int] = set()
_ENABLE_TRACE = False


def _nothing() -> None:
    """Drives one of the vendor's caches or reports, and has no effect here."""


ClearKernelCache = EnableMemoryReports = DisableMemoryReports = _nothing
enable_detailed_buffer_tracing = disable_detailed_buffer_tracing = _nothing


def ReadDeviceProfiler(device: MeshDevice) -> None:
    """No effect here, where no chip keeps a profile; see `profile`."""
    open_mesh("device", device)


def tracy_message(message: str, color: int = 0xF0F8FF) -> None:
    """No effect here, where no Tracy listens."""


def dump_device_memory_state(device: MeshDevice, prefix: str = "") -> None:
    """Only warns: meshtwin writes none of TTNN's memory reports."""
    open_mesh("device", device)
    warn("meshtwin writes none of TTNN's memory reports; see `memory_use` and `get_memory_view`")


def import_report(report_path: object, output_dir: object, *args: object, **kwargs: object) -> None:
    """Only warns: meshtwin writes no database for TTNN's visualizer."""
    warn(f"meshtwin writes no database for TTNN's visualizer, so {output_dir} gets none; see `meshtwin run --profile`")
