"""Somebody else's Llama, unchanged, with small random weights. TTNN_MODELS is a yieldthought/ttnn_models checkout."""

import importlib.util
import os
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import torch
import ttnn

from cases.decoder import DIM, HIDDEN, VOCABULARY, random_weight, tokens
from cases.llama import Size

MESH, FABRIC, VALUES = (1, 1), None, True
SIZE = Size(layers=2, heads=32, kv_heads=8, head_dim=64, theta=500_000)  # its decode needs 32 heads
PARTS = [f"self_attn.{each}_proj" for each in "qkvo"] + [f"mlp.{each}_proj" for each in ("gate", "up", "down")]


def load(machine):
    """The file takes only base classes from transformers, so any version, or none, will do."""
    path = Path(os.environ["TTNN_MODELS"], "models/meta-llama/Llama-3.2-1B", machine, "functional/model.py")
    mock = MagicMock(GenerationMixin=type("Mixin", (), {}), CausalLMOutputWithPast=SimpleNamespace)
    names = ["transformers", "transformers.generation.utils", "transformers.modeling_outputs"]
    spec = importlib.util.spec_from_file_location("outside_model", path)
    module = importlib.util.module_from_spec(spec)
    with patch.dict(sys.modules, dict.fromkeys(names, mock) | {spec.name: module}):
        spec.loader.exec_module(module)
    return module


def run(mesh, *, key, machine, length):
    config = SimpleNamespace(
        vocab_size=VOCABULARY,
        hidden_size=DIM,
        intermediate_size=HIDDEN,
        num_hidden_layers=SIZE.layers,
        num_attention_heads=SIZE.heads,
        num_key_value_heads=SIZE.kv_heads,
        head_dim=SIZE.head_dim,
        rms_norm_eps=SIZE.epsilon,
        rope_theta=SIZE.theta,
        rope_scaling=None,
    )
    parts = [*PARTS, "input_layernorm", "post_attention_layernorm"]
    names = ["model.embed_tokens", "model.norm", "lm_head"]
    names += [f"model.layers.{index}.{part}" for index in range(SIZE.layers) for part in parts]
    weights = {f"{name}.weight": random_weight(key, SIZE, f"{name}.weight") for name in names}
    model = load(machine).build_model(SimpleNamespace(config=config, state_dict=lambda: weights), mesh, DIM)
    results, past = {}, None
    for name, count in [("prefill", length), ("step0", 1), ("step1", 1)]:
        out = model(torch.tensor([tokens(f"{key}/{name}", count)]), past_key_values=past)
        results[name], past = ttnn.from_torch(out.logits, dtype=ttnn.float32), out.past_key_values
    return results


def cases(seed):
    yield "n150", partial(run, key=f"{seed}/n150", machine="n150", length=45)
