"""The orders of sums that no recording holds, against a plain model in float64."""

import json
import math
import warnings
from functools import reduce

import numpy as np
import pytest
import torch

import meshtwin as ttnn
from helpers import (
    PROGRAMS,
    ROW_MAJOR,
    compute,
    meshtwin,
    output_of,
    parts,
    put,
    semaphores,
    synchronised,
    width_sharded,
)
from meshtwin.runtime import guesses

LINEAR, RING, SUM = ttnn.Topology.Linear, ttnn.Topology.Ring, ttnn.ReduceType.Sum
scatter_async, reduce_async = ttnn.experimental.reduce_scatter_minimal_async, ttnn.experimental.all_reduce_async
pytestmark = pytest.mark.filterwarnings("ignore::meshtwin.UnverifiedWarning")


def e(x):
    return np.where(x == 0, -999, np.frexp(x)[1] - 1)


def up(x, k):
    return np.ldexp(np.floor(np.ldexp(x, -k) + 0.5), k)


def away(x, k):
    return np.sign(x) * up(np.abs(x), k)


def rounded(x, bits=8):
    return away(x, e(x) - bits + 1)


def accumulate(d, a, b, wide=False):
    top = np.maximum(e(a), e(b))
    k = np.maximum(top, e(d)) - (23 if wide else 10)
    return rounded(up(away(a, top - 10) + away(b, top - 10), k) + away(d, k), 24 if wide else 8)


def hop(a, b):
    k = np.maximum(e(a), e(b)) - 10
    return rounded(away(a, k) + away(b, k))


def chain(x, devices):
    return reduce(hop, (x[each % len(x)] for each in devices))


def tile_numbers(shape, matrices_too=False):
    down, across = (math.ceil(size / 32) for size in shape[-2:])
    *batch, row, column = np.indices(shape)
    return (batch[-1] * down * across if matrices_too else 0) + row // 32 * across + column // 32


def line(x, j):
    left = chain(x, range(j + 1))
    return left if j == len(x) - 1 else hop(left, chain(x, range(len(x) - 1, j, -1)))


