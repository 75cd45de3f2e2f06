import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import safetensors.torch
import torch

import meshtwin as ttnn
from helpers import DRAM, ROOT, TILE, parts, put, width_sharded
from meshtwin.nn import LazyWeight


def cached(values, mesh, folder, dtype=ttnn.bfloat8_b, dims=(0, 1)):
    config = ttnn.MeshMapperConfig(*dims)
    return LazyWeight(
        values, (folder, "w"), dtype=dtype, device=mesh, mesh_mapper_config=config, memory_config=DRAM, layout=TILE
    ).get_device_weight()


def same(one, other):
    return one.spec == other.spec and all(map(torch.equal, parts(one), parts(other)))


def fresh(values, mesh, dtype=ttnn.bfloat8_b, dims=(0, 1)):
    return ttnn.from_torch(
        values, dtype, layout=TILE, device=mesh, mesh_mapper=ttnn.ShardTensor2dMesh(mesh, mesh.shape, dims)
    )


def test_a_second_load_reads_the_file(open_mesh, tmp_path):
    mesh, values = open_mesh(2, 2), torch.randn(128, 128)
    first = cached(values, mesh, tmp_path / "new")
    (file,) = (tmp_path / "new").iterdir()
    stamp = file.stat().st_ino, file.stat().st_mtime_ns
    second = cached(values.clone(), mesh, tmp_path / "new")
    assert same(second, first) and same(second, fresh(values, mesh))
    ttnn.relu(second, output_tensor=second)
    assert same(cached(values, mesh, tmp_path / "new"), first)
    assert (file.stat().st_ino, file.stat().st_mtime_ns) == stamp


def test_the_cache_is_never_stale(open_mesh, tmp_path):
    values = torch.randn(256, 256)
    edited = values.clone()
    edited[200, 17] = 5
    cases = [(values, (2, 4), {}), (values, (4, 2), {}), (edited, (2, 4), {}), (values.T, (2, 4), {})]
    cases += [(values, (2, 4), {"dims": (1, 0)}), (values, (2, 4), {"dtype": ttnn.bfloat4_b})]
    for source, shape, options in cases * 2:
        mesh = open_mesh(*shape)
        assert same(cached(source, mesh, tmp_path, **options), fresh(source, mesh, **options))
    assert len(list(tmp_path.iterdir())) == len(cases)


def flip(file, place, bit=0):
    data = bytearray(file.read_bytes())
    data[place] ^= 1 << bit
    file.write_bytes(data)


DAMAGE = {
    "cut off": lambda file: file.write_bytes(file.read_bytes()[:-100]),
    "a flipped bit": lambda file: flip(file, file.stat().st_size - 1000),
    "a zeroed tail": lambda file: file.write_bytes(file.read_bytes()[:-100] + bytes(100)),
    "empty": lambda file: file.write_bytes(b""),
    "text": lambda file: file.write_text("not a tensor at all"),
    "foreign": lambda file: safetensors.torch.save_file({"packed": torch.ones(3)}, file),
    "another tensor": lambda file: ttnn.dump_tensor(file, ttnn.ones([3])),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_file_is_rebuilt(open_mesh, tmp_path, kind):
    mesh, values = open_mesh(2, 2), torch.randn(128, 128)
    cached(values, mesh, tmp_path)
    (file,) = tmp_path.iterdir()
    whole = file.read_bytes()
    DAMAGE[kind](file)
    with pytest.warns(UserWarning, match="rebuilding a cached weight"):
        assert same(cached(values, mesh, tmp_path), fresh(values, mesh))
    assert file.read_bytes() == whole


def test_a_cache_that_cannot_be_written_only_warns(open_mesh, tmp_path):
    mesh, values = open_mesh(2, 2), torch.randn(128, 128)
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="converted but not cached"):
        assert same(cached(values, mesh, tmp_path / "file"), fresh(values, mesh))


def test_two_processes_fill_one_cache(tmp_path):
    program = """
import sys, torch, meshtwin as ttnn
print(flush=True), input()
for seed in range(60):
    values = torch.randn(256, 256, generator=torch.Generator().manual_seed(seed))
    assert torch.equal(ttnn.to_torch(ttnn.as_tensor(values, cache_file_name=sys.argv[1])), values)
"""
    command = [sys.executable, "-W", "error::UserWarning", "-c", program, tmp_path / "w"]
    writers = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(2)]
    for each in writers:
        each.stdout.readline()
    for each in writers:
        each.stdin.write(b"\n")
        each.stdin.flush()
    assert [each.communicate() and each.returncode for each in writers] == [0, 0]
    assert len(list(tmp_path.iterdir())) == 60


