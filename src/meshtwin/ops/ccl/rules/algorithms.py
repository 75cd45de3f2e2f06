"""Which algorithm TTNN takes for a collective, what it puts on the links, and what of that no recording fixes."""

from __future__ import annotations

import math
from typing import NamedTuple

from meshtwin.ops.ccl.rules.ccl_args import Route
from meshtwin.ops.ccl.rules.orders import Order
from meshtwin.ops.ccl.rules.verdicts import Transfer
from meshtwin.spec import TILE_SIZE, DataType, Layout, TensorSpec
from meshtwin.spec.dtypes import BLOCK_FLOATS, TILE_BYTES, ceil_div, tiles

_MOST_DIRECT_BYTES = 512 * 1024
_MOST_RECORDED_BYTES = 32 * 1024  # of those that went directly
RECORDED_RING = 8
_USUAL_WORKERS = 2  # per link, in Tenstorrent's models
BOTH_AXES = "a sum over both axes of a mesh; sum along each with cluster_axis"


class Asked(NamedTuple):
    """What the caller of a reduce-scatter has said that bears on its algorithm."""

    is_async: bool
    tuned: bool  # with any argument that the direct algorithm could not honour
    fp32_dest: bool
    links: int | None
    workers_per_link: int | None


class Algorithm(NamedTuple):
    order: Order
    dtype: DataType  # in which slices and partial sums travel
    fp32_dest: bool
    workers: int  # that share out the tiles; 0 where that changes no value
    link_bytes: int  # on the busiest link, in one direction
    guesses: list[str]
    forward: tuple[bytes, ...] = ()  # in the place of `workers`: for each slice, which tiles go round forward


def scatter_algorithm(x: TensorSpec, plan: Transfer, asked: Asked) -> Algorithm:
    route, fp32_dest = plan.route, asked.fp32_dest or x.dtype is DataType.FLOAT32
    dtype = DataType.BFLOAT16 if x.dtype in BLOCK_FLOATS and not plan.whole_tiles else x.dtype
    order, guesses = _ring_order(x, plan, asked) if route.ring else (Order.LINE, [])
    if not plan.whole_tiles:
        guesses += unrecorded_input(x)
        if asked.is_async and x.layout is Layout.TILE:
            guesses.append("slices that are not whole tiles")
    workers = route.links * (asked.workers_per_link or _USUAL_WORKERS) if order is Order.ROUND else 0
    if workers and (asked.links is None or asked.workers_per_link is None):
        guesses.append(
            "dim 0 on a ring, where links and workers set the order, without num_links and num_workers_per_link"
        )
    if workers and fp32_dest:
        guesses.append("dim 0 on a ring, with the 32-bit register")
    # On a ring, each direction carries half. A slice that goes directly crosses every link on its way.
    halves = route.size**2 // 4 if order is Order.DIRECT else (route.size - 1) * (1 if route.ring else 2)
    link_bytes = ceil_div(halves * _bytes(plan.output.replace(dtype=dtype)), 2 * route.links)
    return Algorithm(order, dtype, fp32_dest, workers, link_bytes, guesses)


def _ring_order(x: TensorSpec, plan: Transfer, asked: Asked) -> tuple[Order, list[str]]:
    size, rank = plan.route.size, len(x.shape)
    guesses = [] if size == RECORDED_RING else [f"a ring of {size} devices"]
    if plan.whole_tiles and not (asked.is_async or asked.tuned):
        if is_small(x):
            if _bytes(x) > _MOST_RECORDED_BYTES:
                guesses.append(
                    f"over {_MOST_RECORDED_BYTES // 1024} KiB, at which slices are taken to go directly still"
                )
            return Order.DIRECT, guesses
        guesses.append(f"over {_MOST_DIRECT_BYTES // 1024} KiB, from which slices are taken to go round the ring")
    if size % 2:
        return Order.LINE, guesses
    if rank != 4 and plan.dim < rank - 2:
        guesses.append(f"a batch dim of a tensor of rank {rank} on a ring")
    return Order.ROUND if (rank, plan.dim) == (4, 0) else Order.RING, guesses


def is_small(x: TensorSpec) -> bool:
    """Enough so for its slices to go directly to their owners."""
    return _bytes(x) <= _MOST_DIRECT_BYTES


def reduced_dim(x: TensorSpec, size: int) -> tuple[int | None, list[str]]:
    """The dim along which an all-reduce scatters, or None if every device sums all the copies; and the guesses."""
    matrix = len(x.shape) - 2
    dims = [dim for dim, each in enumerate(x.shape) if (each if dim < matrix else tiles(each)) % size == 0]
    if not dims or x.layout is not Layout.TILE:
        return None, unrecorded_input(x)
    if dims[-1] >= matrix and x.shape[dims[-1]] % TILE_SIZE:
        return None, [f"tile padding in dim {dims[-1]}, whose tiles would split evenly"]
    return dims[-1], []


def unrecorded_input(x: TensorSpec) -> list[str]:
    """For the algorithms that convert their input."""
    if x.layout is not Layout.TILE:
        return ["a row-major input"]
    return ["bfloat4_b, summed as bfloat16"] if x.dtype is DataType.BFLOAT4_B else []


def direct_link_bytes(piece: TensorSpec, route: Route) -> int:
    """On the busiest link, in one direction, if each device sends each other one such a piece."""
    return ceil_div(route.size**2 // 4 * _bytes(piece), (1 + route.ring) * route.links)


def gather_link_bytes(x: TensorSpec, route: Route) -> int:
    """On the busiest link, in one direction."""
    hops = route.size // 2 if route.ring else route.size - 1
    return ceil_div(hops * _bytes(x), route.links)


def _bytes(spec: TensorSpec) -> int:
    return math.prod(spec.padded_shape) * TILE_BYTES[spec.dtype] // TILE_SIZE**2
