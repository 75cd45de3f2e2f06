"""Which matmul kernel a GPU is trusted with, and what `auto` takes. The GPUs are the emulator, with other models."""

import subprocess
from types import SimpleNamespace

import pytest
import torch

import meshtwin as ttnn
from helpers import meshtwin, output_of, python
from meshtwin import backends

pytest.importorskip("triton")
import triton

from meshtwin.backends import cuda
from meshtwin.backends.cuda import trials
from meshtwin.backends.cuda.products import Choice, Method

DENORMAL, PLAIN, ONE_ROW, TRITON = Method.TENSOR_CORES_DENORMAL, Method.TENSOR_CORES, Method.ONE_ROW, Method.TRITON

OTHER_TENSOR_CORES = """
import ctypes
from meshtwin.backends import cuda
from meshtwin.backends.cuda import trials

gpu = cuda.untried()
library = gpu.products.runner.library
print(trials.tried(gpu, "few_rows", trials.Method.ONE_ROW).fault)
for places, counts_zeros in (25, 0), (25, 1), (24, 0), (26, 0):
    ctypes.c_int.in_dll(library, "tensor_core_places").value = places
    ctypes.c_int.in_dll(library, "tensor_core_counts_zeros").value = counts_zeros
    print(*(trials.tried(gpu, "many_rows", each).fault is None for each in trials.CANDIDATES["many_rows"][:2]))
"""


def test_a_tensor_core_that_cuts_otherwise_fails_its_trial():
    printed = output_of(python("-c", OTHER_TENSOR_CORES, env={"TRITON_INTERPRET": "1"}))
    assert printed.splitlines() == ["None", "True True", "False True", "False False", "False False"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("allowed", "count", "taken"), [("", 3, ("one-row", "tensor-cores-denormal")), ("triton", 2, ("triton", "triton"))]
)
def test_the_verdict_in_emulation(allowed, count, taken):
    env = {"TRITON_INTERPRET": "1", "MESHTWIN_CUDA_MATMUL": allowed}
    lines = output_of(python("-m", "meshtwin.backends.cuda", env=env, timeout=1200)).splitlines()
    assert [each.split()[-1] for each in lines[1:-2]] == ["right"] * count
    assert lines[-2] == "few rows take {}, and many rows take {}".format(*taken)
    assert lines[-1] == ("attention takes a slow loop on the host" if allowed else "attention's kernel is right")


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """An H100 on which each trial ends as `outcomes` says: with its seconds, a fault or an error."""
    state = SimpleNamespace(outcomes={DENORMAL: 1.0, PLAIN: 2.0, ONE_ROW: 1.0, TRITON: 9.0}, tried=[], name="H100")
    state.major, state.attention_fault = 9, None

    def tried(backend, rows, method):
        if rows == trials.ATTENTION:
            return trials.Finding(rows, method, state.attention_fault)
        state.tried.append(method)
        if isinstance(outcome := state.outcomes[method], Exception):
            raise outcome
        return trials.Finding(rows, method, *((outcome, None) if isinstance(outcome, str) else (None, outcome)))

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(trials, "tried", tried)
    for name, answer in {
        "is_available": lambda: True,
        "current_device": lambda: 0,
        "get_device_name": lambda _: state.name,
        "get_device_capability": lambda _: (state.major, 0),
        "get_device_properties": lambda _: SimpleNamespace(multi_processor_count=132, major=state.major, minor=0),
    }.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    load = backends.load
    monkeypatch.setattr(backends, "load", lambda name: cuda.create() if name == "cuda" else load(name))
    backends._automatic.cache_clear()
    yield state
    backends._automatic.cache_clear()


def choice():
    return cuda.create().products.choice


@pytest.mark.parametrize(
    ("outcomes", "chosen"),
    [
        ({}, Choice(ONE_ROW, DENORMAL)),
        ({DENORMAL: "wrong"}, Choice(ONE_ROW, PLAIN)),
        ({PLAIN: 0.7}, Choice(ONE_ROW, PLAIN)),
    ],
)
def test_the_fastest_that_is_right_is_taken_and_remembered(gpu, outcomes, chosen):
    gpu.outcomes |= outcomes
    assert choice() == choice() == chosen
    assert len(gpu.tried) == 3
    gpu.name = "B200"
    assert choice() == chosen and len(gpu.tried) == 6


