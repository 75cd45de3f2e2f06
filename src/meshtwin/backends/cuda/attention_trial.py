"""Tries attention's kernel against the `cpu` back end's states, on made-up tasks that take all its branches."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from meshtwin.backends import cpu
from meshtwin.backends.attention import EXTRA_PANELS, SPAN, TASK, AttentionOperands, AttentionPlan
from meshtwin.backends.cuda.attention import Attention
from meshtwin.backends.formats import PANEL, Format, Geometry, as_torch
from meshtwin.backends.protocol import NONE, Rounding, every

# The phases and fp32_dest of the commonest variant, and of one with the other register and every phase.
VARIANTS = (2, False), (4, True)

_FORMATS = Format.BF16, Format.BF8, Format.BF4
_TASKS, _PAGES, _HEADS, _PAGE_ROWS, _PAGES_PER_USER, _LONGEST_CHUNK = 3, 3, 2, 64, 4, 5
_KEYS = _PAGE_ROWS * _PAGES_PER_USER


class Case(NamedTuple):
    """On the host."""

    states: torch.Tensor  # as they are beforehand
    operands: AttentionOperands
    plan: AttentionPlan


def fault(attention: Attention) -> str | None:
    for fidelity_phases, fp32_dest in VARIANTS:
        for seed in range(4 if attention.backend.interpreted else 24):
            is_tame = seed % 4 < 2
            wrong, strays = outcome(attention, made_up(seed, fidelity_phases, fp32_dest, is_tame))
            if wrong:
                return f"{wrong} bytes are wrong, in {fidelity_phases} phases"
            if strays and is_tame:  # then the tensor cores were not on trial
                return f"it declined ordinary rows, in {fidelity_phases} phases"
    return None


def outcome(attention: Attention, case: Case) -> tuple[int, int]:
    """How many bytes differ from those of `cpu`, and how many rows of tiles were taken in integers."""
    (states, operands, plan), device, known = case, attention.backend.device, case.states.clone()
    host = cpu.Cpu(cpu.instruction_sets()[0])
    host.attend(known, operands, plan._replace(weights=plan.weights.numpy(), factors=plan.factors.numpy()))
    strays = attention.launch(
        states := states.to(device, copy=True),
        AttentionOperands(*(None if each is None else each.to(device) for each in operands)),
        plan._replace(weights=plan.weights.to(device), factors=plan.factors.to(device)),
    )
    return int((states.cpu() != known).sum()), int(strays.sum())


def made_up(seed: int, fidelity_phases: int, fp32_dest: bool, is_tame: bool) -> Case:
    """An odd seed decodes. A tame case stays within the tensor cores' window; in others, weights reach zero."""
    random, decode = np.random.default_rng(seed), bool(seed % 2)
    rows, width = int(random.choice([3, 8, 19]) if decode else PANEL), int(random.choice([1, 2, 5])) * PANEL
    q, k, v, mask = (_FORMATS[each] for each in random.choice(len(_FORMATS), 4, p=[0.5, 0.3, 0.2]))
    is_masked, is_paged = random.random(2) < (0.4, 0.6)

    def values(format: Format, *shape: int, size: float = 1) -> torch.Tensor:
        x = random.choice([-1, 1], shape) * (1 + random.random(shape)) * 2.0 ** random.integers(-6, 1, shape)
        return _packed(x * size * (random.random(shape) < 0.8), format)

    operands = AttentionOperands(
        values(q, 2, _TASKS + rows, width, size=0.25 if is_tame else 10),
        values(k, 2, _PAGES * _HEADS * _PAGE_ROWS, width),
        values(v, 2, _PAGES * _HEADS * _PAGE_ROWS, width),
        values(mask, 2, _TASKS + rows, _KEYS - PANEL) if is_masked else None,
        _packed(np.array([[_span(random, rows)] for _ in range(_TASKS)]), Format.INTEGER),
        _packed(random.integers(-1, _PAGES + 1, (2, _PAGES, _PAGES_PER_USER)), Format.INTEGER) if is_paged else None,
    )
    tasks = np.zeros(_TASKS, TASK)
    for name, count in {"q": 2, "k": 2, "v": 2, "q_row": _TASKS, "mask_row": _TASKS, "head": _HEADS}.items():
        tasks[name] = random.integers(count, size=_TASKS)
    tasks["mask"], tasks["table"] = 1 if is_masked else NONE, 1 if is_paged else NONE
    tasks["span"] = tasks["user"] = every(_TASKS)
    plan = AttentionPlan(
        (q, k, v, mask),
        tasks,
        *((_HEADS, _PAGE_ROWS, _PAGES_PER_USER) if is_paged else (_HEADS, _PAGE_ROWS - 5, 1)),
        fidelity_phases,
        fp32_dest,
        accumulator_bug=seed % 3 > 0,
        fast=False,
        decode=decode,
        half_tiles=decode and random.random() < 0.5,
        bfloat16_sums=seed % 6 == 2,
        weights=_exponentials(fp32_dest, 1),
        factors=_exponentials(fp32_dest, 0.9),
        longest_chunk=_LONGEST_CHUNK,
    )
    geometry = Geometry(width // PANEL + EXTRA_PANELS, rows, Format.F32)
    return Case(torch.full(geometry.shape(_TASKS), 7, dtype=torch.uint8), operands, plan)


def _span(random: np.random.Generator, rows: int) -> list[int]:
    choices = {
        "rows": [rows, rows, rows, rows, rows // 2, 0],
        "first": [0, 0, 1],
        "end": [1, 4, 7, 9],
        "chunk": range(1, _LONGEST_CHUNK + 1),
        "piece": [0, 0, 1, 3],
        "resumed": [0, 1],
        "lowest": [-1000, 0, 20, 70],
        "highest": [40, 100, 200, 1000],
        "limit": [150, 1000, 1000],
        "keys": [45, 170, _KEYS, 1000],
    }
    return [random.choice(choices[name]) for name in SPAN]


def _exponentials(fp32_dest: bool, scale: float) -> torch.Tensor:
    """The kernel only looks them up, so they need not be the chip's."""
    shift = 12 if fp32_dest else 16
    differences = (torch.arange(1 << 32 - shift) << shift).to(torch.int32).view(torch.float32).nan_to_num()
    exponentials = (-scale * differences.abs()).exp()
    exponentials[exponentials < torch.finfo(torch.float32).tiny] = 0
    exponentials = exponentials if fp32_dest else exponentials.bfloat16().float()
    return exponentials.reshape(1, 1, -1, PANEL).view(torch.uint8)


def _packed(values: np.ndarray, format: Format) -> torch.Tensor:
    """Of `[slot, row, column]`."""
    host, source = cpu.create(), torch.from_numpy(values).to(torch.int32 if format is Format.INTEGER else torch.float32)
    packed = host.empty(len(values), Geometry.of(values.shape[1:], format))
    host.encode(packed, format, source[None, :, None], every(len(values)), Rounding.HOST, 0.0)
    return as_torch(packed)
