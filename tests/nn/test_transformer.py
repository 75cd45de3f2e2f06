"""A decoder's layers, built by hand. tests/models/test_whole_models.py holds them to transformers."""

import hashlib
from functools import partial
from importlib import import_module
from unittest import mock

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

import meshtwin as ttnn
from helpers import ROOT, error
from meshtwin import _alias, nn
from transformer import build, converse, random_transformer

_alias.install()  # the harness and the cases import ttnn
harness, decoder, llama, smollm = map(import_module, ["harness", "cases.decoder", "cases.llama", "cases.smollm"])

pytestmark = pytest.mark.filterwarnings("error::meshtwin.UnverifiedWarning")


def recorded(group, case):
    results = harness.load(ROOT / "conformance" / "recordings" / group)[case]["results"]
    return {name: each["sha256"] if isinstance(each, dict) else each for name, each in results.items()}


def digest(logits):
    return hashlib.sha256((logits + 0).numpy().tobytes()).hexdigest()


def test_a_small_llama_gets_the_recorded_logits(chip):
    key, expected = "0/decode-across-a-page", recorded("decoder", "decode-across-a-page")
    model = build(chip, partial(decoder.random_weight, key, llama.Size(2, 4, 2, 64, 10_000)), 2, 4, 2, 64, 10_000)
    logits = model.prefill(decoder.tokens(f"{key}/prompt0", 32), all_positions=True)
    assert digest(logits) == expected["prefill0_logits"]
    for step in range(3):
        assert (
            digest(model.decode(decoder.tokens(f"{key}/step{step}", 1), [31 + step])) == expected[f"step{step}_logits"]
        )


@pytest.mark.slow
def test_smollm_gets_the_recorded_logits(chip):
    weights = load_file(hf_hub_download(smollm.MODEL, "model.safetensors", revision=smollm.REVISION))
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    model, expected = build(chip, weights.get, 30, 9, 3, 64, 100_000), recorded("smollm", "question")
    prompt = [*smollm.OPENING, *smollm.QUESTION, *smollm.CLOSING]
    logits = model.prefill(prompt + [0] * (-len(prompt) % 32), all_positions=True)
    assert digest(logits) == expected["prefill"]
    assert torch.equal(model.prefill(prompt, all_positions=True), logits[: len(prompt)])
    for step, token in enumerate(expected["tokens"][:-1]):
        assert digest(model.decode([token], [len(prompt) + step])) == expected[f"step{step}"]


@pytest.mark.parametrize("shape", [(1, 1), (1, 2), (2, 2)])
def test_a_trace_changes_no_bit_and_chunks_only_roundings(open_mesh, shape):
    """TTNN chooses a matmul's blocks, and so its roundings, by its rows."""
    mesh = open_mesh(*shape)
    plain = converse(random_transformer(mesh, trace=False))
    assert torch.equal(converse(random_transformer(mesh)), plain)
    assert max(map(error, converse(random_transformer(mesh, prefill_chunk=64)), plain)) < 0.04
    assert error(plain[70], plain[69]) < 0.02  # the last token's logits, alone and among the others


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (5, 5), (7, 1), (40, 2)])
def test_heads_that_do_not_divide_give_what_one_chip_gives(open_mesh, heads, kv_heads):
    x = torch.randn(5, 72)
    one, *others = (
        random_transformer(open_mesh(*shape), heads, kv_heads) for shape in [(1, 1), (1, 2), (4, 1), (1, 8), (3, 2)]
    )
    for model in others:
        assert error(model.run_part("layers.0.attention", x), one.run_part("layers.0.attention", x)) < 0.03
        assert error(converse(model)[-1], converse(one)[-1]) < 0.08


@pytest.mark.parametrize(
    ("shape", "asked", "fused"),
    [((1, 8), None, True), ((1, 2), None, False), ((1, 4), None, False), ((1, 8), False, False)],
)
def test_a_ring_fuses_the_output_projection(open_mesh, shape, asked, fused):
    model = random_transformer(open_mesh(*shape), attention={"use_fused_all_gather_matmul": asked})
    with ttnn.profile() as profile:
        model.prefill([1, 2])
    assert any(each.op == "all_gather_matmul_async" for each in profile.ops) == fused


