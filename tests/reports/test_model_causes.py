"""The line and the cause, for mistakes that lie between two modules of the model."""

import linecache

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import meshtwin as ttnn
from helpers import put
from ports import linear

pytestmark = pytest.mark.filterwarnings("ignore::meshtwin.UnverifiedWarning")


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gate, self.up = nn.RMSNorm(64, eps=1e-5), nn.Linear(64, 64), nn.Linear(64, 64)
        self.down = nn.Linear(64, 64)
        nn.init.normal_(self.norm.weight, 1, 0.2)

    def forward(self, x):
        y = self.norm(x)
        return x + self.down(F.silu(self.gate(y)) * self.up(y))


def port(mesh, block, x, mistake):
    y = ttnn.rms_norm(x, weight=put(mesh, block.norm.weight[None]), epsilon=1e-2 if mistake == "epsilon" else 1e-5)
    y = x if mistake == "unused norm" else y
    gate = linear(mesh, y, block.gate.weight.T, block.gate.bias)
    up = linear(mesh, y, block.up.weight.T, None if mistake == "no bias" else block.up.bias)
    gate, up = (up, gate) if mistake == "swapped" else (gate, up)
    gate = {"gelu": ttnn.gelu, "no activation": lambda same: same}.get(mistake, ttnn.silu)(gate)
    y, bias = linear(mesh, ttnn.mul(gate, up), block.down.weight.T, dim=0), put(mesh, block.down.bias[None])
    if mistake == "early bias":
        y = ttnn.add(y, bias)
        return x + ttnn.all_reduce(y, cluster_axis=1)
    return x + (ttnn.all_reduce(y, cluster_axis=1) + bias)


@pytest.mark.parametrize(
    ("mistake", "dtype", "module", "cause", "code"),
    [
        (None, torch.bfloat16, None, None, None),
        ("early bias", torch.float32, "1.down", "the bias is counted 2 times", "ttnn.add"),
        ("no bias", torch.float32, "1.up", "the bias is left out", "ttnn.linear"),
        ("gelu", torch.float32, "1.down", "the port applies gelu", "ttnn.gelu"),
        ("no activation", torch.float32, "1.down", "leaves out the activation of the output of 1.gate", "ttnn.mul"),
        ("swapped", torch.bfloat16, "1.down", "applies silu to the output of 1.up", "ttnn.silu"),
        ("unused norm", torch.float32, "1.gate", "no op reads the output of 1.norm", "ttnn.linear"),
        ("epsilon", torch.bfloat16, "1.norm", "an epsilon", "ttnn.rms_norm"),
    ],
)
def test_a_mistake_in_a_gated_block(open_mesh, mistake, dtype, module, cause, code):
    mesh, model, x = open_mesh(1, 2), nn.Sequential(Gated(), Gated()).to(dtype), torch.randn(1, 1, 8, 64).to(dtype)
    with ttnn.compare() as report, torch.no_grad():
        model(x)
        port(mesh, model[1], port(mesh, model[0], put(mesh, x), None), mistake)
    found = report.divergence
    assert (found and found.module) == module, report.table()
    assert found is None or (cause in found.cause and code in linecache.getline(found.file, found.line)), report.table()


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(64, 64, bias=False) for _ in range(4))

    def forward(self, x):
        q, k, v = (each(x).view(1, 32, 2, 32).transpose(1, 2) for each in (self.q, self.k, self.v))
        return x + self.o(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(x.shape))


@pytest.mark.parametrize(("scale", "module"), [(32**-0.5, None), (64**-0.5, "o")])
def test_a_wrong_scale_in_a_long_attention_of_a_bfloat16_model(chip, scale, module):
    model, x = Attention().bfloat16(), torch.randn(1, 1, 32, 64).bfloat16()
    with ttnn.compare() as report, torch.no_grad():
        model(x)
        x = put(chip, x)
        q, k, v = [ttnn.linear(x, put(chip, each.weight.T)) for each in (model.q, model.k, model.v)]
        q, k, v = (ttnn.permute(ttnn.reshape(each, (1, 32, 2, 32)), (0, 2, 1, 3)) for each in (q, k, v))
        scores = ttnn.matmul(q, ttnn.transpose(k, -1, -2)) * scale + put(chip, torch.full((32, 32), -1e9).triu(1))
        y = ttnn.reshape(ttnn.permute(ttnn.matmul(ttnn.softmax(scores, -1), v), (0, 2, 1, 3)), (1, 1, 32, 64))
        ttnn.add(x, ttnn.linear(y, put(chip, model.o.weight.T)))
    found = report.divergence
    assert (found and found.module) == module, report.table()
    assert found is None or "the scale" in found.cause
