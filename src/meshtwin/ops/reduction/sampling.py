"""The choice of a token."""

from __future__ import annotations

from collections.abc import Sequence
from operator import itemgetter
from typing import Any, cast

import numpy as np
import torch

from meshtwin.backends.formats import Format
from meshtwin.backends.program import Affine
from meshtwin.ops._define.builder import Builder, Finding, call_of
from meshtwin.ops._define.core_lists import corerange_to_cores
from meshtwin.ops._define.declaration import Like, applied, example, op
from meshtwin.ops.normalization.programs.softmax import softmax
from meshtwin.ops.reduction import draws
from meshtwin.ops.reduction.ranking import ranked
from meshtwin.ops.reduction.rules import CANDIDATES, check_seeds, sampled_spec
from meshtwin.programs.kernel import Kernel, pack
from meshtwin.programs.lowering import Write
from meshtwin.programs.moves import along, upright
from meshtwin.programs.reductions import combined
from meshtwin.programs.values import (
    ZERO,
    Stored,
    Value,
    constant,
    equal,
    fold,
    keep,
    larger,
    less,
    look_up,
    select,
    smaller,
    within,
)
from meshtwin.programs.words import INFINITY, SIGN, order, plus, times
from meshtwin.runtime.calls import Call, OnHost, result_of
from meshtwin.runtime.facts import Facts
from meshtwin.runtime.generators import generators, state_spec
from meshtwin.runtime.mesh import MeshDevice, open_mesh
from meshtwin.runtime.operands import Operand, common_devices, destination
from meshtwin.runtime.queues import on_a_queue
from meshtwin.runtime.tensor import Tensor, on_device
from meshtwin.spec import CoreRangeSet, DataType, HazardWarning, Layout, Refusal
from meshtwin.spec.cores import rectangle
from meshtwin.spec.value import integer

_WORD = 2**32 - 1  # as a seed, it leaves the generator as it is
_DRAWS = (
    "the random numbers, and so every choice among several tokens: the first after a seed follow TTNN's source, and "
    "later ones depend on every op that ran on the core since"
)


def _cores(x: Operand, sub_core_grids: CoreRangeSet | None) -> list[int]:
    """Each user's place in the generators' state."""
    columns, rows = x.mesh_spec.machine.grid._xy
    grid = sub_core_grids or rectangle(columns, rows)
    cores = corerange_to_cores(grid, row_wise=True)
    if any(each.x >= columns or each.y >= rows for each in cores):
        raise Refusal(f"sub_core_grids is {grid}, but the chip has {columns}x{rows} cores; choose among those")
    return [each.y * columns + each.x for each in cores]


@on_a_queue
def manual_seed(
    seeds: int | Tensor = 0,
    *,
    device: MeshDevice | None = None,
    user_ids: int | Tensor | None = None,
    sub_core_grids: CoreRangeSet | None = None,
) -> Tensor:
    """Seed the generators of all cores, or of these users' cores. The result is one uint32 that means nothing."""
    if device is None and not isinstance(seeds, Tensor):
        raise Refusal("seeds is a number, so manual_seed cannot tell the mesh; pass device=")
    mesh = on_device("seeds", seeds) if device is None else open_mesh("device", device)
    return _seed(generators(mesh), seeds, user_ids, sub_core_grids)[0]


@applied
def _seed(
    state: Operand, seeds: Operand | int, user_ids: Operand | int | None, sub_core_grids: CoreRangeSet | None
) -> Call:
    tensors = [each for each in (seeds, user_ids) if isinstance(each, Operand)]
    check_seeds(*(each.spec if isinstance(each, Operand) else each for each in (seeds, user_ids)))
    specs = state.spec.replace(shape=[1]), state.spec
    builder = Builder.of([state, *tensors], *specs)
    words, *given = builder.inputs
    user = _user_of(words, _cores(state, sub_core_grids))

    def entry(seed: Value, turn: Affine) -> Value:
        """From the last to the first, since a user's first entry counts."""
        *own, users = (
            each.window(0, turn.times(-1).plus(given[-1].shape[0] - 1)).view((1,), lambda _: (ZERO,)) for each in given
        )
        return select(equal(user, users), own[0] if own else cast(int, seeds), seed)

    if given:
        seed = fold(given[-1].shape[0], _WORD, words.shape, entry)
    else:
        seed = select(-1 if user_ids is None else equal(user, cast(int, user_ids)), cast(int, seeds), _WORD)
    seeded = select(equal(seed, _WORD) | less(user, 0), words, seed)
    builder.run(Write(builder.results[0], constant(0)), Write(builder.results[1], seeded))
    return call_of("manual_seed", [state, *tensors], specs, builder.launches, [None, state])


def _user_of(words: Value, cores: Sequence[int]) -> Value:
    """For each generator, its user, or -1."""
    users = np.full(1 << words.shape[0].bit_length(), _WORD, np.uint32)
    users[cores] = range(len(cores))
    return look_up(users, words.position(0)).padded(0, -1)


