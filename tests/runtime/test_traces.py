"""A trace remembers addresses and holds nothing, as on hardware."""

import gc
import tracemalloc

import pytest
import torch

import meshtwin as ttnn
from decoding import refill
from helpers import DRAM, L1, ROW_MAJOR, captured, config_2d, parts, put, python_calls, read


def full(mesh, value, **options):
    return put(mesh, torch.full((32, 32), float(value)), **options)


@pytest.mark.parametrize(
    "allocate", [lambda x: full(x.device(), 0), lambda x: ttnn.allocate_tensor_on_device(x.spec, x.device())]
)
def test_an_output_reaches_the_tensor_that_was_allocated_in_its_place(chip, allocate):
    x, out = full(chip, 1), full(chip, 0)
    _, replay = captured(chip, lambda: ttnn.add(x, x, output_tensor=out))
    address = out.buffer_address()
    out.deallocate()
    again = allocate(x)
    assert again.buffer_address() == address
    for value in (1, 2, 3):
        refill(x, torch.full((32, 32), float(value)))
        replay()
        assert read(again).unique().tolist() == [2 * value]


def test_a_result_that_was_freed_after_the_capture_reaches_its_successor(chip):
    x = full(chip, 1)
    out, replay = captured(chip, lambda: x + x)
    out.deallocate()
    again = full(chip, 0)
    replay()
    assert read(again).unique().tolist() == [2]


def test_an_input_that_is_allocated_again_is_read(chip):
    x = full(chip, 1)
    out, replay = captured(chip, lambda x=x: ttnn.neg(x))
    for value in (2, 3):
        x.deallocate()
        x = full(chip, value)
        replay()
        assert read(out).unique().tolist() == [-value]


def test_rows_at_the_address_of_a_tiled_input_are_not_its_tiles(chip):
    x = full(chip, 1)
    _, replay = captured(chip, lambda: ttnn.neg(x))
    address = x.buffer_address()
    x.deallocate()
    rows = put(chip, torch.randn(1, 1024), layout=ROW_MAJOR)
    assert rows.buffer_address() == address
    with pytest.warns(ttnn.HazardWarning, match="none of its form lies there"):
        replay()


def test_a_later_tensor_under_a_traced_matmuls_circular_buffers(chip):
    a, config = put(chip, torch.randn(512, 256)), config_2d((1, 1), 8, 16, 8)
    w = put(chip, torch.randn(256, 256))
    _, replay = captured(chip, lambda: ttnn.matmul(a, w, program_config=config))
    later = put(chip, torch.zeros(8192, 4096), memory=L1)
    with pytest.raises(ttnn.Refusal, match="circular buffers"):
        ttnn.matmul(a, w, program_config=config)
    replay()
    with pytest.warns(ttnn.HazardWarning, match="puts its circular buffers"):
        read(later)


def test_a_later_tensor_where_a_traced_reduce_scatter_stages(ring):
    x = put(ring, torch.randn(1, 1, 32, 256), memory=L1)
    _, replay = captured(ring, lambda: ttnn.reduce_scatter(x, 3))
    later = put(ring, torch.zeros(1, 1, 32, 32), memory=L1)
    replay()
    with pytest.warns(ttnn.HazardWarning, match="executing that trace overwrites it"):
        read(ttnn.get_device_tensors(later)[0])


def test_temporaries_share_memory(chip):
    x = put(chip, torch.randn(1024, 1024))

    def steps():
        y = x
        for _ in range(100):
            y = ttnn.neg(y)
        return y

    out, replay = captured(chip, steps)
    gc.collect()
    tracemalloc.start()
    for _ in range(3):
        replay()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * 2 * 1024**2
    assert torch.equal(read(out), read(x))


@pytest.mark.parametrize("keep", [ttnn.from_device, ttnn.clone])
def test_results_that_are_kept_make_no_replay_dearer(chip, keep):
    x, kept, counts = full(chip, 0), [], []
    out, replay = captured(chip, lambda: ttnn.abs(ttnn.neg(x, memory_config=L1), memory_config=DRAM))
    for step in range(60):
        refill(x, torch.full((32, 32), float(step)))
        counts.append(python_calls(replay))
        kept.append(keep(out))
    assert counts[-1] <= counts[5]
    assert [read(each).unique().tolist() for each in kept] == [[step] for step in range(60)]