def ring_order(x, j):
    h = len(x) // 2
    even = accumulate(chain(x, range(j + h - 1, j, -1)), x[j], chain(x, range(j - h, j)))
    odd = accumulate(chain(x, range(j + h, j, -1)), x[j], chain(x, range(j - h + 1, j)))
    return np.where(tile_numbers(x[j].shape) // 8 % 2, odd, even)


def in_pairs(x, wide=False):
    d = x[0] if len(x) % 2 else 0 * x[0]
    for first in range(len(x) % 2, len(x), 2):
        d = accumulate(d, x[first], x[first + 1], wide)
    return rounded(d)


def direct(x, j):
    return in_pairs([x[j], *x[:j], *x[j + 1 :]])


def round_the_ring(forward_tiles):
    def order(x, j):
        forward, backward = chain(x, range(j + 1, j + len(x) + 1)), chain(x, range(j - 1, j - len(x) - 1, -1))
        return np.where(np.isin(tile_numbers(x[j].shape, matrices_too=True), forward_tiles), forward, backward)

    return order


def scattered(order, copies, dim):
    slices = zip(*(np.split(each, len(copies), dim) for each in copies), strict=True)
    return [order(x, j) for j, x in enumerate(slices)]


def reduced(order, copies, dim):
    return [np.concatenate(scattered(order, copies, dim), dim)] * len(copies)


def in_turn(copies):
    return [reduce(lambda d, a: accumulate(d, a, 0 * a), copies, 0 * copies[0])] * len(copies)


def values(x):
    return [each.double().numpy() for each in parts(x)]


def on_each(mesh, first, *rest, **options):
    shape = mesh.get_num_devices() * first, *rest
    x = put(mesh, torch.randn(shape) * 2.0 ** torch.randint(-3, 4, shape), dim=0, **options)
    return x, values(x)


def same(actual, expected):
    return np.array_equal(values(actual), expected)


@pytest.fixture
def torus(open_mesh):
    return lambda size=8: open_mesh(1, size, "FABRIC_1D_RING")


@pytest.mark.parametrize(
    ("size", "shape", "dim", "options", "order"),
    [
        *((size, (1, 2, 33, 64 * size), 3, {}, direct) for size in (3, 4, 5, 6)),
        (2, (1, 1, 33, 64), 3, {}, line),
        (4, (8, 1, 5, 40), 0, {}, direct),
        (4, (256, 1024), 1, {}, direct),
        (4, (257, 1024), 1, {}, ring_order),
        (4, (70, 512), 1, {"topology": LINEAR}, line),
        (4, (70, 512), 1, {"num_workers_per_link": 1}, ring_order),
        (4, (70, 512), 1, {"num_buffers_per_channel": 2}, ring_order),
        (4, (70, 512), 1, {"use_l1_small_for_semaphores": True}, ring_order),
        (4, (70, 512), 1, {"intermediate_memory_config": ttnn.DRAM_MEMORY_CONFIG}, ring_order),
        (6, (70, 768), 1, {"compute_kernel_config": compute()}, ring_order),
        (5, (70, 160), 1, {"chunks_per_sync": 1}, line),
        (4, (2, 70, 400), 2, {}, ring_order),
        (4, (2, 280, 100), 1, {}, ring_order),
        (4, (2, 8, 70, 100), 1, {"chunks_per_sync": 1}, ring_order),
        (4, (8, 70, 100), 0, {"chunks_per_sync": 1}, ring_order),
        (4, (8, 2, 33, 100), 0, {"chunks_per_sync": 1, "topology": LINEAR}, line),
    ],
)
def test_what_chooses_a_scatters_order(torus, size, shape, dim, options, order):
    x, copies = on_each(torus(size), *shape)
    assert same(ttnn.reduce_scatter(x, dim, **options), scattered(order, copies, dim))


@pytest.mark.parametrize(
    ("links", "workers", "forward"),
    [
        (1, 1, [*range(8), *range(16, 23)]),
        (1, 2, [*range(7), *range(15, 22)]),
        (2, 2, [0, 1, 2, 7, 8, 9, 10, 15, 16, 17, 22, 23, 24, 25]),
        (2, 10, []),
    ],
)
def test_links_and_workers_order_dim_0(torus, links, workers, forward):
    mesh = torus(4)
    x, copies = on_each(mesh, 8, 3, 33, 150)  # 30 tiles in dims 1 to 3
    forward = forward or list(range(1, 30, 3))  # with 20 workers, every second has two tiles
    out = scatter_async(x, dim=0, num_links=links, num_workers_per_link=workers, **synchronised(mesh, 3))
    assert same(out, scattered(round_the_ring(forward), copies, 0))


@pytest.mark.parametrize(("shape", "dim"), [((70, 400), 1), ((40, 50), 0)])
@pytest.mark.parametrize("dtype", [ttnn.bfloat8_b, ttnn.bfloat4_b])
def test_ragged_block_floats_are_summed_as_bfloat16(torus, shape, dim, dtype):
    mesh = torus(4)
    x, copies = on_each(mesh, *shape, dtype=dtype)
    sums = put(mesh, torch.tensor(np.concatenate(scattered(ring_order, copies, dim))).float(), dim=0)
    assert same(scatter_async(x, dim=dim, **synchronised(mesh, 3)), values(ttnn.typecast(sums, dtype)))


def test_the_default_topology_is_the_fabrics(ring):
    x, copies = on_each(ring, 32, 256)
    assert same(ttnn.reduce_scatter(x, 1), scattered(line, copies, 1))
    assert same(ttnn.reduce_scatter(x, 1, topology=RING), scattered(direct, copies, 1))


@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((4, 4, 128, 128), 3),
        ((4, 4, 128, 64), 2),
        ((4, 4, 5, 64), 1),
        ((4, 3, 5, 64), 0),
        ((3, 5, 64), None),
        ((4, 5, 100), None),
    ],
)
def test_an_all_reduce_takes_the_last_dim_that_splits(torus, shape, dim):
    x, copies = on_each(torus(4), *shape)
    assert same(ttnn.all_reduce(x), in_turn(copies) if dim is None else reduced(direct, copies, dim))


