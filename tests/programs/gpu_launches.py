"""Launches a kernel twice on the second GPU, and once with no blocks, for a stand-in of the driver to print."""

from types import SimpleNamespace
from unittest import mock

import torch

from meshtwin.backends.cuda.compilers import Kernel
from meshtwin.backends.cuda.problem import Array, Problem
from meshtwin.backends.cuda.runners import Driver

with mock.patch.multiple(
    torch.cuda,
    get_device_properties=lambda _: SimpleNamespace(multi_processor_count=132, major=9, minor=0),
    current_stream=lambda _: SimpleNamespace(cuda_stream=55),
):
    driver = Driver(torch.device("cuda", 1))
    kernel = Kernel.of("fragments", A_FORMAT=1, A_HAS_LOW=0, ROW_TILES=1, TEAM=4)
    for blocks in (3, 5, 0):
        driver.launch(kernel, blocks, Problem(Array(1000 + blocks)))
