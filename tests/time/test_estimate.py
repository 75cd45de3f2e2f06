"""`meshtwin estimate`, and the time in `tune`."""

import json

import pytest
import torch

import meshtwin as ttnn
from checkpoints import complaint, report, save, tiny
from helpers import invoke, printed_by
from meshtwin import models
from meshtwin.models.estimate.experts import busiest

LLAMA = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 4096, "intermediate_size": 14336}
LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 32000, "max_position_embeddings": 2**17}
LLAMA_70B = {"num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}


@pytest.fixture
def config(tmp_path):
    def written(**changes):
        (path := tmp_path / "config.json").write_text(json.dumps(LLAMA | changes))
        return path

    return written


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    return save(tiny(max_position_embeddings=4096), tmp_path_factory.mktemp("llama"))


@pytest.mark.filterwarnings("ignore::meshtwin.UnverifiedWarning")
def test_it_is_what_the_loaded_model_would_take(folder):
    """The prompt has more chunks than are run, and a ragged one."""
    found = models.estimate_model(folder, "1x2", context=3200, prompt=3100)
    with (
        ttnn.dry_run(),
        pytest.warns(UserWarning, match="dry run"),
        models.load_on_mesh(folder, "1x2", context=3200) as model,
    ):
        with ttnn.memory_use() as memory, ttnn.estimate_time() as reading:
            model.transformer.prefill([0] * 3100)
        model.transformer.decode([0], [3100])
        with ttnn.estimate_time() as replayed:
            model.transformer.decode([0], [3100])
    assert found.token_seconds - 0.002 == pytest.approx(replayed.seconds)
    assert found.first_token_seconds - 0.002 == pytest.approx(reading.seconds, rel=0.02)
    assert found.dram_bytes == pytest.approx(12 * memory.peaks["DRAM"].bytes, rel=0.01)
    assert found.fits and found.max_context == 4096 and all(found.token_parts.values())


def test_machines_and_presets_side_by_side(config, tmp_path):
    options = "--machine=n150", "--machine=p150", "--precision=accuracy", "--precision=performance", "--batch=2"
    results = report("estimate", config(max_position_embeddings=64), *options, "--plot", tmp_path / "p.svg")["results"]
    assert [(each["machine"], each["precision"]) for each in results][1:3] == [
        ("n150", "performance"),
        ("p150", "accuracy"),
    ]
    wormhole, quicker, blackhole, _ = (each["tokens_per_second"] for each in results)
    assert wormhole < min(quicker, blackhole) and wormhole == 2 * results[0]["tokens_per_second_per_user"]
    assert "tuned code is faster" in (tmp_path / "p.svg").read_text()


def test_the_longest_context_fits_and_a_longer_one_does_not(config):
    def estimate(context):
        return models.estimate_model(config(), "1x1", batch=32, context=context, prompt=1)

    longest = estimate(64).max_context
    beyond = estimate(longest + 256)
    assert 2**14 < longest < 2**17 and estimate(longest).fits
    assert (beyond.fits, beyond.max_context, beyond.tokens_per_second) == (False, longest, None)


def test_a_model_that_is_too_large_is_refused_with_both_sizes(config):
    ran = invoke("estimate", config(**LLAMA_70B), "--machine=n150", "--json")
    found = json.loads(ran.stdout)
    assert (ran.exit_code, found["fits"]) == (1, False) and 70e9 < found["dram_bytes"] < 140e9
    assert f"needs {found['dram_bytes'] / 1e9:.4g} GB" in ran.stderr and "has 12.7 GB free" in ran.stderr


def test_a_mixture_pays_for_the_experts_that_are_chosen(config, tmp_path):
    def mlp_seconds(top_k):
        path = config(model_type="mixtral", num_local_experts=4, num_experts_per_tok=top_k, max_position_embeddings=32)
        return report("estimate", path, "--mesh=1x1")["token_parts"]["mlp"]

    assert 2.5 < mlp_seconds(3) / mlp_seconds(1) < 3
    table = printed_by("estimate", tmp_path, "--mesh=1x1")
    assert "unknown, and comes on top: scatter, topk" in table and "no expert was measured" in table


def test_experts_of_a_prime_width_are_shared_out_over_the_cores(config):
    def mlp_seconds(tiles):
        path = config(
            model_type="mixtral", intermediate_size=32 * tiles, num_hidden_layers=1, max_position_embeddings=32
        )
        return models.estimate_model(path, "1x1").token_parts["mlp"]

    assert mlp_seconds(23) <= mlp_seconds(24)


def test_the_busiest_chip_has_more_than_its_share_of_experts():
    assert [busiest(128, 8, 1, 1), busiest(8, 2, 1, 8), busiest(128, 8, 512, 8)] == pytest.approx([8, 1, 16])
    torch.manual_seed(0)
    chosen = torch.rand(4000, 128).argsort(1) < 8
    assert busiest(128, 8, 1, 8) == pytest.approx(chosen.view(-1, 8, 16).sum(2).amax(1).float().mean().item(), rel=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--batch=33"], "batch is 33"),
        (["--context=0"], "context is 0"),
        (["--context=200000"], "only 131072"),
        (["--context=64", "--prompt=65"], "prompt is 65"),
        (["--machine=n150", "--mesh=1x8"], "does not fit the 1x1 chips"),
        (["--machine=n150", "--machine=t3k", *["--mesh=1x1"] * 3], "give one, or one for each"),
        (["--revision=main"], "is a file"),
        (["--plot=p.txt"], "no format of chart"),
    ],
)
def test_a_wrong_option_is_named(config, options, message):
    assert message in complaint("estimate", config(), *options)


