"""Sizes as users type them, and figures and text that are safe to show them. Every room may import this."""

import math
import re
from collections.abc import Sequence

_LARGEST_SIZE = 10**9 - 1  # beyond every caller's own limit, and short enough to quote


def parse_pair(text: str) -> tuple[int, int]:
    """The two sizes in "8x4", "8X4" or "8 × 4". A caller adds what the text was for to the ValueError."""
    try:
        first, second = map(int, re.split("[xX×]", text))
    except ValueError:
        raise ValueError("give two whole numbers with an x between them") from None
    if not (1 <= first <= _LARGEST_SIZE and 1 <= second <= _LARGEST_SIZE):
        raise ValueError(f"each size must be from 1 to {_LARGEST_SIZE}")
    return first, second


def printable(text: str) -> str:
    """`text` with its control characters spelt out, so that a name cannot drive the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def one_line(text: str) -> str:
    """`printable`, with each run of white space as one space."""
    return printable(" ".join(text.split()))


def percent(error: float) -> str:
    """Two digits, without an exponent where people would not write one."""
    value = 100 * error
    if not value or 0.001 <= value < 9.95:
        return f"{value:#.2g}%" if value else "0%"
    return f"{value:,.0f}%" if 9.95 <= value < 1e6 else f"{value:.0e}%"


def two_digits(value: float) -> str:
    """As much as an estimate may claim, without an exponent."""
    rounded = float(f"{value:.2g}")
    return f"{rounded:,.0f}" if rounded >= 10 or not rounded else f"{rounded:.{1 - math.floor(math.log10(rounded))}f}"


def duration(seconds: float) -> str:
    """An estimated time, in two digits."""
    unit, size = next(((u, s) for u, s in (("s", 1), ("ms", 1e-3)) if seconds >= 0.995 * s), ("µs", 1e-6))
    return f"{two_digits(seconds / size)} {unit}"


def columns(rows: Sequence[Sequence[str]], sides: str) -> list[str]:
    """`sides` has a < or a > for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, sides, widths, strict=True)).rstrip()
        for row in rows
    ]


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
