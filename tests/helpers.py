import os
import subprocess
import sys
from pathlib import Path

import torch
from typer.testing import CliRunner

import meshtwin as ttnn
from meshtwin.cli.app import app

ROOT = Path(__file__).resolve().parent.parent
PROGRAMS = ROOT / "tests" / "programs"
DRAM, L1 = ttnn.DRAM_MEMORY_CONFIG, ttnn.L1_MEMORY_CONFIG
TILE, ROW_MAJOR = ttnn.TILE_LAYOUT, ttnn.ROW_MAJOR_LAYOUT

FUSABLE = [
    ttnn.UnaryOpType[name]
    for name in ("RELU", "SILU", "GELU", "GELU_TANH", "TANH", "RELU6", "SIGMOID", "HARDSIGMOID", "SOFTPLUS")
]


def python(*arguments, env=None, cwd=None, timeout=7200, **streams):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, env=os.environ | (env or {}), cwd=cwd, capture_output=True, text=True, timeout=timeout, **streams
    )


def meshtwin(*arguments, **options):
    return python("-m", "meshtwin", *arguments, **options)


def invoke(*arguments):
    """A command in this process, which saves the seconds that importing PyTorch takes."""
    return CliRunner().invoke(app, list(map(str, arguments)))


def printed_by(*arguments):
    result = invoke(*arguments)
    assert result.exit_code == 0, result.output
    return result.stdout


def output_of(finished):
    assert finished.returncode == 0, finished.stdout[-3000:] + finished.stderr[-3000:]
    return finished.stdout


def put(mesh, values, dtype=ttnn.bfloat16, memory=None, dim=None, layout=TILE):
    mapper = None if dim is None else ttnn.ShardTensorToMesh(mesh, dim)
    return ttnn.from_torch(values, dtype, layout=layout, device=mesh, memory_config=memory, mesh_mapper=mapper)


def read(tensor):
    return ttnn.to_torch(tensor).float()


def parts(tensor):
    return [read(each) for each in ttnn.get_device_tensors(tensor)]


def small_integers(*shape, largest=3):
    """Values that every format holds, and whose sums and products need no rounding."""
    return torch.randint(-largest, largest + 1, shape).float()


def error(actual, expected):
    return float((actual.float() - expected).norm() / expected.norm())


def semaphores(mesh, count):
    columns = min(8, mesh.compute_with_storage_grid_size().x)
    cores = ttnn.num_cores_to_corerangeset(8 * columns, (columns, 8))
    return [ttnn.create_global_semaphore(mesh, cores, 0) for _ in range(count)]


def synchronised(mesh, count):
    """The semaphore arguments of a sound collective."""
    barrier, *counters = semaphores(mesh, count + 1)
    return {"barrier_semaphore": barrier, "multi_device_global_semaphore": counters}


def compute(fidelity="HiFi2", wide=False, l1_acc=True):
    fidelity = ttnn.MathFidelity[fidelity]
    return ttnn.WormholeComputeKernelConfig(math_fidelity=fidelity, fp32_dest_acc_en=wide, packer_l1_acc=l1_acc)


def config_2d(grid, k, m, n, **fields):
    defaults = {"out_subblock_h": 1, "out_subblock_w": 1, "transpose_mcast": False, "fuse_batch": False}
    sizes = {"compute_with_storage_grid_size": grid, "in0_block_w": k, "per_core_M": m, "per_core_N": n}
    return ttnn.MatmulMultiCoreReuseMultiCastProgramConfig(**sizes, **defaults | fields)


def width_sharded(shard, columns, rows=1):
    grid = ttnn.CoreGrid(x=columns, y=rows)
    return ttnn.create_sharded_memory_config(
        shard, grid, ttnn.ShardStrategy.WIDTH, use_height_and_width_as_shard_shape=True
    )


def captured(mesh, program):
    """Its result in a trace, and what replays that. It runs once before, as TTNN needs."""
    program()
    ttnn.synchronize_device(mesh)
    trace = ttnn.begin_trace_capture(mesh)
    result = program()
    ttnn.end_trace_capture(mesh, trace)
    return result, lambda: ttnn.execute_trace(mesh, trace)


def python_calls(action, within=()):
    """How many functions it calls; or only of those in these files and folders of the package."""
    files = []
    sys.setprofile(lambda frame, event, argument: event == "call" and files.append(frame.f_code.co_filename))
    try:
        action()
    finally:
        sys.setprofile(None)
    return sum(not within or not set(within).isdisjoint(Path(each).parts) for each in files)
