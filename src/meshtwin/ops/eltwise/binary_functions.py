"""Functions of two floats beyond plain arithmetic. Several are a sum or a product with activations around it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from inspect import Parameter
from typing import Any

import torch
import torch.nn.functional as F

from meshtwin.backends.formats import Format
from meshtwin.ops._define.declaration import OUTPUT, WHOLE_BLOCKS, Example, Like, example, op
from meshtwin.ops.data_movement.conversion import typecast
from meshtwin.ops.eltwise import programs as binary
from meshtwin.ops.eltwise.activations import applying
from meshtwin.ops.eltwise.binary import FULL_OPTIONS, check_accurate_sum, second_operand
from meshtwin.ops.eltwise.float32 import COARSE_ONE, coarse_exponential
from meshtwin.ops.eltwise.operands import FLOATS, Arithmetic, binary_call, widened
from meshtwin.ops.eltwise.programs import Pair
from meshtwin.ops.eltwise.trigonometry import ATAN_HEAD, RIGHT_ANGLE
from meshtwin.ops.eltwise.vector_unit import (
    LN_2,
    LOG2_E,
    absolute,
    chopped,
    coarse_log,
    hexadecimal,
    is_below,
    is_over,
    log1p,
    minus,
    rounded,
    signed_as,
)
from meshtwin.programs import functions
from meshtwin.programs.kernel import Kernel, pack
from meshtwin.programs.reciprocals import refined_reciprocal
from meshtwin.programs.values import Value, equal, larger, less, select, smaller
from meshtwin.programs.words import (
    BIAS,
    INFINITY,
    MAGNITUDE,
    NAN,
    ONE,
    SIGN,
    flush,
    is_nan,
    is_zero,
    mad,
    maximum,
    minimum,
    near,
    negated,
    plus,
    polynomial,
    times,
)
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand
from meshtwin.spec import DataType, MemoryConfig
from meshtwin.spec import UnaryOpType as Type

_X, _SIGNED, _POSITIVE = Like(), Like(WHOLE_BLOCKS), Like(WHOLE_BLOCKS, low=0.5)
_ATAN2 = {
    True: [*ATAN_HEAD, *hexadecimal("1.99938ap-3 -1.555558p-2")],
    False: hexadecimal("-1.de8p-5 1.668p-3 -1.54p-2"),
}
_LOG1P_OF_UNIT = hexadecimal("-1.3402cep-4 1.074d5ap-2 -1.f48448p-2")
_XLOGY = [0.10968964, -0.72910421, 2.1126323, -1.49277612]


def _declared(
    how: Arithmetic,
    ideal: Callable[..., Any],
    doc: str,
    first: Example,
    error: float = 0.0,
    options: Sequence[Parameter] = FULL_OPTIONS,
) -> Callable[..., Any]:
    """With all of the usual keywords, an op takes a scalar too. The others take two tensors."""

    def rule(input_tensor_a: Operand, input_tensor_b: Operand | float, **options: Any) -> Call:
        return binary_call(how, input_tensor_a, input_tensor_b, True, **options)

    def of_tensors(input_tensor_a: Operand, input_tensor_b: Operand, **options: Any) -> Call:
        return binary_call(how, input_tensor_a, input_tensor_b, True, output_tensor=None, **options)

    return op(
        first,
        ideal=lambda a, b: ideal(a, torch.as_tensor(b, dtype=None if torch.is_tensor(b) else a.dtype)),
        verified="binary, eltwise_dtypes",
        error=error,
        name=how.name,
        doc=doc,
        options=options,
    )(rule if options is FULL_OPTIONS else of_tensors)


def _of_floats(name: str, floats: Callable[[Kernel, Pair], Value]) -> Arithmetic:
    return Arithmetic(name, floats, None, mixes=False, dtypes=FLOATS)


def _atan2(t: Kernel, pair: Pair) -> Value:
    """From the angle in the first half of a quadrant."""
    y, x = pair.a, pair.b
    short, long = smaller(x & MAGNITUDE, y & MAGNITUDE), larger(x & MAGNITUDE, y & MAGNITUDE)
    slope = times(short, refined_reciprocal(long, 1 + t.fp32_dest))
    square = times(slope, slope)
    angle = mad(times(polynomial(square, *_ATAN2[t.fp32_dest]), square), slope, slope)
    steep = select(equal(short, long), select(long, RIGHT_ANGLE / 2, 0), minus(RIGHT_ANGLE, angle))
    angle = select(equal(short, x & MAGNITUDE), steep, angle)
    angle = select(x & SIGN, minus(math.pi, angle), angle)
    return rounded(t, select(is_nan(long), NAN, signed_as(y, angle)))


def _hypot(t: Kernel, x: Pair) -> Value:
    a, b = (pack(applying(t, Type.SQUARE, each), format) for each, format in zip(x[:2], x.formats, strict=True))
    return applying(t, Type.SQRT, binary.add(t, x._replace(a=a, b=b)))


def _ldexp(t: Kernel, x: Pair) -> Value:
    power = applying(t, Type.EXP2, x.b)
    return times(x.a, power) if x.both(Format.F32) else t.fmul(x.a, near(power))


def _log_of_sum(t: Kernel, x: Pair, base_two: bool) -> Value:
    """The larger operand, and the logarithm of 1 plus the smaller one's share."""
    gap = absolute(minus(x.a, x.b))
    top, gap = select(is_nan(gap), plus(x.a, x.b), maximum(x.a, x.b)), select(is_nan(gap), 0, gap)
    if t.fp32_dest:
        rise = log1p(functions.full_exponential(times(gap, -LN_2) if base_two else negated(gap)))
    else:
        if base_two:
            share = near(functions.power_of_two(minus(float(BIAS), gap), COARSE_ONE))
        else:
            share = near(coarse_exponential(negated(minimum(gap, 88.0))))
        rise = mad(polynomial(share, *_LOG1P_OF_UNIT), times(share, share), share)
    return rounded(t, mad(rise, LOG2_E, top) if base_two else plus(top, rise))


