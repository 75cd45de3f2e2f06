import pytest
import torch

import meshtwin as ttnn
from helpers import put, read, small_integers


def gated(chip, rows, gate_rows):
    """The result, and its product, residual and gate."""
    shapes = (2, rows, 8), (8, 40), (2, rows, 40), (2, rows, 40) if gate_rows > 1 else (1, 40), (1, 40)
    a, b, residual, gate, bias = values = [small_integers(*shape, largest=2) for shape in shapes]
    tensors = [put(chip, each) for each in values]
    out = ttnn.experimental.dit_minimal_matmul_addcmul_fused(*tensors[:2], 0.5, *tensors[2:])
    return read(out), a @ b + bias, residual, gate


@pytest.mark.parametrize("gate_rows", [1, 40])
def test_it_is_addcmul_of_a_linear_layer(chip, gate_rows):
    out, product, residual, gate = gated(chip, 40, gate_rows)
    assert torch.equal(out, torch.addcmul(residual, product, gate, value=0.5))


def test_a_gate_of_one_tile_gives_only_its_first_row(chip):
    with pytest.warns(ttnn.HazardWarning, match="first row gates them all"):
        out, product, residual, gate = gated(chip, 20, 20)
    assert torch.equal(out, torch.addcmul(residual, product, gate[0, 0], value=0.5))
