"""Whole models, on tiny random checkpoints. Only the last test downloads one."""

import json
import re

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from helpers import error, invoke, printed_by
from meshtwin.cli.journal import Journal
from meshtwin.models import load_model, on_mesh

SIZES = {"hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 2, "vocab_size": 256, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32, "initializer_range": 0.1}
SHORT = ["--max-tokens", 120]


def tiny(family="llama", **changes):
    config = transformers.AutoConfig.for_model(family, **SIZES | {"bos_token_id": 1, "eos_token_id": 2} | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def save(model, folder):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    model.save_pretrained(folder, max_shard_size="100KB")
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    return save(tiny(), tmp_path_factory.mktemp("model"))


def report(*arguments):
    return json.loads(printed_by(*arguments, "--json"))


def complaint(*arguments):
    result = invoke(*arguments)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1), result.output
    return result.stderr


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "phi3"])
@pytest.mark.parametrize("mesh", ["2x2", (1, 8)])
@torch.no_grad()
def test_each_family(tmp_path, family, mesh):
    model, inputs = tiny(family), [torch.randint(256, shape) for shape in [(1, 1), (3, 50)]]
    before = [model(each).logits for each in inputs]
    with on_mesh(model, mesh, "accuracy") as swap:
        on_the_mesh = [model(each).logits for each in inputs]
        assert "attention, norms and embeddings stay in PyTorch" in repr(swap)
    assert all(0 < error(*pair) < 0.1 for pair in zip(on_the_mesh, before, strict=True))
    assert torch.equal(model(inputs[1]).logits, before[1])
    stored = load_model(save(model, tmp_path))
    assert not any("mlp." in name for name, _ in stored.named_parameters())
    with on_mesh(stored, mesh):
        assert torch.equal(stored(inputs[1]).logits, on_the_mesh[1])
        assert all(torch.equal(stored.state_dict()[name], each) for name, each in model.state_dict().items())


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"hidden_act": "mish"}, "activation 'mish'"),
        ("llama", {"mlp_bias": True}, "has a bias"),
        ("mixtral", {}, "mixture of experts"),
        ("gpt2", {}, "no gated MLP"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantised with awq"),
    ],
)
def test_what_it_would_get_wrong_is_refused(family, changes, message):
    with pytest.raises(ValueError, match=message):
        on_mesh(tiny(family, **changes), "2x2")


@pytest.mark.parametrize(("mesh", "mode"), [("8x4", "decode"), ("1x8", "prefill"), ("1x1", "decode")])
def test_mlp(folder, mesh, mode):
    options = ["mlp", folder, "--mesh", mesh, "--layer", 1, "--text", "Hello there", "--mode", mode]
    accurate, quick = report(*options), report(*options, "--precision", "performance")
    assert (accurate["backend"], accurate["rows"], accurate["mode"]) == ("cpu", 11, mode) and accurate["seconds"] > 0
    assert accurate["pcc"] > 0.999 and accurate["relative_error"] < 0.06 < quick["relative_error"] < 0.3


def test_mistakes_get_one_line(folder, tmp_path):
    for arguments, message in [
        (["mlp", tmp_path], "has no config.json"),
        (["mlp", "./no/such folder"], "neither a folder"),
        (["mlp", folder, "--mesh", "8by4"], "is not a mesh"),
        (["mlp", folder, "--layer", 2], "--layer"),
        (["mlp", folder, "--mode", "Decode"], "--mode"),
        (["mlp", folder, "--precision", "best"], "not accuracy, performance"),
        (["generate", folder, " "], "PROMPT is empty"),
        (["eval", folder, "--text-file", tmp_path / "none.txt"], "none.txt"),
        (["eval", folder, "--plot", tmp_path / "plot.doc"], "names no format"),
        (["tune", folder, "--max-kl", "nan"], "--max-kl is nan"),
        (["tune", folder, "--max-kl", 1, "-o", folder / "config.json"], "exists and is not a plan"),
        (["tune", folder, "--max-kl", 1e-9, "-o", tmp_path / "p", "--mesh", "2x2", *SHORT], "out of reach"),
        (["tune", folder, "--max-kl", 1, "-o", "accuracy"], "is a preset's name"),
        (["eval", folder, "--text-file", "/dev/null", "--ranks", 2], "each rank reads it"),
        (["bench", "llama"], "SHAPE is 'llama'"),
    ]:
        assert message in complaint(*arguments)


def test_generate(folder):
    result = invoke("generate", folder, "Once", "--mesh", "2x2", "--max-new-tokens", 5, "--compare")
    assert result.exit_code == 0 and result.stdout.strip()
    assert re.search(r"Mesh 2x2 .*: 5 tokens in .* tokens/s", result.stderr) and "stay in PyTorch" in result.stderr


