"""Tokens between chips, beyond the recordings: other meshes, traces, destinations and faults in the values."""

import pytest
import torch

import meshtwin as ttnn
from helpers import ROW_MAJOR, captured, parts, put, small_integers

U16 = ttnn.uint16


def each_device(mesh, stacked, dtype=ttnn.bfloat16, layout=ROW_MAJOR):
    """On the host if `mesh` is in a list."""
    mesh, device = (mesh[0], None) if isinstance(mesh, list) else (mesh, mesh)
    mapper = ttnn.ShardTensorToMesh(mesh, 0)
    return ttnn.from_torch(stacked.flatten(0, 1), dtype, layout=layout, device=device, mesh_mapper=mapper)


def mapping_of(mesh, homes):
    return put(mesh, torch.eye(mesh.get_num_devices())[homes][None, None].int(), U16, layout=ROW_MAJOR)


def distinct_experts(devices, tokens, experts, k):
    return torch.rand(devices, tokens, 1, 1, experts).argsort(-1)[..., :k].int()


@pytest.mark.parametrize(("shape", "axis"), [((2, 4), 0), ((2, 4), 1), ((1, 3), 1)])
def test_a_traced_round_trip_follows_the_routing_of_each_replay(open_mesh, shape, axis):
    mesh, devices, each, tokens, k = open_mesh(*shape, trace_region_size=1 << 20), shape[0] * shape[1], 11, 5, 3
    homes = torch.randperm(devices * each) % devices
    x, indices = small_integers(devices, tokens, 1, 1, 40), distinct_experts(devices, tokens, len(homes), k)
    sent, chosen, mapping = each_device(mesh, x), each_device(mesh, indices, U16), mapping_of(mesh, homes)
    numbers = torch.stack([(homes == device).nonzero() + 1.0 for device in range(devices)])
    factors = each_device(mesh, numbers[..., None, None].expand(-1, -1, tokens * shape[axis], 1, 40))

    def layer():
        """Expert e multiplies by e + 1."""
        arrived, metadata = ttnn.all_to_all_dispatch(sent, chosen, mapping, cluster_axis=axis)
        answers = ttnn.multiply(ttnn.repeat(arrived, [each, 1, 1, 1]), factors)
        return ttnn.all_to_all_combine(answers, metadata, mapping, cluster_axis=axis)

    out, replay = captured(mesh, layer)
    line_of = torch.arange(devices) % shape[1] if axis == 0 else torch.arange(devices) // shape[1]
    for _ in range(3):
        indices = distinct_experts(devices, tokens, len(homes), k)
        ttnn.copy_host_to_device_tensor(each_device([mesh], indices, U16), chosen)
        replay()
        reached = line_of[homes[indices]] == line_of.view(-1, 1, 1, 1, 1)
        expected = (x * ((indices + 1) * reached).transpose(3, 4)).bfloat16().float()
        assert torch.equal(torch.stack(parts(out)), expected[:, :, 0].transpose(1, 2)[:, :, :, None])


def test_without_an_axis_tokens_cross_the_whole_mesh(open_mesh):
    mesh, x = open_mesh(2, 2), small_integers(4, 1, 1, 1, 8) + 4
    indices = each_device(mesh, torch.tensor([3, 2, 1, 0]).view(4, 1, 1, 1, 1).int(), U16)
    arrived, _ = ttnn.all_to_all_dispatch(each_device(mesh, x), indices, mapping_of(mesh, torch.arange(4)))
    assert torch.equal(torch.stack(parts(arrived)).view(4, 4, 8), torch.eye(4).flip(0)[..., None] * x.view(4, 8))


def test_an_expert_past_the_mapping_is_a_hazard(open_mesh):
    mesh = open_mesh(1, 2)
    x, indices = each_device(mesh, torch.ones(2, 1, 1, 1, 8)), each_device(mesh, torch.full((2, 1, 1, 1, 1), 9), U16)
    with pytest.warns(ttnn.HazardWarning, match="holds 9, but there are 2 experts"):
        arrived, _ = ttnn.all_to_all_dispatch(x, indices, mapping_of(mesh, torch.arange(2)), cluster_axis=1)
    assert not torch.stack(parts(arrived)).any()


def test_fewer_weights_than_promised_are_a_hazard(open_mesh):
    weights = put(open_mesh(1, 2), torch.tensor([[0.0, 2, 0, 0]]), layout=ROW_MAJOR)
    with pytest.warns(ttnn.HazardWarning, match="has 1 weights that are set"):
        ttnn.moe_routing_remap(weights, 2, 2, 1)


def test_a_send_may_write_into_its_own_input(open_mesh):
    mesh, values = open_mesh(2, 2), small_integers(4, 1, 3, 40)
    x = each_device(mesh, values, layout=ttnn.TILE_LAYOUT)
    ttnn.point_to_point(x, ttnn.MeshCoordinate(1, 1), ttnn.MeshCoordinate(0, 1), output_tensor=x)
    assert torch.equal(torch.stack(parts(x)), values[[0, 3, 2, 3]])


def test_an_all_to_all_and_its_reverse_change_nothing(open_mesh):
    mesh, values = open_mesh(2, 4), small_integers(8, 1, 4, 16, 64)
    x = each_device(mesh, values, layout=ttnn.TILE_LAYOUT)
    there = ttnn.experimental.all_to_all_async_generic(x, 2, 1, cluster_axis=1)
    assert torch.equal(parts(there)[5], values[4:, :, 1].transpose(0, 1).reshape(1, 1, 64, 64))
    assert torch.equal(
        torch.stack(parts(ttnn.experimental.all_to_all_async_generic(there, 1, 2, cluster_axis=1))), values
    )


def test_one_slice_of_a_sum_is_still_a_list(chip):
    x = small_integers(3, 1, 32, 64)
    (total,) = ttnn.experimental.deepseek_moe_fast_reduce_nc(put(chip, x), 0, split_size=64)
    assert torch.equal(parts(total)[0], x.sum(0, keepdim=True))


def test_a_broadcast_without_an_axis_goes_over_the_whole_mesh(open_mesh):
    mesh, values = open_mesh(2, 3), small_integers(6, 1, 1, 2, 40)
    arrived = ttnn.all_broadcast(each_device(mesh, values))
    assert torch.equal(
        torch.stack([torch.stack(parts(each)) for each in arrived]), values[:, None].expand(6, *values.shape)
    )
