"""Whole models, on tiny random checkpoints. Only the last test downloads one."""

import copy
import json
import re
import shutil
import sys

import pytest
import safetensors.torch
import torch
import transformers

import meshtwin as ttnn
from checkpoints import FIXTURES, as_streamed, complaint, edited, interrupt_search, report, save, tiny
from helpers import error, invoke
from meshtwin.models import load_model, on_mesh
from transformer import impatient_threads

SHORT = ["--max-tokens", 120, "--on-mesh", "mlp"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    return save(tiny(), tmp_path_factory.mktemp("model"))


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
        ("olmoe", {}, "mixture of experts"),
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
    result = invoke("generate", folder, "Once", "--mesh", "2x2", "--max-new-tokens", 5, "--compare", "--on-mesh", "mlp")
    assert result.exit_code == 0 and result.stdout.strip()
    assert re.search(r"Mesh 2x2 .*: 5 tokens in .* tokens/s", result.stderr) and "stay in PyTorch" in result.stderr


def test_an_answer_cannot_drive_the_terminal(folder, monkeypatch):
    answer = "a\x1b]0;title\x07\x9b2J\r\x08\u202e b\n\tc \U0001f469\u200d\U0001f52c\xa0é"
    monkeypatch.setattr(type(transformers.AutoTokenizer.from_pretrained(folder)), "decode", lambda *_, **__: answer)
    options = ["generate", folder, "Once", "--mesh", "1x1", "--max-new-tokens", 1, "--compare"]
    result = invoke(*options)
    assert result.stdout == r"a\x1b]0;title\x07\x9b2J\r\x08\u202e" + answer[answer.index(" b") :] + "\n"
    assert result.stderr.replace("\n", "").isprintable() and report(*options)["text"] == answer


def edit_weight(folder, name, place, change):
    file = folder / json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"][name]
    tensors = safetensors.torch.load(file.read_bytes())
    tensors[name][place] = change(tensors[name][place])
    safetensors.torch.save_file(tensors, file, {"format": "pt"})


@pytest.mark.parametrize("temperature", [0, 1])
def test_only_the_temperature_decides_the_tokens(folder, tmp_path, temperature):
    model, tokenizer = load_model(folder), transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer("Once", return_tensors="pt").input_ids
    with on_mesh(model, "1x1"), torch.no_grad():
        torch.manual_seed(0)
        while ids.shape[1] < 4 + 12 and ids[0, -1] != 2:
            logits = model(ids).logits[:, -1]
            ids = torch.cat([ids, logits.softmax(-1).multinomial(1) if temperature else logits.argmax(-1, True)], 1)
    settings = {"do_sample": True, "repetition_penalty": 0.1, "top_k": 2, "return_dict_in_generate": True}
    opinionated = edited(folder, tmp_path / "model", "generation_config.json", **settings, _from_model_config=False)
    options = ["Once", "--mesh", "1x1", "--max-new-tokens", 12, "--temperature", temperature, "--compare"]
    options += ["--on-mesh", "mlp"]
    plain, other = invoke("generate", folder, *options), invoke("generate", opinionated, *options)
    assert plain.stdout == other.stdout == as_streamed(tokenizer.decode(ids[0, 4:]))
    assert "not the checkpoint's repetition_penalty=0.1, top_k=2." in other.stderr and "checkpoint" not in plain.stderr
    assert len({re.search("answers: .*", each.stderr)[0] for each in (plain, other)}) == 1


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        *(("model.safetensors.index.json", "weight_map", each, "needs a weight_map") for each in (None, [], {"a": 1})),
        ("model.safetensors.index.json", "metadata", None, "needs a metadata"),
        ("generation_config.json", "eos_token_id", "</s>", "eos_token_id is '</s>'"),
        ("generation_config.json", "max_new_tokens", "many", "not a valid generation config"),
    ],
)
def test_a_faulty_json_file_is_named(folder, tmp_path, name, key, value, message):
    line = complaint("generate", edited(folder, tmp_path / "model", name, **{key: value}), "Once", "--mesh", "1x1")
    assert name in line and message in line


def test_a_generation_config_from_another_editor(folder, tmp_path):
    model = shutil.copytree(folder, tmp_path / "model")
    (model / "generation_config.json").write_text('{"eos_token_id": [7, 9]}\r\n', encoding="utf-8-sig")
    assert load_model(model).generation_config.eos_token_id == [7, 9]


