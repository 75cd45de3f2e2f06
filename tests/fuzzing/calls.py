"""Random calls of the public API: of a declared op from its examples, and of any other function from a recipe."""

import contextlib
import enum
import inspect
import math
import random
from functools import partial

import numpy as np
import torch

import meshtwin as ttnn
from examples import DEVICES, INTEGERS, declarations, found, instantiated, mapped, random_values, resized, sizes_in
from fuzzing.makers import FLOATS, SIZES, pick, sometimes
from meshtwin.ops._define.declaration import Like

JUNK = [None, -1, 0, 1, 5, 2**31, 2**70, -(2**70), 0.5, math.nan, math.inf, True, "", "x", b"x"]
JUNK += [[], [None], [-1], [[1]], (2**40, 2**40), {}, object(), ..., slice(None), np.int64(2), np.zeros(2)]
JUNK += [ttnn.Layout.INVALID, ttnn.DataType.INVALID, ttnn.DataType.FP8_E4M3]
JUNK += [torch.zeros(2), torch.zeros(2, dtype=torch.complex64), torch.zeros(2, device="meta")]


def recipes(make):
    """For each function, what makes its positional and named arguments."""
    declared = {each.function: partial(_varied, make, each.examples) for each in declarations().values()}
    return declared | _undeclared(make) | {ttnn.matmul_output_spec: declared[ttnn.matmul]}


def _varied(make, examples):
    """One of the examples, with other sizes, ranks, numbers, dtypes, layouts and memory."""
    example, usual = pick(examples), pick(FLOATS)
    is_sharded = any(like.memory_config for like in found(example, Like))
    if not make.keeps_sizes and random.random() < (0.2 if is_sharded else 0.8):
        example = resized(example, _other_sizes(example, make.mesh.get_num_devices()))
    if not make.keeps_sizes and random.random() < 0.3:
        dropped, added = pick([(1, []), (2, []), (9, []), (0, [1]), (0, [2]), (0, [1, 3])])
        example = mapped(example, Like, lambda like: like._replace(shape=[*added, *like.shape[dropped:]]))
    example = mapped(example, float, lambda number: make.number() if random.random() < 0.3 else number)
    example = mapped(example, int, lambda number: number + pick([-1, 1]) if random.random() < 0.05 else number)

    def tensor(like):
        if not make.keeps_sizes and random.random() < 0.08:
            return make.operand()
        if not make.keeps_sizes and random.random() < 0.1:
            return make.fresh([pick([size, size, size, 1]) for size in like.shape])
        dtype, layout = like.dtype or usual, like.layout
        if dtype in (ttnn.bfloat8_b, ttnn.bfloat4_b):
            layout = ttnn.TILE_LAYOUT
        elif random.random() < 0.1:
            layout = make.layout()
        if dtype not in INTEGERS and random.random() < 0.5:
            return make.fresh(like.shape, dtype, layout)
        return make.fresh(like.shape, dtype, layout, lambda shape: random_values(like._replace(shape=shape), 1)[0])

    def placed(like):
        x = tensor(like)
        with contextlib.suppress(ttnn.Refusal):
            return ttnn.to_memory_config(x, like.memory_config) if like.memory_config else x
        return x

    given, named = instantiated(example, placed, make.semaphores)
    make.last = pick(found([given, named], ttnn.Tensor)[:1] * 3 + [make.last])
    return list(given), named


def _other_sizes(example, devices):
    """Equal sizes stay equal, and products of two, or of one and the device count, stay so."""
    sizes = {}
    for size in sizes_in(example):
        if size % DEVICES == 0 and size // DEVICES in sizes:
            sizes[size] = sizes[size // DEVICES] * devices
        else:
            sizes[size] = 0 if random.random() < 0.02 else pick([1, 2, 4]) if size < 8 else pick([*SIZES, size])
    return {a * b: sizes[a] * sizes[b] for a in sizes for b in sizes} | sizes


def _undeclared(make):
    def plain(*makers):
        return lambda: ([each() for each in makers], {})

    def file():
        return make.folder / pick("ab")

    def index():
        entries = [0, -1, 40, ..., slice(1, None), slice(None, None, 2), slice(3, 1)]
        return tuple(pick(entries) for _ in range(pick([1, 2])))

    x, shape, device = make.operand, make.shape, make.device
    return {
        **dict.fromkeys([ttnn.from_torch, ttnn.as_tensor], plain(make.values)),
        **dict.fromkeys([ttnn.to_torch, ttnn.from_device, ttnn.get_device_tensors, ttnn.deallocate], plain(x)),
        **dict.fromkeys([ttnn.zeros, ttnn.ones], plain(shape)),
        **dict.fromkeys([ttnn.empty, ttnn.allocate_tensor_on_device], plain(shape, make.dtype, make.layout, device)),
        ttnn.full: plain(shape, make.number),
        ttnn.to_device: plain(lambda: pick(make.pool or [make.last]), device),
        ttnn.copy_host_to_device_tensor: plain(lambda: ttnn.from_device(make.again()), lambda: make.last),
        ttnn.Tensor.__getitem__: plain(x, index),
        ttnn.dump_tensor: plain(file, x),
        ttnn.load_tensor: plain(file),
        ttnn.synchronize_device: plain(device),
        ttnn.open_mesh_device: plain(lambda: ttnn.MeshShape(2, 2)),
        ttnn.create_global_semaphore: plain(device, lambda: make.semaphores[0].cores, lambda: 0),
        ttnn.create_sharded_memory_config: plain(shape, make.core_grid, lambda: pick([*ttnn.ShardStrategy])),
        ttnn.ShardTensor2dMesh: plain(device, lambda: make.mesh.shape, lambda: (make.dim(), None)),
        ttnn.TensorSpec: plain(shape, make.dtype, make.layout),
    }


def embellished(make, function, given, named):
    """With some arguments added or made anew, and three times in ten, one that is junk."""
    parameters = inspect.signature(function).parameters.values()
    own = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    positional = [each for each in own if each.kind is not each.KEYWORD_ONLY][: len(given)]
    places = {each: at for at, each in enumerate(each.name for each in positional)}
    for each in own:
        share = 0.7 if each.name in ("device", "mesh_composer") else min(0.2, 2 / len(own))
        if (maker := _maker(make, each)) and (value := sometimes(maker, share)) is not None:
            (given if each.name in places else named)[places.get(each.name, each.name)] = value
    if random.random() < 0.3:
        junk = pick([*JUNK, *make.dead, make.closed, make.last, make.dtype()])
        place = pick([*range(len(given)), *(each.name for each in own if each.name not in places)])
        if isinstance(junk, str) and junk and function in (ttnn.dump_tensor, ttnn.as_tensor):
            junk = str(make.folder / junk)
        (given if isinstance(place, int) else named)[place] = junk
    return given, named


def _maker(make, parameter):
    """By its name, or else by the type of its default."""
    kind = type(parameter.default)
    if callable(getattr(make, parameter.name, None)):
        return getattr(make, parameter.name)
    if issubclass(kind, enum.Enum):
        return lambda: pick([*kind])
    return {bool: lambda: not parameter.default, float: make.number, int: lambda: pick([0, 1, 2, -2, 40])}.get(kind)
