"""`--time` and `--perf-report`."""

import csv
import json

import pytest
import torch

import meshtwin as ttnn
from helpers import captured, invoke, meshtwin, output_of, put, python
from meshtwin.text import duration

pytestmark = pytest.mark.filterwarnings("ignore::meshtwin.UnverifiedWarning")


def meta(mesh, *shape):
    return put(mesh, torch.empty(shape, device="meta"))


@pytest.fixture
def estimate(open_mesh):
    mesh = open_mesh(1, 2)
    with ttnn.dry_run(), ttnn.estimate_time() as found:
        x, w = meta(mesh, 1, 1, 18, 1024), meta(mesh, 1024, 2048)
        for _ in range(2):
            y = ttnn.matmul(x, w, core_grid=ttnn.CoreGrid(x=1, y=1))
        ttnn.topk(ttnn.all_gather(y, -1), 32)
    return found


def test_lines_are_ranked_and_what_is_unknown_is_not_free(estimate):
    assert [(each.op, each.calls) for each in estimate.lines] == [("matmul", 2), ("all_gather", 1)]
    assert [(each.op, each.device_seconds) for each in estimate.unknown] == [("topk", None)]
    assert estimate.seconds > estimate.device_seconds == sum(each.device_seconds for each in estimate.lines)
    table = estimate.table()
    assert f"Estimated time on silicon: at least {duration(estimate.device_seconds)} in 4 ops" in table
    assert f"test_report.py:{estimate.lines[0].line}" in table and "no collective on an N300" in table


def test_advice_is_more_than_a_tie_and_once_taken_is_not_given_again(estimate, chip):
    (advice,) = estimate.advice
    assert advice.seconds > 1.15 * advice.seconds_with_it and advice.replaces == ["core_grid"]
    with ttnn.dry_run(), ttnn.estimate_time() as after:
        ttnn.matmul(meta(chip, 1, 1, 18, 1024), meta(chip, 1024, 2048), **eval(f"dict({advice.python})"))
    assert after.device_seconds == advice.seconds_with_it and not after.advice


def test_a_replay_counts_for_the_captured_lines(chip):
    x = put(chip, torch.ones(32, 32))
    with ttnn.estimate_time(host_us=50) as found:
        replay = captured(chip, lambda: ttnn.neg(x))[1]
        replay(), replay()
    (line,) = found.lines
    assert (line.calls, line.gap_seconds) == (3, pytest.approx(51.4e-6))


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(1.234e-6, "1.2 µs"), (3e-7, "0.30 µs"), (9.96e-4, "1.0 ms"), (0.456, "460 ms"), (1234, "1,200 s")],
)
def test_a_time_has_two_digits(seconds, text):
    assert duration(seconds) == text


def test_tt_perf_report_reads_the_profilers_files(estimate, tmp_path):
    pytest.importorskip("tt_perf_report")
    estimate.write_perf_report(tmp_path)
    (ops,) = tmp_path.glob("ops_perf_results_*.csv")
    assert (tmp_path / "profile_log_device.csv").read_text().startswith("ARCH: wormhole_b0, CHIP_FREQ[MHz]: 1000, Max")
    program = "from tt_perf_report.perf_report import main; main()"
    output_of(python("-c", program, ops, "--csv", tmp_path / "out.csv", "--no-stacked-report", cwd=tmp_path))
    with open(tmp_path / "out.csv") as file:
        matmul, _, gather, topk = csv.DictReader(file)
    assert matmul["OP Code"] == "MatmulDeviceOperation 32 x 1024 x 2048" and matmul["Inner Dim Block Size"] == "32"
    assert float(matmul["Device Time"]) == pytest.approx(1e6 * estimate.lines[0].device_seconds / 2, rel=1e-4)
    assert gather["OP Code"] == "AllGatherAsyncDeviceOperation" and topk["Device Time"] == ""


def test_a_real_profile_is_not_overwritten(estimate, tmp_path):
    (tmp_path / "profile_log_device.csv").write_text("measured")
    with pytest.raises(ValueError, match="would be overwritten"):
        estimate.write_perf_report(tmp_path)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["measured"]


def test_the_comparisons_page_has_the_time(chip, tmp_path):
    with ttnn.compare() as found:
        ttnn.exp(put(chip, torch.randn(32, 32)))
    found.write_html(tmp_path / "page.html")
    assert [each.op for each in found.time.lines] == ["exp"]
    assert duration(found.time.device_seconds) in (tmp_path / "page.html").read_text()


TEST = """
import torch, ttnn
def test_big(device):
    x = ttnn.from_torch(torch.empty(32, 16384, device="meta"), ttnn.bfloat8_b, device=device)
    ttnn.exp(x)
if __name__ == "__main__":
    test_big(ttnn.open_device(device_id=0))
    raise SystemExit(3)
"""


@pytest.mark.parametrize("under_pytest", [False, True])
def test_the_command_lines(tmp_path, under_pytest):
    (script := tmp_path / "test_<b>.py").write_text(TEST)
    options = "--dry", "--time-json=t.json", "--time-html=t.html", "--perf-report=perf", "--host-us=7", script.name
    if under_pytest:
        ran = python("-m", "pytest", "-p", "meshtwin.pytest_plugin", *options, cwd=tmp_path)
    else:
        ran = meshtwin("run", *options, cwd=tmp_path)
    assert ran.returncode == 3 * (not under_pytest) and "test_<b>.py:5  exp" in ran.stdout + ran.stderr
    document = json.loads((tmp_path / "t.json").read_text())
    assert document["seconds"] == pytest.approx(document["lines"][0]["device_seconds"] + 7e-6)
    assert "test_&lt;b&gt;.py:5" in (tmp_path / "t.html").read_text() and len([*(tmp_path / "perf").iterdir()]) == 2


@pytest.mark.parametrize("option", ["--host-us=-1", "--host-us=nan", "--time-json={}", "--perf-report={}"])
def test_a_wrong_option_is_refused_before_the_run(tmp_path, option):
    (script := tmp_path / "script.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert invoke("run", option.format(script), script).exit_code != 0 and not (tmp_path / "ran").exists()
