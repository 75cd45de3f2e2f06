"""Each path through the CPU's matmul gives the reference's bytes, on every instruction set."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import pytest
import torch

from meshtwin.backends import cpu, reference
from meshtwin.backends.formats import Format, Geometry, as_numpy
from meshtwin.backends.protocol import NONE, MatmulFormats, MatmulPlan, Rounding

FLOATS = [Format.F32, Format.BF16, Format.BF8, Format.BF4]
REFERENCE = reference.create()


class Product(NamedTuple):
    plan: MatmulPlan
    operands: tuple
    jobs: np.ndarray
    result: Geometry


def pick(random, choices):
    return choices[random.integers(len(choices))]


def normal(random, shape):
    return random.standard_normal(shape)


def ties(random, shape):
    """Few bits and far-apart exponents, so that most roundings are ties."""
    return random.integers(-3, 4, shape) * 2.0 ** (random.integers(-4, 4, shape) * random.integers(1, 4))


def extreme(random, shape):
    """Stretches of each row or column lie at, and just past, the limits of the float kernel and of float32."""
    powers = random.choice([0, 0, 0, 0, -125, -90, -60, -43, -35, 31, 33, 64, 126], (*shape[:-1], 1))
    values = random.standard_normal(shape).clip(-1.9, 1.9) * 2.0 ** np.where(
        random.random() < 0.5, powers, powers.flat[0]
    )
    return np.where(random.random(shape) < 0.001, random.choice([np.inf, -np.inf, np.nan], shape), values)


def sparse(random, shape):
    values = random.standard_normal(shape) * (random.random(shape) < pick(random, [0.02, 0.3]))
    values[..., 32:64, :] = values[..., 32:64] = 0
    return values


def with_repeats(random, values):
    """Rows that repeat, rows of zeros, and one that differs from its neighbour in a single place."""
    kinds = np.concatenate([values[..., :3, :], np.zeros_like(values[..., :1, :])], -2)
    for matrix, own in zip(values.reshape(-1, *values.shape[-2:]), kinds.reshape(-1, *kinds.shape[-2:]), strict=True):
        matrix[...] = own[random.choice(random.integers(len(own), size=3), len(matrix))]
    values[0, 0, -1, random.integers(values.shape[-1])] = 1.5
    return values


def packed(values, format, padding=0):
    slots, *shape = values.shape
    array = REFERENCE.empty(slots, Geometry.of(shape, format))
    source = torch.from_numpy(values).float()[None]
    REFERENCE.encode(array, format, source, np.arange(slots, dtype=np.int32), Rounding.HOST, padding)
    return array


def product(path, seed):
    random = np.random.default_rng(seed)
    rows = {"one row": 1, "many rows": 2 + seed % 14, "equal rows": pick(random, [2, 9, 32])}[path]
    k, n = pick(random, [5, 64, 100, 160]), pick(random, [20, 70, 170] if rows == 1 else [20, 40])
    a_batches, w_batches = pick(random, [(1, 1), (1, 1), (2, 2), (1, 2), (2, 1)] if path == "equal rows" else [(1, 1)])
    fill_a, fill_w = (pick(random, [normal, ties, ties, extreme, sparse]) for _ in range(2))
    a, w = fill_a(random, (2, a_batches, rows, k)), fill_w(random, (2, w_batches, k, n))
    formats = MatmulFormats(pick(random, FLOATS), pick(random, FLOATS), FLOATS[seed % 4], Format.BF16)
    bias = packed(normal(random, (1, 1, pick(random, [1, 1, rows]), n)), Format.BF16)
    a = with_repeats(random, a) if path == "equal rows" else a
    jobs = np.array([[1, 0, 1, NONE], [0, pick(random, [0, 1]), 0, 0]], np.int32)
    arithmetic = {
        "fidelity_phases": 1 + seed // 4 % 4,
        "fp32_dest": bool(seed // 16 % 2),
        "accumulator_bug": seed % 3 > 0,
    }
    blocks = {"block_tiles": pick(random, [1, 2, 5]), "l1_acc": pick(random, [False, True])}
    plan = MatmulPlan(formats, k, **arithmetic, **blocks, a_batches=a_batches, w_batches=w_batches)
    result = Geometry.of((max(a_batches, w_batches), rows, n), formats.out)
    return Product(plan, (packed(a, formats.a), packed(w, formats.w), bias), jobs, result)


def outcome(backend, case):
    out = backend.empty(2, case.result)
    backend.matmul(out, *case.operands, case.jobs, case.plan)
    return as_numpy(out)


@cache
def expected(path, count):
    cases = [product(path, seed) for seed in range(count)]
    return [(case, outcome(REFERENCE, case)) for case in cases]


@pytest.mark.parametrize("isa", cpu.instruction_sets())
@pytest.mark.parametrize(("path", "count"), [("one row", 256), ("many rows", 128), ("equal rows", 64)])
def test_path(path, count, isa):
    backend = cpu.Cpu(isa)
    for seed, (case, result) in enumerate(expected(path, count)):
        np.testing.assert_array_equal(outcome(backend, case), result, f"seed {seed}: {case.plan}")


@pytest.mark.parametrize("isa", cpu.instruction_sets())
@pytest.mark.parametrize("format", FLOATS)
def test_weights_that_are_stored_transposed(format, isa):
    """Their padding columns, which lie past K, may hold anything."""
    random, backend, jobs = (
        np.random.default_rng(0),
        cpu.Cpu(isa),
        np.array([[0, 0, 0, NONE], [1, 0, 1, NONE]], np.int32),
    )
    padding = 64 if format.block_bits else np.inf
    for rows, k, n, batches, fast in (1, 70, 170, 1, False), (5, 64, 33, 2, False), (3, 45, 32, 1, True):
        a, w = (
            packed(ties(random, (1, 1, rows, k)), Format.BF16),
            packed(ties(random, (2, batches, n, k)), format, padding),
        )
        values = torch.empty(2, batches * n, k)
        REFERENCE.decode(values, w, format, np.arange(2, dtype=np.int32))
        turned = packed(values.reshape(2, batches, n, k).mT.numpy(), Format.F32)
        formats, result = MatmulFormats(Format.F32, Format.BF16, format), Geometry.of((batches, rows, n), Format.F32)
        plan = MatmulPlan(
            formats, k, 2, 2, True, True, w_batches=batches, fast=fast, w_transposed=True, accumulator_bug=True
        )
        plain = replace(plan, formats=formats._replace(w=Format.F32), w_transposed=False)
        wanted = outcome(backend if fast else REFERENCE, Product(plain, (a, turned, None), jobs, result))
        np.testing.assert_array_equal(outcome(backend, Product(plan, (a, w, None), jobs, result)), wanted)


@cache
def beside_the_last_place(seed):
    """The first products set the register. The later ones lie from far below its last place to near its first."""
    random = np.random.default_rng(seed)
    a, w = random.integers(-255, 256, (1, 1, 48, 96)) / 128, random.integers(-255, 256, (1, 1, 96, 32)) / 128
    a[..., :32] *= 2.0 ** random.integers(-12, 14, (48, 1))
    w[..., :32, :] = w[..., :32, :1] * random.choice([-1, 1], 32)  # so that a row's steps are all small, or all large
    plan = MatmulPlan(MatmulFormats(Format.F32, Format.BF16, Format.BF16), 96, 3, 4, True, False, accumulator_bug=True)
    operands, jobs = (packed(a, Format.BF16), packed(w, Format.BF16), None), [[0, 0, 0, NONE], [1, 0, 0, NONE]]
    case = Product(plan, operands, np.array(jobs, np.int32), Geometry.of((48, 32), Format.F32))
    return case, outcome(REFERENCE, case)


@pytest.mark.parametrize("isa", cpu.instruction_sets())
def test_small_steps_into_the_32_bit_register(isa):
    for case, result in map(beside_the_last_place, range(8)):
        np.testing.assert_array_equal(outcome(cpu.Cpu(isa), case), result)
