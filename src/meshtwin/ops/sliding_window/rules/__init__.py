"""Windows, their cores, their tensors and their strips, as pure functions."""
