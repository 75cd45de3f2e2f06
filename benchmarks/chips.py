"""A token of a whole model on Blackhole, over one on Wormhole: `python benchmarks/chips.py`."""

import meshtwin as ttnn
from meshtwin.bench.model import DEFAULT_MODEL, TOKENS_A_TURN, decoding
from meshtwin.bench.timing import interleaved
from meshtwin.models import load_on_mesh

models = {}
for name in ("n150", "p150"):
    with ttnn.machine(name):
        models[name] = load_on_mesh(DEFAULT_MODEL, "1x1", context=256)
times = interleaved({name: decoding(each.transformer, range(1000, 1256)) for name, each in models.items()}, repeats=9)
for name, each in times.items():
    print(f"{name:<6}{each.median / TOKENS_A_TURN * 1e3:8.1f} ms{each.median / times['n150'].median:7.2f}")
