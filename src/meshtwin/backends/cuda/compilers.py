"""Compiles the CUDA C++ in `kernels/`: for a GPU with NVRTC, and for the emulator with the host's compiler.

What is compiled stays on disk beside Triton's kernels, under a digest of the sources, the compiler and its options.
"""

from __future__ import annotations

import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from triton.runtime.cache import get_cache_manager

SOURCES = Path(__file__).with_name("kernels")

# Every rounding is deliberate, so neither compiler may fuse anything.
_NVRTC_OPTIONS = "--std=c++17", "--device-as-default-execution-space", "--fmad=false"
_HOST_OPTIONS = "-std=c++17", "-ffp-contract=off", "-fno-strict-aliasing", "-DEMULATED"
# Variants of a kernel have the same names for different things, so each keeps them to itself.
_LIBRARY_OPTIONS = "-shared", "-fPIC", "-fvisibility=hidden"


class Kernel(NamedTuple):
    """A variant of the function `name`, which is in the file of that name."""

    name: str
    defines: tuple[tuple[str, int], ...]

    @staticmethod
    def of(name: str, **defines: int) -> Kernel:
        return Kernel(name, tuple(defines.items()))

    @property
    def options(self) -> list[str]:
        return [f"-D{name}={int(value)}" for name, value in self.defines]

    @property
    def team(self) -> int:
        """The warps that share a task."""
        return dict(self.defines)["TEAM"]

    @property
    def warps(self) -> int:
        """Of a thread block."""
        return self.team if self.team > 1 else 4


@cache
def _sources() -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in sorted(SOURCES.iterdir()) if path.is_file()}


def cache_entry(*key: object) -> Any:
    """A folder of Triton's cache, which belongs to this key and to today's sources."""
    return get_cache_manager(hashlib.sha256(repr((key, _sources())).encode()).hexdigest())


def _cached(name: str, key: object, make: Callable[[], bytes]) -> Path:
    entry = cache_entry(name, key)
    return Path(entry.get_file(name) or entry.put(make(), name))


def checked(answer: tuple[Any, ...]) -> Any:
    """A call of the bindings gives a status, and then its results."""
    status, *results = answer
    if status:
        raise RuntimeError(f"CUDA answered {status.name}")
    return results[0] if len(results) == 1 else results


@cache
def nvrtc_version() -> tuple[int, ...]:
    from cuda.bindings import nvrtc

    return tuple(checked(nvrtc.nvrtcVersion()))


def for_gpu(kernel: Kernel, arch: int) -> Path:
    """The machine code for a compute capability, such as 90. It needs no GPU."""
    options = [*_NVRTC_OPTIONS, f"--gpu-architecture=sm_{arch}", *kernel.options]
    return _cached(f"{kernel.name}.cubin", (nvrtc_version(), options), lambda: _cubin(f"{kernel.name}.cu", options))


def _cubin(file: str, options: list[str]) -> bytes:
    from cuda.bindings import nvrtc

    headers = {name.encode(): text for name, text in _sources().items() if name.endswith(".h")}
    included = len(headers), list(headers.values()), list(headers)
    program = checked(nvrtc.nvrtcCreateProgram(_sources()[file], file.encode(), *included))
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), [each.encode() for each in options])[0]:
            log = bytes(checked(nvrtc.nvrtcGetProgramLogSize(program)))
            checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise RuntimeError(f"NVRTC could not compile {file}: {log[:-1].decode(errors='replace')}")
        code = bytes(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, code))
        return code
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def host_compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def for_host(file: str, *options: str) -> Path:
    """A shared library."""
    command = [*host_compiler(), *_HOST_OPTIONS, *_LIBRARY_OPTIONS, *options]

    def build() -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "library.so")
            arguments = [*command, "-x", "c++", str(SOURCES / file), "-o", str(library)]
            finished = subprocess.run(arguments, capture_output=True, text=True)
            if finished.returncode:
                raise RuntimeError(f"{command[0]} could not compile {file}: {finished.stderr}")
            return library.read_bytes()

    return _cached(f"{Path(file).stem}.so", (platform.machine(), platform.libc_ver(), command), build)
