"""The reports of memory and of names, the command lines that ask for reports, and the examples."""

import dataclasses
import json
import os
import re
import runpy
import sys
from unittest import mock

import pytest
import torch

import meshtwin as ttnn
from helpers import L1, ROOT, TILE, compute, config_2d, invoke, meshtwin, output_of, put, python
from meshtwin import _alias
from meshtwin.ops._define.declaration import DECLARED

EXAMPLES = ROOT / "examples"


def in_l1(chip, tiles):
    return ttnn.empty([64 * 32, tiles * 32], layout=TILE, device=chip, memory_config=L1), sys._getframe().f_lineno


def test_the_peak_lists_what_was_live(chip):
    early, line = in_l1(chip, 10)
    with ttnn.memory_use() as use:
        x = put(chip, torch.ones(64, 64), memory=L1)
        x @ x
        del early
        x @ x
    peak, first = use.peaks["L1"], use.peaks["L1"].tensors[0]
    assert (peak.op, first.bytes, first.file, first.line) == ("matmul", 20480, __file__, line)
    assert peak.circular_buffer_bytes > 0
    assert peak.bytes == peak.circular_buffer_bytes + sum(each.bytes for each in peak.tensors)
    assert re.search(rf"20,480  \[2048, 320\] bfloat16 +test_reports.py:{line}\n", use.table())


def test_errors_name_the_largest_tensors(chip):
    held = [in_l1(chip, 220) for _ in range(3)]
    named = rf"1,351,680  3 x \[2048, 7040\] bfloat16 from .*test_reports.py:{held[0][1]}\b"
    with pytest.raises(ttnn.Refusal, match=named):
        in_l1(chip, 100)
    x = put(chip, torch.ones(32, 4096))
    with pytest.raises(ttnn.Refusal, match=f"(?s)circular buffers.*{named}"):
        ttnn.rms_norm(x, weight=put(chip, torch.ones(128, 32), layout=ttnn.ROW_MAJOR_LAYOUT))


def test_the_memory_view(chip):
    first, _second = (in_l1(chip, 100)[0] for _ in range(2))
    ttnn.deallocate(first)
    view = ttnn.get_memory_view(chip, ttnn.BufferType.L1)
    assert view.total_bytes_allocated_per_bank == 204800
    assert view.largest_contiguous_bytes_free_per_bank == view.total_bytes_free_per_bank - 204800
    assert [each["allocated"] for each in view.block_table] == ["no", "yes", "no"]
    assert sum(int(each["size"]) for each in view.block_table) == view.total_bytes_per_bank


@pytest.mark.parametrize(
    ("name", "near"),
    [
        ("sofmax", "ttnn.softmax"),
        ("mamtul", "ttnn.matmul"),
        ("all_gather_async", "ttnn.experimental.all_gather_async"),
        ("scaled_dot_product_attention", "ttnn.transformer.scaled_dot_product_attention"),
        ("fourier", None),
        ("lp_pool", None),
    ],
)
def test_only_what_is_near_is_suggested(name, near):
    with pytest.raises(NotImplementedError) as error:
        getattr(ttnn, name)
    assert str(error.value).partition("; it has ")[2] == (near or "")


SOURCE = """\
import ttnn as tt
from ttnn.experimental import bluestein_fft, all_gather_async as gather
from ttnn.model_preprocessing import preprocess_model
import ttnn.nowhere
raise SystemExit("é ttnn.in_a_string")
tt.conv9d(tt.conv9d(gather)).ttnn.other
tt.sampling(tt.MathFidelity.HiFi9, tt.MathFidelity.LoFi.name, tt.device.is_wormhole_b0(), bluestein_fft)
"""
MISSING = {
    "ttnn.conv9d": (2, 6),
    "ttnn.nowhere": (1, 4),
    "ttnn.MathFidelity.HiFi9": (1, 7),
    "ttnn.experimental.bluestein_fft": (1, 7),
}


def checked(*paths):
    result = invoke("check", "--json", *paths)
    return result.exit_code, json.loads(result.stdout)


@pytest.mark.parametrize(
    "data",
    [SOURCE.encode(), SOURCE.replace("\n", "\r\n").encode("utf-8-sig")],
    ids=["plain", "windows"],
)
def test_check_reads_names(tmp_path, data):
    (tmp_path / "model.py").write_bytes(data)
    with mock.patch.dict(DECLARED, mesh_partition=dataclasses.replace(DECLARED["mesh_partition"], verified=None)):
        code, found = checked(tmp_path)
    assert {x["name"]: (x["uses"], int(x["first"].rpartition(":")[2])) for x in found["missing"]} == MISSING
    assert (code, [each["name"] for each in found["unverified"]]) == (1, ["ttnn.sampling"])


