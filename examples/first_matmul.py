"""One matmul on one chip: meshtwin run examples/first_matmul.py"""

import torch
import ttnn

torch.manual_seed(0)
a, b = torch.randn(64, 256), torch.randn(256, 128)

device = ttnn.open_device(device_id=0)
x = ttnn.from_torch(a, ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=device)
w = ttnn.from_torch(b, ttnn.bfloat8_b, layout=ttnn.TILE_LAYOUT, device=device)
y = ttnn.to_torch(x @ w)
ttnn.close_device(device)

print(f"The chip's product is {(y - a @ b).norm() / (a @ b).norm():.2%} from PyTorch's.")
