"""The same MLP without meshtwin: dense in PyTorch, and sharded in JAX."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from meshtwin.models.checkpoint.weights import MLPWeights

Forward = Callable[[torch.Tensor], object]


def dense(mlp: MLPWeights, dtype: torch.dtype, device: torch.device) -> Forward:
    """As transformers holds and multiplies its weights."""
    gate, up, down = (each.T.contiguous().to(device, dtype) for each in mlp.matrices)

    def forward(x: torch.Tensor) -> torch.Tensor:
        x = x.to(dtype)
        return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)

    return forward


def shard_map(mlp: MLPWeights, rows: int, columns: int) -> Forward:
    """Float32 on as many host devices as the mesh has chips, with MLP2D's placement and collectives."""
    import jax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    jax.config.update("jax_num_cpu_devices", rows * columns)
    mesh = Mesh(np.array(jax.devices("cpu")).reshape(rows, columns), ("hidden", "dim"))
    rows_spec, up_spec, down_spec = (
        PartitionSpec(None, "dim"),
        PartitionSpec("dim", "hidden"),
        PartitionSpec("hidden", "dim"),
    )
    specs = up_spec, up_spec, down_spec

    def on_each_device(x: Any, w1: Any, w3: Any, w2: Any) -> Any:
        gate, up = (jax.lax.psum_scatter(x @ each, "dim", scatter_dimension=1, tiled=True) for each in (w1, w3))
        return jax.lax.psum(jax.lax.all_gather(jax.nn.silu(gate) * up, "dim", axis=1, tiled=True) @ w2, "hidden")

    def place(values: torch.Tensor, spec: Any) -> Any:
        return jax.device_put(values.float().cpu().numpy(), NamedSharding(mesh, spec))

    compiled = jax.jit(jax.shard_map(on_each_device, mesh=mesh, in_specs=(rows_spec, *specs), out_specs=rows_spec))
    weights = [place(each, spec) for each, spec in zip(mlp.matrices, specs, strict=True)]
    return lambda x: np.asarray(compiled(place(x, rows_spec), *weights))
