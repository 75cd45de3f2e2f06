"""MXFP4, in which gpt-oss's experts are stored: 32 floats of 4 bits, two to a byte, with one power of two."""

import torch

BLOCK = 32
LARGEST_SCALE = 252  # with which 6 is still finite. 255 stands for NaN
_MAGNITUDES = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0
_BIAS = 127


def decoded(blocks: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """From bytes [..., n, 16] and [..., n] to [..., 32 n] in bfloat16, which holds the values exactly."""
    values = torch.tensor([*_MAGNITUDES, *(-each for each in _MAGNITUDES)], dtype=torch.bfloat16, device=blocks.device)
    pairs = torch.cartesian_prod(values, values).flip(1)  # by byte, whose low half comes first
    factors = torch.exp2(scales.double() - _BIAS).bfloat16()
    return (pairs[blocks.int()].flatten(-2) * factors[..., None]).flatten(-2)
