"""Prints how far the cuda back end, with the blocks that it launches on a GPU, is from cpu.

The lines are for a fast matmul, an exact one, and other ops.
"""

import torch

import meshtwin as ttnn
from meshtwin import backends
from meshtwin.backends.cuda.products import Choice

torch.manual_seed(0)
gpu = backends.load("cuda")
gpu.interpreted = False
chip, distances = ttnn.open_device(device_id=0), []
a = ttnn.from_torch(torch.randn(37, 200), layout=ttnn.TILE_LAYOUT, device=chip)
for fidelity, dtype in (("LoFi", "bfloat8_b"), ("HiFi2", "bfloat4_b"), ("HiFi3", "float32"), ("HiFi4", "bfloat16")):
    b = ttnn.from_torch(torch.randn(200, 70), getattr(ttnn, dtype), layout=ttnn.TILE_LAYOUT, device=chip)
    config = ttnn.WormholeComputeKernelConfig(math_fidelity=ttnn.MathFidelity[fidelity], fp32_dest_acc_en=True)
    results = []
    for backend in ("cpu", "cuda"):
        with ttnn.backend(backend), ttnn.numerics("fast"):
            results.append(ttnn.to_torch(ttnn.matmul(a, b, compute_kernel_config=config)))
    distances.append((results[0] - results[1]).norm() / results[0].norm())
print(float(torch.stack(distances).max()))

values = torch.randn(37, 20)
values[35, 3] = 1e-30  # one of the programs must start again in integers
a, b = (
    ttnn.from_torch(each, ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=chip) for each in (values, torch.randn(20, 40))
)
expected, differences = ttnn.to_torch(a @ b), 0
for choice in (gpu.products.choice, Choice()):  # with a CUDA C++ kernel, and Triton's alone
    gpu.products.choice = choice
    with ttnn.backend("cuda"):
        differences += int((ttnn.to_torch(a @ b) != expected).sum())
print(differences)

x = ttnn.from_torch(torch.randn(5, 70), ttnn.bfloat8_b, layout=ttnn.TILE_LAYOUT, device=chip)
results = []
for backend in ("cpu", "cuda"):
    with ttnn.backend(backend):
        results.append(ttnn.to_torch(ttnn.add(x, ttnn.silu(x))))
print(int((results[0] != results[1]).sum()))
