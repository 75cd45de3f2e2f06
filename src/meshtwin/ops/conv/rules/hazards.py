"""Convolutions that TTNN accepts and gets wrong. Here they give what was meant, with a warning."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache

from meshtwin.ops.conv.rules.buffers import partial_dtype
from meshtwin.ops.conv.rules.route import Route
from meshtwin.rules.memory import BLOCK, HEIGHT
from meshtwin.spec import TILE_SIZE, Layout
from meshtwin.spec.dtypes import BLOCK_FLOATS


@lru_cache(maxsize=4096)
def hazards_of(route: Route, spreads_rows: bool) -> list[str]:
    """With `spreads_rows`, the chip itself cuts an input of rows into shards."""
    hazards = [f"{each}. The result here is what the call means" for each in _wrong(route, spreads_rows)]
    if route.blocking.is_depthwise and (activation := route.problem.config.activation) is not None:
        hazards.append(f"a depthwise line without a bias ignores {activation}, here as on TTNN; apply it afterwards")
    return hazards


def _wrong(route: Route, spreads_rows: bool) -> Iterator[str]:
    problem, blocking, config = route.problem, route.blocking, route.problem.config
    window, scheme = problem.window, blocking.cores.scheme
    is_sized_for_l1 = blocking.accumulates_in_l1(blocking.blocks * blocking.result_cores.across)
    has_other_format = partial_dtype(problem, in_l1=True) is not problem.dtype
    if scheme is BLOCK and is_sized_for_l1 != blocking.accumulates_in_l1() and has_other_format:
        yield (
            f"with BLOCK_SHARDED, packer_l1_acc, a result of {problem.dtype} and only {blocking.blocks} blocks, "
            "TTNN reads its partial sums in the wrong format and returns garbage; turn packer_l1_acc off"
        )
    if config.enable_activation_reuse and scheme is HEIGHT and window.output[1] < TILE_SIZE:
        yield (
            f"with enable_activation_reuse and output rows of {window.output[1]} pixels, which is less than a tile, "
            "TTNN can return wrong rows; leave it out"
        )
    if spreads_rows and problem.dtype in BLOCK_FLOATS and route.image.shape[-1] % blocking.channels:
        yield (
            f"TTNN fills {route.image.shape[-1]} channels up with whatever L1 held, which spoils the shared exponents "
            f"of a result in {problem.dtype}; pad the channels to a multiple of 32, or ask for bfloat16"
        )
    if problem.is_depthwise_line:
        faults = {
            "config_tensors_in_dram": config.config_tensors_in_dram,
            "a dilation": window.dilation[1] > 1 and window.kernel[1] > 1,
            "a row-major result": route.result.layout is Layout.ROW_MAJOR and not route.strip_bytes,
            "another shard_layout than HEIGHT_SHARDED": scheme is not HEIGHT,
        }
        for what in filter(faults.get, faults):
            yield f"TTNN's kernel for a depthwise line gives wrong values with {what}; do without it, or add a bias"
