"""Which pages of the KV cache hold each user's sequence, and the ops that move keys and values between pages."""

from __future__ import annotations

from collections.abc import Sequence

from meshtwin.nn.chip import TILE
from meshtwin.nn.lazy_weight import round_up
from meshtwin.nn.sharding import cast, integers
from meshtwin.nn.target import ttnn

PAGE = TILE  # positions in a page of the cache
_LARGEST_DECODE_BLOCK = 256  # which TTNN reads whole, so a user's pages fill a number of them


def cache_pages(users: int, context: int) -> int:
    return users * round_up(context, _LARGEST_DECODE_BLOCK) // PAGE


class PageTable:
    """A row of pages for each user. Users who continue one sequence share its pages, until they write to them.

    Column c takes only the `users` pages from c * users on, so a column in which two users share has one to spare.
    """

    def __init__(self, mesh: ttnn.MeshDevice, users: int, context: int) -> None:
        self.count = cache_pages(users, context)
        self.rows = [list(range(user, self.count, users)) for user in range(users)]
        self.tensor = integers(self.rows, ttnn.int32, mesh)
        self._may_share = self._outdated = False

    def share(self, parents: Sequence[int]) -> None:
        """User i gets the pages that user parents[i] has."""
        self._may_share = self._outdated = True
        self.rows = [list(self.rows[parent]) for parent in parents]

    def spare(self, user: int, column: int) -> int | None:
        """A page that nobody has, if the user shares this one."""
        if not self._may_share:
            return None
        taken, users = [row[column] for row in self.rows], len(self.rows)
        if taken.count(taken[user]) == 1:
            return None
        return min(set(range(column * users, (column + 1) * users)).difference(taken))

    def assign(self, user: int, column: int, page: int) -> None:
        self._outdated = True
        self.rows[user][column] = page

    def to_overwrite(self, user: int, start: int, end: int) -> list[int]:
        """The user's pages from position `start` on. Those before position `end` are then theirs alone."""
        for column in range(start // PAGE, round_up(end, PAGE) // PAGE):
            if (page := self.spare(user, column)) is not None:
                self.assign(user, column, page)
        return self.rows[user][start // PAGE :]

    def upload(self) -> None:
        """Bring `tensor` up to date."""
        if self._outdated:
            ttnn.copy_host_to_device_tensor(integers(self.rows, ttnn.int32), self.tensor)
            self._outdated = False


def copy_page(caches: Sequence[ttnn.Tensor], source: int, target: int, mesh: ttnn.MeshDevice) -> None:
    pages = integers([[target]], ttnn.int32, mesh)
    for cache in caches:
        page = ttnn.slice(cache, [source, 0, 0, 0], [source + 1, *list(cache.shape)[1:]])
        ttnn.experimental.paged_fill_cache(cache, page, pages, batch_idx=0)


def copy_positions(
    caches: Sequence[ttnn.Tensor], sources: Sequence[tuple[int, int]], targets: Sequence[int], mesh: ttnn.MeshDevice
) -> None:
    """Fill the pages `targets` from `sources`, each a page and a place in it.

    No value changes, because a block float shares its exponent only within a position.
    """
    pages, sources = integers([list(targets)], ttnn.int32, mesh), [*sources, *[sources[-1]] * (-len(sources) % PAGE)]
    for cache in caches:
        count, heads, _, width = cache.shape
        rows = [[(page * heads + head) * PAGE + place for page, place in sources] for head in range(heads)]
        table = ttnn.reshape(cast(cache, ttnn.bfloat16), [1, 1, count * heads * PAGE, width])
        table = ttnn.to_layout(table, ttnn.ROW_MAJOR_LAYOUT)
        picked = ttnn.embedding(integers(rows, ttnn.uint32, mesh), table, layout=ttnn.TILE_LAYOUT)
        ttnn.experimental.paged_fill_cache(cache, cast(ttnn.unsqueeze_to_4D(picked), cache.dtype), pages, batch_idx=0)
