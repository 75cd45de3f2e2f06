"""A stand-in for a GPU's memory, in which the kernels of `cpu` compute.

The interpreter keeps its arrays on the host, so it cannot show code that mistakes the one place for the other. Here
tensors say that they are on a GPU, and refuse what PyTorch refuses there: NumPy, and operands on two devices.
"""

import collections
import contextlib
from functools import partial
from unittest import mock

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from meshtwin import backends
from meshtwin.backends import cpu, selection

GPU, HOST = torch.device("cuda", 0), torch.device("cpu")
PROPERTIES = {torch.Tensor.device: GPU, torch.Tensor.is_cuda: True, torch.Tensor.is_cpu: False}
WAITS = {"tolist", "item", "__bool__", "__int__", "__float__", "__index__", "nonzero", "equal"}
KERNELS = "copy", "run", "matmul", "routed_matmul", "attend"  # those that a graph keeps, with `select`


def on_gpu(x):
    return isinstance(x, torch.Tensor) and x.layout is torch.strided and hasattr(x.untyped_storage(), "on_gpu")


def tensors_in(tree):
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]


def put_on_gpu(tree):
    for each in tensors_in(tree):
        each.untyped_storage().on_gpu = True
    return tree


def device_named(x):
    if isinstance(x, torch.Tensor):
        return GPU if on_gpu(x) else x.device
    if isinstance(x, str | torch.device):
        return GPU if torch.device(x).type == "cuda" else torch.device(x)
    return None


class Memory(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_function__(self, function, types, given=(), named=None):
        name, named = getattr(function, "__name__", ""), named or {}
        if name in ("__get__", "__set__"):
            is_place = name == "__get__" and function.__self__ in PROPERTIES and on_gpu(given[0])
            return PROPERTIES[function.__self__] if is_place else function(*given)
        if name in ("to", "cpu", "cuda"):
            return self.moved(given[0], *given[1:] if name == "to" else [name], **named)
        if (device := device_named(named.get("device"))) is not None:
            self.counts["uploads"] += device == GPU and name in ("tensor", "as_tensor")
            result = function(*given, **named | {"device": HOST if device == GPU else device})
            return put_on_gpu(result.clone() if name == "as_tensor" else result) if device == GPU else result
        operands = tensors_in((given, named))
        if not any(map(on_gpu, operands)) or name == "_has_compatible_shallow_copy_type":  # which Module.to asks
            return function(*given, **named)
        if name in ("numpy", "__array__"):
            raise AssertionError("NumPy cannot read a tensor on a GPU")
        self.counts["waits"] += name in WAITS
        if name in ("copy_", "__setitem__", "__getitem__"):
            return self.indexed_or_copied(function, given, named)
        if not all(on_gpu(each) or each.ndim == 0 for each in operands):
            raise AssertionError(f"{name} has tensors on the host and on a GPU")
        return put_on_gpu(function(*given, **named))

    def moved(self, x, *given, device=None, **named):
        source = device_named(x)
        target = device_named(given[0] if given else None) or device_named(device) or source
        if GPU not in (source, target) or target.type == "meta":
            return x.to(*given, **named, **{"device": device} if device else {})
        dtypes = [getattr(each, "dtype", each) for each in given if isinstance(each, torch.Tensor | torch.dtype)]
        result = x.to(named.get("dtype") or [*dtypes, x.dtype][0], copy=source != target or named.get("copy", False))
        self.counts["uploads" if target == GPU else "waits"] += source != target
        return put_on_gpu(result) if target == GPU else result

    def indexed_or_copied(self, function, given, named):
        """Values may cross either way, and indices may come from the host."""
        if function.__name__ != "copy_" and not on_gpu(given[0]) and any(map(on_gpu, tensors_in(given[1]))):
            raise AssertionError("a tensor on the host has indices on a GPU")
        result = function(*given, **named)
        self.counts["waits"] += not on_gpu(given[0])
        return put_on_gpu(result) if on_gpu(given[0]) else result


class Gpu:
    name, device, matmul_kernel = "cuda", GPU, None
    reads_transposed = is_asynchronous = True
    select = staticmethod(selection.select)

    def __init__(self):
        self.host = cpu.create()
        for name in (*KERNELS, "encode", "decode"):
            setattr(self, name, partial(self.launch, name))

    def empty(self, slots, geometry):
        return torch.full(geometry.shape(slots), 85, dtype=torch.uint8, device=GPU)

    def sequence(self):
        return Sequence(self)

    def launch(self, name, *given):
        """Tables of indices stay on the host, and are never bytes."""
        with torch._C.DisableTorchFunction():
            for each in tree_leaves(given):
                if each.dtype == np.uint8 if isinstance(each, np.ndarray) else torch.is_tensor(each) > on_gpu(each):
                    raise AssertionError(f"{name} is given an array on the host")
            if name in KERNELS:
                given = tree_map_only(torch.Tensor, torch.Tensor.numpy, given)
            getattr(self.host, name)(*given)


class Sequence:
    """It has only what a graph keeps."""

    def __init__(self, gpu):
        self.parts = [[]]
        for name in (*KERNELS, "select"):
            setattr(self, name, partial(self.keep, getattr(gpu, name)))

    def keep(self, kernel, *given):
        self.parts[-1].append(partial(kernel, *given))

    def add_stop(self, findings):
        self.parts.append([])
        return len(self.parts) - 2

    def play(self, first):
        for kernel in self.parts[first]:
            kernel()
        return first if first + 1 < len(self.parts) else None


@contextlib.contextmanager
def standing_in():
    """Inside, the `cuda` back end is this one. Gives the counts of uploads and waits."""
    gpu, load = Gpu(), backends.load
    with (
        mock.patch.object(backends, "load", lambda name: gpu if name == "cuda" else load(name)),
        mock.patch.object(torch.cuda, "synchronize", lambda device=None: memory.counts.update(["waits"])),
        Memory() as memory,
    ):
        yield memory.counts
