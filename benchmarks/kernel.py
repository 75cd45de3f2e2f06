"""An exact matmul on one thread, over the time of one FMA for each product: `python benchmarks/kernel.py`."""

from functools import partial

import torch

import meshtwin as ttnn
from meshtwin import backends
from meshtwin.bench.timing import interleaved

DEPTH = 1024
WIDTHS = {1: 8192, 32: 1024, 512: 512}  # by rows: short runs, of which some escape the machine's noise

torch.set_num_threads(1)
chip = ttnn.open_device(device_id=0)
peak = partial(backends.load("cpu").core.multiply_adds, 10**6, 1)


def put(dtype, *shape):
    return ttnn.from_torch(torch.randn(shape), dtype, layout=ttnn.TILE_LAYOUT, device=chip)


def config(fidelity, wide):
    return ttnn.WormholeComputeKernelConfig(math_fidelity=fidelity, fp32_dest_acc_en=wide, packer_l1_acc=True)


for fidelity, dtype in ((ttnn.MathFidelity.HiFi2, ttnn.bfloat8_b), (ttnn.MathFidelity.HiFi4, ttnn.bfloat16)):
    for rows, width in WIDTHS.items():
        call = partial(ttnn.matmul, put(ttnn.bfloat16, rows, DEPTH), put(dtype, DEPTH, width))
        work = {bits: partial(call, compute_kernel_config=config(fidelity, bits == 32)) for bits in (16, 32)}
        times = interleaved(work | {"peak": peak}, repeats=49)
        unit = times["peak"].fastest / peak() * rows * DEPTH * width
        narrow, wide = (times[bits].fastest / unit for bits in work)
        print(f"{fidelity.name} {dtype.name:10}{rows:4} rows: {narrow:5.1f}, 32-bit {wide:5.1f} ({wide / narrow:.2f})")
