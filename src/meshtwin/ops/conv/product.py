"""The arithmetic of a convolution: its windows, their product with the weights, and the depthwise kernel."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np

from meshtwin.backends.formats import PANEL, Format, format_of
from meshtwin.backends.program import Affine
from meshtwin.backends.protocol import MatmulFormats, MatmulPlan, every
from meshtwin.ops._define.builder import Builder, ref
from meshtwin.ops.conv.bands import Blocks, InBands, band_shape
from meshtwin.ops.conv.rules.blocking import Blocking
from meshtwin.ops.conv.rules.problem import Problem
from meshtwin.ops.conv.windows import listed, windows_of
from meshtwin.ops.eltwise.activations import activated
from meshtwin.ops.sliding_window.programs import corners
from meshtwin.programs.kernel import FIDELITY_PHASES, Kernel, pack
from meshtwin.programs.lowering import Write, lower_activation
from meshtwin.programs.moves import upright
from meshtwin.programs.values import NOWHERE, ZERO, Stored, Value, fold, indexed
from meshtwin.programs.words import chop8, cut, plus, times
from meshtwin.rules.activations import binary_activation_of
from meshtwin.runtime.commands import RunCopy
from meshtwin.runtime.launches import Multiply, Run
from meshtwin.runtime.resolver import Ref, Resolver
from meshtwin.spec import DataType, UnaryOpType, UnaryWithParam

_VERIFIED = [UnaryWithParam(UnaryOpType[each]) for each in ("RELU", "RELU6", "GELU", "SILU")]


def _operand(t: Kernel, x: Value, given: Format, format: Format) -> Value:
    """The image passes the register, and is packed to the result's format."""
    if given is Format.F32:
        return pack(cut(x) if t.fp32_dest else chop8(x), format)
    return pack(x, format) if format.block_bits else x


def _activated(t: Kernel, problem: Problem, register: Value) -> Value:
    if (given := problem.config.activation) is None:
        return register
    return activated(t, [binary_activation_of("activation", given)], register, problem.dtype)


def _guess_activation(t: Kernel, activation: UnaryWithParam | None) -> None:
    is_sigmoid = activation == UnaryWithParam(UnaryOpType.SIGMOID) and not t.fp32_dest
    if activation is not None and activation not in _VERIFIED and not is_sigmoid:
        t.guess(f"{activation} as a fused activation{' with fp32_dest_acc_en' * t.fp32_dest}")


def _in_order(builder: Builder, w: Stored, rows: np.ndarray, filters: int) -> Stored:
    """These rows of a matrix, with zeros for -1."""
    if w.shape[-1] == filters and np.array_equal(rows, np.arange(w.shape[-2])):
        return w
    first = w.view((len(rows), filters), lambda i: (ZERO, ZERO, ZERO, i[1]))
    value = indexed(first, upright(listed(builder, np.where(rows < 0, NOWHERE, rows))))
    builder.run(Write(ordered := builder.scratch(value.shape, w.array.format), value.padded(-1, 0)))
    return ordered


@dataclass(frozen=True)
class _ByCore:
    """A launch that copies rows from the order [turn, tap, core, channel] to [turn, core, tap, channel]."""

    out: Ref
    source: Ref
    sizes: tuple[int, int, int, int]

    def resolve(self, resolver: Resolver) -> None:
        turns, taps, cores, channels = self.sizes
        count = resolver.size(self.source) * self.source.geometry.panels * turns
        resolver.write(self.out, resolver.slots(self.source.number))
        for core in range(cores):
            out = resolver.reshaped(self.out, (count, cores, taps, channels), np.s_[:, core])
            source = resolver.reshaped(self.source, (count, taps, cores, channels), np.s_[:, :, core])
            resolver.issue(RunCopy(every(count)), out, source)


def _weights(builder: Builder, w: Stored, blocking: Blocking) -> Stored:
    """With their rows in the order of K. If it has no zeros, they only change places, which is much quicker."""
    (rows, columns, channels), cores, order = blocking.block, blocking.cores.across, blocking.weight_rows()
    if (
        cores == 1
        or channels != blocking.channels
        or w.shape[2:] != (len(order), blocking.problem.filters)
        or -1 in order
    ):
        return _in_order(builder, w, order, blocking.problem.filters)
    ordered, turns = builder.scratch(w.shape, w.array.format), blocking.blocks // cores
    builder.launches.append(_ByCore(ref(ordered), ref(w), (turns, rows * columns, cores, channels)))
    return ordered


