"""The 8B prefill of 512 rows on two ranks beside one, with one thread each, taking turns. Linux only."""

import json
import os
import statistics
import subprocess
import sys

import torch

from costs import SMALL, resident_bytes
from meshtwin.bench.timing import seconds
from meshtwin.models.mesh import build_layer, opened
from meshtwin.models.precision.presets import PRESETS


def measure() -> None:
    mlp, x = SMALL.random_mlp(), torch.randn(512, SMALL.dim)
    with opened("8x4") as mesh:
        before = resident_bytes()
        layer = build_layer(mlp, mesh, PRESETS["accuracy"])
        weights = resident_bytes() - before
        layer.run_torch(x[:1])  # the ranks meet here
        print(json.dumps({"seconds": seconds(lambda: layer.run_torch(x)), "weights": weights}))


def compare() -> None:
    runs: dict[int, list[dict[str, float]]] = {1: [], 2: []}
    for ranks in (1, 2) * 5:
        command = [sys.executable, "-m", "meshtwin", "run", "--ranks", str(ranks), __file__, "measure"]
        runs[ranks].append(json.loads(subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"})))
    one, two = ({key: statistics.median(run[key] for run in each) for key in each[0]} for each in runs.values())
    print(f"{one['seconds']:.1f} s, then {two['seconds']:.1f} s: {one['seconds'] / two['seconds']:.2f} x as fast")
    print(f"rank 0 of two holds {two['weights'] / one['weights']:.0%} of the weights' memory")


if __name__ == "__main__":
    measure() if sys.argv[1:] == ["measure"] else compare()
