"""The same values in another dtype or memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from meshtwin.backends.formats import format_of
from meshtwin.backends.protocol import Backend
from meshtwin.fabric import Fabric
from meshtwin.ops._define import arguments, dense
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops._define.padded import row_by_row, whole
from meshtwin.ops.eltwise.operands import NARROW_INTEGERS
from meshtwin.programs import conversions
from meshtwin.rules.destination import check_destination, requested, side_by_side
from meshtwin.rules.eltwise import elementwise_spec
from meshtwin.runtime.calls import Alias, Call, Operand, Output, destination, on_mesh, operand
from meshtwin.runtime.repeatable import repeatable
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
from meshtwin.spec.value import instance, optional

_X = Like()
_CONVERT_ROWS = ("interleaved_to_sharded", "sharded_to_interleaved")


def unchanged(x: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return x


def _ideal_cast(x: torch.Tensor, *dtypes: DataType, dtype: Any = None, output_dtype: Any = None) -> torch.Tensor:
    return x.trunc() if (output_dtype or dtype or dtypes[-1]) in INTEGERS and x.is_floating_point() else x


def copied(op: str, x: Operand, spec: TensorSpec, into: Operand | None = None) -> Call:
    """`x`'s bytes under another spec. They are shared until either side is written."""

    @repeatable
    def work(backend: Backend, _: Fabric, sources: Sequence[Store], targets: Sequence[Store]) -> None:
        targets[0].assign(backend, sources[0], jobs(x.devices, sources[0].slots).of(0))

    return Call(op, [x], [Output(spec, x.topology, into)], x.devices, work)


def converted_on_host(op: str, x: Operand, spec: TensorSpec, pad_value: float = 0.0) -> Call:
    """`x` converted again, as `from_torch` would convert it."""

    def work(backend: Backend, _: Fabric, sources: Sequence[Store], targets: Sequence[Store]) -> None:
        slots, size, table = jobs(x.devices, sources[0].slots)
        values = dense.values(backend, sources[0].data, x.format, x.shape, table[:, 0])
        values = dense.storable_values(values.to(arguments.TORCH_INTEGERS.get(x.dtype, values.dtype)), spec.dtype)
        dense.fill(backend, targets[0].claim(backend, slots, size), format_of(spec.dtype), values, pad_value)
        targets[0].pad(dense.padding_rows(backend, spec, size, pad_value), slots)

    return Call(op, [x], [Output(spec, x.topology)], x.devices, work)


