"""The CUDA C++ matmul with no GPU: its bits in the emulator, its machine code, and what it asks of the host."""

import os
import re
import runpy
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch

from gpu_products import CPU, FLOATS, ordinary, outcome, packed, pick, product
from helpers import PROGRAMS, ROOT, meshtwin, output_of, python
from meshtwin.backends.formats import PANEL, Format, Geometry
from meshtwin.backends.protocol import NONE, MatmulFormats, MatmulPlan, Slices

pytest.importorskip("triton")
from meshtwin.backends.cuda import compilers, heuristics
from meshtwin.backends.cuda.backend import Cuda
from meshtwin.backends.cuda.problem import STRAY
from meshtwin.backends.cuda.products import Choice, Method
from meshtwin.backends.cuda.runners import Emulator

code = runpy.run_path(str(ROOT / "benchmarks" / "gpu_code.py"))
KERNELS = [Method.ONE_ROW, Method.TENSOR_CORES_DENORMAL, Method.TENSOR_CORES]
JOB = np.array([[0, 0, 0, NONE]], np.int32)
HIFI2 = MatmulPlan(MatmulFormats(Format.F32, Format.BF16, Format.BF16), 64, 1, 2, False, True, accumulator_bug=True)
WIDE = replace(HIFI2, fidelity_phases=4, fp32_dest=True)


def check_products(first, count, kernels, **env):
    lines = output_of(python(ROOT / "tests" / "gpu_products.py", first, count, env=env, timeout=3000)).splitlines()
    seeds, taken, left, wrong = zip(*map(str.split, lines), strict=True)
    assert [seed for seed, count in zip(seeds, wrong, strict=True) if int(count)] == []
    assert len(seeds) == count and set(taken) <= kernels
    assert {share for kernel, share in zip(taken, left, strict=True) if kernel != "triton"} <= {"0.0"}


@pytest.mark.parametrize(
    ("first", "count", "many_rows"),
    [
        (0, 12, "tensor-cores-denormal"),
        (18, 4, "tensor-cores"),
        pytest.param(100, 400, "tensor-cores-denormal", marks=pytest.mark.slow),
        pytest.param(500, 200, "tensor-cores", marks=pytest.mark.slow),
    ],
)
def test_random_products(first, count, many_rows):
    kernels = {"one-row", many_rows}
    check_products(first, count, kernels, TRITON_INTERPRET="1", MESHTWIN_CUDA_MATMUL=", ".join(kernels))


@pytest.mark.slow
def test_random_products_in_triton_alone():
    check_products(0, 25, {"triton"}, TRITON_INTERPRET="1", MESHTWIN_CUDA_MATMUL="triton")


def test_recordings():
    """A part of them. test_conformance.py has all the value groups, among the slow tests."""
    harness = ROOT / "conformance" / "harness.py"
    skipped = [f"--skip={each}" for each in ("llama", "special", "drawn", "blocks-2d")]
    finished = meshtwin("run", "--backend=cuda", harness, "check", "matmul", *skipped, env={"TRITON_INTERPRET": "1"})
    assert re.search(r"\n[1-9]\d+ passed, 0 failed\n$", output_of(finished))


@pytest.mark.gpu
def test_random_products_on_a_gpu():
    check_products(0, 60, {each.value for each in Method})


class Unfinished(Cuda):
    """Runs the CUDA C++ kernels in the emulator, and none of Triton's."""

    def __init__(self, method, processors=1):
        super().__init__(torch.device("cpu"))
        self.products.runner, self.products.choice = Emulator(), Choice(method, method)
        self.products.runner.processors = processors

    def launch(self, *args, **kwargs):
        pass

    def standing_rows(self, a, w, plan, slices=None):
        """Which rows the kernel did itself, for each panel. It must have given them cpu's bits."""
        out = torch.zeros(Geometry(w.shape[1], a.shape[2], Format.F32).shape(1), dtype=torch.uint8)
        sums = self.products.multiply(out, a, w, None, JOB, plan, slices)
        CPU.matmul(out, a, w, None, JOB, plan, slices)
        stands = (sums != STRAY).all(-1)
        assert torch.equal(sums[stands], out[0].view(torch.int32)[stands])
        assert (sums[~stands] == STRAY).all()
        return stands.numpy()


