"""The collectives of Galaxy's Llama in a row, and the overhang of shards through which they pass data."""

import pytest
import torch

import meshtwin as ttnn
from meshtwin import _alias

_alias.install()  # the cases import ttnn
from cases import galaxy_chip as chip  # noqa: E402
from cases.attention import configs  # noqa: E402
from cases.builders import ROW_MAJOR  # noqa: E402
from cases.galaxy_chip import LLAMA_RING, RING, put, shards, workers  # noqa: E402
from cases.galaxy_line import BESIDE_PACKETS, LINEAR, PACKET_CORES, RESIDUAL, WHOLE_CHIP, buffer, per_device, semaphore  # noqa: E402
from cases.rules_galaxy import PER_USER, norm  # noqa: E402

COLUMNS = ttnn.DispatchCoreConfig(axis=ttnn.DispatchCoreAxis.COL)


@pytest.fixture
def line(open_mesh):
    with ttnn.machine("galaxy"):
        return open_mesh(1, 4, "FABRIC_1D", dispatch_core_config=COLUMNS, trace_region_size=1 << 20)


def parts(tensor):
    return torch.stack([ttnn.to_torch(each).float() for each in ttnn.get_device_tensors(tensor)])


class Attention:
    """Decode attention of 8 users on each device, and the gather of its heads."""

    def __init__(self, mesh):
        self.mesh, self.signal, self.staging = mesh, semaphore(mesh), buffer(mesh, PACKET_CORES, 128, "bf16")
        self.q = per_device(mesh, "q", (1, 8, 8, 128), memory=shards(workers(8), (8, 128), "HEIGHT"), layout=ROW_MAJOR)
        self.caches = [per_device(mesh, name, (8, 1, 64, 128), "bf8") for name in "kv"]

    def attend(self, q=None, **options):
        options |= configs(None, (32, 32), False, (8, 1), sub_core_grids=workers(8))
        return ttnn.transformer.scaled_dot_product_attention_decode(
            q or self.q,
            *self.caches,
            cur_pos=[*range(30, 38)],
            memory_config=shards(workers(8), (32, 128), "HEIGHT"),
            **options,
        )

    def concat(self, heads, cores=LLAMA_RING):
        return ttnn.experimental.all_gather_concat(
            heads, self.staging, 1, 1, self.mesh, self.signal, 8, shards(cores, (32, 64))
        )

    def expected(self):
        """By way of a tiled Q, whose result is what its shape says."""
        mapper = ttnn.ShardTensorToMesh(self.mesh, 0)
        q = put(self.mesh, parts(self.q)[:, 0], memory=shards(workers(8), (32, 128), "HEIGHT"), mesh_mapper=mapper)
        return parts(self.attend(q)).reshape(1, 1, 1, 32, 1024).expand(4, -1, -1, -1, -1)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_users_reach_the_gather_through_the_overhang(line, backend):
    attention = Attention(line)
    with ttnn.backend(backend):
        joined = attention.concat(attention.attend())
    assert torch.equal(parts(joined), attention.expected())


def test_the_overhang_passes_from_one_trace_to_another(line):
    attention = Attention(line)
    attention.concat(attention.attend())
    first = ttnn.begin_trace_capture(line)
    heads = attention.attend()
    ttnn.end_trace_capture(line, first)
    second = ttnn.begin_trace_capture(line)
    joined = attention.concat(heads)
    ttnn.end_trace_capture(line, second)
    for _ in range(3):
        fresh = torch.randn(4, 8, 8, 128)
        host = ttnn.from_torch(fresh, ttnn.bfloat16, mesh_mapper=ttnn.ShardTensorToMesh(line, 0))
        ttnn.copy_host_to_device_tensor(host, attention.q)
        ttnn.synchronize_device(line)
        ttnn.execute_trace(line, first)
        ttnn.execute_trace(line, second)
        assert torch.equal(parts(joined), attention.expected())


def test_another_op_sees_the_second_user_as_the_fifth(line):
    attention = Attention(line)
    with pytest.warns(ttnn.HazardWarning, match="reads as garbage after the first"):
        seen = parts(attention.attend())
    assert torch.equal(seen[0, 0, [0, 4]], attention.expected()[0, 0, 0, :2].view(2, 8, 128))


