"""Collectives in a loop, in the middle of which rank 1 does what the first argument says."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import ttnn

ttnn.set_fabric_config(ttnn.FabricConfig.FABRIC_1D)
mesh = ttnn.open_mesh_device(ttnn.MeshShape(1, 4))
x = ttnn.from_torch(torch.ones(32, 128), ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=mesh)
other = ttnn.clone(x)
Path(sys.argv[2], f"{os.getpid()}.pid").touch()
FAULTS = {
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "stop": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "sleep": lambda: time.sleep(600),
    "raise": lambda: 1 / 0,
    "another op": lambda: ttnn.relu(x),
    "another tensor": lambda: ttnn.all_gather(other, 1),
    "another shape": lambda: ttnn.all_gather(x, 0),
}
for step in range(10):
    if step == 5 and ttnn.ranks.rank() == 1:
        FAULTS[sys.argv[1]]()
    ttnn.all_gather(x, 1)
print("finished")
