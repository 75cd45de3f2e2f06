"""Launches the CUDA C++ kernels: on a GPU through the driver, or on the host in the emulator."""

from __future__ import annotations

import ctypes
from functools import cached_property
from typing import Any, Protocol

import torch

from meshtwin.backends.cuda.compilers import Kernel, checked, for_gpu, for_host


class Runner(Protocol):
    processors: int  # the GPU's multiprocessors

    def launch(self, kernel: Kernel, blocks: int, problem: ctypes.Structure) -> None:
        """Compile the kernel if it is new, and put so many thread blocks of it on PyTorch's current stream."""


class Driver:
    def __init__(self, device: torch.device) -> None:
        properties = torch.cuda.get_device_properties(device)
        self.processors, self.arch = properties.multi_processor_count, 10 * properties.major + properties.minor
        self._device = device
        self._functions: dict[Kernel, Any] = {}

    @cached_property
    def _context(self) -> Any:
        """The one that PyTorch uses."""
        from cuda.bindings import driver

        checked(driver.cuInit(0))
        return checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(self._device.index))))

    def launch(self, kernel: Kernel, blocks: int, problem: ctypes.Structure) -> None:
        from cuda.bindings import driver

        stream = driver.CUstream(torch.cuda.current_stream(self._device).cuda_stream)
        arguments = (ctypes.c_void_p * 1)(ctypes.addressof(problem))
        checked(driver.cuCtxPushCurrent(self._context))  # a new thread has none
        try:
            if kernel not in self._functions:
                module = checked(driver.cuModuleLoadData(for_gpu(kernel, self.arch).read_bytes()))
                self._functions[kernel] = checked(driver.cuModuleGetFunction(module, kernel.name.encode()))
            sizes = blocks, 1, 1, 32 * kernel.warps, 1, 1
            checked(driver.cuLaunchKernel(self._functions[kernel], *sizes, 0, stream, ctypes.addressof(arguments), 0))
        finally:
            driver.cuCtxPopCurrent()


class Emulator:
    """It counts as a GPU of one multiprocessor, so that small products meet the choices that large ones meet there."""

    def __init__(self) -> None:
        self.processors = 1
        self._functions: dict[Kernel, Any] = {}

    @cached_property
    def library(self) -> ctypes.PyDLL:
        """Its calls keep the GIL, since it runs one kernel at a time. The kernels link to it as they are loaded."""
        library = ctypes.PyDLL(str(for_host("emulator.cpp", "-O3")), ctypes.RTLD_GLOBAL)
        library.launch.restype = ctypes.c_char_p
        return library

    def launch(self, kernel: Kernel, blocks: int, problem: ctypes.Structure) -> None:
        launch = self.library.launch
        if kernel not in self._functions:
            library = ctypes.PyDLL(str(for_host(f"{kernel.name}.cu", "-O1", *kernel.options)))
            self._functions[kernel] = library[f"emulate_{kernel.name}"]
        if fault := launch(self._functions[kernel], blocks, 32 * kernel.warps, ctypes.byref(problem)):
            raise RuntimeError(f"in the emulated kernel {kernel.name}, {fault.decode()}")