def convolve(builder: Builder, t: Kernel, problem: Problem, blocking: Blocking) -> None:
    """The builder's inputs are the padded image, the weights, and perhaps the bias."""
    (image, w, *biases), (result,), window = builder.inputs, builder.results, problem.window
    out, given = result.array.format, image.array.format
    format = Format.BF16 if out is Format.F32 and not (given is Format.F32 and t.fp32_dest) else out
    depth = blocking.blocks * blocking.block_width * PANEL
    w = _weights(builder, w, blocking)
    bias = _in_order(builder, biases[0], np.arange(1), problem.filters) if biases else None
    band = band_shape(window, depth // PANEL * format.segment_bytes)
    windows = builder.scratch((*band, depth), format)
    source, row_pixels, place, pixels = windows_of(builder, image, windows, window, blocking)

    before, builder.launches = builder.launches, []
    builder.run(Write(place, _operand(t, pixels, given, format)))
    _guess_activation(t, problem.config.activation)
    plan = MatmulPlan(
        MatmulFormats(out, format, w.array.format, bias.array.format if bias else None),
        k=depth,
        block_tiles=blocking.block_width,
        fidelity_phases=FIDELITY_PHASES[t.fidelity],
        fp32_dest=t.fp32_dest,
        l1_acc=blocking.accumulates_in_l1(),
        activation=lower_activation(partial(_activated, t, problem), t.chip) if problem.config.activation else None,
        accumulator_bug=t.chip.accumulator_bug,
    )
    product = Multiply(plan, ref(result), ref(windows), ref(w), ref(bias) if bias else None)
    scratch = [windows]
    if t.fp32_dest and not (plan.l1_acc if bias else blocking.blocks == 1):
        scratch += _on_the_wide_register(builder, t, problem, product, bias, blocking.blocks)
    else:
        builder.launches.append(product)
    numbers = [each.array.number for each in scratch]
    builder.launches = [
        *before,
        InBands(builder.launches, window, band, source.array.number, row_pixels, result.array.number, numbers),
    ]


def _on_the_wide_register(
    builder: Builder, t: Kernel, problem: Problem, product: Multiply, bias: Stored | None, blocks: int
) -> Sequence[Stored]:
    """Unlike a matmul's, the partial sums rest in the result's format, and lose bits when they re-enter the register.
    Returns the arrays that it uses."""
    plan, shape = product.plan, (product.a.geometry.rows, problem.filters)
    carry, sums = builder.scratch(shape, Format.F32), builder.scratch(shape, Format.F32)
    builder.run(Write(carry, cut(carry if plan.l1_acc else pack(carry, plan.formats.out))))
    reload = cast(Run, builder.launches.pop())
    if bias is not None:
        bare = replace(plan, formats=plan.formats._replace(out=Format.F32, bias=None), activation=None)
        product = replace(product, plan=bare, out=ref(sums), bias=None)
    for start, end in itertools.pairwise([0, blocks - 1, blocks] if plan.l1_acc else range(blocks + 1)):
        builder.launches += [replace(reload, follows_operands=True)] if start else []
        builder.launches.append(Blocks(product, ref(carry), (start, end)))
    if bias is not None:
        total = t.fadd(pack(sums, plan.formats.out), bias.reshape((1, bias.shape[-1])))
        builder.run(Write(builder.results[0].reshape(shape), pack(_activated(t, problem, total), plan.formats.out)))
    return carry, sums


def convolve_depthwise(builder: Builder, t: Kernel, problem: Problem, blocking: Blocking) -> None:
    """Each channel by its own taps, without a matmul. TTNN's kernel has no activation."""
    (image, w), (result,), window = builder.inputs, builder.results, problem.window
    out, shape = format_of(problem.dtype), (window.batch, *window.output, problem.filters)
    is_float32 = t.fp32_dest and problem.input_dtype is problem.weights_dtype is problem.dtype is DataType.FLOAT32
    if DataType.FLOAT32 in (problem.input_dtype, problem.weights_dtype, problem.dtype):
        t.guess("a depthwise line in float32")

    def add_tap(total: Value, tap: Affine) -> Value:
        x = corners(image, window, shape, ZERO, tap).padded(-1, 0)
        weight = w.reshape(w.shape[2:]).window(0, tap).resized(problem.filters)
        if is_float32:
            return plus(total, times(x, weight))
        x = _operand(t, x, image.array.format, out)
        if blocking.reads_taps_together:
            return t.multiply_into(total, x, weight)
        return pack(t.fadd(total, t.fmul(x, weight)), out)

    total = fold(window.kernel[1], 0, shape, add_tap)
    builder.run(Write(result.reshape(shape), pack(total, out)))
