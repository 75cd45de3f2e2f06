"""Devices' parts, put together and taken apart, and the cores that hold their shards."""

import random

import pytest
import torch

import meshtwin as ttnn
from helpers import TILE, parts, put, read, small_integers, width_sharded

pytestmark = pytest.mark.filterwarnings("ignore::meshtwin.UnverifiedWarning")


def cores(*corners):
    return ttnn.CoreRangeSet([ttnn.CoreRange(each[:2], each[2:]) for each in corners])


@pytest.mark.parametrize(("axis", "places"), [(0, "00001111"), (1, "01230123"), (None, "01234567")])
def test_mesh_partition_of_a_replica(open_mesh, axis, places):
    values = small_integers(1, 1, 5, 256)
    result = ttnn.mesh_partition(put(open_mesh(2, 4), values), 3, axis)
    slices = values.chunk(len(set(places)), 3)
    assert all(torch.equal(part, slices[int(place)]) for part, place in zip(parts(result), places, strict=True))


def test_mesh_partition_needs_whole_tiles_and_no_more_than_one_device(open_mesh):
    x = put(open_mesh(1, 2), small_integers(32, 96))
    assert ttnn.mesh_partition(x, -1, 0) is x
    with pytest.raises(ttnn.Refusal, match="multiple of 64"):
        ttnn.mesh_partition(x, -1, 1)


def test_combined_parts_are_a_view(open_mesh):
    mesh, values = open_mesh(1, 4), small_integers(4, 32, 32)
    x = put(mesh, values, dim=0)
    a, _, c, _ = ttnn.get_device_tensors(x)
    both = ttnn.combine_device_tensors(tensors=[c, a])
    ttnn.add_(x, 1)
    assert torch.equal(torch.cat(parts(both)), values[::2] + 1)
    with pytest.raises(ttnn.Refusal, match="once"):
        ttnn.combine_device_tensors(tensors=[a, a])
    with pytest.raises(ttnn.Refusal, match="parts of one tensor"):
        ttnn.combine_device_tensors(tensors=[a, ttnn.neg(c)])


@pytest.mark.parametrize("dtype", [ttnn.bfloat16, ttnn.bfloat8_b, ttnn.float32, ttnn.uint32])
def test_splitting_and_joining_keep_the_values(open_mesh, dtype):
    mesh = open_mesh(1, 2)
    host = ttnn.from_torch(torch.rand(2, 33, 64) * 99, dtype, layout=TILE)
    split = ttnn.distribute_tensor(host, ttnn.shard_tensor_to_mesh_mapper(mesh, -1), mesh)
    assert torch.equal(parts(split)[1], read(host)[..., 32:])
    shards = [ttnn.from_torch(each, dtype, layout=TILE) for each in parts(split)]
    again = ttnn.from_host_shards(shards, mesh.shape).to(mesh)
    joined = ttnn.aggregate_tensor(again, ttnn.concat_mesh_to_tensor_composer(mesh, -1))
    assert joined.spec == host.spec and torch.equal(read(joined), read(host))
    assert isinstance(ttnn.replicate_tensor_to_mesh_mapper(mesh), ttnn.CppTensorToMesh)
    with pytest.raises(ttnn.Refusal, match="2 devices"):
        ttnn.from_host_shards(shards[:1], mesh.shape)


def padded(x):
    return [each.to_torch_with_padded_shape() for each in ttnn.get_device_tensors(x)]


@pytest.mark.parametrize("dtype", [ttnn.bfloat8_b, ttnn.int32])
def test_shards_from_the_host_keep_their_padding(open_mesh, dtype):
    shards = [ttnn.from_torch(torch.full((2, 5, 40), 2), dtype, layout=TILE, pad_value=each) for each in (0, -8)]
    mesh = open_mesh(1, 2)
    x = ttnn.from_host_shards(shards, mesh.shape).to(mesh)
    swapped = ttnn.from_host_shards(ttnn.get_device_tensors(x.cpu())[::-1], mesh.shape)
    for each, value in zip(padded(x) + padded(swapped), (0, -8, -8, 0), strict=True):
        assert torch.equal(each.int(), torch.nn.functional.pad(torch.full((2, 5, 40), 2), (0, 24, 0, 27), value=value))


def test_splitting_and_joining_keep_the_spec(open_mesh):
    mesh, one = open_mesh(1, 2), ttnn.MeshShape(1, 1)
    host = ttnn.from_torch(torch.ones(32, 64), layout=TILE, memory_config=width_sharded([32, 32], 2))
    assert ttnn.distribute_tensor(host, ttnn.replicate_tensor_to_mesh_mapper(mesh), mesh).spec == host.spec
    assert ttnn.from_host_shards([host, host], mesh.shape).spec == host.spec
    number = ttnn.from_host_shards([ttnn.from_torch(torch.tensor(3.0))], one)
    assert [each.tolist() for each in parts(number.to(mesh))] == [3, 3]


def test_the_ideals_follow_shards_from_the_host():
    values = torch.randn(2, 32, 32)
    with ttnn.compare() as report:
        x = ttnn.from_host_shards([ttnn.from_torch(each, ttnn.bfloat4_b) for each in values], ttnn.MeshShape(1, 2))
        torch.testing.assert_close(report.ideal(x), list(values))


