"""Which rank owns which device."""

from functools import cache


@cache
def owners(rows: int, columns: int, ranks: int) -> tuple[int, ...]:
    """The rank of each device, in mesh order. Ranks beyond the number of devices own none.

    Whatever the mesh's shape, a tensor-parallel MLP moves about five times as much along a row (three collectives of
    the hidden size) as along a column (two of the model size). So rows stay whole until ranks outnumber them. Every
    rank's devices are consecutive, so a chain of partial sums enters and leaves a rank once.
    """
    ranks = min(ranks, rows * columns)
    if ranks <= rows:
        return tuple(row * ranks // rows for row in range(rows) for _ in range(columns))
    result: list[int] = []
    for row in range(rows):
        first, end = row * ranks // rows, (row + 1) * ranks // rows
        result += (first + column * (end - first) // columns for column in range(columns))
    return tuple(result)
