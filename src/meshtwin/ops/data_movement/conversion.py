"""The same values in another dtype or memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from meshtwin.backends.formats import Packed, format_of, stored_format
from meshtwin.backends.protocol import Backend, every
from meshtwin.fabric import Fabric
from meshtwin.ops._define import arguments, dense
from meshtwin.ops._define.builder import Builder, call_of, ref
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops.data_movement.calls import Padding, rearranged, whole
from meshtwin.ops.data_movement.rules import costs
from meshtwin.ops.eltwise.costs import unary
from meshtwin.programs import conversions
from meshtwin.rules.destination import check_destination, requested, side_by_side
from meshtwin.rules.eltwise import elementwise_spec
from meshtwin.rules.memory import check_not_nd, nd_shards
from meshtwin.runtime.calls import Alias, Call
from meshtwin.runtime.launches import Copy
from meshtwin.runtime.operands import AnyOperand, Operand, destination, on_mesh
from meshtwin.runtime.padding import ZEROS, ragged_height
from meshtwin.runtime.resolver import Ref, Resolver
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

_X = Like()
_CONVERT_ROWS = ("interleaved_to_sharded", "sharded_to_interleaved")


def unchanged(x: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return x


def _ideal_cast(x: torch.Tensor, *dtypes: DataType, dtype: Any = None, output_dtype: Any = None) -> torch.Tensor:
    return x.trunc() if (output_dtype or dtype or dtypes[-1]) in INTEGERS and x.is_floating_point() else x


def copied(op: str, x: Operand, spec: TensorSpec, into: Operand | None = None) -> Call:
    """`x`'s bytes under another spec. They are shared until either side is written."""
    return call_of(op, [x], [spec], [Copy()], [into], topologies=[x.topology], cost=costs.to_other_memory)


@dataclass(frozen=True)
class _ConvertOnHost:
    """A launch, and its command. From tiles to tiles the padding is converted too; otherwise it is `pad_value`."""

    source: TensorSpec
    target: TensorSpec
    pad_value: float
    rows: tuple[Ref, Ref]  # of the operand and of the result
    padding: tuple[Ref, Ref] | None  # their padding rows, if the result has any

    @property
    def _carries_padding(self) -> bool:
        return self.source.layout is self.target.layout is Layout.TILE

    def resolve(self, resolver: Resolver) -> None:
        slots, (x, out) = resolver.slots(0), self.rows
        arrays = [resolver.reshaped(x, (resolver.size(x), *x.geometry[:2])), resolver.write(out, slots)]
        held = resolver.padding_of(0) if self._carries_padding else ZEROS
        if self.padding is not None and held is not None and held is not ZEROS:
            arrays += [self.padding[0], resolver.write(self.padding[1], slots)]
        elif self.padding is not None and not dense.is_positive_zero(self.pad_value):
            arrays.append(resolver.write(self.padding[1], slots))
        resolver.issue(self, *arrays)
        if held is not None:
            resolver.padded.add(1)

    def run(self, backend: Backend, fabric: Fabric, arrays: Sequence[Packed]) -> None:
        x, out, *padding = arrays
        self._convert(backend, x, out)
        if len(padding) == 2:
            self._convert(backend, *padding)
        elif padding:
            padding[0][...] = dense.padding_rows(backend, self.target, len(x), self.pad_value)

    def _convert(self, backend: Backend, x: Packed, out: Packed) -> None:
        source, dtype = self.source, self.target.dtype
        width = (1, *(source.padded_shape if self._carries_padding else source.shape))[-1]
        values = dense.values(backend, x, stored_format(source), (x.shape[2], width), every(len(x)))
        values = dense.storable_values(values.to(arguments.TORCH_INTEGERS.get(source.dtype, values.dtype)), dtype)
        dense.fill(backend, out, format_of(dtype), values, self.pad_value)


def converted_on_host(op: str, x: Operand, spec: TensorSpec, pad_value: float = 0.0) -> Call:
    """`x` converted again, as `from_torch` would convert it."""
    builder = Builder.of([x], spec)
    source, result = builder.inputs[0], builder.results[0]
    padding = (ref(builder.padding(source)), ref(builder.padding(result))) if ragged_height(spec) else None
    launch = _ConvertOnHost(x.spec, spec, pad_value, (ref(source), ref(result)), padding)
    return call_of(op, [x], [spec], [launch], topologies=[x.topology])


