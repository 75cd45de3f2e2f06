"""Arguments, pages and states, as prefill and decode both have them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from meshtwin.backends.attention import EXTRA_PANELS, TASK
from meshtwin.backends.formats import PANEL, Format
from meshtwin.backends.program import Affine
from meshtwin.ops._define.builder import Builder, Finding, configured
from meshtwin.ops.transformer.programs.attention import Attention, State
from meshtwin.ops.transformer.rules.sdpa_common import overflow
from meshtwin.programs.kernel import Kernel
from meshtwin.programs.lowering import Write
from meshtwin.programs.values import Array, Index, Steps, Stored, Value, less, within
from meshtwin.runtime.calls import Buffers
from meshtwin.runtime.operands import Operand
from meshtwin.spec import (
    TILE_SIZE,
    HazardWarning,
    Machine,
    MathFidelity,
    SDPAProgramConfig,
    TensorSpec,
    Topic,
    WormholeComputeKernelConfig,
)
from meshtwin.spec.configs import snapshot
from meshtwin.spec.dtypes import whole_tiles
from meshtwin.spec.value import integer


class Settings:
    """The arguments that every form of attention has, checked."""

    def __init__(
        self,
        tensors: Sequence[Operand],
        scale: float | None,
        window: int | None,
        config: SDPAProgramConfig | None,
        compute: WormholeComputeKernelConfig | None,
        sink: Operand | None = None,
        latent_width: int | None = None,
    ) -> None:
        (self.q, self.k, self.v), self.sink = tensors, sink
        self.latent_width = None if latent_width is None else integer("head_dim_v", latent_width)
        self.machine = self.q.mesh_spec.machine
        self.window = 0 if window is None else integer("sliding_window_size", window)
        self.config = None if config is None else snapshot(config)
        self.t = t = configured(Kernel(self.machine.chip, False, MathFidelity.HiFi2, approximate=True), compute)
        with np.errstate(all="ignore"):
            width = np.float32(self.q.spec.padded_shape[-1])
            self.scale = float(1 / np.sqrt(width) if scale is None else np.float32(scale))
        if not 0 < self.scale < np.inf:
            t.guess(f"a scale of {self.scale}")
        if sink is not None or latent_width is not None:
            t.recorded_on_wormhole(Topic.EXPERTS)
        if (self.latent_width or 0) % TILE_SIZE:
            t.guess("a head_dim_v that is not whole tiles")
        if compute is not None and compute.dst_full_sync_en:
            t.guess("dst_full_sync_en")
        if config and (config.max_k_splits != 1 or config.matmul_math_fidelity or config.segmented_accumulation):
            t.guess("max_k_splits, matmul_math_fidelity or segmented_accumulation, which are ignored")

    def arithmetic(self, decode: bool, half_tiles: bool = False) -> Attention:
        t, approximate_exp = self.t, self.config is None or self.config.exp_approx_mode is not False
        return Attention(
            t.chip, t.fp32_dest, t.fidelity, t.approximate, approximate_exp, self.scale, decode, half_tiles
        )


def buffers(sizes: Mapping[str, int], machine: Machine, remedy: str) -> Buffers:
    return Buffers(sum(sizes.values()), partial(overflow, sizes, machine, remedy))


def missing_pages(k: TensorSpec, table: Stored, lowest: Value, highest: Value) -> Finding:
    """The pages that hold some of these keys of a user, and are not in the cache."""
    count, _, rows, _ = k.shape
    first = table.position(1) * rows
    message = (
        f"page_table_tensor[{{row}}, {{column}}] is {{value}}, but the cache has {count} pages. The chip attends to "
        f"whatever lies there, which is zeros here; use pages 0 to {count - 1}"
    )
    return Finding(
        ~within(table, count) & ~less(highest, first) & less(lowest, first + rows), table, message, HazardWarning
    )


def tasks_of(**fields: np.ndarray | int) -> np.ndarray:
    """One job's, without their slots. The fields broadcast."""
    tasks = np.zeros(np.broadcast_shapes(*map(np.shape, fields.values())), TASK)
    for name, column in fields.items():
        tasks[name] = column
    return tasks.reshape(-1)


def widened_values(builder: Builder) -> Stored:
    """V, with K's width, which the kernels need. No column of the output depends on another column of V."""
    _, k, v = builder.inputs[:3]
    if v.shape == k.shape:
        return v
    wide = builder.scratch(k.shape, v.array.format)
    builder.run(Write(wide, v.resized(k.shape[-1])))
    return wide


def sink_by_table(sink: Stored, roots: int) -> Stored:
    """The sink, as the program that makes the result is given it."""
    return Stored(Array(sink.shape, sink.array.format, 2, Affine(roots)))


def states_by_table(shape: Sequence[int], key_width: int, entry: Callable[[Index], Affine]) -> State:
    """Array 0, for `[..., rows, V's width]`. `entry` says where in the job's row of the table a slot stands."""
    size = shape[-2], whole_tiles(key_width) + EXTRA_PANELS * PANEL

    def at(steps: Steps, index: Index) -> int:
        return steps.load(Array(size, Format.F32, 0, entry(index)), index[-2:])

    state = State.of(Value((*shape[:-2], *size), at, is_cheap=True))
    return state._replace(out=state.out.resized(shape[-1]))
