"""Tiny random checkpoints, and the commands that take them."""

import copy
import json
import re
import shutil
import unicodedata

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from helpers import ROOT, invoke, printed_by
from meshtwin.cli.journal import Journal

FIXTURES = ROOT / "tests" / "fixtures"
SIZES = {"hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 2, "vocab_size": 256, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32, "initializer_range": 0.1}
# No width is whole tiles, and no mesh divides the heads.
RAGGED = {"hidden_size": 72, "intermediate_size": 100, "vocab_size": 300, "max_position_embeddings": 256}
RAGGED |= {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 24}


def tiny(family="llama", **changes):
    config = transformers.AutoConfig.for_model(family, **SIZES | {"bos_token_id": 1, "eos_token_id": 2} | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@torch.no_grad()
def lively(family, **changes):
    """With norms and biases that matter, and attention that is far from uniform."""
    torch.manual_seed(0)
    model = tiny(family, **copy.deepcopy(RAGGED | changes))
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight += torch.randn_like(weight) / 3
        elif re.search("[qk]_proj", name):
            weight *= 1.5
    return model.requires_grad_(False)


def save(model, folder):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    model.save_pretrained(folder, max_shard_size="100KB")
    return folder


def report(*arguments):
    return json.loads(printed_by(*arguments, "--json"))


def as_streamed(answer):
    """With its control characters spelt out."""
    controls = {each for each in answer if unicodedata.category(each) == "Cc"} - {"\n", "\t"}
    return answer.translate({ord(each): ascii(each)[1:-1] for each in controls}) + "\n"


def complaint(*arguments):
    result = invoke(*arguments)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1), result.output
    return result.stderr


def edited(folder, to, name, **changes):
    """A copy of the checkpoint, with other values in one of its JSON files."""
    file = shutil.copytree(folder, to) / name
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return to


def interrupt_search(monkeypatch, at):
    """Press Ctrl-C once, as `tune` starts on its result number `at`. Returns the growing list of results' names."""
    remember, worked_out = Journal.remember, []

    def interrupted_once(journal, name, work_out):
        def noted():
            worked_out.append(name)
            if len(worked_out) == at:
                raise KeyboardInterrupt
            return work_out()

        return remember(journal, name, noted)

    monkeypatch.setattr(Journal, "remember", interrupted_once)
    return worked_out
