"""Two tensor-parallel ports with their PyTorch models, and mistakes to plant in one layer of each."""

import torch
from torch import nn

import meshtwin as ttnn
from helpers import put


class Block(nn.Module):
    def __init__(self, dim, hidden):
        super().__init__()
        self.norm, self.gate, self.up = nn.LayerNorm(dim), nn.Linear(dim, hidden), nn.Linear(dim, hidden)
        self.act, self.down = nn.SiLU(), nn.Linear(hidden, dim)
        nn.init.normal_(self.norm.weight, 1, 0.2)
        nn.init.normal_(self.norm.bias, 0, 0.2)

    def forward(self, x):
        y = self.norm(x)
        return x + self.down(self.act(self.gate(y)) * self.up(y))


def mlp_stack(dim=128, hidden=128, layers=3):
    return nn.Sequential(*(Block(dim, hidden) for _ in range(layers))).eval()


def linear(mesh, x, weight, bias=None, dim=1, **options):
    """The weight is [in, out], and split along `dim`."""
    bias = None if bias is None else put(mesh, bias.detach()[None], dim=1 if dim == 1 else None)
    return ttnn.linear(x, put(mesh, weight.detach(), dim=dim), bias=bias, **options)


def norm(mesh, x, module, mistake=None):
    gain, bias = (put(mesh, each.detach()[None]) for each in (module.weight, module.bias))
    if mistake == "rms":
        return ttnn.rms_norm(x, weight=gain, bias=bias, epsilon=module.eps)
    return ttnn.layer_norm(x, weight=gain, bias=bias, epsilon=2e-3 if mistake == "epsilon" else module.eps)


def reduced(mesh, x, weight, bias, mistake=None):
    share = 1 if mistake == "bias" else 0 if mistake == "no bias" else 1 / mesh.get_num_devices()
    y = linear(mesh, x, weight, bias * share, dim=0)
    return y if mistake == "no reduction" else ttnn.all_reduce(y, cluster_axis=1)


def port_of_stack(mesh, model, x, planted=None, style=None):
    """The mistake is planted in the second block."""
    count, x = mesh.get_num_devices(), put(mesh, x)
    for at, block in enumerate(model):
        mistake = planted if at == 1 else None
        y = norm(mesh, x, block.norm, mistake)
        gate, up, down = block.gate.weight.T, block.up.weight.T, block.down.weight.T
        up = up.T if mistake == "transposed" else up
        down = down.roll(len(down) // count, 0) if mistake == "shards" else down
        down = down * 0.5 if mistake == "half" else down
        if style == "fused":
            both = [torch.cat([a, b], -1) for a, b in zip(gate.chunk(count, -1), up.chunk(count, -1), strict=True)]
            biases = zip(block.gate.bias.chunk(count), block.up.bias.chunk(count), strict=True)
            g, u = ttnn.chunk(linear(mesh, y, torch.cat(both, -1), torch.cat([*map(torch.cat, biases)])), 2, -1)
            y = ttnn.mul(g, u, input_tensor_a_activations=[ttnn.UnaryOpType.SILU])
        else:
            g = linear(mesh, y, gate, block.gate.bias, activation="relu" if mistake == "relu" else "silu")
            y = g * linear(mesh, y, up, block.up.bias)
        y = reduced(mesh, y, down, block.down.bias * (0.5 if mistake == "half" else 1), mistake)
        y = ttnn.all_reduce(y, cluster_axis=1) if mistake == "reduced twice" else y
        x = y if mistake == "no residual" else x + y
    return x


def attention(mesh, x, module, heads, mistake):
    count = mesh.get_num_devices()
    weight, bias = (
        each.unflatten(-1, (3, count, -1)).transpose(-3, -2).flatten(-3) if mistake != "qkv order" else each
        for each in (module.c_attn.weight, module.c_attn.bias)
    )
    q, k, v = ttnn.transformer.split_query_key_value_and_split_heads(
        linear(mesh, x, weight, bias), num_heads=heads // count
    )
    scores = ttnn.matmul(q, k) * (1.0 if mistake == "no scale" else q.shape[-1] ** -0.5)
    if mistake != "no mask":
        scores = scores + put(mesh, torch.full([x.shape[-2]] * 2, -1e9).triu(1))
    y = ttnn.transformer.concatenate_heads(ttnn.matmul(ttnn.softmax(scores, -1), v))
    out = module.c_proj.weight.T if mistake == "transposed" else module.c_proj.weight
    return reduced(mesh, y, out, module.c_proj.bias, "bias" if mistake == "attention's bias" else None)


def port_of_gpt2(mesh, model, tokens, planted=None, layer=1, exact_gelu=False):
    """Of `GPT2Model`. The tokens are padded to a tile, and embedded on the mesh."""
    tokens = nn.functional.pad(tokens, (0, -tokens.shape[1] % 32))
    positions = torch.arange(tokens.shape[1])[None] + (planted == "positions")
    words, places = (
        ttnn.embedding(
            put(mesh, ids, ttnn.uint32, layout=ttnn.ROW_MAJOR_LAYOUT),
            put(mesh, table.weight.detach(), layout=ttnn.ROW_MAJOR_LAYOUT),
            layout=ttnn.TILE_LAYOUT,
        )
        for ids, table in ((tokens, model.wte), (positions, model.wpe))
    )
    x = words + places
    for at, block in enumerate(model.h):
        mistake = planted if at == layer else None
        x = x + attention(mesh, norm(mesh, x, block.ln_1, mistake), block.attn, model.config.n_head, mistake)
        y = norm(mesh, x, block.ln_1 if mistake == "other norm" else block.ln_2)
        y = linear(mesh, y, block.mlp.c_fc.weight, block.mlp.c_fc.bias)
        form = ttnn.GeluVariant.Accurate if exact_gelu else ttnn.GeluVariant.Tanh
        y = ttnn.relu(y) if mistake == "relu" else ttnn.gelu(y, variant=form)
        y = reduced(mesh, y, block.mlp.c_proj.weight, block.mlp.c_proj.bias, mistake)
        x = y if mistake == "no residual" else x + y
    return x if planted == "no last norm" else norm(mesh, x, model.ln_f)
