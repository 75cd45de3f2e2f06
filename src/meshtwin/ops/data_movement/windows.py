"""The two ops with which TTNN works through a large tensor in parts: one cuts a part out, and one writes it back."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from meshtwin.backends.formats import PANEL
from meshtwin.ops._define.builder import Builder, call_of
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops._define.examples import per_user
from meshtwin.ops.data_movement.calls import rearranged, whole
from meshtwin.ops.data_movement.conversion import copy, to_memory_config
from meshtwin.ops.data_movement.layouts import to_layout
from meshtwin.ops.data_movement.rules import movement
from meshtwin.programs import moves
from meshtwin.programs.lowering import Write
from meshtwin.programs.values import Stored, Value, entry, keep, less, select
from meshtwin.rules.destination import check_destination
from meshtwin.rules.memory import HEIGHT, WIDTH, check_not_nd
from meshtwin.rules.operands import check_dtype, check_interleaved
from meshtwin.runtime.calls import Alias, Call, result_of
from meshtwin.runtime.operands import Operand, common_devices
from meshtwin.spec import DataType, Layout, MemoryConfig, Refusal, TensorSpec

_ROWS = Like((2, 6, 8, 32), dtype=DataType.BFLOAT16, layout=Layout.ROW_MAJOR)


def _ranges(x: Operand, *bounds: Sequence[int] | None) -> list[range]:
    return movement.ranges(TensorSpec(x.shape, DataType.FLOAT32, Layout.ROW_MAJOR), *bounds)


def _ideal_write(x: torch.Tensor, into: torch.Tensor, *bounds: Sequence[int]) -> torch.Tensor:
    result = into.clone()
    part = result[tuple(map(slice, *bounds))]
    part.copy_(x.reshape(part.shape))
    return result


@op(
    example(_ROWS._replace(shape=(1, 3, 2, 5)), _ROWS, [1, 0, 1, 3], [2, 6, 3, 18], [1, 2, 1, 3]),
    example(Like((2, 5, 40), dtype=_ROWS.dtype), Like(dtype=_ROWS.dtype), [0, 9, 7], [2, 14, 47], [1, 1, 1]),
    ideal=lambda x, output_tensor, start, end, step: _ideal_write(x, output_tensor, start, end, step),
    verified="movement_more",
    within="experimental",
)
def slice_write(
    input_tensor: Operand, output_tensor: Operand, start: Sequence[int], end: Sequence[int], step: Sequence[int]
) -> Call | Alias | Operand:
    """Writes over a slice of the interleaved `output_tensor`, and returns that. A sharded input may hold the slice as
    [1, 1, rows, W]. Interleaved tiles go by way of rows."""
    x, into = input_tensor, output_tensor
    check_interleaved(into)
    check_dtype(x, [into.dtype])
    kept, is_sharded = _ranges(into, start, end, step), x.memory_config.is_sharded()
    shape = [*map(len, kept)]
    if 0 in shape:
        return Alias(into)
    is_flat = is_sharded and x.shape[:-2] == (1, 1) and x.shape[2] >= math.prod(shape[:-1]) and x.shape[3] >= shape[-1]
    if x.shape != shape and not is_flat:
        raise Refusal(f"input_tensor is {list(x.shape)} and the slice is {shape}; give them one shape")
    if is_sharded:
        if len(shape) != movement.KERNEL_RANK or any(each.step != 1 for each in kept) or x.layout is not into.layout:
            raise Refusal(
                "a sharded input_tensor needs four dims, steps of 1 and output_tensor's layout; interleave it"
            )
        if x.format.block_bits and kept[-1].start % PANEL:
            raise Refusal(f"the slice starts at column {kept[-1].start}; start {x.dtype} at a multiple of {PANEL}")
        return _written(x, into, kept)
    if into.layout is Layout.ROW_MAJOR:
        return _written(to_layout(x, Layout.ROW_MAJOR), into, kept)
    if into.format.block_bits:
        raise NotImplementedError(f"TTNN would turn output_tensor from {into.dtype} into bfloat16; typecast both first")
    rows = result_of(_written(to_layout(x, Layout.ROW_MAJOR), to_layout(into, Layout.ROW_MAJOR), kept))
    return copy(to_layout(rows, Layout.TILE), into)


def _written(x: Operand, into: Operand, kept: Sequence[range]) -> Call:
    """Stores are whole panels, so the columns beside the slice are written again as they are."""
    common_devices(into, x)
    builder, (*leading, columns) = Builder.of([into, x], into.spec), kept
    (old, new), result = builder.inputs, builder.results[0]
    first = columns.start // PANEL * PANEL
    place = moves.sliced(result, [*leading, range(first, columns[-1] + 1)])
    new, width = new.reshape([*map(len, leading), x.shape[-1]]), place.shape[-1]
    sources = [columns.index(at) if at in columns else -1 for at in range(first, first + width + -width % PANEL)]
    source = entry(sources, place.position(-1))
    value = new.window(-1, first - columns.start, width) if columns.step == 1 else moves.along(new, -1, source)
    builder.run(Write(place, select(less(source, 0), place, value)), edits={result: old})
    return call_of("slice_write", [into, x], [into.spec], builder.launches, [into], edits=True, apart=[(into, x)])


def _ideal_part(
    x: torch.Tensor,
    start: Sequence[int],
    end: Sequence[int],
    padded_slice_step: Sequence[int] | None = None,
    *,
    memory_config: MemoryConfig,
) -> torch.Tensor:
    part = x[tuple(map(slice, start, end))]
    if _is_only_moved(part.shape == x.shape, x.shape[-1], memory_config):
        return x
    rows = part.flatten(0, -2)
    height, width = _in_shards(memory_config, *rows.shape)
    return torch.nn.functional.pad(rows, (0, width - rows.shape[1], 0, height - len(rows)))[None, None]


def _is_only_moved(is_all: bool, width: int, memory: MemoryConfig) -> bool:
    return is_all and memory.shard_spec is not None and memory.shard_spec.shape[1] == width


def _in_shards(memory: MemoryConfig, height: int, width: int) -> tuple[int, int]:
    """The side that shards span takes their size."""
    shard = memory.shard_spec.shape if memory.shard_spec else (height, width)
    return shard[0] if memory.memory_layout is WIDTH else height, shard[1] if memory.memory_layout is HEIGHT else width


@op(
    example(_ROWS, [0, 1, 0, 0], [2, 5, 8, 32], memory_config=per_user(2, 32, 32).memory_config),
    ideal=_ideal_part,
    verified="movement_more",
    within="experimental",
)
def padded_slice(
    input_tensor: Operand,
    padded_slice_start: Sequence[int],
    padded_slice_end: Sequence[int],
    padded_slice_step: Sequence[int] | None = None,
    *,
    memory_config: MemoryConfig,
    output_tensor: Operand | None = None,
    pad_value: float | None = None,
) -> Call | Operand:
    """A slice of four interleaved dims, as sharded rows of [1, 1, rows, W]. HEIGHT shards that are wider than the
    slice add zeros to it, whatever `pad_value` says."""
    x, memory = input_tensor, memory_config
    check_interleaved(x)
    check_not_nd("padded_slice", "the result", memory)
    kept = _ranges(x, padded_slice_start, padded_slice_end, padded_slice_step)
    if len(kept) != movement.KERNEL_RANK or any(each.step != 1 for each in kept) or memory.shard_spec is None:
        raise Refusal(
            f"padded_slice takes four dims, steps of 1 and a memory_config with shards, and got {list(x.shape)}, "
            f"{[each.step for each in kept]} and {memory}; use slice"
        )
    if x.layout is Layout.ROW_MAJOR and _is_only_moved(kept == [*map(range, x.shape)], x.shape[-1], memory):
        return to_memory_config(x, memory)
    rows, columns = math.prod(map(len, kept[:-1])), len(kept[-1])
    shape = 1, 1, *_in_shards(memory, rows, columns)
    spec = TensorSpec(shape, movement.in_rows(x.dtype, "padded_slice gives rows"), Layout.ROW_MAJOR, memory)
    if output_tensor is not None:
        check_destination("output_tensor", output_tensor.spec, spec)

    def result(value: Stored) -> Value:
        part = moves.sliced(value, kept)
        part = moves.through_register(part, x.format) if x.layout is Layout.TILE else part
        flat = keep(part).reshape([1, 1, rows, columns])
        return moves.surrounded(flat, [(0, shape[2] - rows), (0, shape[3] - columns)], 0)

    return rearranged("padded_slice", [x], spec, whole(result), output_tensor, cost=None)
