"""Running sums."""

from __future__ import annotations

import numpy as np
import torch

from meshtwin.backends.formats import format_of
from meshtwin.backends.protocol import Backend
from meshtwin.ops._define import arguments
from meshtwin.ops._define.computed import computed
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops._define.programmed import on_dense
from meshtwin.programs.kernel import pack
from meshtwin.rules.destination import check_destination, requested
from meshtwin.rules.dims import dim_of
from meshtwin.runtime.calls import Call, Operand, destination, on_mesh
from meshtwin.spec import DataType, Layout, MemoryConfig, Refusal
from meshtwin.spec.dtypes import INTEGERS
from meshtwin.spec.value import flag


def _ideal(x: torch.Tensor, dim: int, reverse_order: bool = False) -> torch.Tensor:
    return x.flip(dim).cumsum(dim).flip(dim) if reverse_order else x.cumsum(dim)


@op(
    example(Like(), -1),
    example(Like(), 1, reverse_order=True),
    example(Like(low=-99, high=99, dtype=DataType.INT32), 0),
    ideal=_ideal,
    verified=None,
)
def cumsum(
    input: Operand,
    dim: int,
    *,
    dtype: DataType | None = None,
    reverse_order: bool = False,
    out: Operand | None = None,
    memory_config: MemoryConfig | None = None,
    disable_compensated_sum: bool = False,
) -> Call:
    """The total is kept in float32; for a float32 result, with Kahan's compensation."""
    x, backwards = on_mesh("input", input), flag("reverse_order", reverse_order)
    arguments.output_options(dtype, memory_config)
    if x.memory_config.is_sharded():
        raise Refusal(f"input is {x.spec}, but cumsum takes interleaved memory; use sharded_to_interleaved")
    if x.layout is not Layout.TILE:
        raise Refusal(f"input is {x.layout}, but cumsum takes tiles; use to_layout(input, TILE_LAYOUT)")
    dim, given = dim_of("dim", dim, x.shape or (1,)) + 1, destination("out", out, x, x.devices)
    dtype, memory = requested("out", given, dtype, memory_config)
    spec = x.spec.replace(dtype=dtype or x.dtype, memory_config=memory or x.memory_config)
    if given is not None:
        check_destination("out", given, spec)
    compensated = not flag("disable_compensated_sum", disable_compensated_sum) and spec.dtype is DataType.FLOAT32
    shape, format = x.shape or (1,), format_of(spec.dtype)
    packer = on_dense(shape, shape, format, lambda totals: pack(totals, format), x.mesh_spec.machine.chip)

    def scan(backend: Backend, values: torch.Tensor) -> list[torch.Tensor]:
        values = values.to(arguments.TORCH_INTEGERS.get(x.dtype, values.dtype))
        if spec.dtype in INTEGERS:
            return [_ideal(values.long(), dim, backwards)]
        terms = values.float().movedim(dim, 0).numpy()[:: -1 if backwards else 1]
        with np.errstate(all="ignore"):
            totals = _compensated(terms) if compensated else np.add.accumulate(terms)
        return [packer(backend, torch.from_numpy(totals[:: -1 if backwards else 1].copy()).movedim(0, dim))]

    return computed("cumsum", [x], [(spec, out)], scan, guesses=["floats"] * (spec.dtype not in INTEGERS))


def _compensated(terms: np.ndarray) -> np.ndarray:
    totals = np.empty_like(terms)
    total = lost = np.zeros(terms.shape[1:], np.float32)
    for index, term in enumerate(terms):
        wanted = term - lost
        totals[index] = total + wanted
        added, total = totals[index] - total, totals[index]
        lost = np.where(np.isfinite(added), added - wanted, np.float32(0))
    return totals
