"""An op keeps what it has worked out for a call. No later call may get an answer that is not its own."""

import numpy as np
import pytest
import torch

import meshtwin as ttnn
from helpers import compute, config_2d, parts, put, read, small_integers

pytestmark = pytest.mark.filterwarnings("ignore::meshtwin.UnverifiedWarning")


def test_numbers_that_python_calls_equal(chip):
    n, x = put(chip, torch.ones(2, 2), ttnn.int32), put(chip, torch.ones(2, 2), ttnn.float32)
    for _ in range(2):
        assert [ttnn.mul(n, each).dtype for each in (1, 1.0, np.int64(1), np.float32(1))] == [
            ttnn.int32,
            ttnn.float32,
        ] * 2
        assert [bool(read(ttnn.pad(x, [(0, 1), (0, 0)], each))[2, 0].signbit()) for each in (0.0, -0.0)] == [
            False,
            True,
        ]
        assert ttnn.sum(x, [1]).shape == [2] and ttnn.sum(x, 1, True).shape == [2, 1]
        for dim in (1.0, [1.0]):
            with pytest.raises(TypeError):
                ttnn.sum(x, dim)
        with pytest.raises(TypeError, match="keepdim"):
            ttnn.sum(x, 1, 1.0)


def test_keywords_count_by_name(chip):
    x = put(chip, torch.tensor([-2.0, 2.0]))
    assert [read(ttnn.clamp(x, **{name: 1})).tolist() for name in ("min", "max")] == [[1, 2], [-2, 1]]
    a, b = x, x * 3
    assert read(ttnn.subtract(input_tensor_a=a, input_tensor_b=b)).tolist() == [4, -4]
    assert read(ttnn.subtract(input_tensor_b=a, input_tensor_a=b)).tolist() == [-4, 4]


def test_one_tensor_twice_and_then_two(chip):
    x, y = put(chip, torch.ones(32, 32)), put(chip, torch.full((32, 32), 3.0))
    assert read(x - x).unique() == 0 and read(x - y).unique() == -2
    ttnn.matmul(x, x, optional_output_tensor=y)
    with pytest.raises(ttnn.Refusal, match="is also"):
        ttnn.matmul(x, x, optional_output_tensor=x)


@pytest.mark.parametrize("op", [lambda x, **config: ttnn.matmul(x, x, **config), ttnn.mean, ttnn.softmax])
def test_a_compute_config_that_changes(chip, op):
    x, config = put(chip, torch.randn(64, 64), ttnn.float32), compute("LoFi")
    rough = read(op(x, compute_kernel_config=config))
    config.math_fidelity = ttnn.MathFidelity.HiFi4
    fine = read(op(x, compute_kernel_config=config))
    assert not torch.equal(fine, rough)
    assert torch.equal(fine, read(op(x, compute_kernel_config=compute("HiFi4"))))
    assert torch.equal(rough, read(op(x, compute_kernel_config=compute("LoFi"))))


def test_a_program_config_and_lists_that_change(chip):
    values = small_integers(32, 32, largest=1)
    x, config, dims, activations = put(chip, values), config_2d((1, 1), 1, 1, 1), [0], [ttnn.UnaryOpType.RELU]
    ttnn.matmul(x, x, program_config=config), ttnn.sum(x, dims), ttnn.add(x, x, activations=activations)
    config.fused_activation, dims[0] = ttnn.UnaryOpType.RELU, 1
    activations.append(ttnn.UnaryOpType.NEG)
    assert torch.equal(read(ttnn.matmul(x, x, program_config=config)), (values @ values).relu())
    assert torch.equal(read(ttnn.sum(x, dims)), values.sum(1))
    assert torch.equal(read(ttnn.add(x, x, activations=activations)), -2 * values.relu())
    assert torch.equal(read(ttnn.add(x, x, activations=activations[:1])), 2 * values.relu())


def test_an_activations_parameter(chip):
    x = put(chip, torch.tensor([-1.0]))
    slopes = [ttnn.UnaryWithParam(ttnn.UnaryOpType.LEAKY_RELU, each) for each in (2, -2)]
    assert [float(read(ttnn.mul(x, 1, activations=[each]))) for each in slopes] == [-2, 2]


def test_replicas_and_then_shards(ring):
    values = small_integers(8, 32)
    ttnn.neg(put(ring, values[:1]))
    assert torch.equal(torch.cat(parts(ttnn.neg(put(ring, values, dim=0)))), -values)


def test_freed_tensors_closed_meshes_and_other_meshes(open_mesh):
    first, second = open_mesh(1, 1), open_mesh(1, 1)
    x, freed, elsewhere = (put(mesh, torch.ones(2, 2)) for mesh in (first, first, second))
    ttnn.add(x, freed), ttnn.exp(x, output_tensor=freed)
    assert ttnn.add(elsewhere, elsewhere).device() is second
    ttnn.deallocate(freed)
    for call, message in [
        (lambda: ttnn.add(x, freed), "input_tensor_b .*deallocated"),
        (lambda: ttnn.exp(x, output_tensor=freed), "output_tensor .*deallocated"),
        (lambda: ttnn.add(x, elsewhere), "another mesh"),
        (lambda: ttnn.add(x, ttnn.from_device(x)), "host"),
    ]:
        with pytest.raises(ttnn.Refusal, match=message):
            call()
    ttnn.close_mesh_device(first)
    with pytest.raises(ttnn.Refusal, match="closed"):
        ttnn.add(x, x)


@pytest.mark.parametrize("holder", [iter, lambda tensors: dict(enumerate(tensors)).values()])
def test_tensors_come_in_a_list_or_a_tuple(chip, holder):
    x = put(chip, torch.ones(2, 2))
    with pytest.raises(TypeError, match="tensors must be a list or a tuple of tensors"):
        ttnn.concat(holder([x, x]), 0)
