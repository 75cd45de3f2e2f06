"""Compile the GPU's matmul ahead of time, with no GPU, and count the instructions in its inner loop.

python benchmarks/gpu_code.py [--arch 80 --arch 90]
"""

import argparse
import re
import subprocess
import tempfile
from typing import Any

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from meshtwin.backends.cuda.backend import Cuda
from meshtwin.backends.formats import Format, Geometry
from meshtwin.backends.protocol import MatmulFormats, MatmulPlan


def ff1(weights: Format, fidelity_phases: int, fp32_dest: bool = False, fast: bool = False) -> MatmulPlan:
    """One device's FF1 in Llama-70B."""
    return MatmulPlan(
        MatmulFormats(Format.BF8, Format.BF16, weights),
        2048,
        2,
        fidelity_phases,
        fp32_dest,
        True,
        fast=fast,
        accumulator_bug=True,
    )


PRODUCTS = {
    "bfloat8_b HiFi2, 32 rows": (32, ff1(Format.BF8, 2)),
    "bfloat4_b LoFi, 32 rows": (32, ff1(Format.BF4, 1)),
    "bfloat16 HiFi2, 32-bit register": (32, ff1(Format.BF16, 2, fp32_dest=True)),
    "bfloat8_b HiFi2, 1 row": (1, ff1(Format.BF8, 2)),
    "bfloat8_b fast, 32 rows": (32, ff1(Format.BF8, 2, fast=True)),
}


class AbsentGpu:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, arch: int) -> None:
        self.arch = arch

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self) -> int:
        return self.arch

    def get_current_stream(self, device: int) -> int:
        return 0


class Compiling(Cuda):
    """Makes each launch as on a GPU, and keeps the code in place of running it."""

    def __init__(self, arch: int) -> None:
        super().__init__(torch.device("cpu"))
        triton.runtime.driver.set_active(AbsentGpu(arch))
        self.interpreted = False
        self.kernels: list[Any] = []

    def launch(self, kernel: Any, programs: int, warps: int, /, *arguments: Any, **named: Any) -> None:
        self.kernels.append(
            kernel.warmup(*arguments, **named, grid=(programs,), num_warps=warps, enable_fp_fusion=False)
        )


def cuobjdump(kernel: Any, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True, stderr=subprocess.PIPE
        )


def inner_loop(kernel: Any) -> list[str]:
    """The shortest loop that multiplies: it takes one tile of K."""
    listed = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", cuobjdump(kernel, "-sass"))
    code = {int(address, 16): text for address, text in listed}
    jumps = ((address, re.search(r"BRA.* 0x([0-9a-f]+)", text)) for address, text in code.items())
    loops = [
        [code[at] for at in range(int(to[1], 16), end + 1, 16)] for end, to in jumps if to and int(to[1], 16) < end
    ]
    return min((loop for loop in loops if any("FFMA" in text or "MMA" in text for text in loop)), key=len)


def report_products(arch: int) -> None:
    for name, (rows, plan) in PRODUCTS.items():
        gpu = Compiling(arch)
        out, a, w = (
            gpu.empty(2, Geometry(112, rows, plan.formats.out)),
            gpu.empty(2, Geometry(64, rows, plan.formats.a)),
            gpu.empty(2, Geometry(112, plan.k, plan.formats.w)),
        )
        gpu.matmul(out, a, w, None, np.array([[0, 0, 0, -1], [1, 1, 1, -1]], np.int32), plan)
        kernel, patch = gpu.kernels[1], gpu.patch(2, rows, 112, plan)
        loop, products = inner_loop(kernel), 32 * patch.rows * patch.panels // patch.warps  # of one thread
        registers = re.findall(r"REG:(\d+)", cuobjdump(kernel, "-res-usage"))[0]
        spills = sum(bool(re.search(r"\b(LDL|STL)", text)) for text in loop)
        print(
            f"sm_{arch}  {name:32} {len(loop) / products:6.2f} per product  {registers:>3} registers  {spills} spills"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--arch", type=int, action="append", help="a compute capability; default: 80 and 90")
    options = parser.parse_args()
    for arch in options.arch or (80, 90):
        report_products(arch)


if __name__ == "__main__":
    main()
