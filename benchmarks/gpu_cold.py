"""Count the kernel variants that a cold start needs, and time their compilation for sm_90, with no GPU.

meshtwin run benchmarks/gpu_cold.py [--every N] [--model NAME] [--mesh RxC] [WORK ...]

The work is `model` (a prefill and some tokens; the default), `trials` (of the CUDA C++ kernels, once for each kind of
GPU), `benchmark` (the MLP), or a group of recordings. Nothing is launched, so no result is looked at.
"""

import argparse
import importlib
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import triton

import meshtwin as ttnn
from gpu_code import BEST, Compiling
from meshtwin.backends.cuda import attention_trial, compilers, trials
from meshtwin.bench import model, peers
from meshtwin.bench.mlp import contestants
from meshtwin.models.checkpoint.loading import Checkpoint
from meshtwin.models.checkpoint.weights import NAMED_SHAPES, MLPWeights
from meshtwin.models.families.whole import place_whole
from meshtwin.models.progress import silent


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


def whole_model(name: str, mesh: str) -> None:
    checkpoint, (rows, columns) = Checkpoint(name), map(int, mesh.split("x"))
    with place_whole(checkpoint, (rows, columns), model.PRECISION, 2 * model.PREFILL_TOKENS, silent) as placed:
        placed.transformer.prefill([1] * model.PREFILL_TOKENS)
        for position in range(model.PREFILL_TOKENS, model.PREFILL_TOKENS + 5):
            placed.transformer.decode([1], [position])


def all_trials(gpu: Compiling) -> None:
    """Every trial goes on to its end."""
    fault = trials._Trial.fault
    with (
        mock.patch.object(trials._Trial, "fault", lambda trial: fault(trial) and None),
        mock.patch.object(trials, "_remembered", trials.tried),
        mock.patch.object(trials._Trial, "seconds"),
    ):
        if faults := [each for each in trials.findings(gpu) if each.fault]:
            raise RuntimeError(faults)
    for variant in attention_trial.VARIANTS:
        attention_trial.outcome(gpu.attend, attention_trial.made_up(0, *variant, is_tame=True))


def recordings(group: str) -> None:
    harness = importlib.import_module("harness")
    folder = harness.HERE / "recordings" / group
    list(harness.replay(importlib.import_module(f"cases.{group}"), folder, harness.selected(folder)))


def processor_seconds() -> float:
    return time.process_time() + sum(os.times()[2:4])  # ptxas is a child


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", nargs="*", default=["model"])
    parser.add_argument("--every", type=int, default=1, help="compile one of Triton's in so many; 0 only counts")
    parser.add_argument("--model", default=model.DEFAULT_MODEL)
    parser.add_argument("--mesh", default="1x1")
    options = parser.parse_args()
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "conformance"))
    gpu, variants, compile_it = Compiling(90, BEST), set(), triton.JITFunction._do_compile
    vars(gpu).update(is_asynchronous=True, resident_programs=264, _chains_work=True)
    seconds = {"Triton": [], "NVRTC": []}

    def timed(compiler: str, function: Callable[..., object], *arguments: object) -> object:
        start = processor_seconds()
        result = function(*arguments)
        seconds[compiler].append(processor_seconds() - start)
        return result

    def sampled(function: triton.JITFunction, key: str, *others: object) -> object:
        if (variant := (function.cache_key, str(key))) in variants:
            return None
        variants.add(variant)
        if not options.every or len(variants) % options.every:
            return None
        return timed("Triton", compile_it, function, key, *others)

    warnings.simplefilter("ignore")  # about values that were never computed
    named = {
        "model": partial(whole_model, options.model, options.mesh),
        "trials": partial(all_trials, gpu),
        "benchmark": benchmark,
    }
    with (
        tempfile.TemporaryDirectory() as triton.knobs.cache.dir,
        mock.patch.object(triton.JITFunction, "_do_compile", sampled),
        mock.patch.object(compilers, "_cubin", partial(timed, "NVRTC", compilers._cubin)),
        mock.patch.object(gpu, "_allocate", lambda shape, dtype: torch.zeros(shape, dtype=dtype)),  # valid as indices
        mock.patch("meshtwin.backends.cuda.create", return_value=gpu),
        mock.patch.multiple(torch.cuda, CUDAGraph=mock.DEFAULT, graph=mock.DEFAULT),
        ttnn.backend("cuda"),
    ):
        for name in options.work:
            named.get(name, partial(recordings, name))()
            print(f"after {name}: {len(variants)} of Triton's variants")
            for compiler, each in seconds.items():
                times = f"{sum(each):.1f} s of processor time, {max(each, default=0):.1f} s at most"
                print(f"  {compiler} compiled {len(each)} in {times}", flush=True)


if __name__ == "__main__":
    main()
