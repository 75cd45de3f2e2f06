"""max_pool2d, avg_pool2d and global_avg_pool2d."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from meshtwin.backends.formats import format_of
from meshtwin.ops._define.builder import Builder, call_of, configured, programmed
from meshtwin.ops._define.declaration import Example, Like, applied, example, keyword, op
from meshtwin.ops.data_movement.conversion import to_memory_config
from meshtwin.ops.data_movement.reshaping import reshape
from meshtwin.ops.pool import programs
from meshtwin.ops.pool.ideals import ideal_average, ideal_global_average, ideal_max
from meshtwin.ops.pool.rules import Placing, Pool, check_padding, overflow, placing, takes_strips, with_ceiling
from meshtwin.ops.reduction.programs import Summation
from meshtwin.ops.sliding_window.rules.tensors import check_image, check_l1_small, in_rows
from meshtwin.ops.sliding_window.rules.window import NO_MARGINS, Window, positive, window_of
from meshtwin.ops.sliding_window.steps import haloed, relocated
from meshtwin.programs.kernel import Kernel, pack
from meshtwin.programs.lowering import Write
from meshtwin.programs.values import Stored, Value
from meshtwin.runtime.calls import Buffers, Call
from meshtwin.runtime.facts import Facts
from meshtwin.runtime.guesses import Indices, LastBits
from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.operands import Operand
from meshtwin.runtime.tensor import Tensor, on_the_host
from meshtwin.spec import (
    DRAM_MEMORY_CONFIG,
    TILE_SIZE,
    DataType,
    Layout,
    MemoryConfig,
    Op2DSliceConfig,
    Refusal,
    TensorMemoryLayout,
    TensorSpec,
    Topic,
    WormholeComputeKernelConfig,
)
from meshtwin.spec.dtypes import BLOCK_FLOATS, INTEGERS

OPTIONS = (
    keyword("memory_config", MemoryConfig),
    keyword("dram_slice_config", Op2DSliceConfig),
    keyword("applied_shard_scheme", TensorMemoryLayout),
    keyword("deallocate_input", bool, False),
    keyword("reallocate_halo_output", bool, True),
    keyword("dtype", DataType, DataType.BFLOAT16),
    keyword("output_layout", Layout, Layout.ROW_MAJOR),
    keyword("config_tensor_in_dram", bool, False),
)
_DECLARED: dict[str, Any] = {"verified": "convolution, convolution_more", "options": OPTIONS, "stepwise": True}


def _example(*arguments: Any, **options: Any) -> Example:
    return example(
        Like((1, 1, 84, 40), low=-1, memory_config=DRAM_MEMORY_CONFIG),
        2,
        7,
        6,
        40,
        *arguments,
        config_tensor_in_dram=True,
        **options,
    )


@op(
    _example((3, 3), (2, 2), (1, 1), (1, 1), True),
    _example((2, 3), (1, 1), (0, 1, 1, 0), (2, 1), return_indices=True),
    ideal=ideal_max,
    returns=Any,
    **_DECLARED,
    guesses=["equal values in one window, with `return_indices`"],
)
def max_pool2d(
    input_tensor: Tensor,
    batch_size: int,
    input_h: int,
    input_w: int,
    channels: int,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool = False,
    *,
    return_indices: bool = False,
    **options: Any,
) -> Any:
    """The largest value of each window. The result is sharded in L1, unless an input in DRAM needs strips.

    Args:
        input_tensor: [N, H, W, C] or [1, 1, N * H * W, C]. The mesh needs an `l1_small_size`, unless
            `config_tensor_in_dram` is set.
        padding: (height, width), or (top, bottom, left, right).
        ceil_mode: Also takes a last window that is only partly on the image.
        return_indices: Gives a list of the values, and of their places in their own image.

    Returns:
        [1, 1, N * height * width, C], or after strips, [N, height, width, C].

    Example:
        >>> x = ttnn.from_torch(torch.arange(16.0).view(1, 4, 4, 1), ttnn.bfloat16, device=device)
        >>> y = ttnn.max_pool2d(x, 1, 4, 4, 1, (2, 2), (2, 2), (0, 0), (1, 1), config_tensor_in_dram=True)
        >>> ttnn.to_torch(y).flatten().tolist()
        [5.0, 7.0, 13.0, 15.0]
    """
    window = check_padding(window_of(batch_size, input_h, input_w, kernel_size, stride, padding, dilation))
    x, pool = _pool(input_tensor, with_ceiling(window) if ceil_mode else window, channels, False, options)
    return _slide(x, replace(pool, returns_indices=return_indices), None, options)


@op(
    _example((3, 3), (2, 2), (1, 1), True, False),
    _example((5, 4), (1, 2), (2, 0), divisor_override=16),
    _example((7, 6), (1, 1), (0, 0)),
    ideal=ideal_average,
    error=0.01,
    **_DECLARED,
    guesses=["the average of a whole image in float32"],
)
def avg_pool2d(
    input_tensor: Tensor,
    batch_size: int,
    input_h: int,
    input_w: int,
    channels: int,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    compute_kernel_config: WormholeComputeKernelConfig | None = None,
    **options: Any,
) -> Any:
    """The average of each window, with the arguments of `max_pool2d`. It is up to 0.8% low, unless its count is a power
    of two. That of a whole image is interleaved, and keeps the input's dtype."""
    given = check_padding(window_of(batch_size, input_h, input_w, kernel_size, stride, padding, (1, 1)))
    if divisor_override == 0:
        raise Refusal("divisor_override is 0; give another number, or leave it out")
    window, counted = with_ceiling(given) if ceil_mode else given, given.padding if count_include_pad else NO_MARGINS
    x, pool = _pool(input_tensor, window, channels, True, options)
    pool = replace(pool, counted=None if counted == window.padding else counted, divisor=divisor_override)
    is_whole = given.kernel == given.size and given.is_bare and options["applied_shard_scheme"] is None
    if is_whole and _sums_as_a_column(x._spec, given):
        return _whole_average(x, pool, compute_kernel_config, options["memory_config"])
    return _slide(x, pool, compute_kernel_config, options)


