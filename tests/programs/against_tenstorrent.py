"""Tenstorrent's MLP2D and ours must give the same bits. The argument is the folder that holds its mlp_2d.py."""

import sys
import tempfile
from pathlib import Path

import torch
import ttnn

from meshtwin import nn

sys.path += [sys.argv[1], str(Path(__file__).parent.parent / "mocks")]
import mlp_2d
from models.tt_transformers.tt.model_config import ModelArgs

torch.manual_seed(0)
ttnn.set_fabric_config(ttnn.FabricConfig.FABRIC_1D)


def compare(label, layers, dim, row_counts):
    for rows in row_counts:
        x, mode = torch.randn(1, 1, rows, dim), "decode" if rows <= 32 else "prefill"
        theirs, ours = (layer(mlp_2d.LazyWeight(x, dtype=ttnn.bfloat8_b), mode) for layer in layers)
        assert ours.spec == theirs.spec, (label, rows, ours.spec, theirs.spec)
        for one, other in zip(ttnn.get_device_tensors(ours), ttnn.get_device_tensors(theirs), strict=True):
            assert torch.equal(ttnn.to_torch(one), ttnn.to_torch(other)) and ttnn.to_torch(one).any(), (label, rows)
        print(label, rows)
        del theirs, ours, one, other


for shape in [(8, 4), (4, 8)]:
    mesh = ttnn.open_mesh_device(ttnn.MeshShape(*shape))
    ttnn.SetDefaultDevice(mesh)
    weights = [0.03 * torch.randn(size) for size in [(2048, 3072), (3072, 2048), (2048, 3072)]]
    pair = [each.MLP2D(*(each.LazyWeight(w, dtype=ttnn.bfloat8_b) for w in weights)) for each in (mlp_2d, nn)]
    compare(shape, pair, 2048, [1, 32, 128, 2048])

for dim, hidden, row_counts in [(2048, 8192, [1, 32, 128]), (8192, 28672, [1, 32, 128])]:
    mesh = ttnn.open_mesh_device(ttnn.MeshShape(8, 4))
    sizes = {"w1": (hidden, dim), "w2": (dim, hidden), "w3": (hidden, dim)}
    state = {
        f"layers.0.feed_forward.{name}.weight": torch.empty(size, dtype=torch.bfloat16).normal_(std=0.02)
        for name, size in sizes.items()
    }
    with tempfile.TemporaryDirectory() as cache:
        pair = [
            each.MLP2D.from_model_args(mesh, None, ModelArgs(dim, hidden), state, cache, 0) for each in (mlp_2d, nn)
        ]
        compare(f"from_model_args {dim}", pair, dim, row_counts)
