"""Attention's CUDA C++ kernel with no GPU: its bits in the emulator, its machine code, and what it asks of the host."""

import ctypes
import runpy

import numpy as np
import pytest
import torch

from gpu_products import packed
from helpers import ROOT
from meshtwin import backends
from meshtwin.backends.attention import SPAN, AttentionOperands
from meshtwin.backends.formats import Format

pytest.importorskip("triton")
from gpu_attention import emulated
from meshtwin.backends.cuda import attention_trial
from meshtwin.backends.cuda.attention_trial import made_up, outcome
from meshtwin.backends.cuda.products import Method

code = runpy.run_path(str(ROOT / "benchmarks" / "gpu_code.py"))
DENORMAL, PLAIN = Method.TENSOR_CORES_DENORMAL, Method.TENSOR_CORES
VARIANTS = [(method, phases, wide) for method in (DENORMAL, PLAIN) for phases in (1, 2, 3, 4) for wide in (False, True)]
QUICK = [(DENORMAL, *each) for each in attention_trial.VARIANTS]


def quick_and_slow(few, many):
    return [
        *((*each, few) for each in QUICK),
        *(pytest.param(*each, many, marks=pytest.mark.slow) for each in VARIANTS),
    ]


@pytest.mark.parametrize(("method", "phases", "wide", "seeds"), quick_and_slow(10, 60))
def test_made_up_tasks(method, phases, wide, seeds):
    attention = emulated(method)
    wrong, strays = np.transpose([outcome(attention, made_up(100 + n, phases, wide, n % 4 < 2)) for n in range(seeds)])
    is_tame = np.arange(seeds) % 4 < 2
    assert not wrong.any()
    assert not strays[is_tame].any() and strays[~is_tame].any()


def with_extremes(case, random):
    """Whole operands far from 1, and here and there a value of any size, an infinity or a NaN."""

    def extreme(array, format):
        slots, panels, rows, _ = array.shape
        x = random.normal(size=(slots, 1, rows, 32 * panels)) * 2.0 ** random.choice([0, 0, 0, -20, -45, -62, -118, 60])
        odd = random.random(x.shape) < random.choice([0, 0.0005, 0.02])
        x[odd] = random.choice([np.inf, -np.inf, np.nan, -0.0, 1e-39, *3.0 ** np.arange(-79, 80, 6)], odd.sum())
        return packed(x, format)

    arrays = [
        each if each is None else extreme(each, f) for each, f in zip(case.operands, case.plan.formats, strict=False)
    ]
    return case._replace(operands=AttentionOperands(*arrays, *case.operands[4:]))


@pytest.mark.parametrize(("method", "phases", "wide", "seeds"), quick_and_slow(10, 60))
def test_extreme_values(method, phases, wide, seeds):
    attention = emulated(method)
    cases = (with_extremes(made_up(seed, phases, wide, True), np.random.default_rng(seed)) for seed in range(seeds))
    assert [seed for seed, case in enumerate(cases) if outcome(attention, case)[0]] == []


def test_the_accumulator_bug_shows_in_a_score():
    """The second panel of each key takes away one last place more than the first left."""
    case, q, k, maxima = made_up(0, 4, True, True), np.zeros((2, 1, 35, 64)), np.zeros((2, 1, 384, 64)), []
    q[..., [0, 32, 40]], k[..., [0, 32, 40]] = 1, (1, -1, -(2.0**-23))
    spans = dict.fromkeys(SPAN, 0) | {"rows": 32, "end": 1, "chunk": 1, "highest": 32, "limit": 32, "keys": 32}
    case.operands.spans.view(torch.int32)[..., : len(SPAN)] = torch.tensor([*spans.values()])
    case.plan.tasks["mask"] = case.plan.tasks["table"] = -1
    q, k = (packed(each, Format.BF16) for each in (q, k))
    for bug in (False, True):
        plan = case.plan._replace(formats=(Format.BF16,) * 4, pages_per_user=1, accumulator_bug=bug)
        states = torch.zeros(3, 4, 32, 128, dtype=torch.uint8)
        operands = AttentionOperands(q, k, k, None, case.operands.spans, None)
        assert outcome(emulated(), attention_trial.Case(states, operands, plan))[0] == 0
        emulated()(states, operands, plan)
        maxima.append(float(states.view(torch.float32)[0, -1, 0, 0]))
    assert maxima == [-(2.0**-23), -16]


def test_blocks_take_further_tasks_in_turn():
    case = made_up(2, 2, False, False)
    plan = case.plan._replace(tasks=np.tile(case.plan.tasks, 3))
    assert outcome(emulated(), case._replace(states=case.states.repeat(3, 1, 1, 1), plan=plan))[0] == 0


def test_a_tensor_core_that_cuts_otherwise_fails_the_trial():
    attention = emulated()
    places = ctypes.c_int.in_dll(attention.backend.products.runner.library, "tensor_core_places")
    assert attention_trial.fault(attention) is None
    try:
        places.value = 24
        assert "bytes are wrong" in attention_trial.fault(attention)
    finally:
        places.value = 25


@pytest.mark.gpu
@pytest.mark.parametrize("phases", [1, 2, 3, 4])
@pytest.mark.parametrize("wide", [False, True])
def test_on_a_gpu(phases, wide):
    if (attention := backends.load("cuda").attend) is None:
        pytest.skip("this GPU has no kernel for attention")
    for seed in range(40):
        case = made_up(seed, phases, wide, seed % 4 < 2)
        assert (
            outcome(attention, case)[0] == outcome(attention, with_extremes(case, np.random.default_rng(seed)))[0] == 0
        )


def test_a_repeated_call_is_one_launch_that_uploads_nothing_and_reads_no_value(monkeypatch):
    """A tensor on the device "meta" has no values to read."""
    attention, (states, operands, plan), launches = emulated(), made_up(1, 2, False, True), []
    gpu = attention.backend
    gpu.device, gpu.interpreted = torch.device("meta"), False
    monkeypatch.setattr(gpu.products.runner, "launch", lambda kernel, *_: launches.append(kernel.name))
    monkeypatch.setattr(gpu, "launch", None)
    operands = AttentionOperands(*(each if each is None else each.to("meta") for each in operands))
    plan = plan._replace(weights=plan.weights.to("meta"), factors=plan.factors.to("meta"))
    for _ in range(2):
        attention(states.to("meta"), operands, plan)
        monkeypatch.setattr(gpu, "upload", None)
    assert launches == ["attention"] * 2


def test_compiles_with_no_spill_in_its_products():
    cost = code["attention_cost"](90, DENORMAL, 2, False)
    assert cost.spills == 0 and 2 < cost.per_product < 4


@pytest.mark.slow
@pytest.mark.parametrize("arch", [90, 100, 120])
@pytest.mark.parametrize("variant", VARIANTS[::3])
def test_compiles(arch, variant):
    assert code["attention_cost"](arch, *variant).per_product > 1
