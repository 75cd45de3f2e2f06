"""Whole models against transformers, on tiny random checkpoints. Only the slow tests download one."""

import copy
import gc
import itertools
import json
import re
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers

import meshtwin as ttnn
from checkpoints import RAGGED, as_streamed, complaint, edited, lively, report, save
from helpers import PROGRAMS, error, invoke, meshtwin, output_of
from meshtwin.models import load_model, load_on_mesh, on_mesh
from meshtwin.models.checkpoint.loading import Checkpoint
from meshtwin.models.checkpoint.random_llama import RandomLlama
from meshtwin.models.families.decoder import Decoder
from meshtwin.models.families.whole import place_whole
from meshtwin.models.precision.plan import Precision
from meshtwin.models.precision.presets import BF4, BF8, BF16, PRESETS, AttentionPrecision, ModelPrecision, whole_preset
from meshtwin.models.progress import silent

pytestmark = pytest.mark.filterwarnings("error::meshtwin.UnverifiedWarning")

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
BRIEF = {"original_max_position_embeddings": 32, "factor": 8.0}
FACTORS = {"short_factor": [1.0 + each for each in range(9)], "long_factor": [50.0] * 9}
IN_A_LAYER = {"attention_norm": "input_layernorm", "attention": "self_attn"}
IN_A_LAYER |= {"mlp_norm": "post_attention_layernorm", "mlp": "mlp"}
FAMILIES = {
    "llama": {
        "attention_bias": True,
        "rope_scaling": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **BRIEF},
    },
    "mistral": {"sliding_window": 20, "num_key_value_heads": 1},
    "qwen2": {"tie_word_embeddings": True, "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "qwen3": {"head_dim": 40, "num_key_value_heads": 2, "rope_scaling": {"rope_type": "yarn", **BRIEF}},
    "phi3": {
        "num_attention_heads": 3,
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 128,
        "rope_scaling": {"type": "longrope", **FACTORS},
    },
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Each family's float32 model, and its folder."""
    models = {family: lively(family, **changes) for family, changes in FAMILIES.items()}
    return {family: (model, save(model, tmp_path_factory.mktemp(family))) for family, model in models.items()}


@pytest.fixture
def folder(saved):
    return saved["llama"][1]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("mesh", "limit"), [("1x1", 0.035), ("1x8", 0.035), ("2x3", 0.06)])
def test_each_family_prefills_and_decodes_as_transformers_does(saved, family, mesh, limit):
    """`limit` is for one part, given the mesh's own input. The roundings of all of them add up to about twice that."""
    (plain, folder), ids, seen = saved[family], torch.randint(300, (1, 68)), defaultdict(list)
    with load_on_mesh(folder, mesh) as model, model.transformer.observe(lambda it: seen[it.name].append(it.to_torch())):
        outs = [model(ids[:, :60])]
        for at in range(60, 68):  # onto a new page
            outs.append(model(ids[:, at : at + 1], past_key_values=outs[-1].past_key_values))
    seen = {name: torch.cat(each) for name, each in seen.items()}
    logits = torch.cat([each.logits[0] for each in outs])
    assert torch.equal(seen["head.out"], logits)
    for rows in (slice(60), slice(60, None)):
        assert error(logits[rows], plain(ids).logits[0, rows]) < 2 * limit
        for part, expected in part_by_part(plain, ids, seen).items():
            assert error(seen[f"{part}.out"][rows], expected[rows]) < limit, part


