"""The declared ops' examples as real calls, for the test of their ideals, the fuzzer and the random ops."""

import inspect
import re

import torch

import meshtwin as ttnn
from meshtwin.ops._define.declaration import DECLARED, Example, ItsMesh, Like, Semaphores

INTEGERS = ttnn.int32, ttnn.uint32, ttnn.uint16, ttnn.uint8
DEVICES = 4  # of the ring that examples are written for
# Their examples need chips of 7 x 10 cores, so they have tests of their own.
ON_LLAMAS_GRID = ["experimental.all_gather_concat", "experimental.llama_all_gather_matmul_async"]
ON_BLACKHOLE = ["situ_glu", "softcap"]  # Likewise, since Wormhole has no kernel for them.


def declarations(any_ring=False):
    """By name, without aliases. The order does not depend on that of the imports.

    Ops whose examples need another ring than the usual one come only with `any_ring`.
    """
    named = {name: each for name, each in DECLARED.items() if name.rpartition(".")[2] == each.function.__name__}
    usual = {name: each for name, each in sorted(named.items()) if name not in ON_LLAMAS_GRID + ON_BLACKHOLE}
    return {name: each for name, each in usual.items() if any_ring or each.devices is None}


def mapped(argument, kind, function):
    """An example, or any argument, with `function` of everything in it that is a `kind`."""
    if isinstance(argument, kind):
        return function(argument)
    if isinstance(argument, Example):
        return Example(*(mapped(each, kind, function) for each in argument))
    if isinstance(argument, dict):
        return {name: mapped(each, kind, function) for name, each in argument.items()}
    if type(argument) in (list, tuple):
        return type(argument)(mapped(each, kind, function) for each in argument)
    return argument


def found(argument, kind):
    everything = []
    mapped(argument, kind, everything.append)
    return everything


def instantiated(example, tensor, semaphores):
    """With `tensor(like)` for each Like, and the first of `semaphores` not yet taken for each Semaphores."""
    unused = iter(semaphores)

    def take(wanted):
        return next(unused) if wanted.size is None else [next(unused) for _ in range(wanted.size)]

    example = mapped(example, ItsMesh, lambda _: next(unused).mesh)
    return mapped(mapped(example, Like, tensor), Semaphores, take)


def resized(example, sizes):
    """With `sizes[n]` for each size n that it has: in shapes, and in the lists of integers, which may speak of them."""

    def resize(argument):
        if isinstance(argument, Like):
            return argument._replace(shape=[sizes.get(each, each) for each in argument.shape])
        return [sizes.get(each, each) if type(each) is int and each > 7 else again(each) for each in argument]

    def again(argument):
        return mapped(argument, (Like, list), resize)

    return again(example)


def sizes_in(example):
    """Those that may change. A 1 is there to broadcast."""
    return sorted({size for like in found(example, Like) for size in like.shape} - {1})


def random_values(like, devices):
    """Each device's part, stacked."""
    shape = devices, *like.shape
    if like.dtype in INTEGERS:
        return torch.randint(int(like.low), int(like.high), shape)
    return torch.empty(shape).uniform_(like.low, like.high)


def spread(mesh, stacked, dtype, layout, **options):
    """A tensor with one of the stacked parts on each device. Without `device=mesh`, it stays on the host."""
    joined, mapper = stacked.flatten(0, 1), ttnn.ShardTensorToMesh(mesh, 0)
    return ttnn.from_torch(joined, dtype, layout=layout, mesh_mapper=mapper, **options)


def destination_of(function):
    """The name of the parameter that takes it, if there is one."""
    if function in (ttnn.concat, ttnn.experimental.llama_rs_matmul):  # which refuse or ignore the parameter
        return None
    if function in (ttnn.experimental.all_gather_minimal_matmul_async, ttnn.experimental.matmul_reduce_scatter_async):
        return None  # whose buffer is not for the first result
    if function is ttnn.experimental.slice_write:  # whose destination is an operand
        return None
    pattern = r"(optional_)?output_tensors?|persistent_output_buffer"
    return next((name for name in inspect.signature(function).parameters if re.fullmatch(pattern, name)), None)
