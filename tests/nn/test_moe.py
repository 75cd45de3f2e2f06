"""nn.MoE by itself. tests/models/test_mixtures.py holds it to transformers."""

import hashlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import meshtwin as ttnn
from helpers import error
from meshtwin import nn

pytestmark = pytest.mark.filterwarnings("error::meshtwin.UnverifiedWarning")
EXPERTS, DIM, HIDDEN = 5, 40, 50


@pytest.fixture
def weights():
    """The router reads a row's first columns as its scores."""
    sizes = {"w1": (DIM, HIDDEN), "w2": (HIDDEN, DIM), "w3": (DIM, HIDDEN)}
    return {"router": torch.eye(DIM, EXPERTS)} | {name: torch.randn(EXPERTS, *each) / 6 for name, each in sizes.items()}


def build(mesh, weights, **options):
    return nn.MoE(**{name: nn.LazyWeight(each) for name, each in weights.items()}, mesh_device=mesh, **options)


@pytest.mark.parametrize("shape", [(1, 1), (3, 1), (8, 4)])
def test_it_is_its_mathematics_and_an_expert_that_nobody_chose_has_no_effect(open_mesh, weights, shape):
    x = torch.randn(2, 3, DIM).bfloat16().float()
    x[..., :EXPERTS] = F.pad(torch.rand(2, 3, EXPERTS - 1).argsort() / 2, (0, 1), value=-1)
    best, chosen = x[..., :EXPERTS].topk(2)
    w1, w2, w3 = (weights[name][chosen] for name in ("w1", "w2", "w3"))
    rows = x[..., None, None, :]
    expected = (((F.relu(rows @ w1) * (rows @ w3)) @ w2)[..., 0, :] * best.softmax(-1)[..., None]).sum(-2)
    for name in ("w1", "w2", "w3"):
        weights[name][-1] = torch.nan
    layer = build(open_mesh(*shape), weights, top_k=2, activation=ttnn.UnaryOpType.RELU)
    assert error(layer.run_torch(x), expected) < 0.03


def test_the_zeros_that_widen_a_prime_number_of_tiles_have_no_effect(chip):
    x, w1, w2, w3 = torch.randn(3, DIM), torch.randn(DIM, 352) / 6, torch.randn(352, DIM) / 6, torch.randn(DIM, 352) / 6
    twins = {"w1": w1.expand(2, -1, -1), "w2": w2.expand(2, -1, -1), "w3": w3.expand(2, -1, -1)}
    layer = build(chip, twins | {"router": torch.eye(DIM, 2)}, top_k=1)
    assert error(layer.run_torch(x), (F.silu(x @ w1) * (x @ w3)) @ w2) < 0.03


def test_it_has_the_bits_of_the_simulator(chip):
    """The hashes are from the same calls with MESHTWIN_TARGET=ttnn, on TTNN 0.81.1 and ttsim 1.10.0."""
    random, matrices = np.random.default_rng(1), [(64, 5), (5, 64, 40), (5, 40, 64), (5, 64, 40)]

    def drawn(*shape):
        return torch.from_numpy(random.standard_normal(shape).astype(np.float32)).bfloat16()

    def layer(biases, **options):
        weights = [nn.LazyWeight(drawn(*shape) / 4, dtype=None) for shape in matrices]
        options |= {name: nn.LazyWeight(drawn(*shape) / 4, dtype=None) for name, shape in biases.items()}
        return nn.MoE(*weights, top_k=2, mesh_device=chip, **options)

    biases = {"router_bias": (5,), "w1_bias": (5, 40), "w2_bias": (5, 64), "w3_bias": (5, 40)}
    plain, clamped = layer({}), layer(biases, swiglu_limit=2.0, normalize=False)
    results = (each.run_torch(drawn(rows, 64)) for each, rows in ((plain, 1), (plain, 40), (clamped, 1)))
    hashes = [hashlib.sha256(each.float().numpy().tobytes()).hexdigest()[:16] for each in results]
    assert hashes == ["2604e2fdcd9079be", "277a00971bd56e1d", "3c3aa266b29d4049"]


def test_a_comparison_sees_the_rounding_of_the_scores(chip, weights):
    with ttnn.compare() as found:
        build(chip, weights | {"router": torch.randn(DIM, EXPERTS)}, top_k=2).run_torch(torch.randn(8, DIM))
    (scores,) = (each for each in found.lines if each.op == "linear")
    assert 0.0005 < scores.own_error < 0.005


def test_a_row_has_the_same_bits_whatever_its_neighbours_choose(chip, weights):
    layer, x = build(chip, weights, top_k=2), torch.randn(20, DIM)
    assert torch.equal(layer.run_torch(x), torch.cat([layer.run_torch(row) for row in x.split(1)]))


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"top_k": 6}, "top_k is 6; .* from 1 to 5"),
        ({"w1": torch.ones(DIM, HIDDEN)}, {}, r"w1 has shape \[40, 50\]"),
        ({"w2": torch.ones(EXPERTS, DIM, HIDDEN)}, {}, r"w2 .* must be \[5, 50, 40\]"),
        ({}, {"w1_bias": torch.ones(EXPERTS, HIDDEN)}, "w1_bias must be a LazyWeight"),
        ({}, {"swiglu_alpha": 2}, "only the gate of swiglu_limit"),
        ({}, {"normalize": "no"}, "normalize must be True or False"),
        ({}, {"ccl_dtype": ttnn.uint16}, "ccl_dtype is"),
        ({}, {"swiglu_limit": 7, "activation": ttnn.UnaryOpType.GELU}, "a gate of its own"),
        ({}, {"swiglu_limit": 0}, "swiglu_limit is 0"),
    ],
)
def test_mistakes_are_named(chip, weights, changes, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build(chip, weights | changes, **{"top_k": 2} | options)


def test_rows_of_another_width_are_refused(chip, weights):
    with pytest.raises(ValueError, match="needs a width of 40"):
        build(chip, weights, top_k=1)(ttnn.zeros([1, 1, 2, 64], ttnn.bfloat16, ttnn.TILE_LAYOUT, chip))
