"""The reverse of a gather, which needs no link."""

from __future__ import annotations

import torch

from meshtwin.ops._define.builder import Builder, call_of
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.ccl.neighbours import by_device, slice_at
from meshtwin.ops.data_movement.rules.costs import whole_tiles
from meshtwin.programs.lowering import Write
from meshtwin.rules.dims import dim_of
from meshtwin.runtime.calls import Alias, Call
from meshtwin.runtime.operands import Operand
from meshtwin.spec import TILE_SIZE, Layout, MemoryConfig, Refusal
from meshtwin.spec.value import integer


def _ideal(parts: torch.Tensor, dim: int) -> torch.Tensor:
    return torch.stack([each.chunk(len(parts), dim)[device] for device, each in enumerate(parts)])


@op(
    example(Like((2, 33, 128)), -1),
    example(Like((8, 33, 70)), 0, 1),
    example(Like((2, 12, 64), layout=Layout.ROW_MAJOR), 1),
    ideal=_ideal,
    across_devices=True,
    verified="experts_mesh",
)
def mesh_partition(
    input_tensor: Operand, dim: int, cluster_axis: int | None = None, *, memory_config: MemoryConfig | None = None
) -> Call | Alias:
    """The n-th device along the axis, or of the mesh, keeps the n-th equal slice of its own part."""
    x = input_tensor
    dim, (rows, columns) = dim_of("dim", dim, x.shape), x.mesh_spec.shape
    axis = None if cluster_axis is None else integer("cluster_axis", cluster_axis, high=1)
    places = tuple(each if axis is None else divmod(each, columns)[axis] for each in range(rows * columns))
    if (count := places[-1] + 1) == 1:
        return Alias(x)
    unit = TILE_SIZE if x.layout is Layout.TILE and dim >= len(x.shape) - 2 else 1
    if x.shape[dim] % (count * unit):
        raise Refusal(
            f"dim {dim} of {x.spec} does not split into {count} equal slices{' of whole tiles' * (unit > 1)}; "
            f"pad it to a multiple of {count * unit}"
        )
    size = x.shape[dim] // count
    spec = x.spec.replace(
        shape=[*x.shape[:dim], size, *x.shape[dim + 1 :]], memory_config=memory_config or x.memory_config
    )
    builder = Builder.of([x], spec)
    builder.run(Write(builder.results[0], slice_at(builder.inputs[0], dim, size, by_device(builder, places))))
    return call_of("mesh_partition", [x], [spec], builder.launches, topologies=[x.topology], cost=whole_tiles)
