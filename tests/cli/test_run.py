"""`meshtwin run`, the profile, the pytest plugin and `meshtwin bench`."""

import csv
import json
import sys

import pytest
import torch

import meshtwin as ttnn
from checkpoints import complaint, tiny
from helpers import L1, config_2d, meshtwin, output_of, printed_by, put, python

PROBE = "import sys, sibling\nprint(sys.argv, __name__, sibling.VALUE, __file__, sys.path[0])\n"


@pytest.mark.parametrize(
    ("ending", "how"), [("sys.exit(7)", ["sub/probe.py"]), ("1 / 0", ["sub/probe.py"]), ("", ["-m", "sub.probe"])]
)
def test_it_behaves_as_python_does(tmp_path, ending, how):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "probe.py").write_bytes(b"\xef\xbb\xbf" + (PROBE + ending).replace("\n", "\r\n").encode())
    for folder, value in ((tmp_path, 1), (tmp_path / "sub", 2)):
        (folder / "sibling.py").write_text(f"VALUE = {value}")
    arguments = [*how, "--strict", "-k", "two words", "--help"]
    ours, theirs = meshtwin("run", *arguments, cwd=tmp_path), python(*arguments, cwd=tmp_path)
    assert (ours.returncode, ours.stdout, ours.stderr) == (theirs.returncode, theirs.stdout, theirs.stderr)


def test_strict_and_the_settings(tmp_path):
    (tmp_path / "s.py").write_text(
        "import ttnn\nprint(ttnn.get_backend(), ttnn.get_numerics())\n"
        "x = ttnn.ones([32, 32], device=ttnn.open_device(device_id=0))\n"
        "ttnn.to_memory_config(x, x.memory_config(), ttnn.float32)\n"
    )
    lenient = meshtwin(
        "run", "--backend", "reference", "--profile", "s.py", cwd=tmp_path, env={"MESHTWIN_NUMERICS": "fast"}
    )
    assert output_of(lenient) == "reference fast\n"
    assert "s.py:4: HazardWarning" in lenient.stderr and "from_torch  s.py:3" in lenient.stderr
    strict = meshtwin("run", "--strict", "s.py", cwd=tmp_path)
    assert strict.returncode == 1 and "HazardWarning: to_memory_config" in strict.stderr


def test_the_profile(ring, tmp_path):
    a = put(ring, torch.ones(32, 64), memory=L1)
    b = put(ring, torch.ones(64, 32))
    with ttnn.profile() as profile:
        line = sys._getframe().f_lineno + 1
        y = ttnn.matmul(a, b, program_config=config_2d((1, 1), 2, 1, 1), core_grid=None)
        ttnn.all_gather(y, 1, num_links=1, topology=ttnn.Topology.Ring)
    product, gather = profile.ops
    assert product.line == f"{__file__}:{line}" and product.program_config.startswith("2D in0_block_w=2")
    assert product.peak_l1_bytes == 2048 * (1 + 2 + 2 + 1)  # the tensor, and buffers for A, B and the output
    assert gather.link_bytes == 4 * 2048  # four slices go one way round, and three the other
    profile.write_csv(tmp_path / "ops.csv")
    profile.write_trace(tmp_path / "trace.json")
    with open(tmp_path / "ops.csv", newline="") as file:
        assert [(row["op"], row["link_bytes"]) for row in csv.DictReader(file)] == [
            ("matmul", "0"),
            ("all_gather", "8192"),
        ]
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [each["name"] for each in events if each["ph"] == "X"] == ["matmul", "all_gather"]
    assert "8,192" in profile.table()


