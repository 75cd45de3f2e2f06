"""meshtwin beside the rest of a Python process: threads, forks, PyTorch's modes and the garbage collector."""

import gc
import sys
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch

import meshtwin as ttnn
from helpers import output_of, parts, put, python, read, small_integers
from meshtwin.nn import clear_tt_ccl_cache, get_tt_ccl


@pytest.mark.parametrize(
    ("setting", "get", "names"),
    [(ttnn.numerics, ttnn.get_numerics, ("fast", "exact")), (ttnn.backend, ttnn.get_backend, ("reference", "cpu"))],
)
def test_blocks_that_overlap_in_two_threads(setting, get, names):
    before = get()
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        blocks = {first: ExitStack(), second: ExitStack()}
        for thread, name in zip(blocks, names, strict=True):
            thread.submit(blocks[thread].enter_context, setting(name)).result()
            assert get() == name
        assert tuple(thread.submit(get).result() for thread in blocks) == names
        first.submit(blocks[first].close).result()
        assert get() == names[1]
        second.submit(blocks[second].close).result()
    assert get() == before


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
def test_a_forked_child_runs_a_threaded_op():
    script = """
import multiprocessing, torch, meshtwin as ttnn
torch.set_num_threads(2)
chip = ttnn.open_device(device_id=0)
x = ttnn.from_torch(torch.randn(1024, 1024), ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, device=chip)
def total():
    return float(ttnn.to_torch(x + x).double().sum())
first = total()
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply_async(total).get(30) == first == total(), torch.get_num_threads())
"""
    assert output_of(python("-c", script)) == "True 2\n"


@pytest.mark.parametrize("traced", [False, True])
def test_a_destination_made_in_inference_mode_works_outside_it(open_mesh, tmp_path, traced):
    mesh, values = open_mesh(1, 2), small_integers(2, 32, 32)
    x = put(mesh, values, dim=0)
    with torch.inference_mode():
        ttnn.dump_tensor(tmp_path / "into", put(mesh, -values))
        into = ttnn.load_tensor(tmp_path / "into", device=mesh)
        ttnn.all_gather(x, 0)
        trace = ttnn.begin_trace_capture(mesh)
        ttnn.all_gather(x, 0, output_tensor=into)
        ttnn.end_trace_capture(mesh, trace)
    if traced:
        ttnn.execute_trace(mesh, trace)
    else:
        ttnn.all_gather(x, 0, output_tensor=into)
    assert torch.equal(parts(into)[1], values)


def test_ops_inside_torch_compile(chip):
    def model(values):
        x = put(chip, values + 1)
        return read(ttnn.relu(x @ x)[:16] + 2) * 3

    values = small_integers(32, 32, largest=1)
    assert torch.equal(torch.compile(model, backend="eager")(values), model(values))


def test_a_closed_mesh_is_forgotten():
    mesh = ttnn.open_mesh_device(ttnn.MeshShape(1, 2))
    submesh = mesh.create_submesh(ttnn.MeshShape(1, 1))
    pools, meshes = weakref.ref(get_tt_ccl(mesh)), [weakref.ref(mesh), weakref.ref(submesh)]
    with pytest.warns(ttnn.HazardWarning, match="over a global semaphore"):
        get_tt_ccl(submesh)
    ttnn.close_mesh_device(submesh)
    del submesh
    gc.collect()
    assert meshes[1]() is None and get_tt_ccl(mesh) is pools()
    ttnn.close_mesh_device(mesh)
    del mesh
    gc.collect()
    assert meshes[0]() is None


def test_clearing_the_pools_frees_them(ring):
    pools = weakref.ref(get_tt_ccl(ring))
    clear_tt_ccl_cache()
    assert pools() is None


def test_closing_a_mesh_frees_its_tensors_values(chip):
    values = torch.ones(1000, 1024)
    tracemalloc.start()
    try:
        x = put(chip, values)
        kept, on_host = [x, x + x, ttnn.clone(x)], ttnn.from_device(x)
        before = tracemalloc.get_traced_memory()[0]
        ttnn.close_mesh_device(chip)
        freed = before - tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert freed > 0.9 * 2 * values.numel()
    assert torch.equal(read(on_host), values) and not kept[1].is_allocated()
    for each in kept:
        ttnn.deallocate(each)


def lines_run(work):
    count, earlier = 0, sys.gettrace()

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(earlier)
    return count


@pytest.mark.parametrize("make", [ttnn.clone, ttnn.from_device, lambda x: ttnn.reshape(x, [1, 32, 32])])
def test_a_copy_or_a_view_costs_no_more_when_many_are_kept(chip, make):
    x = put(chip, torch.ones(32, 32))

    def use():
        made = make(x)
        if made.device():
            ttnn.neg(made, output_tensor=made)
        made.deallocate()

    kept = [make(x), make(x)]
    use()
    among_few = lines_run(use)
    kept += [make(x) for _ in range(500)]
    assert lines_run(use) < among_few + 100
