"""What the reports and the refusals tell a user to do, and that it helps."""

import json
import re
import sys

import pytest
import torch

import meshtwin as ttnn
from helpers import L1, TILE, invoke, put
from meshtwin.runtime.allocator import Allocator
from ports import mlp_stack, port_of_stack

pytestmark = pytest.mark.filterwarnings("ignore::meshtwin.UnverifiedWarning")


def long_product(chip, **config):
    torch.manual_seed(0)
    x, w = put(chip, torch.randn(32, 4096)), put(chip, torch.randn(4096, 32))
    with ttnn.compare() as report:
        ttnn.matmul(x, w, compute_kernel_config=ttnn.WormholeComputeKernelConfig(**config) if config else None)
    return report.lines[0]


@pytest.mark.parametrize("fidelity", [None, "LoFi", "HiFi4"])
@pytest.mark.parametrize("machine", ["n150", "p150"])
def test_only_blackhole_is_offered_hifi4_with_the_wide_register(open_mesh, machine, fidelity):
    with ttnn.machine(machine):
        line = long_product(open_mesh(1, 1), **({"math_fidelity": ttnn.MathFidelity[fidelity]} if fidelity else {}))
    wide = [each.change for each in line.remedies if "fp32_dest_acc_en=True" in each.change]
    fidelities = {(re.findall(r"math_fidelity=(\w+)", each) or [fidelity])[0] for each in wide}
    assert ("HiFi4" in fidelities, "HiFi3" in fidelities) == (machine == "p150", machine == "n150")


def test_packer_l1_acc_is_tried(chip):
    before = long_product(chip, math_fidelity=ttnn.MathFidelity.HiFi2)
    after = long_product(chip, math_fidelity=ttnn.MathFidelity.HiFi2, packer_l1_acc=True)
    (remedy,) = (each for each in before.remedies if each.change == "packer_l1_acc=True")
    assert remedy.own_error == pytest.approx(after.own_error) and after.own_error < 0.8 * before.own_error


def test_the_worst_call_is_given_by_its_turn_and_its_module(open_mesh, tmp_path):
    mesh, model, x = open_mesh(1, 4), mlp_stack(), torch.randn(1, 1, 8, 128)
    with ttnn.compare() as report:
        model(x), port_of_stack(mesh, model, x)
    (line,) = (each for each in report.lines if each.op == "layer_norm")
    assert [each.module for each in line.calls] == ["0.norm", "1.norm", "2.norm"]
    assert line.calls[line.worst_call].own_error == line.own_error
    report.write_html(tmp_path / "page.html")
    for text in (report.table(), (tmp_path / "page.html").read_text(encoding="utf-8")):
        assert f"in {line.worst_call}.norm, call {line.worst_call + 1} of 3" in text


def test_the_report_of_memory_looks_at_each_tensor_a_few_times(chip, monkeypatch):
    looks, held, held_at = [], Allocator.held, Allocator.held_at
    monkeypatch.setattr(Allocator, "held", lambda self: looks.extend(held(self)) or held(self))
    monkeypatch.setattr(Allocator, "held_at", lambda self, at: looks.append(at) or held_at(self, at))
    x = put(chip, torch.ones(32, 32))
    with ttnn.memory_use() as use:
        kept = [x + 1 + 1 for _ in range(200)]
        del kept[50:]
        ttnn.neg(x)
    assert sum(each.count for each in use.peaks["DRAM"].tensors) == 202 and len(looks) < 10 * 200
    assert not chip.memories[ttnn.BufferType.DRAM].watchers


def in_l1(chip, tiles):
    return ttnn.zeros([64 * 32, tiles * 32], ttnn.bfloat16, TILE, chip, L1)


def test_fragmented_l1_is_cured_by_a_move(chip):
    q, hog = put(chip, torch.randn(1, 1, 64, 64)), in_l1(chip, 660)
    small, line = in_l1(chip, 20), sys._getframe().f_lineno
    ttnn.deallocate(hog)
    with pytest.raises(ttnn.Refusal, match=r"only 2.9% full, but fragmented.*ttnn\.move") as refusal:
        ttnn.transformer.scaled_dot_product_attention(q, q, q)
    assert "chunk" not in str(refusal.value) and f"called from {__file__}:{line}" in str(refusal.value)
    small = ttnn.move(small)
    ttnn.transformer.scaled_dot_product_attention(q, q, q)
    hog, other = in_l1(chip, 300), in_l1(chip, 1)
    with pytest.raises(ttnn.Refusal, match="Deallocate L1 tensors"):
        in_l1(chip, 500)
    ttnn.deallocate(hog)
    with pytest.raises(ttnn.Refusal, match=r"Out of Memory.*ttnn\.move"):
        in_l1(chip, 500)
    other = ttnn.move(other)
    in_l1(chip, 500)


PROGRAM = {
    "demo/main.py": "import json, torch\nfrom models.tt import layer\nfrom . import beside\nimport star",
    "demo/beside.py": "import tt_lib\nfrom tt_lib.fallback_ops import conv2d as old\ntt_lib.tensor.add(old)",
    "demo/star.py": "from ttnn import *\ndef f(x): return print(conv9d(add(x, x)))",
    "models/tt/layer.py": """\
import ttnn
from .. import tt
from demo import main
def forward(x: ttnn.Tensor, mesh_device, device):
    y = ttnn.add(x, x, colour=1, memory_config=None, queue_id=0)
    (y * 2).norm(), y.memory_config(), y.deallocate(forcibly=True), x.unheard_of(), x.float()
    y = ttnn.to_torch(y, cq_id=0, queue_id=0)
    y.norm(), mesh_device.explode(), mesh_device.get_num_devices(), device.startswith("cuda")
    z = ttnn.from_torch(y, hue=2)
    if device:
        z = y
    z.norm(), ttnn.CoreGrid(x=1, z=2)
""",
    "models/unused.py": "import ttnn\nttnn.never_imported",
}


def test_check_follows_imports_keywords_methods_and_tt_lib(tmp_path):
    for name, text in PROGRAM.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    result = invoke("check", "--json", tmp_path / "demo/main.py")
    assert result.exit_code == 1
    assert {x["name"]: (x["uses"], x["first"].rpartition("/")[2]) for x in json.loads(result.stdout)["missing"]} == {
        "tt_lib.fallback_ops.conv2d": (1, "beside.py:3"),
        "tt_lib.tensor.add": (1, "beside.py:3"),
        "ttnn.conv9d": (1, "star.py:2"),
        "ttnn.add(colour=)": (1, "layer.py:5"),
        "ttnn.Tensor.norm": (1, "layer.py:6"),
        "ttnn.Tensor.deallocate(forcibly=)": (1, "layer.py:6"),
        "ttnn.Tensor.unheard_of": (1, "layer.py:6"),
        "ttnn.MeshDevice.explode": (1, "layer.py:8"),
        "ttnn.from_torch(hue=)": (1, "layer.py:9"),
        "ttnn.CoreGrid(z=)": (1, "layer.py:12"),
    }


def test_check_reads_a_notebook_whatever_its_case(tmp_path):
    cell = {"cell_type": "code", "source": "from tt_lib import gone"}
    (tmp_path / "A.IPYNB").write_text(json.dumps({"cells": [cell]}))
    for path in (tmp_path, tmp_path / "A.IPYNB"):
        result = invoke("check", path)
        assert result.exit_code == 1 and re.search(r"tt_lib.gone +1 .*A.IPYNB:cell 1:1", result.stdout)
