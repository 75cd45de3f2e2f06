"""What this machine is, and the most that it can multiply and read in a second."""

from __future__ import annotations

import platform
from typing import Any, NamedTuple

import torch

from meshtwin import backends
from meshtwin.bench.timing import interleaved

_READ_BYTES = 2**30  # far more than any cache


class HostPeaks(NamedTuple):
    processor: str
    threads: int
    products_per_second: float  # float32 FMAs
    bytes_per_second: float


def measure_machine(device: torch.device) -> HostPeaks:
    threads, large = torch.get_num_threads(), torch.ones(_READ_BYTES // 4 // 4096, 4096, device=device)
    work: dict[str, Any] = {"sum": large.sum, "dot": lambda: large @ large[0]}
    if device.type == "cuda":
        name, products = torch.cuda.get_device_name(device), 4096.0**3
        work["multiply"] = lambda: large[:4096] @ large[:4096]
    else:
        cpu: Any = backends.load("cpu")
        name, products = f"{platform.machine()} {cpu.instruction_set}", cpu.core.multiply_adds(10**7, threads)
        work["multiply"] = lambda: cpu.core.multiply_adds(10**7, threads)
    times = {key: each.fastest for key, each in interleaved(work, repeats=5).items()}
    return HostPeaks(name, threads, products / times["multiply"], _READ_BYTES / min(times["sum"], times["dot"]))
