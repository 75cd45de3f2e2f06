"""A decode step of the plain TTNN Llama, beside float32 transformers: `meshtwin run benchmarks/plain_decode.py`.

That program has no trace, and pads its one user to 32 rows.
"""

import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import ttnn

from meshtwin.bench.model import DEFAULT_MODEL, TOKENS_A_TURN, Float32, decoding
from meshtwin.bench.timing import interleaved
from meshtwin.models.checkpoint.loading import Checkpoint

sys.path.insert(0, str(Path(__file__).parents[1] / "conformance"))
from cases.llama import Llama, rows
from cases.smollm import SIZE

checkpoint = Checkpoint(DEFAULT_MODEL)


def weight(name):
    return checkpoint.weight(name.replace("lm_head", "model.embed_tokens")).float()


llama = Llama(ttnn.open_device(device_id=0), SIZE, weight)
field = {
    "float32 transformers": Float32(checkpoint, torch.device("cpu")),
    "meshtwin": SimpleNamespace(prefill=llama.prefill, decode=lambda *step: rows(llama.decode(*step)["logits"], 1)),
}
times = interleaved({name: decoding(each, range(1000, 1256)) for name, each in field.items()}, repeats=5)
baseline = times["float32 transformers"].median
for name, each in times.items():
    print(f"{name:<24}{each.median / TOKENS_A_TURN * 1e3:8.1f} ms{each.median / baseline:7.2f}")
