"""A decoder's layers, built by hand. tests/models/test_whole_models.py holds them to transformers."""

import hashlib
import random
from functools import partial
from importlib import import_module
from unittest import mock

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

import meshtwin as ttnn
from helpers import ROOT, captured, error, output_of, python, python_calls
from meshtwin import _alias, nn
from transformer import build, compute, converse, impatient_threads, random_transformer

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


class Scaled(nn.TransformerBlock):
    """A caller's own layer, with a setting of its own."""

    def forward(self, x, step):
        return ttnn.mul(super().forward(x, step), self.settings["scale"])


def doubled(part):
    forward = part.forward
    return lambda *given: ttnn.mul(forward(*given), 2.0)


LOFI = ttnn.MathFidelity.LoFi
CHANGES = {
    "a layer dropped": lambda model, _: model.layers.pop(),
    "the layers reversed": lambda model, _: model.layers.reverse(),
    "another list": lambda model, _: setattr(model, "layers", model.layers[1:]),
    "a part": lambda model, _: setattr(model.layers[0], "mlp", model.layers[1].mlp),
    "a config": lambda model, _: setattr(model.layers[0].mlp.config, "ff2_compute_kernel_cfg", compute("LoFi", False)),
    "a fidelity": lambda model, _: setattr(model.layers[0].mlp.config.ff2_compute_kernel_cfg, "math_fidelity", LOFI),
    "a config that the caller kept": lambda _, kept: setattr(kept, "math_fidelity", LOFI),
    "a dtype": lambda model, _: setattr(model.layers[1].mlp.config, "mul_dtype", ttnn.bfloat4_b),
    "a weight": lambda model, _: setattr(model.layers[0].mlp.config.w1, "source", torch.eye(72, 100)),
    "a forward": lambda model, _: setattr(model.norm, "forward", doubled(model.norm)),
    "a class's forward": lambda model, _: setattr(type(model.layers[1]), "forward", nn.TransformerBlock.forward),
    "a class": lambda model, _: setattr(model.layers[1], "__class__", nn.TransformerBlock),
    "a setting of the caller's": lambda model, _: model.layers[1].settings.update(scale=-1.0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_trace_follows_any_change_to_the_layers(chip, change):
    def before_and_after(trace):
        kept = compute("HiFi4", wide=True)
        model = random_transformer(chip, layers=2, attention={"qkv_compute_kernel_cfg": kept}, trace=trace)
        model.layers[1] = type("Own", (Scaled,), {})(**vars(model.layers[1]))
        model.layers[1].settings, still_on_the_mesh = {"scale": 1.5}, list(model.layers)
        model.prefill([1, 2])
        logits = [model.decode([3], [2]) for _ in range(2)]
        CHANGES[change](model, kept)
        logits += [model.decode([3], [2]) for _ in range(2)]
        with model.observe(lambda stage: None):
            logits.append(model.decode([3], [2]))
        logits.append(model.decode([3], [2]))
        del still_on_the_mesh
        return torch.cat(logits)

    logits = before_and_after(trace=True)
    assert torch.equal(logits, before_and_after(trace=False))
    assert len(logits[2:].unique(dim=0)) == 1 and not torch.equal(logits[1], logits[2])


@pytest.mark.parametrize("shape", [(1, 1), (1, 8), (8, 4)])
def test_a_decode_step_is_one_trace_with_no_python_in_it(open_mesh, shape):
    """The first replays record it. Later ones call no more of the back end than an empty trace does."""
    mesh, counts = open_mesh(*shape), []

    def counted(*given, replay=ttnn.execute_trace):
        counts.append(python_calls(lambda: replay(*given), within=("backends", "ops", "commands.py", "executor.py")))

    with mock.patch.object(ttnn, "execute_trace", counted):
        _, empty = captured(mesh, lambda: None)
        for _ in range(3):
            empty()
        model = random_transformer(mesh, layers=4)
        model.prefill(list(range(26)))
        for position in range(26, 35):
            model.decode([position], [position])
    assert len(counts) == 3 + 8 and counts[3] > 100
    assert counts[-5:] == [counts[2]] * 5


def test_a_trace_outlasts_prefills_and_reorders(open_mesh):
    model = random_transformer(open_mesh(2, 2), users=2)
    with mock.patch.object(ttnn, "begin_trace_capture", wraps=ttnn.begin_trace_capture) as capture:
        converse(model), converse(model)
        model.reorder([1, 1])
        model.decode([1, 2], [73, 73])
    assert capture.call_count == 1


def test_a_capture_that_fails_leaves_no_trace(chip):
    def too_small(*given, end=ttnn.end_trace_capture):
        end(*given)
        raise RuntimeError("the trace region is too small")

    model = random_transformer(chip)
    with mock.patch.object(ttnn, "release_trace", wraps=ttnn.release_trace) as release:
        with mock.patch.object(ttnn, "end_trace_capture", too_small), pytest.raises(RuntimeError, match="too small"):
            converse(model)
        assert release.call_count == 1
    assert torch.equal(converse(model), converse(random_transformer(chip)))


@pytest.mark.parametrize(("shape", "dtype"), [((1, 1), ttnn.bfloat8_b), ((2, 2), ttnn.bfloat16)])
def test_users_who_change_places_get_the_bits_of_their_own_history(open_mesh, shape, dtype):
    """The steps cross into a new page, and one user starts afresh on pages that others share."""
    mesh, draw = open_mesh(*shape), random.Random(0)
    model, alone = (random_transformer(mesh, users=3, attention={"cache_dtype": dtype}) for _ in range(2))
    prompts, added = [list(range(user, 29 + user)) for user in range(3)], [[], [], []]
    for user, prompt in enumerate(prompts):
        model.prefill(prompt, user=user)
    for step in range(7):
        parents, tokens = draw.choices(range(3), k=3), draw.sample(range(100), 3)
        model.reorder(parents)
        prompts, added = [prompts[each] for each in parents], [added[each] for each in parents]
        if step == 4:
            prompts[0], added[0] = list(range(50, 83)), []
            model.prefill(prompts[0])
        added = [[*earlier, token] for earlier, token in zip(added, tokens, strict=True)]
        logits = model.decode(tokens, [29 + step] * 3)
    for user, (prompt, tokens) in enumerate(zip(prompts, added, strict=True)):
        alone.prefill(prompt, user=user)
        for at, token in enumerate(tokens, len(prompt)):
            expected = alone.decode([token] * 3, [at if each == user else -1 for each in range(3)])
        assert torch.equal(logits[user], expected[user]) and model.sequences[user] == prompt + tokens


@pytest.mark.parametrize("dtype", [ttnn.bfloat16, ttnn.bfloat8_b, ttnn.bfloat4_b])
def test_an_eviction_changes_no_bit_of_what_stays(open_mesh, dtype):
    """With one layer, a token's key and value do not depend on the tokens before it."""
    model, gone = random_transformer(open_mesh(1, 2), users=2, attention={"cache_dtype": dtype}), [0, 5, 33, 39]
    kept = [each for each in range(40) if each not in gone]
    model.prefill(kept, position_ids=kept)
    model.prefill(range(40), user=1)
    expected = model.decode([7, 7], [36, 40], position_ids=[40, 40])
    model.prefill(range(40))
    model.reorder([0, 0])
    model.evict(gone)
    assert model.sequences == [kept, list(range(40))]
    assert torch.equal(model.decode([7, 7], [36, 40], position_ids=[40, 40]), expected)


def test_threads_take_turns(open_mesh):
    mesh = open_mesh(1, 2)
    models = [random_transformer(mesh) for _ in range(3)]
    expected = converse(models[0])
    with impatient_threads(3) as threads:
        assert all(torch.equal(each, expected) for each in threads.map(converse, models))


def test_a_trace_spares_a_later_model_and_may_outlive_its_mesh(chip):
    first = random_transformer(chip)
    expected, second = converse(first), random_transformer(chip)
    assert all(torch.equal(converse(each), expected) for each in (first, second, first, second))
    ttnn.close_mesh_device(chip)
    first.deallocate()


def test_mistakes_are_named(open_mesh):
    mesh = open_mesh(1, 1)
    model, on = random_transformer(mesh), {"mesh_device": mesh}

    twice = random_transformer(mesh)
    twice.layers *= 2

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
        (lambda: model.prefill([1, 2], position_ids=[0]), "1 position_ids for 2 tokens"),
        (lambda: model.decode([1], [0], position_ids=[256]), "a position id is 256"),
        (lambda: model.reorder([1]), "a parent is 1"),
        (lambda: model.evict([0]), "a position is 0"),
        (lambda: twice.prefill([1]), "the same Attention"),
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


def test_the_check_for_tenstorrents_package_runs_here():
    output = output_of(python(ROOT / "conformance" / "layers.py", "1x2", "--dispatch", "WORKER", "--model", "heads-80"))
    assert output == "meshtwin accepts heads-80 on 1x2\n"