def _xlogy(t: Kernel, x: Pair) -> Value:
    return chopped(
        t, select(x.b & SIGN | equal(x.b, NAN), NAN, times(t.store(coarse_log(flush(x.b), _XLOGY, LN_2)), x.a))
    )


def _nextafter(t: Kernel, x: Pair) -> Value:
    place = 1 if x.both(Format.F32) else 1 << 16
    rises, falls = is_below(x.a, x.b), is_over(x.a, x.b)
    y = x.a + select(falls, select(is_over(x.a, 0), -place, place), rises & select(x.a & SIGN, -place, place))
    y = select(is_zero(x.a), select(is_zero(x.b), x.b, x.b & SIGN | place), y)
    return chopped(t, select(is_nan(x.a) | is_nan(x.b), NAN, y))


atan2 = _declared(
    _of_floats("atan2", _atan2),
    torch.atan2,
    "The angle of the point whose height is a and whose width is b, in radians.",
    example(_X, _X),
    options=OUTPUT[:1],
)
hypot = _declared(
    _of_floats("hypot", _hypot),
    torch.hypot,
    "sqrt(a * a + b * b). The squares are rounded, and may overflow.",
    example(_X, _X),
    options=OUTPUT[:1],
)
nextafter = _declared(
    _of_floats("nextafter", _nextafter)._replace(dtypes=(DataType.BFLOAT16, DataType.FLOAT32)),
    lambda a, b: torch.nextafter(*(each.float() if each.dtype is torch.float64 else each for each in (a, b))),
    "The next value of a's dtype, towards b. Denormals count as 0, so no step leaves 0.",
    example(_X, _X),
    0.003,
    OUTPUT[:1],
)
ldexp = _declared(_of_floats("ldexp", _ldexp), lambda a, b: a * 2.0**b, "a * 2^b, for any b.", example(_X, _X))
logaddexp = _declared(
    _of_floats("logaddexp", lambda t, x: _log_of_sum(t, x, base_two=False)),
    torch.logaddexp,
    "log(exp(a) + exp(b)), without overflow.",
    example(_X, _X),
)
logaddexp2 = _declared(
    _of_floats("logaddexp2", lambda t, x: _log_of_sum(t, x, base_two=True)),
    torch.logaddexp2,
    "log2(2^a + 2^b), without overflow.",
    example(_X, _X),
)
xlogy = _declared(
    _of_floats("xlogy", _xlogy),
    torch.xlogy,
    "a * log(b), with a logarithm that is off by about 0.001, and no exception for an a of 0.",
    example(_SIGNED, _POSITIVE),
    0.005,
)
squared_difference = _declared(
    Arithmetic(
        "squared_difference",
        lambda t, x: applying(t, Type.SQUARE, binary.subtract(t, x)),
        lambda a, b, _: (a - b) * (a - b),
    ),
    lambda a, b: (a - b) ** 2,
    "The square of a - b.",
    example(_X, _X),
)


@op(
    example(_X, _X),
    example(_X, 0.5),
    ideal=lambda a, b=None, input_b=None: (input_b if b is None else b) - a,
    verified="binary, eltwise_dtypes",
    options=FULL_OPTIONS,
)
def rsub(
    input_tensor_a: Operand,
    input_tensor_b: Operand | float | None = None,
    *,
    input_b: float | None = None,
    fast_and_approximate_mode: bool = True,
    **options: Any,
) -> Call:
    """b - a."""

    def floats(t: Kernel, x: Pair) -> Value:
        flipped = negated(x.a) if x.both(Format.F32) or not x.fast else pack(negated(x.a), x.formats[0])
        return binary.add(t, x._replace(a=flipped))

    how = Arithmetic("rsub", floats, lambda a, b, _: b - a)
    b = second_operand("rsub", input_tensor_b, input_b, "input_b")
    return check_accurate_sum(
        binary_call(how, input_tensor_a, b, fast_and_approximate_mode, **options), "rsub", fast_and_approximate_mode
    )