def test_a_config_that_asks_for_tuples(folder, tmp_path):
    options = ["--mesh", "1x1", "--precision", "accuracy", "--max-tokens", 8]
    tuples = edited(folder, tmp_path / "model", "config.json", return_dict=False)
    assert report("eval", tuples, *options)["results"] == report("eval", folder, *options)["results"]


@pytest.mark.parametrize(("name", "value"), [("mlp.up_proj", "nan"), ("self_attn.v_proj", "-inf")])
def test_a_weight_that_is_not_finite_is_named(folder, tmp_path, name, value):
    broken, name = shutil.copytree(folder, tmp_path / "model"), f"model.layers.0.{name}.weight"
    edit_weight(broken, name, (3, 5), lambda _: float(value))
    for command, *options in [["tune", "--max-kl", 1, "-o", tmp_path / "p"], ["eval"], ["mlp"], ["generate", "Once"]]:
        assert f"{name}[3, 5] is {value}" in complaint(command, broken, *options, "--mesh", "1x1")


def test_a_model_that_overflows_cannot_be_scored(folder, tmp_path):
    broken = shutil.copytree(folder, tmp_path / "model")
    edit_weight(broken, "model.norm.weight", slice(None), lambda _: 3e38)
    for command, *options in [["tune", "--max-kl", 1, "-o", tmp_path / "p"], ["eval"]]:
        for part in ("all", "mlp"):
            line = complaint(command, broken, *options, "--mesh", "1x1", "--max-tokens", 20, "--on-mesh", part)
            assert "predicts NaN or infinity" in line


def test_a_tilde_is_the_home_folder(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "model").symlink_to(folder)
    (tmp_path / "text").write_text("Some words")
    shutil.copy(FIXTURES / "plan-v1.json", tmp_path)
    assert report("eval", "~/model", "--text-file=~/text", "--precision=~/plan-v1.json", "--mesh=1x1")["tokens"] == 9


IDS = torch.arange(3, 11)[None]


@torch.no_grad()
def logits_on_a_mesh(model):
    with on_mesh(model, "1x2"):
        return model(IDS).logits


