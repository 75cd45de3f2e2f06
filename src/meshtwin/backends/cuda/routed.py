"""A routed product as a plain one, with a job for each matrix. Its tables are made on the GPU, where the routes are."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch

from meshtwin.backends.formats import Packed, as_torch
from meshtwin.backends.protocol import Indices, MatmulPlan

if TYPE_CHECKING:
    from meshtwin.backends.cuda.backend import Cuda


def routed_matmul(
    backend: Cuda,
    out: Packed,
    a: Packed,
    w: Packed,
    bias: Packed | None,
    routes: Packed,
    jobs: Indices,
    plan: MatmulPlan,
) -> None:
    if 0 in out.shape:
        return
    products, slots = routes.shape[2], backend._indices(jobs).view(len(jobs), 1, -1)
    of_a, of_w = as_torch(routes).view(torch.int32)[:, 0, :, :2].index_select(0, slots[:, 0, 4]).unbind(-1)
    live = (of_a >= 0) & (of_a < plan.a_batches) & (of_w >= 0) & (of_w < plan.w_batches)
    # The kernels prepare every slot of A, so it may have no others than its matrices.
    left = as_torch(a).unflatten(2, (plan.a_batches, -1)).transpose(1, 2).flatten(0, 1).contiguous()
    own = torch.arange(products, dtype=torch.int32, device=backend.device)
    results, to = _by_matrix(as_torch(out), products, slots[..., 0], own)
    weights, from_w = _by_matrix(as_torch(w).contiguous(), plan.w_batches, slots[..., 2], of_w * live)
    from_bias = from_w
    if bias is not None:
        bias, from_bias = _by_matrix(as_torch(bias).contiguous(), plan.w_batches, slots[..., 3], of_w * live)
    table = torch.stack([to, slots[..., 1] * plan.a_batches + of_a * live, from_w, from_bias], -1)
    spans = torch.stack([torch.zeros_like(to), live.to(torch.int32)], -1)
    as_torch(out).index_fill_(0, slots[:, 0, 0].long(), 0)
    count, single = np.zeros((len(jobs) * products, 4), np.int32), replace(plan, a_batches=1, w_batches=1)
    backend.products.multiply(results, left, weights, bias, count, single, on_device=(table, spans))


def _by_matrix(
    x: torch.Tensor, matrices: int, slot: torch.Tensor, matrix: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """A view of a contiguous array in which a slot starts at every matrix of every panel, and these matrices' slots."""
    slots, panels, rows, size = x.shape
    shape = ((slots - 1) * panels + 1) * matrices, panels, rows // matrices, size
    return x.as_strided(shape, (rows // matrices * size, rows * size, size, 1)), slot * (panels * matrices) + matrix
