"""TTNN's functions that the host carries out: devices, uploads, downloads, files, traces and Tensor's methods."""
