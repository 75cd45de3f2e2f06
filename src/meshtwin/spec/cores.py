"""Cores of one chip, and sets of them. x is the column and y the row."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from meshtwin.spec.errors import Refusal
from meshtwin.spec.limits import MAX_CORE
from meshtwin.spec.shapes import MeshCoordinate
from meshtwin.spec.value import Frozen, flag, instance, integer, items, lacking, shown


class CoreCoord(Frozen):
    """One core of a chip, or the size of a grid: x counts columns, and y rows."""

    x: int
    y: int

    def __init__(self, x: int | tuple[int, int], y: int | None = None, /) -> None:
        if y is None and isinstance(x, (tuple, list)) and len(x) == 2:
            x, y = x
        self._freeze(x=integer("a core's x", x, high=MAX_CORE), y=integer("a core's y", y, high=MAX_CORE))

    @property
    def _xy(self) -> tuple[int, int]:
        return self.x, self.y

    if not TYPE_CHECKING:
        __iter__ = lacking("entries to unpack", "use its x and y")

    def __repr__(self) -> str:
        return f"CoreCoord({self.x}, {self.y})"


def core_coord(name: str, value: Any) -> CoreCoord:
    """TTNN takes a pair wherever it takes a CoreCoord."""
    if isinstance(value, CoreCoord):
        return value
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise TypeError(f"{name} must be a CoreCoord or a pair (x, y), not {shown(value)}")
    return CoreCoord(*value)


class MeshCoreCoord(Frozen):
    """A core of one chip of a mesh."""

    device_coord: MeshCoordinate
    core_coord: CoreCoord

    def __init__(self, device_coord: MeshCoordinate, core_coord: CoreCoord) -> None:
        device = instance("device_coord", device_coord, MeshCoordinate)
        self._freeze(device_coord=device, core_coord=instance("core_coord", core_coord, CoreCoord))


class CoreGrid(Frozen):
    """A rectangle of cores that starts at the first: x columns and y rows."""

    x: int
    y: int

    def __init__(self, *, x: int, y: int) -> None:
        self._freeze(x=integer("a grid's x", x, 1, MAX_CORE), y=integer("a grid's y", y, 1, MAX_CORE))

    @property
    def num_cores(self) -> int:
        """How many cores it has."""
        return self.x * self.y


class CoreRange(Frozen):
    """A rectangle of cores, with both corners included."""

    start: CoreCoord
    end: CoreCoord

    def __init__(self, start: CoreCoord | tuple[int, int], end: CoreCoord | tuple[int, int]) -> None:
        start, end = core_coord("start", start), core_coord("end", end)
        if end.x < start.x or end.y < start.y:
            raise Refusal(f"a CoreRange cannot end at {end}, before its start {start}; swap the corners")
        self._freeze(start=start, end=end)

    def grid_size(self) -> CoreCoord:
        """Its columns and rows, as x and y."""
        return CoreCoord(self.end.x - self.start.x + 1, self.end.y - self.start.y + 1)

    def contains(self, core: CoreCoord | CoreRange | tuple[int, int]) -> bool:
        """Whether a core, or all of a rectangle, lies within it."""
        if isinstance(core, CoreRange):
            return self.contains(core.start) and self.contains(core.end)
        core = core_coord("core", core)
        return self.start.x <= core.x <= self.end.x and self.start.y <= core.y <= self.end.y

    def __repr__(self) -> str:
        return f"({self.start.x},{self.start.y})-({self.end.x},{self.end.y})"


class CoreRangeSet(Frozen):
    """Rectangles that do not overlap, in the order in which they get shards.

    A list keeps its order, and a set is sorted by x and then by y. As in TTNN, two are equal only if they have the
    same rectangles in the same order.
    """

    _ranges: tuple[CoreRange, ...]
    _cores: frozenset[tuple[int, int]]

    def __init__(self, core_ranges: Iterable[CoreRange]) -> None:
        given = () if core_ranges == {} else items("core_ranges", core_ranges)
        ranges = [instance("each of core_ranges", each, CoreRange) for each in given]
        if isinstance(core_ranges, (set, frozenset)):
            ranges.sort(key=lambda each: (each.start.x, each.start.y))
        cores: set[tuple[int, int]] = set()
        for each in ranges:
            more = {(x, y) for x in range(each.start.x, each.end.x + 1) for y in range(each.start.y, each.end.y + 1)}
            if not cores.isdisjoint(more):
                raise Refusal(f"core_ranges {ranges} overlap; name each core once")
            cores |= more
        self._freeze(_ranges=tuple(ranges))
        self.__dict__["_cores"] = frozenset(cores)

    def ranges(self) -> list[CoreRange]:
        """Its rectangles, in order."""
        return list(self._ranges)

    def size(self) -> int:
        """How many rectangles it has."""
        return len(self._ranges)

    def num_cores(self) -> int:
        """How many cores it has."""
        return len(self._cores)

    def empty(self) -> bool:
        """Whether it has no cores."""
        return not self._cores

    def contains(self, core: CoreCoord | CoreRange | CoreRangeSet | tuple[int, int]) -> bool:
        """Whether it has all of these cores, in any order."""
        if isinstance(core, CoreRange):
            core = CoreRangeSet([core])
        if isinstance(core, CoreRangeSet):
            return core._cores <= self._cores
        return core_coord("core", core)._xy in self._cores

    def merge(self, other: CoreRangeSet) -> CoreRangeSet:
        """The cores of both, with neighbouring rectangles joined."""
        return _covering(self._cores | instance("other", other, CoreRangeSet)._cores)

    def subtract(self, other: CoreRangeSet) -> CoreRangeSet:
        """Its cores that the other lacks."""
        pieces = _covering(self._cores).ranges()
        for hole in _covering(instance("other", other, CoreRangeSet)._cores).ranges():
            pieces = [piece for each in pieces for piece in _around(each, hole)]
        return CoreRangeSet(pieces)

    def bounding_box(self) -> CoreRange:
        """The smallest rectangle that holds all its cores."""
        if not self._cores:
            raise Refusal("an empty CoreRangeSet has no bounding box; give it at least one CoreRange")
        xs, ys = zip(*self._cores, strict=True)
        return CoreRange((min(xs), min(ys)), (max(xs), max(ys)))

    def __repr__(self) -> str:
        return "{" + ", ".join(map(repr, self._ranges)) + "}"

    def __reduce__(self) -> tuple[Any, ...]:
        return CoreRangeSet, (self._ranges,)


def _covering(cores: frozenset[tuple[int, int]]) -> CoreRangeSet:
    """Each row's runs of cores, joined with the equal runs below them."""
    starts: dict[tuple[int, int], tuple[int, int]] = {}  # of the rectangles, by their last cores
    for x, y in sorted(cores):
        starts[x, y] = starts.pop((x - 1, y), (x, y))
    for x, y in sorted(starts):
        if (x, y - 1) in starts and starts[x, y - 1][0] == starts[x, y][0]:
            starts[x, y] = starts.pop((x, y - 1))
    return CoreRangeSet({CoreRange(start, end) for end, start in starts.items()})


