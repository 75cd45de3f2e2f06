import pytest
import torch

import meshtwin as ttnn
from helpers import put, small_integers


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
