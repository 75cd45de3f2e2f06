"""`torch.set_flush_denormal(True)` changes no bits."""

import warnings

import pytest
import torch

import meshtwin as ttnn
from helpers import TILE, compute
from meshtwin.runtime import prepared

WIDE = compute("HiFi4", wide=True)
CALLS = [
    *(getattr(ttnn, name) for name in ["exp", "expm1", "exp2", "mish", "tanh", "sqrt", "log", "square", "reciprocal"]),
    *(lambda x, op=op: op(x, x) for op in [ttnn.add, ttnn.mul, ttnn.divide, ttnn.gt]),
    *(lambda x, op=op: op(x, 1e-39) for op in [ttnn.add, ttnn.maximum, ttnn.gt]),
    lambda x: ttnn.mul(x, 0.999),
    lambda x: ttnn.typecast(x, ttnn.bfloat8_b),
    lambda x: ttnn.sum(x, -1),
    lambda x: ttnn.cumsum(x, -1),
    lambda x: ttnn.matmul(x, ttnn.full_like(x, 0.3), compute_kernel_config=WIDE),
    lambda x: ttnn.full_like(x, 1e-39),
    lambda x: ttnn.full([2, 2], 1e-39, x.dtype, device=x.device()),
    lambda x: ttnn.Tensor([1e-39, 0], [2], x.dtype, ttnn.ROW_MAJOR_LAYOUT),
    lambda x: ttnn.Tensor(x.to_list()[20], [64], x.dtype, ttnn.ROW_MAJOR_LAYOUT),
    lambda x: x,
]


def bits_of_all(chip, values):
    """No call is remembered, so that every constant and table is worked out again."""
    prepared._kept.clear()
    operands = [ttnn.from_torch(values, x, layout=TILE, device=chip) for x in (ttnn.float32, ttnn.bfloat16)]
    return [ttnn.to_torch(call(x)).view(torch.int16) for x in operands for call in CALLS]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_no_bits_change(chip, backend):
    warnings.simplefilter("ignore", ttnn.UnverifiedWarning)
    values = torch.randn(64, 64) * 2.0 ** torch.randint(-140, -100, (64, 64)).double()
    values[:8] = torch.randn(8, 64) * 2.0**-63
    values[8:12] = torch.rand(4, 64) * -8 - 82
    with ttnn.backend(backend):
        usual = bits_of_all(chip, values)
        if not torch.set_flush_denormal(True):
            pytest.skip("this processor cannot flush denormals")
        try:
            flushed = bits_of_all(chip, values)
            assert torch.tensor(1e-30) * 1e-10 == 0, "the user's setting is gone"
        finally:
            torch.set_flush_denormal(False)
    assert [n for n, pair in enumerate(zip(usual, flushed, strict=True)) if not torch.equal(*pair)] == []
