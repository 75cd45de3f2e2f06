"""A pytest plugin that leaves out the warm-up with which tt_transformers' `Generator` begins its first prefill.

On one chip, that warm-up samples with a `topk` whose indices are half as wide as its input, which TTNN 0.81.1 refuses.
"""

import pytest


@pytest.fixture(autouse=True)
def no_warm_up(monkeypatch):
    monkeypatch.setattr("models.tt_transformers.tt.generator.Generator.warmup_model_prefill", lambda *_, **__: None)
