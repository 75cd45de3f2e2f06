"""`eval`, `tune` and plans for whole models, on tiny random checkpoints."""

import json
import math
import random
import shutil
import string
from types import SimpleNamespace

import pytest
import torch
import transformers

import meshtwin as ttnn
from checkpoints import FIXTURES, complaint, edited, interrupt_search, report, save, tiny
from helpers import invoke, printed_by
from meshtwin.models import load_on_mesh, on_mesh

TEXT = "A prism parts the light of the sun into its colours, and a second one puts them together again, as white."
SHORT = ["--max-tokens", 120]
ONE = ["--mesh", "1x1", "--no-stand-in"]
BF16, BF4 = {"dtype": "bfloat16", "fidelity": "HiFi4"}, {"dtype": "bfloat4_b", "fidelity": "LoFi"}
KEYS = "wqkv", "wo", "cache", "gate", "up", "down"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    return save(tiny(), tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    (path := tmp_path_factory.mktemp("text") / "text").write_text(TEXT)
    return path


def plan_with(path, second_layer=(), **changes):
    """All in bfloat16, but for the changes."""
    layers = [dict.fromkeys(KEYS, BF16), dict.fromkeys(KEYS, BF16) | dict(second_layer)]
    model = {"name": "tiny", "layers": 2, "dim": 64, "hidden_dim": 160}
    plan = {"format": "meshtwin-plan", "version": 2, "chip": "wormhole_b0", "on_mesh": "all", "model": model}
    path.write_text(json.dumps(plan | {"head": BF16, "layers": layers} | changes))
    return path


@pytest.mark.parametrize(
    ("family", "mesh", "changes"),
    [
        ("llama", "2x2", {}),
        ("mistral", "1x2", {"sliding_window": 16}),
        ("qwen2", "1x1", {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1}),
        ("qwen3", "1x1", {"tie_word_embeddings": True}),
        ("phi3", "1x1", {}),
    ],
)
@torch.no_grad()
def test_eval_scores_what_load_on_mesh_computes(tmp_path, text, family, mesh, changes):
    torch.manual_seed(0)
    model = tiny(family, **changes)
    ids = transformers.AutoTokenizer.from_pretrained(save(model, tmp_path))(TEXT, return_tensors="pt").input_ids
    with load_on_mesh(tmp_path, mesh, context=512) as whole:
        log_q, log_p = (each(ids[:, :-1]).logits[0].double().log_softmax(-1) for each in (whole, model))
    found = report("eval", tmp_path, "--mesh", mesh, "--precision", "accuracy", "--text-file", text)
    ours, stand_in = found["results"]
    assert found["on_mesh"] == "all" and "The whole model" in found["scope"]
    assert found["float32_perplexity"] == pytest.approx(model(ids, labels=ids).loss.exp().item(), 1e-4)
    assert ours["kl"] == pytest.approx((log_p.exp() * (log_p - log_q)).sum(-1).mean().item(), 1e-3)
    assert 0 < stand_in["kl"] < ours["kl"]
    assert ours["kl_explained"] == pytest.approx(1, abs=0.05)
    assert list(ours["parts"]) == ["embedding", "norms", "attention", "mlp", "residual", "head"]
    assert all(0 < each["error"] < 0.06 for each in ours["parts"].values())
    assert sum(each["kl_share"] for each in ours["parts"].values()) == pytest.approx(1)


@pytest.mark.parametrize(
    ("key", "part"), [("wqkv", "attention"), ("wo", "attention"), ("cache", "attention"), ("down", "mlp")]
)
def test_the_coarse_part_gets_the_blame(folder, tmp_path, key, part):
    plan = plan_with(tmp_path / "plan.json", {key: BF4})
    (score,) = report("eval", folder, *ONE, "--plan", plan, *SHORT)["results"]
    first, second = (each[part] for each in score["layers"])
    assert second["kl_share"] > 0.85 and second["error"] > 4 * first["error"]
    assert score["accumulated_error"][1] > 2 * score["accumulated_error"][0]


def test_a_share_is_the_kl_that_the_part_causes_alone(folder, tmp_path):
    plans = [
        plan_with(tmp_path / "head", head=BF4),
        plan_with(tmp_path / "mlp", {"up": BF4}),
        plan_with(tmp_path / "both", {"up": BF4}, head=BF4),
    ]
    head, mlp, both = report("eval", folder, *ONE, *(f"--plan={each}" for each in plans), "--max-tokens", 500)[
        "results"
    ]
    for part, alone in [("head", head), ("mlp", mlp)]:
        assert both["parts"][part]["kl_share"] * both["kl"] == pytest.approx(alone["kl"], rel=0.15)


def test_costs(folder, tmp_path):
    plan = plan_with(tmp_path / "plan.json", {"wo": BF4, "cache": BF4})
    (score,) = report("eval", folder, *ONE, "--plan", plan, "--max-tokens", 8, "--no-by-part")["results"]
    wide, wo = 2 * (4 * 64 * 64 + 3 * 64 * 160) - 64 * 64 + 64 * 256, 64 * 64
    assert (score["weight_bytes"], score["phases"]) == (2 * wide + wo * 9 / 16, (4 * wide + wo) / 1024)
    assert score["cache_bytes_per_token"] == 128 * (2 + 9 / 16) and score["parts"] == {}


def test_intervals_narrow_until_the_notice_goes(folder, tmp_path):
    """Random letters, so that the start of the text is a fair sample of the rest."""
    (text := tmp_path / "text").write_text("".join(random.Random(0).choices(string.ascii_letters, k=2401)))
    options = ["eval", folder, *ONE, "--precision", "performance", "--no-by-part", "--text-file", text]
    options += ["--context", 32, "--max-tokens"]
    few, some, many = (report(*options, count) for count in (4, 150, 2401))
    assert few["results"][0]["kl_margin"] is None and "too short to trust" in some["notice"] and not many["notice"]
    assert some["notice"] in printed_by(*options, 150)
    (rough,), (fine,) = some["results"], many["results"]
    assert abs(rough["kl"] - fine["kl"]) < rough["kl_margin"] + fine["kl_margin"]
    assert 2 * fine["kl_margin"] < rough["kl_margin"] < 8 * fine["kl_margin"]
    independent = 1.96 * math.sqrt(fine["top1_agreement"] * (1 - fine["top1_agreement"]) / 2400)
    assert 0.7 * independent < fine["top1_agreement_margin"] < 2 * independent


def test_a_text_longer_than_one_batch_and_a_window_longer_than_one_chunk(folder):
    found = report("eval", folder, *ONE, "--precision", "accuracy", "--context", 700, "--max-tokens", 4200)
    assert found["tokens"] == 4199 and found["results"][0]["kl_explained"] == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("options", [[], ["--on-mesh", "mlp"], ["--no-by-part"]])
def test_tables_and_plots_say_what_ran_where(folder, tmp_path, options):
    plot = tmp_path / "plot.svg"
    out = printed_by("eval", folder, *ONE, "--precision", "accuracy", "--max-tokens", 20, "--plot", plot, *options)
    for shown in (out, plot.read_text()):
        assert ("Only the MLPs" if "mlp" in options else "The whole model") in shown
        assert ("share of the KL" in shown) == (not options)
    assert 'id="legend_1"' in plot.read_text() and "±" in out and "phases" in out
    assert out.index("perplexity") < (out + "each layer").index("each layer")


def test_machines_stand_side_by_side(folder):
    options = ["eval", folder, "--no-stand-in", "--precision", "accuracy", "--max-tokens", 20]
    both = report(*options, "--machine", "n150", "--machine", "n300")["results"]
    assert [(each["machine"], each["mesh"], each["chip"]) for each in both] == [
        ("n150", "1x1", "wormhole_b0"),
        ("n300", "1x2", "wormhole_b0"),
    ]
    with ttnn.machine("n300"):
        assert report(*options)["results"] == both[1:]
    assert report(*options, "--machine", "N300", "--machine", "n300")["results"] == both[1:]
    assert "does not fit" in complaint(*options, "--machine", "n150", "--mesh", "2x2")
    assert "n151" in complaint(*options, "--machine", "n151")


def test_a_plan_keeps_to_its_chip(folder, tmp_path):
    plan = plan_with(tmp_path / "plan.json", chip="blackhole")
    for command, *options in [["eval"], ["mlp"], ["generate", "Once"], ["generate", "Once", "--on-mesh", "mlp"]]:
        assert "made for the chip blackhole" in complaint(command, folder, *options, "--mesh", "1x1", "--plan", plan)
    for load in (on_mesh, load_on_mesh):
        with pytest.raises(ValueError, match="made for the chip blackhole"):
            load(folder, "1x1", plan)
    assert report("mlp", folder, "--mesh", "1x1", "--plan", plan_with(plan, chip=None))["pcc"] > 0.999


def test_each_chip_runs_its_own_plan(folder, tmp_path):
    short, plan = ["--max-tokens", 40], tmp_path / "p150.json"
    assert report("tune", folder, "--machine", "p150", "--max-kl", 1, "-o", plan, *short)["chip"] == "blackhole"
    plans = "accuracy", plan, plan_with(tmp_path / "n150.json")
    options = ["--machine", "n150", "--machine", "p150", "--no-stand-in", "--json", *short]
    result = invoke("eval", folder, *options, *(f"--precision={each}" for each in plans))
    scores = json.loads(result.stdout)["results"]
    assert [each["chip"] for each in scores] == ["wormhole_b0", "blackhole", "blackhole", "wormhole_b0"]
    assert scores[0]["kl"] != scores[1]["kl"] and "so it does not run on n150" in result.stderr
    version_1 = FIXTURES / "plan-v1.json"
    assert "made for the chip wormhole_b0" in complaint("mlp", folder, "--machine", "p150", "--plan", version_1)


def test_a_faulty_plan_is_refused_by_key(folder, tmp_path):
    for changes, message in [
        ({"chip": "grayskull"}, "choose from wormhole_b0, blackhole, null"),
        ({"on_mesh": "mlp"}, "'head' is needed with 'all', and only then"),
        ({"head": {"dtype": "bfloat16"}}, "head lacks the key 'fidelity'"),
        ({"second_layer": {"wq": BF4}}, "layers[1] has the unknown key 'wq'; did you mean 'wqkv'?"),
        ({"version": 1}, "version 1 has the unknown key 'chip'"),
    ]:
        assert message in complaint("eval", folder, "--plan", plan_with(tmp_path / "plan.json", **changes))
    options = ["eval", folder, *ONE, "--max-tokens", 8, "--plan", FIXTURES / "plan-v1.json"]
    assert report(*options)["on_mesh"] == "mlp" and "has version 1" in complaint(*options, "--on-mesh", "all")
    assert "--on-mesh mlp for every precision" in invoke(*options, "--precision", "accuracy").stderr


def test_a_model_too_large_is_refused_before_its_weights_are_read(folder, tmp_path):
    huge = edited(folder, tmp_path / "model", "config.json", intermediate_size=2**27)
    for weights in huge.glob("*.safetensors"):
        weights.unlink()
    for command, *options in [["eval"], ["tune", "--max-kl", 1, "-o", tmp_path / "p"]]:
        assert "GB of DRAM" in complaint(command, huge, *options, "--mesh", "1x1")


@pytest.fixture(scope="module")
def tuning(folder, tmp_path_factory):
    plan = tmp_path_factory.mktemp("plans") / "plan.json"
    arguments = ["tune", folder, "--mesh", "1x2", "--max-kl", 0.008, *SHORT]
    return arguments, plan, report(*arguments, "-o", plan)


def test_tune(folder, tuning):
    _, plan, found = tuning
    accuracy, performance, tuned = found["held_back"]["results"]
    assert found["search_kl"] <= found["max_kl"] and tuned["kl"] < performance["kl"]
    assert all(tuned[cost] < accuracy[cost] for cost in ("weight_bytes", "cache_bytes_per_token", "phases"))
    assert report("eval", folder, "--mesh", "1x2", "--held-back", "--plan", plan, *SHORT)["results"][0] == tuned
    written = json.loads(plan.read_text())
    assert (written["version"], written["chip"], written["on_mesh"]) == (2, "wormhole_b0", "all")
    assert [each.name for each in plan.parent.iterdir()] == ["plan.json"]


def test_generate_follows_a_plan(folder, tuning, tmp_path):
    options = ["generate", folder, "Once", "--mesh", "1x2", "--max-new-tokens", 8, "--plan"]
    assert report(*options, tuning[1])["on_mesh"] == "all"
    fine, coarse = plan_with(tmp_path / "fine"), plan_with(tmp_path / "coarse", dict.fromkeys(KEYS, BF4), head=BF4)
    assert report(*options, fine)["text"] != report(*options, coarse)["text"]


def test_a_larger_cache_is_worth_more(tuning, tmp_path):
    def cache_bytes(tokens):
        return report(*tuning[0], "-o", tmp_path / "p", "--cache-tokens", tokens)["cache_bytes_per_token"]

    assert cache_bytes(10**9) < cache_bytes(1)


def test_an_interrupted_search_resumes_and_needs_few_runs(tuning, tmp_path, monkeypatch):
    arguments, plan, _ = tuning
    worked_out = interrupt_search(monkeypatch, at=2)
    assert invoke(*arguments, "-o", tmp_path / "plan.json").exit_code != 0
    resumed = invoke(*arguments, "-o", tmp_path / "plan.json")
    assert "holds 1 results" in resumed.stderr and "The whole model" in resumed.stdout and "phases" in resumed.stdout
    assert (tmp_path / "plan.json").read_text() == plan.read_text()
    assert sum("steps" in name for name in worked_out) <= 4


def test_the_decoder_config_of_tt_transformers(folder, tmp_path):
    config = tmp_path / "decoders.json"
    options = ["tune", folder, "--mesh", "1x1", "--max-tokens", 40, "-o", tmp_path / "p", "--decoder-config-file"]
    found = report(*options, config, "--max-kl", 10)
    assert found["head"] == {"dtype": "bfloat8_b", "fidelity": "HiFi2"}
    linears = "LI_FF1_FF3", "LI_FF2", "LI_QKV_PREFILL", "LI_QKV_DECODE", "LI_O_PREFILL", "LI_O_DECODE"
    smallest = {
        "precision_cfg": dict.fromkeys(["FF1_FF3", "FF2", "WQKV", "WO", "KV_CACHE"], "BFP4"),
        "fidelity_cfg": dict.fromkeys(linears, "LOFI") | {"SDPA_PREFILL": "HIFI4", "SDPA_DECODE": "HIFI2"},
    }
    assert json.loads(config.read_text()) == {"decoders": {"0": smallest, "1": smallest}}
    layers = report(*options, config, "--max-kl", 0.004)["layers"]
    names = {"bfloat16": "BF16", "bfloat8_b": "BFP8", "bfloat4_b": "BFP4"}
    for layer, decoder in zip(layers, json.loads(config.read_text())["decoders"].values(), strict=True):
        dtypes = [names[layer[key]["dtype"]] for key in ("up", "down", "wqkv", "wo", "cache")]
        assert list(decoder["precision_cfg"].values()) == dtypes and layer["gate"] == layer["up"]
    other = shutil.copy(folder / "config.json", tmp_path)
    for arguments, message in [
        ([other], "exists and was not made from"),
        ([tmp_path / "p"], "is where the plan"),
        ([config, "--on-mesh", "mlp"], "is for a whole model"),
    ]:
        assert message in complaint(*options, *arguments, "--max-kl", 1)


def test_tune_replaces_only_a_plan_for_the_same_model_and_chip(folder, tmp_path):
    plan, config = tmp_path / "plan.json", tmp_path / "decoders.json"
    options = ["--mesh", "1x1", "--max-tokens", 8, "--max-kl", 10, "-o"]
    assert "Replacing" not in invoke("tune", folder, *options, plan, "--decoder-config-file", config).stderr
    written = plan.read_text(), config.read_text()
    torch.manual_seed(1)
    namesake, fine_tuned = save(tiny(), tmp_path / folder.name), shutil.copytree(folder, tmp_path / "fine-tuned")
    for arguments, message in [
        ([namesake, *options, plan], "is a plan for another model"),
        ([fine_tuned, *options, plan, "--on-mesh", "mlp"], "is a plan for another model"),
        ([folder, *options, plan, "--machine", "p150"], "is a plan for the chip wormhole_b0"),
        ([namesake, *options, tmp_path / "other.json", "--decoder-config-file", config], "was not made from"),
    ]:
        assert message in complaint("tune", *arguments)
    assert (plan.read_text(), config.read_text()) == written and not list(tmp_path.glob("*.search"))
    assert f"Replacing {plan}" in invoke("tune", folder, *options, plan).stderr


def test_a_budget_out_of_reach(folder, tmp_path):
    assert "out of reach" in complaint("tune", folder, "--mesh", "1x1", "--max-kl", 1e-9, "-o", tmp_path / "p", *SHORT)


def test_the_search_keeps_to_plans_that_fit(folder, tmp_path, monkeypatch):
    room = SimpleNamespace(num_banks=1, total_bytes_free_per_bank=460_000)
    monkeypatch.setattr(ttnn, "get_memory_view", lambda *_: room)
    options = ["tune", folder, "--mesh", "1x1", "--max-tokens", 40, "-o", tmp_path / "p", "--max-kl"]
    assert "with the largest plan that fits the DRAM" in complaint(*options, 1e-9)
    scored = report(*options, 0.01)["held_back"]["results"]
    assert [each["precision"] for each in scored] == ["performance", str(tmp_path / "p")]
