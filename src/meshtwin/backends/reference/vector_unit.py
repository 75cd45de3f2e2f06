"""The vector unit's one arithmetic instruction, as it first was and as it was revised."""

import numpy as np

from meshtwin.backends.reference.rounding import INFINITY, SMALLEST, Values, chop, fit, flush, power, rounded_even

_NAN = 1.5 * INFINITY


def mad(x: Values, y: Values, z: Values, revised: bool) -> Values:
    """x * y + z, nearly fused: both terms keep three bits beyond float32's, the last of them sticky."""
    x, y, z = (np.copysign(flush(each), each) for each in (x, y, z))  # NaNs and zeros may take these signs
    nominal = power(x) * power(y)
    top = np.maximum(nominal, power(z))
    unit = top * 2.0**-26
    product, addend = (
        np.where(np.abs(term) < unit, 0, _odd(term, unit)) for term in (_odd(x * y, nominal * 2.0**-26), z)
    )
    total = np.where(nominal < SMALLEST / 2, z, product + addend)
    if revised:
        finite = _keeping_signs(total, np.signbit(x * y) & np.signbit(z))
    else:
        total = np.where(np.abs(total) >= 4 * top, chop(total, 4 * unit) + (total - chop(total, 2 * unit)), total)
        finite = fit(rounded_even(total + 0.0, 24))
    return _with_specials(finite, x, y, z, nominal, revised)


def _odd(x: Values, grid: Values) -> Values:
    """Towards zero, with the last place set if anything was lost."""
    return np.where(chop(x, grid) == x, x, chop(x, 2 * grid) + np.copysign(grid, x))


def _keeping_signs(total: Values, both_negative: np.ndarray) -> Values:
    """However far below the normal numbers a sum is, it becomes the smallest if rounding to 23 bits carries."""
    carries = power(rounded_even(total, 23)) > power(total)
    tiny = np.copysign(SMALLEST * carries, np.where(total == 0, np.where(both_negative, -1.0, 1.0), total))
    return np.where(np.abs(total) < SMALLEST, tiny, fit(rounded_even(total, 24)))


def _with_specials(finite: Values, x: Values, y: Values, z: Values, nominal: Values, revised: bool) -> Values:
    largest = np.maximum(np.abs(x), np.abs(y))
    endless = (largest >= INFINITY) | (nominal >= INFINITY)
    opposed = (np.abs(z) == INFINITY) & (np.signbit(z) != np.signbit(x * y))
    undefined = (
        (largest > INFINITY) | endless & (nominal == 0) | (largest >= INFINITY if revised else endless) & opposed
    )
    nans = [np.array(_NAN) if revised else np.copysign(_NAN, cause) for cause in (x * y, z)]
    return np.select(
        [undefined, np.abs(z) > INFINITY, np.abs(z) == INFINITY, endless],
        [*nans, z, np.copysign(INFINITY, x * y)],
        finite,
    )
