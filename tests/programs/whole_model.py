"""For a model and each mesh named, prints an answer and a digest of its logits, which a trace must not change."""

import hashlib
import sys

import torch
from transformers import AutoTokenizer

from meshtwin.models import load_on_mesh

name, *meshes = sys.argv[1:]
tokenizer, prompt = AutoTokenizer.from_pretrained(name), "What is the capital of France?"
if tokenizer.chat_template:
    # Without a system message, Granite's template writes one with the date.
    turns = [{"role": "system", "content": "You are a helpful AI assistant."}, {"role": "user", "content": prompt}]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
options = {"max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}

for mesh in meshes:
    with load_on_mesh(name, mesh, context=64) as model:
        traced = model.generate(**inputs, **options)
        model.transformer.trace = False
        logits = torch.stack(model.generate(**inputs, **options).logits)
    assert torch.equal(torch.stack(traced.logits), logits)
    print(mesh, ascii(tokenizer.decode(traced.sequences[0, -8:])), hashlib.sha256(logits.numpy().tobytes()).hexdigest())
