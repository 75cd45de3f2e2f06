"""The ring matmul and the prefetcher that feeds it, beyond their recordings."""

import pytest
import torch

import meshtwin as ttnn
from meshtwin import _alias

_alias.install()  # the cases import ttnn
from cases.builders import ROW_MAJOR, compute, config_1d  # noqa: E402
from cases.galaxy_chip import FOUR, WORKERS, in_banks, listed, put, ring_config, shards  # noqa: E402

RECEIVERS = [(1, 0), (2, 0), (1, 1), (2, 1)]
SENDERS = [(0, 0), (0, 1)]
WORKER = ttnn.SubDeviceId(1)


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("subblock", [1, 3])
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_core_has_the_bits_of_a_plain_matmul_that_starts_at_its_place(chip, backend, rows, subblock):
    x, w, options = torch.randn(1, 1, rows, 256), torch.randn(256, 384), {"compute_kernel_config": compute()}
    with ttnn.backend(backend):
        ring = ttnn.matmul(
            put(chip, x, memory=shards(FOUR, (32, 64))),
            put(chip, w, "bf8"),
            program_config=ring_config(4, 3, subblock),
            memory_config=shards(FOUR, (32, 96)),
            dtype=ttnn.bfloat8_b,
            **options,
        )
    for place, actual in enumerate(ttnn.to_torch(ring).split(96, -1)):
        a, b = x.roll(-64 * place, -1), w.roll(-64 * place, 0)[:, 96 * place :][:, :96]
        config = config_1d((1, 1), 8 if subblock == 3 else 2, (1, 3))
        plain = ttnn.matmul(put(chip, a), put(chip, b, "bf8"), program_config=config, dtype=ttnn.bfloat8_b, **options)
        assert torch.equal(actual, ttnn.to_torch(plain))


def test_a_tall_subblock_must_be_as_wide_as_the_shard(chip):
    x, w = put(chip, torch.ones(64, 128), memory=shards(FOUR, (64, 32))), put(chip, torch.ones(128, 256))
    with pytest.raises(ttnn.Refusal, match="out_subblock_h must be 1 or out_subblock_w must be per_core_N"):
        config = ring_config(4, 2, 1, rows=2, out_subblock_h=2)
        ttnn.matmul(x, w, program_config=config, memory_config=shards(FOUR, (64, 64)))


class Prefetching:
    """Weight n holds n + 1 everywhere, so a product shows which one was taken."""

    def __init__(self, mesh, count=2):
        self.mesh = mesh
        groups = [ttnn.SubDevice([listed(each)]) for each in (SENDERS, WORKERS)]
        mesh.load_sub_device_manager(mesh.create_sub_device_manager(groups, 0))
        mesh.set_sub_device_stall_group([WORKER])
        pairs = [(ttnn.CoreCoord(*sender), listed([(1, sender[1], 2, sender[1])])) for sender in SENDERS]
        self.queue = ttnn.create_global_circular_buffer(mesh, pairs, 65536)
        self.x = put(mesh, torch.full((1, 1, 1, 128), 1 / 128), memory=shards(RECEIVERS, (32, 32)))
        self.weights = [self.weight(n + 1) for n in range(count)]
        self.table = ttnn.to_device(self.addresses(self.weights), mesh, shards(SENDERS, (1, count), "HEIGHT"))

    def weight(self, value, dtype="bf8"):
        return put(self.mesh, torch.full((128, 128), float(value)), dtype, in_banks(128, 64, 2))

    def addresses(self, weights):
        rows = torch.tensor([[each.buffer_address() for each in weights]] * len(SENDERS), dtype=torch.int32)
        return ttnn.from_torch(rows, ttnn.uint32, layout=ROW_MAJOR)

    def send(self):
        ttnn.dram_prefetcher([self.weights[0], self.table], len(self.weights), self.queue)

    def multiply(self, named=None):
        return ttnn.matmul(
            self.x,
            self.weights[0] if named is None else named,
            program_config=ring_config(4, 1, num_global_cb_receivers=2),
            memory_config=shards(RECEIVERS, (32, 32)),
            global_cb=self.queue,
            sub_device_id=WORKER,
        )

    def layers(self):
        self.send()
        return [self.multiply() for _ in self.weights]


