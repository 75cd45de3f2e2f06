"""The reverse of a gather, which needs no link."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from meshtwin.backends.program import Affine
from meshtwin.backends.protocol import Backend
from meshtwin.fabric import Fabric
from meshtwin.ops._define import arguments
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.programs.lowering import Write, lower
from meshtwin.programs.values import Array, Stored
from meshtwin.rules.dims import dim_of
from meshtwin.runtime.calls import Alias, Call, Operand, Output, on_mesh
from meshtwin.runtime.repeatable import repeatable
from meshtwin.runtime.store import Store, jobs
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
    verified=None,
)
def mesh_partition(
    input_tensor: Operand, dim: int, cluster_axis: int | None = None, *, memory_config: MemoryConfig | None = None
) -> Call | Alias:
    """The n-th device along the axis, or of the mesh, keeps the n-th equal slice of its own part."""
    x = on_mesh("input_tensor", input_tensor)
    arguments.output_options(None, memory_config)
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
    source, target = Stored(Array(x.shape, x.format, 0, Affine(0))), Stored(Array(spec.shape, x.format, 1, Affine(1)))
    programs = [lower([Write(target, source.window(dim, place * size, size))], 2) for place in range(count)]

    @repeatable
    def work(backend: Backend, _: Fabric, sources: Sequence[Store], targets: Sequence[Store]) -> None:
        slots, size, table = jobs(x.devices, sources[0].slots, places)
        arrays = sources[0].data, targets[0].claim(backend, slots, size)
        for place in np.unique(table[:, 1]):
            (own,) = np.nonzero(table[:, 1] == place)
            backend.run(programs[place], arrays, np.stack([table[own, 0], own], 1, dtype=np.int32))

    return Call("mesh_partition", [x], [Output(spec, x.topology)], x.devices, work)
