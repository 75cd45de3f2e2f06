"""The same values in another dtype, layout or memory."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from meshtwin.backends.protocol import PANEL, Activation, Backend, Rounding
from meshtwin.ops import arguments, dense
from meshtwin.rules.destination import check_destination, requested, side_by_side
from meshtwin.rules.eltwise import elementwise_spec
from meshtwin.runtime import results
from meshtwin.runtime.launch import run_op
from meshtwin.runtime.source import warn
from meshtwin.runtime.store import jobs
from meshtwin.runtime.tensor import Tensor, on_device, readable
from meshtwin.spec import (
    DRAM_MEMORY_CONFIG,
    BufferType,
    CoreCoord,
    CoreRangeSet,
    DataType,
    HazardWarning,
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


def converted(
    op: str,
    x: Tensor,
    spec: TensorSpec,
    rounding: Rounding | None,
    into: Tensor | None = None,
    activation: Activation = Activation.NONE,
) -> Tensor:
    """`x` with `spec`. Without a rounding the bytes stay as they are, and are shared until either side is written."""
    if rounding is not None and (x.dtype in INTEGERS or spec.dtype in INTEGERS):
        raise NotImplementedError(f"{op} from {x.dtype} to {spec.dtype} is not implemented; use float types")
    result = results.beside(x, spec, x.labels, x.devices, into)
    source, target, devices = x.buffer.store, result.buffer.store, x.devices

    def work(backend: Backend) -> None:
        data, work = source.data, jobs(devices, source.slots)
        if rounding is None:
            target.assign(backend, source, work.of(0))
        else:
            backend.convert(
                target.claim(backend, work.slots, work.size, (source,)), data, work.table, rounding, activation
            )

    run_op(op, work, (x,), result)
    return result


def typecast(
    input_tensor: Tensor,
    *dtypes: DataType,
    dtype: DataType | None = None,
    input_dtype: DataType | None = None,
    output_dtype: DataType | None = None,
    memory_config: MemoryConfig | None = None,
    output_tensor: Tensor | None = None,
    sub_core_grids: CoreRangeSet | None = None,
) -> Tensor:
    """`(input_tensor, dtype)` or `(input_tensor, input_dtype, output_dtype)`. On the host it rounds as `from_torch`."""
    x = readable("input_tensor", input_tensor)
    named = [each for each in (*dtypes, input_dtype, dtype, output_dtype) if each is not None]
    if not 1 <= len(named) <= 2:
        raise TypeError(f"typecast takes dtype, or input_dtype and output_dtype, but got {len(named)} dtypes")
    if len(named) == 2 and named[0] is not x.dtype:
        raise Refusal(f"input_dtype is {named[0]}, but input_tensor is {x.dtype}; give only the dtype to convert to")
    arguments.output_options(named[-1], memory_config, sub_core_grids)
    if x.buffer.mesh is None and output_tensor is None:
        spec = x.spec.replace(dtype=named[-1], memory_config=memory_config or x.memory_config())
        return converted("typecast", x, spec, Rounding.HOST)
    into = results.destination("output_tensor", output_tensor, on_device("input_tensor", x), x.devices)
    spec = elementwise_spec(x.spec, None, named[-1], memory_config, into)
    return converted("typecast", x, spec, Rounding.TYPECAST, output_tensor)


def to_memory_config(
    tensor: Tensor, memory_config: MemoryConfig, dtype: DataType | None = None, output_tensor: Tensor | None = None
) -> Tensor:
    """Move a tensor. As in TTNN, one that is there already is returned as it is, whatever `dtype` says."""
    on_device("tensor", tensor)
    arguments.output_options(dtype, instance("memory_config", memory_config, MemoryConfig))
    if output_tensor is None and memory_config == tensor.spec.memory_config:
        _warn_of_ignored_dtype("to_memory_config", "memory config", tensor, dtype)
        return tensor
    return _move("to_memory_config", tensor, memory_config, dtype, "output_tensor", output_tensor)


def _move(
    op: str, x: Tensor, memory: MemoryConfig, dtype: DataType | None, name: str = "", into: Tensor | None = None
) -> Tensor:
    spec = _moved(x.spec, memory, dtype, name, results.destination(name, into, on_device("tensor", x), x.devices))
    return converted(op, x, spec, None if spec.dtype is x.dtype else Rounding.MOVE, into)


@lru_cache(maxsize=4096)
def _moved(
    x: TensorSpec, memory: MemoryConfig, dtype: DataType | None, name: str, into: TensorSpec | None
) -> TensorSpec:
    if into is not None and into.memory_config != memory:
        table = side_by_side([("memory_config", memory, into.memory_config)])
        raise Refusal(f"{name} contradicts memory_config:\n{table}\nPass the destination's own memory config.")
    dtype, _ = requested(name, into, dtype, memory)
    spec = x.replace(dtype=dtype or x.dtype, memory_config=memory)
    if into is not None:
        check_destination(name, into, spec)
    return spec


def _warn_of_ignored_dtype(op: str, what: str, tensor: Tensor, dtype: DataType | None) -> None:
    if dtype is not None and dtype is not tensor.dtype:
        warn(
            f"{op} ignores dtype={dtype}, as TTNN does, because the tensor has that {what} already. "
            f"It stays {tensor.dtype}; use typecast to convert it",
            HazardWarning,
        )


def clone(
    input: Tensor,
    *,
    dtype: DataType | None = None,
    memory_config: MemoryConfig | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
) -> Tensor:
    on_device("input", input)
    arguments.output_options(dtype, memory_config)
    optional("compute_kernel_config", compute_kernel_config, WormholeComputeKernelConfig)
    return _move("clone", input, memory_config or input.memory_config(), dtype)


def sharded_to_interleaved(
    input_tensor: Tensor, memory_config: MemoryConfig | None = None, output_dtype: DataType | None = None
) -> Tensor:
    on_device("input_tensor", input_tensor)
    arguments.output_options(output_dtype, memory_config)
    if memory_config is not None and memory_config.is_sharded():
        raise Refusal(f"memory_config is {memory_config}; pass an interleaved one, or use to_memory_config")
    if not input_tensor.is_sharded():
        _warn_of_ignored_dtype("sharded_to_interleaved", "kind of memory", input_tensor, output_dtype)
        return input_tensor
    return _move("sharded_to_interleaved", input_tensor, memory_config or DRAM_MEMORY_CONFIG, output_dtype)


def interleaved_to_sharded(
    input_tensor: Tensor, *given: Any, keep_l1_aligned: bool | None = False, **named: Any
) -> Tensor:
    """Takes `(sharded_memory_config, output_dtype=None, *, preallocated_output=None)`, or
    `(grid, shard_shape, shard_scheme, shard_orientation, output_dtype=None)`.
    """

    def from_config(
        sharded_memory_config: MemoryConfig,
        output_dtype: DataType | None = None,
        *,
        preallocated_output: Tensor | None = None,
    ) -> Tensor:
        memory = instance("sharded_memory_config", sharded_memory_config, MemoryConfig)
        arguments.output_options(output_dtype, None)
        on_device("input_tensor", input_tensor)
        if input_tensor.is_sharded() or memory.interleaved:
            raise Refusal(f"this op cannot go from {input_tensor.memory_config()} to {memory}; use to_memory_config")
        op = "interleaved_to_sharded"
        return _move(op, input_tensor, memory, output_dtype, "preallocated_output", preallocated_output)

    def from_grid(
        grid: CoreCoord | CoreRangeSet,
        shard_shape: Sequence[int],
        shard_scheme: TensorMemoryLayout,
        shard_orientation: ShardOrientation,
        output_dtype: DataType | None = None,
    ) -> Tensor:
        cores = grid if isinstance(grid, CoreRangeSet) else rectangle(*core_coord("grid", grid))
        shards = ShardSpec(cores, shard_shape, shard_orientation)
        return from_config(MemoryConfig(shard_scheme, BufferType.L1, shards), output_dtype)

    optional("keep_l1_aligned", keep_l1_aligned, bool)
    return arguments.overloaded("interleaved_to_sharded, after the tensor,", (from_config, from_grid), given, named)


def to_layout(
    tensor: Tensor,
    layout: Layout,
    dtype: DataType | None = None,
    memory_config: MemoryConfig | None = None,
    sub_core_grids: CoreRangeSet | None = None,
    pad_value: float = 0.0,
) -> Tensor:
    """Between tiles and rows. Block floats become bfloat16 in rows."""
    x, pad_value = readable("tensor", tensor), arguments.number("pad_value", pad_value)
    arguments.output_options(dtype, memory_config, sub_core_grids)
    if instance("layout", layout, Layout) is x.layout:
        _warn_of_ignored_dtype("to_layout", "layout", x, dtype)
        return x if memory_config is None or x.buffer.mesh is None else to_memory_config(x, memory_config)
    dtype = storable("dtype", dtype or (DataType.BFLOAT16 if x.dtype in BLOCK_FLOATS else x.dtype))
    spec = x.spec.replace(dtype=dtype, layout=layout, memory_config=memory_config or x.memory_config())
    rounding = None if dtype is x.dtype else Rounding.HOST if x.buffer.mesh is None else Rounding.MOVE
    if layout is not Layout.TILE or x.dtype in INTEGERS or dtype in INTEGERS or (x.shape or (1,))[-1] % PANEL == 0:
        return converted("to_layout", x, spec, rounding)
    result = results.beside(x, spec, x.labels, x.devices)
    source, target, devices, shape = x.buffer.store, result.buffer.store, x.devices, x.shape

    def pad_afresh(backend: Backend) -> None:
        work = jobs(devices, source.slots)
        values = dense.values(backend, source.data, shape, work.table[:, 0])
        if (out := target.claim(backend, work.slots, work.size)).numel():
            parts = values.view(work.size, 1, 1, out.shape[2], -1)
            backend.encode(out, parts, dense.every(work.size), rounding or Rounding.HOST, pad_value)

    run_op("to_layout", pad_afresh, (x,), result)
    return result
