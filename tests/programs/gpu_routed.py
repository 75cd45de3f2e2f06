"""Replays a mixture of experts as a graph of the cuda back end, under a stand-in for the driver, beside cpu."""

import sys
from pathlib import Path

import torch

import meshtwin as ttnn
from meshtwin import backends, nn

sys.path.insert(0, str(Path(__file__).parent.parent))
from gpu_driver import Driver
from helpers import TILE, captured, put, read

torch.manual_seed(0)
chip, rows = ttnn.open_device(device_id=0), 9 * torch.eye(32)[:4, None, None, None] + torch.randn(32)
weights = torch.eye(32, 4), *torch.randn(3, 4, 32, 32)  # so each row chooses another expert
layer = nn.MoE(*(nn.LazyWeight(each, dtype=None) for each in weights), top_k=1, mesh_device=chip)
expected, x = [layer.run_torch(each) for each in rows], put(chip, rows[0])
out, replay = captured(chip, lambda: layer(x))
with Driver(backends.load("cuda"), computes=True).installed() as driver, ttnn.backend("cuda"):
    for row, wanted in zip(rows, expected, strict=True):
        ttnn.copy_host_to_device_tensor(ttnn.from_torch(row, ttnn.bfloat16, layout=TILE), x)
        counts = driver.counted(replay)
        print(torch.equal(read(out).float(), wanted), end=" ")
print(counts["graphs"])
