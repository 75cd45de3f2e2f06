"""The presets, with the exceptions that tt_transformers makes for some models and for a Galaxy."""

import shutil
from unittest import mock

import pytest
import torch

import meshtwin as ttnn
from checkpoints import report, save, tiny
from helpers import invoke
from meshtwin.models import load_on_mesh, on_mesh
from meshtwin.models.precision.presets import whole_preset

BF4, BF8, BF16 = "bfloat4_b LoFi", "bfloat8_b HiFi2", "bfloat16 HiFi4"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    return save(tiny(num_hidden_layers=1), tmp_path_factory.mktemp("model"))


@pytest.fixture
def named(folder, tmp_path):
    def link(name):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(folder)
        return path

    return link


@pytest.mark.parametrize(
    ("name", "layer", "accuracy", "performance"),
    [
        ("Qwen/Qwen3-32B", 0, (BF16, BF8), (BF8, BF4)),
        ("meta-llama/Llama-3.2-1B", 0, (BF8, BF8), (BF8, BF4)),
        ("meta-llama/Llama-3.3-70B-Instruct", 0, (BF8, BF8), (BF8, BF4)),
        ("meta-llama/Llama-3.1-70B-Instruct", 0, (BF8, BF4), (BF8, BF4)),
        ("deepseek-ai/DeepSeek-R1-Distill-Llama-70B", 0, (BF8, BF4), (BF8, BF4)),
        ("Qwen/Qwen2.5-72B", 0, (BF8, BF4), (BF8, BF4)),
        ("meta-llama/Llama-3.1-8B-Instruct", 30, (BF8, BF8), (BF8, BF4)),
        ("meta-llama/Llama-3.1-8B-Instruct", 31, (BF8, BF8), (BF8, BF8)),
        ("meta-llama/Llama-3.1-8B", 31, (BF8, BF8), (BF8, BF4)),
        ("mistralai/Mistral-7B-Instruct-v0.3", 0, (BF8, BF8), (BF8, BF4)),
        ("Qwen/Qwen2.5-7B", 0, (BF16, BF8), (BF16, BF8)),
        ("microsoft/phi-4", 38, (BF16, BF8), (BF8, BF4)),
        ("microsoft/phi-4", 39, ("bfloat8_b HiFi4", BF8), (BF8, BF4)),
    ],
)
def test_the_settings_of_attention_and_of_gate_and_up(name, layer, accuracy, performance):
    for preset, (attention, gate) in {"accuracy": accuracy, "performance": performance}.items():
        settings = whole_preset(preset, name, 40)
        assert list(map(str, (*settings.attention[layer], *settings.mlp[layer]))) == [attention] * 3 + [gate, gate, BF8]


def registers(path, mesh, op):
    """The fidelity and the register's bits in each call of the op, for a prefill and then a decode."""
    with load_on_mesh(path, mesh, trace=False) as model, mock.patch.object(ttnn, op, wraps=getattr(ttnn, op)) as calls:
        model.transformer.prefill([1, 2]), model.transformer.decode([3], [2])
    configs = [each.kwargs["compute_kernel_config"] for each in calls.call_args_list]
    return [f"{each.math_fidelity.name}/{32 if each.fp32_dest_acc_en else 16}" for each in configs]


@pytest.mark.filterwarnings("error::meshtwin.UnverifiedWarning")
def test_the_exceptions_that_choose_a_register(folder, named):
    after_wqkv = ["HiFi2/32", *["HiFi2/16"] * 4]  # wo, the MLP and the head
    phi, qwen = named("Phi-3-mini-4k-instruct"), named("Qwen2.5-7B-Instruct")
    assert registers(phi, "1x1", "linear") == ["HiFi2/16", *after_wqkv, "HiFi2/32", *after_wqkv]
    assert registers(qwen, "1x1", "linear") == [*["HiFi4/32"] * 5, "HiFi2/16"] * 2
    assert registers(qwen, "1x1", "rms_norm") == ["HiFi2/16", "HiFi2/16", "HiFi2/32"] * 2
    assert registers(folder, "2x2", "rms_norm_post_all_gather") == ["HiFi2/32"] * 6
    assert registers(folder, "8x4", "rms_norm_post_all_gather") == ["HiFi2/16"] * 6


def test_a_folder_has_the_name_of_its_model(folder, named, tmp_path, monkeypatch):
    def logits(path):
        with load_on_mesh(path, "1x1") as model:
            return model.transformer.prefill([1, 2, 3])

    expected = logits(named("Llama-3.1-70B"))
    assert not torch.equal(logits(folder), expected)
    cached = shutil.copytree(folder, tmp_path / "models--meta-llama--Llama-3.1-70B" / "snapshots" / "0a1b")
    (tmp_path / "link").symlink_to(cached)
    monkeypatch.chdir(cached)
    for path in (cached, f"{cached}/", ".", tmp_path / "link"):
        assert torch.equal(logits(path), expected)


def test_every_report_names_the_rule_that_applied(folder, named, tmp_path):
    model, short = named("Llama-3.1-70B"), ["--max-tokens", 8]
    rule = "tt_transformers' accuracy for Llama-3.1-70B, which has the settings of performance"
    for command, *options in [
        ["mlp"],
        ["generate", "Once", "--max-new-tokens", 1],
        ["eval", *short, "--no-by-part"],
        ["tune", *short, "--max-kl", 10, "-o", tmp_path / "plan.json"],
    ]:
        found = report(command, model, *options, "--mesh", "1x1")
        assert rule == (found.get("preset") or found["presets"]["accuracy"])
        assert f"Preset: {rule}." in invoke(command, model, *options, "--mesh", "1x1").output
    assert "has no exception" in report("mlp", folder, "--mesh", "1x1")["preset"]
    assert report("mlp", model, "--mesh", "1x1", "--plan", tmp_path / "plan.json")["preset"] is None
    with on_mesh(model, "1x1") as swap:
        assert rule in repr(swap) and swap.weight_bytes == 64 * 160 * (9 + 9 + 17) // 16