@op(
    example(Like((2, 7, 6, 40), low=-1, dtype=DataType.BFLOAT16)),
    ideal=ideal_global_average,
    verified="convolution",
    error=0.01,
    stepwise=True,
    guesses=["the average of a whole image in float32"],
)
def global_avg_pool2d(
    input_tensor: Tensor, *, memory_config: MemoryConfig | None = None, dtype: DataType | None = None
) -> Any:
    """The average of each image of [N, H, W, C], as [N, 1, 1, C] in tiles."""
    x, shape = input_tensor, tuple(input_tensor.shape)
    if len(shape) not in (2, 3, 4):
        raise Refusal(f"input_tensor is {list(shape)}; expected [N, H, W, C], [H, W, C] or [H, W]")
    batch, height, width, channels = (1, *shape, 1) if len(shape) == 2 else (1, *shape)[-4:]
    if x.is_sharded():
        x = to_memory_config(x, MemoryConfig(buffer_type=x.memory_config().buffer_type))
    options = {"memory_config": memory_config, "dtype": dtype or DataType.BFLOAT16, "output_layout": Layout.TILE}
    average = avg_pool2d(x, batch, height, width, channels, (height, width), (1, 1), (0, 0), **options)
    return reshape(average, (batch, 1, 1, channels))


def _mesh_of(x: Tensor) -> MeshDevice:
    if x.mesh is None:
        raise on_the_host("input_tensor")
    return x.mesh


def _pool(x: Tensor, window: Window, channels: int, is_average: bool, options: dict[str, Any]) -> tuple[Tensor, Pool]:
    """With the input as an image that has channels."""
    machine, (channels,), shape = _mesh_of(x).machine, positive(channels=channels), tuple(x.shape)
    if len(shape) != 4 and (window.batch, *window.size, channels) != (1, *shape, *[1] * (len(shape) == 2)):
        raise Refusal(
            f"input_tensor is {list(shape)}, but the arguments describe {[window.batch, *window.size, channels]}; "
            "give it 4 dims, or for one image, [H, W, C] or [H, W]"
        )
    x = reshape(x, (1, *shape, 1)) if len(shape) == 2 else x
    check_image(x._spec, window, channels)
    form = options["dtype"], options["output_layout"]
    return x, Pool(window, channels, is_average, *form, machine, options["config_tensor_in_dram"])


