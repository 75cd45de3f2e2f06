"""Dry runs: the verdicts, specs and addresses of an ordinary run, and no values."""

import warnings
from contextlib import nullcontext

import pytest
import torch

import meshtwin as ttnn
from examples import DEVICES, declarations, found, resized, sizes_in
from helpers import DRAM, L1, TILE, captured, invoke, meshtwin, put, read
from ideals import Trial

pytestmark = pytest.mark.filterwarnings("ignore::meshtwin.UnverifiedWarning")
OPS = declarations()


def meta(*shape):
    return torch.empty(shape, device="meta")


def outcome(open_mesh, declaration, example, dtype):
    """All that a run shows but values: of the call, and of its replay in a trace."""
    mesh = open_mesh(1, DEVICES, "FABRIC_1D_RING", trace_region_size=1 << 20, l1_small_size=1 << 15)
    try:
        with warnings.catch_warnings(record=True) as caught, ttnn.profile() as profile:
            warnings.simplefilter("always", ttnn.HazardWarning)
            trial = Trial(declaration, example, mesh, dtype)
            result, replay = captured(mesh, trial.run)
            replay()
        tensors = [(x.spec, x.topology, x.device() and x.buffer_address()) for x in found(result, ttnn.Tensor)]
        hazards = [str(each.message) for each in caught if each.category is ttnn.HazardWarning]
        return tensors, hazards, [(each.op, each.results, each.peak_l1_bytes) for each in profile.ops]
    except (ttnn.Refusal, NotImplementedError) as error:
        return str(error)
    finally:
        ttnn.close_mesh_device(mesh)


@pytest.mark.parametrize("name", OPS)
def test_every_op_has_the_verdicts_and_addresses_of_an_ordinary_run(open_mesh, name):
    declaration = OPS[name]
    calls = [(each, ttnn.bfloat16) for each in declaration.examples]
    first = declaration.examples[0]
    calls.append((first, ttnn.bfloat8_b))  # which many ops refuse, as they do the next
    calls += [(resized(first, {size: size + 1 for size in sizes_in(first)[-1:]}), ttnn.bfloat16)]
    for example, dtype in calls:
        with ttnn.dry_run(), torch.device("meta" if dtype is ttnn.bfloat8_b else "cpu"):  # as a big model is built
            dry = outcome(open_mesh, declaration, example, dtype)
        assert dry == outcome(open_mesh, declaration, example, dtype)


def test_a_tensor_larger_than_the_host_is_allocated_and_one_larger_than_the_chip_is_refused(galaxy):
    with ttnn.dry_run():
        w = put(galaxy, meta(32, 65536, 65536), dim=0)
        assert ttnn.get_memory_view(galaxy, ttnn.BufferType.DRAM).total_bytes_allocated_per_bank > 2**33 / 12
        with pytest.raises(ttnn.Refusal, match="DRAM"):
            ttnn.neg(w)
    with pytest.raises(TypeError, match="only a dry run"):
        put(galaxy, meta(32, 32))


