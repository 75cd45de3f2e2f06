"""TTNN's tensor files, and `meshtwin diff`. TTNN 0.81.1 wrote the fixtures, by conformance/tensor_files.py."""

import json
import random
import shutil
from importlib import import_module

import pytest
import torch

import meshtwin as ttnn
from helpers import ROOT, invoke, put
from meshtwin import _alias
from meshtwin.runtime.tensorbin import header

pytestmark = pytest.mark.filterwarnings("ignore::meshtwin.UnverifiedWarning")
THEIRS = ROOT / "tests" / "fixtures" / "ttnn-0.81.1"
SEAL = 32


@pytest.fixture
def cases():
    _alias.install()
    return import_module("tensor_files")


def split(file):
    data = file.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    return data[8:end], data[end:]


def test_ttnns_files_load_as_they_do_there(cases, open_mesh):
    assert not list(cases.mismatches(THEIRS, open_mesh(2, 4)))


def test_our_files_have_ttnns_description_and_bytes(cases, open_mesh, tmp_path):
    cases.write(tmp_path, open_mesh(2, 4))
    for theirs in THEIRS.glob("*.tensorbin"):
        ttnn.dump_tensor(again := tmp_path / "again", ttnn.load_tensor(theirs))
        for ours in (tmp_path / theirs.name, again):
            assert header.parsed(split(ours)[0]) == header.parsed(split(theirs)[0]), theirs.name
            assert split(ours)[1][:-SEAL] == split(theirs)[1], theirs.name
    result = invoke("diff", THEIRS, tmp_path)
    assert result.exit_code == 0 and "in 50 files" in result.stdout


def test_a_product_that_the_simulator_dumped_is_ours(chip, tmp_path):
    def ramp(rows, columns, step):
        return (torch.arange(rows * columns).reshape(rows, columns) * step % 1009 - 500) / 370

    a, b = put(chip, ramp(20, 64, 7919)), put(chip, ramp(64, 32, 104729), ttnn.bfloat8_b)
    ttnn.dump_tensor(tmp_path / "x.tensorbin", ttnn.matmul(a, b, dtype=ttnn.bfloat8_b))
    assert invoke("diff", THEIRS.parent / "product-on-the-simulator.tensorbin", tmp_path / "x.tensorbin").exit_code == 0


@pytest.mark.parametrize("shape", [(0, 8), (3, 0)])
def test_an_empty_tensor_comes_back(tmp_path, shape):
    ttnn.dump_tensor(tmp_path / "x", ttnn.from_torch(torch.ones(shape)))
    assert ttnn.to_torch(ttnn.load_tensor(tmp_path / "x")).shape == shape


def rewritten(name, **changes):
    text, data = split(THEIRS / f"{name}.tensorbin")
    found = header.parsed(text)
    text = header.serialised(found._replace(**{key: change(found) for key, change in changes.items()}))
    return len(text).to_bytes(8, "little") + text + data