def part_by_part(plain, ids, seen):
    """What each part of the float32 model gives for the input that the mesh's had."""
    paths = {"embedding": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"}
    for layer, (ours, theirs) in itertools.product(range(2), IN_A_LAYER.items()):
        paths[f"layers.{layer}.{ours}"] = f"model.layers.{layer}.{theirs}"
    results = {}

    def before(part, _, given, named):
        x = seen[f"{part}.input"][None] if part != "embedding" else ids
        return ((x,), named) if given else (given, named | {"hidden_states": x})

    def after(part, _, given, out):
        results[part] = (out[0] if isinstance(out, tuple) else out)[0]

    with ExitStack() as hooks:
        for part, path in paths.items():
            module = plain.get_submodule(path)
            hooks.enter_context(module.register_forward_pre_hook(partial(before, part), with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(partial(after, part)))
        plain(ids)
    return results


@pytest.mark.parametrize("mesh", ["1x2", "3x1", "8x4"])
def test_other_meshes_and_a_prompt_of_several_chunks(tmp_path, mesh):
    plain = lively("mistral", sliding_window=150, max_position_embeddings=1024, num_hidden_layers=1)
    ids = torch.randint(300, (1, 531))
    expected = plain(ids).logits
    with load_on_mesh(save(plain, tmp_path), mesh) as model:
        out = model(ids[:, :-1], logits_to_keep=30)
        assert error(out.logits, expected[:, -31:-1]) < 0.08
        assert error(model(ids[:, -1:], past_key_values=out.past_key_values).logits, expected[:, -1:]) < 0.08


@pytest.mark.parametrize(("family", "mesh"), [("qwen3", "1x1"), ("mistral", "1x2"), ("llama", "2x2")])
def test_32_users_at_their_own_positions_with_and_without_a_trace(saved, family, mesh):
    (plain, folder), ids, results = saved[family], torch.randint(300, (32, 35)), []
    expected, lengths, users = plain(ids).logits, torch.randperm(32) + 1, torch.arange(32)
    with load_on_mesh(folder, mesh) as model:
        decoder = model.transformer
        decoder.setup_caches(32)
        for user, length in enumerate(lengths):
            decoder.prefill(ids[user, :length], user=user)
        for decoder.trace in (False, True):
            steps = []
            for step in range(3):
                at = lengths + step
                steps.append(decoder.decode(ids[users, at], at.where(users != 5, -1))[users != 5])
                assert max(map(error, steps[-1], expected[users, at][users != 5])) < 0.15
            results.append(torch.stack(steps))
    assert torch.equal(*results)


def test_generate_takes_a_padded_batch_beams_and_samples(saved):
    (plain, folder), ids, mask = saved["llama"], torch.randint(3, 300, (2, 7)), torch.ones(2, 7, dtype=torch.long)
    mask[1, :3] = 0
    options = {"attention_mask": mask, "max_new_tokens": 4, "min_new_tokens": 4, "return_dict_in_generate": True}
    with load_on_mesh(folder, "1x1") as model:
        out = model.generate(ids, output_logits=True, **options)
        for row, padding in enumerate([0, 3]):
            expected = plain(out.sequences[row : row + 1, padding:-1]).logits[0, -4:]
            assert error(torch.stack(out.logits)[:, row], expected) < 0.05
        assert torch.equal(model.generate(ids, **options).sequences, out.sequences)
        assert model.generate(ids, do_sample=True, **options).sequences.shape == (2, 11)
        beams = model.generate(ids, num_beams=3, output_scores=True, **options)
        scores = plain(beams.sequences[:1, :-1]).logits[0, -4:].log_softmax(-1).gather(1, beams.sequences[0, -4:, None])
        assert abs(beams.sequences_scores[0] - scores.mean()) < 0.05
        assert abs(model(ids, labels=ids).loss - plain(ids, labels=ids).loss) < 0.05


@pytest.mark.parametrize("trace", [False, True])
def test_generate_reads_the_prompt_once_and_then_decodes(folder, trace):
    with load_on_mesh(folder, "1x1", trace=trace) as model, ttnn.profile() as profile:
        with mock.patch.object(ttnn, "execute_trace", wraps=ttnn.execute_trace) as replay:
            model.generate(torch.ones(1, 3, dtype=torch.long), max_new_tokens=5, min_new_tokens=5)
        assert len(model.transformer.sequences[0]) == 7 and replay.call_count == 3 * trace
    assert sum(each.op == "chunked_scaled_dot_product_attention" for each in profile.ops) == 2  # layers


def test_a_sequence_survives_calls_for_others(saved):
    (plain, folder), ids = saved["qwen2"], torch.randint(300, (1, 9))
    with load_on_mesh(folder, "1x1") as model:
        past = model(ids[:, :-1]).past_key_values
        model(torch.randint(300, (1, 8)))
        assert error(model(ids[:, -1:], past_key_values=past).logits, plain(ids).logits[:, -1:]) < 0.05


@pytest.mark.parametrize(("machine", "shape"), [("p150", [1, 1]), ("n300", [1, 2]), ("auto", [8, 4])])
def test_the_default_mesh_is_the_whole_machine(folder, machine, shape):
    for load in (load_on_mesh, on_mesh):
        with ttnn.machine(machine), load(folder) as placed:
            assert list(placed.mesh.shape) == shape


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_pytorchs_default_dtype_changes_nothing(saved, dtype):
    def results():
        ids, folder = torch.arange(3, 9)[None], saved["qwen3"][1]
        with load_on_mesh(folder, "1x2") as whole, on_mesh(folder, "1x2") as swap:
            logits = [
                torch.cat(
                    model.generate(ids, max_new_tokens=2, output_logits=True, return_dict_in_generate=True).logits
                )
                for model in (whole, swap.model)
            ]
            return [each.tolist() for each in logits], whole(ids, labels=ids).loss.item()

    expected = results()
    torch.set_default_dtype(dtype)
    try:
        assert results() == expected
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("stored", ["lm_head.weight", "model.embed_tokens.weight"])
def test_either_of_two_tied_weights_may_be_the_stored_one(saved, tmp_path, stored):
    (plain, folder), ids = saved["qwen2"], torch.arange(3, 9)[None]
    plain.config.save_pretrained(tmp_path)
    weights = {name: each for name, each in plain.state_dict().items() if name == stored or each.shape != (300, 72)}
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    with load_on_mesh(tmp_path, "1x1") as model, load_on_mesh(folder, "1x1") as usual:
        assert torch.equal(model(ids).logits, usual(ids).logits)
    for load in (load_model, lambda path: Checkpoint(path).load_plain_model()):
        assert error(load(tmp_path)(ids).logits.detach(), plain(ids).logits) < 1e-5


@pytest.mark.parametrize("rope", [{"rope_type": "yarn", **BRIEF}, {"rope_type": "linear", "factor": 8.0}])
def test_a_stretched_rope_reaches_beyond_the_stated_length(tmp_path, rope):
    plain, ids = lively("qwen2", max_position_embeddings=32, rope_scaling=rope), torch.randint(300, (1, 100))
    with load_on_mesh(save(plain, tmp_path), "1x1") as model:
        assert model.transformer.context == 256 and error(model(ids).logits, plain(ids).logits) < 0.07
    assert report("generate", tmp_path, "Once " * 10, "--mesh", "1x1", "--max-new-tokens", 1)["on_mesh"] == "all"
    with pytest.raises(ValueError, match="for only 256"):
        load_on_mesh(tmp_path, "1x1", context=257)


def test_mistakes_in_python(folder):
    ids = torch.ones(1, 4, dtype=torch.long)
    (filled := transformers.DynamicCache()).update(torch.ones(1, 1, 1, 8), torch.ones(1, 1, 1, 8), 0)
    with load_on_mesh(folder, "1x1", context=8) as model:
        assert "The whole model runs on the mesh" in repr(model)
        for mistake, message in [
            (lambda: model(ids.repeat(1, 3)), "12 tokens, and the cache holds 8"),
            (lambda: model(ids.repeat(33, 1)), "33 rows"),
            (lambda: model(ids * 300), "a token is 300"),
            (lambda: model(ids.float()), "tensor of integers"),
            (lambda: model(ids, torch.ones(1, 5)), "attention_mask is"),
            (lambda: model(ids, [[1, 1, 1, 1]]), "attention_mask is a list"),
            (lambda: model(ids, labels=[[1, 1, 1, 1]]), "labels must be a tensor"),
            (lambda: model.generate(ids, attention_mask=torch.tensor([[1, 1, 0, 0]]), max_new_tokens=1), "on the left"),
            (lambda: model(ids, past_key_values=filled), "what this model returned"),
            (lambda: model(ids, labels=ids, logits_to_keep=1), "labels"),
            (lambda: model.transformer.decode([1], [7]), "has only"),
            (lambda: model.transformer.decode([1], [8]), "a position is 8"),
            (lambda: model.transformer.prefill([1], user=1), "user is 1"),
            (lambda: model.transformer.prefill([]), "0 positions"),
        ]:
            with pytest.raises(ValueError, match=message):
                mistake()
        with pytest.raises(NotImplementedError, match="output_hidden_states"):
            model.generate(ids, max_new_tokens=1, output_hidden_states=True, return_dict_in_generate=True)
    with pytest.raises(ValueError, match="has been closed"):
        model(ids)
    with pytest.raises(TypeError, match="precision is None"):
        load_on_mesh(folder, "1x1", None)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gemma", {}, "model_type = 'gemma'"),
        ("llama", {"mlp_bias": True}, "has a bias"),
        ("llama", {"head_dim": 288}, "head_dim = 288"),
        ("llama", {"num_key_value_heads": 4}, "num_key_value_heads = 4"),
        ("llama", {"is_causal": False}, "is_causal = False"),
        ("llama", {"sliding_window": 8}, "sliding_window = 8"),
        ("llama", {"attention_chunk_size": 8}, "attention_chunk_size = 8"),
        ("llama", {"rms_norm_eps": 0.0}, "rms_norm_eps = 0.0"),
        (
            "llama",
            {"partial_rotary_factor": 0.5, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
            "partial_rot",
        ),
        (
            "llama",
            {"max_position_embeddings": 64, "rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
            "'dynamic'",
        ),
        ("qwen2", {"layer_types": ["full_attention", "chunked_attention"]}, "layer_types = 'chunked_attention'"),
        ("phi3", FAMILIES["phi3"], "only 128, its original_max_position_embeddings, beyond which rope_type 'longrope'"),
    ],
)
def test_a_setting_that_it_would_get_wrong_is_refused_from_the_config(tmp_path, family, changes, message):
    transformers.AutoConfig.for_model(
        family, **copy.deepcopy(RAGGED | {"num_hidden_layers": 2, "pad_token_id": 0} | changes)
    ).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        load_on_mesh(tmp_path, "1x1", context=200)


def test_a_model_that_does_not_fit_is_refused_from_the_config(tmp_path):
    transformers.LlamaConfig(num_hidden_layers=48).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"needs 15\.38 GB of DRAM on each chip of mesh 1x1, which has 12\.87 GB"):
        load_on_mesh(tmp_path, "1x1", trace=False)
    with pytest.raises(ValueError, match=r"which has 12\.77 GB"):  # the rest is for the trace
        load_on_mesh(tmp_path, "1x1")
    with pytest.raises(ValueError, match=r"has no model\.safetensors"):
        load_on_mesh(tmp_path, "1x2")


@pytest.mark.parametrize("shape", [(1, 1), (1, 8), (4, 2)])
def test_the_size_that_it_states_is_the_size_that_it_takes_and_gives_back(open_mesh, tmp_path, shape):
    sizes = {"hidden_size": 600, "intermediate_size": 700, "head_dim": 80, "vocab_size": 1000, "num_hidden_layers": 1}
    folder, mesh = save(lively("llama", **sizes), tmp_path), open_mesh(*shape)

    def used():
        return ttnn.get_memory_view(mesh, ttnn.BufferType.DRAM).total_bytes_allocated_per_bank * 12

    with load_on_mesh(folder, mesh) as model:
        taken = used()
        model.generate(torch.ones(1, 2, dtype=torch.long), max_new_tokens=3)
    assert used() == 0
    full = open_mesh(*shape, trace_region_size=12 * 1_072_693_184 - 12 * 1024)
    with pytest.raises(ValueError, match="needs") as refusal:
        load_on_mesh(folder, full)
    assert float(re.search(r"needs ([\d.]+) GB", str(refusal.value))[1]) * 1e9 == pytest.approx(taken, rel=0.15)


def test_a_change_of_precision_places_only_the_parts_that_differ(folder, chip):
    def logits(decoder):
        return torch.cat(
            [decoder.transformer.prefill([3, 4]), *(decoder.transformer.decode([5], [at]) for at in (2, 3))]
        )

    checkpoint, before = Checkpoint(folder), whole_preset("accuracy", "", 2)
    after = ModelPrecision(
        (before.attention[0], AttentionPrecision(BF8, BF4, BF4)), (PRESETS["performance"], before.mlp[1]), BF16
    )
    decoder = Decoder(checkpoint, chip, before)
    first, (lower, upper) = logits(decoder), decoder.transformer.layers
    kept = lower.attention, upper.mlp
    decoder.set_precision(after)
    assert (lower.attention, upper.mlp) == kept
    assert (
        torch.equal(logits(decoder), logits(Decoder(checkpoint, chip, after))) and error(logits(decoder), first) > 0.05
    )
    decoder.set_precision(before)
    assert torch.equal(logits(decoder), first)


def test_the_command_reports_what_ran_where(folder, tmp_path):
    options = ["Once", "--mesh", "2x2", "--max-new-tokens", 4]
    whole = report("generate", folder, *options, "--compare")
    assert (whole["on_mesh"], whole["tokens"]) == ("all", 4) and "whole model" in whole["scope"]
    assert whole["tokens_per_second"] > 0 and whole["float32_tokens_per_second"] > 0
    streamed = invoke("generate", folder, *options, "--no-trace")
    assert streamed.stdout == as_streamed(whole["text"]) and whole["scope"] in streamed.stderr
    assert "choose all or mlp" in complaint("generate", folder, *options, "--on-mesh", "most")

    odd = edited(folder, tmp_path / "odd", "config.json", sliding_window=8)
    assert "sliding_window = 8" in complaint("generate", odd, *options, "--on-mesh", "all")
    result = invoke("generate", odd, *options, "--json")
    assert json.loads(result.stdout)["on_mesh"] == "mlp" and "sliding_window = 8" in result.stderr

    layer = {part: {"dtype": "bfloat8_b", "fidelity": "HiFi2"} for part in ("gate", "up", "down")}
    model = {"name": "tiny", "layers": 2, "dim": 72, "hidden_dim": 100}
    plan = tmp_path / "plan.json"
    plan.write_text(json.dumps({"format": "meshtwin-plan", "version": 1, "model": model, "layers": [layer] * 2}))
    assert report("generate", folder, *options, "--precision", plan)["on_mesh"] == "mlp"
    assert "has version 1" in complaint("generate", folder, *options, "--precision", plan, "--on-mesh", "all")


def digests(model, meshes, *options):
    return output_of(meshtwin("run", "--strict", *options, PROGRAMS / "whole_model.py", model, *meshes)).splitlines()


@pytest.mark.slow
def test_smollm_answers_on_each_mesh_with_the_same_bits_on_two_ranks():
    alone = digests(SMOLLM, ["1x1", "1x2", "1x8", "8x4"])
    assert len(alone) == 4 and all("Paris" in each for each in alone)
    assert digests(SMOLLM, ["1x2", "1x8", "8x4"], "--ranks", 2) == alone[1:]


def test_the_transformer_outlives_the_model_around_it(folder):
    with load_on_mesh(folder, "1x2") as model:
        expected = model.transformer.prefill([5, 6, 7])
    transformer = load_on_mesh(folder, "1x2").transformer
    gc.collect()
    assert torch.equal(transformer.prefill([5, 6, 7]), expected)


def test_a_random_llama_is_the_same_model_on_the_mesh_and_in_transformers():
    sizes = {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 96, "vocab_size": 64, "head_dim": 32}
    checkpoint = RandomLlama("random-llama-8b", **sizes, num_attention_heads=8)
    expected = checkpoint.load_plain_model()(torch.tensor([[3, 1, 4]])).logits[0, -1]
    with place_whole(checkpoint, "1x1", Precision("accuracy"), 32, silent) as model:
        assert error(model.transformer.prefill([3, 1, 4]).flatten(), expected.detach()) < 0.05
