"""neighbor_pad_async, which gives each part of an image the border that a convolution needs of the parts beside it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from meshtwin.ops._define.builder import Builder
from meshtwin.ops._define.declaration import Like, Semaphores, example, op
from meshtwin.ops.ccl.call import copying, route_of
from meshtwin.ops.ccl.neighbours import from_line, place_in_line
from meshtwin.ops.ccl.rules.algorithms import gather_link_bytes
from meshtwin.ops.ccl.rules.ccl_args import CclArgs, Route
from meshtwin.ops.ccl.rules.verdicts import check_interleaved_rows
from meshtwin.programs.lowering import Write
from meshtwin.programs.values import Stored, Value, constant, equal, less, select
from meshtwin.rules.destination import check_destination
from meshtwin.rules.memory import check_placeable
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand, Semaphore, destination
from meshtwin.spec import DataType, Layout, MemoryConfig, MeshShape, Refusal, Topology
from meshtwin.spec.value import integer

_NAME = "neighbor_pad_async"
_VIDEO = Like((1, 2, 3, 5, 40), dtype=DataType.BFLOAT16, layout=Layout.ROW_MAJOR)
_MASKED = "logical_h, which is taken to leave the halos as they are"
_IRREGULAR = "two dims that are not the two before the last, or that share a cluster_axis"
_FRONT = "t_front_pad on a dim that follows one longer than 1"


class _Halo(NamedTuple):
    dim: int
    left: int
    right: int
    route: Route

    def around(self, shape: Sequence[int]) -> list[int]:
        return [size + (self.left + self.right) * (dim == self.dim) for dim, size in enumerate(shape)]


def _ideal(
    parts: torch.Tensor,
    dim: Sequence[int],
    padding_left: Sequence[int],
    padding_right: Sequence[int],
    padding_mode: str,
    cluster_axis: Sequence[int],
    logical_h: int = 0,
    t_front_pad: int = 0,
    mesh_shape: MeshShape | None = None,
) -> torch.Tensor:
    x = parts.unflatten(0, (mesh_shape[0] if mesh_shape else 1, -1))
    for along, left, right, axis in zip(dim, padding_left, padding_right, cluster_axis, strict=True):
        lines = x.movedim((axis, along + 2), (0, 1))
        count, size = lines.shape[:2]
        within = torch.arange(-left, size + right)
        at = torch.arange(count)[:, None] * size + within
        lines = lines.flatten(0, 1)[at.clamp(0, count * size - 1)]
        if padding_mode == "zeros":
            lines[(at < 0) | (at >= count * size)] = 0
        if logical_h and along == dim[0]:
            lines[(at >= logical_h) & (within >= 0) & (within < size)] = 0
        x = lines.movedim((0, 1), (axis, along + 2))
    x = x.flatten(0, 1)
    return torch.nn.functional.pad(x, [0, 0] * (x.dim() - 1 - dim[0]) + [t_front_pad, 0])


@op(
    example(_VIDEO, [2], [1], [2], "zeros", [1], Semaphores(1), Semaphores(1), t_front_pad=2),
    example(_VIDEO, [0], [1], [0], "replicate", [1], Semaphores(1), Semaphores(1)),
    ideal=_ideal,
    verified=None,
    within="experimental",
    across_devices=True,
    guesses=["`logical_h`", _IRREGULAR, "`t_front_pad` on a dim that follows one longer than 1"],
)
def neighbor_pad_async(
    input_tensor: Operand,
    dim: Sequence[int],
    padding_left: Sequence[int],
    padding_right: Sequence[int],
    padding_mode: str,
    cluster_axis: Sequence[int],
    neighbor_semaphore: Sequence[Semaphore],
    barrier_semaphore: Sequence[Semaphore],
    *,
    num_links: Sequence[int] | None = None,
    memory_config: MemoryConfig | None = None,
    topology: Topology | None = Topology.Linear,
    persistent_output_buffer: Operand | None = None,
    logical_h: int = 0,
    t_front_pad: int = 0,
) -> Call:
    """Pads one or two dims of row-major parts with the edges of the neighbours along each `cluster_axis`. At the ends
    of a line, even of a ring, `padding_mode` gives "zeros" or "replicate". `logical_h` clears each part's own slices
    from that place in the whole first dim on, and `t_front_pad` puts zeros at the start of the dim before it. The
    search for races does not follow its semaphores."""
    x, into = input_tensor, persistent_output_buffer
    check_interleaved_rows(_NAME, x.spec)
    if padding_mode not in ("zeros", "replicate"):
        raise Refusal(f"padding_mode is {padding_mode!r}; use 'zeros' or 'replicate'")
    for name, given in (("neighbor_semaphore", neighbor_semaphore), ("barrier_semaphore", barrier_semaphore)):
        if not given:
            raise Refusal(f"{name} is empty; give a list with a global semaphore")
    halos = _halos(x, dim, padding_left, padding_right, cluster_axis, num_links)
    first, last, front = halos[0], halos[-1], integer("t_front_pad", t_front_pad)
    if front and (first.dim == 0 or x.shape[0] != 1):
        raise Refusal(
            f"t_front_pad is {front}, dim is {list(dim)} and input_tensor is {list(x.shape)}; it pads the dim before "
            "the first of dim, in a batch of 1. Use pad instead"
        )
    shape = list(x.shape)
    for halo in halos:
        shape = halo.around(shape)
    shape[first.dim - 1] += front
    spec = x.spec.replace(shape=shape, memory_config=memory_config or x.memory_config)
    check_placeable(spec, x.mesh_spec.machine, "memory_config")
    if (buffer := destination("persistent_output_buffer", into, x, x.devices)) is not None:
        check_destination("persistent_output_buffer", buffer, spec)

    builder, replicates = Builder.of([x], spec), padding_mode == "replicate"
    source, limit = builder.inputs[0], integer("logical_h", logical_h)
    if len(halos) == 2:  # The second exchange takes the first one's halos along, which fills the corners.
        halfway = builder.scratch(first.around(x.shape), source.array.format)
        builder.run(*_exchange(builder, x, source, halfway, first, replicates, limit))
        source, limit = halfway, 0
    place: Value = builder.results[0]
    writes = []
    if front:
        zeros, place = place.window(first.dim - 1, 0, front), place.window(first.dim - 1, front, x.shape[first.dim - 1])
        writes.append(Write(zeros, constant(0).expand(zeros.shape)))
    builder.run(*writes, *_exchange(builder, x, source, place, last, replicates, limit))

    rank = len(x.shape)
    doubts = {
        _MASKED: 0 < logical_h < x.shape[first.dim] * first.route.size,
        _IRREGULAR: len(halos) == 2 and (first.dim != rank - 3 or first.route.axis == last.route.axis),
        _FRONT: front and math.prod(x.shape[: first.dim - 1]) > 1,
    }
    whole = gather_link_bytes(x.spec, first.route._replace(size=2, ring=False))
    sent = max(whole * max(each.left, each.right) // max(x.shape[each.dim], 1) for each in halos)
    guesses = [text for text, applies in doubts.items() if applies]
    return copying(_NAME, [x], [spec], builder, first.route, sent, [into], guesses=guesses)


def _halos(
    x: Operand,
    dims: Sequence[int],
    lefts: Sequence[int],
    rights: Sequence[int],
    axes: Sequence[int],
    links: Sequence[int] | None,
) -> list[_Halo]:
    if len(dims) not in (1, 2) or list(dims) != sorted(set(dims)) or dims[0] < 0 or dims[-1] >= len(x.shape) - 1:
        raise Refusal(
            f"dim is {list(dims)}, and input_tensor is {list(x.shape)}; give one or two dims in rising order, "
            "counted from 0, and not the last"
        )
    for name, given in (("padding_left", lefts), ("padding_right", rights), ("cluster_axis", axes)):
        if len(given) != len(dims):
            raise Refusal(f"{name} is {list(given)}, but dim is {list(dims)}; give one number for each dim")
    halos = []
    for dim, left, right, axis, count in zip(dims, lefts, rights, axes, [*(links or ()), 1, 1], strict=False):
        if not 0 <= min(left, right) <= max(left, right) <= x.shape[dim]:
            raise Refusal(
                f"padding_left and padding_right are {left} and {right}, but a neighbour has {x.shape[dim]} slices "
                f"along dim {dim}; use 0 to {x.shape[dim]}"
            )
        halos.append(_Halo(dim, left, right, route_of(x, CclArgs(axis, Topology.Linear, count))))
    if (count := halos[0].route.links) > (shares := math.prod(x.shape[: dims[0]] or x.shape[1:-1])):
        raise Refusal(f"num_links asks for {count}, but {list(x.shape)} gives them {shares} to share; use fewer links")
    return halos


def _exchange(
    builder: Builder, beside: Operand, x: Stored, to: Value, halo: _Halo, replicates: bool, limit: int
) -> Iterator[Write]:
    dim, left, right, route = halo
    size, place = x.shape[dim], place_in_line(builder, route.lines)
    line = from_line(builder, _NAME, x, route.lines, beside, from_own=True)
    own = select(less(place * size + x.position(dim), limit), x, 0) if 0 < limit < size * route.size else x
    yield Write(to.window(dim, left, size), own)
    for start, count, theirs, end, edge in (
        (0, left, line[-1].window(dim, size - left, left), 0, 0),
        (left + size, right, line[1].window(dim, 0, right), route.size - 1, size - 1),
    ):
        if count:
            outside = x.window(dim, edge) if replicates else 0
            yield Write(to.window(dim, start, count), select(equal(place, end), outside, theirs))
