"""Tries each matmul kernel against known answers, and chooses the fastest that gives them. Attention's is tried too.

The tensor cores' kernels rest on how a GPU cuts its products, which NVIDIA does not document. So none is used on a kind
of GPU until it has given the `cpu` back end's bytes there. What was found is kept beside the compiled kernels.
"""

from __future__ import annotations

import json
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import triton
from triton import testing

from meshtwin.backends import cpu
from meshtwin.backends.cuda import attention_trial
from meshtwin.backends.cuda.attention import Attention
from meshtwin.backends.cuda.backend import Cuda
from meshtwin.backends.cuda.compilers import cache_entry, nvrtc_version
from meshtwin.backends.cuda.problem import STRAY
from meshtwin.backends.cuda.products import Choice, Method
from meshtwin.backends.formats import PANEL, Format, Geometry, Packed, as_torch
from meshtwin.backends.protocol import NONE, MatmulFormats, MatmulPlan, Rounding

VARIABLE = "MESHTWIN_CUDA_MATMUL"
ATTENTION = "attention"  # is tried with the method that many rows take

# For each field of a Choice. Where nothing is timed, the first is preferred.
CANDIDATES = {
    "few_rows": (Method.ONE_ROW, Method.TRITON),
    "many_rows": (Method.TENSOR_CORES_DENORMAL, Method.TENSOR_CORES, Method.TRITON),
}

# Triton asserts that it has found the driver's library.
_CANNOT_RUN = RuntimeError, ImportError, OSError, AssertionError, triton.TritonError

_F32, _BF16, _BF8, _BF4 = Format.F32, Format.BF16, Format.BF8, Format.BF4
# Between them: both registers, every phase and format, each kind of partial sums, and a ragged K.
_PLANS = (
    MatmulPlan(MatmulFormats(_BF16, _BF16, _BF8), 320, 2, 2, False, True, accumulator_bug=True),
    MatmulPlan(MatmulFormats(_F32, _F32, _BF16), 96, 1, 4, True, False, accumulator_bug=True),
    MatmulPlan(MatmulFormats(_BF8, _BF8, _BF4), 70, 1, 1, False, False, accumulator_bug=True),
)


class Finding(NamedTuple):
    """How a kernel did, for few rows or for many."""

    rows: str  # a field of Choice, or ATTENTION
    method: Method
    fault: str | None
    seconds: float | None = None


def candidates(has_runner: bool) -> dict[str, tuple[Method, ...]]:
    """Those that the GPU can run and the user allows. Triton's kernel is always among them."""
    names = [each.value for each in Method]
    asked = [each.strip().lower() for each in os.environ.get(VARIABLE, "").split(",") if each.strip()]
    if not set(asked) <= set(names):
        raise ValueError(f"{VARIABLE} is {os.environ[VARIABLE]!r}, but the kernels are {', '.join(names)}")
    allowed = {Method.TRITON, *map(Method, (asked or names) if has_runner else ())}
    return {rows: tuple(each for each in methods if each in allowed) for rows, methods in CANDIDATES.items()}


def findings(backend: Cuda) -> list[Finding]:
    """Of the candidates. A GPU's are read from the cache if they are there.

    Triton's kernel takes twice the instructions or more, and long to compile, so it is tried only as the last resort.
    """
    found: list[Finding] = []
    for rows, methods in candidates(backend.products.runner is not None).items():
        for method in methods:
            if method is Method.TRITON and any(each.rows == rows and each.fault is None for each in found):
                continue
            found.append(finding(backend, rows, method))
    return found


def finding(backend: Cuda, rows: str, method: Method) -> Finding:
    try:
        return (tried if backend.interpreted else _remembered)(backend, rows, method)
    except subprocess.CalledProcessError:  # the compiler has printed its own message
        return Finding(rows, method, "could not run: Triton needs a C compiler and Python's headers, as in python3-dev")
    except _CANNOT_RUN as error:  # not kept, since the user may mend it
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        return Finding(rows, method, f"could not run: {cause}")


def choose(found: list[Finding]) -> Choice:
    chosen = {}
    for rows in Choice._fields:
        own = [each for each in found if each.rows == rows]
        if not (right := [each for each in own if each.fault is None]):
            faults = "; ".join(f"{each.method.value}: {each.fault}" for each in own)
            raise RuntimeError(f"no matmul kernel passed its trial on this GPU ({faults}); choose the `cpu` back end")
        chosen[rows] = min(right, key=lambda each: each.seconds or 0).method
    return Choice(**chosen)


