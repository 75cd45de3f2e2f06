"""argmax, topk and sort. They only compare, so PyTorch does that, on whichever device the back end has."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from meshtwin.backends.formats import Format, Geometry
from meshtwin.backends.protocol import Backend
from meshtwin.fabric import Fabric
from meshtwin.ops._define import arguments, dense
from meshtwin.ops._define.computed import computed
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops._define.programmed import converter
from meshtwin.programs.kernel import pack
from meshtwin.rules.destination import check_destination
from meshtwin.rules.dims import dim_of
from meshtwin.rules.reductions import argmax_spec, check_dtype, topk_specs
from meshtwin.runtime.calls import Call, Operand, Output, common_devices, destination, on_mesh, spec_of
from meshtwin.runtime.guesses import admit
from meshtwin.runtime.store import Store, jobs
from meshtwin.spec import CoreRangeSet, DataType, Layout, MemoryConfig, Refusal
from meshtwin.spec.value import flag, integer, items, optional

_DISTINCT = Like(dtype=DataType.FLOAT32)


@op(
    example(_DISTINCT, -1),
    example(_DISTINCT, 1, True),
    example(_DISTINCT._replace(layout=Layout.ROW_MAJOR)),
    ideal=torch.argmax,
    verified="reductions",
)
def argmax(
    input_tensor: Operand,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    sub_core_grids: CoreRangeSet | None = None,
    memory_config: MemoryConfig | None = None,
    output_tensor: Operand | None = None,
    enable_secondary_dm: bool | None = None,
) -> Call:
    """The first index of the largest value, as row-major uint32. NaN is largest."""
    x = on_mesh("input_tensor", input_tensor)
    arguments.output_options(None, memory_config, sub_core_grids)
    optional("enable_secondary_dm", enable_secondary_dm, bool)
    into = destination("output_tensor", output_tensor, x, x.devices)
    spec, dims = argmax_spec(x.spec, dim, flag("keepdim", keepdim), memory_config, into)

    def work(backend: Backend, _: Fabric, sources: Sequence[Store], targets: Sequence[Store]) -> None:
        slots, size, table = jobs(x.devices, sources[0].slots)
        values = dense.values(backend, sources[0].data, x.format, x.shape or (1,), table[:, 0])
        values = values ^ -(2**31) if x.dtype is DataType.UINT32 else values
        indices = values.flatten(dims[0] + 1, dims[-1] + 1).argmax(dims[0] + 1)
        dense.fill(backend, targets[0].claim(backend, slots, size), Format.INTEGER, indices.int())

    return Call("argmax", [x], [Output(spec, x.topology, output_tensor)], x.devices, work)


@op(
    example(_DISTINCT),
    example(_DISTINCT, 5, 1, False),
    ideal=lambda x, k=32, dim=-1, largest=True, sorted=True, stable=False: list(torch.topk(x, k, dim, largest)),
    verified="reductions",
)
def topk(
    input_tensor: Operand,
    k: int = 32,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
    *,
    memory_config: MemoryConfig | None = None,
    sub_core_grids: CoreRangeSet | None = None,
    indices_tensor: Operand | None = None,
    output_tensor: Sequence[Operand] | None = None,
    stable: bool = False,
) -> Call:
    """[values, indices]. Equal values come in the order of their indices; on the chip, only if `stable`."""
    x = on_mesh("input_tensor", input_tensor)
    arguments.output_options(None, memory_config, sub_core_grids)
    largest, stable = flag("largest", largest), flag("stable", stable)
    flag("sorted", sorted)
    k, dim, shape = integer("k", k), dim_of("dim", dim, x.shape or (1,)), x.shape or (1,)
    reads = [x] if indices_tensor is None else [x, on_mesh("indices_tensor", indices_tensor)]
    if stable and indices_tensor is not None:
        raise Refusal("stable is True, but equal values have no order by an indices_tensor; leave one of the two out")
    devices, into = (
        common_devices(*reads),
        (None, None) if output_tensor is None else items("output_tensor", output_tensor),
    )
    if len(into) != 2:
        raise TypeError(f"output_tensor has {len(into)} tensors; give (values, indices)")
    given = [destination("output_tensor", each, x, devices) for each in into]
    specs = topk_specs(x.spec, k, dim, memory_config, spec_of(indices_tensor), given)
    exact = Format.BF16 if x.format.block_bits else x.format
    repack = converter(specs[0].shape, exact, x.format, lambda values: pack(values, x.format))

    def work(backend: Backend, _: Fabric, sources: Sequence[Store], targets: Sequence[Store]) -> None:
        slots, size, table = jobs(devices, *(each.slots for each in sources))
        values = dense.values(backend, sources[0].data, x.format, shape, table[:, 0]).movedim(dim + 1, -1)
        indices, tied = ranked(values, k, largest)
        if not stable and tied:
            admit("topk", ["the order of equal values, without stable=True"])
        chosen = values.gather(-1, indices).movedim(-1, dim + 1)
        if len(sources) > 1:
            names = dense.values(backend, sources[1].data, Format.INTEGER, shape, table[:, 1])
            indices = names.movedim(dim + 1, -1).gather(-1, indices)
        unpacked = dense.fill(backend, backend.empty(size, Geometry.of(specs[0].shape, exact)), exact, chosen)
        repack(backend, unpacked, targets[0].claim(backend, slots, size))
        dense.fill(backend, targets[1].claim(backend, slots, size), Format.INTEGER, indices.movedim(-1, dim + 1).int())

    outputs = [Output(spec, x.topology, each) for spec, each in zip(specs, into, strict=True)]
    return Call("topk", reads, outputs, devices, work, apart=[(into[0], into[1])] if None not in into else ())


@op(
    example(_DISTINCT),
    example(Like(dtype=DataType.BFLOAT16), 1, True, True),
    ideal=lambda x, dim=-1, descending=False, stable=True: list(x.sort(dim=dim, descending=descending, stable=True)),
    verified=None,
)
def sort(
    input_tensor: Operand,
    dim: int = -1,
    descending: bool = False,
    stable: bool = False,
    *,
    memory_config: MemoryConfig | None = None,
    out: Sequence[Operand] | None = None,
) -> Call:
    """[values, indices], in `topk`'s order."""
    x, descending, stable = (
        on_mesh("input_tensor", input_tensor),
        flag("descending", descending),
        flag("stable", stable),
    )
    arguments.output_options(None, memory_config)
    check_dtype("sort", x.spec, (DataType.BFLOAT16, DataType.FLOAT32, DataType.UINT16))
    dim = dim_of("dim", dim, x.shape or (1,))
    size, spec = (x.shape or (1,))[dim], x.spec.replace(memory_config=memory_config or x.memory_config)
    narrow = size < 2**16 - 1 and x.dtype is DataType.BFLOAT16
    specs = [spec, spec.replace(dtype=DataType.UINT16 if narrow else DataType.UINT32)]
    into = (None, None) if out is None else items("out", out)
    if len(into) != 2:
        raise TypeError(f"out has {len(into)} tensors; give (values, indices)")
    for number, each in enumerate(into):
        if (given := destination("out", each, x, x.devices)) is not None:
            dtype = DataType.UINT32 if number and given.dtype is DataType.UINT32 else specs[number].dtype
            specs[number] = spec.replace(dtype=dtype, memory_config=given.memory_config)
            check_destination("out", given, specs[number])

    def order(_: Backend, values: torch.Tensor) -> list[torch.Tensor]:
        indices, tied = ranked(values.movedim(dim + 1, -1), size, descending)
        if tied and not stable:
            admit("sort", ["the order of equal values, without stable=True"])
        indices = indices.movedim(-1, dim + 1)
        return [values.gather(dim + 1, indices), indices]

    apart = [(into[0], into[1])] if None not in into else ()
    return computed("sort", [x], list(zip(specs, into, strict=True)), order, apart=apart)


def ranked(values: torch.Tensor, k: int, largest: bool) -> tuple[torch.Tensor, bool]:
    """The indices of the first k along the last dim, by the vector unit's order, and whether a tie decided any."""
    bits, size = values.float().view(torch.int32), values.shape[-1]
    order = (bits ^ (bits >> 31 & 0x7FFFFFFF)).long()
    keys = (-order if largest else order) * 2**31 + torch.arange(size, device=values.device)
    first = keys.topk(min(k + 1, size), largest=False)
    ranks = first.values >> 31
    return first.indices[..., :k], bool((ranks[..., 1:] == ranks[..., :-1]).any())
