"""A product block by block: where partial sums rest between blocks, the bias, and partial products."""

from dataclasses import replace

import numpy as np

from meshtwin.backends.formats import PANEL, Format, Packed, as_numpy
from meshtwin.backends.protocol import NONE, Indices, MatmulPlan, Slices
from meshtwin.backends.reference import passes
from meshtwin.backends.reference.conversion import pack
from meshtwin.backends.reference.matrix_unit import add, multiply_block, operand
from meshtwin.backends.reference.rounding import Values, fit, from_bits, rounded_even, to_bits
from meshtwin.backends.reference.storage import read, write

_PIECE_ROWS, _PIECE_COLUMNS = 32, 8 * PANEL  # small enough for a group's products to stay in the cache


def matmul(
    out: Packed,
    a: Packed,
    w: Packed,
    bias: Packed | None,
    jobs: Indices,
    plan: MatmulPlan,
    slices: Slices | None = None,
) -> None:
    if slices is not None and slices.turns is not None:
        panels = np.arange(out.shape[1]) if slices.panels is None else slices.panels
        for turn in np.unique(turns := slices.turns[panels]):
            turned = Slices(np.roll(slices.order, -turn, 1), slices.spans, None, panels[turns == turn])
            _some_panels(out, a, w, bias, jobs, plan, turned)
        return
    if slices is not None and slices.panels is not None:
        _some_panels(out, a, w, bias, jobs, plan, slices)
        return
    formats = plan.formats
    for job, (out_slot, a_slot, w_slot, bias_slot) in enumerate(jobs.tolist()):
        order, (start, stop) = ([0], (0, 1)) if slices is None else (slices.order[job], slices.spans[job])
        per_slice = plan.blocks_per_slice(len(order))
        blocks = per_slice * len(order)
        sequence = np.arange(blocks).reshape(len(order), per_slice)[order].ravel().tolist()
        steps = list(enumerate(sequence))[start * per_slice : stop * per_slice]
        if not steps:
            continue
        carry = out if slices is None or slices.carry is None else slices.carry
        partial = read(carry[out_slot], Format.F32) if start else np.zeros((out.shape[2], out.shape[1] * PANEL))
        row = None if bias is None or formats.bias is None or bias_slot == NONE else read(bias[bias_slot], formats.bias)
        _advance(partial, read(a[a_slot], formats.a), read(w[w_slot], formats.w), row, steps, blocks, plan)
        target, format = (out, formats.out) if stop == len(order) else (carry, Format.F32)
        write(target[out_slot], format, partial)


def routed_matmul(
    out: Packed, a: Packed, w: Packed, bias: Packed | None, routes: Packed, jobs: Indices, plan: MatmulPlan
) -> None:
    def matrices(x: Packed, slot: int, count: int) -> list[np.ndarray]:
        return np.split(as_numpy(x)[slot : slot + 1], count, axis=2)

    single, job = replace(plan, a_batches=1, w_batches=1), np.zeros((1, 4), np.int32)
    for out_slot, a_slot, w_slot, bias_slot, routes_slot in jobs.tolist():
        pairs = as_numpy(routes)[routes_slot, 0].view(np.int32)[:, :2].tolist()
        left, right = matrices(a, a_slot, plan.a_batches), matrices(w, w_slot, plan.w_batches)
        rows = [None] * len(right) if bias is None else matrices(bias, bias_slot, plan.w_batches)
        for result, (of_a, of_w) in zip(matrices(out, out_slot, len(pairs)), pairs, strict=True):
            if 0 <= of_a < len(left) and 0 <= of_w < len(right):
                matmul(result, left[of_a], right[of_w], rows[of_w], job, single)
            else:
                result[...] = 0


def _some_panels(
    out: Packed, a: Packed, w: Packed, bias: Packed | None, jobs: Indices, plan: MatmulPlan, slices: Slices
) -> None:
    kept = np.s_[:, slices.panels]
    part, carry, narrow_bias = (None if each is None else each[kept] for each in (out, slices.carry, bias))
    matmul(part, a, w[kept], narrow_bias, jobs, plan, Slices(slices.order, slices.spans, carry))
    out[kept] = part
    if slices.carry is not None:
        slices.carry[kept] = carry


def _advance(
    partial: Values,
    a: Values,
    w: Values,
    bias: Values | None,
    steps: list[tuple[int, int]],
    blocks: int,
    plan: MatmulPlan,
) -> None:
    """Take `partial` through `steps`, which are pairs of a position in the product and the block of K met there."""
    batches = max(plan.a_batches, plan.w_batches)
    rows, columns, padding = len(partial) // batches, partial.shape[1], -plan.k % PANEL
    a = np.pad(operand(a[:, : plan.k]), [(0, 0), (0, padding)]).reshape(plan.a_batches, rows, plan.k + padding)
    w = np.pad(operand(w).reshape(plan.w_batches, plan.k, columns), [(0, 0), (0, padding), (0, 0)])
    width, bias = plan.block_tiles * PANEL, None if bias is None else np.resize(bias, (rows, columns))
    for batch, matrix in enumerate(partial.reshape(batches, rows, columns)):
        for row in range(0, rows, _PIECE_ROWS):
            for column in range(0, columns, _PIECE_COLUMNS):
                down, across = slice(row, row + _PIECE_ROWS), slice(column, column + _PIECE_COLUMNS)
                piece, piece_bias = matrix[down, across], None if bias is None else bias[down, across]
                for position, block in steps:
                    k = slice(block * width, (block + 1) * width)
                    operands = a[batch % plan.a_batches, down, k], w[batch % plan.w_batches, k, across]
                    piece[...] = _block(piece, *operands, piece_bias, position, blocks, plan)


def _block(
    partial: Values,
    a: Values,
    w: Values,
    bias: Values | None,
    position: int,
    blocks: int,
    plan: MatmulPlan,
) -> Values:
    """The partial sums after one more block; after the last block, the result."""
    last, l1_acc = position == blocks - 1, plan.l1_acc
    arithmetic = plan.fidelity_phases, plan.fp32_dest, plan.accumulator_bug, plan.fast
    if last and bias is None:
        return _finished(multiply_block(partial, a, w, *arithmetic), plan)
    if l1_acc:
        stored = pack(multiply_block(np.zeros_like(partial), a, w, *arithmetic), plan.partial_format)
        partial = fit(rounded_even(partial + stored, 24 if plan.fp32_dest else 8))
    else:
        partial = pack(multiply_block(partial, a, w, *arithmetic), plan.partial_format)
    return _finished(add(partial, bias, plan.fp32_dest), plan) if last and bias is not None else partial


def _finished(register: Values, plan: MatmulPlan) -> Values:
    if plan.activation is not None:
        register = from_bits(passes.activate(plan.activation, to_bits(register)))
    return pack(register, plan.formats.out)
