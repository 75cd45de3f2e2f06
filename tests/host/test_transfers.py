import pytest
import torch

import meshtwin as ttnn
from helpers import DRAM, TILE, put, small_integers, width_sharded


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_to_torch_gives_a_contiguous_tensor(open_mesh, dim):
    mesh, values = open_mesh(1, 4), small_integers(8, 4, 32)
    joined = ttnn.to_torch(put(mesh, values, dim=dim), mesh_composer=ttnn.ConcatMeshToTensor(mesh, dim))
    assert torch.equal(joined.view(-1), values.view(-1))


def test_a_tensor_follows_its_mesh_into_another_shape(open_mesh, tmp_path):
    mesh, values = open_mesh(2, 2), small_integers(8, 32)
    x = put(mesh, values, dim=0)
    mesh.reshape(ttnn.MeshShape(1, 4))
    assert x.device_coords() == put(mesh, values, dim=0).device_coords()
    ttnn.dump_tensor(tmp_path / "x", x)
    for back in (ttnn.to_device(ttnn.from_device(x), mesh), ttnn.load_tensor(tmp_path / "x", device=mesh)):
        assert torch.equal(ttnn.to_torch(back, mesh_composer=ttnn.ConcatMeshToTensor(mesh, 0)), values)


def test_sharding_a_tensor_without_dims(ring):
    with pytest.raises(ttnn.Refusal, match="give the tensor a dim first"):
        put(ring, torch.tensor(1.0), dim=0)


def test_indexing_an_empty_dim(chip):
    with pytest.raises(IndexError, match="it is empty"):
        put(chip, torch.ones(0, 32), layout=ttnn.ROW_MAJOR_LAYOUT)[0]


@pytest.mark.parametrize("function", [ttnn.relu, ttnn.to_torch, ttnn.deallocate, ttnn.is_tensor_storage_on_device])
def test_a_torch_tensor_is_named_as_one(function):
    with pytest.raises(TypeError, match=r"not a value of type torch\.Tensor"):
        function(torch.ones(2))


def test_uploading_twice_is_explained(chip):
    with pytest.raises(TypeError, match="is a meshtwin Tensor already"):
        ttnn.from_torch(ttnn.from_torch(torch.ones(2)), device=chip)


def test_the_correlation_of_a_result(chip):
    pcc, nan = ttnn.pearson_correlation_coefficient, float("nan")
    rising, result = torch.tensor([1.0, 2, 3]), ttnn.from_torch(torch.tensor([[1.0, 3, 2]]), device=chip)
    assert pcc(rising, result) == pytest.approx(0.5)
    assert pcc(rising, torch.tensor([nan, 1, 2])) == pytest.approx(1)
    assert [pcc(torch.ones(3), each) for each in (torch.ones(3) + 1e-5, rising, rising * nan)] == [1, 0, 0]
    with pytest.raises(ValueError, match="one size"):
        pcc(rising, torch.ones(2))


@pytest.mark.parametrize("dtype", [ttnn.bfloat16, ttnn.float32])
def test_each_zero_pads_with_its_own_sign(dtype):
    for value in (-0.0, 0.0, -0.0, None):
        x = ttnn.from_torch(torch.ones(1, 1), dtype, layout=TILE, pad_value=value)
        assert x.to_torch_with_padded_shape().signbit().sum() == (1023 if str(value) == "-0.0" else 0)


def test_an_activations_zero_keeps_its_sign():
    minus, plus = (ttnn.UnaryWithParam(ttnn.UnaryOpType.ELU, each) for each in (-0.0, 0.0))
    assert len({minus, plus, ttnn.UnaryWithParam(ttnn.UnaryOpType.ELU, 0)}) == 2


