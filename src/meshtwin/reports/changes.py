"""The changes to a call that may make it more accurate. They follow from the op's signature."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from meshtwin.ops._define.ideals import found
from meshtwin.spec import TILE_SIZE, DataType, MathFidelity, SDPAProgramConfig, WormholeComputeKernelConfig
from meshtwin.spec.configs import snapshot
from meshtwin.spec.dtypes import BLOCK_FLOATS
from meshtwin.spec.machines import Machine

WIDER = {
    DataType.BFLOAT4_B: DataType.BFLOAT8_B,
    DataType.BFLOAT8_B: DataType.BFLOAT16,
    DataType.BFLOAT16: DataType.FLOAT32,
}
_HIGHER = {MathFidelity.LoFi: [MathFidelity.HiFi2, MathFidelity.HiFi4], MathFidelity.HiFi4: []}
_CONFIG, _PROGRAM, _FAST = "compute_kernel_config", "program_config", "fast_and_approximate_mode"
_NEVER_APPROXIMATE = "matmul", "linear", "scatter"  # in an op's name
_SUM_IN_BLOCKS = "matmul", "linear", "conv"  # likewise
_NOTHING: Mapping[str, Any] = MappingProxyType({})


class Change(NamedTuple):
    config: Mapping[str, Any] = _NOTHING  # fields of the compute config
    named: Mapping[str, Any] = _NOTHING
    widened: DataType | None = None  # it gives way to the next dtype, in tensors and arguments alike
    words: tuple[str, ...] = ()  # for all but `config`

    def __str__(self) -> str:
        return ", ".join([*(f"{field}={name_of(value)}" for field, value in self.config.items()), *self.words])

    def keywords(self, named: Mapping[str, Any]) -> dict[str, Any]:
        if not self.config:
            return {**named, **self.named}
        config = snapshot(named.get(_CONFIG) or WormholeComputeKernelConfig())
        vars(config).update(self.config)
        return {**named, **self.named, _CONFIG: config}


def changes(
    op: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], dtype: DataType, machine: Machine
) -> list[Change]:
    """From the cheapest to the dearest: each alone, then together, and float32 last. `dtype` is the result's."""
    parameters = inspect.signature(op).parameters
    by_position = dict(zip(parameters, args, strict=False))
    arguments = {name: each.default for name, each in parameters.items()} | by_position | dict(kwargs)
    singles = _of_config(op.__name__, arguments[_CONFIG]) if _CONFIG in arguments.keys() - by_position.keys() else []
    if arguments.get(_FAST, False) is not False:
        singles.append(Change(named={_FAST: False}, words=(f"{_FAST}=False",)))
    program = arguments.get(_PROGRAM)
    if program is None and _PROGRAM in parameters and "SDPAProgramConfig" in str(parameters[_PROGRAM].annotation):
        program = SDPAProgramConfig(
            compute_with_storage_grid_size=machine.grid, q_chunk_size=TILE_SIZE, k_chunk_size=TILE_SIZE
        )
    if isinstance(program, SDPAProgramConfig) and program.exp_approx_mode is not False:
        (program := snapshot(program)).exp_approx_mode = False
        singles.append(Change(named={_PROGRAM: program}, words=("exp_approx_mode=False",)))
    wider = []
    if dtype in WIDER:
        words, is_stated = f"dtype={name_of(WIDER[dtype])}", dtype in found((args, dict(kwargs)), DataType)
        if "dtype" in kwargs or ("dtype" in parameters.keys() - by_position.keys() and not is_stated):
            wider = [Change(named={"dtype": WIDER[dtype]}, words=(words,))]
        else:
            wider = [Change(widened=dtype, words=(words if is_stated else f"its tensors in {name_of(WIDER[dtype])}",))]
    cheap, dear = (singles + wider, []) if dtype in BLOCK_FLOATS else (singles, wider)
    together = [_together(each) for each in (singles, cheap) if len(each) > 1]
    every = [*cheap, *together, *dear]
    if machine.chip.accumulator_bug:
        every = [_clear_of_the_fault(each, arguments.get(_CONFIG) or WormholeComputeKernelConfig()) for each in every]
    return list({str(each): each for each in every}.values())


def _clear_of_the_fault(change: Change, given: WormholeComputeKernelConfig) -> Change:
    """HiFi4's tiny last phase can upset Wormhole's 32-bit register, so no change leads to that pair."""
    fields = vars(given) | dict(change.config)
    is_faulty = fields["fp32_dest_acc_en"] and fields["math_fidelity"] is MathFidelity.HiFi4
    if not is_faulty or not change.config.keys() & {"math_fidelity", "fp32_dest_acc_en"}:
        return change
    others = {name: value for name, value in change.config.items() if name != "math_fidelity"}
    return change._replace(config={"math_fidelity": MathFidelity.HiFi3, **others})


def name_of(value: Any) -> str:
    return value.name.lower() if isinstance(value, DataType) else str(getattr(value, "name", value))


def _of_config(op: str, given: WormholeComputeKernelConfig | None) -> list[Change]:
    own = given or WormholeComputeKernelConfig()
    fields: list[dict[str, Any]] = [{"math_fidelity": x} for x in _HIGHER.get(own.math_fidelity, [MathFidelity.HiFi4])]
    if not own.packer_l1_acc and any(each in op for each in _SUM_IN_BLOCKS):
        fields.insert(0, {"packer_l1_acc": True})  # it costs no time
    if not own.fp32_dest_acc_en:
        fields.append({"fp32_dest_acc_en": True})
    elif own.math_fidelity is MathFidelity.HiFi4:
        fields.insert(0, {"math_fidelity": MathFidelity.HiFi3})
    if own.math_approx_mode and not any(each in op for each in _NEVER_APPROXIMATE):
        fields.append({"math_approx_mode": False})
    stated = {} if given else {"math_fidelity": MathFidelity.HiFi4}  # a new config has no fidelity of its own
    return [Change(stated | each) for each in fields]


def _together(singles: Sequence[Change]) -> Change:
    return Change(
        {name: value for each in singles for name, value in each.config.items()},
        {name: value for each in singles for name, value in each.named.items()},
        singles[-1].widened,
        tuple(word for each in singles for word in each.words),
    )
