"""Prints a digest of a sum in each order, on rings that ranks cut in different places."""

import hashlib
import json

import torch
import ttnn

torch.manual_seed(0)
ttnn.set_fabric_config(ttnn.FabricConfig.FABRIC_1D_RING)
digests = []
for shape, axis in [((1, 5), 1), ((1, 8), 1), ((4, 3), 0)]:
    mesh = ttnn.open_mesh_device(ttnn.MeshShape(*shape))
    size, mapper = shape[axis], ttnn.ShardTensorToMesh(mesh, 0)
    for dtype in (ttnn.bfloat8_b, ttnn.float32):
        data = torch.randn(mesh.get_num_devices() * size, 1, 3, 10 * size)
        x = ttnn.from_torch(data, dtype, layout=ttnn.TILE_LAYOUT, device=mesh, mesh_mapper=mapper)
        direct = ttnn.reduce_scatter(x, 0, cluster_axis=axis)
        for result in (
            direct,
            ttnn.reduce_scatter(x, 0, cluster_axis=axis, num_links=1, num_workers_per_link=1),
            ttnn.reduce_scatter(x, 3, cluster_axis=axis),
            ttnn.all_reduce(direct, cluster_axis=axis),
        ):
            parts = torch.stack([ttnn.to_torch(each) for each in ttnn.get_device_tensors(result)])
            digests.append(hashlib.sha256(parts.numpy().tobytes()).hexdigest()[:16])
    ttnn.close_mesh_device(mesh)
print(json.dumps(digests))