def test_float32_copies_meet_in_a_tree(open_mesh):
    x, _ = on_each(open_mesh(1, 6), 5, 40, dtype=ttnn.float32)
    c = parts(x)
    assert all(torch.equal(each, ((c[0] + c[4]) + (c[1] + c[5])) + (c[2] + c[3])) for each in parts(ttnn.all_reduce(x)))


def test_a_2d_mesh_takes_axis_0_first(open_mesh):
    x, _ = on_each(open_mesh(3, 4), 33, 384)
    assert same(ttnn.all_reduce(x), values(ttnn.all_reduce(ttnn.all_reduce(x, cluster_axis=0), cluster_axis=1)))
    in_two_steps = ttnn.reduce_scatter(ttnn.reduce_scatter(x, 1, cluster_axis=0), 1, cluster_axis=1)
    assert same(ttnn.reduce_scatter(x, 1), values(in_two_steps))


def stages(mesh):
    return [semaphores(mesh, count) for count in (2, 3, 2)]


def test_all_reduce_async_is_direct_only_without_semaphores(torus):
    mesh = torus(4)
    x, copies = on_each(mesh, 70, 512)
    assert same(reduce_async(x, 4, *stages(mesh), SUM), reduced(line, copies, 1))
    assert same(reduce_async(x, 1, mesh, *stages(mesh), SUM, topology=RING), reduced(ring_order, copies, 1))
    assert same(reduce_async(x, mesh_device=mesh, math_op=SUM, topology=RING), reduced(direct, copies, 1))
    with pytest.warns(ttnn.HazardWarning, match=r"ignores math_op=ReduceType.Max"):
        assert same(reduce_async(x, 4, *stages(mesh), ttnn.ReduceType.Max), reduced(line, copies, 1))
    with pytest.raises(ttnn.Refusal, match=r"num_devices is 8.*pass 4"):
        reduce_async(x, 8, *stages(mesh), SUM)
    with pytest.raises(ttnn.Refusal, match="barrier_semaphores has 3 semaphores; give exactly 2"):
        reduce_async(x, 4, semaphores(mesh, 3), *stages(mesh)[1:], SUM)


@pytest.mark.parametrize("wide", [False, True])
def test_all_reduce_async_into_a_buffer(open_mesh, wide):
    mesh = open_mesh(1, 4)
    x, copies = on_each(mesh, 32, 64, memory=width_sharded([32, 32], 2), dtype=ttnn.bfloat8_b)
    (a, b), buffer = semaphores(mesh, 2), put(mesh, torch.ones(32, 256), memory=width_sharded([32, 128], 2))
    out = reduce_async(x, buffer, 1, mesh, a, dtype=ttnn.bfloat16, fp32_dest_acc=wide)
    assert same(out, [in_pairs(copies, wide)] * 4) and out.memory_config() == x.memory_config()
    with pytest.warns(ttnn.HazardWarning, match="reuses a persistent buffer"):
        reduce_async(x, buffer, 1, mesh, b)
    with pytest.raises(ttnn.Refusal, match=r"too small for 4 copies.*at least 8192"):
        reduce_async(x, buffer, 1, mesh, a, memory_config=width_sharded([32, 64], 1))
    with pytest.raises(ttnn.Refusal, match=r"memory_config gives.*WIDTH sharded"):
        reduce_async(x, buffer, 1, mesh, a, memory_config=ttnn.DRAM_MEMORY_CONFIG)


