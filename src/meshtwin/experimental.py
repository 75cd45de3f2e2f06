"""The asynchronous collectives, where TTNN keeps them."""

from typing import TYPE_CHECKING, NoReturn

from meshtwin.ops.collectives.fused import all_gather_matmul_async
from meshtwin.ops.collectives.gather import all_gather_async
from meshtwin.ops.collectives.scatter import reduce_scatter_minimal_async
from meshtwin.ops.missing import missing as _missing

__all__ = ["all_gather_async", "all_gather_matmul_async", "reduce_scatter_minimal_async"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> NoReturn:
        raise _missing("ttnn.experimental", name, [*(f"experimental.{each}" for each in __all__), "all_reduce"])