def test_an_overhang_that_nothing_wrote_is_garbage(line):
    uploaded = put(line, torch.ones(1, 8, 8, 128), memory=shards(workers(8), (32, 128), "HEIGHT"), layout=ROW_MAJOR)
    with pytest.warns(ttnn.HazardWarning, match="was not written so"):
        Attention(line).concat(uploaded)


def test_the_gather_of_heads_has_its_cores_and_sizes_built_in(line):
    attention = Attention(line)
    with pytest.warns(ttnn.HazardWarning, match="has its result's cores built in"):
        attention.concat(attention.q, LLAMA_RING[::-1])
    few = put(line, torch.ones(1, 8, 4, 128), memory=shards(workers(8), (4, 128), "HEIGHT"), layout=ROW_MAJOR)
    with pytest.raises(ttnn.Refusal, match="needs 8 and not 4"):
        attention.concat(few)
    for cores, width in ((PACKET_CORES, 96), (workers(6), 512)):
        attention.staging = buffer(line, cores, width, "bf16")
        with pytest.raises(ttnn.Refusal, match="65,536 bytes over a multiple of 4 cores"):
            attention.concat(attention.q)


def test_a_fused_norm_prefers_its_destination_and_fits_its_register(line):
    """As on the mock cluster."""
    assert norm(line, inplace=True, destination=True)["in_place"]
    wide = {"x": shards([(1, 0, 2, 1)], (32, 512)), "grid": (2, 2), "block": 16, "subblock": 16}
    with pytest.raises(ttnn.Refusal, match=r"use one of \[1, 2, 4, 8\]"):
        norm(line, **wide)
    ttnn.synchronize_device(line)
    norm(
        line,
        compute_kernel_config=ttnn.WormholeComputeKernelConfig(
            math_fidelity=ttnn.MathFidelity.HiFi4, dst_full_sync_en=True
        ),
        **wide,
    )


def test_the_scatter_of_heads_needs_room_for_its_packets(line):
    x = put(line, torch.zeros(1, 1, 32, 1280), memory=shards(chip.RECEIVERS, (32, 64)), layout=ROW_MAJOR)
    given = buffer(line, PACKET_CORES, 224, "bf16"), 3, semaphore(line), WHOLE_CHIP, 1, line, LINEAR
    with pytest.raises(ttnn.Refusal, match="at least 16,384 bytes"):
        ttnn.experimental.llama_rs_create_heads(x, *given, num_heads=8, num_kv_heads=1, qkv_memory_config=PER_USER)


def scatter_beside_matmul(mesh, fields=(), **options):
    memory = shards(BESIDE_PACKETS[:4], (32, 128))
    x, w = per_device(mesh, "x", (1, 1, 32, 512), "bf8", memory), per_device(mesh, "w", (1, 1, 512, 512), "bf8")
    ttnn.synchronize_device(mesh)
    return ttnn.experimental.llama_rs_matmul(
        *(x, w, buffer(mesh, PACKET_CORES, 128, "bf8"), 3, semaphore(mesh), 1, mesh, None, WHOLE_CHIP),
        rs_tensor=x,
        memory_config_rs=shards(workers(4), (32, 32)),
        program_config=chip.ring_config(4, 4, **dict(fields)),
        **options,
    )[0]


def test_what_the_matmul_beside_a_scatter_ignores(line):
    """The specs are the mock cluster's. The buffer is large enough only for the default, which is all four links."""
    plain = scatter_beside_matmul(line)
    assert plain.memory_config() == shards(BESIDE_PACKETS[:4], (32, 128))
    assert scatter_beside_matmul(line, {"untilize_out": True}, dtype=ttnn.bfloat16).layout == ttnn.TILE_LAYOUT
    with pytest.warns(ttnn.HazardWarning, match="ignores activation='relu'"):
        assert torch.equal(parts(scatter_beside_matmul(line, activation="relu")), parts(plain))
    into = buffer(line, BESIDE_PACKETS[:4], 128, "bf16")
    with pytest.warns(ttnn.HazardWarning, match="leaves optional_output_tensor as it was"):
        assert torch.equal(parts(scatter_beside_matmul(line, optional_output_tensor=into)), parts(plain))
    assert not parts(into).any()


