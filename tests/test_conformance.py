"""Replays the recordings from Tenstorrent's stack."""

import csv
import re
from importlib import import_module

import pytest

import meshtwin as ttnn
from helpers import DRAM, L1, ROOT, TILE, compute, meshtwin, output_of
from meshtwin import _alias

_alias.install()  # the harness and the cases import ttnn
harness = import_module("harness")

CONFORMANCE = ROOT / "conformance"
RECORDINGS, BLACKHOLE = CONFORMANCE / "recordings", CONFORMANCE / "recordings_blackhole"
GROUPS = {path.name: import_module(f"cases.{path.name}") for path in sorted(RECORDINGS.iterdir()) if path.is_dir()}

# A group or a case with one of these in its name has a real model's size, which only `cpu` replays in seconds.
LARGE = ["llama", "smollm", "mamba"]
EXHAUSTIVE = "-exhaustive"  # of every bfloat16, by long formulas, which the tests of ideals run on `reference` too
DOWNLOADS = "smollm"  # a checkpoint of 270 MB
VALUES = [name for name, group in GROUPS.items() if group.VALUES]
SMALL_VALUES = [name for name in VALUES if not any(text in name for text in LARGE)]


def on_one_chip(groups):
    return [name for name in groups if GROUPS[name].MESH == (1, 1)]


def on_a_mesh(groups):
    return [name for name in groups if GROUPS[name].MESH != (1, 1)]


def cases_of(group, keyword="", skip=(), recordings=RECORDINGS):
    return harness.selected(recordings / group, keyword, skip)


def replay(backend, folder, cases):
    with ttnn.backend(backend):
        problems = dict(harness.replay(GROUPS[folder.name], folder, cases))
    assert {case: problem for case, problem in problems.items() if problem} == {}
    assert set(problems) == cases != set()


@pytest.mark.parametrize(
    ("backend", "group"),
    [
        *(pytest.param("cpu", name, marks=[pytest.mark.slow] * (name == DOWNLOADS)) for name in GROUPS),
        *(("reference", name) for name in SMALL_VALUES),
    ],
)
def test_group(open_mesh, backend, group):
    """`open_mesh` restores the fabric afterwards."""
    replay(backend, RECORDINGS / group, cases_of(group, skip=() if backend == "cpu" else [*LARGE, EXHAUSTIVE]))


def blackhole_selections():
    """All on `cpu`. The slower `reference` gets the small value cases, and at once only those that differ."""
    for folder in sorted(BLACKHOLE.iterdir()):
        name, own, wormholes = folder.name, harness.load(folder), harness.load(RECORDINGS / folder.name)
        yield pytest.param("cpu", folder, set(own), id=f"cpu-{name}", marks=[pytest.mark.slow] * (name == DOWNLOADS))
        small = harness.selected(folder, skip=LARGE) if name in SMALL_VALUES else set()
        differing = {case for case in small if own[case] != wormholes[case]}
        if differing:
            yield pytest.param("reference", folder, differing, id=f"reference-{name}-differing")
        if name in VALUES and name != DOWNLOADS and (rest := set(own) - differing):
            yield pytest.param("reference", folder, rest, id=f"reference-{name}-rest", marks=pytest.mark.slow)


@pytest.mark.parametrize(("backend", "folder", "cases"), list(blackhole_selections()))
def test_blackhole(open_mesh, backend, folder, cases):
    with ttnn.machine("p150"):
        replay(backend, folder, cases)


def replay_in_a_process(options, groups, keyword="", skip=(), recordings=RECORDINGS, **env):
    """Through `meshtwin run`, as a user does. Ranks and Triton's interpreter are chosen when a process starts."""
    selection = [f"--recordings={recordings}", f"-k={keyword}", *(f"--skip={text}" for text in skip)]
    output = output_of(meshtwin("run", *options, CONFORMANCE / "harness.py", "check", *groups, *selection, env=env))
    count = sum(len(cases_of(name, keyword, skip, recordings)) for name in groups)
    assert output.endswith(f"\n{count} passed, 0 failed\n")


def test_two_ranks():
    replay_in_a_process(["--ranks", 2], on_a_mesh(SMALL_VALUES), skip=LARGE)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_ranks_in_full(ranks):
    replay_in_a_process(["--ranks", ranks], list(GROUPS) if ranks == 2 else on_a_mesh(VALUES))


@pytest.mark.parametrize(("groups", "keyword"), [(on_one_chip(SMALL_VALUES), "special"), (["attention"], "one-tile")])
def test_interpreted_gpu_kernels(groups, keyword):
    pytest.importorskip("triton")
    replay_in_a_process(["--backend", "cuda"], groups, keyword, ["scale"], TRITON_INTERPRET="1")


@pytest.mark.slow
def test_interpreted_attention_on_a_gpu_without_its_kernel():
    pytest.importorskip("triton")
    env = {"TRITON_INTERPRET": "1", "MESHTWIN_CUDA_MATMUL": "triton"}
    replay_in_a_process(["--backend", "cuda"], ["attention"], "one-tile", **env)


@pytest.mark.slow
@pytest.mark.parametrize("group", VALUES)
def test_interpreted_gpu_kernels_in_full(group):
    pytest.importorskip("triton")
    replay_in_a_process(["--backend", "cuda"], [group], TRITON_INTERPRET="1")


@pytest.mark.slow
@pytest.mark.parametrize("group", [name for name in SMALL_VALUES if (BLACKHOLE / name).exists()])
def test_interpreted_gpu_kernels_on_blackhole(group):
    pytest.importorskip("triton")
    options = ["--backend", "cuda", "--machine", "p150"]
    replay_in_a_process(options, [group], recordings=BLACKHOLE, TRITON_INTERPRET="1")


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


def test_the_manual_counts_every_group():
    page = (ROOT / "docs/explanation/verification.md").read_text()
    counts = {name: len(cases_of(name)) for name in GROUPS}
    assert sorted(re.findall(r"`(\w+)` (\d+)(?=,| \|)", page)) == [(name, str(counts[name])) for name in sorted(counts)]
    total = f"{sum(counts.values()):,} pass"
    assert total in page and total in (ROOT / "README.md").read_text()
