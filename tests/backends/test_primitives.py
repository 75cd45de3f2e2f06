"""Every back end gives the reference's bytes for every primitive, format and kind of access."""

import platform

import numpy as np
import pytest

from helpers import ROOT, output_of, python
from meshtwin.backends import cpu
from meshtwin.backends.program import Primitive
from primitive_cases import CASES, expected, outcome, primitives_in


def test_the_cases_take_in_every_primitive():
    assert primitives_in(CASES) == set(Primitive)


@pytest.mark.parametrize("isa", ["sse2", "avx2", "avx512"] if platform.machine() == "x86_64" else ["neon"])
@pytest.mark.parametrize("name", CASES)
def test_cpu(name, isa, monkeypatch):
    if isa not in cpu.instruction_sets():
        pytest.skip(f"this CPU lacks {isa}")
    monkeypatch.setenv("MESHTWIN_ISA", isa)
    np.testing.assert_array_equal(outcome(name, cpu.create()), expected(name))


def differing_bytes(*options, **env):
    pytest.importorskip("triton")
    printed = output_of(python(ROOT / "tests" / "primitive_cases.py", "cuda", *options, env=env))
    return {name: int(count) for name, count in map(str.split, printed.splitlines())}


def test_cuda_in_the_interpreter():
    assert differing_bytes(TRITON_INTERPRET="1") == dict.fromkeys(CASES, 0)


@pytest.mark.gpu
def test_cuda():
    assert differing_bytes("--seeds", 10) == dict.fromkeys(CASES, 0)
