import json
import os
import re
import sys

import pytest

from helpers import PROGRAMS, ROOT, meshtwin, output_of, python


def test_every_rank_sees_what_one_process_sees(tmp_path):
    output_of(meshtwin("run", "--strict", PROGRAMS / "shared_mesh.py", tmp_path))
    printed = output_of(meshtwin("run", "--ranks", 3, PROGRAMS / "shared_mesh.py", tmp_path))
    alone = json.loads((tmp_path / "rank0of1.json").read_text())
    assert len(alone) == 7 and alone["cached"] == alone["converted"]
    assert [json.loads((tmp_path / f"rank{rank}of3.json").read_text()) for rank in range(3)] == [alone] * 3
    if sys.platform == "linux":
        assert printed == "['0100007F']\n"  # once, and every listening socket is on 127.0.0.1


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("kill", "rank 1 died.*all_gather"),
        ("stop", "rank 1 stalled for 5 s.*all_gather"),
        ("sleep", "rank 1 stalled for 5 s.*all_gather"),
        ("raise", "rank 1.*ZeroDivisionError"),
        ("another op", "ranks disagree at op 8. rank 0: all_gather.*rank 1: relu"),
        ("another tensor", "ranks disagree at op 8. rank 0: .*tensors #1.*rank 1: .*tensors #2"),
        ("another shape", r"ranks disagree at op 8. rank 0: .*\[32, 512\].*rank 1: .*\[128, 128\]"),
    ],
)
def test_a_fault_ends_every_rank(tmp_path, fault, message):
    finished = meshtwin(
        "run", "--ranks", 2, PROGRAMS / "faulty.py", fault, tmp_path, env={"MESHTWIN_TIMEOUT": "5"}, timeout=200
    )
    assert finished.returncode != 0 and finished.stdout == ""
    assert len(re.findall(f"^meshtwin: .*{message}", finished.stderr, re.M)) == 1, finished.stderr
    pids = [int(each.stem) for each in tmp_path.glob("*.pid")]
    assert len(pids) == 2
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_torchrun_and_one_timeline(tmp_path):
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        2,
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        20000 + os.getpid() % 9000,
    ]
    output_of(
        python(
            *launcher,
            "-m",
            "meshtwin",
            "run",
            "--profile-trace",
            tmp_path / "trace.json",
            PROGRAMS / "shared_mesh.py",
            tmp_path,
        )
    )
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    lanes = {(each["pid"], each["args"]["name"]) for each in events if each["name"] == "thread_name"}
    assert lanes == {(rank, lane) for rank in (0, 1) for lane in ("ops", "transfers", "compute")}


def test_the_calculated_bytes_are_those_sent():
    measured, calculated = output_of(
        meshtwin("run", "--ranks", 3, ROOT / "benchmarks" / "cluster.py", "--check", "--small")
    ).splitlines()
    assert (
        json.loads(measured.removeprefix("measured")) == json.loads(calculated.removeprefix("calculated")) != [0, 0, 0]
    )


def test_an_unseeded_script_with_worker_processes(tmp_path):
    (tmp_path / "s.py").write_text("""
import multiprocessing, random, numpy, torch, ttnn
mesh = ttnn.open_mesh_device(ttnn.MeshShape(1, 4))
x = torch.randn(4, 32) + random.random() + numpy.random.rand()
if __name__ == "__main__":
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.map(abs, range(4))
on_mesh = ttnn.from_torch(x, device=mesh, mesh_mapper=ttnn.ShardTensorToMesh(mesh, 0))
print(torch.equal(ttnn.to_torch(on_mesh, mesh_composer=ttnn.ConcatMeshToTensor(mesh, 0)), x))
""")
    assert output_of(meshtwin("run", "--ranks", 2, tmp_path / "s.py", timeout=200)) == "True\n"