def test_a_wrong_config_is_named(config, tmp_path):
    assert "there is no file" in complaint("estimate", tmp_path / "missing.json")
    assert "only these run whole" in complaint("estimate", config(model_type="gemma"))
    config().write_text("[1")
    assert "is not a JSON object" in complaint("estimate", tmp_path / "config.json")


def test_a_config_counts_however_it_was_saved_stored_or_wrapped(tmp_path):
    def estimated(fields, encoding="utf-8"):
        (tmp_path / "config.json").write_text(json.dumps(fields, indent=1), encoding, newline="\r\n")
        found = models.estimate_model(tmp_path, "1x1")
        return (found.dram_bytes, found.token_seconds), " ".join(found.left_out)

    plain = LLAMA | {"num_hidden_layers": 1, "max_position_embeddings": 32}
    figures, nothing = estimated(plain)
    assert not nothing and estimated(plain, "utf-8-sig") == estimated(plain, "utf-16") == (figures, "")
    quantised = estimated(plain | {"quantization_config": {"quant_method": "fp8"}})
    assert quantised[0] == figures and "unquantised" in quantised[1]
    assert estimated({"model_type": "llava", "text_config": plain})[0] == figures
    assert "Note: this is the llama in the config's text_config alone" in printed_by("estimate", tmp_path, "--mesh=1x1")
    with pytest.raises(ValueError, match="has no model_type"):
        estimated({"dim": 4096, "n_layers": 32})


@pytest.mark.parametrize("on_mesh", ["all", "mlp"])
def test_tune_can_save_time_and_shows_each_plans(folder, tmp_path, on_mesh):
    plan, options = tmp_path / "plan.json", ("--mesh=1x1", "--max-tokens=16", f"--on-mesh={on_mesh}")
    found = report("tune", folder, "--goal=time", "--max-kl=9", "-o", plan, *options)
    accuracy, performance, tuned = found["estimated_token_seconds"].values()
    assert tuned < performance < accuracy
    if on_mesh == "all":
        assert report("estimate", folder, "--mesh=1x1", "--plan", plan)["token_seconds"] == pytest.approx(tuned)


@pytest.mark.slow
def test_the_longest_context_of_a_small_model_is_where_l1_gives_out(config):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}
    path = config(**sizes, num_hidden_layers=1, max_position_embeddings=10**12)
    longest = models.estimate_model(path, "1x1", context=32).max_context
    beyond = models.estimate_model(path, "1x1", context=longest + 256, prompt=1)
    assert longest > 2**20 and beyond.max_context == longest and "L1" in beyond.reason
