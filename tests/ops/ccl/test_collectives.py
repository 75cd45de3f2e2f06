import pytest
import torch

import meshtwin as ttnn
from helpers import ROW_MAJOR, TILE, parts, put, semaphores, small_integers, synchronised

LINEAR, RING = ttnn.Topology.Linear, ttnn.Topology.Ring
pytestmark = pytest.mark.filterwarnings("ignore::meshtwin.UnverifiedWarning")


def on_each(mesh, *shape, **options):
    """Different values for each device, as [rows, columns, *shape], and the tensor that holds them."""
    values = small_integers(mesh.get_num_devices() * shape[0], *shape[1:], largest=2)
    return values.reshape(*mesh.shape, *shape), put(mesh, values, dim=0, **options)


@pytest.mark.parametrize("topology", [LINEAR, RING])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    ("shape", "dim"),
    [((12, 5, 7), 0), ((2, 12, 33), 1), ((2, 384, 33), -2), ((3, 384), 1), ((1, 2, 5, 60), 3), ((24,), 0)],
)
@pytest.mark.parametrize(("dtype", "layout"), [(ttnn.bfloat8_b, TILE), (ttnn.bfloat16, ROW_MAJOR)])
def test_any_dim_rank_and_axis(open_mesh, topology, axis, shape, dim, dtype, layout):
    mesh = open_mesh(3, 4, "FABRIC_1D_RING")
    values, x = on_each(mesh, *shape, dtype=dtype, layout=layout)
    options = {"dim": dim, "cluster_axis": axis, "topology": topology}
    scattered = parts(ttnn.experimental.reduce_scatter_minimal_async(x, **options, **synchronised(mesh, 3)))
    gathered = parts(ttnn.experimental.all_gather_async(x, **options, **synchronised(mesh, 2)))
    reduced = parts(ttnn.all_reduce(x, cluster_axis=axis, topology=topology))
    for device in range(12):
        place = divmod(device, 4)
        line = values.select(1 - axis, place[1 - axis])
        assert torch.equal(gathered[device], torch.cat(list(line), dim))
        assert torch.equal(scattered[device], line.sum(0).chunk(len(line), dim)[place[axis]])
        assert torch.equal(reduced[device], line.sum(0))


def test_the_plain_forms_span_a_2d_mesh(open_mesh):
    values, x = on_each(open_mesh(2, 3), 5, 192)
    total = values.sum((0, 1))
    assert all(torch.equal(each, total) for each in parts(ttnn.all_reduce(x)))
    assert torch.equal(torch.cat(parts(ttnn.reduce_scatter(x, 1)), 1), total)
    assert all(torch.equal(each, values.reshape(30, 192)) for each in parts(ttnn.all_gather(x, 0)))


def test_a_ring_needs_links_that_wrap(open_mesh):
    values, results = torch.randn(4 * 32, 128), {}
    for fabric in ("FABRIC_1D", "FABRIC_1D_RING"):
        x = put(open_mesh(1, 4, fabric), values, dim=0)
        results[fabric] = [torch.cat(parts(ttnn.reduce_scatter(x, 1, topology=each))) for each in (LINEAR, RING)]
    assert torch.equal(*results["FABRIC_1D"])
    assert not torch.equal(*results["FABRIC_1D_RING"])


def test_no_column_vanishes(open_mesh):
    mesh = open_mesh(1, 4)
    x = put(mesh, torch.ones(1, 1, 32, 127))
    with pytest.raises(ttnn.Refusal, match="the last 3 would be lost; pad it from 127 to 128"):
        ttnn.experimental.reduce_scatter_minimal_async(x, dim=3, **synchronised(mesh, 3))
    assert all(each.shape[-1] == 127 and each.eq(4).all() for each in parts(ttnn.all_reduce(x)))


def test_persistent_buffers_hold_the_results(ring):
    values, x = on_each(ring, 1, 1, 32, 256)
    staging, piece, whole = (put(ring, torch.ones(1, 1, 32, width)) for width in (256, 32, 256))
    for _ in range(2):
        ttnn.experimental.reduce_scatter_minimal_async(x, [staging, piece], 3, **synchronised(ring, 3))
        ttnn.experimental.all_gather_async(piece, whole, 3, **synchronised(ring, 2))
        ttnn.mul(piece, 0, output_tensor=piece)
        assert all(torch.equal(each, values.sum((0, 1))) for each in parts(whole))


def test_all_gather_async_in_its_three_forms(ring):
    values, x = on_each(ring, 32, 32)
    sound = synchronised(ring, 2)
    counters = sound.pop("multi_device_global_semaphore")
    for arguments in [(0, counters), (None, 0, counters), (0, 1, ring, RING, counters)]:
        assert torch.equal(
            parts(ttnn.experimental.all_gather_async(x, *arguments, **sound))[2], values.reshape(256, 32)
        )


def test_a_collective_needs_the_fabric(open_mesh):
    with pytest.raises(ttnn.Refusal, match="set_fabric_config"):
        ttnn.all_gather(put(open_mesh(1, 2, "DISABLED"), torch.ones(32, 32)), 0)


def test_races_through_buffers_and_semaphores_that_changed_their_role(ring):
    gather, scatter = ttnn.experimental.all_gather_async, ttnn.experimental.reduce_scatter_minimal_async
    (barrier, *s), x = semaphores(ring, 7), put(ring, torch.ones(1, 1, 32, 256))
    result = gather(x, 3, s[:2], barrier_semaphore=barrier)
    ttnn.relu(result)
    with pytest.warns(ttnn.HazardWarning, match="reuses a persistent buffer"):
        gather(x, result, 3, s[2:4])
    gather(x, 3, s[:2], barrier_semaphore=barrier)
    with pytest.warns(ttnn.HazardWarning, match="used the same semaphores"):
        gather(x, result, 3, [barrier, s[2]])
    staging, one, two = (put(ring, torch.ones(1, 1, 32, width)) for width in (256, 32, 32))
    scatter(x, [staging, one], 3, s[3:])
    with pytest.warns(ttnn.HazardWarning, match="reuses a persistent buffer"):
        scatter(x, [staging, two], 3, s[:3])
