"""Prints the largest relative distance between the cuda and cpu back ends in fast numerics."""

import torch

import meshtwin as ttnn

torch.manual_seed(0)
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
