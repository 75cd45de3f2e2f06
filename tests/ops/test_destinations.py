import tracemalloc

import pytest
import torch

import meshtwin as ttnn
from helpers import L1, ROW_MAJOR, TILE, config_2d, parts, put, read, small_integers, width_sharded

SHAPE = (64, 64)
OPS = {
    "matmul": (lambda a, b, out: ttnn.matmul(a, b, optional_output_tensor=out), lambda a, b: a @ b),
    "fused bias": (
        lambda a, b, out: ttnn.linear(a, b, bias=b[:1], optional_output_tensor=out),
        lambda a, b: a @ b + b[:1],
    ),
    "separate bias": (
        lambda a, b, out: ttnn.linear(a, b, bias=b, activation="relu", optional_output_tensor=out),
        lambda a, b: (a @ b + b).relu(),
    ),
    "add": (lambda a, b, out: ttnn.add(a, b, output_tensor=out), torch.add),
    "mul": (lambda a, b, out: ttnn.mul(a, b, output_tensor=out), torch.mul),
    "relu": (lambda a, b, out: ttnn.relu(a, output_tensor=out), lambda a, b: a.relu()),
    "typecast": (lambda a, b, out: ttnn.typecast(a, out.dtype, output_tensor=out), lambda a, b: a),
    "move": (lambda a, b, out: ttnn.to_memory_config(a, out.memory_config(), output_tensor=out), lambda a, b: a),
    "slice": (lambda a, b, out: ttnn.slice(a, [0, 0], SHAPE, output_tensor=out), lambda a, b: a),
    "full": (lambda a, b, out: ttnn.full(SHAPE, 2, optional_tensor=out), lambda a, b: torch.full(SHAPE, 2.0)),
}


@pytest.mark.parametrize("memory", [None, L1])
@pytest.mark.parametrize("name", OPS)
def test_the_destination_holds_the_result(open_mesh, name, memory):
    mesh, (ours, theirs) = open_mesh(1, 2), OPS[name]
    a, b = small_integers(128, 64, largest=1), small_integers(*SHAPE, largest=1)
    out = put(mesh, torch.full((1, *SHAPE), 9.0), memory=memory)
    view, copy = ttnn.reshape(out, SHAPE), ttnn.clone(out)
    result = ours(put(mesh, a, dim=0), put(mesh, b), out)
    assert result.buffer_address() == out.buffer_address()
    for actual, part in zip(parts(view), a.chunk(2), strict=True):
        assert torch.equal(actual, theirs(part, b))
    assert all(each.eq(9).all() for each in parts(copy))


def wrong_destinations(mesh, other_mesh):
    freed = put(mesh, torch.ones(SHAPE))
    ttnn.deallocate(freed)
    return [
        (put(mesh, torch.ones(64, 32), memory=L1), r"expected +actual\n +shape +\[64, 64\] +\[64, 32\]"),
        (put(mesh, torch.ones(32, 128)), r"shape +\[64, 64\] +\[32, 128\]"),
        (put(other_mesh, torch.ones(SHAPE)), "expected MeshDevice.* got MeshDevice"),
        (ttnn.ones(SHAPE, layout=TILE), "the host"),
        (freed, "was deallocated at .*test_destinations.py"),
    ]


@pytest.mark.parametrize("name", OPS)
def test_a_wrong_destination_is_refused_and_nothing_is_written(open_mesh, name):
    mesh = open_mesh(1, 1)
    above, wrong, below = (
        put(mesh, torch.ones(SHAPE), memory=L1),
        wrong_destinations(mesh, open_mesh(1, 1)),
        put(mesh, torch.ones(SHAPE), memory=L1),
    )
    a = put(mesh, torch.randn(SHAPE))
    for out, message in wrong[: 2 if name == "full" else None]:
        with pytest.raises(ttnn.Refusal, match=message):
            OPS[name][0](a, a, out)
    assert all(read(each).eq(1).all() for each in (above, below, wrong[0][0], wrong[1][0]))


