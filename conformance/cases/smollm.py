"""A real checkpoint answers a question: SmolLM2-135M-Instruct, all 30 layers, with every step's logits."""

from functools import partial

import ttnn
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from cases.llama import Llama, Size, rows

MESH, FABRIC, VALUES = (1, 1), None, True
MODEL, REVISION = "HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac"
SIZE = Size(layers=30, heads=9, kv_heads=3, head_dim=64, theta=100_000)
OPENING, CLOSING = [1, 4093, 198], [2, 198, 1, 520, 9531, 198]  # the chat template, around the question
QUESTION = [1780, 314, 260, 3575, 282, 4649, 47]  # What is the capital of France?


def answer(mesh, *, question, steps):
    weights = load_file(hf_hub_download(MODEL, "model.safetensors", revision=REVISION))
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    model = Llama(mesh, SIZE, lambda name: weights[name].float())
    prompt = [*OPENING, *question, *CLOSING]
    results = {"prefill": model.prefill(prompt + [0] * (-len(prompt) % 32))["logits"]}
    said = [int(ttnn.to_torch(results["prefill"])[0, 0, len(prompt) - 1].argmax())]
    for step in range(steps):
        results[f"step{step}"] = rows(model.decode(said[-1:], [len(prompt) + step])["logits"], 1)
        said.append(int(ttnn.to_torch(results[f"step{step}"]).argmax()))
    return results | {"tokens": said}


def cases(seed):
    question = [*QUESTION[:-2], QUESTION[-2] + seed, QUESTION[-1]]  # a seed changes the last word
    yield "question", partial(answer, question=question, steps=2 if seed else 5)