CHANGES = {
    "state dict": lambda model, _, state: model.load_state_dict(state),
    "assigned state dict": lambda model, _, state: model.load_state_dict(state, assign=True),
    "one value": lambda _, mlp, __: mlp.up_proj.weight[3, 5].add_(4),
    "through data": lambda _, mlp, __: mlp.up_proj.weight.data.mul_(2),
    "a row, through data": lambda _, mlp, __: mlp.up_proj.weight.data[5].zero_(),
    "a column, through data": lambda _, mlp, __: mlp.down_proj.weight.data[:, 5].zero_(),
    "one value, through data": lambda _, mlp, __: mlp.up_proj.weight.data[3, 5].add_(4),
    "one value, through NumPy": lambda _, mlp, __: mlp.up_proj.weight.detach().numpy().__setitem__((3, 5), 4),
    "the MLP": lambda model, _, __: setattr(model.model.layers[0], "mlp", tiny().model.layers[0].mlp),
    "the MLP, in a wrapper": lambda model, _, __: setattr(
        model.model.layers[0], "mlp", torch.nn.Sequential(tiny().model.layers[0].mlp)
    ),
    "the layer": lambda model, _, __: model.model.layers.__setitem__(0, tiny().model.layers[0]),
    "all layers": lambda model, _, __: setattr(model.model, "layers", tiny().model.layers),
    "a part's forward": lambda _, mlp, __: setattr(mlp.act_fn, "forward", torch.relu),
    "parameter": lambda _, mlp, __: setattr(mlp.up_proj, "weight", torch.nn.Parameter(2 * mlp.up_proj.weight)),
    "projection": lambda _, mlp, __: setattr(mlp, "up_proj", torch.nn.Linear(64, 160, bias=False)),
    "activation": lambda _, mlp, __: setattr(mlp, "act_fn", torch.nn.ReLU()),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_the_mesh_follows_the_model(change):
    model = tiny()
    with on_mesh(model, "1x2"):
        before = model(IDS).logits
        CHANGES[change](model, model.model.layers[0].mlp, tiny().state_dict())
        after = model(IDS).logits
    assert torch.equal(after, logits_on_a_mesh(model)) and not torch.equal(after, before)


@torch.no_grad()
def test_an_mlp_that_leaves_the_model_leaves_the_mesh(chip):
    def used():
        return ttnn.get_memory_view(chip, ttnn.BufferType.DRAM).total_bytes_allocated_per_bank

    model, x = tiny(), torch.randn(3, 64)
    layer = model.model.layers[0]
    mlp, expected = layer.mlp, layer.mlp(x)
    with on_mesh(model, chip):
        both, layer.mlp = used(), torch.nn.Identity()
        with pytest.warns(UserWarning, match="mlp is no longer a gated MLP, and runs in PyTorch"):
            model.model(IDS)
        assert used() == both / 2 and torch.equal(mlp(x), expected)
        layer.mlp, layer.second = mlp, tiny().model.layers[0].mlp
        with pytest.raises(ValueError, match="has gained an MLP"):
            model(IDS)
    assert used() == 0 and not any(each._forward_pre_hooks for each in model.modules())


def test_threads_take_turns_at_the_mlps():
    model, inputs = tiny().requires_grad_(False), torch.randint(256, (6, 1, 9))
    with on_mesh(model, "2x2"), impatient_threads(3) as threads:
        expected = [model(each).logits for each in inputs]
        assert all(map(torch.equal, threads.map(lambda ids: model(ids).logits, inputs), expected))


@torch.no_grad()
def test_a_swapped_mlp_takes_its_input_by_name():
    model, x = tiny("phi3"), torch.randn(1, 4, 64)
    mlp = model.model.layers[0].mlp
    with on_mesh(model, "1x2"):
        assert torch.equal(mlp(hidden_states=x), mlp(x))


@torch.no_grad()
def test_a_stored_model_takes_a_state_dict(folder):
    stored, newer = load_model(folder), tiny()
    state, key = newer.state_dict(), "model.layers.1.mlp.up_proj.weight"
    with on_mesh(stored, "1x2"):
        stored.load_state_dict(state)
        assert torch.equal(stored(IDS).logits, logits_on_a_mesh(newer))
    assert all(torch.equal(each, state[name]) for name, each in stored.state_dict().items())
    with pytest.raises(RuntimeError, match=f"size mismatch for {key}"):
        stored.load_state_dict(state | {key: state[key].T})
    state[f"{key}s"] = state.pop(key)
    assert tuple(stored.load_state_dict(state, strict=False)) == ([key], [f"{key}s"])


@pytest.mark.parametrize("in_place", [False, True])
@torch.no_grad()
def test_a_newer_checkpoint_is_never_mixed_in(folder, tmp_path, in_place):
    own = shutil.copytree(folder, tmp_path / "own")
    model = load_model(own)
    with on_mesh(model, "1x2"):
        before = model(IDS).logits
        save(tiny(), tmp_path / "newer" if in_place else own)
        if in_place:
            shutil.copytree(tmp_path / "newer", own, dirs_exist_ok=True)
        assert torch.equal(model(IDS).logits, before)
    for use in (lambda: model(IDS), lambda: on_mesh(model, "1x2"), model.state_dict):
        with pytest.raises(ValueError, match=r"safetensors has been changed or removed.*load the model again"):
            use()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_model_on_a_mesh_keeps_no_file_mapped(folder, tmp_path):
    with on_mesh(shutil.copytree(folder, tmp_path / "model"), "2x2"), open("/proc/self/maps") as maps:
        assert maps.read().count(str(tmp_path)) == 0


@torch.no_grad()
def test_hooks_on_an_mlp_see_real_data_and_outlast_the_swap():
    model, seen = tiny(), []
    mlp = model.model.layers[0].mlp
    mlp.register_forward_hook(lambda _, given, out: seen.append((*given[0].shape, bool(out.any()))) or 0 * out)
    with on_mesh(model, "1x2"):
        mlp.register_forward_hook(lambda _, given, out: seen.append(bool(out.any())))
        model(IDS)
    model(IDS)
    assert seen == [(1, 8, 64, True), False] * 2


def test_what_a_swapped_model_cannot_follow_is_refused():
    model = tiny()
    mlp = model.model.layers[0].mlp
    with mlp.act_fn.register_forward_hook(pytest.fail), pytest.raises(ValueError, match="act_fn has a forward hook"):
        on_mesh(model, "1x2")
    with on_mesh(model, "1x2"):
        with mlp.up_proj.register_forward_pre_hook(pytest.fail), pytest.raises(ValueError, match="up_proj has a"):
            model(IDS)
        with pytest.raises(TypeError, match="cannot be copied"):
            copy.deepcopy(model)
        with pytest.raises(ValueError, match="on a mesh already"):
            on_mesh(model, "1x2")
        mlp.up_proj = torch.nn.Sequential(mlp.up_proj)
        with pytest.raises(ValueError, match="merge adapters first"):
            model(IDS)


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
    worked_out = interrupt_search(monkeypatch, at=4)
    assert invoke(*arguments, "-o", tmp_path / "plan.json").exit_code != 0
    assert [each.name for each in tmp_path.iterdir()] == ["plan.json.search"]
    resumed = invoke(*arguments[:-2], "-o", tmp_path / "plan.json")  # as it was typed before there was --on-mesh
    assert "holds 3 results" in resumed.stderr and "ff1_3_compute_kernel_cfg" in resumed.stdout
    assert len(worked_out) == len(set(worked_out)) + 1
    assert (tmp_path / "plan.json").read_text() == plan.read_text()


def test_a_search_resumes_only_for_the_same_model(folder, tmp_path):
    model = shutil.copytree(folder, tmp_path / "model")

    def search():
        """The budget is out of reach, so the journal stays."""
        return invoke("tune", model, "--max-kl", 1e-9, "-o", tmp_path / "p", "--mesh", "1x1", "--max-tokens", 8).stderr

    search()
    assert "Resuming" in search()
    for name in ("mlp.up_proj", "self_attn.q_proj"):
        edit_weight(model, f"model.layers.1.{name}.weight", (3, 5), lambda value: 2 * value)
        assert "Starting afresh" in search()
    shutil.copy(edited(model, tmp_path / "other", "config.json", rms_norm_eps=0.1) / "config.json", model)
    assert "Starting afresh" in search()


def test_plans_from_other_editors_and_for_other_models(folder, tuning, tmp_path):
    text, plan = tuning[1].read_text(), tmp_path / "edited.json"

    def use(data, run=complaint, model=folder):
        plan.write_bytes(data)
        return run("mlp", model, "--mesh", "2x2", "--precision", plan)

    clean = use(text.encode(), report)
    for encoding in ("utf-8-sig", "utf-16"):
        assert use(f"{text}\n\n".replace("\n", "\r\n").encode(encoding), report)["stages"] == clean["stages"]
    assert "unknown key 'fidelty'; did you mean 'fidelity'?" in use(text.replace("fidelity", "fidelty", 1).encode())
    assert "version 3" in use(text.replace('"version": 2', '"version": 3').encode())
    assert "not JSON" in use(text[:-20].encode())
    torch.manual_seed(1)
    assert "is for another model" in use(text.encode(), model=save(tiny(), tmp_path / "same size"))
    assert "2 layers of 64 x 160), not for" in use(
        text.encode(), model=save(tiny(intermediate_size=96), tmp_path / "other")
    )


def test_plan_version_1_opens():
    with on_mesh(tiny(), "2x2", FIXTURES / "plan-v1.json") as swap:
        assert swap.weight_bytes == 64 * 160 * (9 + 17 + 32 + 9 + 9 + 17) // 16


def released_model():
    """Its weights depend on no random generator."""
    model = tiny()
    for index, (_, weight) in enumerate(sorted(model.named_parameters())):
        weight.data = ((torch.arange(weight.numel()) ** 2 * (index + 7) % 1009 - 504) / 4096).reshape(weight.shape)
    return model


def test_a_plan_of_the_first_release_opens():
    """`meshtwin tune` wrote it for `released_model`, at commit 7f8ae19."""
    plan = FIXTURES / "release-0.1.0" / "plan.json"
    dtypes = [each["dtype"] for layer in json.loads(plan.read_text())["layers"] for each in layer.values()]
    with on_mesh(released_model(), "2x2", plan) as swap:
        assert (
            swap.weight_bytes == 64 * 160 * sum(map({"bfloat16": 32, "bfloat8_b": 17, "bfloat4_b": 9}.get, dtypes)) / 16
        )
    with pytest.raises(ValueError, match="is for another model"):
        on_mesh(tiny(), "2x2", plan)


@pytest.mark.slow
def test_a_real_model_answers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert report("mlp", name)["pcc"] >= 0.99
    assert "Paris" in invoke("generate", name, "What is the capital of France?", "--max-new-tokens", 12).stdout
