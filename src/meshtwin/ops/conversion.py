"""The same values in another dtype, layout or memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from meshtwin.backends.formats import format_of
from meshtwin.backends.protocol import Backend
from meshtwin.fabric import Fabric
from meshtwin.ops import arguments, dense
from meshtwin.ops.declaration import Like, example, op
from meshtwin.ops.programmed import programmed
from meshtwin.programs import conversions
from meshtwin.rules.destination import check_destination, requested, side_by_side
from meshtwin.rules.eltwise import elementwise_spec
from meshtwin.runtime.calls import Alias, Call, Operand, Output, destination, on_mesh, operand
from meshtwin.runtime.store import Store, jobs
from meshtwin.spec import (
    DRAM_MEMORY_CONFIG,
    L1_MEMORY_CONFIG,
    BufferType,
    CoreCoord,
    CoreRangeSet,
    DataType,
    Layout,
    MemoryConfig,
    Refusal,
    ShardOrientation,
    ShardSpec,
    TensorMemoryLayout,
    TensorSpec,
    WormholeComputeKernelConfig,
)
from meshtwin.spec.cores import core_coord, rectangle
from meshtwin.spec.dtypes import BLOCK_FLOATS, INTEGERS
from meshtwin.spec.tensor import storable
from meshtwin.spec.value import instance, optional

_X = Like()


def _unchanged(x: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return x


def copied(op: str, x: Operand, spec: TensorSpec, into: Operand | None = None) -> Call:
    """`x`'s bytes under another spec. They are shared until either side is written."""

    def work(backend: Backend, _: Fabric, sources: Sequence[Store], targets: Sequence[Store]) -> None:
        targets[0].assign(backend, sources[0], jobs(x.devices, sources[0].slots).of(0))

    return Call(op, [x], [Output(spec, x.labels, into)], x.devices, work)


def _on_host(op: str, x: Operand, spec: TensorSpec, pad_value: float = 0.0) -> Call:
    """`x` converted again, as `from_torch` would convert it."""

    def work(backend: Backend, _: Fabric, sources: Sequence[Store], targets: Sequence[Store]) -> None:
        slots, size, table = jobs(x.devices, sources[0].slots)
        values = dense.values(backend, sources[0].data, x.format, x.shape, table[:, 0])
        values = dense.storable_values(values.to(arguments.TORCH_INTEGERS.get(x.dtype, values.dtype)), spec.dtype)
        dense.fill(backend, targets[0].claim(backend, slots, size), format_of(spec.dtype), values, pad_value)

    return Call(op, [x], [Output(spec, x.labels)], x.devices, work)


@op(
    example(_X, DataType.BFLOAT8_B),
    example(Like(high=99), DataType.INT32),
    example(Like(low=0, high=999, dtype=DataType.UINT32), DataType.FLOAT32),
    ideal=lambda x, dtype: x.trunc() if dtype in INTEGERS else x,
    verified="formats, vector",
)
def typecast(
    input_tensor: Operand,
    *dtypes: DataType,
    dtype: DataType | None = None,
    input_dtype: DataType | None = None,
    output_dtype: DataType | None = None,
    memory_config: MemoryConfig | None = None,
    output_tensor: Operand | None = None,
    sub_core_grids: CoreRangeSet | None = None,
) -> Call:
    """`(input_tensor, dtype)` or `(input_tensor, input_dtype, output_dtype)`. On the host it rounds as `from_torch`."""
    x = operand("input_tensor", input_tensor)
    named = [each for each in (*dtypes, input_dtype, dtype, output_dtype) if each is not None]
    if not 1 <= len(named) <= 2:
        raise TypeError(f"typecast takes dtype, or input_dtype and output_dtype, but got {len(named)} dtypes")
    if len(named) == 2 and named[0] is not x.dtype:
        raise Refusal(f"input_dtype is {named[0]}, but input_tensor is {x.dtype}; give only the dtype to convert to")
    arguments.output_options(wanted := named[-1], memory_config, sub_core_grids)
    if x.on_host and output_tensor is None:
        return _on_host("typecast", x, x.spec.replace(dtype=wanted, memory_config=memory_config or x.memory_config))
    into = destination("output_tensor", output_tensor, on_mesh("input_tensor", x), x.devices)
    spec = elementwise_spec((x.spec,), wanted, memory_config, into)
    guesses = [f"from {x.dtype} to {wanted}"] if x.dtype in INTEGERS and wanted in BLOCK_FLOATS else []
    return programmed(
        "typecast",
        [x],
        spec,
        lambda value: conversions.typecast(value, x.dtype, wanted),
        output_tensor,
        guesses=guesses,
    )


