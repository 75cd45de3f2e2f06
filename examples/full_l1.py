"""A loop that keeps its activations in L1 until a matmul has no room: meshtwin run --memory examples/full_l1.py"""

import torch
import ttnn

device = ttnn.open_device(device_id=0)
weight = ttnn.from_torch(torch.eye(1024), ttnn.bfloat8_b, device=device)
x = ttnn.ones([2048, 1024], layout=ttnn.TILE_LAYOUT, device=device, memory_config=ttnn.L1_MEMORY_CONFIG)

kept = []
try:
    while True:
        kept.append(x)  # the mistake
        x = ttnn.matmul(x, weight, memory_config=ttnn.L1_MEMORY_CONFIG, core_grid=device.core_grid)
except RuntimeError as refusal:
    print(f"Layer {len(kept)} was refused: {refusal}")