@op(
    example(_X, DataType.BFLOAT8_B),
    example(Like(high=99), DataType.INT32),
    example(Like(low=0, high=999, dtype=DataType.UINT32), DataType.FLOAT32),
    ideal=_ideal_cast,
    verified="formats, vector, eltwise_dtypes",
)
def typecast(
    input_tensor: AnyOperand,
    *dtypes: DataType | None,
    dtype: DataType | None = None,
    input_dtype: DataType | None = None,
    output_dtype: DataType | None = None,
    memory_config: MemoryConfig | None = None,
    output_tensor: Operand | None = None,
    sub_core_grids: CoreRangeSet | None = None,
) -> Call:
    """The values in another dtype, from `(input_tensor, dtype)` or `(input_tensor, input_dtype, output_dtype)`. On the
    host it rounds as `from_torch`.

    Args:
        input_tensor: On a mesh or on the host.
        dtype: The result's. Block floats need tiles, and floats become integers by losing their fraction.
        memory_config: Where the result lies. It must be sharded in the input's way.
        output_tensor: A tensor to write into.

    Returns:
        A tensor of the input's shape and layout.

    Example:
        >>> x = ttnn.from_torch(torch.tensor([[1.75, -2.5]]), ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)
        >>> ttnn.to_torch(ttnn.typecast(x, ttnn.int32)).tolist()
        [[1, -2]]
    """
    x = input_tensor
    named = [each for each in (*dtypes, input_dtype, dtype, output_dtype) if each is not None]
    if not 1 <= len(named) <= 2:
        raise TypeError(f"typecast takes dtype, or input_dtype and output_dtype, but got {len(named)} dtypes")
    if len(named) == 2 and named[0] is not x.dtype:
        raise Refusal(f"input_dtype is {named[0]}, but input_tensor is {x.dtype}; give only the dtype to convert to")
    wanted = named[-1]
    if x.on_host and output_tensor is None:
        return converted_on_host(
            "typecast", x, x.spec.replace(dtype=wanted, memory_config=memory_config or x.memory_config)
        )
    into = destination("output_tensor", output_tensor, on_mesh(x), x.devices)
    if x.layout is not Layout.TILE and wanted in BLOCK_FLOATS:
        raise Refusal(f"input_tensor is {x.layout}, and {wanted} exists only in tiles; use to_layout with this dtype")
    spec = elementwise_spec((x.spec,), wanted, memory_config, into)
    if spec.memory_config.memory_layout is not x.memory_config.memory_layout:
        raise Refusal(
            f"typecast cannot go from {x.memory_config} to {spec.memory_config}, which has another memory layout; "
            "move the result with to_memory_config"
        )
    writes = whole(lambda value: conversions.typecast(value, x.dtype, wanted))
    return rearranged("typecast", [x], spec, writes, output_tensor, padding=Padding.CARRIED, cost=unary)


@op(example(_X, L1_MEMORY_CONFIG, DataType.BFLOAT8_B), ideal=unchanged, verified="formats")
def to_memory_config(
    tensor: Operand, memory_config: MemoryConfig, dtype: DataType | None = None, output_tensor: Operand | None = None
) -> Call | Alias:
    """Moves a tensor between DRAM and L1, and into or out of shards. As in TTNN, one that is there already is returned
    as it is, whatever `dtype` says.

    Args:
        tensor: On a mesh.
        memory_config: Where the result lies.
        dtype: A float type to convert tiles to on the way.
        output_tensor: A tensor to write into.

    Returns:
        The same values, in that memory.

    Example:
        >>> x = ttnn.from_torch(torch.arange(6.0).reshape(2, 3), ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)
        >>> ttnn.to_memory_config(x, ttnn.L1_MEMORY_CONFIG).memory_config() == ttnn.L1_MEMORY_CONFIG
        True
    """
    x = tensor
    if output_tensor is None and memory_config == x.memory_config:
        return ignoring_dtype("to_memory_config", "memory config", x, dtype)
    return moved("to_memory_config", x, memory_config, dtype, "output_tensor", output_tensor)


def itself_or_moved(
    op: str, x: Operand, memory: MemoryConfig | None, shape: Sequence[int] | None = None
) -> Call | Alias:
    """The result of a move that changes nothing. A `shape` may add dims of size 1 in front."""
    spec = x.spec.replace(shape=x.shape if shape is None else shape)
    if memory in (None, x.memory_config, x.memory_config._with_shards(None)):
        return Alias(x, spec)
    return copied(op, x, spec.replace(memory_config=memory))


