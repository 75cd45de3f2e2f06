"""What the cuda back end compiles and uploads, seen with no GPU. test_primitives.py checks what it computes."""

import runpy

import numpy as np
import pytest

from helpers import PROGRAMS, ROOT, output_of, python
from meshtwin.backends.formats import PANEL, Format
from meshtwin.backends.program import Primitive
from primitive_cases import CASES, COLUMNS, OUTER, Steps, at, blank, outcome, primitives_in

pytest.importorskip("triton")
Compiling = runpy.run_path(str(ROOT / "benchmarks" / "gpu_code.py"))["Compiling"]

# Every primitive and every kernel, in few compilations.
QUICK = ["together", "loops", "stores-BF16", "stores-BF4", "transfers-F32", "activation", "activation-fast"]


def test_the_quick_cases_take_in_every_primitive():
    assert primitives_in(QUICK) == set(Primitive)


@pytest.mark.parametrize(
    ("arch", "name"),
    [
        pytest.param(arch, name, marks=[] if arch == 90 and name in QUICK else [pytest.mark.slow])
        for arch in (80, 90)
        for name in CASES
    ],
)
def test_compiles(arch, name):
    gpu = Compiling(arch)
    outcome(name, gpu)
    assert {(each.metadata.target.arch, each.asm["cubin"][:4]) for each in gpu.kernels} == {(arch, b"\x7fELF")}


def sliced_sum(gpu, scalar, start, step, turns, panels, rows, values, last=Primitive.ADD):
    """The program, its arrays and its jobs."""
    steps, column = Steps(), (COLUMNS if panels > 1 else at(lane=1))
    total = steps.add(Primitive.LOOP, steps.add(Primitive.CONSTANT, detail=scalar), detail=(OUTER, turns))
    x = steps.load(1, at(), Format.BF16, at(start, row=step, outer=rows), column.times(step).plus(start))
    total = steps.add(Primitive.END, total, steps.add(last, total, steps.add(Primitive.LOOK_UP, x, detail=0)))
    steps.store(total, 0, None, column=column)
    arrays = [blank(gpu, turns, panels, rows), blank(gpu, 1, panels, rows + start, Format.BF16)[:, :, start:]]
    return steps.program(panels, rows, values), arrays, np.zeros((turns, step), np.int32)


def test_other_numbers_compile_nothing_new():
    gpu, values = Compiling(90), np.arange(64, dtype=np.uint32)
    gpu.run(*sliced_sum(gpu, 1, 0, 1, 1, 1, 1, values[:1]))
    gpu.run(*sliced_sum(gpu, 0xFFFFFFFF, 3, 2, 5, 3, 7, values))
    gpu.run(*sliced_sum(gpu, 0, PANEL, 16, 16, 16, 64, values))
    assert len({each.hash for each in gpu.kernels}) == 1
    gpu.run(*sliced_sum(gpu, 0, PANEL, 16, 16, 16, 64, values, last=Primitive.XOR))
    assert len({each.hash for each in gpu.kernels}) == 2


def test_a_warm_run_uploads_nothing_and_programs_share_tables(monkeypatch):
    gpu, values, sizes = Compiling(90), np.arange(4096, dtype=np.uint32), []
    upload = gpu.upload
    monkeypatch.setattr(gpu, "upload", lambda array: sizes.append(array.size) or upload(array))
    calls = [sliced_sum(gpu, scalar, 0, 1, 2, 2, 2, values) for scalar in (1, 2)]
    for call in calls:
        gpu.run(*call)
    assert sizes.count(len(values)) == 1
    sizes.clear()
    for call in calls:
        gpu.run(*call)
    assert sizes == []


def test_the_gpus_own_blocks_in_the_interpreter():
    finished = python(PROGRAMS / "gpu_blocks.py", env={"TRITON_INTERPRET": "1"})
    fast_distance, matmul_differences, pass_differences = map(float, output_of(finished).split())
    assert fast_distance < 1e-6 and matmul_differences == 0 and pass_differences == 0
