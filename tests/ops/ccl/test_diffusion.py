"""The ops with which diffusion models split an image over a mesh, against PyTorch on the whole image."""

import pytest
import torch
import torch.nn.functional as F

import meshtwin as ttnn
from helpers import ROW_MAJOR, TILE, captured, compute, error, parts, semaphores, small_integers


def spread(mesh, values, dims, layout=ROW_MAJOR, dtype=ttnn.bfloat16):
    mapper = ttnn.ShardTensor2dMesh(mesh, tuple(mesh.shape), dims)
    return ttnn.from_torch(values, dtype, layout=layout, device=mesh, mesh_mapper=mapper)


def padded(x, dims, left, right, mode, axes, **options):
    barrier, *counters = semaphores(x.device(), 3)
    return ttnn.experimental.neighbor_pad_async(x, dims, left, right, mode, axes, counters, [barrier], **options)


@pytest.mark.parametrize("mode", ["zeros", "replicate"])
@pytest.mark.parametrize("front", [0, 2])
def test_halos_of_two_dims_are_windows_of_the_padded_video(open_mesh, mode, front):
    video = small_integers(1, 3, 2 * 3, 4 * 2, 5, largest=99)
    x = spread(open_mesh(2, 4), video, (2, 3))
    out = padded(x, [2, 3], [1, 2], [3, 1], mode, [0, 1], t_front_pad=front)
    whole = F.pad(video, (0, 0, 2, 1, 1, 3), "constant" if mode == "zeros" else mode)
    whole = F.pad(whole, (0, 0, 0, 0, 0, 0, front, 0))
    for device, part in enumerate(parts(out)):
        row, column = divmod(device, 4)
        assert torch.equal(part, whole[:, :, 3 * row : 3 * row + 7, 2 * column : 2 * column + 5])


def test_a_halo_goes_into_the_callers_buffer_at_each_replay(open_mesh):
    mesh, frames = open_mesh(1, 2, trace_region_size=1 << 20), small_integers(4, 2, 3, 8)
    x, buffer = spread(mesh, 0 * frames, (None, 0)), spread(mesh, torch.ones(3, 2, 3, 8), (None, None))
    barrier, counter = semaphores(mesh, 2)
    arguments = x, [0], [1], [0], "zeros", [1], [counter], [barrier]
    _, replay = captured(
        mesh, lambda: ttnn.experimental.neighbor_pad_async(*arguments, persistent_output_buffer=buffer)
    )
    ttnn.copy(spread(mesh, frames, (None, 0)), x)
    replay()
    assert torch.equal(torch.cat(parts(buffer)), torch.cat([0 * frames[:1], frames[:2], frames[1:]]))


def test_logical_h_clears_a_parts_own_rows_and_warns(open_mesh):
    x = spread(open_mesh(1, 2), torch.arange(1.0, 7).view(1, 1, 6, 1, 1), (None, 2))
    with pytest.warns(ttnn.UnverifiedWarning, match="logical_h"):
        out = padded(x, [2], [1], [1], "zeros", [1], logical_h=5)
    assert [each.flatten().tolist() for each in parts(out)] == [[0, 1, 2, 3, 4], [3, 4, 5, 0, 0]]


def resharded(mesh, frames, offset, size):
    x = spread(mesh, frames, (1, 0))
    out = parts(ttnn.experimental.slice_reshard_async(x, 0, offset, size, 1, *semaphores(mesh, 2)))
    return torch.cat([torch.cat(out[:4]), torch.cat(out[4:])], 1)


@pytest.mark.parametrize(("offset", "size"), [(0, 24), (2, 20), (0, 20), (2, 28)])
def test_a_reshard_is_a_slice_of_the_whole(open_mesh, offset, size):
    frames = small_integers(24, 4, 3, 40, largest=99)
    expected = torch.cat([frames, 0 * frames])[offset : offset + size]
    assert torch.equal(resharded(open_mesh(2, 4), frames, offset, size), expected)


def test_a_reshard_beyond_the_neighbours_warns(open_mesh):
    frames = small_integers(24, 2, 1, 8, largest=99)
    with pytest.warns(ttnn.UnverifiedWarning, match="may hang"):
        assert torch.equal(resharded(open_mesh(2, 4), frames, 14, 8), frames[14:22])


