"""Names the mistake that the difference between a module's value and the port's points to."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from meshtwin.reports.model.layouts import Layout, apart

GELUS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "gelu": F.gelu,
    "gelu in its tanh form": partial(F.gelu, approximate="tanh"),
}
_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    **GELUS,
    "relu": F.relu,
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}
GELUS_APART = 0.003  # at most
NO_BIAS = "the bias is left out"
ROWS_SCALED = "each row is off by a factor of its own, as with a norm's epsilon or its statistics"
_LEFT_OVER = 0.02  # of the difference, which an explanation may leave
HINT_FOR_ROWS = "in attention, see the mask, the scale, the positions and the cache"


class Cause(NamedTuple):
    text: str
    is_sure: bool = True  # it names the mistake, and does not only describe the difference
    term: int | None = None  # the earlier value of the model that the port goes wrong with


@dataclass
class Expected:
    """A value of the model as a matrix, with what it was made of."""

    values: torch.Tensor
    earlier: Mapping[int, tuple[str, torch.Tensor]]  # values of the same shape before it, in words
    noise: float  # the relative error that was there before
    input: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    weight: torch.Tensor | None = None

    @cached_property
    def gating(self) -> tuple[str, int, int] | None:
        """If it is an activation of one earlier value times another: the activation, and those two."""
        for gate, up in itertools.permutations(list(self.earlier)[:2], 2):
            for kind, function in _ACTIVATIONS.items():
                if apart(function(self.earlier[gate][1]) * self.earlier[up][1], self.values) < 1e-5:
                    return kind, gate, up
        return None


def explain(layout: Layout, model: Expected) -> Cause | None:
    return next(_causes(layout, model), None)


def activation_between(before: torch.Tensor, after: torch.Tensor) -> str | None:
    """The name of the function that makes the one of the other."""
    is_alike = before.shape == after.shape
    return next((name for name, each in _ACTIVATIONS.items() if is_alike and apart(each(before), after) < 1e-5), None)


def factor(actual: torch.Tensor, expected: torch.Tensor, noise: float) -> float | None:
    """What the one is a multiple of the other by, if it is."""
    ratio = _fit(actual, expected)
    is_other = ratio != 0 and abs(ratio - 1) > 3 * noise
    limit = max(_LEFT_OVER * min(abs(ratio - 1), 1), 2 * noise)
    return ratio if is_other and apart(actual, ratio * expected) <= limit else None


def in_words(ratio: float) -> str:
    is_fraction = 0 < ratio < 0.6 and abs(1 / ratio - round(1 / ratio)) < 0.01
    return f"1/{round(1 / ratio)}" if is_fraction else f"{ratio:.{6 if abs(ratio - 1) < 0.001 else 4}g}"


def _causes(layout: Layout, model: Expected) -> Iterator[Cause]:
    actual, expected, bias = layout.values, model.values, model.bias
    gap = actual - expected
    sizes, gaps = expected.norm(dim=1), gap.norm(dim=1)
    floors = 2 * model.noise * sizes
    allowed = torch.maximum(_LEFT_OVER * torch.minimum(gaps, actual.norm(dim=1)), floors)
    weights = 1 / sizes.clamp(min=float(sizes.median()) or 1)[:, None]  # a model's first token often dwarfs the rest
    is_right = bool((gaps <= floors).all())

    def accounts(explanation: torch.Tensor) -> bool:
        left = gap - explanation
        is_most = (left * weights).norm() <= 0.5 * (gap * weights).norm()
        return bool(is_most and (left.norm(dim=1) <= allowed).float().mean() >= 0.9)

    def fit(by: torch.Tensor) -> float:
        return _fit(gap * weights, by * weights)

    if layout.summed > 1:
        reduction = f"a reduction is missing: the port has {layout.summed} partial sums, and nothing adds them up"
        if is_right:
            yield Cause(reduction)
        elif bias is not None and accounts((layout.summed - 1) * bias):
            yield Cause(f"{reduction}. Each has the whole bias, too")
        elif bias is not None and accounts(-bias):
            yield Cause(reduction)
        return
    if is_right:
        return
    if accounts((more := fit(expected)) * expected):
        yield Cause(f"a constant factor: the port's value is {in_words(more + 1)} times the model's")
    if bias is not None:
        if accounts((more := fit(bias)) * bias):
            yield Cause(_of_bias(more + 1))
        product = expected - bias
        if accounts((more := fit(product)) * product):
            yield Cause(
                f"a constant factor: before the bias, the port's value is {in_words(more + 1)} times the model's"
            )
        if apart((actual - bias).sort().values, product.sort().values) <= 2 * model.noise:
            yield Cause("before the bias, the port has the columns in another order; see the order of the shards")
    if model.input is not None and model.weight is not None:
        shift = 0 if bias is None else bias
        if any(accounts(model.input @ each + shift - expected) for each in (model.weight, model.weight.T)):
            yield Cause("a transposition: the port multiplies by the transposed weight")
    yield from _of_gating(model, accounts)
    for number, (name, values) in model.earlier.items() if model.gating is None else ():
        if accounts(values - expected):
            continue  # a copy of an earlier value is no attempt at this one
        if accounts((more := fit(values)) * values):
            times = f"counts {name} {in_words(more + 1)} times, a constant factor"
            yield Cause(f"the port {f'does not add {name}' if abs(more + 1) < 0.01 else times}", term=number)
        for kind, function in _ACTIVATIONS.items():
            is_other_form = kind in GELUS and apart(actual, expected) < GELUS_APART  # which ports choose on purpose
            if not is_other_form and accounts(function(values) - expected):
                yield Cause(f"another activation: the port applies {kind}")
    yield from _patterns(actual, expected, accounts, model.noise)


def _of_gating(model: Expected, accounts: Callable[[torch.Tensor], bool]) -> Iterator[Cause]:
    if model.gating is None:
        return
    kind, first, second = model.gating
    (gate_name, gate), (up_name, up) = model.earlier[first], model.earlier[second]
    if accounts(_ACTIVATIONS[kind](up) * gate - model.values):
        yield Cause(f"two values are swapped: the port applies {kind} to {up_name}, not to {gate_name}", term=second)
    if accounts(gate * up - model.values):
        yield Cause(f"the port leaves out the activation of {gate_name}, {kind}", term=first)
    for other, function in _ACTIVATIONS.items():
        if other != kind and not {kind, other} <= GELUS.keys() and accounts(function(gate) * up - model.values):
            yield Cause(f"another activation: the port applies {other}", term=first)


def _patterns(
    actual: torch.Tensor, expected: torch.Tensor, accounts: Callable[[torch.Tensor], bool], noise: float
) -> Iterator[Cause]:
    gap = actual - expected
    for dim, kind, hint in (
        (0, "columns", "see how the weights are split, and the order of the shards or heads"),
        (1, "rows", HINT_FOR_ROWS),
    ):
        right = gap.norm(dim=dim) <= 3 * noise * expected.norm(dim=dim)
        if len(right) / 100 * (dim == 0) < (count := int((right & expected.any(dim)).sum())) < len(right):
            yield Cause(
                f"only {count:,} of its {len(right):,} {kind} {'is' if count == 1 else 'are'} right; {hint}", False
            )
    if len(gap) > 1 and accounts(gap.median(0).values):
        yield Cause(
            "every row is off by the same vector, as with a bias that is wrong, missing or counted again", False
        )
    for dim, text in (
        (0, "each column is off by a factor of its own, as with a wrong gain"),
        (1, ROWS_SCALED),
    ):
        ratios = (gap * expected).sum(dim, keepdim=True) / expected.square().sum(dim, keepdim=True).clamp(min=1e-30)
        if gap.shape[dim] > 2 and accounts(ratios * expected):
            yield Cause(text, False)


def _of_bias(times: float) -> str:
    if abs(times) < 0.01:
        return NO_BIAS
    if times > 1.5 and abs(times - round(times)) < 0.03 * times:
        return f"the bias is counted {round(times)} times, as when every device adds it before the sum"
    return f"the bias is counted {in_words(times)} times"


def _fit(values: torch.Tensor, by: torch.Tensor) -> float:
    return float((values * by).sum() / by.square().sum().clamp(min=1e-30))