def test_attention_gets_a_scale_that_is_a_float32(chip):
    name = "chunked_scaled_dot_product_attention"
    with mock.patch.object(ttnn.transformer, name, wraps=getattr(ttnn.transformer, name)) as attend:
        random_transformer(chip).prefill([1])
    assert attend.call_args.kwargs["scale"] == torch.tensor(24**-0.5).item() != 24**-0.5


@pytest.mark.parametrize("shape", [(1, 2), (2, 2)])
def test_each_part_alone_gives_what_was_observed(open_mesh, shape):
    model, seen = random_transformer(open_mesh(*shape)), {}
    unobserved = converse(model)
    with model.observe(lambda stage: seen.update({stage.name: stage.to_torch()})):
        assert torch.equal(converse(model), unobserved) and seen["head.out"].shape == (1, 100)
        model.prefill(range(9), all_positions=True)
    inside = [f"layers.0{each}" for each in ("", ".attention_norm", ".attention", ".mlp_norm", ".mlp")]
    parts = [*inside, "norm", "head"]
    assert set(seen) == {"embedding.out", *(f"{part}.{side}" for part in parts for side in ("input", "out"))}
    for part in parts:
        assert torch.equal(model.run_part(part, seen[f"{part}.input"]), seen[f"{part}.out"]), part


def test_a_part_is_replaced_under_a_trace(chip):
    model, other = random_transformer(chip), random_transformer(chip, attention={"cache_dtype": ttnn.bfloat4_b})
    before, expected = converse(model), converse(other)
    model.replace("layers.0.attention", other.layers[0].attention)
    assert torch.equal(converse(model), expected) and not torch.equal(before, expected)


def test_a_trace_spares_a_later_model_and_may_outlive_its_mesh(chip):
    first = random_transformer(chip)
    expected, second = converse(first), random_transformer(chip)
    assert all(torch.equal(converse(each), expected) for each in (first, second, first, second))
    ttnn.close_mesh_device(chip)
    first.deallocate()


def test_mistakes_are_named(open_mesh):
    mesh = open_mesh(1, 1)
    model, on = random_transformer(mesh), {"mesh_device": mesh}

    def ones(*shape):
        return nn.LazyWeight(torch.ones(shape))

    attention = partial(nn.Attention, ones(64, 192), ones(64, 64), **on)
    for mistake, message in [
        (lambda: attention(n_heads=2, n_kv_heads=1), "wqkv and wo have shapes"),
        (lambda: attention(n_heads=3, n_kv_heads=2), "multiple of n_kv_heads"),
        (lambda: attention(n_heads=2, window=0), "window is 0"),
        (lambda: attention(n_heads=2, rotary_dim=7), "rotary_dim is 7"),
        (lambda: attention(n_heads=2, q_norm=ones(64)), "q_norm has shape"),
        (lambda: attention(n_heads=2, cache_dtype=ttnn.float32), "cache_dtype"),
        (lambda: attention(n_heads=2, use_fused_all_gather_matmul=True), "needs a ring"),
        (lambda: attention(n_heads=2).setup_cache(model.positions), "the Rotary turns 24 of 24"),
        (lambda: attention(n_heads=2)(None, model.positions.decode()), "no cache yet"),
        (lambda: nn.RMSNorm(ones(2, 64), **on), "one vector"),
        (lambda: nn.RMSNorm(ones(64), 0, **on), "epsilon is 0"),
        (lambda: nn.Rotary(torch.ones(17), 32, 8, **on), "at most head_dim / 2"),
        (lambda: model.setup_caches(33), "users is 33"),
        (lambda: model.positions.prefill(8, start=32), "multiple of 64"),
        (lambda: model.prefill([1] * 257), "257 positions"),
        (lambda: model.decode([1, 2], [0, 0]), "2 tokens for 1 users"),
        (lambda: model.run_part("layers.1", torch.ones(1, 72)), "no part 'layers.1'"),
        (lambda: model.run_part("norm", torch.ones(1, 64)), "rows of 72 values"),
        (lambda: model.replace("norm", nn.RMSNorm(ones(64), **on)), "have its dim, 72"),
        (
            lambda: model.replace("layers.0.attention", nn.Attention(ones(72, 96), ones(32, 72), n_heads=1, **on)),
            "Rotary",
        ),
        (lambda: random_transformer(mesh, prefill_chunk=32), "prefill_chunk is 32"),
    ]:
        with pytest.raises(ValueError, match=message):
            mistake()
    assert torch.equal(converse(model), converse(random_transformer(mesh)))
