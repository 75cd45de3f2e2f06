"""The measure by which TTNN's tests compare a result with PyTorch's."""

from __future__ import annotations

import torch

from meshtwin.host.download import to_torch
from meshtwin.runtime.queues import on_a_queue
from meshtwin.runtime.tensor import Tensor
from meshtwin.spec.value import instance


@on_a_queue
def pearson_correlation_coefficient(expected: torch.Tensor, actual: Tensor | torch.Tensor) -> float:
    """Infinities and NaNs count as zeros. If either side is constant, it is 1 for values that are close, or else 0."""
    instance("expected", expected, torch.Tensor)
    given = to_torch(actual) if isinstance(actual, Tensor) else instance("actual", actual, torch.Tensor)
    if given.numel() != expected.numel():
        raise ValueError(f"expected is {list(expected.shape)} and actual is {list(given.shape)}; give them one size")
    pair = torch.stack([each.detach().to("cpu", expected.dtype).flatten() for each in (expected, given)]).double()
    if (all_nan := pair.isnan().all(1)).any():
        return float(all_nan.all())
    pair = pair.nan_to_num(0, 0, 0)
    if (pair == pair[:, :1]).all(1).any() or torch.equal(*pair):
        return float(torch.allclose(pair[0], pair[1], atol=1e-4))
    return float(torch.corrcoef(pair)[0, 1])