def moved(
    op: str, x: Operand, memory: MemoryConfig, dtype: DataType | None, name: str = "", into: Operand | None = None
) -> Call:
    given = destination(name, into, x, x.devices)
    if given is not None and given != given.replace(memory_config=memory):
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
    return rearranged(
        op,
        [x],
        spec,
        whole(lambda value: conversions.moved(value, x.format, format_of(dtype))),
        into,
        padding=Padding.CARRIED,
        cost=costs.to_other_memory,
    )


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
    """A copy in a buffer of its own, which may have another float type. It is sharded as the input is."""
    x = input
    return cloned("clone", x, memory_config, dtype)


def cloned(op: str, x: Operand, memory_config: MemoryConfig | None, dtype: DataType | None) -> Call:
    own, memory = x.memory_config, memory_config or x.memory_config
    check_not_nd(op, x.name, own)
    if (own.memory_layout, own.shard_spec) != (memory.memory_layout, memory.shard_spec):
        raise Refusal(f"{op} cannot go from {own} to {memory}, which is sharded otherwise; use to_memory_config")
    return moved(op, x, memory, dtype)


@op(example(_X, _X), ideal=unchanged, verified="movement")
def copy(input_a: Operand, input_b: Operand) -> Call:
    """Overwrites `input_b` with `input_a`, converted as `to_memory_config` converts, and returns it."""
    x, into = input_a, input_b
    if x.shape != into.shape:
        raise Refusal(f"input_b is {list(into.shape)} and input_a is {list(x.shape)}; give them one shape")
    return moved("copy", x, into.memory_config, None, "input_b", into)


@op(example(_X), ideal=unchanged, verified="movement")
def sharded_to_interleaved(
    input_tensor: Operand, memory_config: MemoryConfig | None = None, output_dtype: DataType | None = None
) -> Call | Alias:
    """Spreads a sharded tensor over all banks, of DRAM by default. An interleaved one is returned as it is."""
    x = input_tensor
    if memory_config is not None and memory_config.is_sharded():
        raise Refusal(f"memory_config is {memory_config}; pass an interleaved one, or use to_memory_config")
    if nd_shards(x.memory_config):
        return Alias(
            x, hazards=["sharded_to_interleaved leaves ND shards as they are, as in TTNN; use to_memory_config"]
        )
    if not x.memory_config.is_sharded():
        return ignoring_dtype("sharded_to_interleaved", "kind of memory", x, output_dtype)
    return moved("sharded_to_interleaved", x, memory_config or DRAM_MEMORY_CONFIG, output_dtype)


def _on_grid(
    input_tensor: Operand,
    grid: CoreRangeSet | CoreCoord | tuple[int, int],
    shard_shape: Sequence[int],
    shard_scheme: TensorMemoryLayout,
    shard_orientation: ShardOrientation,
    output_dtype: DataType | None = None,
    *,
    keep_l1_aligned: bool | None = False,
) -> Operand:
    cores = grid if isinstance(grid, CoreRangeSet) else rectangle(*core_coord("grid", grid)._xy)
    memory = MemoryConfig(shard_scheme, BufferType.L1, ShardSpec(cores, shard_shape, shard_orientation))
    return interleaved_to_sharded(input_tensor, memory, output_dtype)


@op(
    example(_X, (4, 1), [32, 96], TensorMemoryLayout.HEIGHT_SHARDED, ShardOrientation.ROW_MAJOR),
    ideal=unchanged,
    verified="movement",
    overloads=[_on_grid],
)
def interleaved_to_sharded(
    input_tensor: Operand,
    sharded_memory_config: MemoryConfig,
    output_dtype: DataType | None = None,
    *,
    keep_l1_aligned: bool | None = False,
    preallocated_output: Operand | None = None,
) -> Call:
    """Cuts an interleaved tensor into shards. Takes `(sharded_memory_config, output_dtype=None, *,
    preallocated_output=None)`, or `(grid, shard_shape, shard_scheme, shard_orientation, output_dtype=None)`."""
    x, memory = input_tensor, sharded_memory_config
    if (
        x.memory_config.is_sharded()
        or memory.interleaved
        or nd_shards(x.spec.replace(memory_config=memory).memory_config)
    ):
        raise Refusal(f"this op cannot go from {x.memory_config} to {memory}; use to_memory_config")
    return moved("interleaved_to_sharded", x, memory, output_dtype, "preallocated_output", preallocated_output)
