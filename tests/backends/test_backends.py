"""Every back end, instruction set and thread count gives the reference's bits."""

import platform
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import meshtwin as ttnn
from helpers import PROGRAMS, ROOT, compute, error, meshtwin, output_of, put, python, read

OPS = 1500


def digests(count, *options, **env):
    return output_of(meshtwin("run", *options, PROGRAMS / "random_ops.py", count, env=env)).splitlines()


@pytest.fixture(scope="module")
def reference():
    return digests(OPS, "--backend", "reference")


@pytest.mark.parametrize("isa", ["sse2", "avx2", "avx512"] if platform.machine() == "x86_64" else ["neon"])
def test_instruction_set(reference, isa):
    finished = meshtwin("run", PROGRAMS / "random_ops.py", OPS, env={"MESHTWIN_ISA": isa})
    if "but this CPU runs" in finished.stderr:
        pytest.skip(f"this CPU lacks {isa}")
    assert output_of(finished).splitlines() == reference


@pytest.mark.slow
def test_interpreted_gpu_kernels(reference):
    pytest.importorskip("triton")
    assert digests(200, "--backend", "cuda", TRITON_INTERPRET="1") == reference[:200]


@pytest.mark.gpu
def test_gpu(reference):
    assert digests(200, "--backend", "cuda") == reference[:200]


def test_three_ranks(reference):
    assert digests(210, "--ranks", 3) == reference[:210]


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it emulates on x86-64")
def test_emulated_instruction_sets(tmp_path):
    """NEON under qemu-user, and AVX-512 with SIMDe's portable intrinsics, against SSE2."""
    if not (
        shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-g++") and Path("/usr/include/simde").exists()
    ):
        pytest.skip("needs qemu-user, g++-aarch64-linux-gnu and libsimde-dev")
    native = ROOT / "tests" / "native"
    builds = {
        "sse2": (["g++"], []),
        "neon": (["aarch64-linux-gnu-g++", "-static"], ["qemu-aarch64"]),
        "avx512": (["g++", "-include", native / "portable_avx512.h", "-w"], []),
    }
    printed = {}
    for isa, (compiler, emulator) in builds.items():
        flags = ["-std=c++17", "-O2", "-ffp-contract=off", "-fno-strict-aliasing", f"-DMESHTWIN_ISA={isa}"]
        subprocess.run([*compiler, *flags, native / "checksums.cpp", "-o", tmp_path / isa], check=True)
        printed[isa] = subprocess.check_output([*emulator, tmp_path / isa], text=True).splitlines()
    assert len(printed["sse2"]) == 6000 and len(set(printed["sse2"])) > 5000
    assert printed["neon"] == printed["sse2"]
    assert printed["avx512"] == printed["sse2"]


def test_results_do_not_depend_on_threads(chip):
    a, b, before = (
        put(chip, torch.randn(333, 700)),
        put(chip, torch.randn(700, 500), ttnn.bfloat8_b),
        torch.get_num_threads(),
    )
    results = []
    try:
        for threads in (1, 2, 7):
            torch.set_num_threads(threads)
            with ttnn.numerics("fast"):
                fast = read(a @ b)
            results.append(torch.stack([read(a @ b), fast]))
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(each, results[0]) for each in results)


@pytest.mark.parametrize("rows", [1, 2, 37])
@pytest.mark.parametrize("fidelity", ["LoFi", "HiFi2", "HiFi3", "HiFi4"])
@pytest.mark.parametrize("dtype", [ttnn.float32, ttnn.bfloat16, ttnn.bfloat8_b, ttnn.bfloat4_b])
def test_fast_keeps_the_fidelity(chip, rows, fidelity, dtype):
    a, b = put(chip, torch.randn(rows, 200), ttnn.float32), put(chip, torch.randn(200, 70), dtype)
    options = {"compute_kernel_config": compute(fidelity, wide=True)}
    with ttnn.numerics("fast"):
        fast = read(ttnn.matmul(a, b, **options))
        with ttnn.backend("reference"):
            assert error(fast, read(ttnn.matmul(a, b, **options))) < 1e-6
    assert error(fast, read(ttnn.matmul(a, b, **options))) < 1e-3
    assert ttnn.get_numerics() == "exact"


def test_fast_keeps_the_16_bit_register_between_blocks(chip):
    a, b = put(chip, torch.randn(40, 512)), put(chip, torch.randn(512, 64))
    with ttnn.numerics("fast"):
        fast = read(a @ b)
        with ttnn.backend("reference"):
            assert (fast != read(a @ b)).float().mean() < 0.01
    assert 0 < error(fast, read(a @ b)) < 0.02


def test_a_matmul_lets_other_threads_run():
    """Only another thread can stop this product, which would take a quarter of an hour."""
    finished = python(PROGRAMS / "long_matmul.py", "--stop-from-a-thread", timeout=120)
    assert output_of(finished) == "multiplying\ninterrupted\n"


def test_ctrl_c_stops_a_matmul():
    """The product would take a quarter of an hour."""
    with subprocess.Popen([sys.executable, PROGRAMS / "long_matmul.py"], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "multiplying\n"
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.5)
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=60)[0] == "interrupted\n"
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"MESHTWIN_ISA": "mmx"}, "MESHTWIN_ISA is 'mmx', but this CPU runs"),
        ({"MESHTWIN_BACKEND": "cuda", "CUDA_VISIBLE_DEVICES": ""}, "the cuda back end needs (an NVIDIA GPU|Triton)"),
    ],
)
def test_a_back_end_that_cannot_run_says_so_in_one_line(env, message):
    finished = meshtwin("mlp", "llama-8b", env=env)
    assert finished.returncode == 1
    assert re.fullmatch(f"meshtwin mlp: {message}.*\n", finished.stderr)
