"""A token of Granite MoE on 1x1, beside float32 transformers: `python benchmarks/experts.py`.

Times are the processor's, on one thread. The peak of memory is read before transformers' model is loaded.
"""

import resource
import statistics
import time

import torch

from meshtwin.bench.model import TOKENS_A_TURN, Float32, decoding
from meshtwin.models import load_on_mesh
from meshtwin.models.checkpoint.loading import Checkpoint

MODEL, TURNS = "ibm-granite/granite-3.1-1b-a400m-instruct", 5
TOKENS = torch.randint(49_000, (256,), generator=torch.Generator().manual_seed(0)).tolist()


def seconds_a_token(turn):
    start = time.process_time()
    turn()
    return (time.process_time() - start) / TOKENS_A_TURN


torch.set_num_threads(1)
with load_on_mesh(MODEL, "1x1") as model:
    ours = decoding(model.transformer, TOKENS)
    ours()
    print(f"peak of memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB")
    theirs = decoding(Float32(Checkpoint(MODEL), torch.device("cpu")), TOKENS)
    theirs()
    turns = [(seconds_a_token(theirs), seconds_a_token(ours)) for _ in range(TURNS)]
baseline, own = map(statistics.median, zip(*turns, strict=True))
print(f"a token: float32 transformers {baseline * 1e3:.0f} ms, meshtwin {own * 1e3:.0f} ms, ratio {own / baseline:.2f}")
