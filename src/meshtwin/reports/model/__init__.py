"""Holds a port's ideals to the PyTorch modules that ran beside it."""
