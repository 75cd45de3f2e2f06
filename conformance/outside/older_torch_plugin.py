"""A pytest plugin for tests whose own reference needs the checkout's PyTorch, 2.7. It touches nothing of meshtwin's."""

import pytest
import torch.nn.functional as F


@pytest.fixture(autouse=True)
def linear_with_a_bias_of_another_dtype(monkeypatch):
    """PyTorch 2.7 added a bias of two dims to the finished product. Today's fuses it, and refuses mixed dtypes."""
    fused = F.linear

    def linear(input, weight, bias=None):
        mixed = bias is not None and bias.dtype != input.dtype
        return fused(input, weight).add_(bias) if mixed else fused(input, weight, bias)

    monkeypatch.setattr(F, "linear", linear)
