"""What the MLP costs besides one pass's time. Each figure is a ratio of two things measured in the same run.

python benchmarks/costs.py conversion | python | threads | growth | memory
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import meshtwin as ttnn
from meshtwin import backends
from meshtwin.bench.timing import interleaved, seconds
from meshtwin.models.checkpoint.weights import NAMED_SHAPES
from meshtwin.models.mesh import build_layer, opened
from meshtwin.models.precision.presets import PRESETS

SMALL, LARGE = NAMED_SHAPES["llama-8b"], NAMED_SHAPES["llama-70b"]


def conversion(mesh: ttnn.MeshDevice) -> None:
    matrix, mapper = torch.randn(SMALL.dim, SMALL.hidden_dim), ttnn.ShardTensor2dMesh(mesh, mesh.shape, (-1, -2))
    work: dict[str, Callable[[], object]] = {"cast": matrix.bfloat16}
    for name, source in {"contiguous": matrix, "transposed": matrix.T.contiguous().T}.items():
        for dtype in ("bfloat16", "bfloat8_b", "bfloat4_b"):
            place = {"layout": ttnn.TILE_LAYOUT, "device": mesh, "mesh_mapper": mapper}
            work[f"{name} to {dtype}"] = partial(ttnn.from_torch, source, getattr(ttnn, dtype), **place)
    times = interleaved(work, repeats=7)
    for name, each in times.items():
        print(f"{name:26} {1000 * each.median:6.0f} ms  {each.median / times['cast'].median:.2f} x PyTorch's cast")


class TimedCore:
    """Adds up the time spent inside the C++ core."""

    def __init__(self, core: Any) -> None:
        self.core, self.seconds = core, 0.0

    def __getattr__(self, name: str) -> Callable[..., None]:
        def call(*arguments: Any) -> None:
            start = time.perf_counter()
            getattr(self.core, name)(*arguments)
            self.seconds += time.perf_counter() - start

        return call


def python(mesh: ttnn.MeshDevice) -> None:
    layer, x = build_layer(SMALL.random_mlp(), mesh, PRESETS["accuracy"]), torch.randn(1, SMALL.dim)
    cpu: Any = backends.load("cpu")
    cpu.core = core = TimedCore(cpu.core)
    for numerics in ("exact", "fast"):
        with ttnn.numerics(numerics):
            layer.run_torch(x)
            core.seconds = 0
            total = sum(seconds(lambda: layer.run_torch(x)) for _ in range(100))
        print(
            f"{numerics}: {1 - core.seconds / total:.1%} of a one-row pass of {10 * total:.1f} ms is outside the core"
        )


def threads(mesh: ttnn.MeshDevice) -> None:
    """The control is a matmul of PyTorch's, which shows how well this machine's second core can be used."""
    layer, square = build_layer(SMALL.random_mlp(), mesh, PRESETS["accuracy"]), torch.randn(2048, 2048)

    def on(count: int, work: Callable[[], object]) -> None:
        torch.set_num_threads(count)
        work()

    for rows, repeats in ((1, 40), (32, 15), (512, 3)):
        works = {
            "meshtwin": partial(layer.run_torch, torch.randn(rows, SMALL.dim)),
            "the control": lambda: square @ square,
        }
        times = interleaved(
            {(name, count): partial(on, count, each) for name, each in works.items() for count in (1, 2)}, repeats
        )
        gains = (f"{times[name, 1].median / times[name, 2].median:.2f} x for {name}" for name in works)
        print(f"{rows} rows: a second thread gives {', and '.join(gains)}")


def growth(mesh: ttnn.MeshDevice) -> None:
    layers = {shape: build_layer(shape.random_mlp(), mesh, PRESETS["accuracy"]) for shape in (SMALL, LARGE)}
    cases = {"8B, 512 rows": (SMALL, 512), "8B, 5120 rows": (SMALL, 5120), "70B, 512 rows": (LARGE, 512)}
    work = {
        name: partial(layers[shape].run_torch, torch.randn(rows, shape.dim)) for name, (shape, rows) in cases.items()
    }
    times = interleaved(work, repeats=1)
    for name, (shape, rows) in cases.items():
        products = rows * shape.dim * shape.hidden_dim / (512 * SMALL.dim * SMALL.hidden_dim)
        ratio = times[name].median / times["8B, 512 rows"].median
        print(f"{name}: {ratio:.1f} x the time for {products:.0f} x the products")


def resident_bytes(field: str = "VmRSS") -> int:
    """Linux only."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(field))


def memory(mesh: ttnn.MeshDevice) -> None:
    for name, shape, rows in (("8B", SMALL, 32), ("8B", SMALL, 512), ("8B", SMALL, 5120), ("70B", LARGE, 512)):
        mlp, x = shape.random_mlp(), torch.randn(rows, shape.dim)
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
        before = resident_bytes()
        with ttnn.numerics("fast"):  # it holds the same tensors
            build_layer(mlp, mesh, PRESETS["accuracy"]).run_torch(x)
        # The most that is alive at once: the input, one partial product on all 32 chips, and the two sums.
        activations = rows * (2 * shape.dim + (4 + 2) * shape.hidden_dim * 17 / 16)
        needed, peak = (
            PRESETS["accuracy"].weight_bytes(shape.dim, shape.hidden_dim) + activations,
            resident_bytes("VmHWM") - before,
        )
        print(
            f"{name}, {rows} rows: {peak / 1e6:.0f} MB at the peak, {peak / needed:.2f} x the weights and activations"
        )


def main() -> None:
    measures = {each.__name__: each for each in (conversion, python, threads, growth, memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=measures)
    measure = measures[parser.parse_args().measure]
    with opened("8x4") as mesh:
        measure(mesh)


if __name__ == "__main__":
    main()
