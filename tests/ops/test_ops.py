"""The ops that no recording covers, against PyTorch on values that need no rounding."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import meshtwin as ttnn
from helpers import DRAM, L1, TILE, config_2d, parts, put, read, small_integers, width_sharded

DTYPES = [ttnn.float32, ttnn.bfloat16, ttnn.bfloat8_b, ttnn.bfloat4_b]


@pytest.mark.parametrize("shape", [(40,), (3, 1, 40), (5, 1), (1,), (2, 1, 1, 1)])
@pytest.mark.parametrize("dtype", DTYPES[:3])
def test_broadcasting(chip, shape, dtype):
    a, b = small_integers(3, 5, 40), small_integers(*shape)
    assert torch.equal(read(put(chip, a, dtype) + put(chip, b, dtype)), a + b)
    assert torch.equal(read(put(chip, b, dtype) * put(chip, a, dtype)), a * b)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((9,), (9,)),
        ((9,), (9, 40)),
        ((2, 35, 9), (9,)),
        ((2, 3, 5, 9), (2, 3, 9, 7)),
        ((5, 9), (3, 9, 7)),
        ((4, 0), (0, 5)),
        ((0, 9), (9, 5)),
    ],
)
def test_matmul_shapes_follow_torch(chip, a, b):
    a, b = small_integers(*a, largest=2), small_integers(*b, largest=2)
    assert torch.equal(read(put(chip, a) @ put(chip, b)), a @ b)


@pytest.mark.parametrize("dtype", DTYPES)
def test_transposed_operands(chip, dtype):
    a, b = small_integers(2, 40, 5, largest=2), small_integers(2, 33, 40, largest=2)
    product = ttnn.matmul(
        put(chip, a, dtype), put(chip, b, dtype), transpose_a=True, transpose_b=True, dtype=ttnn.bfloat16
    )
    assert torch.equal(read(product), a.mT @ b.mT)


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "relu"},
        {"activation": "relu", "core_grid": ttnn.CoreGrid(x=2, y=2)},
        {"program_config": config_2d((2, 2), 1, 1, 1, fused_activation=ttnn.UnaryOpType.RELU)},
    ],
)
def test_the_activation_follows_the_bias(chip, options):
    a, b, bias = small_integers(5, 40, largest=2), small_integers(40, 33, largest=2), small_integers(33)
    assert torch.equal(
        read(ttnn.linear(put(chip, a), put(chip, b), bias=put(chip, bias), **options)), (a @ b + bias).relu()
    )


def test_a_config_that_changes_after_a_call_is_read_afresh(chip):
    a, config = put(chip, torch.randn(64, 64)), config_2d((2, 2), 1, 1, 1)
    ttnn.matmul(a, a, program_config=config)
    config.in0_block_w = 3
    with pytest.raises(ttnn.Refusal, match=r"in0_block_w is 3, but K has 2 tiles; use one of \[1, 2\]"):
        ttnn.matmul(a, a, program_config=config)


def test_float32_sums_and_products_are_ieee(chip):
    a, b = torch.randn(2, 40, 40)
    assert torch.equal(read(put(chip, a, ttnn.float32) + put(chip, b, ttnn.float32)), a + b)
    assert torch.equal(read(put(chip, a, ttnn.float32) * 0.3), a * 0.3)
    a, b = a.bfloat16(), b.bfloat16()
    assert torch.equal(ttnn.to_torch(ttnn.add(put(chip, a), put(chip, b), fast_and_approximate_mode=False)), a + b)


def test_gelu(chip):
    x = torch.randn(40, 40).bfloat16()
    ours, true = ttnn.to_torch(ttnn.gelu(put(chip, x))), F.gelu(x.double()).bfloat16()
    assert (ours.view(torch.int16) - true.view(torch.int16)).abs().max() == 1  # the recordings hold the chip's bits
    assert 0.01 < (read(ttnn.gelu(put(chip, x), fast_and_approximate_mode=True)) - F.gelu(x.float())).abs().max() < 0.04


def test_creation(ring):
    assert torch.equal(read(ttnn.ones([2, 3])), torch.ones(2, 3))
    assert all(
        torch.equal(each, torch.zeros(33, 2)) for each in parts(ttnn.zeros([33, 2], ttnn.bfloat8_b, device=ring))
    )
    assert ttnn.to_torch(ttnn.full([1], 2**24 + 1, ttnn.int32)).item() == 2**24 + 1
    spec = ttnn.TensorSpec([5, 7], ttnn.bfloat4_b, TILE, L1)
    assert (
        ttnn.allocate_tensor_on_device(spec, ring).spec
        == ttnn.empty([5, 7], ttnn.bfloat4_b, TILE, ring, L1).spec
        == spec
    )


def test_sharding_and_back(chip):
    x, memory = put(chip, values := small_integers(32, 128)), width_sharded([32, 32], 4)
    by_grid = ttnn.interleaved_to_sharded(x, (4, 1), [32, 32], memory.memory_layout, ttnn.ShardOrientation.ROW_MAJOR)
    assert by_grid.memory_config() == ttnn.interleaved_to_sharded(x, memory).memory_config() == memory
    back = ttnn.sharded_to_interleaved(by_grid, output_dtype=ttnn.bfloat8_b)
    assert (back.memory_config(), back.dtype) == (DRAM, ttnn.bfloat8_b)
    assert torch.equal(read(back), values)


@pytest.mark.parametrize(
    "source",
    [
        torch.arange(-6, 6).reshape(3, 4).int(),
        torch.tensor([2**32 - 1, 7]),
        torch.tensor([True, False]),
        torch.tensor(1.5),
        torch.ones(4, 6)[::2, 1::2],
        torch.ones(1, 1).expand(3, 50),
        torch.ones(2, 2, dtype=torch.float16, requires_grad=True),
        np.arange(6.0)[::-1],
    ],
)
def test_odd_sources_come_back(source):
    assert ttnn.to_torch(ttnn.from_torch(source)).tolist() == source.tolist()


def test_a_tensor_does_not_follow_its_source_or_its_reader(chip):
    source = torch.ones(32, 32, dtype=torch.bfloat16)
    x = put(chip, source)
    source.zero_()
    ttnn.to_torch(x).zero_()
    assert read(x).eq(1).all()


def test_the_pad_value_takes_part_in_a_block():
    x = ttnn.from_torch(torch.full((1, 3), 0.25), ttnn.bfloat16)
    assert read(ttnn.to_layout(x, TILE, ttnn.bfloat4_b)).eq(0.25).all()
    assert read(ttnn.to_layout(x, TILE, ttnn.bfloat4_b, pad_value=64)).eq(0).all()


def test_to_memory_config_ignores_the_dtype_with_a_warning(chip):
    x = put(chip, torch.randn(32, 32))
    with pytest.warns(ttnn.HazardWarning, match="ignores dtype=DataType.BFLOAT8_B.*use typecast"):
        assert ttnn.to_memory_config(x, x.memory_config(), ttnn.bfloat8_b).dtype == ttnn.bfloat16


@pytest.mark.parametrize(
    ("space", "name", "nearest"),
    [(ttnn, "matmull", "matmul"), (ttnn.experimental, "all_gather_sync", "experimental.all_gather_async")],
)
def test_a_missing_name_gives_the_nearest(space, name, nearest):
    assert not hasattr(space, name)
    with pytest.raises(NotImplementedError, match=f"{name} is not implemented.*ttnn.{nearest}$"):
        getattr(space, name)


def test_limits_come_before_allocation(chip):
    with pytest.raises(ttnn.Refusal, match="limit is 1,024"):
        ttnn.MeshShape(33, 32)
    with pytest.raises(ttnn.Refusal, match="past the limit"):
        ttnn.zeros([2**20, 2**20])
    with pytest.raises(ttnn.Refusal, match=r"Out of Memory: .* of DRAM"):
        ttnn.from_torch(torch.zeros(1).expand(2**16, 2**16), layout=TILE, device=chip)


def test_missing_methods_and_forms(chip):
    x = put(chip, torch.ones(32, 32))
    for mistake, message in [
        (lambda: x.is_alloced, "Tensor.is_alloced is not implemented.*Tensor.is_allocated"),
        (lambda: chip.num_devices, "MeshDevice.get_num_devices"),
    ]:
        with pytest.raises(NotImplementedError, match=message):
            mistake()
    with pytest.raises(TypeError, match=r"takes \(input_tensor, padding, value\) or \(input_tensor, output_padded_"):
        ttnn.pad(x, [(0, 1)])
    assert ttnn.MeshShape(s0=1, s1=2) == ttnn.MeshShape(shape=[1, 2])
    assert ttnn.MeshCoordinate(1, c1=2) == ttnn.MeshCoordinate(1, 2)
    assert read(x * np.float32(2)).eq(2).all()
