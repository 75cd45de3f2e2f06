"""A traced decode step whose indices are wrong on the last device alone. Each rank writes down what it saw."""

import json
import sys
from pathlib import Path

import torch
import ttnn

ops, seen = ttnn.experimental, []
torch.manual_seed(0)
for count in (2, 4):  # fewer devices than ranks, and more
    mesh = ttnn.open_mesh_device(ttnn.MeshShape(1, count))

    def host(usual, last, dtype=ttnn.int32, mesh=mesh):
        values = torch.tensor([usual] * (mesh.get_num_devices() - 1) + [last])
        return ttnn.from_torch(values, dtype, mesh_mapper=ttnn.ShardTensorToMesh(mesh, 0))

    def indices(token, position, page):
        return host([1], [token], ttnn.uint32), host(33, position), host([0, 1], [0, page])

    def tiles(*shape, mesh=mesh, memory=None):
        values = torch.randn(shape)
        return ttnn.from_torch(values, ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=mesh, memory_config=memory)

    by_user = ttnn.create_sharded_memory_config([32, 32], ttnn.CoreGrid(x=1, y=1), ttnn.ShardStrategy.HEIGHT)
    cache, weight, tables = tiles(3, 1, 32, 32), tiles(9, 96), [tiles(1, 1, n, 32, memory=by_user) for n in (1, 1, 32)]
    inputs = [ttnn.to_device(each, mesh) for each in indices(1, 0, 2)]
    ops.paged_fill_cache(cache, tiles(1, 1, 40, 32), inputs[2])

    def update(cache=cache, weight=weight, tables=tables, inputs=inputs):
        tokens, positions, pages = inputs
        _, k, _ = ops.nlp_create_qkv_heads_decode(ttnn.unsqueeze_to_4D(ttnn.embedding(tokens, weight)), num_heads=1)
        k = ops.rotary_embedding_llama(k, *tables, is_decode_mode=True)
        ops.paged_update_cache(cache, k, update_idxs_tensor=positions, page_table=pages)

    update()
    trace = ttnn.begin_trace_capture(mesh)
    update()
    ttnn.end_trace_capture(mesh, trace)
    for step in [(9, 0, 1), (2, 64, 1), (2, 40, 3), (8, 63, 2)]:
        for values, tensor in zip(indices(*step), inputs, strict=True):
            ttnn.copy_host_to_device_tensor(values, tensor)
        try:
            ttnn.execute_trace(mesh, trace)
        except ttnn.Refusal as refusal:
            seen.append(str(refusal))
        seen.append([ttnn.to_torch(each)[..., 0].tolist() for each in ttnn.get_device_tensors(cache)])

(Path(sys.argv[1]) / f"rank{ttnn.ranks.rank()}of{ttnn.ranks.count()}.json").write_text(json.dumps(seen))
