"""Compile the GPU kernels ahead of time, with no GPU, and count the instructions in the matmul's inner loop.

python benchmarks/gpu_code.py [--arch 80 --arch 90] [--all-kernels]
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
from meshtwin.backends.protocol import Activation, Arithmetic, BinaryPlan, Format, MatmulPlan, ReducePlan, Rounding

# Rows, weights and plan, at the size of one device's FF1 in Llama-70B.
PRODUCTS = {
    "bfloat8_b HiFi2, 32 rows": (32, Format.BF8, MatmulPlan(2048, 2, 2, False, True)),
    "bfloat4_b LoFi, 32 rows": (32, Format.BF4, MatmulPlan(2048, 2, 1, False, True)),
    "bfloat16 HiFi2, 32-bit register": (32, Format.BF16, MatmulPlan(2048, 2, 2, True, True)),
    "bfloat8_b HiFi2, 1 row": (1, Format.BF8, MatmulPlan(2048, 2, 2, False, True)),
    "bfloat8_b fast, 32 rows": (32, Format.BF8, MatmulPlan(2048, 2, 2, False, True, fast=True)),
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

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))
        self.interpreted = False
        self.kernels: list[Any] = []

    def launch(self, kernel: Any, programs: int, arguments: tuple[Any, ...], warps: int) -> None:
        self.kernels.append(kernel.warmup(*arguments, grid=(programs,), num_warps=warps, enable_fp_fusion=False))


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
    for name, (rows, format, plan) in PRODUCTS.items():
        gpu = Compiling()
        out, a, w = (
            gpu.empty(2, 112, rows, Format.BF8),
            gpu.empty(2, 64, rows, Format.BF16),
            gpu.empty(2, 112, 2048, format),
        )
        gpu.matmul(out, a, w, None, np.array([[0, 0, 0, -1], [1, 1, 1, -1]], np.int32), plan)
        kernel, patch = gpu.kernels[1], gpu.patch(2, rows, 112, plan)
        loop, products = inner_loop(kernel), 32 * patch.rows * patch.panels // patch.warps  # of one thread
        registers = re.findall(r"REG:(\d+)", cuobjdump(kernel, "-res-usage"))[0]
        spills = sum(bool(re.search(r"\b(LDL|STL)", text)) for text in loop)
        print(
            f"sm_{arch}  {name:32} {len(loop) / products:6.2f} per product  {registers:>3} registers  {spills} spills"
        )


def compile_the_rest(arch: int) -> None:
    gpu, one, pair = Compiling(), np.zeros((2, 1), np.int32), np.zeros((2, 2), np.int32)
    buffers = {format: gpu.empty(2, 2, 5, format) for format in Format}
    for format, out in buffers.items():
        dense = torch.empty(2, 1, 1, 5, 50, dtype=torch.float32 if format is Format.F32 else torch.bfloat16)
        gpu.encode(out, dense, one[:, 0], Rounding.HOST, 0.0)
        gpu.decode(dense[:, 0, 0], out, one[:, 0])
        gpu.reduce(out, out, ReducePlan(np.zeros((2, 2, 2, 4), np.int32), one[:, 0], format is Format.F32, 5))
    for rounding, format in zip(Rounding, (Format.BF4, Format.BF8, Format.BF16) * 2, strict=True):
        gpu.convert(buffers[format], buffers[Format.F32], one, rounding, Activation(rounding % 3))
    for arithmetic in Arithmetic:
        operands = buffers[Format.BF8], buffers[Format.BF8], buffers[Format.BF16]
        gpu.binary(*operands, pair, BinaryPlan(arithmetic, Activation.SILU, after=Activation.RELU))
    for fast in (False, True):
        plan = MatmulPlan(50, 1, 4 - fast, False, False, activation=Activation.SILU, fast=fast)
        operands = buffers[Format.BF4], buffers[Format.F32], gpu.empty(2, 2, 50, Format.F32), buffers[Format.BF8]
        gpu.matmul(*operands, np.zeros((2, 4), np.int32), plan)
    print(f"sm_{arch}  compiled {', '.join(sorted({each.name for each in gpu.kernels if each.asm['cubin']}))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--arch", type=int, action="append", help="a compute capability; default: 80 and 90")
    parser.add_argument("--all-kernels", action="store_true", help="compile every kernel, and count nothing")
    options = parser.parse_args()
    for arch in options.arch or (80, 90):
        triton.runtime.driver.set_active(AbsentGpu(arch))
        (compile_the_rest if options.all_kernels else report_products)(arch)


if __name__ == "__main__":
    main()