WHOLE = (THEIRS / "bfloat16-rows.tensorbin").read_bytes()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (WHOLE[:-1], "cut off after"),
        (WHOLE + b"\0", "more after its last part"),
        (b"", "no whole header"),
        (b"\xff" * 8 + WHOLE[8:], "no whole header"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (WHOLE + b"meshtwin\x02" + bytes(23), "version 2.*upgrade"),
        (rewritten("bfloat16-rows", spec=lambda x: x.spec.replace(shape=(2**16, 2**16))), "cannot hold"),
        (rewritten("bfloat16-rows", alignment=lambda x: (2**31, 2**31)), "cannot hold"),
        (rewritten("bfloat16-tiles", alignment=lambda x: (1,)), "not whole tiles"),
        (rewritten("mesh-split", parts=lambda x: {at: (at, 24) for at in x.parts}), "cannot hold"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_damaged_or_oversized_file_is_refused(tmp_path, data, message):
    (tmp_path / "x.tensorbin").write_bytes(data)
    with pytest.raises(ValueError, match=f"x.tensorbin.*{message}"):
        ttnn.load_tensor(tmp_path / "x.tensorbin")


@pytest.mark.parametrize("rounds", [1500, pytest.param(100_000, marks=pytest.mark.slow)])
def test_a_fuzzed_file_is_refused_or_is_a_tensor(tmp_path, rounds):
    rng, file, loaded = random.Random(rounds), tmp_path / "x.tensorbin", 0
    samples = [each.read_bytes() for each in sorted(THEIRS.glob("*.tensorbin"))]
    for _ in range(rounds):
        data = bytearray(rng.choice(samples))
        for _ in range(rng.choice([1, 1, 2, 6])):
            at = rng.randrange(len(data) if rng.random() < 0.1 else min(len(data), 420))
            word = rng.choice([0, 1, 2, 32, 2**16, 2**31 - 1, 2**32 - 1, rng.getrandbits(32)]).to_bytes(4, "little")
            if rng.random() < 0.5:
                data[at] ^= 1 << rng.randrange(8)
            else:
                data[at - at % 4 : at - at % 4 + 4] = word
        file.write_bytes(data[: rng.randrange(len(data))] if rng.random() < 0.05 else data)
        try:
            x = ttnn.load_tensor(file)
        except ValueError as error:
            assert str(file) in str(error)
            continue
        assert all(list(ttnn.to_torch(each).shape) == list(x.shape) for each in ttnn.get_device_tensors(x))
        loaded += 1
    assert rounds / 20 < loaded < rounds / 2


def test_diff_names_the_first_bit_that_differs(open_mesh, tmp_path):
    mesh, values = open_mesh(1, 2), torch.ones(4, 8)
    values[0, 0] = float("nan")
    other = values.clone()
    other[3, 5], other[2, 7] = 1 + 2**-23, 2
    a, b = tmp_path / "a", tmp_path / "b"
    for folder, source in ((a, values), (b, other)):
        ttnn.dump_tensor(folder / "deep" / "x.tensorbin", put(mesh, source, ttnn.float32, dim=0))
        ttnn.dump_tensor(folder / "zero.tensorbin", ttnn.from_torch(torch.tensor([0.0 if folder is a else -0.0])))
        ttnn.dump_tensor(folder / "dtype.tensorbin", put(mesh, values, ttnn.float32 if folder is a else ttnn.bfloat16))
        layout = ttnn.TILE_LAYOUT if folder is a else ttnn.ROW_MAJOR_LAYOUT
        ttnn.dump_tensor(folder / "same.tensorbin", ttnn.from_torch(values, layout=layout))
    shutil.copy(a / "same.tensorbin", a / "\x1b[2Jalone.tensorbin")
    result = invoke("diff", "--json", a, b)
    found = {each["name"]: each for each in json.loads(result.stdout)["files"]}
    assert result.exit_code == 1
    assert [each["verdict"] for each in found.values()] == ["unmatched", "different", "different", "same", "different"]
    assert found["deep/x.tensorbin"]["differing"] == 2 and "float32 and bfloat16" in found["dtype.tensorbin"]["detail"]
    text = invoke("diff", a, b).stdout
    assert "the first is [0, 7] on device 1: 1 (0x3f800000) and 2 (0x40000000)" in text and "\x1b" not in text
    assert invoke("diff", a / "same.tensorbin", b).exit_code == 0
    (b / "same.tensorbin").write_text("no tensor")
    assert invoke("diff", a, b).exit_code == invoke("diff", a, tmp_path / "nothing").exit_code == 2


def test_diff_follows_links_to_folders(tmp_path):
    for at, name in enumerate("ab"):
        ttnn.dump_tensor(tmp_path / name / "same.tensorbin", ttnn.from_torch(torch.ones(2)))
        ttnn.dump_tensor(tmp_path / f"cache-{name}" / "x.tensorbin", ttnn.from_torch(torch.ones(2) * at))
        (tmp_path / name / "weights").symlink_to(tmp_path / f"cache-{name}")
        (tmp_path / f"cache-{name}" / "back").symlink_to(tmp_path / name)
    result = invoke("diff", tmp_path / "a", tmp_path / "b")
    assert result.exit_code == 1 and "2 files: 1 same, 1 different" in result.stdout
