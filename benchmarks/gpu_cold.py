"""Count the kernel variants that the GPU checks compile from a cold start, and compile some for sm_90, with no GPU.

meshtwin run benchmarks/gpu_cold.py [--every N] [GROUP ...]

The benchmark's MLP comes first, then the groups of recordings. Nothing is launched, so their results are not looked at.
"""

import argparse
import importlib
import os
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
import triton

import meshtwin as ttnn
from gpu_code import Compiling
from meshtwin.bench import peers
from meshtwin.bench.mlp import contestants
from meshtwin.models.checkpoint.weights import NAMED_SHAPES, MLPWeights


def benchmark() -> None:
    _, dim, hidden = NAMED_SHAPES["llama-70b"]
    weights = (torch.empty(shape, dtype=torch.bfloat16) for shape in [(dim, hidden), (dim, hidden), (hidden, dim)])
    ttnn.set_fabric_config(ttnn.FabricConfig.FABRIC_1D)
    mesh = ttnn.open_mesh_device(ttnn.MeshShape(8, 4))
    with mock.patch.object(peers, "dense", return_value=None):
        field = contestants(MLPWeights(*weights), mesh, torch.device("cpu"), jax=False)
    for forward in filter(None, (each.forward for each in field.values())):
        for rows in (1, 32, 512):
            forward(torch.empty(rows, dim))


def recordings(group: str) -> None:
    harness = importlib.import_module("harness")
    folder = harness.HERE / "recordings" / group
    list(harness.replay(importlib.import_module(f"cases.{group}"), folder, harness.selected(folder)))


def processor_seconds() -> float:
    return time.process_time() + sum(os.times()[2:4])  # ptxas is a child


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="*")
    parser.add_argument("--every", type=int, default=1, help="compile one variant in so many; 0 only counts")
    options = parser.parse_args()
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "conformance"))
    variants, seconds, compile_it = set(), [], triton.JITFunction._do_compile

    def sampled(function: triton.JITFunction, key: str, *others: object) -> object:
        if (variant := (function.cache_key, str(key))) in variants:
            return None
        variants.add(variant)
        if not options.every or len(variants) % options.every:
            return None
        start = processor_seconds()
        kernel = compile_it(function, key, *others)
        seconds.append(processor_seconds() - start)
        return kernel

    with (
        tempfile.TemporaryDirectory() as triton.knobs.cache.dir,
        mock.patch.object(triton.JITFunction, "_do_compile", sampled),
        mock.patch("meshtwin.backends.cuda.create", return_value=Compiling(90)),
        ttnn.backend("cuda"),
    ):
        for name in ("benchmark", *options.groups):
            benchmark() if name == "benchmark" else recordings(name)
            times = f"{sum(seconds):.0f} s of processor time, {max(seconds, default=0):.1f} s at most"
            print(f"after {name}: {len(variants)} variants; {len(seconds)} compiled in {times}", flush=True)


if __name__ == "__main__":
    main()