def _greedy(values: torch.Tensor, indices: torch.Tensor, *_: Any) -> torch.Tensor:
    return indices.gather(-1, values.argmax(-1, keepdim=True)).mT


_SCORES, _SETTING = Like((1, 1, 5, 256), dtype=DataType.BFLOAT16), Like((5,), 1, 1, DataType.BFLOAT16, Layout.ROW_MAJOR)
_TOKENS = Like(_SCORES.shape, 0, 999, DataType.INT32, Layout.ROW_MAJOR)


@op(
    example(_SCORES, _TOKENS, _SETTING._replace(high=2, dtype=DataType.UINT32), _SETTING, _SETTING),
    ideal=_greedy,
    verified=None,
    guesses=["any input"],
)
def sampling(
    input_values_tensor: Operand,
    input_indices_tensor: Operand,
    k: Operand,
    p: Operand,
    temp: Operand,
    *,
    seed: int | None = None,
    sub_core_grids: CoreRangeSet | None = None,
    output_tensor: Operand | None = None,
) -> Call:
    """For each user, one of the `k` best indices, by the softmax of values * `temp`, cut where its sum passes `p`.
    A core's first draw after it is seeded, here or by `manual_seed`, follows TTNN's source. Later draws repeat with the
    seed, but are not the chip's."""
    x, machine = input_values_tensor, input_values_tensor.mesh_spec.machine
    reads, state = (
        [x, input_indices_tensor, k, p, temp],
        result_of(OnHost(_generators_beside, [x], x, state_spec(machine))),
    )
    into = destination("output_tensor", output_tensor, x, common_devices(*reads))
    cores, seed = _cores(x, sub_core_grids), 0 if seed is None else integer("seed", seed, high=_WORD)
    specs = sampled_spec({each.name: each.spec for each in reads}, len(cores), into), state.spec
    builder, t, users = Builder.of([*reads, state], *specs), Kernel(machine.chip, approximate=True), k.shape[0]
    (values, tokens, counts, masses, scales, words), (chosen, advanced) = builder.inputs, builder.results
    values, tokens = values.reshape(x.shape[-2:]), tokens.reshape(x.shape[-2:])
    message = f"k holds more than {CANDIDATES}, so the chip reads other users' values; lower it"
    builder.run(findings=[Finding(~within(counts.reshape((1, users)), CANDIDATES + 1), counts, message, HazardWarning)])
    places = ranked(builder, values, x.dtype, CANDIDATES, largest=True)
    counted = less(places.position(-1), larger(upright(counts), 1).resized(1))
    scores = keep(select(counted, t.fmul(along(values, -1, places), upright(scales)), SIGN | INFINITY))
    weights = pack(softmax(t, scores, None, 1.0, Format.BF16, stable=True, long=False), Format.BF16) & counted
    # All ones would never change, so the chip takes the seed below.
    seeded = keep(constant(min(seed, _WORD - 1)).expand(words.shape), Format.INTEGER) if seed else words
    following = keep(select(less(_user_of(words, cores[:users]), 0), words, draws.after_a_draw(seeded)))
    own = along(seeded, 0, look_up(np.resize(np.array(cores[:users], np.uint32), CANDIDATES), counts.position(0)))
    picks = _picked(keep(weights), upright(masses), upright(keep(draws.draw(own))))
    winners = keep(along(tokens, -1, along(places, -1, picks)))
    builder.run(Write(chosen, winners.reshape(chosen.shape).padded(-1, 0)), Write(advanced, following))
    return call_of(
        "sampling",
        [*reads, state],
        specs,
        builder.launches,
        [output_tensor, state],
        t,
        guesses=[_DRAWS],
        facts=Facts(users),
        returned=itemgetter(0),
    )


def _generators_beside(x: Tensor) -> Tensor:
    return generators(on_device("input_values_tensor", x))


def _picked(weights: Stored, mass: Value, drawn: Value) -> Value:
    """Of the candidates up to the one that passes `mass`, the first whose share passes the draw; else the best."""
    lane = weights.position(-1)

    def running(terms: Stored, ahead: int) -> Stored:
        """Each lane's sum of the terms before it, and of so many more."""

        def add(total: Value, turn: Affine) -> Value:
            return select(less(lane.window(-1, turn), lane + ahead), plus(total, terms.window(-1, turn)), total)

        return keep(fold(CANDIDATES, 0, terms.shape, add))

    is_cut = less(order(mass.expand(weights.shape)), order(running(weights, 0))) & less(0, lane)
    sums = running(keep(weights & ~is_cut), 1)
    passes = less(order(times(sums.window(-1, CANDIDATES - 1).expand(sums.shape), drawn)), order(sums))
    return combined(select(passes, lane, CANDIDATES), -1, CANDIDATES, smaller) & CANDIDATES - 1