@pytest.mark.parametrize(
    ("dtype", "held", "beyond"),
    [
        (ttnn.uint8, [-0.5, 255.5], [256.0, -1.0]),
        (ttnn.uint16, [0.0, 65535.5], [65536.0, -1.0, torch.nan]),
        (ttnn.int32, [-(2.0**31), 1e9], [2.0**31, -torch.inf]),
    ],
)
def test_floats_that_an_integer_cannot_hold_are_a_hazard(dtype, held, beyond):
    assert ttnn.from_torch(torch.tensor(held), dtype).to_list() == [int(each) for each in held]
    for each in beyond:
        with pytest.warns(ttnn.HazardWarning, match="clamps some"):
            ttnn.from_torch(torch.tensor([1.0, each]), dtype)


def test_rows_in_uneven_shards_count_the_spare_columns(chip):
    x = put(chip, torch.ones(2, 80), memory=width_sharded([2, 48], 2), layout=ttnn.ROW_MAJOR_LAYOUT)
    assert (x.shape, x.padded_shape, x.volume()) == ([2, 80], [2, 96], 192)
    assert x.to_torch_with_padded_shape().shape == (2, 96)
    assert ttnn.to_memory_config(x, DRAM).padded_shape == [2, 80]


def test_the_hosts_pad_leaves_tiles_alone():
    x = ttnn.from_torch(torch.ones(33, 40), ttnn.bfloat8_b)
    assert x.pad_to_tile(0).spec == x.spec
    with pytest.warns(ttnn.HazardWarning, match="leaves tiles as they are"):
        assert x.pad_to_tile(7).to_torch_with_padded_shape().sum() == 33 * 40


def test_queues(open_mesh, tmp_path):
    calls = [
        lambda mesh, x, **queue: ttnn.neg(x, **queue),
        lambda mesh, x, **queue: ttnn.from_torch(torch.ones(3), device=mesh, **queue),
        lambda mesh, x, **queue: ttnn.as_tensor(torch.ones(3), device=mesh, memory_config=DRAM, **queue),
        lambda mesh, x, **queue: ttnn.to_torch(x, **queue),
        lambda mesh, x, **queue: ttnn.to_device(ttnn.from_device(x, **queue), mesh, **queue),
        lambda mesh, x, **queue: ttnn.zeros([3], device=mesh, **queue),
        lambda mesh, x, **queue: ttnn.move(put(mesh, torch.ones(3)), **queue),
    ]
    one, two = open_mesh(1, 1), open_mesh(1, 1, num_command_queues=2)
    x, y = put(one, torch.ones(3)), put(two, torch.ones(3))
    for call in calls:
        for name in ("queue_id", "cq_id"):
            call(one, x, **{name: 0}), call(two, y, **{name: ttnn.QueueId(1)})
            with pytest.raises(ttnn.Refusal, match=f"{name} is 1, but the mesh has 1"):
                call(one, x, **{name: 1})
        call(one, x)
        with ttnn.command_queue(1):
            call(two, y)
            assert ttnn.get_current_command_queue_id_for_thread() == ttnn.QueueId(1)
            with pytest.raises(ttnn.Refusal, match="command_queue's cq_id is 1"):
                call(one, x)
    with ttnn.command_queue(1):
        ttnn.deallocate(ttnn.neg(x, queue_id=0), cq_id=0)
    assert ttnn.get_current_command_queue_id_for_thread() == ttnn.QueueId(0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("layout", [ttnn.TILE_LAYOUT, ttnn.ROW_MAJOR_LAYOUT])
def test_an_unwritten_tensor_lends_its_spec_but_no_values(chip, layout):
    x = ttnn.empty([32, 32], ttnn.bfloat16, layout, chip, ttnn.DRAM_MEMORY_CONFIG)
    ones = ttnn.ones_like(x)
    for reading in (ttnn.to_torch, ttnn.from_device, ttnn.clone):
        with pytest.raises(ttnn.HazardWarning, match="never been written"):
            reading(x)
    ttnn.copy(ones, x)
    assert ttnn.to_torch(x).eq(1).all()
