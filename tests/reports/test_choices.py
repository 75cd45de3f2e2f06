"""`compare()` tells a changed choice from a rounding error."""

import json

import pytest
import torch

import meshtwin as ttnn
from checkpoints import lively
from helpers import meshtwin, output_of, put, read
from meshtwin import nn


def scores():
    """The best is column 9. In row 0 by far; in row 1 bfloat16 makes a tie; and in row 2 float32 has one too."""
    x = -torch.arange(64.0).repeat(1, 1, 3, 1) - 1
    x[..., 3], x[..., 9] = 1, torch.tensor([2, 1.001, 1])
    return x


@pytest.mark.filterwarnings("ignore::meshtwin.UnverifiedWarning")
@pytest.mark.parametrize(
    "choose",
    [
        lambda mesh: ttnn.topk(put(mesh, scores()), 1, stable=True),
        lambda mesh: ttnn.topk(put(mesh, -scores().mT), 1, 2, False, stable=True),
        lambda mesh: ttnn.argmax(put(mesh, scores()), -1),
    ],
)
def test_a_tie_that_rounding_made_is_a_changed_choice(ring, choose, tmp_path):
    with ttnn.compare() as found:
        choose(ring)
    (choice,) = found.choices
    assert (choice.rows, choice.changed, choice.tied, choice.gap) == (3, 1, 1, pytest.approx(0.001, rel=0.01))
    assert not found.gaps
    found.write_json(tmp_path / "report.json")
    found.write_html(tmp_path / "report.html")
    assert json.loads((tmp_path / "report.json").read_text())["choices"] == [vars(choice)]
    assert all(
        "1 of 3 rows chose otherwise" in each for each in (found.table(), (tmp_path / "report.html").read_text())
    )


def test_an_earlier_error_swaps_two_scores_and_the_ideal_follows_the_chip(chip):
    x, y = scores()[:, :, :1], torch.zeros(1, 1, 1, 64)
    x[..., 9], y[..., 9] = 256.9, -255.5  # which add up to 1.4, but in bfloat16 to 0
    with ttnn.compare() as found:
        values, indices = ttnn.topk(ttnn.add(put(chip, x), put(chip, y)), 1)
        assert (read(indices).item(), found.ideal(values)[0].item()) == (3, 1)
    assert [(each.changed, each.tied) for each in found.choices] == [(1, 0)]


def test_another_order_of_the_same_entries_is_no_change(chip):
    with ttnn.compare() as found:
        ttnn.topk(put(chip, scores()), 2)
    assert not found.choices and "Changed choices" not in found.table()


def test_a_mixture_whose_tokens_are_rerouted(chip):
    block = lively("gpt_oss", num_local_experts=32, num_experts_per_tok=4, num_hidden_layers=1).model.layers[0].mlp
    both, x = block.experts.gate_up_proj, torch.randn(1, 200, 72)
    block.experts.gate_up_proj_bias.zero_(), block.experts.down_proj_bias.zero_()
    weights = block.router.weight.T, both[..., ::2], block.experts.down_proj, both[..., 1::2]
    with ttnn.compare() as found:
        options = {"router_bias": nn.LazyWeight(block.router.bias), "top_k": 4, "swiglu_limit": 7, "mesh_device": chip}
        ours, theirs = nn.MoE(*map(nn.LazyWeight, weights), **options).run_torch(x), block(x)[0]
    far = ((ours - theirs).norm(dim=-1) > 0.1 * theirs.norm(dim=-1)).sum()
    assert 0 < far == found.choices[0].changed
    assert found.calls[-1].accumulated_error < 0.03 and not found.gaps
    assert found.divergence.cause.endswith("rows are right; see the changed choices")


@pytest.mark.slow
def test_ranks_report_the_device_with_the_most_changes(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import torch, ttnn\n"
        "mesh = ttnn.open_mesh_device(ttnn.MeshShape(1, 2))\n"
        "x = torch.tensor([[2.0, 1], [1, 1.001]])\n"
        "x = ttnn.from_torch(x, ttnn.bfloat16, device=mesh, mesh_mapper=ttnn.ShardTensorToMesh(mesh, 0))\n"
        "ttnn.argmax(x, -1)\n"
    )
    output_of(meshtwin("run", "--ranks=2", f"--compare-json={tmp_path / 'report.json'}", script))
    (choice,) = json.loads((tmp_path / "report.json").read_text())["choices"]
    assert (choice["line"], choice["rows"], choice["changed"]) == (5, 1, 1)