def test_the_comparison_follows_an_activation_beside_a_scatter(line):
    with ttnn.compare() as report:
        scatter_beside_matmul(line, {"fused_activation": ttnn.UnaryWithParam(ttnn.UnaryOpType.RELU)})
    (fused,) = (each for each in report.lines if each.op == "llama_rs_matmul")
    assert not report.gaps and fused.own_error < 0.1 and fused.remedies


def test_the_comparison_follows_the_overhang_and_the_residual(line):
    memory = shards(RESIDUAL, (32, 64))
    config = ttnn.LayerNormShardedMultiCoreProgramConfig(
        compute_with_storage_grid_size=(2, 8), subblock_w=2, block_h=1, block_w=2, inplace=False
    )
    with ttnn.compare() as report:
        attention, residual = Attention(line), per_device(line, "residual", (1, 1, 32, 1024), memory=memory)
        x = ttnn.to_memory_config(attention.concat(attention.attend()), memory)
        weight, stats = put(line, torch.ones(32, 32), layout=ROW_MAJOR), buffer(line, [(1, 0)], 128, "bf16")
        ttnn.fused_rms_minimal(
            x, config, 1, line, semaphore(line), residual_input_tensor=residual, weight=weight, stats=stats
        )
    assert not report.gaps
    assert {"all_gather_concat", "fused_rms_minimal"} <= {each.op for each in report.calls}
    assert all(each.remedies for each in report.lines if each.op == "fused_rms_minimal")
    assert 0 < max(each.accumulated_error for each in report.calls) < 0.05


def gather(mesh, x, into, counters):
    return ttnn.experimental.all_gather_async(
        x, 3, 1, mesh, LINEAR, counters, persistent_output_tensor=into, memory_config=into.memory_config(), num_links=1
    )


def test_what_a_gather_leaves_in_the_overhang_is_scattered_again(line):
    x = per_device(line, "x", (1, 1, 32, 960), "bf16", shards(workers(30), (32, 32)))
    narrow, packets = (
        put(line, torch.zeros(1, 1, 32, 3584), memory=shards(RING, (32, 160))),
        buffer(line, chip.WORKERS, 512, "bf16"),
    )
    whole = gather(line, x, narrow, [semaphore(line)])
    assert torch.equal(parts(whole)[0], torch.cat([*parts(x)], -1)[..., :3584])
    slices = ttnn.experimental.llama_reduce_scatter(whole, packets, 3, semaphore(line), WHOLE_CHIP, 1, line)
    assert torch.equal(parts(slices), 4 * parts(x))


def test_two_gathers_on_the_same_workers_may_swap_their_semaphores(line):
    x, pair = put(line, torch.zeros(1, 1, 32, 32)), [semaphore(line), semaphore(line)]
    buffers = [put(line, torch.zeros(1, 1, 32, 128)) for _ in range(3)]
    gather(line, x, buffers[0], pair)
    gather(line, x, buffers[1], pair[::-1])
    with pytest.warns(ttnn.HazardWarning, match="used the same semaphores"):
        gather(line, x, buffers[2], pair[::-1])


@pytest.mark.parametrize("reads_all", [True, False])
def test_only_a_read_of_every_chip_ends_a_race(line, reads_all, recwarn):
    x, into = put(line, torch.zeros(1, 1, 32, 32)), put(line, torch.zeros(1, 1, 32, 128))
    gather(line, x, into, pair := [semaphore(line), semaphore(line)])
    ttnn.from_device(into if reads_all else ttnn.get_device_tensors(into)[0])
    gather(line, x, into, pair)
    assert [each.category for each in recwarn] == ([] if reads_all else [ttnn.HazardWarning])


def test_rows_may_lie_in_wider_shards(line):
    """The demo's positions do, and the mock cluster agrees."""
    positions = put(
        line,
        torch.arange(400, dtype=torch.int32).view(50, 8),
        "i32",
        shards([(1, 0, 3, 9), (5, 0, 6, 9)], (1, 32), "HEIGHT"),
        ROW_MAJOR,
    )
    assert positions.padded_shape == [50, 32]
    assert torch.equal(parts(positions)[0], torch.arange(400.0).view(50, 8))