@pytest.mark.parametrize(
    "earlier",
    [lambda x: None, lambda x: x + x, lambda x: x[:32] @ x],
    ids=["nothing", "another op", "other shapes"],
)
def test_capturing_an_op_that_has_never_run(chip, earlier):
    x = put(chip, torch.randn(64, 64))
    earlier(x)
    trace = ttnn.begin_trace_capture(chip)
    with pytest.warns(ttnn.HazardWarning, match="matmul is being captured, but it has not run"):
        x @ x
    ttnn.end_trace_capture(chip, trace)


@pytest.mark.parametrize("forget", ["clear_program_cache", "disable_and_clear_program_cache"])
def test_capturing_without_the_program_cache(chip, forget):
    x = ttnn.neg(full(chip, 1))
    getattr(chip, forget)()
    trace = ttnn.begin_trace_capture(chip)
    with pytest.warns(ttnn.HazardWarning, match="cannot load new binaries"):
        ttnn.neg(x)
    ttnn.end_trace_capture(chip, trace)


def test_traces_must_fit_their_region(open_mesh):
    mesh = open_mesh(1, 1, trace_region_size=4096)
    x = full(mesh, 1)
    captured(mesh, lambda: ttnn.neg(x))
    with pytest.warns(ttnn.HazardWarning, match="its trace_region_size is 4,096"):
        captured(mesh, lambda: [ttnn.neg(x, output_tensor=x) for _ in range(500)])


def test_a_write_to_one_chip_leaves_the_others_of_a_successor_alone(open_mesh):
    mesh = open_mesh(1, 2)
    x, out = full(mesh, 1), full(mesh, 5)
    first = lambda tensor: ttnn.get_device_tensors(tensor)[0]  # noqa: E731
    total, replay = captured(mesh, lambda: (ttnn.neg(first(x), output_tensor=first(out)), x + out)[1])
    for value in (7, 8, 9, 10):
        ttnn.deallocate(out)
        out = full(mesh, value)
        replay()
        assert [each.unique().tolist() for each in parts(out)] == [[-1], [value]]
        assert [each.unique().tolist() for each in parts(total)] == [[0], [value + 1]]


@pytest.mark.parametrize("reader_first", [False, True])
def test_a_freed_tensor_still_carries_values_from_one_trace_to_another(chip, reader_first):
    x, between, out = full(chip, 0), full(chip, 0), full(chip, 0)
    programs = [lambda: ttnn.neg(x, output_tensor=between), lambda: ttnn.add(between, between, output_tensor=out)]
    order = -1 if reader_first else 1
    write, double = [captured(chip, each)[1] for each in programs[::order]][::order]
    ttnn.deallocate(between)
    for value in (1, 2, 3, 4):
        refill(x, torch.full((32, 32), float(value)))
        write()
        with pytest.warns(ttnn.HazardWarning, match="has been freed since"):
            double()
        assert read(out).unique().tolist() == [-2 * value]


@pytest.mark.filterwarnings("error")
def test_an_empty_cache_that_lives_only_inside_the_capture_is_no_freed_input(chip):
    x = put(chip, torch.ones(1, 1, 32, 32))

    def program():
        cache = ttnn.empty(x.shape, x.dtype, x.layout, chip)
        ttnn.fill_cache(cache, x, 0)
        return cache + cache

    y, replay = captured(chip, program)
    replay()
    assert read(y).unique().tolist() == [2]


@pytest.mark.filterwarnings("error")
def test_to_memory_config_warms_up_the_ops_that_it_stands_for(chip):
    x = full(chip, 3)
    shards = ttnn.create_sharded_memory_config((32, 32), ttnn.CoreGrid(y=1, x=1), ttnn.ShardStrategy.HEIGHT)
    ttnn.to_memory_config(ttnn.to_memory_config(x, shards), DRAM)
    trace = ttnn.begin_trace_capture(chip)
    y = ttnn.sharded_to_interleaved(ttnn.interleaved_to_sharded(x, shards), DRAM)
    ttnn.end_trace_capture(chip, trace)
    ttnn.execute_trace(chip, trace)
    assert read(y).unique().tolist() == [3]
