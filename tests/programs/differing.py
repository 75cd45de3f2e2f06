"""For each case, two ranks that differ in one way. Prints each case's line, exit codes and standard error."""

import atexit
import json
import os
import socket
import sys
import traceback
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import meshtwin as ttnn

folder = Path(sys.argv[1])
TILED = {"dtype": ttnn.bfloat16, "layout": ttnn.TILE_LAYOUT}


def ramp(rank, rows=8):
    """Only the last value depends on the rank."""
    values = torch.arange(rows * 64.0).view(rows, 64) % 100
    values[-1, -1] = rank
    return values


def split(mesh, values):
    return ttnn.from_torch(values, **TILED, mesh_mapper=ttnn.ShardTensorToMesh(mesh, 0))


def cached(mesh, values, name):
    return ttnn.as_tensor(
        values, **TILED, device=mesh, memory_config=ttnn.DRAM_MEMORY_CONFIG, cache_file_name=folder / name
    )


def one_of_two(mesh, rank):
    return [split(mesh, ramp(0)), split(mesh, ramp(1))][rank]


CASES = {
    "generator": lambda m, x, r: ttnn.from_torch(np.random.default_rng().random((8, 32)), device=m),
    "large": lambda m, x, r: ttnn.from_torch(ramp(r, 70_000).T, device=m),
    "split on the host": lambda m, x, r: ttnn.from_torch(ramp(r), mesh_mapper=ttnn.ShardTensorToMesh(m, 0)),
    "whole on the host": lambda m, x, r: ttnn.to_device(ttnn.from_torch(ramp(r)), m),
    "choice of host tensor": lambda m, x, r: ttnn.to_device(one_of_two(m, r), m),
    "choice to read": lambda m, x, r: ttnn.to_torch(one_of_two(m, r), mesh_composer=ttnn.ConcatMeshToTensor(m, 0)),
    "choice to dump": lambda m, x, r: ttnn.dump_tensor(folder / "d", [x, ttnn.neg(x)][r]),
    "values to dump": lambda m, x, r: ttnn.dump_tensor(folder / "d", ttnn.from_torch(ramp(r))),
    "name to dump as": lambda m, x, r: ttnn.dump_tensor(folder / f"d{r}", x),
    "numerics": lambda m, x, r: ttnn.numerics(["exact", "fast"][r])(lambda: x @ ttnn.transpose(x, 0, 1))(),
    "broadcast": lambda m, x, r: ttnn.from_torch(torch.arange(8.0).expand(8, 8).transpose(0, r), device=m),
    "overwrite": lambda m, x, r: ttnn.copy_host_to_device_tensor(ttnn.from_torch(ramp(r), **TILED), x),
    "padding": lambda m, x, r: ttnn.from_torch(ramp(0), **TILED, device=m, pad_value=r),
    "full": lambda m, x, r: ttnn.full([8, 32], r, device=m),
    "scalar": lambda m, x, r: x * (2 + r),
    "bounds": lambda m, x, r: x[r : r + 4],
    "device": lambda m, x, r: ttnn.neg(ttnn.get_device_tensors(x)[r]),
    "cache": lambda m, x, r: ttnn.as_tensor(
        ramp(r), device=m, memory_config=ttnn.DRAM_MEMORY_CONFIG, cache_file_name=folder / "c"
    ),
    "same, but cached on one": lambda m, x, r: [cached(m, ramp(0), name).cpu().to(m) for name in ("w", f"w{r or ''}")],
    "same, dumped in other folders": lambda m, x, r: ttnn.dump_tensor(folder / str(r) / "d", x),
    "same, with other strides": lambda m, x, r: split(m, ramp(0).T.contiguous().T if r else ramp(0)),
    "same, with private host work": lambda m, x, r: r and ttnn.typecast(ttnn.from_torch(ramp(r)), ttnn.bfloat16),
}


def as_rank(case, rank, listener, log):
    """Rank 0 serves the store, on a socket that listens on loopback only."""
    os.dup2(log.fileno(), 2)
    host, port = listener.getsockname()
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_ADDR=host, MASTER_PORT=str(port))
    if rank == 0:
        _store = dist.TCPStore(
            host, port, is_master=True, multi_tenant=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
    mesh = ttnn.open_mesh_device(ttnn.MeshShape(1, 2))
    x = ttnn.from_torch(ramp(0), **TILED, device=mesh)
    case(mesh, x, rank)
    ttnn.to_torch(ttnn.get_device_tensors(x)[0])
    atexit._run_exitfuncs()


def outcome(case):
    with socket.create_server(("127.0.0.1", 0)) as listener, (folder / "log").open("w") as log:
        children = []
        for rank in range(2):
            children.append(os.fork())
            if not children[-1]:
                try:
                    as_rank(case, rank, listener, log)
                    os._exit(0)
                finally:
                    traceback.print_exc()
                    os._exit(2)
    codes = [os.waitstatus_to_exitcode(os.waitpid(each, 0)[1]) for each in children]
    return case.__code__.co_firstlineno, codes, (folder / "log").read_text()


print(json.dumps({name: outcome(case) for name, case in CASES.items()}))
