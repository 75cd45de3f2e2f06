"""A stand-in for the GPU's driver. It counts launches, uploads and waits, and captures and replays graphs."""

import collections
import contextlib
import gc
from functools import partial
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

WAITS = {"cpu", "tolist", "numpy", "item", "__bool__", "__int__", "__float__", "__index__", "nonzero"}


class Graph:
    def __init__(self, driver):
        self.driver, self.launches, self.pool = driver, [], []

    def replay(self):
        self.driver.counts["graphs"] += 1
        self.driver.counts["in graphs"] += len(self.launches)
        with self.driver.unwatched():
            for launch in self.launches:
                launch()


class Driver:
    """Without `computes`, no kernel runs, and new arrays hold zeros."""

    def __init__(self, gpu, computes):
        self.gpu, self.computes, self.counts = gpu, computes, collections.Counter()
        self.capturing, self.is_watching = None, True

    @contextlib.contextmanager
    def installed(self):
        gpu, runner = self.gpu, self.gpu.products.runner
        own = {"launch": partial(self.launch, gpu.launch), "upload": partial(self.upload, gpu.upload)}
        with (
            mock.patch.multiple(gpu, **own, _allocate=self.allocate, is_asynchronous=True),
            mock.patch.object(runner, "launch", partial(self.launch_with_struct, runner.launch)),
            mock.patch.multiple(torch.cuda, CUDAGraph=partial(Graph, self), graph=self.capture),
            Waits(self),
            PyTorchKernels(self),
        ):
            yield self

    @contextlib.contextmanager
    def unwatched(self):
        before, self.is_watching = self.is_watching, False
        try:
            yield
        finally:
            self.is_watching = before

    @contextlib.contextmanager
    def capture(self, graph, **options):
        assert not gc.isenabled(), "the collector could free an old graph, which spoils a capture"
        self.capturing = graph
        try:
            yield
        finally:
            self.capturing = None

    def counted(self, action):
        self.counts.clear()
        action()
        return dict(self.counts)

    def outside_graphs(self, what):
        assert self.capturing is None, f"a capture cannot hold {what}"
        self.counts[what] += 1

    def launch(self, real, *given, **named):
        work = partial(real, *given, **named) if self.computes else lambda: None
        if self.capturing is not None:
            return self.capturing.launches.append(work)
        self.counts["launches"] += 1
        with self.unwatched():
            return work()

    def launch_with_struct(self, real, kernel, blocks, problem):
        self.launch(real, kernel, blocks, type(problem).from_buffer_copy(problem))

    def upload(self, real, values):
        self.outside_graphs("uploads")
        with self.unwatched():
            return real(values)

    def allocate(self, shape, dtype):
        with self.unwatched():
            array = torch.full(shape, 85 * self.computes, dtype=dtype)
        if self.capturing is not None:
            self.capturing.pool.append(array)
        return array


class Waits(TorchFunctionMode):
    def __init__(self, driver):
        super().__init__()
        self.driver = driver

    def __torch_function__(self, function, types, given=(), named=None):
        if self.driver.is_watching and function.__name__ in WAITS:
            self.driver.outside_graphs("waits")
        return function(*given, **named or {})


class PyTorchKernels(TorchDispatchMode):
    def __init__(self, driver):
        super().__init__()
        self.driver = driver

    def __torch_dispatch__(self, function, types, given=(), named=None):
        work = partial(function, *given, **named or {})
        result = work()
        if self.driver.is_watching and not function.is_view and isinstance(result, torch.Tensor):
            if self.driver.capturing is None:
                self.driver.counts["launches"] += 1
            else:
                self.driver.launch(lambda: result.copy_(work()))
        return result