def _with_alpha(name: str, sign: int, word: str) -> None:
    def rule(input_tensor_a: Operand, input_tensor_b: Operand, alpha: float, **options: Any) -> Call:
        def floats(t: Kernel, x: Pair) -> Value:
            scaled = pack(applying(t, Type.MUL_UNARY_SFPU, x.b, float(alpha)), x.formats[1])
            return (binary.add if sign > 0 else binary.subtract)(t, x._replace(b=scaled))

        return binary_call(
            Arithmetic(name, floats, None, dtypes=FLOATS), input_tensor_a, input_tensor_b, True, **options
        )

    op(
        example(_X, _X, 0.5),
        ideal=lambda a, b, alpha: torch.add(a, b, alpha=sign * alpha),
        verified="binary, eltwise_dtypes",
        name=name,
        doc=f"a {word} `alpha` * b. The product is chopped to b's precision first.",
        options=OUTPUT,
    )(rule)


_with_alpha("addalpha", 1, "+")
_with_alpha("subalpha", -1, "-")


@op(example(_X, _X), ideal=lambda a, b: F.gelu(a + b), verified="binary, eltwise_dtypes", options=FULL_OPTIONS)
def bias_gelu(
    input_tensor_a: Operand, input_tensor_b: Operand | float, *, fast_and_approximate_mode: bool = False, **options: Any
) -> Call:
    """gelu(a + b)."""

    def floats(t: Kernel, x: Pair) -> Value:
        total = binary.add(t, x)
        total = total if isinstance(input_tensor_b, Operand) else pack(total, x.formats[0])
        return applying(t, Type.GELU, total, float(fast_and_approximate_mode))

    return binary_call(_of_floats("bias_gelu", floats), input_tensor_a, input_tensor_b, True, **options)


@op(
    example(_X, 0.75),
    example(Like(low=-99, high=99, dtype=DataType.INT32), Like(low=1, high=9, dtype=DataType.INT32)),
    ideal=lambda a, b=None, scalar=None: widened(torch.fmod, a, scalar if b is None else b),
    verified="binary, eltwise_dtypes",
    options=[OUTPUT[0], *FULL_OPTIONS[-2:]],
)
def fmod(
    input_tensor_a: Operand,
    input_tensor_b: Operand | float | None = None,
    *,
    scalar: float | None = None,
    **options: Any,
) -> Call:
    """What is left of a after dividing it by b. It has a's sign."""
    b = second_operand("fmod", input_tensor_b, scalar, "scalar")
    is_plain = not isinstance(b, Operand) and options["sub_device_id"] is None

    def floats(t: Kernel, x: Pair) -> Value:
        return binary.scalar_fmod(t, x.a, b) if is_plain and not isinstance(b, Operand) else binary.fmod(t, x)

    def integers(a: Value, b: Value, _: DataType) -> Value:
        return a - b * binary.integer_quotient(a, b, floor=False)

    how = Arithmetic("fmod", floats, integers, mixes=False, takes_fractions=True, dtypes=FLOATS | {DataType.INT32})
    return binary_call(how, input_tensor_a, b, output_tensor=None, **options)


@op(example(_X, _X, rtol=0.5, atol=2**-20), ideal=torch.isclose, verified="binary, eltwise_dtypes")
def isclose(
    input_tensor_a: Operand,
    input_tensor_b: Operand,
    *,
    rtol: float = 1e-5,
    atol: float = 1e-8,
    equal_nan: bool = False,
    memory_config: MemoryConfig | None = None,
) -> Call:
    """1 where abs(a - b) is at most `atol` + `rtol` * abs(b), and 0 elsewhere. Of int32, that is in float32."""

    def floats(t: Kernel, x: Pair) -> Value:
        is_near = ~is_over(absolute(minus(x.a, x.b)), mad(float(rtol), absolute(x.b), float(atol)))
        alike = equal(x.a, x.b) & ~is_nan(x.a) | is_nan(x.a) & is_nan(x.b) & -int(equal_nan)
        return select(less(larger(x.a & MAGNITUDE, x.b & MAGNITUDE), INFINITY), is_near, alike) & ONE

    a, b = (typecast(x, DataType.FLOAT32) if x.dtype is DataType.INT32 else x for x in (input_tensor_a, input_tensor_b))
    return binary_call(
        _of_floats("isclose", floats)._replace(mixes=True), a, b, memory_config=memory_config, output_tensor=None
    )