@op(example(_X, L1_MEMORY_CONFIG, DataType.BFLOAT8_B), ideal=_unchanged, verified="formats")
def to_memory_config(
    tensor: Operand, memory_config: MemoryConfig, dtype: DataType | None = None, output_tensor: Operand | None = None
) -> Call | Alias:
    """As in TTNN, a tensor that is there already is returned as it is, whatever `dtype` says."""
    x = on_mesh("tensor", tensor)
    arguments.output_options(dtype, instance("memory_config", memory_config, MemoryConfig))
    if output_tensor is None and memory_config == x.memory_config:
        return _ignoring_dtype("to_memory_config", "memory config", x, dtype)
    return _move("to_memory_config", x, memory_config, dtype, "output_tensor", output_tensor)


def _move(
    op: str, x: Operand, memory: MemoryConfig, dtype: DataType | None, name: str = "", into: Operand | None = None
) -> Call:
    given = destination(name, into, x, x.devices)
    if given is not None and given.memory_config != memory:
        table = side_by_side([("memory_config", memory, given.memory_config)])
        raise Refusal(f"{name} contradicts memory_config:\n{table}\nPass the destination's own memory config.")
    spec = x.spec.replace(dtype=requested(name, given, dtype, memory)[0] or x.dtype, memory_config=memory)
    if given is not None:
        check_destination(name, given, spec)
    if spec.dtype is x.dtype:
        return copied(op, x, spec, into)
    _check_floats(op, x.dtype, spec.dtype)
    return programmed(op, [x], spec, lambda value: conversions.moved(value, x.format, format_of(spec.dtype)), into)


def _check_floats(op: str, source: DataType, target: DataType) -> None:
    if source is not target and not INTEGERS.isdisjoint((source, target)):
        raise NotImplementedError(f"{op} from {source} to {target} is not implemented; use typecast")


def _ignoring_dtype(op: str, what: str, x: Operand, dtype: DataType | None) -> Alias:
    message = (
        f"{op} ignores dtype={dtype}, as TTNN does, because the tensor has that {what} already. "
        f"It stays {x.dtype}; use typecast to convert it"
    )
    return Alias(x, hazards=[] if dtype in (None, x.dtype) else [message])


@op(example(_X, dtype=DataType.BFLOAT16), ideal=_unchanged, verified=None)
def clone(
    input: Operand,
    *,
    dtype: DataType | None = None,
    memory_config: MemoryConfig | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
) -> Call:
    x = on_mesh("input", input)
    arguments.output_options(dtype, memory_config)
    optional("compute_kernel_config", compute_kernel_config, WormholeComputeKernelConfig)
    return _move("clone", x, memory_config or x.memory_config, dtype)


@op(example(_X), ideal=_unchanged, verified=None)
def sharded_to_interleaved(
    input_tensor: Operand, memory_config: MemoryConfig | None = None, output_dtype: DataType | None = None
) -> Call | Alias:
    x = on_mesh("input_tensor", input_tensor)
    arguments.output_options(output_dtype, memory_config)
    if memory_config is not None and memory_config.is_sharded():
        raise Refusal(f"memory_config is {memory_config}; pass an interleaved one, or use to_memory_config")
    if not x.memory_config.is_sharded():
        return _ignoring_dtype("sharded_to_interleaved", "kind of memory", x, output_dtype)
    return _move("sharded_to_interleaved", x, memory_config or DRAM_MEMORY_CONFIG, output_dtype)


