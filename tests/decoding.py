"""Operands of a decode step."""

import torch

import meshtwin as ttnn
from helpers import ROW_MAJOR, put


def on_cores(cores, width):
    """A tile row on each of these cores, in this order."""
    grid = ttnn.CoreRangeSet([ttnn.CoreRange(each, each) for each in cores])
    shards = ttnn.ShardSpec(grid, [32, width], ttnn.ShardOrientation.ROW_MAJOR)
    return ttnn.MemoryConfig(ttnn.TensorMemoryLayout.HEIGHT_SHARDED, ttnn.BufferType.L1, shards)


def per_user(mesh, values, dtype=ttnn.bfloat16, row=0, dim=None):
    return put(mesh, values, dtype, on_cores([(user, row) for user in range(values.shape[1])], values.shape[-1]), dim)


def indices(mesh, values, dtype=ttnn.int32, dim=None):
    return put(mesh, torch.tensor(values), dtype, dim=dim, layout=ROW_MAJOR)


def refill(tensor, values):
    ttnn.copy_host_to_device_tensor(
        ttnn.from_torch(torch.as_tensor(values), tensor.dtype, layout=tensor.layout), tensor
    )


def any_bits(*shape):
    """bfloat16 values of every kind, among them NaN and denormals."""
    exponents = torch.tensor([0, 1, 7, 8, 9, 100, 126, 127, 127, 128, 254, 255])[torch.randint(12, shape)]
    bits = torch.randint(2, shape) << 15 | exponents << 7 | torch.randint(128, shape)
    return bits.to(torch.int16).view(torch.bfloat16).float()


def same_values(one, other):
    return one.shape == other.shape and bool(((one == other) | (one.isnan() & other.isnan())).all())
