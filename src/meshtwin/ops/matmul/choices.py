"""The program configs from which a call of matmul or linear can choose, the quickest first."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import MISSING, fields
from enum import Enum
from typing import Any, NamedTuple

from meshtwin.ops.matmul.explain import posed
from meshtwin.ops.matmul.rules.kinds import config_of
from meshtwin.ops.matmul.rules.plan import Product, plan_matmul
from meshtwin.ops.matmul.rules.request import Request
from meshtwin.ops.matmul.rules.search import Found, Search, compute_in_force, same_bits
from meshtwin.runtime.tensor import Tensor
from meshtwin.spec import (
    CoreCoord,
    DispatchCoreConfig,
    Machine,
    ProgramConfig,
    Refusal,
    UnaryWithParam,
    WormholeComputeKernelConfig,
)
from meshtwin.spec.public import TensorSpec

_ALWAYS = "fused_activation", "fuse_batch", "fp32_dest_acc_en", "packer_l1_acc"  # which a reader wants to see


class MatmulChoice(NamedTuple):
    """One way to run a matmul. Two estimates within 15% of each other are a tie."""

    program_config: ProgramConfig
    # The call's own fidelity and register. Pass it too: with a program config, TTNN's default falls to LoFi.
    compute_kernel_config: WormholeComputeKernelConfig
    seconds: float  # an estimate, for silicon
    bound: str  # math, DRAM or NoC
    cores: int
    circular_buffer_bytes: int
    changes_bits: bool  # whether its result may differ from that of the call as it was given
    python: str  # keyword arguments, to paste into the call


def matmul_configs(
    input_tensor_a: TensorSpec | Tensor,
    input_tensor_b: TensorSpec | Tensor,
    *,
    bias: TensorSpec | Tensor | None = None,
    optional_output_tensor: TensorSpec | Tensor | None = None,
    mesh_shape: Sequence[int] | None = None,
    free_l1: int | None = None,
    dispatch_core_config: DispatchCoreConfig | None = None,
    **options: Any,
) -> list[MatmulChoice]:
    """List the program configs that TTNN accepts for these operands and that fit L1, by their estimated time.

    There is one for each kind of config, each way to share the result out over at least a quarter of the cores that it
    could use, and each `in0_block_w`, with the best of its blocks. The operands stay where they lie.

    Args:
        input_tensor_a: A tensor or its spec. The other arguments are those of `explain_matmul`. A `program_config` or
            `core_grid` among them is what `changes_bits` compares with; without one that is TTNN's default, and if
            TTNN has none, the first of the list.
        free_l1: The bytes on each core below the lowest tensor. By default, what the tensors' mesh has now, or all.

    Returns:
        The choices, the quickest first. If there is none, the call is refused.

    Example:
        >>> spec = ttnn.TensorSpec([512, 512], ttnn.bfloat16, ttnn.TILE_LAYOUT)
        >>> best = ttnn.matmul_configs(spec, spec)[0]
        >>> type(best.program_config).__name__, best.cores
        ('MatmulMultiCoreReuseMultiCastProgramConfig', 64)
    """
    given = input_tensor_a, input_tensor_b, bias, optional_output_tensor
    asked, machine, free = posed(given, mesh_shape, free_l1, dispatch_core_config, options)
    mesh = next((each.mesh for each in given if isinstance(each, Tensor) and each.mesh is not None), None)
    if free_l1 is None and mesh is not None and mesh.machine == machine:
        free = mesh.l1.lowest() - mesh.l1.base
    if asked.global_cb is not None:
        raise NotImplementedError("global_cb needs a config with gather_in0, whose time is unknown; leave it out")
    own = None
    with suppress(Refusal):
        own = plan_matmul(asked, machine, free)
    return choices(asked, own, machine, free, is_allocated=optional_output_tensor is not None)


def choices(
    asked: Request, own: Product | None, machine: Machine, free_l1: int, is_allocated: bool
) -> list[MatmulChoice]:
    """`own` is the plan of the call as it is."""
    search = Search(asked, machine, free_l1, is_allocated)
    if not (found := search.best_first()):
        example = f" One was refused so: {search.refusal}" if search.refusal else ""
        raise Refusal(
            f"no program config suits these operands and {free_l1:,} free bytes of L1; free some, or interleave the "
            f"operands and the result in DRAM.{example}"
        )
    compute = compute_in_force(asked, machine)
    compute_config = WormholeComputeKernelConfig(
        math_fidelity=compute.fidelity,
        math_approx_mode=False,
        fp32_dest_acc_en=compute.fp32_dest,
        packer_l1_acc=compute.packer_l1_acc,
        dst_full_sync_en=compute.full_sync,
    )
    unstated = compute_in_force(asked._replace(blocking=found[0].plan.blocking), machine)
    also = f", compute_kernel_config={as_python(compute_config)}" * (unstated != compute)

    def choice(each: Found) -> MatmulChoice:
        plan, config, cycles = each.plan, config_of(each.plan.blocking), each.work.cycles
        if config is None or cycles is None or each.work.seconds is None:
            raise AssertionError(f"the search found {plan.blocking}, which has no config or no cost rule")
        if plan.blocking.activation is not None:
            config.fused_activation = plan.blocking.activation  # type: ignore[union-attr]
        figures = each.work.seconds, cycles.bound, plan.cores, plan.circular_bytes
        changes_bits = not same_bits(asked, own or found[0].plan, plan)
        return MatmulChoice(config, compute_config, *figures, changes_bits, f"program_config={as_python(config)}{also}")

    return [*map(choice, found)]


def as_python(value: Any) -> str:
    """A config as an expression, without the fields that have their defaults."""
    if isinstance(value, Enum):
        return f"ttnn.{type(value).__name__}.{value.name}"
    if isinstance(value, CoreCoord):
        return f"ttnn.CoreCoord({value.x}, {value.y})"
    if isinstance(value, UnaryWithParam):
        return f"ttnn.UnaryWithParam({', '.join(map(as_python, (value.op_type, *value.params)))})"
    if isinstance(value, (bool, int, float, type(None))):
        return repr(value)
    stated = [
        x.name
        for x in fields(value)
        if x.name in _ALWAYS or x.default is MISSING or getattr(value, x.name) != x.default
    ]
    return f"ttnn.{type(value).__name__}({', '.join(f'{name}={as_python(getattr(value, name))}' for name in stated)})"
