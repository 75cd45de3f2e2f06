"""The vector unit's one arithmetic instruction."""

import numpy as np

from meshtwin.backends.reference.rounding import INFINITY, SMALLEST, Values, chop, fit, flush, power, rounded_even

_NAN = 1.5 * INFINITY


def mad(x: Values, y: Values, z: Values) -> Values:
    """x * y + z, nearly fused: both terms keep three bits beyond float32's, the last of them sticky."""
    x, y, z = np.copysign(flush(x), x), np.copysign(flush(y), y), flush(z)  # a NaN takes the sign of the product
    nominal = power(x) * power(y)
    top = np.maximum(nominal, power(z))
    unit = top * 2.0**-26
    product, addend = (
        np.where(np.abs(term) < unit, 0, _odd(term, unit)) for term in (_odd(x * y, nominal * 2.0**-26), z)
    )
    total = product + addend
    total = np.where(np.abs(total) >= 4 * top, chop(total, 4 * unit) + (total - chop(total, 2 * unit)), total)
    finite = np.where(nominal < SMALLEST / 2, z, fit(rounded_even(total + 0.0, 24)))
    return _with_specials(finite, x, y, z, nominal)


def _odd(x: Values, grid: Values) -> Values:
    """Towards zero, with the last place set if anything was lost."""
    return np.where(chop(x, grid) == x, x, chop(x, 2 * grid) + np.copysign(grid, x))


def _with_specials(finite: Values, x: Values, y: Values, z: Values, nominal: Values) -> Values:
    size_x, size_y = np.abs(x), np.abs(y)
    largest = np.maximum(size_x, size_y)
    endless = (largest >= INFINITY) | (nominal >= INFINITY)
    undefined = (largest > INFINITY) | (endless & (nominal == 0))
    undefined = undefined | endless & (np.abs(z) == INFINITY) & (np.signbit(z) != np.signbit(x * y))
    return np.select(
        [undefined, np.abs(z) > INFINITY, np.abs(z) == INFINITY, endless],
        [np.copysign(_NAN, x * y), np.copysign(_NAN, z), z, np.copysign(INFINITY, x * y)],
        finite,
    )
