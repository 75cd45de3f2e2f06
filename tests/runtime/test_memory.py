import contextlib
import dis
import itertools
import re
import sys
from contextlib import contextmanager

import pytest
import torch

import meshtwin as ttnn
from helpers import L1, TILE, config_2d, parts, put, read, semaphores, small_integers
from meshtwin.runtime.settings import current_backend

L1_TOP = 1_499_136


def tiles_per_core(mesh, count):
    return ttnn.empty([32 * count, 32 * 64], ttnn.bfloat16, TILE, mesh, L1)


def test_l1_stacks_down_and_reuses_holes(chip):
    first, second = tiles_per_core(chip, 3), tiles_per_core(chip, 1)
    assert [first.buffer_address(), second.buffer_address()] == [L1_TOP - 3 * 2048, L1_TOP - 4 * 2048]
    del first
    held = semaphores(chip, 1)
    assert tiles_per_core(chip, 2).buffer_address() == L1_TOP - 32 - 2 * 2048
    assert tiles_per_core(chip, 3).buffer_address() == L1_TOP - 7 * 2048
    assert len(held) == 1


def test_out_of_memory_ends_with_deallocate(chip):
    large = tiles_per_core(chip, 400)
    with pytest.raises(ttnn.Refusal, match=r"Out of Memory: .*819,200 bytes in each bank of L1"):
        tiles_per_core(chip, 400)
    ttnn.deallocate(large)
    assert tiles_per_core(chip, 400).is_allocated()


def test_use_after_deallocate_names_the_line(chip):
    x = put(chip, torch.ones(64, 32))
    view = ttnn.reshape(x, [2, 32, 32])
    x.deallocate()  # without force, a view keeps it
    assert read(view).eq(1).all()
    line = sys._getframe().f_lineno + 1
    ttnn.deallocate(x)
    with pytest.raises(ttnn.Refusal, match=f"deallocated at .*test_memory.py:{line}"):
        ttnn.silu(view)


def test_a_closed_mesh(chip):
    x = put(chip, torch.ones(32, 32))
    ttnn.close_mesh_device(chip)
    with pytest.raises(ttnn.Refusal, match="has been closed"):
        ttnn.to_torch(x)


