"""slice_reshard_async, which trims a tensor that is split over a line of devices, and splits it evenly again."""

from __future__ import annotations

import math

import torch

from meshtwin.ops._define.builder import Builder
from meshtwin.ops._define.declaration import Like, Semaphores, example, op
from meshtwin.ops.ccl.call import copying, route_of
from meshtwin.ops.ccl.neighbours import from_line, place_in_line
from meshtwin.ops.ccl.rules.algorithms import gather_link_bytes
from meshtwin.ops.ccl.rules.ccl_args import CclArgs
from meshtwin.ops.ccl.rules.verdicts import check_interleaved_rows
from meshtwin.programs.lowering import Write
from meshtwin.programs.values import constant, indexed
from meshtwin.rules.memory import check_placeable
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand, Semaphore
from meshtwin.spec import DataType, Layout, MemoryConfig, Refusal, Topology
from meshtwin.spec.value import integer

_NAME = "slice_reshard_async"
_FRAMES = Like((6, 2, 3, 40), dtype=DataType.BFLOAT16, layout=Layout.ROW_MAJOR)
_RANK = "a tensor that does not have 4 dims"
_FAR = "a slice that moves further than between neighbours, for which the chip may hang"


def _ideal(parts: torch.Tensor, dim: int, offset: int, size: int) -> torch.Tensor:
    kept = parts.flatten(0, 1)[offset : offset + size]
    return torch.cat([kept, kept.new_zeros(size - len(kept), *kept.shape[1:])]).unflatten(0, (len(parts), -1))


@op(
    example(_FRAMES, 0, 2, 20, 1, Semaphores(), Semaphores()),
    example(_FRAMES, 0, 1, 28, 1, Semaphores(), Semaphores()),
    ideal=_ideal,
    verified=None,
    within="experimental",
    across_devices=True,
    guesses=[_RANK, _FAR],
)
def slice_reshard_async(
    input_tensor: Operand,
    dim: int,
    output_dim_offset: int,
    output_dim_shape: int,
    cluster_axis: int,
    final_semaphore: Semaphore,
    barrier_semaphore: Semaphore,
    *,
    num_links: int | None = 1,
    memory_config: MemoryConfig | None = None,
    topology: Topology | None = Topology.Linear,
) -> Call:
    """Of a line's row-major parts, joined along `dim`, which must be 0, shares out `output_dim_shape` slices from
    `output_dim_offset` on. Those past the end are zeros. The search for races does not follow its semaphores."""
    x = input_tensor
    check_interleaved_rows(_NAME, x.spec)
    if dim != 0 or len(x.shape) < 3:
        raise Refusal(f"dim is {dim}, and input_tensor is {list(x.shape)}; give 4 dims, and permute the split one to 0")
    route = route_of(x, CclArgs(cluster_axis, Topology.Linear, 1 if num_links is None else num_links))
    had, (size, spare) = x.shape[0], divmod(integer("output_dim_shape", output_dim_shape), route.size)
    if spare:
        raise Refusal(f"output_dim_shape is {output_dim_shape}; make it a multiple of the line's {route.size} devices")
    total = had * route.size
    offset = min(integer("output_dim_offset", output_dim_offset), total)
    spec = x.spec.replace(shape=[size, *x.shape[1:]], memory_config=memory_config or x.memory_config)
    check_placeable(spec, x.mesh_spec.machine, "memory_config")

    builder = Builder.of([x], spec)
    parts = from_line(builder, _NAME, builder.inputs[0], route.lines, x)
    whole = builder.scratch((max(total, offset + output_dim_shape), *x.shape[1:]), parts[0].array.format)
    writes = [Write(whole.window(0, number * had, had), each) for number, each in enumerate(parts)]
    if (beyond := whole.shape[0] - total) > 0:
        writes.append(Write(whole.window(0, total, beyond), constant(0).expand((beyond, *x.shape[1:]))))
    builder.run(*writes)
    start = place_in_line(builder, route.lines) * size + offset
    builder.run(Write(builder.results[0], indexed(whole.window(0, 0, size), start * math.prod(x.shape[1:-1]))))

    guesses = [_RANK] * (len(x.shape) != 4) + [_FAR] * (not _stays_near(had, size, offset, route.size))
    moved = min(had, max(abs(offset + place * (size - had)) for place in range(1, route.size)))
    sent = gather_link_bytes(x.spec, route._replace(size=2)) * moved // max(had, 1)
    return copying(_NAME, [x], [spec], builder, route, sent, guesses=guesses)


def _stays_near(had: int, size: int, offset: int, devices: int) -> bool:
    """Whether each device keeps some of its own slices, and its neighbours send just the others."""
    for place in range(devices):
        start, end, own_end = offset + place * size, offset + (place + 1) * size, (place + 1) * had
        if not (own_end - 2 * had <= start < own_end and own_end - had < end):
            return False
        # A sender takes the result to end at its length, whatever the offset.
        if place < devices - 1 and (end > own_end + had or min(end, own_end) >= size * devices):
            return False
    return True
