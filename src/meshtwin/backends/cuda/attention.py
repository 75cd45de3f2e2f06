"""From attention's tasks to one launch of `kernels/attention.cu`, which reads spans and pages where they lie."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from triton import cdiv

from meshtwin.backends.attention import AttentionOperands, AttentionPlan
from meshtwin.backends.cuda.compilers import Kernel
from meshtwin.backends.cuda.problem import Array, array_of
from meshtwin.backends.cuda.products import IDENTITIES, Method
from meshtwin.backends.formats import PANEL, Packed, as_torch

if TYPE_CHECKING:
    from meshtwin.backends.cuda.backend import Cuda

_TEAM = 4
_BAND_ROWS = 16
# Blocks take further tasks in turn, so that the scratch stays small. A multiprocessor holds three at a time.
_BLOCKS_PER_PROCESSOR = 12

_SIZES = "task_count", "blocks", "stretch", "state_rows", "panels", "mask_panels"
_FORMATS = "q_format", "k_format", "v_format", "mask_format"
_PAGES = "key_rows", "pages", "heads", "page_rows", "pages_per_user"
_FLAGS = "accumulator_bug", "decode", "half_tiles", "bfloat16_sums"


class _Problem(ctypes.Structure):
    """`kernels/attention.cu` has the same fields, and says what each holds."""

    _fields_ = (
        *((name, Array) for name in ("states", *AttentionOperands._fields)),
        *((name, ctypes.c_void_p) for name in ("tasks", "weights", "factors", "identity", "scratch", "strays")),
        *((name, ctypes.c_int) for name in (*_SIZES, *_FORMATS, *_PAGES, *_FLAGS)),
    )


@dataclass(frozen=True)
class Attention:
    """The `attend` of a `Cuda`. It computes exactly, even if the plan is `fast`."""

    backend: Cuda
    method: Method  # one of those for tensor cores

    def __call__(self, states: Packed, operands: AttentionOperands, plan: AttentionPlan) -> None:
        self.launch(states, operands, plan)

    def launch(self, states: Packed, operands: AttentionOperands, plan: AttentionPlan) -> torch.Tensor:
        """Returns how many times each warp took a row of a tile in integers, and not on the tensor cores."""
        backend, (q, k, _, mask, _, _) = self.backend, operands
        if (runner := backend.products.runner) is None:
            raise RuntimeError("attention's kernel needs a GPU from Hopper on, or the emulator")
        arrays = [as_torch(q if each is None else each) for each in (states, *operands, plan.weights, plan.factors)]
        for each in arrays:
            backend._fields(each)  # refuses an array on another device
        rows, panels = states.shape[2], q.shape[1]
        blocks = min(len(plan.tasks) * cdiv(rows, _BAND_ROWS), _BLOCKS_PER_PROCESSOR * runner.processors)
        stretch = max(plan.longest_chunk, 2 * (_TEAM - 1))  # the fewest whole chunks that give each warp a tile
        scratch = backend._allocate((blocks, panels + stretch, _a_tile_words(plan)), torch.int32)
        strays = backend._allocate((blocks, _TEAM), torch.int32)
        tasks, identity = backend._indices(plan.tasks.view(np.int32)), backend._indices(IDENTITIES[self.method])
        problem = _Problem(
            *map(array_of, arrays[:-2]),
            *(each.data_ptr() for each in (tasks, *arrays[-2:], identity, scratch, strays)),
            **{name: format.code for name, format in zip(_FORMATS, plan.formats, strict=True)},
            task_count=len(plan.tasks),
            blocks=blocks,
            stretch=stretch,
            state_rows=rows,
            panels=panels,
            mask_panels=0 if mask is None else mask.shape[1],
            key_rows=k.shape[2],
            pages=k.shape[2] // (plan.heads * plan.page_rows),
            heads=plan.heads,
            page_rows=plan.page_rows,
            pages_per_user=plan.pages_per_user,
            accumulator_bug=plan.accumulator_bug,
            decode=plan.decode,
            half_tiles=plan.half_tiles,
            bfloat16_sums=plan.bfloat16_sums,
        )
        runner.launch(kernel_for(self.method, plan.fidelity_phases, plan.fp32_dest), blocks, problem)
        return strays


def kernel_for(method: Method, fidelity_phases: int, fp32_dest: bool) -> Kernel:
    denormal = method is Method.TENSOR_CORES_DENORMAL
    return Kernel.of("attention", TEAM=_TEAM, FIDELITY_PHASES=fidelity_phases, FP32_DEST=fp32_dest, DENORMAL=denormal)


def _a_tile_words(plan: AttentionPlan) -> int:
    """Of an ATile: for each row, its values, two or three bfloat16 made of each, and two exponents."""
    parts = 3 if plan.fidelity_phases > 2 else 2
    return _BAND_ROWS * (PANEL + parts * PANEL // 2 + 2)
