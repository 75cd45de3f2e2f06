"""The everyday ops beside PyTorch. Each figure is a ratio of medians from turns taken in one run.

python benchmarks/ops.py [tile] [large] [norms]
"""

import argparse
import timeit
from collections.abc import Callable
from functools import partial

import torch

import meshtwin as ttnn
from meshtwin.bench.timing import interleaved

CALLS = 2000  # of an op on one tile, in each turn
SIDE = 4096


def put(chip: ttnn.MeshDevice, values: torch.Tensor, dtype: ttnn.DataType = ttnn.bfloat16) -> ttnn.Tensor:
    return ttnn.from_torch(values, dtype, layout=ttnn.TILE_LAYOUT, device=chip)


def tile(chip: ttnn.MeshDevice) -> None:
    """What a warm call costs, where the kernel is next to nothing."""
    values = torch.randn(1, 1, 32, 32)
    x, y, column = put(chip, values), put(chip, -values), put(chip, values[..., :1])
    ops: dict[str, Callable[[], object]] = {
        "torch.add": lambda: torch.add(values, values),
        "silu": lambda: ttnn.silu(x),
        "add": lambda: ttnn.add(x, y),
        "scalar mul": lambda: ttnn.mul(x, 0.3),
        "column broadcast": lambda: ttnn.mul(x, column),
        "slice": lambda: ttnn.slice(x, [0, 0, 0, 0], [1, 1, 16, 16]),
        "x[..., :16]": lambda: x[..., :16],
    }
    times = interleaved({name: partial(timeit.timeit, each, number=CALLS) for name, each in ops.items()}, repeats=21)
    for name, each in times.items():
        print(f"{name:18} {1e6 * each.median / CALLS:6.1f} us  {each.median / times['torch.add'].median:5.1f} x")


def large(chip: ttnn.MeshDevice) -> None:
    a, b = torch.randn(2, SIDE, SIDE)
    ops: dict[str, Callable[..., object]] = {
        "exp": lambda module, x, y: module.exp(x),
        "add": lambda module, x, y: module.add(x, y),
        "sum of rows": lambda module, x, y: module.sum(x, -1),
        "sum of columns": lambda module, x, y: module.sum(x, -2),
        "sum of all": lambda module, x, y: module.sum(x),
        "softmax": lambda module, x, y: module.softmax(x, -1),
    }
    operands = {
        dtype.name.lower(): (put(chip, a, dtype), put(chip, b, dtype)) for dtype in (ttnn.bfloat16, ttnn.float32)
    }
    for name, op in ops.items():
        contestants = {dtype: partial(op, ttnn, *each) for dtype, each in operands.items()}
        times = interleaved({"torch": partial(op, torch, a, b), **contestants}, repeats=11)
        ratios = "  ".join(f"{dtype} {times[dtype].median / times['torch'].median:4.2f} x" for dtype in operands)
        print(f"{name:18} float32 PyTorch {1000 * times['torch'].median:5.1f} ms  {ratios}")


def norms(chip: ttnn.MeshDevice) -> None:
    """rms_norm with a weight, at the heights of decode and prefill."""
    gain = torch.randn(SIDE)
    weight = ttnn.from_torch(gain.reshape(1, 1, -1, 32), ttnn.bfloat16, device=chip)
    llama = ttnn.WormholeComputeKernelConfig(
        math_fidelity=ttnn.MathFidelity.HiFi2, math_approx_mode=False, fp32_dest_acc_en=True
    )
    for rows, calls in (1, 100), (32, 20), (2048, 1):
        values = torch.randn(1, 1, rows, SIDE)
        ours = partial(ttnn.rms_norm, put(chip, values), weight=weight)
        ops = {
            "torch": partial(torch.nn.functional.rms_norm, values, (SIDE,), gain),
            "Llama's config": partial(ours, compute_kernel_config=llama),
            "default": ours,
        }
        times = interleaved(
            {name: partial(timeit.timeit, each, number=calls) for name, each in ops.items()}, repeats=11
        )
        base = times.pop("torch").median
        ratios = "  ".join(f"{name} {each.median / base:4.2f} x" for name, each in times.items())
        print(f"rms_norm of {rows:4} rows  float32 PyTorch {1000 * base / calls:7.3f} ms  {ratios}")


def main() -> None:
    measures = {each.__name__: each for each in (tile, large, norms)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measures", nargs="*", choices=[*measures, []])
    chip = ttnn.open_device(device_id=0)
    for name in parser.parse_args().measures or measures:
        measures[name](chip)


if __name__ == "__main__":
    main()