def test_overflowing_buffers_list_their_bytes_and_a_blocking_that_fits(chip):
    a, b, held = put(chip, torch.ones(512, 64)), put(chip, torch.ones(64, 512)), tiles_per_core(chip, 500)
    with pytest.raises(
        ttnn.Refusal, match=r"\(A 65,536, B 65,536, output 524,288\), but below the L1 tensor"
    ) as refusal:
        ttnn.matmul(a, b, program_config=config_2d((1, 1), 1, 16, 16), memory_config=L1)
    advice = {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", str(refusal.value).split("would fit")[1])}
    assert tiles_per_core(chip, 1).buffer_address() == held.buffer_address() - 2048  # the refused output is gone
    config = config_2d((1, 1), advice.pop("in0_block_w"), 16, 16, **advice)
    assert read(ttnn.matmul(a, b, program_config=config, memory_config=L1)).eq(64).all()


def test_the_default_config_depends_on_free_l1(chip):
    a, b = put(chip, torch.randn(256, 4096)), put(chip, torch.randn(4096, 1024))
    with ttnn.profile() as profile:
        roomy = read(a @ b)
        held = tiles_per_core(chip, 620)
        assert not torch.equal(read(a @ b), roomy)
    assert held.is_allocated()
    assert [op.program_config.split()[1] for op in profile.ops if op.op == "matmul"] == [
        "in0_block_w=16",
        "in0_block_w=4",
    ]


def test_sub_devices(chip):
    x, halves = put(chip, torch.ones(32, 32)), [ttnn.CoreRangeSet([ttnn.CoreRange((0, y), (7, y + 3))]) for y in (0, 4)]
    with pytest.raises(ttnn.Refusal, match="load_sub_device_manager"):
        ttnn.matmul(x, x, sub_device_id=ttnn.SubDeviceId(1))
    with pytest.raises(ttnn.Refusal, match="overlaps"):
        chip.create_sub_device_manager([ttnn.SubDevice(halves[:1])] * 2, 0)
    chip.load_sub_device_manager(chip.create_sub_device_manager([ttnn.SubDevice([each]) for each in halves], 2048))
    chip.set_sub_device_stall_group([ttnn.SubDeviceId(1)])
    assert read(ttnn.matmul(x, x, sub_device_id=ttnn.SubDeviceId(1))).eq(32).all()
    with pytest.raises(ttnn.Refusal, match="Out of Memory"):
        tiles_per_core(chip, 680)
    chip.reset_sub_device_stall_group()
    chip.clear_loaded_sub_device_manager()
    assert tiles_per_core(chip, 680).is_allocated()


def test_a_trace_replays_on_new_values(ring):
    weights, x = small_integers(32, 32, largest=1), put(ring, torch.zeros(8, 32, 32), dim=0)
    w = put(ring, weights)
    ttnn.all_gather(ttnn.relu(x @ w), 0)
    trace = ttnn.begin_trace_capture(ring)
    out = ttnn.all_gather(ttnn.relu(x @ w), 0)
    with pytest.raises(ttnn.Refusal, match="involves the host"):
        ttnn.to_torch(ttnn.get_device_tensors(x)[0])
    ttnn.end_trace_capture(ring, trace)
    with pytest.warns(ttnn.HazardWarning, match="has no values yet"):
        parts(out)
    for _ in range(2):
        values = small_integers(8, 32, 32)
        host = ttnn.from_torch(values, ttnn.bfloat16, layout=TILE, mesh_mapper=ttnn.ShardTensorToMesh(ring, 0))
        ttnn.copy_host_to_device_tensor(host, x)
        ttnn.execute_trace(ring, trace)
        assert torch.equal(parts(out)[5], (values @ weights).relu())
    ttnn.release_trace(ring, trace)
    with pytest.raises(ttnn.Refusal, match="has no MeshTraceId"):
        ttnn.execute_trace(ring, trace)


def test_a_trace_overwrites_what_lies_where_its_temporaries_were(chip):
    x = put(chip, torch.ones(32, 32))
    ttnn.relu(x)
    trace = ttnn.begin_trace_capture(chip)
    out = ttnn.relu(ttnn.relu(x))
    ttnn.end_trace_capture(chip, trace)
    later = put(chip, torch.ones(32, 32))
    ttnn.execute_trace(chip, trace)
    assert read(out).eq(1).all()
    with pytest.warns(ttnn.HazardWarning, match="puts a temporary"):
        read(later)


@pytest.mark.parametrize(("shape", "grid", "links"), [((1, 2), (8, 8), 2), ((2, 4), (8, 8), 2), ((3, 3), (8, 9), 4)])
def test_the_size_of_the_mesh_chooses_the_machine(open_mesh, shape, grid, links):
    mesh = open_mesh(*shape)
    assert mesh.compute_with_storage_grid_size() == ttnn.CoreCoord(*grid)
    with pytest.raises(ttnn.Refusal, match=f"use 1 to {links}"):
        ttnn.all_gather(put(mesh, torch.ones(32, 32)), 0, cluster_axis=1, num_links=links + 1)


def test_one_trace_feeds_another_and_writes_to_an_input_that_was_replaced(chip):
    x, traces = put(chip, torch.ones(32, 32)), []
    ttnn.mul(x + x + 1, 2)
    with captured(chip, traces):
        y = ttnn.add(x, x, output_tensor=x) + 1
    with captured(chip, traces):
        z = y * 2
    ttnn.deallocate(x)
    replacement = put(chip, torch.full((32, 32), 5.0))
    for trace in traces:
        ttnn.execute_trace(chip, trace)
    assert read(replacement).eq(10).all() and read(z).eq(22).all()


@contextmanager
def captured(mesh, traces):
    traces.append(ttnn.begin_trace_capture(mesh))
    yield
    ttnn.end_trace_capture(mesh, traces[-1])


def test_ctrl_c_at_any_step_of_an_op_leaves_the_memory_right(chip):
    def free_bytes():
        view = ttnn.get_memory_view(chip, ttnn.BufferType.L1)
        return view.total_bytes_free_per_bank, view.largest_contiguous_bytes_free_per_bank

    def interrupt(frame, event, argument):
        frame.f_trace_opcodes = True
        is_step = event == "call" or (event == "opcode" and frame.f_code.co_code[frame.f_lasti] in stores)
        if is_step and next(steps) == chosen:
            raise KeyboardInterrupt
        return interrupt

    stores = {number for name, number in dis.opmap.items() if name.startswith(("STORE_", "DELETE_"))}
    x = put(chip, torch.ones(32, 32), memory=L1)
    ttnn.deallocate(ttnn.neg(ttnn.neg(ttnn.neg(x))))
    before = free_bytes()
    for chosen in itertools.count():
        steps = itertools.count()
        with contextlib.suppress(KeyboardInterrupt):
            sys.settrace(interrupt)
            ttnn.deallocate(ttnn.neg(ttnn.neg(ttnn.neg(x))))
            sys.settrace(None)
        assert free_bytes() == before, chosen
        if next(steps) <= chosen:
            break
    assert chosen > 100


@pytest.mark.parametrize("memory", [L1, ttnn.DRAM_MEMORY_CONFIG], ids=["L1", "DRAM"])
def test_meshes_with_a_chip_in_common_overwrite_each_other(open_mesh, memory):
    def fill(mesh):
        return ttnn.empty([64, 64], ttnn.bfloat16, TILE, mesh, memory)

    parent = open_mesh(1, 4)
    left, right = parent.create_submeshes(ttnn.MeshShape(1, 2))
    inner = left.create_submesh(ttnn.MeshShape(1, 1))
    x, _ = fill(left), fill(right)
    for mesh in (parent, inner, parent.create_submesh(ttnn.MeshShape(1, 1))):
        with pytest.warns(ttnn.HazardWarning, match=r"over \[64, 64\] bfloat16 from .*test_memory.py"):
            assert fill(mesh).buffer_address() == x.buffer_address()
    x.deallocate()
    ttnn.close_mesh_device(right)
    fill(parent)


def test_shards_of_two_meshes_on_other_cores_do_not_meet(open_mesh):
    def fill(mesh, column):
        cores = ttnn.CoreRangeSet([ttnn.CoreRange((column, 0), (column, 0))])
        memory = ttnn.create_sharded_memory_config([32, 32], cores, ttnn.ShardStrategy.WIDTH, None, True)
        return ttnn.empty([32, 32], ttnn.bfloat16, TILE, mesh, memory)

    parent = open_mesh(1, 2)
    x = fill(parent, 0)
    assert fill(parent.create_submesh(ttnn.MeshShape(1, 1)), 1).buffer_address() == x.buffer_address()


WRITES = {
    "add_": lambda x: ttnn.add_(x, x),
    "a destination": lambda x: ttnn.neg(x, output_tensor=x),
    "a cache": lambda x: ttnn.fill_cache(x, ttnn.neg(x), 0),
    "one device": lambda x: ttnn.add_(ttnn.get_device_tensors(x)[1], 1),
    "a view": lambda x: ttnn.add_(ttnn.reshape(x, ttnn.Shape([1, 1, 5, 32]), x.padded_shape), 1),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_clone_survives_a_write_that_ran_out_of_host_memory(open_mesh, monkeypatch, write):
    """The first allocation fails, then the second, and so on."""
    mesh, values, backend = open_mesh(1, 2), small_integers(1, 1, 32, 32), type(current_backend())
    empty = backend.empty
    for failing in itertools.count():
        x, calls = put(mesh, values), itertools.count(-failing)
        clone = ttnn.clone(x)

        def scarce(*arguments, calls=calls):
            if next(calls) == 0:
                raise MemoryError
            return empty(*arguments)

        with monkeypatch.context() as patch, contextlib.suppress(MemoryError):
            patch.setattr(backend, "empty", scarce)
            WRITES[write](x)
            break
        assert all(torch.equal(each, values) for each in parts(x))
        WRITES[write](x)
        assert all(torch.equal(each, values) for each in parts(clone))
    assert failing
