import json
import os
import re
import sys
import zlib
from contextlib import nullcontext

import pytest

from helpers import PROGRAMS, ROOT, meshtwin, output_of, python


def test_every_rank_sees_what_one_process_sees(tmp_path):
    output_of(meshtwin("run", "--strict", PROGRAMS / "shared_mesh.py", tmp_path))
    printed = output_of(meshtwin("run", "--ranks", 3, PROGRAMS / "shared_mesh.py", tmp_path))
    alone = json.loads((tmp_path / "rank0of1.json").read_text())
    assert len(alone) == 9 and alone["cached"] == alone["converted"]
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
        ("another op", "ranks disagree at op 9. rank 0: all_gather.*rank 1: relu"),
        ("another tensor", "ranks disagree at op 9. rank 0: .*tensors #1.*rank 1: .*tensors #2"),
        ("another shape", r"ranks disagree at op 9. rank 0: .*\[32, 512\].*rank 1: .*\[128, 128\]"),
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


@pytest.mark.parametrize("source", ["pipe", "file"])
def test_ranks_get_the_same_arguments_input_hash_seed_and_errors(tmp_path, source):
    (tmp_path / "s.py").write_text("""
import json, sys, zlib, ttnn
x = ttnn.ones([4, 32], device=ttnn.open_mesh_device(ttnn.MeshShape(1, 2)))
try:
    ttnn.dump_tensor(__file__ + "/x", x)
except OSError as error:
    failure = type(error).__name__, str(error)
ttnn.to_torch(ttnn.get_device_tensors(x)[1])
seen = sys.argv[1:], zlib.crc32(open("/dev/stdin", "rb").read()), hash("name"), failure
json.dump(seen, open(f"rank{ttnn.ranks.rank()}.json", "w"))
""")
    arguments, text = ["solve $$x^2$$", "${local_rank}", "$local_rank $"], "".join(map(str, range(100_000)))
    (tmp_path / "input").write_text(text)
    with (tmp_path / "input").open() if source == "file" else nullcontext() as file:
        streams = {"stdin": file} if file else {"input": text}
        options = {"cwd": tmp_path, "env": {"PYTHONHASHSEED": "random"}, "timeout": 200}
        output_of(meshtwin("run", "--ranks", 2, "s.py", *arguments, **options, **streams))
    first, second = (json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2))
    assert first == second and first[:2] == [arguments, zlib.crc32(text.encode())]


def test_other_values_on_one_rank_end_the_run(tmp_path):
    """The program tries each kind of difference, in a pair of forked ranks, which saves importing PyTorch for each."""
    outcomes = json.loads(output_of(python(PROGRAMS / "differing.py", tmp_path, timeout=600)))
    assert len(outcomes) == 22
    for name, (line, codes, message) in outcomes.items():
        if name.startswith("same"):
            assert (codes, message) == ([0, 0], ""), name
        else:
            place = rf"at \S*differing.py:{line}"
            assert codes == [1, 1], name
            assert re.search(f"ranks disagree at op .* rank 0: .*{place}; rank 1: .*{place}$", message, re.M), name


def test_nccl_is_given_the_timeout_and_loopback(tmp_path):
    """Only what NCCL is told. A mock takes its place, so this says nothing of what it then does."""
    (tmp_path / "s.py").write_text("""
import os, types, torch
from meshtwin.cli.app import main
class Nccl:
    Options = types.SimpleNamespace
    def __init__(self, store, rank, size, options):
        if rank == 0:
            print(options._timeout.total_seconds(), os.environ["NCCL_SOCKET_IFNAME"].rstrip("0"))
torch.distributed.ProcessGroupNCCL, torch.distributed.is_nccl_available = Nccl, lambda: True
torch.cuda.device_count = lambda: 2
if "RANK" in os.environ:
    import meshtwin
    meshtwin.ranks.count()
else:
    main()
""")
    finished = python("s.py", "run", "--ranks", 2, "s.py", cwd=tmp_path, env={"MESHTWIN_TIMEOUT": "1000"}, timeout=200)
    assert output_of(finished) == "2000.0 =lo\n"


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
import multiprocessing, os, random, sys, numpy, torch, ttnn
mesh = ttnn.open_mesh_device(ttnn.MeshShape(1, 4))
x = torch.randn(4, 32) + random.random() + numpy.random.rand()
on_mesh = ttnn.from_torch(x, device=mesh, mesh_mapper=ttnn.ShardTensorToMesh(mesh, 0))
def read():
    return torch.equal(ttnn.to_torch(on_mesh, mesh_composer=ttnn.ConcatMeshToTensor(mesh, 0)), x)
def on_the_host(value):
    return ttnn.to_torch(ttnn.from_torch(torch.tensor([value]))).item()
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(pool.map(on_the_host, [1.0, 2.0]))
    try:
        pool.apply_async(read).get(20)
    except RuntimeError as error:
        print(str(error).split(",")[0], flush=True)
if not (child := os.fork()):
    sys.exit(3)
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), read())
""")
    printed = output_of(meshtwin("run", "--ranks", 2, tmp_path / "s.py", timeout=200))
    assert printed.splitlines() == ["[1.0, 2.0]", "this process was forked from rank 0", "3 True"]