def test_reads_give_zeros_with_one_warning(ring):
    with ttnn.dry_run(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        x = put(ring, torch.ones(8, 3, 40), dim=0)
        values = ttnn.to_torch(x, mesh_composer=ttnn.ConcatMeshToTensor(ring, 0))
        integers = ttnn.to_torch(ttnn.from_torch(torch.ones(2), ttnn.int32))
        assert "0.0000" in str(x) and "1.0000" not in str(x)
    assert torch.equal(values, torch.zeros(8, 3, 40, dtype=torch.bfloat16))
    assert torch.equal(integers, torch.zeros(2, dtype=torch.int32))
    assert ["dry run" in str(each.message) for each in caught] == [True]


def test_no_dispatch_is_a_dry_run_that_leaves_earlier_tensors_alone(chip):
    x = put(chip, torch.ones(32, 32))
    ttnn.graph.begin_graph_capture(ttnn.graph.RunMode.NO_DISPATCH)
    y = ttnn.add(x, x, memory_config=L1)
    ttnn.add(x, x, output_tensor=x)
    ttnn.copy_host_to_device_tensor(ttnn.from_torch(meta(32, 32), ttnn.bfloat16, layout=TILE), x)
    assert "ttnn.add" in ttnn.graph.extract_calltrace(ttnn.graph.end_graph_capture())
    assert not ttnn.is_dry_run() and torch.equal(read(x), torch.ones(32, 32))
    with pytest.warns(UserWarning, match="counts as zeros"):
        assert torch.equal(read(ttnn.add(x, y)), torch.ones(32, 32))


@pytest.mark.filterwarnings("ignore:this is a dry run")
def test_no_file_is_written_or_spoilt(chip, tmp_path):
    ttnn.dump_tensor(path := tmp_path / "x.tensorbin", ttnn.from_torch(torch.ones(2)))
    with ttnn.dry_run():
        ttnn.dump_tensor(path, put(chip, meta(3, 64)))
        assert ttnn.load_tensor(path, device=chip).shape == [3, 64]
        ttnn.as_tensor(torch.ones(32, 32), device=chip, memory_config=DRAM, cache_file_name=tmp_path / "w")
    assert list(tmp_path.iterdir()) == [path] and ttnn.load_tensor(path).to_list() == [1, 1]


@pytest.mark.filterwarnings("ignore:this is a dry run")
def test_the_hosts_functions_give_the_same_specs(ring):
    def specs():
        host = ttnn.from_torch(torch.ones(8, 3, 40), ttnn.bfloat16, layout=TILE)
        split = ttnn.distribute_tensor(host, ttnn.ShardTensorToMesh(ring, 0), ring)
        parts = ttnn.get_device_tensors(ttnn.from_device(split))
        made = [
            ttnn.from_host_shards(parts, ring.shape),
            ttnn.aggregate_tensor(split, ttnn.ConcatMeshToTensor(ring, 0)),
            ttnn.to_dtype(host, ttnn.bfloat8_b),
            ttnn.reshape(split, [1, 32, 40], [1, 32, 64]),
            ttnn.rand([4, 4], ring),
            ttnn.move(ttnn.zeros([4, 4], device=ring)),
        ]
        return [(x.spec, x.device() and x.buffer_address()) for x in made]

    with ttnn.dry_run():
        dry = specs()
    assert dry == specs()


def test_a_trace_of_views_that_hide_rows_is_replayed(chip):
    with ttnn.dry_run():
        x = put(chip, meta(1, 32, 64))
        replay = captured(chip, lambda: ttnn.neg(ttnn.reshape(ttnn.neg(x), [1, 3, 64], [1, 32, 64])))[1]
        with ttnn.profile() as profile:
            replay(), replay()
    assert [each.results[:10] for each in profile.ops] == ["[1, 32, 64", "[1, 3, 64]"] * 2


@pytest.mark.parametrize("mode", [nullcontext, ttnn.dry_run])
def test_a_read_of_unwritten_memory_is_found(chip, mode):
    with mode(), pytest.raises(ttnn.HazardWarning):
        ttnn.neg(ttnn.empty([32, 32], layout=TILE, device=chip))


SCRIPT = """
import torch, ttnn
mesh = ttnn.open_mesh_device(ttnn.MeshShape(1, 2))
ttnn.set_fabric_config(ttnn.FabricConfig.FABRIC_1D)
split = ttnn.ShardTensorToMesh(mesh, 0)
x = ttnn.from_torch(torch.empty(2, 32, 64, device="meta"), ttnn.bfloat8_b, device=mesh, mesh_mapper=split)
print(ttnn.to_torch(ttnn.exp(x), mesh_composer=ttnn.ConcatMeshToTensor(mesh, 0)).sum())
"""


@pytest.mark.parametrize("more", [[], pytest.param(["--ranks", 2], marks=pytest.mark.slow)])
def test_the_command_line(tmp_path, more):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    ran = meshtwin("run", "--dry", "--strict", "--memory", *more, script)
    assert ran.returncode == 0 and "tensor(0.)" in ran.stdout and "this is a dry run" in ran.stderr, ran.stderr


def test_what_needs_values_is_refused():
    with ttnn.dry_run(), pytest.raises(ValueError, match="no values to compare"), ttnn.compare():
        pass
    assert invoke("mlp", "--backend", "dry").exit_code != 0
