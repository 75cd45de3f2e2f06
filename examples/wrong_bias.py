"""A tensor-parallel MLP with the commonest mistake. `meshtwin run --compare examples/wrong_bias.py` finds it."""

from collections import OrderedDict

import torch
import ttnn
from torch import nn

torch.manual_seed(0)
layers = [(nn.Linear(256, 1024), nn.Linear(1024, 256)) for _ in range(3)]
model = nn.Sequential(*(nn.Sequential(OrderedDict(up=up, act=nn.GELU(), down=down)) for up, down in layers))
source = torch.randn(1, 1, 32, 256)

ttnn.set_fabric_config(ttnn.FabricConfig.FABRIC_1D)
mesh = ttnn.open_mesh_device(ttnn.MeshShape(1, 4))


def upload(values: torch.Tensor, dim: int | None = None) -> ttnn.Tensor:
    mapper = ttnn.ReplicateTensorToMesh(mesh) if dim is None else ttnn.ShardTensorToMesh(mesh, dim)
    return ttnn.from_torch(values, ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=mesh, mesh_mapper=mapper)


x = upload(source)
for up, down in layers:
    x = ttnn.linear(x, upload(up.weight.T, 1), bias=upload(up.bias[None], 1), activation="gelu")
    x = ttnn.linear(x, upload(down.weight.T, 0), bias=upload(down.bias[None]))
    x = ttnn.all_reduce(x, cluster_axis=1)

result = ttnn.to_torch(ttnn.get_device_tensors(x)[0])
print(f"The largest difference from PyTorch is {(result - model(source)).abs().max():.3f}.")
ttnn.close_mesh_device(mesh)
