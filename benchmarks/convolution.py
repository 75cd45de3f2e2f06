"""ResNet-50's convolutions over exact matmuls of the same sizes: `python benchmarks/convolution.py [THREADS]`.

Times are of the CPU, for one image, and the fastest of several turns. A convolution is sharded as in tt-metal's model,
and is timed alone, and with a bias and ReLU. A matmul has neither, and is given its windows ready.
"""

import dataclasses
import sys
import time
from collections import Counter, defaultdict
from functools import partial

import torch

import meshtwin as ttnn

REPEATS = 9
SETTINGS = {
    "bfloat8_b, LoFi": (ttnn.bfloat8_b, ttnn.MathFidelity.LoFi, True),  # as in tt-metal's model
    "bfloat16, HiFi4": (ttnn.bfloat16, ttnn.MathFidelity.HiFi4, False),  # the default
}


def layers():
    """Each with its input's side and channels, its filters, its kernel and its stride."""
    yield 224, 3, 64, 7, 2
    side, channels = 56, 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            yield from [(side, channels, 4 * width, 1, stride)] * (block == 0)
            yield side, channels, width, 1, 1
            yield side, width, width, 3, stride
            side, channels = side // stride, 4 * width
            yield side, width, channels, 1, 1


def contestants(chip, layer, dtype, fidelity, l1_acc):
    side, channels, filters, kernel, stride = layer
    compute = ttnn.WormholeComputeKernelConfig(math_fidelity=fidelity, packer_l1_acc=l1_acc)
    scheme = ttnn.TensorMemoryLayout.HEIGHT_SHARDED if side // stride > 14 else ttnn.TensorMemoryLayout.BLOCK_SHARDED
    config = ttnn.Conv2dConfig(weights_dtype=dtype, shard_layout=scheme)
    tiles = partial(ttnn.from_torch, dtype=dtype, layout=ttnn.TILE_LAYOUT, device=chip)
    rows = partial(ttnn.from_torch, dtype=ttnn.bfloat16)
    convolve = partial(
        ttnn.conv2d,
        device=chip,
        in_channels=channels,
        batch_size=1,
        input_height=side,
        input_width=side,
        dtype=dtype,
        conv_config=config,
        compute_config=compute,
    )
    image, bias = torch.randn(1, 1, side * side, max(channels, 8)), torch.randn(1, 1, 1, filters)
    image = rows(image, device=chip, memory_config=ttnn.L1_MEMORY_CONFIG)
    if channels > 3:  # the input lies as an earlier layer leaves it
        same = rows(torch.eye(channels)[:, :, None, None])
        image = convolve(input_tensor=image, weight_tensor=same, out_channels=channels, kernel_size=(1, 1))
    window = {"kernel_size": (kernel, kernel), "stride": (stride, stride), "padding": (kernel // 2, kernel // 2)}
    convolve = partial(convolve, input_tensor=image, out_channels=filters, **window)
    raw = rows(torch.randn(filters, channels, kernel, kernel))
    _, (weights, prepared) = convolve(weight_tensor=raw, bias_tensor=rows(bias), return_weights_and_bias=True)
    fused = dataclasses.replace(config, activation=ttnn.UnaryOpType.RELU)
    depth = kernel * kernel * channels
    a, b = tiles(torch.randn((side // stride) ** 2, depth)), tiles(torch.randn(depth, filters))
    return {
        "alone": partial(convolve, weight_tensor=weights),
        "with a bias and ReLU": partial(convolve, weight_tensor=weights, bias_tensor=prepared, conv_config=fused),
        "matmul": partial(ttnn.matmul, a, b, compute_kernel_config=compute),
    }


def fastest(work):
    times = defaultdict(list)
    for _ in range(REPEATS):
        for name, call in work.items():
            start = time.process_time()
            call()
            times[name].append(time.process_time() - start)
    return {name: min(each) for name, each in times.items()}


torch.set_num_threads(int(sys.argv[1]) if sys.argv[1:] else 1)
chip = ttnn.open_device(device_id=0, l1_small_size=32768)
for name, setting in SETTINGS.items():
    totals = defaultdict(Counter)
    for layer, count in Counter(layers()).items():
        times = {who: count * each for who, each in fastest(contestants(chip, layer, *setting)).items()}
        for kind in ("{0}x{0}".format(layer[3]), "all"):
            totals[kind].update(times)
    for who in ("alone", "with a bias and ReLU"):
        ratios = ", ".join(f"{kind} {each[who] / each['matmul']:.2f}" for kind, each in sorted(totals.items()))
        print(f"{name}, {who}: {ratios}; in all {totals['all'][who]:.2f} s")
