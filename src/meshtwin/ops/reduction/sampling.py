"""The choice of a token. The random numbers are ours, and not those of the chip's generators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from meshtwin.backends.formats import Format
from meshtwin.backends.protocol import Backend
from meshtwin.ops._define.computed import computed
from meshtwin.ops._define.core_lists import corerange_to_cores
from meshtwin.ops._define.declaration import Like, applied, declare, example
from meshtwin.ops._define.programmed import on_dense
from meshtwin.ops.normalization.programs.softmax import softmax
from meshtwin.ops.reduction.ranking import ranked
from meshtwin.ops.reduction.rules import CANDIDATES, check_seeds, sampled_spec
from meshtwin.programs.kernel import Kernel, pack
from meshtwin.programs.values import Stored, Value, select
from meshtwin.programs.words import INFINITY, SIGN
from meshtwin.runtime.calls import Call, Operand, common_devices, destination, on_mesh
from meshtwin.runtime.generators import generators
from meshtwin.runtime.mesh import MeshDevice, open_mesh
from meshtwin.runtime.source import warn
from meshtwin.runtime.tensor import Tensor, on_device
from meshtwin.spec import CoreRangeSet, DataType, HazardWarning, Layout, Refusal
from meshtwin.spec.cores import rectangle
from meshtwin.spec.value import integer, optional

_WORD = 2**32 - 1  # as a seed, it leaves the generator as it is
_STRIDE = 0x9E3779B9  # of a generator's counter


def _cores(state: Operand, sub_core_grids: CoreRangeSet | None) -> list[int]:
    """Each user's place in the generators' state."""
    columns, rows = state.mesh_spec.machine.grid
    grid = optional("sub_core_grids", sub_core_grids, CoreRangeSet) or rectangle(columns, rows)
    cores = corerange_to_cores(grid, row_wise=True)
    if any(each.x >= columns or each.y >= rows for each in cores):
        raise Refusal(f"sub_core_grids is {grid}, but the chip has {columns}x{rows} cores; choose among those")
    return [each.y * columns + each.x for each in cores]


def manual_seed(
    seeds: int | Tensor = 0,
    *,
    device: MeshDevice | None = None,
    user_ids: int | Tensor | None = None,
    sub_core_grids: CoreRangeSet | None = None,
) -> Tensor:
    """Seed the generators of all cores, or of these users' cores. The result is empty."""
    if device is None and not isinstance(seeds, Tensor):
        raise Refusal("seeds is a number, so manual_seed cannot tell the mesh; pass device=")
    mesh = on_device("seeds", seeds) if device is None else open_mesh("device", device)
    return _seed(generators(mesh), seeds, user_ids, sub_core_grids)[0]


@applied
def _seed(state: Operand, seeds: Any, user_ids: Any, sub_core_grids: CoreRangeSet | None) -> Call:
    tensors = [on_mesh(each.name, each) for each in (seeds, user_ids) if isinstance(each, Operand)]
    check_seeds(*(each.spec if isinstance(each, Operand) else each for each in (seeds, user_ids)))
    cores = _cores(state, sub_core_grids)
    everyone = list(range(len(cores))) if user_ids is None else [user_ids]

    def set_words(_: Backend, words: torch.Tensor, *args: torch.Tensor) -> list[torch.Tensor]:
        words = words.long()
        for job, own in enumerate(words):
            users = args[-1][job].flatten().tolist() if args else everyone
            values = args[0][job].flatten().tolist() if len(args) == 2 else [seeds] * len(users)
            for user, value in dict(zip(users[::-1], values[::-1], strict=True)).items():  # a user's first entry counts
                if 0 <= user < len(cores) and value & _WORD != _WORD:
                    own[cores[user]] = _mixed(value & _WORD)
        return [words[:, :0], words]

    results = [(state.spec.replace(shape=[0]), None), (state.spec, state)]
    return computed("manual_seed", [state, *tensors], results, set_words)


def _mixed(word: Any) -> Any:
    """A permutation of the 32-bit words, in which each bit of the result depends on all."""
    for _ in range(3):
        word = (word ^ word >> 16) * 0x45D9F3B & _WORD
    return word ^ word >> 16


def _greedy(values: torch.Tensor, indices: torch.Tensor, *_: Any) -> torch.Tensor:
    return indices.gather(-1, values.argmax(-1, keepdim=True)).mT


