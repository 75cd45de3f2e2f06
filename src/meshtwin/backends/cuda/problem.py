"""The one argument of every CUDA C++ kernel. `kernels/problem.h` has the same fields, and says what each holds."""

from __future__ import annotations

import ctypes
from enum import IntEnum

import torch

STRAY = -1  # among the sums: left to the Triton kernel
BYTES_PER_TOP = 512  # of W, for each byte of `w_tops`


class Layout(IntEnum):
    """How W is stored."""

    WHOLE_TILES = 0
    ROWS = 1
    TRANSPOSED = 2


class Array(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), *((f"{dim}_stride", ctypes.c_int64) for dim in ("slot", "panel", "row")))


def array_of(packed: torch.Tensor) -> Array:
    return Array(packed.data_ptr(), *packed.stride()[:3])


_TABLES = "sums", "jobs", "order", "spans", "panels", "turns", "met", "fragments", "row_exponents", "w_tops", "identity"
_SIZES = "job_count", "a_batches", "w_batches", "rows", "panel_count", "k", "w_rows"
_BLOCKS = "block_tiles", "slices", "slice_blocks", "l1_acc", "has_bias", "accumulator_bug", "partial_bits", "knows_w"


class Problem(ctypes.Structure):
    _fields_ = (
        *((name, Array) for name in ("a", "w", "carry")),
        *((name, ctypes.c_void_p) for name in _TABLES),
        *((name, ctypes.c_int) for name in (*_SIZES, *_BLOCKS)),
    )
