"""Mixtures of experts against transformers, on tiny random checkpoints. Only the slow test downloads one."""

import json
from collections import defaultdict

import pytest
import safetensors.torch
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import meshtwin as ttnn
from checkpoints import complaint, edited, lively, report, save
from helpers import PROGRAMS, error, meshtwin, output_of, printed_by
from meshtwin.models import load_model, load_on_mesh, on_mesh
from meshtwin.models.checkpoint import weight_file
from meshtwin.models.checkpoint.loading import Checkpoint
from meshtwin.models.families.float32 import Float32

pytestmark = pytest.mark.filterwarnings("error::meshtwin.UnverifiedWarning")

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
YARN = {"rope_type": "yarn", "original_max_position_embeddings": 32, "factor": 8.0, "truncate": False}
OF_GRANITE = {"tie_word_embeddings": True}
OF_GRANITE |= {"embedding_multiplier": 3, "residual_multiplier": 0.6, "attention_multiplier": 0.1, "logits_scaling": 2}
FAMILIES = {
    "mixtral": {"num_local_experts": 5, "num_experts_per_tok": 2, "sliding_window": 20},
    "qwen3_moe": {"num_experts": 70, "num_experts_per_tok": 9, "moe_intermediate_size": 20, "mlp_only_layers": [0]},
    "granitemoe": {"num_local_experts": 6, "num_experts_per_tok": 3, "head_dim": 12, **OF_GRANITE},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 9, "rope_scaling": YARN},
}


def mixture(family, **changes):
    """With biases and sinks that matter, and gates that reach gpt-oss's limit."""
    model = lively(family, **FAMILIES[family] | changes)
    for name, weight in model.named_parameters():
        if name.endswith(("_proj_bias", "sinks")):
            weight += 3 * torch.randn_like(weight) if "down" not in name else torch.randn_like(weight)
    return model


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    models = {family: mixture(family) for family in FAMILIES}
    return {family: (model, save(model, tmp_path_factory.mktemp(family))) for family, model in models.items()}


def float32_logits(folder, ids):
    plain = Float32(Checkpoint(folder))
    return plain.head(plain.trace(ids, lambda: None)["norm.out"])


def rewritten(folder, to, tensors, **config):
    """A copy of the checkpoint, with these tensors in one file."""
    edited(folder, to, "config.json", **config)
    for each in to.glob("model*"):
        each.unlink()
    safetensors.torch.save_file({name: x.clone() for name, x in tensors.items()}, to / "model.safetensors")
    return to


@pytest.mark.parametrize("family", FAMILIES)
def test_float32_is_that_of_transformers_however_the_experts_are_stored(saved, family, tmp_path):
    (plain, folder), ids = saved[family], torch.randint(300, (40,))
    for each in (folder, rewritten(folder, tmp_path / "as-in-memory", plain.state_dict())):
        assert error(float32_logits(each, ids), plain(ids[None]).logits[0]) < 1e-5


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("mesh", "limit"), [("1x1", 0.035), ("1x8", 0.035), ("2x3", 0.06)])
def test_each_family_prefills_and_decodes_as_transformers_does(saved, family, mesh, limit):
    (plain, folder), ids, seen = saved[family], torch.randint(300, (1, 44)), defaultdict(list)
    with load_on_mesh(folder, mesh) as model, model.transformer.observe(lambda it: seen[it.name].append(it.to_torch())):
        outs = [model(ids[:, :36])]
        for at in range(36, 44):
            outs.append(model(ids[:, at : at + 1], past_key_values=outs[-1].past_key_values))
    seen = {name: torch.cat(each) for name, each in seen.items()}
    logits, expected = torch.cat([each.logits[0] for each in outs]), plain(ids).logits[0]
    errors = (logits - expected).norm(dim=1) / expected.norm(dim=1)
    assert max(errors[:36].median(), errors[36:].median()) < 2 * limit  # a few tokens go to other experts

    x, taken = seen["layers.1.mlp.input"], seen["layers.1.mlp.router.out"] != 0
    weights = Checkpoint(folder).sites[1].read()
    assert (taken.sum(1) == plain.config.num_experts_per_tok).all()
    assert (taken == weights.choose(x)).all(1).float().mean() > 0.85
    assert error(seen["layers.1.mlp.out"], weights(x, taken)) < limit