def _slide(x: Tensor, pool: Pool, compute: WormholeComputeKernelConfig | None, options: dict[str, Any]) -> Any:
    mesh, slices, memory = _mesh_of(x), options["dram_slice_config"], options["memory_config"]
    free_l1 = mesh.l1.capacity() - mesh.l1.used() if takes_strips(pool, x._spec, slices) else None
    placed = placing(pool, x._spec, options["applied_shard_scheme"], slices, free_l1)
    if not pool.tables_in_dram:
        check_l1_small(mesh.mesh_spec.has_l1_small, "config_tensor_in_dram")
    taken = [x if placed.image == x._spec else relocated(x, placed.image, mesh)]
    frees = options["deallocate_input"] and placed.image == x._spec
    fill = 0.0 if pool.is_average else -math.inf
    padded = haloed(taken, pool.window, placed.halo, fill, frees, options["reallocate_halo_output"])
    results = _reduced(padded, placed, compute)
    if memory is None or not placed.result.memory_config.is_sharded():
        return results
    return (
        [to_memory_config(each, memory) for each in results]
        if pool.returns_indices
        else to_memory_config(results, memory)
    )


@applied
def _reduced(x: Operand, placed: Placing, compute: WormholeComputeKernelConfig | None) -> Call:
    pool, window = placed.pool, placed.pool.window
    t = configured(Kernel(pool.machine.chip, pool.is_average and pool.is_large(placed.cores.across)), compute)
    t.recorded_on_wormhole(Topic.WINDOWS)
    specs = [placed.result, *[placed.result.replace(dtype=pool.index_dtype)] * pool.returns_indices]
    builder = Builder.of([x], *specs)
    image = builder.inputs[0].reshape((window.batch, *window.padded, x.shape[-1]))
    value = programs.average(t, image, pool) if pool.is_average else programs.largest(image, pool)
    writes = [Write(builder.results[0].reshape(value.shape), pack(value.padded(-1, 0), format_of(pool.dtype)))]
    if pool.returns_indices:
        t.guess(Indices("equal values in one window, with return_indices"))
        writes.append(
            Write(builder.results[1].reshape(value.shape), programs.index_of(value, image, pool).padded(-1, 0))
        )
    builder.run(*writes)
    name, buffers = (
        "avg_pool2d" if pool.is_average else "max_pool2d",
        Buffers(placed.buffer_bytes, partial(overflow, placed)),
    )
    return call_of(name, [x], specs, builder.launches, t=t, facts=Facts(placed.cores.grid.num_cores()), buffers=buffers)


def _sums_as_a_column(x: TensorSpec, window: Window) -> bool:
    """Whether TTNN takes the average of a whole image by its reduction."""
    has_whole_tiles = math.prod(window.size) % TILE_SIZE == 0
    is_supported = has_whole_tiles if x.dtype in BLOCK_FLOATS else x.dtype not in INTEGERS
    return is_supported and math.prod(x.padded_shape[:-1]) % window.batch == 0


@applied
def _whole_average(
    x: Operand, pool: Pool, compute: WormholeComputeKernelConfig | None, memory: MemoryConfig | None
) -> Call:
    machine, batch, pixels = pool.machine, pool.window.batch, math.prod(pool.window.size)
    t = configured(Kernel(machine.chip, True, machine.chip.accurate_fidelity), compute)
    dtype = in_rows(x.dtype) if pool.layout is Layout.ROW_MAJOR else x.dtype
    interleaved = MemoryConfig(buffer_type=(memory or x.memory_config).buffer_type)
    spec = TensorSpec((1, 1, batch, pool.channels), dtype, pool.layout, interleaved)
    if x.dtype is DataType.FLOAT32:
        t.guess(LastBits("the average of a whole image in float32"))
    by_rows = x.layout is Layout.ROW_MAJOR or pixels % TILE_SIZE != 0
    summation = Summation(t, x.format, machine.cores, fast=False, row_major=by_rows, is_mean=True)

    def average(image: Stored) -> Value:
        columns = image.reshape((batch, 1, pixels, image.shape[-1])).resized(pool.channels)
        sums = summation.over(columns, [2], float(np.float32(1) / np.float32(pool.divisor or pixels)))
        return sums.permute((1, 2, 0, 3))

    return programmed("avg_pool2d", [x], spec, average, None, t)
