"""A product block by block: where partial sums rest between blocks, the bias, and instalments."""

import numpy as np

from meshtwin.backends.protocol import NONE, PANEL, Format, Indices, MatmulPlan, Packed, Slices
from meshtwin.backends.reference.conversion import pack
from meshtwin.backends.reference.elementwise import activate, add, operand
from meshtwin.backends.reference.matrix_unit import accumulate
from meshtwin.backends.reference.rounding import Values, fit, rounded_even
from meshtwin.backends.reference.storage import format_of, read, write

_PIECE_ROWS, _PIECE_COLUMNS = 32, 8 * PANEL  # small enough for a group's products to stay in the cache


def matmul(
    out: Packed, a: Packed, w: Packed, bias: Packed | None, jobs: Indices, plan: MatmulPlan, slices: Slices | None
) -> None:
    blocks = -(-plan.k // PANEL) // plan.block_tiles
    for job, (out_slot, a_slot, w_slot, bias_slot) in enumerate(jobs.tolist()):
        order, (start, stop) = ([0], (0, 1)) if slices is None else (slices.order[job], slices.spans[job])
        per_slice = blocks // len(order)
        sequence = np.arange(blocks).reshape(len(order), per_slice)[order].ravel().tolist()
        steps = list(enumerate(sequence))[start * per_slice : stop * per_slice]
        if not steps:
            continue
        carry = out if slices is None or slices.carry is None else slices.carry
        partial = read(carry[out_slot]) if start else np.zeros((out.shape[2], out.shape[1] * PANEL))
        row = None if bias is None or bias_slot == NONE else read(bias[bias_slot])[:1]
        _advance(partial, read(a[a_slot]), read(w[w_slot]), row, steps, blocks, format_of(out), plan)
        write((out if stop == len(order) else carry)[out_slot], partial)


def _advance(
    partial: Values,
    a: Values,
    w: Values,
    bias: Values | None,
    steps: list[tuple[int, int]],
    blocks: int,
    format: Format,
    plan: MatmulPlan,
) -> None:
    """Take `partial` through `steps`, which are pairs of a position in the product and the block of K met there."""
    batches = max(plan.a_batches, plan.w_batches)
    rows, columns, padding = len(partial) // batches, partial.shape[1], -plan.k % PANEL
    a = np.pad(operand(a[:, : plan.k]), [(0, 0), (0, padding)]).reshape(plan.a_batches, rows, plan.k + padding)
    w = np.pad(operand(w).reshape(plan.w_batches, plan.k, columns), [(0, 0), (0, padding), (0, 0)])
    width = plan.block_tiles * PANEL
    for batch, matrix in enumerate(partial.reshape(batches, rows, columns)):
        for row in range(0, rows, _PIECE_ROWS):
            for column in range(0, columns, _PIECE_COLUMNS):
                down, across = slice(row, row + _PIECE_ROWS), slice(column, column + _PIECE_COLUMNS)
                piece, piece_bias = matrix[down, across], None if bias is None else bias[:, across]
                for position, block in steps:
                    k = slice(block * width, (block + 1) * width)
                    operands = a[batch % plan.a_batches, down, k], w[batch % plan.w_batches, k, across]
                    piece[...] = _block(piece, *operands, piece_bias, position, blocks, format, plan)


def _block(
    partial: Values,
    a: Values,
    w: Values,
    bias: Values | None,
    position: int,
    blocks: int,
    format: Format,
    plan: MatmulPlan,
) -> Values:
    """The partial sums after one more block; after the last block, the result."""
    last, l1_acc = position == blocks - 1, plan.packer_l1_acc and blocks > 1
    if last and bias is None:
        return pack(activate(accumulate(partial, a, w, plan), plan.activation), format)
    partial_format = Format.F32 if plan.wide else Format.BF16 if l1_acc else format
    if l1_acc:
        stored = pack(accumulate(np.zeros_like(partial), a, w, plan), partial_format)
        partial = fit(rounded_even(partial + stored, 24 if plan.wide else 8))
    else:
        partial = pack(accumulate(partial, a, w, plan), partial_format)
    if last and bias is not None:
        return pack(activate(add(partial, bias, plan.wide), plan.activation), format)
    return partial