@pytest.mark.parametrize("mesh", ["1x1", "2x2"])
def test_a_routed_decode_is_one_trace_with_the_same_bits(saved, mesh, monkeypatch):
    def logits(trace):
        with load_on_mesh(saved["gpt_oss"][1], mesh, trace=trace) as model:
            model.transformer.setup_caches(2)
            return torch.stack([model.transformer.decode([7 * at, 299 - at], [at, at]) for at in range(6)])

    captures, begin = [], ttnn.begin_trace_capture
    monkeypatch.setattr(ttnn, "begin_trace_capture", lambda mesh: captures.append(mesh) or begin(mesh))
    assert torch.equal(logits(True), logits(False))
    assert len(captures) == 1


def test_mxfp4_weights_are_those_that_transformers_reads(tmp_path):
    plain, ids = mixture("gpt_oss", hidden_size=64, intermediate_size=96), torch.randint(300, (20,))
    tensors = plain.state_dict()
    for name in [each for each in tensors if each.endswith("_proj")]:
        experts, inputs, outputs = (weight := tensors.pop(name)).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
        values = convert_moe_packed_tensors(tensors[f"{name}_blocks"], tensors[f"{name}_scales"])
        weight.copy_(values if values.shape == weight.shape else values.mT)  # which depends on transformers' release
    folder = save(plain, tmp_path / "plain")
    packed = rewritten(folder, tmp_path / "packed", tensors, quantization_config={"quant_method": "mxfp4"})
    assert error(float32_logits(packed, ids), plain(ids[None]).logits[0]) < 1e-5
    with load_on_mesh(folder, "1x1") as one, load_on_mesh(packed, "1x1") as other:
        assert torch.equal(one(ids[None]).logits, other(ids[None]).logits)
    options = "Hi", "--mesh=1x1", "--max-new-tokens=4", "--compare"
    assert len({report("generate", each, *options)["float32_text"] for each in (folder, packed)}) == 1
    assert error(Checkpoint(packed).load_plain_model()(ids[None]).logits.detach(), plain(ids[None]).logits) < 1e-5

    tensors[f"{name}_scales"][1, 2, 0] = 255
    broken = rewritten(packed, tmp_path / "broken", tensors)
    assert f"{name}_scales stands for NaN" in complaint("generate", broken, "Hi", "--mesh=1x1")


@pytest.mark.parametrize("is_aligned", [True, False])
def test_a_header_is_not_parsed_again_for_each_expert(tmp_path, monkeypatch, is_aligned):
    tensors = {str(each): torch.rand(3, 5).mul(99).to(each) for each in (torch.bfloat16, torch.float16, torch.float32)}
    tensors |= {"bytes": torch.arange(7, dtype=torch.uint8), "scalar": torch.tensor(2.0)}
    data = safetensors.torch.save(tensors | {"empty": torch.ones(0, 2), "rare": torch.arange(3)})
    length = int.from_bytes(data[:8], "little")
    shifted = (length + 1).to_bytes(8, "little") + data[8 : 8 + length] + b" " + data[8 + length :]
    (path := tmp_path / "model.safetensors").write_bytes(data if is_aligned else shifted)
    file = weight_file.WeightFile(path)
    assert (file.read("empty").shape, file.read("rare").tolist()) == ((0, 2), [0, 1, 2])
    if is_aligned:
        monkeypatch.delattr(weight_file, "safe_open")
    for name, expected in tensors.items():
        file.read(name).zero_()  # which must not reach the file
        torch.testing.assert_close(file.read(name), expected, rtol=0, atol=0)