def _around(whole: CoreRange, hole: CoreRange) -> list[CoreRange]:
    """What is left of a rectangle: the columns to the hole's left and right, then the cores above and below it."""
    (left, top), (right, bottom) = whole.start._xy, whole.end._xy
    x0, y0, x1, y1 = max(left, hole.start.x), max(top, hole.start.y), min(right, hole.end.x), min(bottom, hole.end.y)
    if x0 > x1 or y0 > y1:
        return [whole]
    sides = (left, top, x0 - 1, bottom), (x1 + 1, top, right, bottom), (x0, top, x1, y0 - 1), (x0, y1 + 1, x1, bottom)
    return [CoreRange((a, b), (c, d)) for a, b, c, d in sides if a <= c and b <= d]


def cores_of(cores: CoreRangeSet) -> frozenset[tuple[int, int]]:
    """Every (x, y) in the set."""
    return cores._cores


def rectangle(columns: int, rows: int, start: tuple[int, int] = (0, 0)) -> CoreRangeSet:
    return CoreRangeSet([CoreRange(start, (start[0] + columns - 1, start[1] + rows - 1))])


def num_cores_to_corerangeset(
    target_num_cores: int, grid_size: CoreCoord | tuple[int, int], row_wise: bool = False
) -> CoreRangeSet:
    """The first cores of a grid, counted column by column, or row by row if `row_wise`."""
    count, grid = integer("target_num_cores", target_num_cores, low=1), core_coord("grid_size", grid_size)
    if count > grid.x * grid.y:
        raise Refusal(f"target_num_cores is {count}, but a grid of {grid.x}x{grid.y} has only {grid.x * grid.y} cores")
    length = grid.x if flag("row_wise", row_wise) else grid.y
    lines, rest = divmod(count, length)
    corners = [((0, 0), (length - 1, lines - 1))] * (lines > 0) + [((0, lines), (rest - 1, lines))] * (rest > 0)
    return CoreRangeSet([CoreRange(a, b) if row_wise else CoreRange(a[::-1], b[::-1]) for a, b in corners])