HARDWARE_TEST = """
import pytest, torch, ttnn

def test_chip(device):
    assert ttnn.GetDefaultDevice() is device and device.get_num_devices() == 1

@pytest.mark.parametrize("device_params", [{"fabric_config": ttnn.FabricConfig.FABRIC_1D}], indirect=True)
@pytest.mark.parametrize("mesh_device", [(8, 4), 8], indirect=True)
def test_mesh(mesh_device):
    x = ttnn.from_torch(torch.ones(32, 32), ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=mesh_device)
    assert ttnn.all_gather(x, 0, cluster_axis=1).shape[0] == 32 * mesh_device.shape[1]
"""


def test_the_pytest_plugin_is_off_until_asked_for(tmp_path):
    (tmp_path / "test_hardware.py").write_text(HARDWARE_TEST)
    assert "3 passed" in output_of(python("-m", "pytest", "-p", "meshtwin.pytest_plugin", cwd=tmp_path))
    assert "No module named 'ttnn'" in python("-m", "pytest", cwd=tmp_path).stdout


def test_the_pytest_plugin_takes_the_machine_when_a_conftest_names_it(tmp_path):
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["meshtwin.pytest_plugin"]')
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests" / "conftest.py").write_text("import ttnn\nassert ttnn.get_arch_name() == 'blackhole'")
    (tmp_path / "tests" / "test_chip.py").write_text("def test(device): assert device.arch().name == 'BLACKHOLE'")
    assert "1 passed" in output_of(python("-m", "pytest", "--machine", "p150", "tests", cwd=tmp_path))


def test_bench_reports_every_contestant(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny(max_position_embeddings=512).save_pretrained(tmp_path / "tiny")
    options = [
        "--mesh",
        "2x2",
        "--rows",
        1,
        "--rows",
        40,
        "--repeats",
        2,
        "--no-jax",
        "--json",
        "b.json",
        "--chart",
        "b.svg",
    ]
    assert "of memory peak" in printed_by("bench", "128x256", "--model", tmp_path / "tiny", *options)
    results = json.loads((tmp_path / "b.json").read_text())["results"]
    assert [(each["rows"], "meshtwin" in each["name"]) for each in results] == [
        (rows, ours > 1) for rows in (1, 40) for ours in range(5)
    ]
    assert all(each["fastest_seconds"] <= each["median_seconds"] <= each["slowest_seconds"] for each in results)
    whole = json.loads((tmp_path / "b.json").read_text())["model_results"]
    assert [(each["name"][-3:], each["work"][:7]) for each in whole] == [
        *((name, "a token") for name in ("t32", "1x1", "2x2")),
        *((name, "prefill") for name in ("t32", "1x1")),
    ]
    assert "<svg" in (tmp_path / "b.svg").read_text()


def test_a_profile_goes_where_it_was_told_to_go(tmp_path):
    (tmp_path / "home").mkdir()
    (tmp_path / "s.py").write_text("import os; os.chdir('home')")
    options = ["--profile-csv=~/ops.csv", "--profile-trace", "trace.json"]
    output_of(meshtwin("run", *options, "s.py", cwd=tmp_path, env={"HOME": str(tmp_path / "home")}))
    assert (tmp_path / "home" / "ops.csv").is_file() and (tmp_path / "trace.json").is_file()


def test_the_command_line_starts_without_the_slow_libraries(tmp_path):
    (tmp_path / "s.py").write_text("import sys\nprint(sorted({'transformers', 'matplotlib'} & sys.modules.keys()))")
    assert output_of(meshtwin("run", tmp_path / "s.py")).strip() == "[]"


@pytest.mark.parametrize(
    ("family", "positions", "repeats", "message"),
    [("llama", 64, 1, "512 positions"), ("llama", 512, 40, "688 positions"), ("gemma", 512, 1, "gemma")],
)
def test_bench_refuses_a_model_before_it_times_anything(tmp_path, family, positions, repeats, message):
    tiny(family, max_position_embeddings=positions).config.save_pretrained(tmp_path)
    assert message in complaint("bench", "32x32", "--model", tmp_path, "--repeats", repeats, "--no-jax")
    assert "--model is empty" in complaint("bench", "32x32", "--model", "")