def test_refusals_particular_to_a_matmul(chip):
    a, wide = (
        put(chip, torch.ones(SHAPE)),
        ttnn.MatmulMultiCoreReuseMultiCast1DProgramConfig(
            compute_with_storage_grid_size=(2, 1),
            in0_block_w=1,
            out_subblock_h=1,
            out_subblock_w=1,
            per_core_M=2,
            per_core_N=1,
            fuse_batch=True,
            mcast_in0=True,
        ),
    )
    for out, options, message in [
        (ttnn.reshape(a, [1, *SHAPE]), {}, "is also input_tensor_a"),
        (put(chip, torch.ones(SHAPE), layout=ROW_MAJOR), {}, "layout +Layout.TILE +Layout.ROW_MAJOR"),
        (put(chip, torch.ones(SHAPE)), {"dtype": ttnn.float32}, "contradicts dtype"),
        (put(chip, torch.ones(SHAPE)), {"memory_config": L1}, "contradicts memory_config"),
        (
            put(chip, torch.ones(SHAPE), memory=width_sharded(SHAPE, 1)),
            {"program_config": wide},
            r"\[64, 32\].*\[64, 64\]",
        ),
    ]:
        with pytest.raises(ttnn.Refusal, match=message):
            ttnn.matmul(a, a, optional_output_tensor=out, **options)
        assert read(out).eq(1).all()


def test_in_place_on_replicas(ring):
    total, each = (
        put(ring, torch.ones(SHAPE)),
        put(ring, torch.arange(8.0).repeat_interleave(64)[:, None].expand(-1, 64), dim=0),
    )
    for _ in range(2):
        ttnn.add(total, each, output_tensor=total)
    assert [part.unique().item() for part in parts(total)] == [1 + 2 * device for device in range(8)]


def test_writing_one_device_leaves_the_others(ring):
    x = put(ring, torch.ones(SHAPE))
    third = ttnn.get_device_tensors(x)[3]
    ttnn.mul(third, 5, output_tensor=third)
    assert [part.unique().item() for part in parts(x)] == [1, 1, 1, 5, 1, 1, 1, 1]


@pytest.mark.parametrize("bias_rows", [1, 1024])
def test_no_temporary_of_the_outputs_size(chip, bias_rows):
    a, b, out = put(chip, torch.ones(1024, 32)), put(chip, torch.ones(32, 1024)), put(chip, torch.ones(1024, 1024))
    bias, peaks = put(chip, torch.ones(bias_rows, 1024)), []
    for into in (out, None):
        tracemalloc.start()
        ttnn.linear(a, b, bias=bias, activation="relu", optional_output_tensor=into)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[0] < 2**18 and peaks[1] > 2**21
    assert read(out).eq(33).all()


def test_the_output_spec_needs_no_data(galaxy):
    a, b = (
        ttnn.TensorSpec([1, 1, 32, 1024], ttnn.bfloat8_b, TILE, L1),
        ttnn.TensorSpec([1024, 1792], ttnn.bfloat4_b, TILE),
    )
    memory = ttnn.L1_WIDTH_SHARDED_MEMORY_CONFIG
    spec = ttnn.matmul_output_spec(a, b, memory_config=memory, mesh_shape=(8, 4))
    operands = [ttnn.zeros(each.shape, each.dtype, TILE, galaxy, each.memory_config) for each in (a, b)]
    assert ttnn.matmul(*operands, memory_config=memory).spec == spec
    assert ttnn.matmul(*operands, optional_output_tensor=ttnn.allocate_tensor_on_device(spec, galaxy)).spec == spec
    with pytest.raises(ttnn.Refusal, match="in0_block_w is 5"):
        ttnn.matmul_output_spec(a, b, program_config=config_2d((8, 1), 5, 1, 7))