def test_eval_gives_the_rerouted_tokens_and_what_they_cost(saved):
    options = "eval", saved["mixtral"][1], "--mesh=1x1", "--precision=performance", "--max-tokens=200", "--context=100"
    for score in report(*options)["results"]:
        assert 0 < score["rerouted"]["1"] < 0.5
        assert 0.05 < score["parts"]["routing"]["kl_share"] < 1
        assert 0.8 < score["kl_explained"] < 1.2
    assert "go to other experts" in printed_by(*options, "--no-stand-in")


def test_routing_is_not_blamed_where_every_expert_is_chosen(tmp_path):
    folder = save(mixture("mixtral", num_experts_per_tok=5), tmp_path)
    (score,) = report("eval", folder, "--mesh=1x1", "--precision=accuracy", "--max-tokens=40", "--no-stand-in")[
        "results"
    ]
    assert score["rerouted"] == {"0": 0, "1": 0}
    assert score["parts"]["routing"]["kl_share"] == 0 < score["parts"]["mlp"]["kl_share"]


def test_tune_makes_a_plan_that_counts_every_expert(saved, tmp_path):
    folder, plan = saved["qwen3_moe"][1], tmp_path / "plan.json"
    found = report("tune", folder, "--mesh=1x1", "--max-kl=9", "--max-tokens=64", f"--output={plan}")
    attention, mlps = 72 * 24 * (6 + 3 + 3 + 6), 3 * 72 * (100 + 70 * 20)
    assert found["weight_bytes"] == round((2 * attention + mlps + 72 * 300) * 9 / 16)
    assert json.loads(plan.read_text())["layers"][1]["down"]["dtype"] == "bfloat4_b"
    assert report("generate", folder, "Hi", "--mesh=1x2", f"--plan={plan}", "--max-new-tokens=2")


def test_what_takes_only_mlps_refuses_a_mixture(saved):
    plain, folder = saved["granitemoe"]
    for command in (["mlp", folder], ["eval", folder, "--on-mesh=mlp"], ["generate", folder, "Hi", "--on-mesh=mlp"]):
        assert "runs on a mesh only as a whole" in complaint(*command)
    for call in (lambda: load_model(folder), lambda: on_mesh(plain, "1x1")):
        with pytest.raises(ValueError, match="runs on a mesh only as a whole"):
            call()


def test_a_faulty_checkpoint_is_named(saved, tmp_path):
    folder = saved["mixtral"][1]
    tensors = {
        name: x for file in folder.glob("*.safetensors") for name, x in safetensors.torch.load_file(file).items()
    }
    del tensors[lost := "model.layers.1.block_sparse_moe.experts.3.w2.weight"]
    faults = {
        f"lacks the tensor {lost}": rewritten(folder, tmp_path / "lacking", tensors),
        "num_experts_per_tok = 6": edited(folder, tmp_path / "many", "config.json", num_experts_per_tok=6),
        "logits_scaling = 0": edited(saved["granitemoe"][1], tmp_path / "zero", "config.json", logits_scaling=0),
        "but config.json says [4, 72]": edited(folder, tmp_path / "few", "config.json", num_local_experts=4),
    }
    for message, each in faults.items():
        assert message in complaint("generate", each, "Hi", "--mesh=1x1")


@pytest.mark.slow
def test_granite_answers_on_each_mesh_with_the_same_bits_on_two_ranks():
    def digests(meshes, *options):
        return output_of(meshtwin("run", "--strict", *options, PROGRAMS / "whole_model.py", GRANITE, *meshes))

    alone = digests(["1x1", "1x8", "8x4"]).splitlines()
    assert len(alone) == 3 and all("Paris" in each for each in alone)
    assert digests(["1x8", "8x4"], "--ranks", 2).splitlines() == alone[1:]