_SCORES, _SETTING = Like((1, 1, 5, 256), dtype=DataType.BFLOAT16), Like((5,), 1, 1, DataType.BFLOAT16, Layout.ROW_MAJOR)
_TOKENS = Like(_SCORES.shape, 0, 999, DataType.INT32, Layout.ROW_MAJOR)


@declare(
    example(_SCORES, _TOKENS, _SETTING._replace(high=2, dtype=DataType.UINT32), _SETTING, _SETTING),
    ideal=_greedy,
    verified=None,
)
def sampling(
    input_values_tensor: Tensor,
    input_indices_tensor: Tensor,
    k: Tensor,
    p: Tensor,
    temp: Tensor,
    *,
    seed: int | None = None,
    sub_core_grids: CoreRangeSet | None = None,
    output_tensor: Tensor | None = None,
) -> Tensor:
    """For each user, one of the `k` best indices, by the softmax of values * `temp`, cut where its sum passes `p`.
    The draws repeat with the seed, but are not the chip's."""
    state = generators(on_device("input_values_tensor", input_values_tensor))
    return _sample(input_values_tensor, input_indices_tensor, k, p, temp, state, seed, sub_core_grids, output_tensor)[0]


@applied
def _sample(
    input_values_tensor: Operand,
    input_indices_tensor: Operand,
    k: Operand,
    p: Operand,
    temp: Operand,
    state: Operand,
    seed: int | None,
    sub_core_grids: CoreRangeSet | None,
    output_tensor: Operand | None,
) -> Call:
    given = {"input_indices_tensor": input_indices_tensor, "k": k, "p": p, "temp": temp}
    reads = [input_values_tensor, *(on_mesh(name, each) for name, each in given.items())]
    into = destination("output_tensor", output_tensor, state, common_devices(*reads))
    cores, seed = _cores(state, sub_core_grids), 0 if seed is None else integer("seed", seed, high=_WORD)
    spec = sampled_spec({each.name: each.spec for each in reads}, len(cores), into)
    users, t = k.shape[0], Kernel(state.mesh_spec.machine.chip, approximate=True)
    cores, ranks = cores[:users], torch.arange(CANDIDATES)

    def weigh(stack: Stored) -> Value:
        best, scale, counts = (stack.window(0, each).squeeze(0) for each in range(3))
        scores = select(counts, t.fmul(best, scale), SIGN | INFINITY)
        return pack(softmax(t, scores, None, 1.0, Format.BF16, stable=True, long=False), Format.BF16)

    weights = on_dense((3, users, CANDIDATES), (users, CANDIDATES), Format.BF16, weigh, t.chip)

    def choose(backend: Backend, *operands: torch.Tensor) -> Sequence[torch.Tensor]:
        values, tokens, most, mass, scale, words = (each.flatten(1, -2) if each.ndim > 2 else each for each in operands)
        if ((most < 0) | (most > CANDIDATES)).any():
            warn(f"k holds more than {CANDIDATES}, so the chip reads other users' values; lower it", HazardWarning)
        places, words = ranked(values, CANDIDATES, largest=True)[0], words.long() & _WORD
        counted = ranks < most.clamp(min=1)[..., None]
        stack = torch.broadcast_tensors(values.gather(-1, places).float(), scale[..., None].float(), counted.float())
        words[:, cores] = (_mixed(seed) if seed else words[:, cores]) + _STRIDE & _WORD
        draws = (_mixed(words[:, cores]) >> 16) / 2**16
        picks = _picked(weights(backend, torch.stack(stack, 1)).float() * counted, mass.float(), draws)
        chosen = tokens.gather(-1, places.gather(-1, picks[..., None]))[..., 0]
        return [chosen, words]

    guesses = ["the random numbers, and so every choice among several tokens"]
    return computed("sampling", [*reads, state], [(spec, output_tensor), (state.spec, state)], choose, guesses=guesses)


def _picked(weights: torch.Tensor, mass: torch.Tensor, draws: torch.Tensor) -> torch.Tensor:
    """Of the candidates up to the one that passes `mass`, the first whose share passes the draw; else the best."""

    def running(terms: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(np.add.accumulate(terms.numpy(), -1))  # PyTorch would add in float64

    kept = torch.ones_like(weights, dtype=torch.bool)
    kept[..., 1:] = running(weights)[..., :-1] <= mass[..., None]
    weights = weights * kept
    return (running(weights / running(weights)[..., -1:]) > draws[..., None]).byte().argmax(-1)
