"""Ops that draw on the device, from its cores' generators. A trace repeats the numbers of its capture, as in TTNN."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from meshtwin.ops._define.builder import Builder, call_of
from meshtwin.ops._define.declaration import Like, applied, example, op
from meshtwin.ops.ccl.neighbours import by_device
from meshtwin.ops.creation import streams
from meshtwin.ops.creation.random_tensors import fresh_seed, held_range
from meshtwin.ops.data_movement.calls import rearranged, whole
from meshtwin.programs.kernel import pack
from meshtwin.programs.lowering import Write
from meshtwin.programs.values import Value, less, select
from meshtwin.programs.words import MAGNITUDE, chop8, fit, is_nan, order, times
from meshtwin.rules.destination import check_destination, requested
from meshtwin.rules.operands import PLAIN_FLOATS, check_dtype, check_layout
from meshtwin.runtime.calls import Call
from meshtwin.runtime.observers import as_one_call
from meshtwin.runtime.operands import Operand, destination
from meshtwin.runtime.tensor import Tensor, on_device
from meshtwin.spec import DataType, Layout, MemoryConfig, Refusal, WormholeComputeKernelConfig
from meshtwin.spec.value import integer

_NUMBERS = "the random numbers"
_BELOW_ONE = 1 - 2.0**-24


@op(
    example(Like(dtype=DataType.BFLOAT16), 0.0, 2.0, 7),
    ideal=lambda x, probability, scale, seed: x * (scale * (1 - probability)),
    verified="random_numbers",
    within="experimental",
    stepwise=True,
    guesses=["sharded tensors"],
)
def dropout(
    input_tensor: Tensor,
    probability: float,
    scale: float,
    seed: int,
    *,
    use_per_device_seed: bool = True,
    memory_config: MemoryConfig | None = None,
    output_tensor: Tensor | None = None,
) -> Tensor:
    """Zeros with this `probability`, and elsewhere the bfloat16 input times `scale`. All tiles of a chip lose the same
    places. Its ideal is the mean."""
    seed, ids = integer("seed", seed, high=streams.WORD), on_device("input_tensor", input_tensor).get_device_ids()
    seeds = [seed + each * use_per_device_seed & streams.WORD for each in ids]
    return _dropout(input_tensor, probability, scale, seeds, memory_config, output_tensor)


def _dropped(
    input_tensor: Operand,
    probability: float,
    scale: float,
    seeds: Sequence[int],
    memory_config: MemoryConfig | None,
    output_tensor: Operand | None,
) -> Call:
    x, distinct = input_tensor, sorted(set(seeds))
    check_dtype(x, [DataType.BFLOAT16])
    if x.memory_config.interleaved:
        check_layout(x, Layout.TILE)
    if not 0 <= probability <= 1:
        raise Refusal(f"probability is {probability}; give one from 0 to 1")
    given = destination("output_tensor", output_tensor, x, x.devices)
    spec = x.spec.replace(memory_config=requested("output_tensor", given, None, memory_config)[1] or x.memory_config)
    if spec.memory_config.memory_layout is not x.memory_config.memory_layout:
        raise Refusal(f"dropout cannot go from {x.memory_config} to {spec.memory_config}; use to_memory_config")
    if given is not None:
        check_destination("output_tensor", given, spec)
    builder = Builder.of([x], spec)
    values, place = (each.reshape((1, 1, *x.shape)) for each in (*builder.inputs, *builder.results))
    which = by_device(builder, [*map(distinct.index, seeds)])
    words = streams.raw(values, distinct, which)
    is_kept = less(int(MAGNITUDE * float(np.float32(probability))), words & MAGNITUDE)
    builder.run(Write(place, pack(chop8(times(fit(values), scale)) & is_kept, x.format)))
    guesses = ["a sharded tensor"] * x.memory_config.is_sharded()
    return call_of("dropout", [x], [spec], builder.launches, [output_tensor], guesses=guesses)


@op(
    example(Like(low=1, high=1, dtype=DataType.BFLOAT16), 7),
    example(Like(low=0, high=0, dtype=DataType.FLOAT32), dtype=DataType.BFLOAT16, seed=7),
    ideal=lambda x, seed=0: x.clamp(0, 1),
    verified=None,
    stepwise=True,
    guesses=["any input"],
)
def bernoulli(
    input: Tensor,
    seed: int = 0,
    *,
    output: Tensor | None = None,
    dtype: DataType | None = None,
    memory_config: MemoryConfig | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
) -> Tensor:
    """1 with the probability that each element gives, and else 0, by default in float32. With seed 0, each call draws
    anew. Its ideal is the mean."""
    return _bernoulli(input, integer("seed", seed, high=streams.WORD) or fresh_seed(), output, dtype, memory_config)


def _tossed(
    input: Operand, seed: int, output: Operand | None, dtype: DataType | None, memory_config: MemoryConfig | None
) -> Call:
    x, given = input, destination("output", output, input, input.devices)
    check_layout(x, Layout.TILE)
    check_dtype(x, PLAIN_FLOATS)
    dtype, memory = requested("output", given, dtype, memory_config)
    spec = x.spec.replace(dtype=dtype or DataType.FLOAT32, memory_config=memory or x.memory_config)
    if spec.dtype not in PLAIN_FLOATS:
        raise Refusal(f"the result would be {spec.dtype}; ask for bfloat16 or float32")
    if given is not None:
        check_destination("output", given, spec)

    def result(chance: Value) -> Value:
        drawn = streams.uniform(chance, spec, x.mesh_spec.machine.cores, seed, 0.0, _BELOW_ONE)
        return select(less(drawn, order(chance)) & ~is_nan(chance), 1.0, 0)

    return rearranged("bernoulli", [x], spec, whole(result), output, guesses=[_NUMBERS], cost=None)


@as_one_call
def uniform(
    input: Tensor,
    from_: float = 0.0,
    to: float = 1.0,
    seed: int = 0,
    *,
    memory_config: MemoryConfig | None = None,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    **named: Any,
) -> Tensor:
    """Overwrites bfloat16 or float32 tiles with numbers from the first bound to below `to`, and returns the tensor. By
    name that bound is `**{"from": low}`, as in TTNN. With seed 0, each call draws anew. The bits are a guess."""
    low = named.pop("from", from_)
    return _uniform(input, low, to, integer("seed", seed, high=streams.WORD) or fresh_seed(), **named)


def _spread(input: Operand, low: float, to: float, seed: int) -> Call:
    x = input
    check_dtype(x, PLAIN_FLOATS)
    check_layout(x, Layout.TILE)
    bounds = held_range(low, to, torch.float32 if x.dtype is DataType.FLOAT32 else torch.bfloat16)
    least, most = (each.float() for each in bounds)
    span = most - least
    if least + span > most:
        span = span.nextafter(span.new_zeros(()))
    if math.isinf(span):
        raise Refusal(f"the bounds are {low} and {to}; give two whose difference float32 can hold")

    def result(own: Value) -> Value:
        return pack(streams.uniform(own, x.spec, x.mesh_spec.machine.cores, seed, least.item(), span.item()), x.format)

    return replace(
        rearranged("uniform", [x], x.spec, whole(result), x, guesses=[_NUMBERS], cost=None), reads_values=False
    )


_dropout, _bernoulli, _uniform = (
    applied(_dropped, "dropout"),
    applied(_tossed, "bernoulli"),
    applied(_spread, "uniform"),
)
