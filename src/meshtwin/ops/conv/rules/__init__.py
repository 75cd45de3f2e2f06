"""What TTNN decides about a convolution, as pure functions."""
