"""Attention within windows, beyond what the recordings show."""

import tracemalloc
from functools import partial
from unittest.mock import Mock

import pytest
import torch

import meshtwin as ttnn
from decoding import indices
from helpers import error, parts, put, read
from meshtwin.ops.transformer import sdpa_windows
from meshtwin.ops.transformer.sdpa_ideals import prefill as ideal

attend = ttnn.transformer.scaled_dot_product_attention
BOUNDS = [0, 5, 70, 70, 128]


@pytest.mark.parametrize("causal", [False, True])
def test_each_device_takes_its_own_rows(open_mesh, causal):
    mesh, (q, k, v) = open_mesh(1, 4), torch.randn(3, 1, 2, 128, 32).bfloat16().float()
    options = {"is_causal": causal, "cu_window_seqlens": indices(mesh, BOUNDS)}
    keys, offsets = (put(mesh, k), put(mesh, v)), indices(mesh, [0, 32, 64, 96], dim=0)
    whole = parts(attend(put(mesh, q), *keys, **options))[0]
    shared = attend(put(mesh, q, dim=2), *keys, windowed_q_token_offset_tensor=offsets, **options)
    assert torch.equal(torch.cat(list(parts(shared)), 2), whole)
    assert error(whole, ideal(q, k, v, is_causal=causal, cu_window_seqlens=torch.tensor(BOUNDS))) < 0.04


@pytest.mark.parametrize(
    ("backend", "options"),
    [("cpu", {"is_causal": False}), ("reference", {"output_concat_heads": True})],
)
def test_bands_of_rows_change_no_bit(open_mesh, monkeypatch, backend, options):
    with ttnn.backend(backend):
        mesh = open_mesh(1, 2, trace_region_size=1 << 20)
        q, k, v = (put(mesh, each, dim=0) for each in torch.randn(3, 4, 2, 150, 32))
        windows = indices(mesh, [0, 5, 70, 150, 0, 64, 100, 150], dim=0)
        call = partial(attend, q, k, v, cu_window_seqlens=windows, **options)
        whole = torch.stack(parts(call()))
        monkeypatch.setattr(sdpa_windows, "_MASK_VALUES", 64 * 150)
        monkeypatch.setattr(sdpa_windows, "attend", bands := Mock(wraps=sdpa_windows.attend))
        # Another place for the result makes it a call that is not prepared yet.
        memory = ttnn.L1_MEMORY_CONFIG
        assert torch.equal(torch.stack(parts(call(memory_config=memory))), whole)
        assert bands.call_count == 3
        trace = ttnn.begin_trace_capture(mesh)
        traced = call(memory_config=memory)
        ttnn.end_trace_capture(mesh, trace)
        for _ in range(2):
            ttnn.execute_trace(mesh, trace)
        assert torch.equal(torch.stack(parts(traced)), whole)


@pytest.mark.parametrize(
    "options",
    [
        {"cu_window_seqlens": torch.tensor(BOUNDS)},
        {"sliding_window_size": 20, "attention_sink": torch.tensor([1.0, -2.0]).view(1, 2, 1, 1)},
        {"is_causal": False, "attn_mask": torch.arange(128.0 * 128).view(1, 1, 128, 128) % 7},
    ],
)
def test_the_ideal_takes_bands_too(monkeypatch, options):
    q, k, v = torch.randn(3, 1, 2, 128, 32)
    whole, functional = ideal(q, k, v, **options), torch.nn.functional
    monkeypatch.setattr("meshtwin.ops.transformer.sdpa_ideals._MASK_VALUES", 50 * 128)
    bands = Mock(wraps=functional.scaled_dot_product_attention)
    monkeypatch.setattr(functional, "scaled_dot_product_attention", bands)
    assert torch.allclose(ideal(q, k, v, **options), whole, atol=1e-5) and bands.call_count == 3


def test_a_long_sequence_has_no_square_mask(chip):
    x, bounds = put(chip, torch.randn(1, 1, 16384, 32)), indices(chip, list(range(0, 16385, 64)))
    tracemalloc.start()
    try:
        attend(x, x, x, is_causal=False, cu_window_seqlens=bounds)
        assert tracemalloc.get_traced_memory()[1] < 16384**2 // 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("bounds", "offset", "category", "message"),
    [
        ([0, 50, 40, 64], 0, ttnn.HazardWarning, r"cu_window_seqlens\[2\] is 40"),
        ([0, 64], 48, ttnn.HazardWarning, "windowed_q_token_offset_tensor is 48"),
        ([0, 50], 32, ttnn.UnverifiedWarning, "row 50, which no window holds"),
    ],
)
def test_what_the_chip_does_not_check_warns(chip, monkeypatch, bounds, offset, category, message):
    monkeypatch.setattr("meshtwin.runtime.guesses._admitted", set())
    q, k = (put(chip, torch.randn(1, 1, rows, 32)) for rows in (32, 64))
    where = {"cu_window_seqlens": indices(chip, bounds), "windowed_q_token_offset_tensor": indices(chip, [offset])}
    with pytest.warns(category, match=message):
        assert read(attend(q, k, k, is_causal=False, **where)).isfinite().all()
