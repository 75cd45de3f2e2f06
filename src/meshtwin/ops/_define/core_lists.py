"""Choosing cores from a grid, in the order in which TTNN counts them."""

from __future__ import annotations

import itertools
from typing import Any, TypeAlias

from meshtwin.ops._define.arguments import overloaded
from meshtwin.spec import CoreCoord, CoreRange, CoreRangeSet, Refusal
from meshtwin.spec.cores import core_coord, rectangle
from meshtwin.spec.value import flag, instance, integer

Split: TypeAlias = tuple[int, CoreRangeSet, CoreRangeSet, CoreRangeSet, int, int]


def corerange_to_cores(
    core_range_set: CoreRangeSet, max_cores: int | None = None, row_wise: bool = False
) -> list[CoreCoord]:
    """Range after range, and in each, column by column, or row by row if `row_wise`."""
    ranges, by_rows = instance("core_range_set", core_range_set, CoreRangeSet).ranges(), flag("row_wise", row_wise)
    cores = (core for each in ranges for line in _lines(each, by_rows) for core in line)
    return list(itertools.islice(cores, None if max_cores is None else integer("max_cores", max_cores)))


def grid_to_cores(*args: Any, **kwargs: Any) -> list[CoreCoord]:
    """From `(num_cores, grid_size_x, grid_size_y, row_wise=False)` or `(start, end, row_wise=False)`."""

    def first(num_cores: int, grid_size_x: int, grid_size_y: int, row_wise: bool = False) -> list[CoreCoord]:
        grid = rectangle(integer("grid_size_x", grid_size_x, low=1), integer("grid_size_y", grid_size_y, low=1))
        return corerange_to_cores(grid, integer("num_cores", num_cores, high=grid.num_cores()), row_wise)

    def between(start: CoreCoord, end: CoreCoord, row_wise: bool = False) -> list[CoreCoord]:
        return corerange_to_cores(CoreRangeSet([CoreRange(start, end)]), None, row_wise)

    forms = (first,) if args and isinstance(args[0], int) else (between, first)
    return overloaded("grid_to_cores", forms, args, kwargs)


def num_cores_to_corerangeset_in_subcoregrids(
    start_core: CoreCoord, target_num_cores: int, sub_core_grids: CoreRangeSet, row_wise: bool = False
) -> CoreRangeSet:
    """So many of `sub_core_grids`' cores from `start_core` on, counted as by `corerange_to_cores`."""
    start, count = core_coord("start_core", start_core), integer("target_num_cores", target_num_cores, low=1)
    grids, by_rows = instance("sub_core_grids", sub_core_grids, CoreRangeSet), flag("row_wise", row_wise)
    if not grids.contains(start):
        raise Refusal(f"start_core is {start}, which is not among sub_core_grids {grids}; start at one of those")
    lines = (line for each in grids.ranges() for line in _lines(each, by_rows))
    ranges: list[CoreRange] = []
    missing = count
    for line in itertools.dropwhile(lambda each: start not in each, lines):
        taken = line[0 if ranges else line.index(start) :][:missing]
        ranges.append(CoreRange(taken[0], taken[-1]))
        if len(ranges) > 1 and _continues(ranges[-2], ranges[-1], by_rows):
            ranges[-2:] = [CoreRange(ranges[-2].start, taken[-1])]
        if not (missing := missing - len(taken)):
            return CoreRangeSet(ranges)
    raise Refusal(
        f"target_num_cores is {count}, but sub_core_grids {grids} has only {count - missing} cores from {start} on"
    )


def split_work_to_cores(*args: Any, **kwargs: Any) -> Split:
    """From `(grid_size or core_grid, units_to_divide, row_wise=False)`: the number of cores with work, those cores, the
    ones with the larger share and with the smaller, and the two shares. Equal shares are all in the first group."""

    def of_set(core_grid: CoreRangeSet, units_to_divide: int, row_wise: bool = False) -> Split:
        units = integer("units_to_divide", units_to_divide, high=2**32 - 1)
        cores = corerange_to_cores(instance("core_grid", core_grid, CoreRangeSet), row_wise=row_wise)[:units]
        if units and not cores:
            raise Refusal(f"core_grid is empty, so no core takes the {units} units; give it at least one CoreRange")

        def chosen(part: list[CoreCoord]) -> CoreRangeSet:
            if len(part) == core_grid.num_cores():
                return core_grid
            if not part:
                return CoreRangeSet([])
            return num_cores_to_corerangeset_in_subcoregrids(part[0], len(part), core_grid, row_wise)

        share, spare = divmod(units, len(cores) or 1)
        first, shares = (spare, (share + 1, share)) if spare else (len(cores), (share, 0))
        return len(cores), chosen(cores), chosen(cores[:first]), chosen(cores[first:]), *shares

    def of_size(grid_size: CoreCoord, units_to_divide: int, row_wise: bool = False) -> Split:
        x, y = (integer("each of grid_size", each, low=1) for each in core_coord("grid_size", grid_size)._xy)
        return of_set(rectangle(x, y), units_to_divide, row_wise)

    forms = (of_set,) if args and isinstance(args[0], CoreRangeSet) else (of_size, of_set)
    return overloaded("split_work_to_cores", forms, args, kwargs)


def _lines(cores: CoreRange, by_rows: bool) -> list[list[CoreCoord]]:
    xs, ys = (range(first, last + 1) for first, last in zip(cores.start._xy, cores.end._xy, strict=True))
    if by_rows:
        return [[CoreCoord(x, y) for x in xs] for y in ys]
    return [[CoreCoord(x, y) for y in ys] for x in xs]


def _continues(block: CoreRange, line: CoreRange, by_rows: bool) -> bool:
    if by_rows:
        return line == CoreRange((block.start.x, block.end.y + 1), (block.end.x, block.end.y + 1))
    return line == CoreRange((block.end.x + 1, block.start.y), (block.end.x + 1, block.end.y))