@op(
    example(_X, (4, 1), [32, 96], TensorMemoryLayout.HEIGHT_SHARDED, ShardOrientation.ROW_MAJOR),
    ideal=_unchanged,
    verified=None,
)
def interleaved_to_sharded(
    input_tensor: Operand, *given: Any, keep_l1_aligned: bool | None = False, **named: Any
) -> Call:
    """Takes `(sharded_memory_config, output_dtype=None, *, preallocated_output=None)`, or
    `(grid, shard_shape, shard_scheme, shard_orientation, output_dtype=None)`.
    """

    def from_config(
        sharded_memory_config: MemoryConfig,
        output_dtype: DataType | None = None,
        *,
        preallocated_output: Operand | None = None,
    ) -> Call:
        memory = instance("sharded_memory_config", sharded_memory_config, MemoryConfig)
        arguments.output_options(output_dtype, None)
        on_mesh("input_tensor", input_tensor)
        if input_tensor.memory_config.is_sharded() or memory.interleaved:
            raise Refusal(f"this op cannot go from {input_tensor.memory_config} to {memory}; use to_memory_config")
        op = "interleaved_to_sharded"
        return _move(op, input_tensor, memory, output_dtype, "preallocated_output", preallocated_output)

    def from_grid(
        grid: CoreCoord | CoreRangeSet,
        shard_shape: Sequence[int],
        shard_scheme: TensorMemoryLayout,
        shard_orientation: ShardOrientation,
        output_dtype: DataType | None = None,
    ) -> Call:
        cores = grid if isinstance(grid, CoreRangeSet) else rectangle(*core_coord("grid", grid))
        shards = ShardSpec(cores, shard_shape, shard_orientation)
        return from_config(MemoryConfig(shard_scheme, BufferType.L1, shards), output_dtype)

    optional("keep_l1_aligned", keep_l1_aligned, bool)
    return arguments.overloaded("interleaved_to_sharded, after the tensor,", (from_config, from_grid), given, named)


@op(example(_X, Layout.ROW_MAJOR), example(Like(layout=Layout.ROW_MAJOR), Layout.TILE), ideal=_unchanged, verified=None)
def to_layout(
    tensor: Operand,
    layout: Layout,
    dtype: DataType | None = None,
    memory_config: MemoryConfig | None = None,
    sub_core_grids: CoreRangeSet | None = None,
    pad_value: float = 0.0,
) -> Call | Alias:
    """Between tiles and rows. Block floats become bfloat16 in rows."""
    x, pad_value = operand("tensor", tensor), arguments.number("pad_value", pad_value)
    arguments.output_options(dtype, memory_config, sub_core_grids)
    if instance("layout", layout, Layout) is x.layout:
        if x.on_host or memory_config is None or memory_config == x.memory_config:
            return _ignoring_dtype("to_layout", "layout", x, dtype)
        return _move("to_layout", x, memory_config, None)
    dtype = storable("dtype", dtype or (DataType.BFLOAT16 if x.dtype in BLOCK_FLOATS else x.dtype))
    spec = x.spec.replace(dtype=dtype, layout=layout, memory_config=memory_config or x.memory_config)
    if x.on_host:
        return _on_host("to_layout", x, spec, 0 if dtype in INTEGERS else pad_value)
    _check_floats("to_layout", x.dtype, dtype)
    filler = dense.word_of(pad_value, x.dtype)
    return programmed(
        "to_layout", [x], spec, lambda v: conversions.moved(v.padded(-1, filler), x.format, format_of(dtype))
    )