def test_check_goes_on_past_a_bad_file(tmp_path):
    cells = ["%pip install x\nimport ttnn as t", "%%bash\nttnn.no", "!ls\n%time t.conv9d()"]
    files = {
        "a.py": b"import ttnn\ndef (",
        "b.py": "import ttnn".encode("utf-16"),
        "c.py": "# coding: latin-1\nimport ttnn  # é\nttnn.conv8d".encode("latin-1"),
        "d.ipynb": json.dumps({"cells": [{"cell_type": "code", "source": [each]} for each in cells]}).encode(),
        "e.ipynb": b'["ttnn"]',
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    _, found = checked(tmp_path)
    assert [each["first"] for each in found["missing"]] == [f"{tmp_path}/c.py:3", f"{tmp_path}/d.ipynb:cell 3:2"]
    assert list(found["unread"]) == [str(tmp_path / name) for name in ("a.py", "b.py", "e.ipynb")]
    assert "no file or folder" in invoke("check", tmp_path / "nothing").output


def test_check_passes_the_examples():
    result = invoke("check", EXAMPLES)
    assert result.exit_code == 0 and "none missing" in result.stdout


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("first_matmul", r"is 0\.\d+% from"),
        ("mlp_on_a_mesh", r"Step 2 is 1\.\d+%"),
        ("full_l1", r"x \[2048, 1024\].*py:14"),
    ],
)
def test_example(open_mesh, capsys, name, expected):
    _alias.install()
    runpy.run_path(str(EXAMPLES / f"{name}.py"))
    assert re.search(expected, capsys.readouterr().out)


def test_one_run_gives_a_page_and_the_memory(tmp_path):
    finished = meshtwin("run", "--compare-html", tmp_path / "page.html", "--memory", EXAMPLES / "lost_accuracy.py")
    assert output_of(finished).startswith("tensor(") and "L1 at its peak" in finished.stderr
    assert "normed = ttnn.rms_norm" in (tmp_path / "page.html").read_text()


def test_two_ranks_give_the_report_of_one(open_mesh, tmp_path):
    script, file = EXAMPLES / "mlp_on_a_mesh.py", tmp_path / "report.json"
    output_of(meshtwin("run", "--ranks", 2, "--compare-json", file, script))
    _alias.install()
    with ttnn.compare() as report:
        runpy.run_path(str(script))
    for ours, theirs in zip(report.lines, json.loads(file.read_text())["lines"], strict=True):
        assert (ours.line, ours.op, len(ours.calls)) == (theirs["line"], theirs["op"], len(theirs["calls"]))
        assert (ours.own_error, ours.accumulated_error) == pytest.approx(
            (theirs["own_error"], theirs["accumulated_error"]), rel=1e-3
        )
        assert {each.change for each in ours.remedies} == {each["change"] for each in theirs["remedies"]}


def test_remedies_come_from_the_rank_with_the_worst_call(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import torch, ttnn\n"
        "mesh = ttnn.open_mesh_device(ttnn.MeshShape(1, 2))\n"
        "x = torch.cat([torch.full([1, 32, 32], 53 / 64), torch.randn(1, 32, 32)])\n"
        "ttnn.from_torch(x, ttnn.bfloat4_b, device=mesh, mesh_mapper=ttnn.ShardTensorToMesh(mesh, 0))\n"
    )
    output_of(meshtwin("run", "--ranks", 2, "--compare-json", tmp_path / "r.json", script))
    assert json.loads((tmp_path / "r.json").read_text())["lines"][0]["remedies"][0]["own_error"] > 0.005


def test_the_plugin_reports_on_a_failing_test(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import torch, ttnn\n"
        "def test_it(device):\n"
        "    ttnn.from_torch(torch.randn(32, 32), ttnn.bfloat4_b, device=device)\n"
        "    assert False\n"
    )
    finished = python(
        "-m", "pytest", "-p", "meshtwin.pytest_plugin", "--compare-json", "r.json", "--memory", cwd=tmp_path
    )
    assert finished.returncode == 1
    assert re.search(r"(?s)test_it.py:3 from_torch.*with dtype=bfloat8_b.*DRAM at its peak", finished.stdout)
    assert json.loads((tmp_path / "r.json").read_text())["lines"][0]["line"] == 3


def test_a_report_may_not_overwrite_the_script():
    result = invoke("run", "--compare-html", EXAMPLES / "first_matmul.py", EXAMPLES / "first_matmul.py")
    assert result.exit_code == 1 and "would overwrite the script" in result.output


def test_a_pipe_is_refused_before_the_run(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    result = invoke("run", "--compare-json", tmp_path / "pipe", EXAMPLES / "first_matmul.py")
    assert result.exit_code == 1 and "a pipe" in result.output and "product" not in result.output


def test_a_script_that_closes_its_output_has_a_report(tmp_path):
    (script := tmp_path / "script.py").write_text("import sys\nsys.stdout.close()\n")
    finished = meshtwin("run", "--compare-json", tmp_path / "r.json", script)
    assert finished.returncode == 0 and json.loads((tmp_path / "r.json").read_text())["lines"] == []


def test_the_profile_has_each_ops_cores_and_fidelity(chip):
    x = put(chip, torch.ones(64, 96))
    with ttnn.profile() as profile:
        ttnn.matmul(
            x,
            x,
            transpose_b=True,
            program_config=config_2d((2, 2), 1, 1, 1),
            compute_kernel_config=compute("HiFi3", wide=True),
        )
        ttnn.neg(x, queue_id=0)
    product, negation = profile.ops
    assert (product.cores, product.math_fidelity, product.fp32_dest_acc_en) == (4, "HiFi3", True)
    assert (negation.cores, negation.fp32_dest_acc_en) == (6, False)
    with pytest.raises(ttnn.Refusal, match="cq_id is 1, but the mesh has 1"):
        ttnn.neg(x, cq_id=1)
