"""What sampling and manual_seed take."""

from __future__ import annotations

import math
from typing import Any

from meshtwin.spec import DataType, Layout, Refusal, TensorSpec
from meshtwin.spec.value import integer

CANDIDATES = 32  # of each user
_MOST_USERS = 32
_WORDS = DataType.UINT32, DataType.INT32


def _check(name: str, spec: TensorSpec, dtypes: tuple[DataType, ...], layout: Layout, shape: Any) -> None:
    if spec.dtype not in dtypes or spec.layout is not layout or spec.shape != shape or spec.memory_config.is_sharded():
        raise Refusal(f"{name} is {spec}; give {list(shape)} of {' or '.join(map(str, dtypes))}, interleaved, {layout}")


def sampled_spec(operands: dict[str, TensorSpec], cores: int, into: TensorSpec | None) -> TensorSpec:
    """`operands` are by the names of the arguments."""
    values = operands["input_values_tensor"]
    users, width = (1, 1, *values.shape)[-2:]
    _check("input_values_tensor", values, (DataType.BFLOAT16,), Layout.TILE, (1, 1, users, width))
    if not 1 <= users <= _MOST_USERS or width < CANDIDATES or width.bit_count() != 1:
        raise Refusal(
            f"input_values_tensor is {list(values.shape)}; give 1 to {_MOST_USERS} rows, and pad them with -inf to a "
            f"power of two from {CANDIDATES} on"
        )
    _check("input_indices_tensor", operands["input_indices_tensor"], _WORDS, Layout.ROW_MAJOR, values.shape)
    for name, dtypes in (("k", _WORDS), ("p", (DataType.BFLOAT16,)), ("temp", (DataType.BFLOAT16,))):
        _check(name, operands[name], dtypes, Layout.ROW_MAJOR, (users,))
    if cores < users:
        raise Refusal(f"sub_core_grids has {cores} cores for {users} users; give each user one")
    if into is None:
        return values.replace(shape=[1, 1, 1, users], dtype=DataType.UINT32, layout=Layout.ROW_MAJOR)
    _check("output_tensor", into, _WORDS, into.layout, (1, 1, 1, users))
    return into


def check_seeds(seeds: Any, user_ids: Any) -> None:
    """Each is a spec, or what the caller gave that is no tensor."""
    if isinstance(user_ids, TensorSpec):
        _check("user_ids", user_ids, _WORDS[:1], Layout.ROW_MAJOR, (math.prod(user_ids.shape),))
    elif user_ids is not None:
        integer("user_ids", user_ids, high=_MOST_USERS - 1)
    if not isinstance(seeds, TensorSpec):
        integer("seeds", seeds, high=2**32 - 1)
    elif user_ids is None:
        raise NotImplementedError("a tensor of seeds without user_ids is not implemented; give a user for each seed")
    elif not isinstance(user_ids, TensorSpec):
        raise Refusal("seeds is a tensor, so user_ids must be one too, with a user for each seed")
    else:
        _check("seeds", seeds, _WORDS[:1], Layout.ROW_MAJOR, user_ids.shape)
