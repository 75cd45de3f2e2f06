"""A pytest plugin for DeepSeek, which gives `from_torch` an argument that TTNN 0.81.1 no longer has."""

import pytest
import ttnn


@pytest.fixture(autouse=True)
def from_torch_without_fast_approx(monkeypatch):
    """It chose a quicker conversion of the weights, on the device."""
    from_torch = ttnn.from_torch
    monkeypatch.setattr(ttnn, "from_torch", lambda *args, fast_approx=False, **kwargs: from_torch(*args, **kwargs))