@pytest.mark.parametrize("dtype", [ttnn.float32, ttnn.bfloat16, ttnn.bfloat8_b, ttnn.bfloat4_b, ttnn.int32])
def test_dump_and_load(ring, open_mesh, tmp_path, dtype):
    x = put(ring, 9 * torch.randn(20, 8 * 40), dtype, width_sharded([32, 32], 2), dim=1)
    ttnn.dump_tensor(tmp_path / "x.tensorbin", x)
    loaded = ttnn.load_tensor(tmp_path / "x.tensorbin", device=ring)
    assert same(loaded, x) and loaded.tensor_topology() == x.tensor_topology()
    with pytest.raises(ttnn.Refusal, match=r"made for a mesh of \[1, 8\]"):
        ttnn.load_tensor(tmp_path / "x.tensorbin", device=open_mesh(2, 4))


def test_a_flipped_bit_anywhere_in_a_dump_is_refused(open_mesh, tmp_path):
    file = tmp_path / "x"
    ttnn.dump_tensor(file, put(open_mesh(1, 2), torch.randn(2, 64), ttnn.bfloat8_b, dim=1))
    for place in range(file.stat().st_size):
        flip(file, place, place % 8)
        with pytest.raises(ValueError, match=str(file)):
            ttnn.load_tensor(file)
        flip(file, place, place % 8)
    assert ttnn.load_tensor(file).shape == [2, 32]


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    ttnn.dump_tensor("~/x", ttnn.as_tensor(torch.ones(3), cache_file_name="~/w"))
    assert ttnn.to_torch(ttnn.load_tensor("~/x")).eq(1).all()
    assert [each.name for each in tmp_path.iterdir()] == ["home"] and len(list((tmp_path / "home").iterdir())) == 2


# The files in these folders were written from these values by the releases at commits 7f8ae19, 699f089 and 72fa5a2.
RELEASE, *LATER_RELEASES = (ROOT / "tests" / "fixtures" / name for name in ("release-0.1.0", "format-2", "format-3"))
RELEASED_VALUES = (torch.arange(4.0 * 64).reshape(4, 64) * 37 % 101 - 50) / 7


def as_released(mesh, dtype, **cache):
    mapper = ttnn.ShardTensorToMesh(mesh, 1)
    return ttnn.as_tensor(
        RELEASED_VALUES, dtype, layout=TILE, device=mesh, memory_config=DRAM, mesh_mapper=mapper, **cache
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["float32", "bfloat16", "bfloat8_b", "bfloat4_b"])
def test_dumps_and_caches_of_the_first_release_open(open_mesh, tmp_path, name):
    mesh, dtype = open_mesh(1, 2), getattr(ttnn, name)
    expected, loaded = as_released(mesh, dtype), ttnn.load_tensor(RELEASE / f"{name}.tensorbin", device=mesh)
    assert same(loaded, expected) and loaded.tensor_topology() == expected.tensor_topology()
    (released,) = RELEASE.glob(f"w_{name}_*")
    shutil.copy(released, tmp_path)
    assert same(as_released(mesh, dtype, cache_file_name=tmp_path / "w"), expected)
    (file,) = tmp_path.iterdir()
    for damaged, cause in [(file.read_bytes(), "checksum"), (released.read_bytes(), "source")]:
        file.write_bytes(damaged)
        flip(file, -1)
        with pytest.warns(UserWarning, match=f"rebuilding a cached weight.* its {cause}"):
            assert same(as_released(mesh, dtype, cache_file_name=tmp_path / "w"), expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("release", LATER_RELEASES, ids=lambda folder: folder.name)
@pytest.mark.parametrize("name", ["float32", "bfloat16", "bfloat8_b", "bfloat4_b"])
def test_dumps_and_caches_of_later_releases_open(open_mesh, tmp_path, release, name):
    mesh, dtype = open_mesh(1, 2), getattr(ttnn, name)
    expected, loaded = as_released(mesh, dtype), ttnn.load_tensor(release / f"{name}.tensorbin", device=mesh)
    assert same(loaded, expected) and loaded.tensor_topology() == expected.tensor_topology()
    assert same(ttnn.transpose(loaded, 0, 1), ttnn.transpose(expected, 0, 1))
    (released,) = release.glob(f"w_{name}_*")
    shutil.copy(released, tmp_path)
    assert same(as_released(mesh, dtype, cache_file_name=tmp_path / "w"), expected)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [released.read_bytes()]


def test_format_version_1_opens():
    loaded = ttnn.load_tensor(ROOT / "tests" / "fixtures" / "tensor-v1.safetensors")
    assert loaded.spec == ttnn.TensorSpec([3, 40], ttnn.bfloat8_b, TILE, width_sharded([32, 32], 2))
    assert torch.equal(torch.cat(parts(loaded)), torch.arange(-120.0, 120).reshape(6, 40) / 4)


def test_format_version_2_opens():
    loaded = ttnn.load_tensor(ROOT / "tests" / "fixtures" / "tensor-v2.safetensors")
    assert loaded.spec == ttnn.TensorSpec([3, 40], ttnn.bfloat8_b, TILE)
    assert torch.equal(ttnn.to_torch(loaded), torch.arange(-60.0, 60).reshape(3, 40) / 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 6}, "version 6.*upgrade"),
        ({"version": 2}, "checksum"),
        ({"shape": [3, 99]}, "damaged"),
        ({"slots": [0, 7]}, "damaged"),
    ],
)
def test_a_file_that_cannot_be_trusted_is_refused(tmp_path, change, message):
    with safetensors.safe_open(ROOT / "tests" / "fixtures" / "tensor-v1.safetensors", "pt") as file:
        description = json.loads(file.metadata()["meshtwin.tensor"]) | change
        safetensors.torch.save_file(
            {"packed": file.get_tensor("packed")}, tmp_path / "x", {"meshtwin.tensor": json.dumps(description)}
        )
    with pytest.raises(ValueError, match=message):
        ttnn.load_tensor(tmp_path / "x")


