"""Replays the recordings from Tenstorrent's stack."""

import csv
import re

import pytest

import meshtwin as ttnn
from helpers import DRAM, L1, ROOT, TILE, compute, meshtwin, output_of

CONFORMANCE = ROOT / "conformance"
SINGLE_CHIP = ["formats", "eltwise", "matmul"]
MESH_VALUES = ["collectives", "collectives_ring", "fused", "mlp2d"]
LLAMA_SIZE = ["--skip", "llama"]


def replay(groups=(), options=(), selection=(), **env):
    """The number of cases, all of which passed."""
    output = output_of(meshtwin("run", *options, CONFORMANCE / "harness.py", "check", *groups, *selection, env=env))
    return int(re.search(r"(\d+) passed, 0 failed", output)[1])


def recorded(groups="*"):
    indexes = [path for group in groups for path in CONFORMANCE.glob(f"recordings/{group}/index.jsonl")]
    return [line for path in indexes for line in path.read_text().splitlines()]


def below_llama_size(groups):
    return sum("llama" not in line for line in recorded(groups))


def test_cpu():
    assert replay() == len(recorded())


def test_reference():
    groups = [*SINGLE_CHIP, *MESH_VALUES]
    assert replay(groups, ["--backend", "reference"], LLAMA_SIZE) == below_llama_size(groups)


def test_two_ranks():
    groups = ["collectives", "collectives_ring", "fused"]
    assert replay(groups, ["--ranks", 2], LLAMA_SIZE) == below_llama_size(groups)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "groups"), [(2, ["*"]), (3, [*MESH_VALUES, "mlp2d_llama"]), (4, [*MESH_VALUES, "mlp2d_llama"])]
)
def test_ranks_in_full(ranks, groups):
    assert replay([each for each in groups if each != "*"], ["--ranks", ranks]) == len(recorded(groups))


def test_interpreted_gpu_kernels():
    pytest.importorskip("triton")
    groups, options = ["formats", "eltwise", "matmul"], ["--backend", "cuda"]
    assert replay(groups, options, ["-k", "special", "--skip", "scale"], TRITON_INTERPRET="1") == 24


@pytest.mark.slow
def test_interpreted_gpu_kernels_in_full():
    groups = [*SINGLE_CHIP, *MESH_VALUES]
    assert replay(groups, ["--backend", "cuda"], LLAMA_SIZE, TRITON_INTERPRET="1") == below_llama_size(groups)


DTYPES = {"f32": ttnn.float32, "bf16": ttnn.bfloat16, "bf8": ttnn.bfloat8_b, "bf4": ttnn.bfloat4_b}
CHOICES = ["in0_block_w", "per_core_M", "per_core_N", "out_block_h", "out_block_w", "out_subblock_h", "out_subblock_w"]


def memory_of(text):
    """Such as "dram", "width", or "width 32x64 on 8x2"."""
    kind, *sizes = re.split(r" on |[ x]", text)
    if not sizes:
        return {"dram": DRAM, "l1": L1}.get(kind) or getattr(ttnn, f"L1_{kind.upper()}_SHARDED_MEMORY_CONFIG")
    height, width, x, y = map(int, sizes)
    strategy = ttnn.ShardStrategy[kind.upper()]
    return ttnn.create_sharded_memory_config([height, width], ttnn.CoreGrid(x=x, y=y), strategy, None, True)


def choice_for(row, mesh):
    batch, m, k, n = (int(row[key]) for key in ("batch", "m", "k", "n"))
    a = ttnn.TensorSpec([1, batch, m, k], DTYPES[row["a_dtype"]], TILE, memory_of(row["a_memory"]))
    x, _, y = row["core_grid"].partition("x")
    try:
        resident = ttnn.allocate_tensor_on_device(a, mesh) if row["a_memory"] != "dram" else None
        answer = ttnn.explain_matmul(
            a,
            ttnn.TensorSpec([1, 1, k, n], DTYPES[row["b_dtype"]], TILE),
            mesh_shape=mesh.shape,
            free_l1=resident and resident.buffer_address() - 105_824,
            dtype=DTYPES[row["out_dtype"]],
            memory_config=memory_of(row["out_memory"]),
            core_grid=ttnn.CoreGrid(x=int(x), y=int(y)) if x else None,
            compute_kernel_config=compute(wide=row["fp32_dest_acc_en"] == "1"),
        )
    except ttnn.Refusal:
        return ["refused", *[""] * 8]
    config = answer.program_config
    family = {True: "1d_wide", False: "1d_tall", None: "2d"}[getattr(config, "mcast_in0", None)] if config else "plain"
    return [family, *(str(getattr(config, key, "")) for key in CHOICES), str(answer.circular_buffer_bytes)]


def test_default_configs(chip, galaxy):
    with open(CONFORMANCE / "tables" / "default_matmul_configs.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 557
    for row in rows:
        family, *sizes = choice_for(row, galaxy if row["device_grid"] == "8x9" else chip)
        # On one core, the sweep could not tell wide from tall.
        assert family in (("1d_wide", "1d_tall") if row["family"] == "1d_single_core" else (row["family"],)), row
        assert sizes == [row[key] for key in (*CHOICES, "circular_buffer_bytes")], row
