"""How a function of one value becomes an op, and an activation that other ops can run on their register."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from meshtwin.backends.formats import format_of
from meshtwin.ops._define.builder import programmed
from meshtwin.ops._define.declaration import OUTPUT, SUB_CORE_GRIDS, WHOLE_BLOCKS, Like, example, op
from meshtwin.ops.eltwise import costs
from meshtwin.programs.conversions import wrapped
from meshtwin.programs.kernel import Kernel, pack
from meshtwin.programs.values import Value
from meshtwin.programs.words import fit
from meshtwin.rules.eltwise import any_size, elementwise_spec, recut_rows
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand, destination
from meshtwin.spec import DataType, GeluVariant, Layout, Refusal, SigmoidMode, UnaryOpType, UnaryWithParam
from meshtwin.spec.dtypes import INTEGERS

Formula = Callable[..., Value]  # (kernel, register, its own parameters) to the register
# What an activation's parameter stands for, by its number.
_CHOICES: dict[type, Sequence[Any]] = {
    GeluVariant: list(GeluVariant),
    SigmoidMode: [SigmoidMode.Accurate, SigmoidMode.FastApproximate],
}
_PRECISION = "fast_and_approximate_mode", "mode", "vector_mode"  # parameters that an ideal does not take


class Integers(NamedTuple):
    """A function of integers, which takes the formula's parameters too."""

    signed: Callable[..., Value] | None
    unsigned: Callable[..., Value] | None = None
    refused: Sequence[DataType] = ()  # of the unsigned dtypes


class Function(NamedTuple):
    name: str
    formula: Formula
    parameters: Sequence[inspect.Parameter]
    on_integers: Integers | None
    dtypes: Sequence[DataType] | None = None  # the floats that it takes, if not all

    def __call__(self, t: Kernel, x: Value, dtype: DataType, **parameters: Any) -> Value:
        if dtype not in INTEGERS and (self.dtypes is None or dtype in self.dtypes):
            return self.formula(t, x, **parameters)
        how = self.on_integers if dtype in INTEGERS else None
        if how is not None and how.signed is not None and dtype is DataType.INT32:
            return how.signed(x, **parameters)
        if how is None or how.unsigned is None or dtype is DataType.INT32 or dtype in how.refused:
            raise Refusal(f"the input is {dtype}, which {self.name} does not take; convert it with typecast")
        return wrapped(how.unsigned(x, **parameters), dtype)


_ACTIVATIONS: dict[UnaryOpType, Callable[..., Value]] = {}
_IDEALS: dict[UnaryOpType, Callable[..., torch.Tensor]] = {}  # of a tensor and the activation's parameters


def unary(
    ideal: Callable[..., torch.Tensor],
    activation: UnaryOpType | None = None,
    *,
    domain: tuple[float, float] = (-3, 3),
    verified: str | None = "vector",
    on_integers: Integers | None = None,
    dtypes: Sequence[DataType] | None = None,
    error: float = 0.0,
    aliases: Sequence[str] = (),
    guesses: Sequence[str] = (),
    **needed: Any,
) -> Callable[[Formula], Callable[..., Any]]:
    """Declare a unary op by its formula. The formula's own parameters join the op's signature, and in their order,
    are those of its activation. `domain` and the `needed` parameters make its example."""

    def declare(formula: Formula) -> Callable[..., Any]:
        function, meaning = _registered(formula, ideal, activation, on_integers, dtypes)
        own = function.parameters

        def rule(input_tensor: Operand, **options: Any) -> Call:
            return _unary_call(function, input_tensor, **options)

        options = *(each.replace(annotation=_kind(each)) for each in own), *OUTPUT, SUB_CORE_GRIDS
        first = example(Like(WHOLE_BLOCKS, *domain, DataType.INT32 if dtypes == () else None), **needed)
        return op(
            first,
            ideal=meaning,
            verified=verified,
            error=error,
            aliases=aliases,
            guesses=guesses,
            name=function.name,
            doc=formula.__doc__,
            options=options,
        )(rule)

    return declare


def only_activation(
    ideal: Callable[..., torch.Tensor],
    kind: UnaryOpType,
    on_integers: Integers | None = None,
    dtypes: Sequence[DataType] | None = None,
) -> Callable[[Formula], Formula]:
    """Declare a formula that is no op of its own."""

    def declare(formula: Formula) -> Formula:
        _registered(formula, ideal, kind, on_integers, dtypes, kind.name)
        return formula

    return declare


