"""An MLP that is split over eight chips, and replayed from a trace: meshtwin run --profile examples/mlp_on_a_mesh.py"""

import torch
import ttnn

torch.manual_seed(0)
up, down = torch.randn(256, 1024) / 16, torch.randn(1024, 256) / 32

ttnn.set_fabric_config(ttnn.FabricConfig.FABRIC_1D_RING)
mesh = ttnn.open_mesh_device(ttnn.MeshShape(1, 8), trace_region_size=1 << 20)
w_up = ttnn.from_torch(up, ttnn.bfloat8_b, device=mesh, mesh_mapper=ttnn.ShardTensorToMesh(mesh, 1))
w_down = ttnn.from_torch(down, ttnn.bfloat8_b, device=mesh, mesh_mapper=ttnn.ShardTensorToMesh(mesh, 0))
x = ttnn.zeros([1, 1, 32, 256], layout=ttnn.TILE_LAYOUT, device=mesh)


def mlp() -> ttnn.Tensor:
    return ttnn.all_reduce(ttnn.silu(x @ w_up) @ w_down)  # each chip has an eighth of the hidden units


mlp()  # a capture cannot compile programs, so its ops must have run
trace = ttnn.begin_trace_capture(mesh)
y = mlp()
ttnn.end_trace_capture(mesh, trace)

for step in range(3):
    tokens = torch.randn(1, 1, 32, 256)
    ttnn.copy_host_to_device_tensor(ttnn.from_torch(tokens, ttnn.bfloat16, layout=ttnn.TILE_LAYOUT), x)
    ttnn.execute_trace(mesh, trace)
    got, wanted = ttnn.to_torch(ttnn.get_device_tensors(y)[0]), torch.nn.functional.silu(tokens @ up) @ down
    print(f"Step {step} is {(got - wanted).norm() / wanted.norm():.2%} from PyTorch's.")
ttnn.close_mesh_device(mesh)