@pytest.mark.parametrize(
    ("op", "size", "shape", "options", "doubt"),
    [
        (ttnn.reduce_scatter, 8, (32, 256), {"dim": 1}, None),
        (ttnn.reduce_scatter, 8, (32, 160), {"dim": 1}, None),
        (ttnn.reduce_scatter, 6, (32, 192), {"dim": 1, "topology": LINEAR}, None),
        (ttnn.reduce_scatter, 2, (2, 32, 32), {"dim": 0}, None),
        (ttnn.reduce_scatter, 8, (8, 1, 32, 64), {"dim": 0, "num_links": 1, "num_workers_per_link": 2}, None),
        (ttnn.all_reduce, 5, (32, 64), {}, None),
        (ttnn.reduce_scatter, 5, (32, 160), {"dim": 1}, "a ring of 5"),
        (ttnn.reduce_scatter, 8, (64, 256), {"dim": 1}, None),
        (ttnn.reduce_scatter, 8, (96, 256), {"dim": 1}, "over 32 KiB"),
        (ttnn.reduce_scatter, 8, (257, 1024), {"dim": 1}, "over 512 KiB"),
        (ttnn.reduce_scatter, 8, (8, 1, 32, 64), {"dim": 0, "chunks_per_sync": 1}, "links and workers set the order"),
        (ttnn.reduce_scatter, 8, (8, 32, 64), {"dim": 0, "chunks_per_sync": 1}, "rank 3"),
        (ttnn.reduce_scatter, 8, (32, 256), {"dim": 1, "layout": ROW_MAJOR}, "row-major"),
        (scatter_async, 8, (32, 160), {"dim": 1}, "not whole tiles"),
        (ttnn.all_reduce, 8, (32, 250), {}, "tile padding in dim 1"),
    ],
)
def test_a_guess_is_named(torus, monkeypatch, op, size, shape, options, doubt):
    monkeypatch.setattr(guesses, "_admitted", set())
    mesh, options = torus(size), dict(options)
    x, _ = on_each(mesh, *shape, layout=options.pop("layout", ttnn.TILE_LAYOUT))
    with warnings.catch_warnings(record=True) as raised:
        warnings.simplefilter("always")
        op(x, **options, **(synchronised(mesh, 3) if op is scatter_async else {}))
    assert [doubt in str(each.message) for each in raised] == ([] if doubt is None else [True])


def test_link_bytes(torus):
    mesh = torus()
    (whole, _), (ragged, _) = (on_each(mesh, 32, width, dtype=ttnn.bfloat8_b) for width in (256, 160))
    with ttnn.profile() as profile:
        ttnn.reduce_scatter(whole, 1, num_links=1)  # over 1, 2 and 3 links, and half of them over 4
        ttnn.reduce_scatter(whole, 1, num_links=2, chunks_per_sync=1)
        ttnn.reduce_scatter(ragged, 1, num_links=1, topology=LINEAR)  # as bfloat16
        ttnn.all_reduce(ragged, num_links=1)  # whole copies, of 5 tiles
    assert [each.link_bytes for each in profile.ops] == [8 * 1088, 7 * 1088 // 4, 7 * 2048, 4 * 5 * 1088]


def test_traces_and_destinations(torus):
    mesh = torus(4)
    (x, _), (other, copies) = (on_each(mesh, 4, 1, 33, 64) for _ in range(2))
    into = put(mesh, torch.ones(1, 1, 33, 64))
    ttnn.all_reduce(ttnn.reduce_scatter(x, 0))
    trace = ttnn.begin_trace_capture(mesh)
    ttnn.reduce_scatter(x, 0, output_tensor=into)
    total = ttnn.all_reduce(into)
    ttnn.end_trace_capture(mesh, trace)
    ttnn.copy_host_to_device_tensor(ttnn.from_device(other), x)
    ttnn.execute_trace(mesh, trace)
    assert same(into, scattered(direct, copies, 0)) and same(total, in_turn(values(into)))


def test_ranks_change_no_bit():
    alone, shared = (output_of(meshtwin("run", *ranks, PROGRAMS / "orders.py")) for ranks in ([], ["--ranks", 3]))
    assert shared == alone and len(set(json.loads(alone))) == 24