def test_a_loaded_tensor_does_not_follow_its_file(chip, tmp_path):
    ttnn.dump_tensor(tmp_path / "x", ttnn.ones([64, 64]))
    loaded = ttnn.load_tensor(tmp_path / "x", device=chip)
    (tmp_path / "x").write_bytes(b"")
    assert ttnn.to_torch(loaded).eq(1).all()


def test_a_file_that_is_written_again_keeps_its_permissions(chip, tmp_path):
    with ttnn.profile() as profile:
        x = put(chip, torch.ones(32, 32))
    for write in (lambda path: ttnn.dump_tensor(path, x), profile.write_csv):
        path = tmp_path / "private"
        path.write_text("")
        path.chmod(0o600)
        write(path)
        assert path.stat().st_size and path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("size", ["the same", "nothing"])
def test_a_cached_weight_does_not_follow_its_file(open_mesh, tmp_path, size):
    mesh, values = open_mesh(2, 2), torch.randn(128, 128)
    cached(values, mesh, tmp_path)
    weight, (file,) = cached(values, mesh, tmp_path), tmp_path.iterdir()
    file.write_bytes(bytes(file.stat().st_size if size == "the same" else 0))
    assert same(weight, fresh(values, mesh))


def test_as_tensor_refuses_what_ttnn_does(chip, tmp_path):
    for cache in (None, tmp_path / "w"):
        with pytest.raises(ttnn.Refusal, match="TILE_LAYOUT"):
            ttnn.as_tensor(torch.ones(3), ttnn.bfloat8_b, cache_file_name=cache)
        with pytest.raises(ttnn.Refusal, match="memory_config must be specified"):
            ttnn.as_tensor(torch.ones(3), device=chip, cache_file_name=cache)
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("error")
def test_a_dump_keeps_the_padding(open_mesh, tmp_path):
    mesh, file = open_mesh(1, 2), tmp_path / "x"
    x = put(mesh, torch.randn(64, 40) * 100.0 ** (torch.arange(64) % 32 >= 5)[:, None], ttnn.bfloat8_b, dim=0)[:5]
    for each in (x, ttnn.get_device_tensors(x)[1]):
        ttnn.dump_tensor(file, each)
        assert same(ttnn.transpose(ttnn.load_tensor(file, device=mesh), 0, 1), ttnn.transpose(each, 0, 1))
    flip(file, -1)
    with pytest.raises(ValueError, match="checksum"):
        ttnn.load_tensor(file)
    ttnn.dump_tensor(file, ttnn.exp(x))
    with pytest.warns(ttnn.UnverifiedWarning, match="padding"):
        ttnn.transpose(ttnn.load_tensor(file, device=mesh), 0, 1)


def test_the_drafts_of_killed_writers_are_deleted(tmp_path):
    program = """
import os, signal, sys, meshtwin as ttnn
def pause(_):
    print(flush=True), input()
os.fsync = pause
for name in "ab":
    ttnn.dump_tensor(f"{sys.argv[1]}/{name}/x", ttnn.ones([3]))
"""
    a, b = tmp_path / "a", tmp_path / "b"
    with subprocess.Popen([sys.executable, "-c", program, tmp_path], stdin=-1, stdout=-1, bufsize=0) as writer:
        writer.stdout.readline()
        ttnn.dump_tensor(a / "y", ttnn.ones([3]))  # which must leave a live writer's draft alone
        writer.stdin.write(b"\n")
        writer.stdout.readline()
        writer.send_signal(signal.SIGKILL)
    assert sorted(os.listdir(a)) == ["x", "y"] and len(os.listdir(b)) == 1
    old, recent, mine = (b / name for name in (f".{'0' * 32}.part", f".{'1' * 32}.part", ".mine.part"))
    old.touch(), recent.touch(), mine.touch()
    os.utime(old, (0, 0)), os.utime(mine, (0, 0))
    ttnn.dump_tensor(b / "y", ttnn.ones([3]))
    assert set(b.iterdir()) == {b / "y", recent, mine}
