"""batch_norm. The 32-bit register, or any float32 operand, chooses the kernels of the vector unit."""

from __future__ import annotations

from typing import NamedTuple

from meshtwin.backends.formats import Format
from meshtwin.ops.normalization.programs.norms import read, rsqrt
from meshtwin.programs.kernel import Kernel, pack
from meshtwin.programs.values import Stored, Value, Word, bits_of, constant, keep
from meshtwin.programs.words import bfloat16_bits, chop, even8, negated, plus, times


class _Unit(NamedTuple):
    t: Kernel
    is_vector: bool
    between: Format  # of scalars, and of what is stored on the way

    @staticmethod
    def of(t: Kernel, *operands: Stored | None) -> _Unit:
        has_float32 = any(each is not None and each.array.format is Format.F32 for each in operands)
        return _Unit(t, t.fp32_dest or has_float32, Format.F32 if has_float32 else Format.BF16)

    def add(self, a: Word, b: Word) -> Value:
        return self.t.store(plus(a, b)) if self.is_vector else self.t.fadd(a, b)

    def multiply(self, a: Word, b: Word) -> Value:
        if not self.is_vector:
            return self.t.fmul(a, b)
        return times(a, b) if self.t.fp32_dest else even8(times(a, b))

    def scalar(self, number: float) -> Value:
        word = constant(bits_of(number) if self.between is Format.F32 else bfloat16_bits(number))
        return word if self.t.fp32_dest else chop(word, 8)

    def packed(self, x: Value, format: Format) -> Value:
        """A bfloat16 result of float32 operands is a typecast."""
        return pack(even8(x) if format is not self.between else x, format)


def _first(t: Kernel, x: Stored) -> Value:
    """Of each channel."""
    return read(t, x).window(2, 0).window(3, 0)


def normalised(
    t: Kernel, x: Stored, mean: Stored, variance: Stored, epsilon: float, weight: Stored | None, bias: Stored | None
) -> Value:
    """The packed result."""
    unit = _Unit.of(t, x, mean, variance, weight, bias)
    gain = keep(pack(rsqrt(t, unit.add(_first(t, variance), unit.scalar(epsilon))), unit.between), unit.between)
    y = unit.multiply(unit.add(read(t, x), negated(_first(t, mean))), gain)
    y = y if weight is None else unit.multiply(y, _first(t, weight))
    return unit.packed(y if bias is None else unit.add(y, _first(t, bias)), x.array.format)


def moved(t: Kernel, running: Stored, fresh: Stored, momentum: float) -> Value:
    """(1 - momentum) * running + momentum * fresh, packed."""
    unit = _Unit.of(t, running, fresh)
    share = unit.scalar(momentum)
    kept = unit.multiply(unit.add(1.0, negated(share)), _first(t, running))
    total = unit._replace(is_vector=True).add(kept, unit.multiply(share, _first(t, fresh)))
    return unit.packed(total, running.array.format).expand(running.shape)
