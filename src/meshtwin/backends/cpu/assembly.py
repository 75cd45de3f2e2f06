"""A pass's steps as the core's instructions, on as few registers as will do. `csrc/checked_program.h` reads them."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from typing import NamedTuple

from meshtwin.backends.formats import Format
from meshtwin.backends.program import PANEL_NUMBER, Access, Accumulation, Affine, Pass, Primitive, Step

_LONG_ENOUGH = 8  # segments, over which the cost of starting an instruction no longer shows


class ListedPass(NamedTuple):
    grid: Sequence[int]
    along: int
    constants: list[int]
    instructions: list[list[int]]
    accesses: list[list[int]]


def assemble(work: Pass) -> ListedPass:
    steps = work.steps
    constants = list(dict.fromkeys(step.detail for step in steps if step.primitive is Primitive.CONSTANT))
    registers = _registers(steps, constants)
    variables = max([len(work.grid), *(step.detail[0] + 1 for step in steps if step.primitive is Primitive.LOOP)])
    instructions, accesses = [], []
    for (primitive, operands, detail), register in zip(steps, registers, strict=True):
        if primitive is Primitive.CONSTANT:
            continue
        if primitive is Primitive.POSITION:
            detail = Access(0, Format.INTEGER, None, Affine(), detail)
        if isinstance(detail, Access):
            accesses.append(_listed(detail, variables))
            detail = len(accesses) - 1, len(operands) > (primitive is Primitive.STORE)
        if isinstance(detail, Accumulation):
            detail = detail.fidelity_phases, detail.fp32_dest | detail.accumulator_bug << 1
        details = (
            detail if isinstance(detail, tuple) else (detail.code if isinstance(detail, Format) else detail or 0, 0)
        )
        instructions.append([int(primitive), register, *map(int, details), *(registers[each] for each in operands)])
    return ListedPass(work.grid, _along(work), constants, instructions, accesses)


def _along(work: Pass) -> int:
    """Rows lie next to each other in memory, so a block runs down them if there are enough. It stays in one slot."""
    entries = [step.detail.entry for step in work.steps if type(step.detail) is Access and step.detail.entry]
    rows = [each for each in range(PANEL_NUMBER + 1, len(work.grid)) if not any(x.factor(each) for x in entries)]
    return max([*rows, PANEL_NUMBER], key=lambda variable: min(work.grid[variable], _LONG_ENOUGH))


def _listed(access: Access, variables: int) -> list[int]:
    listed = [access.array, access.format.code, int(access.entry is not None), access.pitch]
    for index in (access.entry or Affine(), access.row, access.column):
        factors = [0] * variables
        for variable, factor in index.terms:
            factors[variable] = factor
        listed += [index.offset, *factors]
    return listed


def _registers(steps: Sequence[Step], constants: list[int]) -> list[int]:
    """The register of each step's result. A loop keeps its value in one, from its start to the last use of its end."""
    expiring = _expiring(steps)
    registers: list[int] = []
    free: list[int] = []
    count = len(constants)
    for number, step in enumerate(steps):
        for each in expiring[number]:
            heapq.heappush(free, registers[each])
        following = steps[number + 1] if number + 1 < len(steps) else step
        if step.primitive is Primitive.CONSTANT:
            registers.append(constants.index(step.detail))
        elif step.primitive is Primitive.END:
            registers.append(registers[step.operands[0]])
        elif _goes_straight_on(number, following):
            registers.append(registers[following.operands[0]])
        else:
            registers.append(heapq.heappop(free) if free else count)
            count = max(count, registers[-1] + 1)
    return registers


def _goes_straight_on(number: int, following: Step) -> bool:
    """Whether a step is the last of a loop, and can leave its result in the loop's own register."""
    return following.primitive is Primitive.END and following.operands[1] == number != following.operands[0]


def _expiring(steps: Sequence[Step]) -> list[list[int]]:
    """For each step, the results whose registers are free once it has read them."""
    ends = {step.operands[0]: number for number, step in enumerate(steps) if step.primitive is Primitive.END}
    last_use: dict[int, int] = {}
    loops: list[int] = []
    for number, step in enumerate(steps):
        for operand in step.operands:  # what a loop takes from outside must last for all of its turns
            last_use[operand] = next((ends[start] for start in loops if start > operand), number)
        if step.primitive is Primitive.LOOP:
            loops.append(number)
        elif step.primitive is Primitive.END:
            loops.pop()
    expiring: list[list[int]] = [[] for _ in steps]
    for number, last in last_use.items():
        primitive = steps[number].primitive
        borrowed = primitive is not Primitive.END and _goes_straight_on(number, steps[number + 1])
        if primitive not in (Primitive.CONSTANT, Primitive.LOOP) and not borrowed:
            expiring[last].append(number)
    return expiring