def of_bfloat16(values):
    return packed(np.asarray(values)[None, None], Format.BF16)


def spanning(random, shape, top, span):
    """Along the last dim, runs of 8 lie at the top, at the bottom or anywhere between, or are zero."""
    runs = random.choice([0, -span, -span, -span // 2, 1], (*shape[:-1], shape[-1] // 8)).repeat(8, -1)
    exponents = np.where(random.random(shape) < 0.1, random.integers(-span, 1, shape), runs)
    significands = random.choice([-1, 1], shape) * (1 + random.integers(0, 128, shape) / 128)
    return significands * 2.0 ** (top + exponents) * (runs < 1) * (random.random(shape) < pick(random, [0.2, 1]))


@pytest.mark.parametrize("method", KERNELS)
@pytest.mark.parametrize(
    ("plan", "seeds"),
    [
        (HIFI2, 12),
        (WIDE, 12),
        *(
            pytest.param(
                replace(plan, formats=plan.formats._replace(w=w), fidelity_phases=n), 60, marks=pytest.mark.slow
            )
            for plan in (HIFI2, WIDE)
            for w in FLOATS
            for n in (1, 2, 3, 4)
        ),
    ],
)
def test_at_the_edges_of_the_window_a_row_is_right_or_left_to_triton(method, plan, seeds):
    gpu, stood = Unfinished(method), []
    tops = [0, 0, 0, 0, -20, -21, -40, -60, -61, -80, 32, 40, 41, 60, 61, 101, 127]
    for random in map(np.random.default_rng, range(seeds)):
        spans = random.integers(0, 50, 2)
        a = [spanning(random, (plan.k,), pick(random, tops), max(span - spans[0], 0)) for span in range(48, 96, 3)]
        a += [spanning(random, (plan.k,), pick(random, tops), max(span - spans[0], 0)) for span in range(48, 64)]
        w = np.concatenate([spanning(random, (PANEL, plan.k), pick(random, tops), span) for span in spans]).T
        stood.append(gpu.standing_rows(of_bfloat16(a), packed(w[None, None], plan.formats.w), plan))
    assert 0.05 < np.mean(stood) < 0.95


@pytest.mark.parametrize("method", KERNELS)
@pytest.mark.parametrize("odd", [np.inf, np.nan, 2.0**-120, 2.0**120])
def test_an_odd_value_costs_only_its_row_or_its_panel(method, odd):
    random = np.random.default_rng(0)
    a, w = 1 + random.random((5, 64)), 1 + random.random((64, 96))
    a[1], w[:, 64:] = 0, 0
    a[3, 40] = w[17, 33] = odd
    stands = Unfinished(method).standing_rows(of_bfloat16(a), of_bfloat16(w), HIFI2)
    np.testing.assert_array_equal(stands, np.outer([1, 0, 1], [1, 1, 1, 0, 1]))


@pytest.mark.parametrize("method", KERNELS)
@pytest.mark.parametrize("plan", [HIFI2, WIDE])
def test_carried_sums_of_any_size(method, plan):
    random, gpu, stood = np.random.default_rng(0), Unfinished(method), []
    for exponent in range(-126, 128, 3):
        a, w = ordinary(random, (2, 64)) * [[1], [0]], ordinary(random, (64, PANEL))
        carry = torch.from_numpy(random.uniform(1, 1.9, (1, 1, 2, PANEL)) * 2.0**exponent).float()
        carry = (carry if plan.fp32_dest else carry.bfloat16().float()).view(torch.uint8)
        slices = Slices(np.array([[0, 1]], np.int32), np.array([[1, 2]], np.int32), carry)
        stood.append(gpu.standing_rows(of_bfloat16(a), of_bfloat16(w), plan, slices).all())
    assert not stood[0] and all(stood[32:60]) and not stood[-1]


@pytest.mark.parametrize("method", KERNELS)
def test_minus_one_unit_on_both_chips(method):
    a, w = np.zeros((1, 64)), np.ones((64, PANEL))
    a[0, [0, 1, 8]] = 1, -1, -(2.0**-23)
    gpu, operands, out = Unfinished(method), (of_bfloat16(a), of_bfloat16(w)), torch.zeros(1, 1, 1, 128).byte()
    for accumulator_bug, total in (True, -16.0), (False, -(2.0**-23)):
        sums = gpu.products.multiply(out, *operands, None, JOB, replace(WIDE, accumulator_bug=accumulator_bug))
        assert (sums.view(torch.float32) == total).all()


@pytest.mark.parametrize("method", KERNELS[:2])
@pytest.mark.parametrize(("plan", "tiles"), [(HIFI2, 6), (HIFI2, 67), (WIDE, 15)])
def test_warps_share_the_blocks_of_a_narrow_matrix(method, plan, tiles):
    """Their last round is not full."""
    random, k = np.random.default_rng(tiles), tiles * PANEL
    a, w = of_bfloat16(ordinary(random, (2, k))), of_bfloat16(ordinary(random, (k, PANEL)))
    assert Unfinished(method, processors=132).standing_rows(a, w, replace(plan, k=k)).all()


@pytest.mark.parametrize("method", KERNELS)
def test_slices_that_have_not_arrived_are_not_read(method):
    random = np.random.default_rng(0)
    a, w = ordinary(random, (5, 64)), ordinary(random, (64, PANEL))
    a[:, 32:] = np.nan
    slices = Slices(np.array([[1, 0]], np.int32), np.array([[1, 2]], np.int32), torch.zeros(1, 1, 5, 128).byte())
    assert Unfinished(method).standing_rows(of_bfloat16(a), of_bfloat16(w), HIFI2, slices).all()


@pytest.mark.parametrize("processors", [1, 132])
def test_weights_may_be_written_between_calls(processors):
    """Their largest exponents are kept from the first call, and nothing tells the back end of a write."""
    random, gpu = np.random.default_rng(0), Unfinished(Method.TENSOR_CORES_DENORMAL, processors)
    plan, values = replace(HIFI2, k=320), ordinary(random, (320, 256))
    a, w = of_bfloat16(ordinary(random, (5, 320))), of_bfloat16(values)
    for exponent in (0, 0, 1, 20, 18, -25, 0):
        w.copy_(of_bfloat16(values * 2.0**exponent))
        assert gpu.standing_rows(a, w, plan).all()
    (tops,) = gpu.products._w_tops.values()
    assert tops[0] == w[0, 0].view(torch.bfloat16).abs().max().view(torch.int16) >> 7
    for junk in (0, 255):
        tops.fill_(junk)
        assert gpu.standing_rows(a, w, plan).all()
    del w
    assert not gpu.products._w_tops


def test_a_narrow_matrix_fills_the_gpu(monkeypatch):
    """Llama-8B's last projection on one chip has 128 panels, and an H100 has 528 schedulers."""
    gpu, warps = Unfinished(Method.ONE_ROW, 132), []
    gpu.products.choice = code["BEST"]
    monkeypatch.setattr(gpu.products.runner, "launch", lambda kernel, blocks, _: warps.append(blocks * kernel.warps))
    plan, w = replace(HIFI2, k=14336, block_tiles=4), gpu.empty(1, Geometry(128, 14336, Format.BF16))
    for rows in (1, 32):
        out, a = gpu.empty(1, Geometry(128, rows, Format.F32)), gpu.empty(1, Geometry(448, rows, Format.BF16))
        gpu.matmul(out, a, w, None, JOB, plan)
        assert warps[-1] >= 1024


@pytest.mark.parametrize("seed", range(12))
def test_a_repeated_call_uploads_nothing_and_reads_no_value(seed, monkeypatch):
    """A tensor on the device "meta" has no values to read."""
    gpu, case, launches = Unfinished(Method.ONE_ROW), product(seed), []
    gpu.device, gpu.interpreted, gpu.products.choice = torch.device("meta"), False, code["BEST"]
    monkeypatch.setattr(gpu.products.runner, "launch", lambda kernel, *_: launches.append(kernel.name))
    monkeypatch.setattr(gpu, "launch", lambda *args, **kwargs: launches.append("triton"))
    out, carry = (gpu.empty(2, case.result._replace(format=each)) for each in (case.result.format, Format.F32))
    operands = [None if each is None else each.to("meta") for each in (case.a, case.w, case.bias)]
    for _ in range(2):
        launches.clear()
        gpu.matmul(out, *operands, case.jobs, case.plan, case.calls[0] and replace(case.calls[0], carry=carry))
        monkeypatch.setattr(gpu, "upload", None)
    assert launches in (["one_row", "triton"], ["fragments", "tensor_cores", "triton"])


@pytest.mark.parametrize(
    ("arch", "seeds"),
    [(90, range(1, 4)), *(pytest.param(arch, range(40), marks=pytest.mark.slow) for arch in (90, 100, 120))],
)
def test_compiles(arch, seeds):
    gpu = code["Compiling"](arch)
    for seed in seeds:
        gpu.products.choice = code["WITHOUT_DENORMAL" if seed % 3 else "BEST"]
        outcome(gpu.matmul, product(seed))
    kernels = gpu.products.runner.kernels
    assert {(kernel.name, cubin[:4]) for kernel, cubin in kernels} == {
        (name, b"\x7fELF") for name in ("fragments", "one_row", "tensor_cores")
    }
    assert {each.asm["cubin"][:4] for each in gpu.kernels} == {b"\x7fELF"}


def test_the_largest_teams_fit_in_shared_memory():
    defines = {"FIDELITY_PHASES": 4, "FP32_DEST": 1, "A_HAS_LOW": 1, "W_FORMAT": Format.BF8.code, "W_LAYOUT": 0}
    share, team = heuristics.tensor_core_share(1, 32, 1000, 132), heuristics.one_row_team(1, 1000, 132)
    for kernel in (
        compilers.Kernel.of("tensor_cores", **defines, ROW_TILES=2, TEAM=share.team, DENORMAL=0),
        compilers.Kernel.of("one_row", **defines, A_FORMAT=0, TEAM=team),
    ):
        usage = code["cuobjdump"](compilers.for_gpu(kernel, 90).read_bytes(), "-res-usage")
        assert 32 * 1024 < int(re.findall(r"SHARED:(\d+)", usage)[0]) <= 48 * 1024


def test_a_result_may_replace_its_operand():
    """Triton reads a stray row of A while other programs write their panels."""
    gpu, operands = Unfinished(Method.ONE_ROW), []
    gpu.launch = lambda *args, **kwargs: operands.append(kwargs["operands"])
    a, w = of_bfloat16(np.ones((1, 64))), of_bfloat16(np.ones((64, 64)))
    gpu.matmul(a, a, w, None, JOB, replace(HIFI2, formats=HIFI2.formats._replace(out=Format.BF16)))
    assert operands[0].a.data.data_ptr() != operands[0].out.data.data_ptr() == a.data_ptr()


def test_machine_code_is_kept_on_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel = compilers.Kernel.of("fragments", A_FORMAT=1, A_HAS_LOW=0, ROW_TILES=1, TEAM=4)
    with pytest.raises(RuntimeError, match=r"NVRTC could not compile fragments.cu: (?s:.*)TEAM"):
        compilers.for_gpu(kernel._replace(defines=kernel.defines[:-1]), 90)
    first = compilers.for_gpu(kernel, 90)
    assert first.is_relative_to(tmp_path) and first != compilers.for_gpu(kernel, 100)
    monkeypatch.setattr(compilers, "_cubin", None)
    assert compilers.for_gpu(kernel, 90) == first


def test_launches_reach_the_driver(tmp_path):
    source, library = ROOT / "tests" / "native" / "driver.cpp", tmp_path / "libcuda.so.1"
    subprocess.run([*compilers.host_compiler(), "-shared", "-fPIC", source, "-o", library], check=True)
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")]))
    finished = python(PROGRAMS / "gpu_launches.py", env={"LD_LIBRARY_PATH": paths})
    launches = [f"launch 8 on 55: {blocks} blocks of 128, with {1000 + blocks}" for blocks in (3, 5, 0)]
    first = ["context 101", "load ELF", "find fragments in 7", launches[0]]
    assert finished.stdout.splitlines() == [*first, "context 101", launches[1], "context 101", launches[2]]
    assert finished.stderr.endswith("CUDA answered CUDA_ERROR_INVALID_VALUE\n")