@pytest.mark.parametrize("text", ["", "{", "[]", "{}", '{"fault": null, "seconds": "soon"}'])
def test_a_damaged_verdict_is_found_again(gpu, tmp_path, text):
    choice()
    for path in tmp_path.rglob("*.json"):
        path.write_text(text)
    assert choice() == Choice(ONE_ROW, DENORMAL) and len(gpu.tried) == 6


def test_a_kernel_that_could_not_run_is_named_and_tried_again(gpu):
    before = dict(gpu.outcomes)
    gpu.outcomes |= dict.fromkeys([DENORMAL, PLAIN], RuntimeError("no NVRTC\nin these places")) | {ONE_ROW: OSError()}
    with pytest.warns(RuntimeWarning, match="slower Triton kernel .*tensor-cores: could not run: no NVRTC"):
        assert choice() == Choice(TRITON, TRITON)
    gpu.outcomes = before
    assert choice() == Choice(ONE_ROW, DENORMAL)


def test_attention_takes_its_kernel_only_after_a_trial_of_its_own(gpu):
    gpu.outcomes[DENORMAL] = "wrong"
    assert cuda.create().attend.method is PLAIN
    gpu.attention_fault = "3 bytes are wrong"
    assert cuda.create().attend is not None  # remembered
    gpu.name = "B200"
    with pytest.warns(RuntimeWarning, match="attention takes a slow loop on the host .3 bytes are wrong"):
        assert cuda.create().attend is None
    gpu.name, gpu.major = "A100", 8
    assert cuda.create().attend is None


def test_a_gpu_before_hopper_tries_only_triton(gpu):
    gpu.major = 8
    assert choice() == Choice(TRITON, TRITON) and set(gpu.tried) == {TRITON}


def test_the_user_may_leave_kernels_out_but_skips_no_trial(gpu, monkeypatch):
    monkeypatch.setenv("MESHTWIN_CUDA_MATMUL", " Tensor-Cores, ")
    assert choice() == Choice(TRITON, PLAIN) and set(gpu.tried) == {PLAIN, TRITON}
    monkeypatch.setenv("MESHTWIN_CUDA_MATMUL", "cublas")
    with pytest.raises(ValueError, match="MESHTWIN_CUDA_MATMUL is 'cublas', but the kernels are tensor-cores-denormal"):
        choice()


def test_auto_takes_a_gpu_that_passed_and_says_so_once(gpu, capsys):
    for _ in range(2):
        with ttnn.backend("auto"):
            assert ttnn.get_backend() == "cuda"
    assert capsys.readouterr().err == "meshtwin: computing on cuda: the H100 passed its checks\n"
    assert ttnn.get_backend() == "cpu"


def test_a_gpu_that_is_wrong_is_refused_and_auto_takes_the_cpu(gpu, capsys):
    gpu.outcomes = dict.fromkeys(Method, "3 bytes are wrong")
    with pytest.raises(RuntimeError, match=r"no matmul kernel passed its trial .*3 bytes are wrong"):
        choice()
    with ttnn.backend("auto"):
        assert ttnn.get_backend() == "cpu"
    assert capsys.readouterr().err.startswith("meshtwin: computing on cpu: no matmul kernel passed its trial")


def test_auto_without_a_gpu(tmp_path):
    (script := tmp_path / "script.py").write_text("import meshtwin\nprint(meshtwin.get_backend())")
    finished = meshtwin("run", "--backend", "auto", script, env={"CUDA_VISIBLE_DEVICES": ""})
    assert output_of(finished) == "cpu\n"
    assert finished.stderr == "meshtwin: computing on cpu: PyTorch finds no NVIDIA GPU\n"


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (subprocess.CalledProcessError(1, ["gcc"]), "Python's headers"),
        (AssertionError("libcuda.so cannot found!\nPlease make sure"), "libcuda.so"),
        (triton.OutOfResources(2, 1, "shared memory"), "shared memory"),
    ],
)
def test_auto_takes_the_cpu_where_triton_cannot_build(gpu, capsys, error, cause):
    gpu.outcomes = dict.fromkeys(Method, error)
    with ttnn.backend("auto"):
        assert ttnn.get_backend() == "cpu"
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