@pytest.mark.parametrize("convert", [ttnn.to_dtype, ttnn.typecast])
def test_a_cast_on_the_host_converts_the_padding_too(convert):
    """The values are those of TTNN's package."""
    x = ttnn.from_torch(torch.full((2, 20, 20), 1.25), ttnn.bfloat16, layout=TILE, pad_value=512)
    assert padded(convert(x, ttnn.int32))[0].unique().tolist() == [1, 512]
    blocks = convert(x, ttnn.bfloat8_b)
    assert read(blocks)[1, 0].tolist() == [1.25] * 16 + [0] * 4  # these share an exponent with the padding
    assert padded(blocks)[0][:, 20:].eq(512).all()


def test_integers_are_padded_on_the_host():
    rows = ttnn.from_torch(torch.ones(3, 3, dtype=torch.int32))
    assert padded(ttnn.to_layout(rows, TILE, pad_value=7))[0].unique().tolist() == [1, 7]


def test_the_hosts_tiles_are_padded_with_either_zero():
    rows = ttnn.from_torch(torch.ones(3, 3))
    assert [padded(ttnn.to_layout(rows, TILE, pad_value=each))[0].signbit().sum() for each in (-0.0, 0.0)] == [1015, 0]


def test_view_reshard_and_in_place_ops_refuse_what_needs_another_buffer(open_mesh):
    mesh = open_mesh(1, 1)
    x = put(mesh, small_integers(2, 32, 64))
    assert ttnn.view(x, [64, 64]).buffer_address() == x.buffer_address()
    assert ttnn.eq_(x, 1) is x
    for call in (
        lambda: ttnn.view(x, [128, 32]),
        lambda: ttnn.reshard(x, width_sharded([64, 32], 2)),
        lambda: ttnn.add_(x[:1], x),
        lambda: ttnn.experimental.fast_reduce_nc(x, dims=[1]),
    ):
        with pytest.raises(ttnn.Refusal):
            call()


def test_cores_in_subcoregrids():
    grids, pick = cores((1, 0, 3, 3), (5, 0, 6, 3)), ttnn.num_cores_to_corerangeset_in_subcoregrids
    wanted = cores((2, 1, 3, 1), (1, 2, 3, 3), (5, 0, 6, 0), (5, 1, 5, 1))
    assert pick(ttnn.CoreCoord(2, 1), 11, grids, row_wise=True).ranges() == wanted.ranges()
    assert pick(ttnn.CoreCoord(1, 0), 9, grids).ranges() == cores((1, 0, 2, 3), (3, 0, 3, 0)).ranges()
    with pytest.raises(ttnn.Refusal, match="only 4 cores"):
        pick(ttnn.CoreCoord(6, 0), 5, grids)


def test_lists_of_cores():
    assert [(each.x, each.y) for each in ttnn.grid_to_cores(3, 4, 2)] == [(0, 0), (0, 1), (1, 0)]
    square = ttnn.grid_to_cores(ttnn.CoreCoord(1, 1), ttnn.CoreCoord(2, 2), True)
    assert [(each.x, each.y) for each in square] == [(1, 1), (2, 1), (1, 2), (2, 2)]
    assert ttnn.corerange_to_cores(cores((1, 1, 2, 2)), 3, row_wise=True) == square[:3]


def test_merge_and_subtract_are_those_of_sets():
    def some():
        (left, right), (top, bottom) = (sorted(random.choices(range(6), k=2)) for _ in "xy")
        return cores((left, top, right, bottom))

    def members(each):
        return set(ttnn.corerange_to_cores(each))

    random.seed(0)
    for a, b, c in ((some(), some(), some()) for _ in range(50)):
        assert members(a.merge(b).subtract(c)) == (members(a) | members(b)) - members(c)
    assert cores((0, 0, 1, 1)).merge(cores((2, 0, 2, 1), (0, 2, 2, 2))).size() == 1


@pytest.mark.parametrize(
    ("strategy", "tiled", "shard"),
    [("HEIGHT", False, [17, 64]), ("WIDTH", False, [100, 11]), ("BLOCK", False, [34, 32]), ("BLOCK", True, [64, 32])],
)
def test_shards_that_overhang(strategy, tiled, shard):
    how = ttnn.CoreGrid(x=2, y=3), ttnn.ShardStrategy[strategy], ttnn.ShardOrientation.ROW_MAJOR
    assert ttnn.create_sharded_memory_config_([2, 50, 64], *how, tile_layout=tiled).shard_spec.shape == shard


def test_a_range_of_coordinates():
    block = ttnn.MeshCoordinateRange(ttnn.MeshCoordinate(0, 1), ttnn.MeshCoordinate(1, 2))
    assert [tuple(each) for each in block] == [(0, 1), (0, 2), (1, 1), (1, 2)]
    assert [tuple(each) for each in ttnn.MeshCoordinateRange(ttnn.MeshShape(1, 2))] == [(0, 0), (0, 1)]
