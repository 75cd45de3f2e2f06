"""Calls whose work PyTorch does, because it only compares or picks values, or follows a scalar core's C++."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from meshtwin.backends.formats import format_of
from meshtwin.backends.protocol import Backend
from meshtwin.fabric import Fabric
from meshtwin.ops._define import dense
from meshtwin.rules.placement import propagate
from meshtwin.runtime.calls import Call, Operand, Output, common_devices
from meshtwin.runtime.store import Store, jobs
from meshtwin.spec import TensorSpec


def computed(
    op: str,
    reads: Sequence[Operand],
    results: Sequence[tuple[TensorSpec, Operand | None]],
    function: Callable[..., Sequence[torch.Tensor]],
    **facts: Any,
) -> Call:
    """Each result is a spec and a destination. `function(backend, *operands)` gives them, to be rounded as the host
    rounds. It runs on the CPU, where sums have one order. Every tensor has a first dim for the jobs."""
    devices, topology = common_devices(*reads), propagate(*(each.topology for each in reads))

    def work(backend: Backend, _: Fabric, sources: Sequence[Store], targets: Sequence[Store]) -> None:
        slots, size, table = jobs(devices, *(each.slots for each in sources))
        operands = [
            dense.values(backend, source.data, x.format, x.shape or (1,), picks).cpu()
            for x, source, picks in zip(reads, sources, table.T, strict=True)
        ]
        for target, (spec, _into), values in zip(targets, results, function(backend, *operands), strict=True):
            values = dense.storable_values(values, spec.dtype).to(backend.device)
            dense.fill(backend, target.claim(backend, slots, size), format_of(spec.dtype), values)

    return Call(op, reads, [Output(spec, topology, into) for spec, into in results], devices, work, **facts)
