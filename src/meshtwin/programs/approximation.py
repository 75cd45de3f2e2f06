"""Any function to about float32's precision, from its ideal. It stands in where the chip's own algorithm is unknown.

Each side of each bfloat16 gets a polynomial that passes through the function's value there. So kinks and zeros at
round numbers are met exactly, and every back end gives the same bits.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch

from meshtwin.programs.values import Value, equal, look_up, select
from meshtwin.programs.words import (
    EXPONENT,
    NAN,
    polynomial,
    times,
    to_float,
)

_DEGREE = 4
_PIECE = 15  # the low bits of a word, which say where in its piece it lies
_ON_ONE_THREAD = 2048
_SPAN = 1 << _PIECE


def approximate(ideal: Callable[..., torch.Tensor], x: Value, *parameters: float) -> Value:
    """ideal(x, *parameters)."""
    piece = x >> _PIECE
    distance = to_float((x & _SPAN - 1) - ((piece & 1) << _PIECE))  # in words, from the nearest bfloat16
    scale, *terms = (look_up(table, piece) for table in _coefficients(ideal, parameters, repr(parameters)))
    y = times(polynomial(times(distance, 1 / _SPAN), *terms), scale)
    return select(equal(terms[-1] & EXPONENT, EXPONENT), terms[-1], y)


@lru_cache(maxsize=32)
def _coefficients(ideal: Callable[..., torch.Tensor], parameters: tuple[float, ...], _spelt: str) -> list[np.ndarray]:
    """A table of scales, which keep the terms clear of float32's limits, and one for each power from the highest.

    The parameters are also spelt out, because as keys -0.0 and 0.0 are equal.
    """
    piece = np.arange(1 << (32 - _PIECE), dtype=np.uint32)
    start, side = (piece << _PIECE).view(np.float32), np.where(piece & 1, -1.0, 1.0)
    nodes = (1 - np.cos(np.pi * np.arange(_DEGREE + 1) / (_DEGREE + 0.5))) / 2
    with np.errstate(all="ignore"):
        word = np.copysign(2.0 ** (np.maximum(piece >> (23 - _PIECE) & 255, 1) - 150.0), start)
        anchor = start + (piece & 1) * _SPAN * word
        points = anchor + nodes[:, None] * side * _SPAN * word
        # In parts that PyTorch leaves to this thread, since its others may flush denormals.
        parts = torch.from_numpy(points).flatten().split(_ON_ONE_THREAD)
        values = torch.cat([ideal(each, *parameters) for each in parts]).numpy().reshape(points.shape)
        values[0] = np.where(
            np.isnan(values[1]) & np.isfinite(values[0]) & (piece << _PIECE << 1 > 0), np.nan, values[0]
        )
        size = np.abs(values).max(axis=0)
        scale = np.select([size > 2.0**100, size < 2.0**-64], [2.0**32, 2.0**-32], 1).astype(np.float32)
        values /= scale
        rises = np.nan_to_num(values[1:] - values[0], nan=0, posinf=0, neginf=0)
        weights = np.linalg.inv(np.vander(nodes[1:], _DEGREE + 1)[:, :-1])
        powers = np.arange(_DEGREE, 0, -1)[:, None]
        slopes = np.nan_to_num(((weights[:, :, None] * rises).sum(axis=1) * side**powers).astype(np.float32))
        level = values[0].astype(np.float32)
    levels = np.where(np.isnan(level), np.uint32(NAN), level.view(np.uint32))
    return [scale.view(np.uint32), *slopes.view(np.uint32), levels]
