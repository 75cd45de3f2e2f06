"""A decoder's attention layer with its heads over four devices: prefill, then traced steps across a page's end."""

import json
import sys
from pathlib import Path

import torch
import ttnn

ops, attention = ttnn.experimental, ttnn.transformer
HEADS = {"num_heads": 2, "num_kv_heads": 1}  # on each device, 32 wide
torch.manual_seed(0)
ttnn.set_fabric_config(ttnn.FabricConfig.FABRIC_1D)
mesh = ttnn.open_mesh_device(ttnn.MeshShape(1, 4))
by_user = ttnn.create_sharded_memory_config([32, 32], ttnn.CoreGrid(x=1, y=1), ttnn.ShardStrategy.HEIGHT)


def put(values, dtype=ttnn.bfloat16, dim=None, memory=None):
    layout = ttnn.TILE_LAYOUT if values.is_floating_point() else ttnn.ROW_MAJOR_LAYOUT
    mapper = None if dim is None else ttnn.ShardTensorToMesh(mesh, dim)
    return ttnn.from_torch(values, dtype, layout=layout, device=mesh, memory_config=memory, mesh_mapper=mapper)


def listed(x, rows=None):
    return ttnn.to_torch(x, mesh_composer=ttnn.ConcatMeshToTensor(mesh, 0))[:, :, :rows].tolist()


tokens, angles = torch.randint(50, (1, 64)), torch.randn(1, 1, 64, 16).repeat_interleave(2, -1)
turn = torch.block_diag(*[torch.tensor([[0.0, 1.0], [-1.0, 0.0]])] * 16)[None, None]
table, gain = put(torch.randn(50, 64)), put(torch.rand(64) + 0.5)
w_qkv, w_out = put(torch.randn(64, 4 * 128) / 8, dim=1), put(torch.randn(4 * 64, 128) / 16, dim=0)
pages = put(torch.tensor([[0, 1], [2, 0], [1, 2], [2, 1]]), ttnn.int32, dim=0)  # each device has its own
caches = [put(torch.zeros(3, 1, 32, 32)) for _ in "kv"]


def layer(ids, attend):
    x = ttnn.rms_norm(ttnn.unsqueeze_to_4D(ttnn.embedding(ids, table)), weight=gain)
    return ttnn.all_reduce(ttnn.linear(attend(ttnn.linear(x, w_qkv)), w_out))


def whole_prompt(qkv):
    q, k, v = ops.nlp_create_qkv_heads(qkv, transpose_k_heads=False, **HEADS)
    q, k = (ops.rotary_embedding_llama(each, put(angles.cos()), put(angles.sin()), put(turn)) for each in (q, k))
    for cache, rows in zip(caches, (k, v), strict=True):
        ops.paged_fill_cache(cache, rows * put((torch.arange(64.0) < 31).float().view(1, 1, 64, 1)), pages)
    return ops.nlp_concat_heads(attention.scaled_dot_product_attention(q, k, v))


def inputs_at(position):
    tables = [put(each[:, :, [position]], memory=by_user) for each in (angles.cos(), angles.sin())]
    return put(tokens[:, [position]], ttnn.uint32), put(torch.tensor([position]), ttnn.int32), *tables


def next_token(qkv):
    q, k, v = ops.nlp_create_qkv_heads_decode(qkv, **HEADS)
    q, k = (ops.rotary_embedding_llama(each, cos, sin, own_turn, is_decode_mode=True) for each in (q, k))
    for cache, row in zip(caches, (k, v), strict=True):
        ops.paged_update_cache(cache, row, update_idxs_tensor=where, page_table=pages)
    out = attention.paged_scaled_dot_product_attention_decode(
        q, *caches, pages, cur_pos_tensor=where, memory_config=by_user
    )
    return ttnn.to_memory_config(ops.nlp_concat_heads_decode(out, num_heads=2), ttnn.DRAM_MEMORY_CONFIG)


seen = [listed(layer(put(tokens, ttnn.uint32), whole_prompt))]
steps, own_turn = [[each.cpu() for each in inputs_at(position)] for position in (31, 32, 33)], put(turn, memory=by_user)
token, where, cos, sin = inputs = inputs_at(31)
layer(token, next_token)
trace = ttnn.begin_trace_capture(mesh)
result = layer(token, next_token)
ttnn.end_trace_capture(mesh, trace)
for step in steps:
    for values, tensor in zip(step, inputs, strict=True):
        ttnn.copy_host_to_device_tensor(values, tensor)
    ttnn.execute_trace(mesh, trace)
    seen.append(listed(result, 1))

(Path(sys.argv[1]) / f"rank{ttnn.ranks.rank()}of{ttnn.ranks.count()}.json").write_text(json.dumps(seen))