def _registered(
    formula: Formula,
    ideal: Callable[..., torch.Tensor],
    kind: UnaryOpType | None,
    on_integers: Integers | None,
    dtypes: Sequence[DataType] | None,
    name: str = "",
) -> tuple[Function, Callable[..., torch.Tensor]]:
    """The formula for any dtype, and its ideal for any of its parameters."""
    own = list(inspect.signature(formula, eval_str=True).parameters.values())[2:]
    function = Function(name or formula.__name__, formula, own, on_integers, dtypes)

    def meaning(x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return ideal(x, *args, **{name: value for name, value in kwargs.items() if name not in _PRECISION})

    if kind is not None:
        _ACTIVATIONS[kind] = lambda t, x, dtype, *args: function(t, x, dtype, **_by_position(function, args))
        _IDEALS[kind] = lambda x, *args: meaning(x, **_by_position(function, args))
    return function, meaning


def also_activation(kind: UnaryOpType, same_as: UnaryWithParam) -> None:
    _ACTIVATIONS[kind] = lambda t, x, dtype: activated(t, [same_as], x, dtype)
    _IDEALS[kind] = lambda x: ideal_activated([same_as], x)


def ideal_activated(activations: Sequence[UnaryWithParam], x: torch.Tensor) -> torch.Tensor:
    for each in activations:
        x = _IDEALS[each.op_type](x.float() if x.dtype is torch.bool else x, *each.params)
    return x


def activated(t: Kernel, activations: Sequence[UnaryWithParam], x: Value, dtype: DataType) -> Value:
    """The register after each activation in turn. `dtype` tells whether it holds integers."""
    for each in activations:
        x = _ACTIVATIONS[each.op_type](t, x, dtype, *each.params)
    return x


def applying(t: Kernel, kind: UnaryOpType, x: Value, *parameters: float) -> Value:
    """One activation of floats, as a step of another kernel."""
    return _ACTIVATIONS[kind](t, x, DataType.FLOAT32 if t.fp32_dest else DataType.BFLOAT16, *parameters)


def activation_call(x: Operand, activation: UnaryWithParam, into: Operand | None) -> Call:
    """An activation as an op of its own."""
    name = activation.op_type.name.lower()
    return elementwise(name, x, lambda t, value: activated(t, [activation], value, x.dtype), None, into)


def _unary_call(
    function: Function, x: Operand, memory_config: Any, output_tensor: Any, sub_core_grids: Any, **parameters: Any
) -> Call:
    formula = partial(function.__call__, dtype=x.dtype, **parameters)
    return elementwise(function.name, x, formula, memory_config, output_tensor, (sub_core_grids, *parameters.values()))


def elementwise(
    name: str, x: Operand, formula: Formula, memory_config: Any, into: Operand | None, compiled_in: object = None
) -> Call:
    """The call that applies a formula to each value. Each value of `compiled_in` has a program of its own."""
    wanted = destination("output_tensor", into, x, x.devices)
    spec = elementwise_spec((x.spec,), None, memory_config, wanted, x.mesh_spec.machine.grid)
    if spec.dtype is not x.dtype and not INTEGERS.isdisjoint((spec.dtype, x.dtype)):
        raise Refusal(f"output_tensor is {spec.dtype} and the input is {x.dtype}; give them the same dtype")
    t = Kernel(x.mesh_spec.machine.chip, fp32_dest=DataType.FLOAT32 in (x.dtype, spec.dtype))
    if spec.dtype is not x.dtype and spec.dtype is not DataType.FLOAT32:
        t.guess("an output_tensor of another dtype")

    def result(value: Value) -> Value:
        is_widened = t.fp32_dest and x.dtype is not DataType.FLOAT32  # by the matrix unit, which knows no NaN
        return pack(formula(t, fit(value) if is_widened else value), format_of(spec.dtype))

    built = any_size(x.spec, spec), x.layout is Layout.ROW_MAJOR and x.shape, compiled_in
    hazards = recut_rows(name, x.spec, spec)
    return programmed(name, [x], spec, result, into, t, hazards=hazards, cost=costs.unary, built_for=built)


def _kind(parameter: inspect.Parameter) -> Any:
    """Without an annotation, a parameter's default tells its type. One with neither is a number."""
    if parameter.annotation is not parameter.empty:
        return parameter.annotation
    return float if parameter.default is parameter.empty else type(parameter.default)


def _by_position(function: Function, given: Sequence[float]) -> dict[str, Any]:
    """An activation's parameters, which are all floats, as the formula's."""
    needed = sum(each.default is each.empty for each in function.parameters)
    if len(given) < needed:
        names = " and ".join(each.name for each in function.parameters[:needed])
        raise Refusal(f"the activation {function.name} needs its {names}; give it as UnaryWithParam(type, value)")
    named = {}
    for parameter, value in zip(function.parameters, given, strict=False):
        kind = float if parameter.default is None else _kind(parameter)
        choices = _CHOICES[kind] if kind not in (bool, int, float) else None
        if kind is not float and not (value.is_integer() and (choices is None or 0 <= value < len(choices))):
            raise ValueError(f"the activation {function.name} cannot take {value} as its {parameter.name}")
        named[parameter.name] = kind(value) if choices is None else choices[int(value)]
    return named