def taken(products):
    return [ttnn.to_torch(each).unique().item() for each in products]


def traced(mesh, work):
    trace = ttnn.begin_trace_capture(mesh)
    result = work()
    ttnn.end_trace_capture(mesh, trace)
    return trace, result


@pytest.fixture
def prefetching(open_mesh):
    return Prefetching(open_mesh(1, 1, trace_region_size=1 << 20))


def test_later_layers_are_found_by_address(prefetching):
    assert taken(prefetching.layers()) == [1, 2]


def test_a_replay_reads_the_addresses_again(prefetching):
    prefetching.layers()
    trace, products = traced(prefetching.mesh, prefetching.layers)
    for order in ([0, 1], [0, 1], [1, 0], [1, 0], [1, 1], [0, 1]):
        ttnn.copy_host_to_device_tensor(
            prefetching.addresses([prefetching.weights[n] for n in order]), prefetching.table
        )
        ttnn.execute_trace(prefetching.mesh, trace)
        assert taken(products) == [n + 1 for n in order]


def test_a_trace_may_write_its_own_addresses(prefetching):
    p, memory = prefetching, prefetching.table.memory_config()
    in_dram = ttnn.to_device(p.addresses(p.weights), p.mesh)

    def work():
        p.table = ttnn.to_memory_config(in_dram, memory)
        return p.layers()

    work()
    trace, products = traced(p.mesh, work)
    for order in ([0, 1], [1, 0], [1, 1]):
        ttnn.copy_host_to_device_tensor(p.addresses([p.weights[n] for n in order]), in_dram)
        ttnn.execute_trace(p.mesh, trace)
        assert taken(products) == [n + 1 for n in order]


def test_a_trace_forgets_the_weights_of_earlier_replays(prefetching):
    p = prefetching
    p.layers()
    trace, products = traced(p.mesh, p.layers)
    ttnn.execute_trace(p.mesh, trace)
    p.weights[1].deallocate()
    with pytest.warns(ttnn.HazardWarning, match="here it uses the weight that it names"):
        ttnn.execute_trace(p.mesh, trace)
    assert taken(products) == [1, 1]
    ttnn.copy_host_to_device_tensor(p.addresses([p.weights[0]] * 2), p.table)
    ttnn.execute_trace(p.mesh, trace)


@pytest.mark.parametrize("is_traced", [False, True])
def test_the_comparison_follows_the_weight_that_was_sent(open_mesh, is_traced):
    with ttnn.compare() as report:
        p = Prefetching(open_mesh(1, 1, trace_region_size=1 << 20))
        products = p.layers()
        if is_traced:
            trace, products = traced(p.mesh, p.layers)
            for order in ([1, 0], [0, 1]):
                ttnn.copy_host_to_device_tensor(p.addresses([p.weights[n] for n in order]), p.table)
                ttnn.execute_trace(p.mesh, trace)
        assert taken(products) == [1, 2]
    errors = [each.accumulated_error for each in report.calls if each.op == "matmul"]
    assert errors == [0] * (6 if is_traced else 2) and not report.gaps


def test_a_prefetched_matmul_gets_remedies(open_mesh):
    with ttnn.compare() as report:
        p = Prefetching(open_mesh(1, 1))
        p.x = put(p.mesh, torch.randn(1, 1, 32, 128), memory=shards(RECEIVERS, (32, 32)))
        p.layers()
    (line,) = (each for each in report.lines if each.op == "matmul")
    assert min(each.own_error for each in line.remedies) < line.own_error / 2


def test_a_traced_matmul_takes_what_was_sent_outside_the_trace(prefetching):
    prefetching.layers()
    trace, product = traced(prefetching.mesh, prefetching.multiply)
    prefetching.send()
    for expected in (1, 2):
        ttnn.execute_trace(prefetching.mesh, trace)
        assert taken([product]) == [expected]
    with pytest.warns(ttnn.HazardWarning, match="none is on its way"):
        ttnn.execute_trace(prefetching.mesh, trace)


