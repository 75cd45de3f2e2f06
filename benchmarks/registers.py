"""A matmul with the 32-bit register, over the same with the 16-bit one: `python benchmarks/registers.py`."""

from functools import partial

import torch

import meshtwin as ttnn
from meshtwin.bench.timing import interleaved

chip = ttnn.open_device(device_id=0)


def put(dtype, *shape):
    return ttnn.from_torch(torch.randn(shape), dtype, layout=ttnn.TILE_LAYOUT, device=chip)


def config(fidelity, wide):
    return ttnn.WormholeComputeKernelConfig(math_fidelity=fidelity, fp32_dest_acc_en=wide, packer_l1_acc=True)


for fidelity, dtype in ((ttnn.MathFidelity.HiFi2, ttnn.bfloat8_b), (ttnn.MathFidelity.HiFi4, ttnn.bfloat16)):
    w = put(dtype, 4096, 2048)
    for rows in (1, 32, 512):
        call = partial(ttnn.matmul, put(ttnn.bfloat16, rows, 4096), w)
        work = {wide: partial(call, compute_kernel_config=config(fidelity, wide)) for wide in (False, True)}
        times = interleaved(work, repeats=9 if rows > 32 else 49)
        print(f"{fidelity.name} {dtype.name:10}{rows:4} rows: {times[True].median / times[False].median:.2f}")