def test_eval(folder, tmp_path):
    found = report("eval", folder, "--mesh", "2x2", "--plot", tmp_path / "plot.png", "--context", 50, *SHORT)
    kl = {(each["precision"], each["mesh"]): each["kl"] for each in found["results"]}
    assert 0 < kl["accuracy", "stand-in"] < kl["accuracy", "2x2"] < kl["performance", "2x2"]
    assert found["tokens"] == 119 and all(len(each["layer_error"]) == 2 for each in found["results"])
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_perplexity_is_transformers_own(folder, tmp_path):
    (tmp_path / "text").write_text(text := "The quick brown fox jumps over the lazy dog.")
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder)(ids, labels=ids).loss.exp().item()
    assert report("eval", folder, "--mesh", "1x1", "--text-file", tmp_path / "text")[
        "float32_perplexity"
    ] == pytest.approx(expected, 1e-4)


def test_a_text_from_another_editor(folder, tmp_path):
    def evaluate(data, run=report):
        (tmp_path / "text").write_bytes(data)
        return run("eval", folder, "--mesh", "1x1", "--precision", "accuracy", "--text-file", tmp_path / "text")

    text = "Caf\u00e9 one.\nLine two."
    assert evaluate(b"\xef\xbb\xbf" + f"{text}\n\n\n".replace("\n", "\r\n").encode()) == evaluate(text.encode())
    assert evaluate(text.replace("\u00e9", "e\u0301").encode()) == evaluate(text.encode())
    for encoding in ("utf-16", "cp1252"):
        assert "save it as UTF-8" in evaluate(text.encode(encoding), complaint)


@pytest.fixture(scope="module")
def tuning(folder, tmp_path_factory):
    presets = report("eval", folder, "--mesh", "2x2", "--no-stand-in", *SHORT)["results"]
    budget, plan = presets[1]["kl"] / 2, tmp_path_factory.mktemp("plans") / "plan.json"
    arguments = ["tune", folder, "--mesh", "2x2", "--max-kl", budget, *SHORT]
    return arguments, plan, report(*arguments, "-o", plan)


def test_tune(folder, tuning):
    _, plan, found = tuning
    accuracy, performance, tuned = found["held_back"]["results"]
    assert found["search_kl"] <= found["max_kl"]
    assert tuned["weight_bytes"] < accuracy["weight_bytes"] and tuned["kl"] < performance["kl"]
    assert report("eval", folder, "--mesh", "2x2", "--held-back", "--precision", plan, *SHORT)["results"][0] == tuned
    assert [each.name for each in plan.parent.iterdir()] == ["plan.json"]


def test_an_interrupted_search_resumes(tuning, tmp_path, monkeypatch):
    arguments, plan, _ = tuning
    remember, worked_out = Journal.remember, []

    def interrupted_once(journal, name, work_out):
        def noted():
            worked_out.append(name)
            if len(worked_out) == 4:
                raise KeyboardInterrupt
            return work_out()

        return remember(journal, name, noted)

    monkeypatch.setattr(Journal, "remember", interrupted_once)
    assert invoke(*arguments, "-o", tmp_path / "plan.json").exit_code != 0
    assert [each.name for each in tmp_path.iterdir()] == ["plan.json.search"]
    resumed = invoke(*arguments, "-o", tmp_path / "plan.json")
    assert "holds 3 results" in resumed.stderr and "ff1_3_compute_kernel_cfg" in resumed.stdout
    assert len(worked_out) == len(set(worked_out)) + 1
    assert (tmp_path / "plan.json").read_text() == plan.read_text()


def test_plans_from_other_editors_and_for_other_models(folder, tuning, tmp_path):
    text, plan = tuning[1].read_text(), tmp_path / "edited.json"

    def use(data, run=complaint, model=folder):
        plan.write_bytes(data)
        return run("mlp", model, "--mesh", "2x2", "--precision", plan)

    clean = use(text.encode(), report)
    for encoding in ("utf-8-sig", "utf-16"):
        assert use(f"{text}\n\n".replace("\n", "\r\n").encode(encoding), report)["stages"] == clean["stages"]
    assert "unknown key 'fidelty'; did you mean 'fidelity'?" in use(text.replace("fidelity", "fidelty", 1).encode())
    assert "version 2" in use(text.replace('"version": 1', '"version": 2').encode())
    assert "not JSON" in use(text[:-20].encode())
    torch.manual_seed(1)
    assert "is for another model" in use(text.encode(), model=save(tiny(), tmp_path / "same size"))
    assert "2 layers of 64 x 160), not for" in use(
        text.encode(), model=save(tiny(intermediate_size=96), tmp_path / "other")
    )


def test_plan_version_1_opens(request):
    with on_mesh(tiny(), "2x2", request.path.parent / "fixtures" / "plan-v1.json") as swap:
        assert swap.weight_bytes == 64 * 160 * (9 + 17 + 32 + 9 + 9 + 17) // 16


@pytest.mark.slow
def test_a_real_model_answers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert report("mlp", name)["pcc"] >= 0.99
    assert "Paris" in invoke("generate", name, "What is the capital of France?", "--max-new-tokens", 12).stdout
