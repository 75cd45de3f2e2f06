"""Arguments, pages and states, as prefill and decode both have them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from meshtwin.backends.attention import EXTRA_PANELS
from meshtwin.backends.formats import PANEL, Format
from meshtwin.backends.program import Affine
from meshtwin.backends.protocol import NONE, Indices
from meshtwin.ops._define import arguments
from meshtwin.ops._define.programmed import configured
from meshtwin.ops.transformer.programs.attention import Attention, State
from meshtwin.ops.transformer.rules.sdpa_common import overflow
from meshtwin.programs.kernel import Kernel
from meshtwin.programs.values import Array, Index, Steps, Value
from meshtwin.runtime.calls import Buffers, Operand, on_mesh
from meshtwin.spec import Machine, MathFidelity, SDPAProgramConfig, WormholeComputeKernelConfig
from meshtwin.spec.configs import snapshot
from meshtwin.spec.dtypes import whole_tiles
from meshtwin.spec.value import instance, integer


class Settings:
    """The arguments that every form of attention has, checked."""

    def __init__(
        self,
        tensors: Sequence[Operand],
        scale: float | None,
        window: int | None,
        config: SDPAProgramConfig | None,
        compute: WormholeComputeKernelConfig | None,
    ) -> None:
        self.q, self.k, self.v = (on_mesh(f"input_tensor_{name}", x) for name, x in zip("qkv", tensors, strict=True))
        self.machine = self.q.mesh_spec.machine
        self.window = 0 if window is None else integer("sliding_window_size", window)
        self.config = None if config is None else snapshot(instance("program_config", config, SDPAProgramConfig))
        self.t = t = configured(Kernel(self.machine.chip, False, MathFidelity.HiFi2, approximate=True), compute)
        with np.errstate(all="ignore"):
            width = np.float32(self.q.spec.padded_shape[-1])
            self.scale = float(1 / np.sqrt(width) if scale is None else np.float32(arguments.number("scale", scale)))
        if not 0 < self.scale < np.inf:
            t.guess(f"a scale of {self.scale}")
        if compute is not None and compute.dst_full_sync_en:
            t.guess("dst_full_sync_en")
        if config and (config.max_k_splits != 1 or config.matmul_math_fidelity or config.segmented_accumulation):
            t.guess("max_k_splits, matmul_math_fidelity or segmented_accumulation, which are ignored")

    def arithmetic(self, decode: bool, half_tiles: bool = False) -> Attention:
        t, approximate_exp = self.t, self.config is None or self.config.exp_approx_mode is not False
        return Attention(
            t.chip, t.fp32_dest, t.fidelity, t.approximate, approximate_exp, self.scale, decode, half_tiles
        )


def optional_operand(name: str, value: Any) -> Operand | None:
    return None if value is None else on_mesh(name, value)


def buffers(sizes: Mapping[str, int], machine: Machine, remedy: str) -> Buffers:
    return Buffers(sum(sizes.values()), partial(overflow, sizes, machine, remedy))


def pages_of(k: Operand, table: Indices | None, users: int) -> Indices:
    """`[users * heads, pages]`: the cache's row at which each starts. Without a table, a user has one page."""
    count, heads, rows, _ = k.shape
    pages = (np.arange(users)[:, None] if table is None else table.astype(np.int64))[:, None]
    starts = (pages * heads + np.arange(heads)[:, None]) * rows
    return np.where((pages >= 0) & (pages < count), starts, NONE).astype(np.int32).reshape(users * heads, -1)


def missing_page(k: Operand, table: Indices, user: int, lowest: int, highest: int) -> str | None:
    """The hazard, if a page that holds some of these keys is not in the cache."""
    count, _, rows, _ = k.shape
    for column in range(lowest // rows, min(highest // rows + 1, table.shape[1])):
        if not 0 <= table[user, column] < count:
            return (
                f"page_table_tensor[{user}, {column}] is {table[user, column]}, but the cache has {count} pages. The "
                f"chip attends to whatever lies there, which is zeros here; use pages 0 to {count - 1}"
            )
    return None


def states_by_table(shape: Sequence[int], entry: Callable[[Index], Affine]) -> State:
    """Array 0, for `[..., rows, a head's width]`. `entry` says where in the job's row of the table a slot stands."""
    size = shape[-2], whole_tiles(shape[-1]) + EXTRA_PANELS * PANEL

    def at(steps: Steps, index: Index) -> int:
        return steps.load(Array(size, Format.F32, 0, entry(index)), index[-2:])

    state = State.of(Value((*shape[:-2], *size), at, is_cheap=True))
    return state._replace(out=state.out.resized(shape[-1]))
