"""Shapes and memory configs of the ops that only move values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from meshtwin.rules.destination import check_destination, requested
from meshtwin.rules.memory import refit
from meshtwin.spec import MemoryConfig, Refusal, Shape, TensorSpec
from meshtwin.spec.limits import MAX_SIZE
from meshtwin.spec.value import integers, items


def moved_spec(
    x: TensorSpec, shape: Sequence[int], memory_config: MemoryConfig | None, destination: TensorSpec | None = None
) -> TensorSpec:
    """`x` in another shape. Unless told otherwise it stays in its memory, with shards that fit."""
    _, memory = requested("output_tensor", destination, None, memory_config)
    result = x.replace(shape=shape)
    own = x.memory_config
    if memory is None or (memory.shard_spec is None and memory.memory_layout is own.memory_layout):
        memory = refit((memory or own).with_shard_spec(own.shard_spec), result)
    result = result.replace(memory_config=memory)
    if destination is not None:
        check_destination("output_tensor", destination, result)
    return result


def concatenated(specs: Sequence[TensorSpec], dim: int) -> list[int]:
    def likeness(spec: TensorSpec) -> tuple[Any, ...]:
        return spec.dtype, spec.layout, len(spec.shape), spec.shape[:dim], spec.shape[dim + 1 :]

    for index, spec in enumerate(specs):
        if likeness(spec) != likeness(specs[0]):
            raise Refusal(
                f"tensors[{index}] is {spec} and tensors[0] is {specs[0]}; "
                f"give them one dtype and layout, and the same sizes outside dim {dim}"
            )
    return [*specs[0].shape[:dim], sum(spec.shape[dim] for spec in specs), *specs[0].shape[dim + 1 :]]


def ranges(shape: Shape, starts: Any, ends: Any, steps: Any) -> list[range]:
    """What a slice keeps of each dim. Negative bounds count from the end."""
    given = {"starts": starts, "ends": ends, "steps": [1] * len(shape) if steps is None else steps}
    checked = [integers(name, values, low=1 if name == "steps" else -MAX_SIZE) for name, values in given.items()]
    for name, values in zip(given, checked, strict=True):
        if len(values) != len(shape):
            raise Refusal(f"the slice's {name} are {list(values)}; give one for each dim of {list(shape)}")
    kept = []
    for dim, (size, start, end, step) in enumerate(zip(shape, *checked, strict=True)):
        first, stop = (bound + size if bound < 0 else bound for bound in (start, end))
        if not 0 <= first <= stop <= size:
            raise Refusal(f"the slice {start}:{end} does not lie within dim {dim} of {list(shape)}; use 0 to {size}")
        kept.append(range(first, stop, step))
    return kept


def margins(shape: Shape, padding: Any) -> list[tuple[int, ...]]:
    """What a pad adds before and after each dim. `padding` may leave out leading dims."""
    pairs = [integers("a pair in padding", pair) for pair in items("padding", padding)]
    if len(pairs) > len(shape) or any(len(pair) != 2 for pair in pairs):
        raise Refusal(f"padding is {pairs}; give a pair (before, after) for each of the last dims of {list(shape)}")
    return [(0, 0)] * (len(shape) - len(pairs)) + pairs
