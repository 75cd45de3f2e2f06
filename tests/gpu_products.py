"""Random products for the cuda back end.

For each seed, prints its kernel, the share of sums that it left to Triton, and how many bytes differ from cpu's.

python tests/gpu_products.py FIRST_SEED COUNT
"""

import sys
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from meshtwin import backends
from meshtwin.backends.formats import PANEL, Format, Geometry, as_torch
from meshtwin.backends.protocol import NONE, MatmulFormats, MatmulPlan, Rounding, Slices
from meshtwin.runtime.launches import whole_spans

CPU = backends.load("cpu")
FLOATS = [Format.F32, Format.BF16, Format.BF8, Format.BF4]


class Product(NamedTuple):
    plan: MatmulPlan
    a: torch.Tensor
    w: torch.Tensor
    bias: torch.Tensor | None
    jobs: np.ndarray
    result: Geometry
    calls: tuple = (None,)  # the Slices of each, without their carry


def pick(random, choices):
    return choices[random.integers(len(choices))]


def ordinary(random, shape):
    """Within 2^16 of each other, or zero."""
    x = random.choice([-1.0, 1.0], shape) * (1 + random.random(shape))
    return pick(
        random,
        [
            x * 2.0 ** random.integers(-8, 8, shape),
            x * 2.0 ** random.integers(-4, 2, shape) * (random.random(shape) < 0.15),
            random.integers(-3, 4, shape) * 2.0 ** (3 * random.integers(-2, 3, shape)),
            abs(x),
        ],
    )


def packed(values, format, padding=0.0):
    slots, *shape = values.shape
    array = CPU.empty(slots, Geometry.of(shape, format))
    source = torch.from_numpy(np.ascontiguousarray(values)).float()[None]
    CPU.encode(array, format, source, np.arange(slots, dtype=np.int32), Rounding.HOST, padding)
    return as_torch(array)


def in_a_larger_array(array):
    """With gaps between its panels, and as little alignment as its format allows."""
    slots, panels, rows, width = array.shape
    larger = torch.full((slots, panels, rows + 3, width), 255, dtype=torch.uint8)
    larger[:, :, 1 : rows + 1] = array
    return larger[:, :, 1 : rows + 1]


def partial_products(random, jobs, slices, panels):
    """Two calls, between which each job stops at a place of its own."""
    order = np.array([random.permutation(slices) for _ in range(jobs)], np.int32)
    stops = random.integers(0, slices + 1, jobs)
    spans = [np.stack(each, 1).astype(np.int32) for each in [(0 * stops, stops), (stops, 0 * stops + slices)]]
    chosen = pick(random, [None, random.permutation(panels)[: max(panels - 1, 1)].astype(np.int32)])
    return tuple(Slices(order, each, None, chosen) for each in spans)


def product(seed):
    """Eight seeds in a row meet every fidelity, register and format of W, and few rows as well as many."""
    random = np.random.default_rng(seed)
    rows = pick(random, [1, 1, 3] if (seed + seed // 2) % 2 else [4, 16, 19, 40])
    k, n = pick(random, [32, 128, 256, 448, 45, 250]), pick(random, [20, 64, 70])
    a_batches, w_batches = pick(random, [(1, 1), (1, 1), (2, 2), (1, 2), (2, 1)])
    bias_format = pick(random, [None, None, Format.BF16, Format.BF8])
    formats = MatmulFormats(pick(random, FLOATS), pick(random, FLOATS), FLOATS[(seed + seed // 4) % 4], bias_format)
    plan = MatmulPlan(
        formats,
        k,
        block_tiles=pick(random, [1, 1, 2, 3]),
        fidelity_phases=1 + seed // 2 % 4,
        fp32_dest=seed % 3 == 0,
        l1_acc=pick(random, [False, True]),
        a_batches=a_batches,
        w_batches=w_batches,
        w_transposed=seed % 5 == 4,
        accumulator_bug=pick(random, [False, True]),
    )
    a = packed(ordinary(random, (2, a_batches, rows, k)), formats.a, 8.0 if formats.a.block_bits else np.inf)
    w = ordinary(random, (2, w_batches, k, n))
    w = packed(w.swapaxes(2, 3), formats.w, 8.0) if plan.w_transposed else packed(w, formats.w)
    bias = bias_format and packed(ordinary(random, (1, 1, pick(random, [1, rows]), n)), bias_format)
    jobs = np.array([[1, 0, 1, 0], [0, pick(random, [0, 1]), 0, 0]], np.int32)
    jobs[:, 3] = NONE if bias is None else 0
    result = Geometry.of((max(a_batches, w_batches), rows, n), formats.out)
    blocks = -(-k // (PANEL * plan.block_tiles))
    slices = pick(random, [each for each in range(1, blocks + 1) if blocks % each == 0])
    calls = pick(random, [(None,), partial_products(random, len(jobs), slices, result.panels)])
    if seed % 6 == 5:  # round a ring, whose last blocks may be empty
        order, turns = (
            np.tile(np.arange(blocks + 1, dtype=np.int32), (2, 1)),
            random.integers(0, blocks + 1, result.panels),
        )
        calls, spills = (whole_spans(order, None, turns.astype(np.int32)),), seed % 12 == 5
        plan = replace(plan, spills=spills, l1_acc=plan.l1_acc and spills)
    return Product(plan, a, w, bias, jobs, result, calls)


def outcome(multiply, case, device="cpu", placed=lambda array: array):
    """The result's bytes, and what each call returned."""
    out, carry = (
        torch.zeros(case.result._replace(format=each).shape(2), dtype=torch.uint8, device=device)
        for each in (case.result.format, Format.F32)
    )
    operands = [None if each is None else placed(each).to(device) for each in (case.a, case.w, case.bias)]
    returned = [
        multiply(out, *operands, case.jobs, case.plan, each and replace(each, carry=carry)) for each in case.calls
    ]
    return out.cpu(), returned


def main():
    from meshtwin.backends.cuda.problem import STRAY

    first, count = map(int, sys.argv[1:])
    gpu = backends.load("cuda")
    allocate = gpu._allocate
    gpu._allocate = lambda shape, dtype: allocate(shape, dtype).fill_(7)  # a job that sits out a call writes no sums
    for seed in range(first, first + count):
        case = product(seed)
        if gpu.products.runner:
            gpu.products.runner.processors = [1, 132][seed // 4 % 2]
        placed = in_a_larger_array if seed % 7 == 3 else lambda array: array
        result, sums = outcome(gpu.products.multiply, case, gpu.device, placed)
        left = max(1.0 if each is None else float((each == STRAY).float().mean()) for each in sums)
        print(seed, gpu.matmul_kernel, left, int((result != outcome(CPU.matmul, case)[0]).sum()), flush=True)


if __name__ == "__main__":
    main()