def test_a_weight_that_never_comes(prefetching):
    prefetching.layers()
    with pytest.warns(ttnn.HazardWarning, match="waits for a weight from its global_cb.*hangs"):
        prefetching.multiply()


@pytest.mark.parametrize(
    "wait",
    [
        lambda p: ttnn.synchronize_device(p.mesh, sub_device_ids=[ttnn.SubDeviceId(0)]),
        lambda p: (p.mesh.reset_sub_device_stall_group(), ttnn.to_torch(p.x)),
        lambda p: p.mesh.clear_loaded_sub_device_manager(),
        lambda p: p.send(),
        lambda p: ttnn.record_event(p.mesh, sub_device_ids=[ttnn.SubDeviceId(0)]),
        lambda p: (p.mesh.reset_sub_device_stall_group(), ttnn.execute_trace(p.mesh, traced(p.mesh, list)[0])),
    ],
)
def test_a_wait_for_the_senders_hangs_while_weights_are_left(prefetching, wait):
    prefetching.send()
    prefetching.multiply()
    ttnn.synchronize_device(prefetching.mesh)  # only for the stall group
    with pytest.warns(ttnn.HazardWarning, match="still has weights that no matmul has taken"):
        wait(prefetching)


def test_a_wait_after_the_last_weight_is_safe(prefetching):
    products = prefetching.layers()
    prefetching.mesh.reset_sub_device_stall_group()
    ttnn.synchronize_device(prefetching.mesh)
    assert taken(products) == [1, 2]


def test_what_lies_at_an_address_is_what_is_sent(prefetching):
    prefetching.weights[1].deallocate()
    with pytest.warns(ttnn.HazardWarning, match="where no tensor of .* starts"):
        prefetching.layers()
    successor = prefetching.weight(7)
    assert taken(prefetching.layers()) == [1, 7]
    del successor


def test_a_matmul_that_names_another_kind_of_weight(prefetching):
    other = prefetching.weight(3, "bf4")
    prefetching.send()
    with pytest.warns(ttnn.HazardWarning, match="but the next in its global_cb is"):
        prefetching.multiply(other)


def test_a_refused_matmul_takes_no_weight(prefetching):
    prefetching.send()
    with pytest.raises(ttnn.Refusal, match="per_core_N"):
        config, memory = ring_config(4, 2, num_global_cb_receivers=2), shards(RECEIVERS, (32, 32))
        options = {"global_cb": prefetching.queue, "sub_device_id": WORKER}
        ttnn.matmul(prefetching.x, prefetching.weights[0], program_config=config, memory_config=memory, **options)
    assert taken([prefetching.multiply(), prefetching.multiply()]) == [1, 2]


def test_receivers_get_whole_tiles(prefetching):
    odd = put(prefetching.mesh, torch.zeros(128, 192), "bf8", in_banks(128, 96, 2))
    with pytest.raises(ttnn.Refusal, match="a multiple of 64"):
        ttnn.dram_prefetcher([odd, prefetching.table], 1, prefetching.queue)


def test_a_dry_run_counts_the_weights(prefetching):
    with ttnn.dry_run():
        prefetching.layers()
        with pytest.warns(ttnn.HazardWarning, match="none is on its way"):
            prefetching.multiply()


def test_the_buffer_takes_l1_for_its_counters_too(prefetching):
    """As on the mock cluster: 128 bytes for two receivers a sender."""
    assert prefetching.x.buffer_address() == 1_499_136 - 65536 - 128 - 2048


@pytest.mark.parametrize(("size", "usable"), [(1000, 992), (1_463_968, 1_463_968)])
def test_worker_l1_size(open_mesh, size, usable):
    mesh = open_mesh(1, 1, worker_l1_size=size)
    assert ttnn.get_memory_view(mesh, ttnn.BufferType.L1).total_bytes_per_bank == usable
