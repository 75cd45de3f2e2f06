"""One layer of Llama-8B's MLP, on weights that do not exist: `meshtwin run --dry --time examples/slow_matmul.py`."""

import torch
import ttnn

device = ttnn.open_device(device_id=0)


def tensor(*shape: int) -> ttnn.Tensor:
    return ttnn.from_torch(torch.empty(shape, device="meta"), ttnn.bfloat8_b, device=device)


x, gate, up, down = tensor(512, 4096), tensor(4096, 14336), tensor(4096, 14336), tensor(14336, 4096)
hidden = ttnn.silu(x @ gate) * (x @ up)
y = ttnn.matmul(hidden, down, core_grid=ttnn.CoreGrid(x=4, y=4))
ttnn.topk(y, 32)
