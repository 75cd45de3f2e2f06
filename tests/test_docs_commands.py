"""The manual's commands run as a user types them, and print what its pages show."""

import os
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from checkpoints import save, tiny
from helpers import ROOT, printed_by

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
MODEL = r"\bMODEL\b|HuggingFaceTB/[\w-]+|Qwen/[\w-]+"
TWO_HOSTS = "torchrun --nnodes"

NOT_RUN = {
    "is how these tests are installed and run": r"^(make (demo|lint|test)|pip install|pytest tests/)",
    "needs a GPU": r"^(make gpu|meshtwin run --backend cuda|python -m meshtwin.backends.cuda|MESHTWIN_CUDA)",
    "needs Tenstorrent's package": r"harness.py record|MESHTWIN_TARGET=ttnn|conformance/layers.py",
    "needs a checkout of tt-metal, as conformance/outside does": r"^cd tt-metal|-m pytest (models|tests/ttnn)/",
    "replays the recordings, as test_conformance.py does": r"harness.py check",
    "only shows the form of a command": r"\[ARGS\]|package\.module",
}
SLOW = "mypy"  # which first reads all of PyTorch

A_TEST_FOR_HARDWARE = """
import ttnn

def test_ones(device):
    assert ttnn.to_torch(ttnn.ones([32, 32], device=device)).sum() == 1024
"""


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.M | re.S)


def commands(block):
    return [each for each in block.splitlines() if not any(re.search(why, each) for why in NOT_RUN.values())]


def without_a_model():
    """Each block of commands, with the output that its page shows next."""
    for page in PAGES:
        for (kind, block), (next_kind, shown) in zip(blocks(page), [*blocks(page)[1:], ("", "")], strict=False):
            lines = [each for each in commands(block) if not re.search(f"{MODEL}|{TWO_HOSTS}", each)]
            if kind == "sh" and lines:
                name, marks = f"{page.stem}: {lines[0][:60]}", [pytest.mark.slow] * (SLOW in block)
                yield pytest.param(page, lines, shown if next_kind == "text" else "", id=name, marks=marks)


@pytest.fixture
def clone(tmp_path):
    """A folder with the examples, and with the files that the pages take a user to have."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for file in (tmp_path / "tests/test_ones.py", tmp_path / "path/to/model/model.py"):
        file.parent.mkdir(parents=True)
        file.write_text(A_TEST_FOR_HARDWARE)
    (tmp_path / "script.py").write_text((ROOT / "examples" / "first_matmul.py").read_text())
    return tmp_path


def shell(command, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(["sh", "-ec", command], cwd=folder, env=os.environ | {"PATH": path}, text=True, **streams)


def output(process):
    printed, _ = process.communicate(timeout=3000)
    assert process.returncode == 0, printed[-3000:]
    return printed


def without_figures(text):
    """Random values differ by CPU, and with them the widths of columns."""
    return {" ".join(re.sub(r"\d", "0", each).split()) for each in text.splitlines()} - {"...", ""}


@pytest.mark.parametrize(("page", "lines", "shown"), list(without_a_model()))
def test_commands(clone, page, lines, shown):
    if "as `script.py`" in page.read_text():
        (clone / "script.py").write_text(next(block for kind, block in blocks(page) if kind == "python"))
    printed = output(shell("\n".join(lines), clone))
    assert printed.strip() and without_figures(shown) <= without_figures(printed), printed


def test_the_command_for_two_hosts_on_one(clone):
    (command,) = re.findall(f"^{TWO_HOSTS}.*", (DOCS / "how-to" / "use-many-hosts.md").read_text(), re.M)
    (clone / "script.py").write_text((ROOT / "examples" / "mlp_on_a_mesh.py").read_text())
    with socket.create_server(("127.0.0.1", 0)) as free:
        command = command.replace("HOST0", "127.0.0.1").replace("29500", str(free.getsockname()[1]))
    nodes = [shell(command.replace("--node-rank 0", f"--node-rank {node}"), clone) for node in range(2)]
    assert ["Step 2 is" in output(each) for each in nodes] == [True, False]


def test_the_commands_of_a_model_on_a_tiny_one(tmp_path, monkeypatch):
    """`score` reads the plan that `tune` wrote, so it comes last. A small mesh keeps them quick."""
    monkeypatch.chdir(tmp_path)
    save(tiny(max_position_embeddings=2048), tmp_path / "tiny")
    (tmp_path / "book.txt").write_text("A text that is long enough to be cut in two, for the search and the report.")
    for page in sorted(PAGES, key=lambda each: each.stem == "score-a-model"):
        for line in (line for kind, block in blocks(page) if kind == "sh" for line in commands(block)):
            if re.search(MODEL, line):
                _, *arguments = shlex.split(re.sub(MODEL, "tiny", line).replace("8x4", "1x2"), comments=True)
                if not {"--mesh", "--machine"} & set(arguments):
                    arguments += ["--mesh", "1x2"]
                if arguments[0] in ("eval", "tune") and "--text-file" not in arguments:
                    arguments += ["--text-file", "book.txt"]
                assert printed_by(*arguments), line
    assert all((tmp_path / name).exists() for name in ("plan.json", "decoders.json", "error.png", "fit.png"))