def tried(backend: Cuda, rows: str, method: Method) -> Finding:
    if rows == ATTENTION:
        return Finding(rows, method, attention_trial.fault(Attention(backend, method)))
    few = rows == "few_rows"
    with _using(backend, method):
        for plan in _PLANS:
            for seed in range(1 if backend.interpreted else 8):
                if fault := _Trial(backend, plan, 3 if few else 21, seed).fault():
                    return Finding(rows, method, fault)
        if backend.interpreted:
            return Finding(rows, method, None)
        # One chip's FF1 in Llama-70B, for all of 8x4. It fills the GPU, and so takes other variants.
        large = _Trial(backend, replace(_PLANS[0], k=2048), 1 if few else 32, seed=0, panels=112, jobs=32)
        return Finding(rows, method, fault := large.fault(), None if fault else large.seconds())


def _remembered(backend: Cuda, rows: str, method: Method) -> Finding:
    gpu = torch.cuda.get_device_name(backend.device), torch.cuda.get_device_capability(backend.device)
    compilers = triton.__version__, None if method is Method.TRITON else nvrtc_version()
    code = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    entry, name = cache_entry(gpu, compilers, code), f"{rows}-{method.value}.json"
    if path := entry.get_file(name):
        with suppress(ValueError, TypeError, KeyError):  # a damaged file is written again
            kept = json.loads(Path(path).read_bytes())
            return Finding(rows, method, kept["fault"], kept["seconds"] and float(kept["seconds"]))
    finding = tried(backend, rows, method)
    entry.put(json.dumps({"fault": finding.fault, "seconds": finding.seconds}).encode(), name)
    return finding


@contextmanager
def _using(backend: Cuda, method: Method) -> Iterator[None]:
    products = backend.products
    before, products.choice = (products.choice, backend.matmul_kernel), Choice(method, method)
    try:
        yield
    finally:
        products.choice, backend.matmul_kernel = before


class _Trial:
    """A product and its known answer. The jobs share their operands, so that it needs little memory.

    An odd seed puts the last row outside every window. No other may be, or the kernel would not be on trial.
    """

    def __init__(self, backend: Cuda, plan: MatmulPlan, rows: int, seed: int, panels: int = 4, jobs: int = 1) -> None:
        random, host = np.random.default_rng(seed), cpu.create()
        a = np.concatenate([_awkward(random, each + seed, (1, plan.k)) for each in range(rows)])
        a[-1, :16] *= 2.0 ** (-90 * (seed % 2))
        w = np.concatenate([_awkward(random, each, (plan.k, PANEL)) / 50 for each in range(panels)], axis=1)
        operands = _packed(a, plan.formats.a), _packed(w, plan.formats.w)
        table = np.array([[job, 0, 0, NONE] for job in range(jobs)], np.int32)
        geometry = Geometry(panels, rows, plan.formats.out)
        self._known, self._out = host.empty(1, geometry), backend.empty(jobs, geometry)
        host.matmul(self._known, *operands, None, table[:1], plan)
        on_gpu = [as_torch(each).to(backend.device) for each in operands]
        self._run = partial(backend.products.multiply, self._out, on_gpu[0], on_gpu[1], None, table, plan)
        self._sound_rows = rows - seed % 2
        self._what = f"{plan.formats.a.name} x {plan.formats.w.name} in {plan.fidelity_phases} phases"

    def fault(self) -> str | None:
        self._out.zero_()  # its memory may hold the last trial's answer
        sums = self._run()
        if wrong := int((self._out.cpu() != as_torch(self._known)).sum()):
            return f"{wrong} of {self._out.numel()} bytes are wrong, for {self._what}"
        if sums is not None and bool((sums[:, : self._sound_rows] == STRAY).any()):
            return f"it declined ordinary rows, for {self._what}"
        return None

    def seconds(self) -> float:
        with torch.cuda.device(self._out.device):
            return testing.do_bench(self._run, return_mode="median") / 1000


def _awkward(random: np.random.Generator, kind: int, shape: tuple[int, int]) -> np.ndarray:
    """In turn: mostly zeros, far-apart exponents, many ties, and no cancelling."""
    x = random.choice([-1.0, 1.0], shape) * (1 + random.random(shape))
    if kind % 4 == 0:
        return x * 2.0 ** random.integers(-6, 3, shape) * (random.random(shape) < 0.3)
    if kind % 4 == 1:
        return x * 2.0 ** random.integers(-10, 11, shape)
    if kind % 4 == 2:
        return (x * 4).round() * 2.0 ** random.integers(-6, 1, shape)
    return abs(x)


def _packed(values: np.ndarray, format: Format) -> Packed:
    host, source = cpu.create(), torch.from_numpy(values).float()[None, None, None]
    packed = host.empty(1, Geometry.of(values.shape, format))
    host.encode(packed, format, source, np.zeros(1, np.int32), Rounding.HOST, 0.0)
    return packed
