"""`ttnn.kv_cache`, which has two of the writes under other names."""

from __future__ import annotations

from typing import Any

from meshtwin.ops._define.declaration import DECLARED, op
from meshtwin.ops.kv_cache.caches import fill_cache, update_cache
from meshtwin.runtime.operands import Operand
from meshtwin.spec import WormholeComputeKernelConfig


def _as(name: str) -> Any:
    same = DECLARED[name]
    return op(
        same.examples[0], ideal=same.ideal, verified=None, within="kv_cache", error=same.error, overwrites=["cache"]
    )


@_as("fill_cache")
def fill_cache_for_user_(cache: Operand, input: Operand, batch_index: int, *, update_idx: int = 0) -> Operand:
    """`fill_cache`."""
    return fill_cache(cache, input, batch_index, update_idx=update_idx)


@_as("update_cache")
def update_cache_for_token_(
    cache: Operand,
    input: Operand,
    update_index: int,
    batch_offset: int = 0,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
) -> Operand:
    """`update_cache`."""
    return update_cache(
        cache, input, update_index, batch_offset=batch_offset, compute_kernel_config=compute_kernel_config
    )