def test_broadcast_gives_the_senders_part_to_all(open_mesh):
    values = small_integers(8, 1, 40, 40)
    out = ttnn.broadcast(spread(open_mesh(1, 8), values, (None, 0), TILE), ttnn.MeshCoordinate(0, 5))
    assert torch.equal(torch.cat(parts(out)), values[5].expand_as(values))


def test_broadcast_on_the_start_of_a_row(open_mesh):
    mesh, values = open_mesh(2, 4), small_integers(3, 1, 40, 40)
    config = ttnn.MeshMapperConfig([ttnn.PlacementReplicate(), ttnn.PlacementShard(0)], ttnn.MeshShape(1, 3))
    x = ttnn.from_torch(values, ttnn.bfloat16, device=mesh, mesh_mapper=ttnn.create_mesh_mapper(mesh, config))
    assert torch.equal(torch.cat(parts(ttnn.broadcast(x, ttnn.MeshCoordinate(0, 2)))), values[2].expand_as(values))
    with pytest.raises(ttnn.Refusal, match="wait for ever"):
        ttnn.broadcast(x, ttnn.MeshCoordinate(0, 3))


def ring_attention(mesh, image, prompt, length, dtype=ttnn.bfloat16, **options):
    own = [spread(mesh, x, (1, 2), TILE, dtype) for x in image]
    joint = [spread(mesh, x, (1, None), TILE, dtype) for x in prompt]
    k, v = (spread(mesh, 0 * x, (1, None), TILE, dtype) for x in image[1:])
    return ttnn.transformer.ring_joint_scaled_dot_product_attention(
        *own,
        *joint,
        persistent_output_buffer_k=k,
        persistent_output_buffer_v=v,
        joint_strategy="rear",
        logical_n=length,
        program_config=ttnn.SDPAProgramConfig(compute_with_storage_grid_size=(8, 6), q_chunk_size=32, k_chunk_size=64),
        dim=2,
        multi_device_global_semaphore=semaphores(mesh, 2),
        num_links=1,
        cluster_axis=1,
        mesh_device=mesh,
        topology=ttnn.Topology.Linear,
        ccl_core_grid_offset=(0, 6),
        **options,
    )


@pytest.mark.filterwarnings("ignore::meshtwin.UnverifiedWarning")
@pytest.mark.parametrize(
    ("length", "words", "dtype", "wide"),
    [
        (256, 40, "bfloat16", False),
        (201, 7, "bfloat16", True),
        (70, 0, "bfloat16", False),
        (250, 33, "bfloat8_b", False),
    ],
)
def test_ring_attention_sees_the_real_keys_of_all_devices(open_mesh, length, words, dtype, wide):
    image, prompt = torch.randn(3, 2, 4, 256, 32), torch.randn(3, 2, 4, words, 32)
    image[1:, :, :, length:] = 50
    options = {"scale": 0.1, "compute_kernel_config": compute(wide=wide)}
    out, joint, _ = ring_attention(open_mesh(2, 4), image, prompt, length, getattr(ttnn, dtype), **options)
    k, v = torch.cat([image[1:, :, :, :length], prompt[1:]], 3)
    expected = F.scaled_dot_product_attention(torch.cat([image[0], prompt[0]], 2), k, v, scale=0.1)
    for device, pair in enumerate(zip(parts(out), parts(joint), strict=True)):
        row, column = divmod(device, 4)
        rows = [*range(64 * column, 64 * column + 64), *range(256, 256 + words)]
        assert error(torch.cat(pair, 2), expected[:, 2 * row : 2 * row + 2, rows]) < 0.05


def test_ring_attention_warns_and_names_what_it_lacks(open_mesh):
    mesh, image = open_mesh(1, 2), torch.randn(3, 1, 1, 64, 32)
    with pytest.warns(ttnn.UnverifiedWarning, match="any input"):
        ring_attention(mesh, image, [], 64)
    with pytest.raises(NotImplementedError, match="is_causal"):
        ring_attention(mesh, image, [], 64, is_causal=True)


@pytest.mark.parametrize(("channels", "size", "width"), [(320, 10, 32), (128, 4, 32), (1920, 60, 32), (96, 24, 16)])
def test_the_widest_group_in_tiles(channels, size, width):
    spans = [len(group.unique()) for group in (torch.arange(channels) // width).split(size)]
    assert ttnn.operations.normalization.find_max_tile_span(channels, size, width) == max(spans)
