"""`load_on_mesh` takes caches, masks, position ids and lengths as transformers' own models do."""

import copy
from unittest import mock

import pytest
import torch
import transformers

from checkpoints import edited, lively, save
from helpers import error
from meshtwin.models import load_on_mesh
from meshtwin.models.families.causal_lm import CACHE_KEYWORD
from transformer import impatient_threads

pytestmark = pytest.mark.filterwarnings("error::meshtwin.UnverifiedWarning")

ROUNDING = 0.07  # each of the faults that these tests look for is several times this
IDS = torch.randint(3, 300, (2, 48), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def plain():
    return lively("llama", eos_token_id=None)


@pytest.fixture(scope="module")
def folder(plain, tmp_path_factory):
    return save(plain, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def model(folder):
    with load_on_mesh(folder, "1x1") as placed:
        yield placed


def mask_without(*hidden, columns=48):
    mask = torch.ones(2, columns, dtype=torch.long)
    for row, places in enumerate(hidden):
        mask[row, list(places)] = 0
    return mask


def in_pieces(model, ends, masks, position_ids=None, between=lambda: None):
    """The logits of calls that end at these columns, all of which are given the first one's cache."""
    cache, logits = None, []
    for start, end, mask in zip([0, *ends], ends, masks, strict=False):
        numbers = {} if position_ids is None else {"position_ids": position_ids[:, start:end]}
        out = model(IDS[:, start:end], attention_mask=mask[:, :end], **numbers, **{CACHE_KEYWORD: cache})
        cache = out[CACHE_KEYWORD] if cache is None else cache
        logits.append(out.logits[mask[:, start:end].bool()])
        between()
    assert cache.get_seq_length() == ends[-1]
    return logits


ALL, HOLES = mask_without(), mask_without(range(5, 30), [0, 1, 2, 20])
FEWER = mask_without([*range(2, 30), 36], [*range(36), 39])
SPREAD = torch.stack([torch.arange(48) * 5, torch.arange(48) + 100])
CALLS = {
    "one cache": ([36, 37, 38, 44, 45], [ALL] * 5),
    "holes": ([36, 37, 38, 44], [HOLES] * 4),
    "cached tokens hidden": ([36, 37, 38, 44, 45], [HOLES, mask_without(range(4, 30), range(25)), *[FEWER] * 3]),
    "position ids": ([36, 37, 38, 44], [HOLES] * 4, SPREAD),
    "position ids for all rows": ([36, 37], [ALL] * 2, SPREAD[:1]),
}


@pytest.mark.parametrize("calls", CALLS)
@pytest.mark.parametrize("disturbed", [False, True])
def test_a_loop_of_calls_gives_what_transformers_gives(plain, model, calls, disturbed):
    ours = in_pieces(model, *CALLS[calls], between=lambda: disturbed and model(IDS.flip(1)[:, :5]))
    assert max(map(error, ours, in_pieces(plain, *CALLS[calls]))) < ROUNDING


def test_a_copy_of_a_cache_is_a_branch_and_a_failed_call_adds_nothing(model):
    cache = model(IDS[:, :9])[CACHE_KEYWORD]
    first = model(IDS[:, 9:10], **{CACHE_KEYWORD: copy.deepcopy(cache)}).logits
    with pytest.raises(ValueError, match="a token is"):
        model(IDS[:, 9:10] + 300, **{CACHE_KEYWORD: cache})
    assert torch.equal(model(IDS[:, 9:10], **{CACHE_KEYWORD: cache}).logits, first)


def test_left_padding_changes_no_bit_and_takes_no_context(folder):
    with load_on_mesh(folder, "1x1", context=8) as model:
        padded = model(IDS[:1], attention_mask=mask_without(range(40))[:1]).logits
        assert torch.equal(padded[:, 40:], model(IDS[:1, 40:]).logits)


@pytest.mark.parametrize("numbers", [{}, {"position_ids": SPREAD[:, :40]}])
def test_generate_numbers_tokens_as_transformers_does(plain, model, numbers):
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    out = model.generate(IDS[:, :40], attention_mask=HOLES[:, :40], **numbers, **options)
    ids = numbers.get("position_ids", HOLES[:, :40].cumsum(1) - 1)
    ids = torch.cat([ids, ids[:, -1:] + 1, ids[:, -1:] + 2], 1)
    expected = plain(out.sequences[:, :-1], attention_mask=HOLES[:, :42], position_ids=ids).logits[:, -3:]
    assert error(torch.stack(out.logits, 1), expected) < ROUNDING


def test_arguments_that_ask_for_nothing_change_nothing(model):
    usual = {"output_hidden_states": False, "output_attentions": False, "inputs_embeds": None}
    usual |= {"position_ids": torch.arange(48)[None], "cache_position": torch.arange(48), "token_type_ids": 0 * IDS}
    assert torch.equal(model(IDS, **usual).logits, model(IDS).logits)


def test_what_it_cannot_follow_is_refused(model, tmp_path):
    padded = {CACHE_KEYWORD: model(IDS[:, :40], attention_mask=HOLES[:, :40])[CACHE_KEYWORD]}
    with load_on_mesh(save(lively("mistral", sliding_window=9), tmp_path), "1x1") as windowed:
        windowed(IDS, attention_mask=mask_without(range(7), [*range(39), 44]))
        for mistake, message in [
            (lambda: model(IDS[:, 40:41], **padded), "still hides them"),
            (lambda: windowed(IDS, attention_mask=HOLES), "sliding window of 9"),
            (lambda: model(IDS, position_ids=SPREAD + 30), "position id 260"),
            (lambda: model(IDS, position_ids=SPREAD[:, :3]), "position_ids is"),
            (lambda: model(IDS, position_ids=SPREAD % 50, use_cache=False), "packed sequences"),
            (lambda: model(IDS, cache_position=SPREAD[1]), "cache_position"),
            (lambda: model(IDS, output_hidden_states=True), "output_hidden_states"),
            (lambda: model(inputs_embeds=torch.ones(1, 2, 72)), "inputs_embeds"),
        ]:
            with pytest.raises((ValueError, NotImplementedError), match=message):
                mistake()


def test_beams_read_the_prompt_once(plain, model):
    options = {"num_beams": 4, "max_new_tokens": 12, "output_scores": True, "return_dict_in_generate": True}
    kind = type(model.transformer)
    with mock.patch.object(kind, "prefill", autospec=True, side_effect=kind.prefill) as prefill:
        beams = model.generate(IDS[:1, :26], num_return_sequences=4, **options)
    assert prefill.call_count == 4 and beams.beam_indices.diff().any()
    scores = plain(beams.sequences[:, :-1]).logits[:, 25:].log_softmax(-1).gather(2, beams.sequences[:, 26:, None])
    assert (beams.sequences_scores - scores.mean((1, 2))).abs().max() < 0.05


def test_threads_generate_what_each_would_alone(model):
    def logits(prompt):
        return torch.cat(
            model.generate(prompt, max_new_tokens=6, output_logits=True, return_dict_in_generate=True).logits
        )

    prompts = [IDS[:1, :5], IDS[:, 5:20], IDS[1:, :33], IDS[:1, 9:12]]
    expected = list(map(logits, prompts))
    with impatient_threads(4) as threads:
        assert all(map(torch.equal, threads.map(logits, prompts), expected))


@pytest.mark.filterwarnings("error:generate stopped")
def test_generate_never_runs_out_of_context(folder, tmp_path):
    with load_on_mesh(
        edited(folder, tmp_path / "m", "generation_config.json", max_new_tokens=99), "1x1", context=8
    ) as model:
        for length in [
            {"max_new_tokens": 5},
            {"max_length": 10},
            {"generation_config": transformers.GenerationConfig(max_new_tokens=5)},
            {"max_new_tokens": 2, "position_ids": torch.arange(3, 8)[None]},
        ]:
            with pytest.raises(ValueError, match="exceed the context of 8"):
                model.generate(IDS[:1, :5], **length)
        assert model.transformer.sequences == [[]]
        longest = model.generate(IDS[:1, :5], max_new_tokens=4)
        with pytest.warns(UserWarning, match="generate stopped at the end of the context"):
            assert torch.equal(model.generate(IDS[:1, :5]), longest)
            assert model.generate(IDS[:1, :5], num_beams=2).shape == longest.shape == (1, 9)


def test_a_loop_may_start_from_an_empty_cache_of_transformers(model, plain):
    cache = transformers.DynamicCache()
    logits = [model(IDS[:, start:end], **{CACHE_KEYWORD: cache}).logits for start, end in [(0, 9), (9, 10), (10, 11)]]
    assert cache.get_seq_length() == 11
    assert error(torch.cat(logits, 1), plain(IDS[:, :11]).logits.detach()) < ROUNDING
