"""Compile the GPU's matmul and attention ahead of time, with no GPU, and count the instructions in their inner loops.

python benchmarks/gpu_code.py [--arch 80 --arch 90]
"""

import argparse
import re
import subprocess
import tempfile
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from meshtwin.backends.cuda import attention, compilers, heuristics
from meshtwin.backends.cuda.backend import Cuda
from meshtwin.backends.cuda.compilers import Kernel
from meshtwin.backends.cuda.products import Choice, Method
from meshtwin.backends.formats import Format, Geometry
from meshtwin.backends.protocol import NONE, MatmulFormats, MatmulPlan

BEST = Choice(Method.ONE_ROW, Method.TENSOR_CORES_DENORMAL)
WITHOUT_DENORMAL = Choice(Method.ONE_ROW, Method.TENSOR_CORES)
TRITON = Choice()


def ff1(weights: Format, fidelity_phases: int, fp32_dest: bool = False, **others: bool) -> MatmulPlan:
    """One device's FF1 in Llama-70B."""
    formats = MatmulFormats(Format.BF8, Format.BF16, weights)
    return MatmulPlan(formats, 2048, 2, fidelity_phases, fp32_dest, True, accumulator_bug=True, **others)


PRODUCTS = {
    "bfloat8_b HiFi2, 32 rows": (32, ff1(Format.BF8, 2)),
    "bfloat4_b LoFi, 32 rows": (32, ff1(Format.BF4, 1)),
    "bfloat16 HiFi2, 32 rows": (32, ff1(Format.BF16, 2)),
    "bfloat16 HiFi4, 32-bit register": (32, ff1(Format.BF16, 4, fp32_dest=True)),
    "bfloat16 HiFi2, transposed": (32, ff1(Format.BF16, 2, w_transposed=True)),
    "bfloat8_b HiFi2, 1 row": (1, ff1(Format.BF8, 2)),
    "bfloat4_b LoFi, 1 row": (1, ff1(Format.BF4, 1)),
    "bfloat16 HiFi2, 1 row": (1, ff1(Format.BF16, 2)),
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


class CompilingRunner:
    """Keeps the machine code of each CUDA C++ kernel, in place of running it."""

    processors = 132  # an H100's

    def __init__(self, arch: int) -> None:
        self.arch = arch
        self.kernels: list[tuple[Kernel, bytes]] = []

    def launch(self, kernel: Kernel, blocks: int, problem: object) -> None:
        self.kernels.append((kernel, compilers.for_gpu(kernel, self.arch).read_bytes()))


class Compiling(Cuda):
    """Makes each launch as on a GPU, and keeps the code in place of running it."""

    def __init__(self, arch: int, choice: Choice = TRITON) -> None:
        super().__init__(torch.device("cpu"))
        triton.runtime.driver.set_active(AbsentGpu(arch))
        self.interpreted = False
        self.products.runner, self.products.choice = CompilingRunner(arch), choice
        if choice.many_rows is not Method.TRITON:
            self.attend = attention.Attention(self, choice.many_rows)
        self.kernels: list[Any] = []

    def launch(self, kernel: Any, programs: int, warps: int, /, *arguments: Any, **named: Any) -> None:
        self.kernels.append(
            kernel.warmup(*arguments, **named, grid=(programs,), num_warps=warps, enable_fp_fusion=False)
        )


def cuobjdump(cubin: bytes, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True, stderr=subprocess.PIPE
        )


def loops_in(cubin: bytes) -> dict[range, list[str]]:
    """The instructions of each, by their addresses."""
    listed = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", cuobjdump(cubin, "-sass"))
    code = {int(address, 16): text for address, text in listed}
    jumps = ((address, re.search(r"BRA.* 0x([0-9a-f]+)", text)) for address, text in code.items())
    spans = [range(int(to[1], 16), end + 16, 16) for end, to in jumps if to and int(to[1], 16) < end]
    return {span: [code[at] for at in span] for span in spans}


def loops_that_multiply(cubin: bytes) -> list[list[str]]:
    """The shortest first."""
    loops = loops_in(cubin).values()
    return sorted((loop for loop in loops if any(re.search(r"FFMA|HMMA", text) for text in loop)), key=len)


class Cost(NamedTuple):
    kernel: str
    per_product: float
    registers: int
    spills: int


def cost(arch: int, choice: Choice, rows: int, plan: MatmulPlan) -> Cost:
    """Of the loop that takes one tile of K, with the loads of both operands, on all 32 chips of a mesh."""
    gpu, jobs = Compiling(arch, choice), np.array([[job, 0, 0, NONE] for job in range(32)], np.int32)
    out, a, w = (
        gpu.empty(32, Geometry(112, rows, plan.formats.out)),
        gpu.empty(1, Geometry(64, rows, plan.formats.a)),
        gpu.empty(1, Geometry.of((3584, plan.k) if plan.w_transposed else (plan.k, 3584), plan.formats.w)),
    )
    gpu.matmul(out, a, w, None, jobs, plan)
    if gpu.products.runner.kernels:
        kernel, cubin = gpu.products.runner.kernels[-1]
        loop, *outer = loops_that_multiply(cubin)
        products = 32 * rows  # of one thread
        if kernel.name == "tensor_cores":  # the innermost loop takes a quarter of the columns
            loop = outer[0] + 3 * loop
    else:
        cubin, patch = gpu.kernels[1].asm["cubin"], heuristics.triton_patch(32, rows, 112, plan, False)
        loop, products = loops_that_multiply(cubin)[0], 32 * patch.rows * patch.panels // patch.warps
    return cost_of(gpu.matmul_kernel, cubin, loop, products)


def cost_of(kernel: str, cubin: bytes, loop: list[str], products: int) -> Cost:
    registers = int(re.findall(r"REG:(\d+)", cuobjdump(cubin, "-res-usage"))[0])
    spills = sum(bool(re.search(r"\b(LDL|STL)", text)) for text in loop)
    return Cost(kernel, len(loop) / products, registers, spills)


def report(arch: int, name: str, each: Cost) -> None:
    figures = f"{each.per_product:6.2f} per product  {each.registers:>3} registers  {each.spills} spills"
    print(f"sm_{arch}  {name:32} {each.kernel:22} {figures}", flush=True)


def report_products(arch: int) -> None:
    for name, (rows, plan) in PRODUCTS.items():
        choices = (BEST, WITHOUT_DENORMAL, TRITON) if arch >= 90 else (TRITON,)
        for each in dict.fromkeys(cost(arch, choice, rows, plan) for choice in choices):
            report(arch, name, each)


def attention_cost(arch: int, method: Method, fidelity_phases: int, fp32_dest: bool) -> Cost:
    """Of the longer of its two loops over tiles, for 16 rows. That counts every format's reader, but no stray row."""
    cubin = compilers.for_gpu(attention.kernel_for(method, fidelity_phases, fp32_dest), arch).read_bytes()
    loops = loops_in(cubin)

    def around(inner: range) -> range:
        return min((each for each in loops if each.start < inner.start and inner.stop < each.stop), key=len)

    tiles = []
    for columns in sorted((each for each in loops if any("HMMA" in text for text in loops[each])), key=len)[:2]:
        tile = around(columns)
        strays = max((each for each in loops if columns.stop <= each.start and each.stop < tile.stop), key=len)
        tiles.append(
            [text for at, text in zip(tile, loops[tile], strict=True) if at not in strays] + 3 * loops[columns]
        )
    return cost_of(method.value, cubin, max(tiles, key=len), 16 * 32)


def report_attention(arch: int) -> None:
    for name, variant in {"HiFi2": (2, False), "HiFi4, 32-bit register": (4, True)}.items():
        for choice in (BEST, WITHOUT_DENORMAL):
            report(arch, f"attention {name}", attention_cost(arch, choice.many_rows, *variant))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--arch", type=int, action="append", help="a compute capability; default: 80 and 90")
    options = parser.parse_args()
    for arch in options.arch or (80, 90):
        report_products(arch)
        if arch >= 90:
            report_attention(arch)


if __name__ == "__main__":
    main()