@op(
    example(_X, DataType.BFLOAT8_B),
    example(Like(high=99), DataType.INT32),
    example(Like(low=0, high=999, dtype=DataType.UINT32), DataType.FLOAT32),
    ideal=_ideal_cast,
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
        return converted_on_host(
            "typecast", x, x.spec.replace(dtype=wanted, memory_config=memory_config or x.memory_config)
        )
    into = destination("output_tensor", output_tensor, on_mesh("input_tensor", x), x.devices)
    if x.layout is not Layout.TILE and wanted in BLOCK_FLOATS:
        raise Refusal(f"input_tensor is {x.layout}, and {wanted} exists only in tiles; use to_layout with this dtype")
    spec = elementwise_spec((x.spec,), wanted, memory_config, into)
    if spec.memory_config.memory_layout is not x.memory_config.memory_layout:
        raise Refusal(
            f"typecast cannot go from {x.memory_config} to {spec.memory_config}, which has another memory layout; "
            "move the result with to_memory_config"
        )
    is_guess = not NARROW_INTEGERS.isdisjoint((x.dtype, wanted)) or (x.dtype in INTEGERS and wanted in BLOCK_FLOATS)
    guesses = [f"from {x.dtype} to {wanted}"] if is_guess and wanted is not x.dtype else []
    writes = whole(lambda value: conversions.typecast(value, x.dtype, wanted))
    return row_by_row("typecast", [x], spec, writes, output_tensor, guesses=guesses)


@op(example(_X, L1_MEMORY_CONFIG, DataType.BFLOAT8_B), ideal=unchanged, verified="formats")
def to_memory_config(
    tensor: Operand, memory_config: MemoryConfig, dtype: DataType | None = None, output_tensor: Operand | None = None
) -> Call | Alias:
    """As in TTNN, a tensor that is there already is returned as it is, whatever `dtype` says."""
    x = on_mesh("tensor", tensor)
    arguments.output_options(dtype, instance("memory_config", memory_config, MemoryConfig))
    if output_tensor is None and memory_config == x.memory_config:
        return ignoring_dtype("to_memory_config", "memory config", x, dtype)
    return moved("to_memory_config", x, memory_config, dtype, "output_tensor", output_tensor)


def itself_or_moved(
    op: str, x: Operand, memory: MemoryConfig | None, shape: Sequence[int] | None = None
) -> Call | Alias:
    """The result of a move that changes nothing. A `shape` may add dims of size 1 in front."""
    spec = x.spec.replace(shape=x.shape if shape is None else shape)
    if memory in (None, x.memory_config, x.memory_config.with_shard_spec(None)):
        return Alias(x, spec)
    return copied(op, x, spec.replace(memory_config=memory))


def moved(
    op: str, x: Operand, memory: MemoryConfig, dtype: DataType | None, name: str = "", into: Operand | None = None
) -> Call:
    given = destination(name, into, x, x.devices)
    if given is not None and given.memory_config != memory:
        table = side_by_side([("memory_config", memory, given.memory_config)])
        raise Refusal(f"{name} contradicts memory_config:\n{table}\nPass the destination's own memory config.")
    dtype = requested(name, given, dtype, memory)[0] or x.dtype
    if dtype is not x.dtype and x.layout is not Layout.TILE and op not in _CONVERT_ROWS:
        raise Refusal(f"{op} converts only tiles, and this {x.dtype} tensor is {x.layout}; use typecast to get {dtype}")
    spec = x.spec.replace(dtype=dtype, memory_config=memory)
    if given is not None:
        check_destination(name, given, spec)
    if dtype is x.dtype:
        return copied(op, x, spec, into)
    check_floats(op, x.dtype, dtype)
    return row_by_row(op, [x], spec, whole(lambda value: conversions.moved(value, x.format, format_of(dtype))), into)


def check_floats(op: str, source: DataType, target: DataType) -> None:
    if source is not target and not INTEGERS.isdisjoint((source, target)):
        raise NotImplementedError(f"{op} from {source} to {target} is not implemented; use typecast")


def ignoring_dtype(op: str, what: str, x: Operand, dtype: DataType | None) -> Alias:
    message = (
        f"{op} ignores dtype={dtype}, as TTNN does, because the tensor has that {what} already. "
        f"It stays {x.dtype}; use typecast to convert it"
    )
    return Alias(x, hazards=[] if dtype in (None, x.dtype) else [message])


@op(example(_X, dtype=DataType.BFLOAT16), ideal=unchanged, verified="movement")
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
    return cloned("clone", x, memory_config, dtype)


def cloned(op: str, x: Operand, memory_config: MemoryConfig | None, dtype: DataType | None) -> Call:
    own, memory = x.memory_config, memory_config or x.memory_config
    if (own.memory_layout, own.shard_spec) != (memory.memory_layout, memory.shard_spec):
        raise Refusal(f"{op} cannot go from {own} to {memory}, which is sharded otherwise; use to_memory_config")
    return moved(op, x, memory, dtype)


@op(example(_X, _X), ideal=unchanged, verified="movement")
def copy(input_a: Operand, input_b: Operand) -> Call:
    """Overwrites `input_b` with `input_a`, converted as `to_memory_config` converts, and returns it."""
    x, into = on_mesh("input_a", input_a), on_mesh("input_b", input_b)
    if x.shape != into.shape:
        raise Refusal(f"input_b is {list(into.shape)} and input_a is {list(x.shape)}; give them one shape")
    return moved("copy", x, into.memory_config, None, "input_b", into)


@op(example(_X), ideal=unchanged, verified="movement")
def sharded_to_interleaved(
    input_tensor: Operand, memory_config: MemoryConfig | None = None, output_dtype: DataType | None = None
) -> Call | Alias:
    x = on_mesh("input_tensor", input_tensor)
    arguments.output_options(output_dtype, memory_config)
    if memory_config is not None and memory_config.is_sharded():
        raise Refusal(f"memory_config is {memory_config}; pass an interleaved one, or use to_memory_config")
    if not x.memory_config.is_sharded():
        return ignoring_dtype("sharded_to_interleaved", "kind of memory", x, output_dtype)
    return moved("sharded_to_interleaved", x, memory_config or DRAM_MEMORY_CONFIG, output_dtype)


@op(
    example(_X, (4, 1), [32, 96], TensorMemoryLayout.HEIGHT_SHARDED, ShardOrientation.ROW_MAJOR),
    ideal=unchanged,
    verified="movement",
)
def interleaved_to_sharded(
    input_tensor: Operand, *args: Any, keep_l1_aligned: bool | None = False, **kwargs: Any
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
        return moved(op, input_tensor, memory, output_dtype, "preallocated_output", preallocated_output)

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
    return arguments.overloaded("interleaved_to_sharded, after the tensor,", (from_config, from_grid), args, kwargs)
