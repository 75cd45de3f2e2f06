"""New tensors of random numbers. The host draws them, so they are not the chip's."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch

from meshtwin.host.placement import create_mesh_mapper
from meshtwin.host.upload import from_torch
from meshtwin.runtime.dry import is_dry_run
from meshtwin.runtime.guesses import admit
from meshtwin.runtime.mesh import MeshDevice, open_mesh
from meshtwin.runtime.queues import on_a_queue
from meshtwin.runtime.tensor import Tensor
from meshtwin.spec import (
    DRAM_MEMORY_CONFIG,
    DataType,
    Layout,
    MemoryConfig,
    MeshMapperConfig,
    Refusal,
    TensorSpec,
    WormholeComputeKernelConfig,
)
from meshtwin.spec.value import integer, number

_unseeded = itertools.count(1)  # every rank counts alike, and so draws alike


def fresh_seed() -> int:
    """For a call that gives none. Each run gets the same ones."""
    return int(np.random.default_rng([0, next(_unseeded)]).integers(1, 2**31))


@on_a_queue
def rand(
    shape: Sequence[int],
    device: MeshDevice,
    *,
    dtype: DataType = DataType.BFLOAT16,
    layout: Layout = Layout.TILE,
    memory_config: MemoryConfig = DRAM_MEMORY_CONFIG,
    low: float = 0.0,
    high: float = 1.0,
    seed: int = 0,
    mesh_mapper: MeshMapperConfig | None = None,
) -> Tensor:
    """Uniform from `low` to below `high`, but not the chip's numbers. With seed 0, each call gives new ones."""
    mesh, low, high = open_mesh("device", device), number("low", low), number("high", high)
    kind = torch.bfloat16 if dtype is DataType.BFLOAT16 else torch.float32
    shape, (least, most) = TensorSpec(shape, dtype, layout).shape, held_range(low, high, kind)
    if dtype is DataType.UINT8:
        raise Refusal(f"dtype is {dtype}, which rand cannot make; make uint16, and typecast it")
    mapper = None if mesh_mapper is None else create_mesh_mapper(mesh, mesh_mapper)
    key = [integer("seed", seed, high=2**32 - 1)]
    admit("rand", ["the random numbers"])
    if is_dry_run():
        values = torch.empty(tuple(shape), dtype=kind, device="meta")
    else:
        unit = np.random.default_rng(key if seed else [0, next(_unseeded)]).random(tuple(shape))
        values = torch.as_tensor(low + (high - low) * unit).to(kind).clamp(least, most)
    return from_torch(values, dtype, layout=layout, device=mesh, memory_config=memory_config, mesh_mapper=mapper)


def held_range(low: float, high: float, kind: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """The first and the last value of `kind` from `low` to below `high`."""
    least, most, far = torch.tensor([low, high, math.inf], dtype=torch.float64, device="cpu").to(kind)
    finite = bool(least.isfinite() and most.isfinite())
    least = least if least.item() >= low else least.nextafter(far)
    most = most if most.item() < high else most.nextafter(-far)
    if not (finite and least <= most):
        raise Refusal(f"low is {low} and high is {high}; give finite bounds with a value of {kind} between them")
    return least, most


@on_a_queue
def randn(
    shape: Sequence[int],
    device: MeshDevice,
    *,
    dtype: DataType = DataType.BFLOAT16,
    layout: Layout = Layout.TILE,
    memory_config: MemoryConfig = DRAM_MEMORY_CONFIG,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    seed: int | None = None,
) -> Tensor:
    """Standard normal bfloat16 or float32, but not the chip's numbers. Without a seed, each call gives new ones."""
    mesh, sizes = open_mesh("device", device), tuple(TensorSpec(shape, dtype, layout).shape)
    if dtype not in (DataType.BFLOAT16, DataType.FLOAT32):
        raise Refusal(f"dtype is {dtype}, which randn cannot make; make bfloat16 or float32, and typecast it")
    key = fresh_seed() if seed is None else integer("seed", seed, high=2**32 - 1)
    admit("randn", ["the random numbers"])
    if is_dry_run():
        values = torch.empty(sizes, device="meta")
    else:
        values = torch.as_tensor(np.random.default_rng(key).standard_normal(sizes, np.float32))
    return from_torch(values, dtype, layout=layout, device=mesh, memory_config=memory_config)
