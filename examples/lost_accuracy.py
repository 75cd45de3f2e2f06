"""Where do six residual blocks lose their accuracy? meshtwin run --compare examples/lost_accuracy.py"""

import torch
import ttnn

torch.manual_seed(0)
device = ttnn.open_device(device_id=0)
quick = ttnn.WormholeComputeKernelConfig(math_fidelity=ttnn.MathFidelity.LoFi)
careful = ttnn.WormholeComputeKernelConfig(math_fidelity=ttnn.MathFidelity.HiFi3, fp32_dest_acc_en=True)


def block(x):
    up = ttnn.from_torch(torch.randn(8192, 256) / 90, ttnn.bfloat8_b, device=device)
    down = ttnn.from_torch(torch.randn(256, 8192) / 16, ttnn.bfloat8_b, device=device)
    normed = ttnn.rms_norm(x, epsilon=1e-5)
    hidden = ttnn.silu(ttnn.linear(normed, up, compute_kernel_config=careful))
    return x + ttnn.linear(hidden, down, compute_kernel_config=quick)


x = ttnn.from_torch(torch.randn(32, 8192), ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)
for _ in range(6):
    x = block(x)
print(ttnn.to_torch(x)[0, :4])
