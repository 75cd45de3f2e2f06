"""The L1 that a convolution takes on each core, and the scheme that TTNN chooses by its estimate of that."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from meshtwin.ops.conv.rules.blocking import Blocking, alignment, input_cores
from meshtwin.ops.conv.rules.problem import Problem
from meshtwin.ops.sliding_window.rules.cores import SCHEMES, Cores, fill
from meshtwin.ops.sliding_window.rules.window import NO_MARGINS
from meshtwin.rules.memory import BLOCK, HEIGHT, WIDTH, room_for_buffers
from meshtwin.spec import TILE_SIZE, DataType, Layout, Refusal, TensorMemoryLayout
from meshtwin.spec.dtypes import TILE_BYTES, ceil_div, tiles, whole_tiles

_SCRATCH = 64
_TABLE_PER_TILE = 64  # bytes of the index table for 32 output pixels, as TTNN estimates them


def _input_tile(problem: Problem) -> int:
    return TILE_BYTES[DataType.FLOAT32 if problem.input_dtype is DataType.FLOAT32 else DataType.BFLOAT16]


def partial_dtype(problem: Problem, in_l1: bool) -> DataType:
    return (DataType.FLOAT32 if problem.compute.fp32_dest_acc_en else DataType.BFLOAT16) if in_l1 else problem.dtype


def circular_buffers(blocking: Blocking, estimated_blocks: int | None = None) -> dict[str, int]:
    """In bytes, by what they hold. TTNN's estimate has its own count of blocks."""
    problem, scheme, config = blocking.problem, blocking.cores.scheme, blocking.problem.config
    height, width, columns = blocking.block_height, blocking.block_width, blocking.width
    if height > blocking.height:
        raise Refusal(
            f"act_block_h_override is {config.act_block_h_override}, but there are only "
            f"{problem.window.output_pixels} output pixels; leave it out, or set shard_layout"
        )
    has_several_blocks = blocking.height // height > 1
    if scheme is HEIGHT and has_several_blocks and not config.enable_activation_reuse:
        copies = blocking.blocks
    else:
        copies = 1 + config.enable_weights_double_buffer
    if blocking.is_depthwise:
        depth = height * problem.window.taps // blocking.blocks
        partials = height * width * TILE_BYTES[problem.dtype] * (has_several_blocks and blocking.blocks > 1)
    else:
        blocks = blocking.blocks * (blocking.result_cores.across if scheme is BLOCK else 1)
        dtype = partial_dtype(problem, blocking.accumulates_in_l1(estimated_blocks or blocks))
        in_result = dtype is problem.dtype and config.output_layout is Layout.TILE
        depth, partials = width, 0 if in_result else height * columns * TILE_BYTES[dtype]
    return {
        "weights": depth * columns * copies * TILE_BYTES[problem.weights_dtype],
        "activations": _activations(blocking, is_estimate=estimated_blocks is not None),
        "partial sums": partials,
        "bias": columns * TILE_BYTES[problem.weights_dtype] * problem.has_bias,
        "index table": table_bytes(blocking) if config.config_tensors_in_dram and estimated_blocks is None else 0,
        "scratch": _SCRATCH,
    }


def table_bytes(blocking: Blocking) -> int:
    """The longest of the cores' index tables: a word for each block, and one for each run of evenly spaced windows."""
    window, size = blocking.problem.window, blocking.height * TILE_SIZE
    pixels = np.arange(window.output_pixels)
    starts_block = pixels % (blocking.block_height * TILE_SIZE) == 0
    starts_run = starts_block | (np.diff(window.corner(pixels), prepend=0) != window.stride[1])
    return 4 * int(np.add.reduceat(starts_run + starts_block.astype(int), pixels[::size]).max())


def check_table(blocking: Blocking) -> None:
    if (size := table_bytes(blocking)) > (most := blocking.height * _TABLE_PER_TILE):
        raise Refusal(
            f"output rows of {blocking.problem.window.output[1]} pixels need an index table of {size} bytes on a core, "
            f"and TTNN allows {most}; pad the image's width, or swap it with the height"
        )


def _activations(blocking: Blocking, is_estimate: bool) -> int:
    problem, scheme, block = blocking.problem, blocking.cores.scheme, blocking.block_height * blocking.block_width
    given, packed, copies = _input_tile(problem), TILE_BYTES[problem.dtype], 1 + problem.config.enable_act_double_buffer
    if scheme is HEIGHT:
        reuses = problem.config.enable_activation_reuse and blocking.block_height > 1
        return (_reused_tiles(blocking) if reuses else block * copies) * given + block * packed
    is_alone = not is_estimate and blocking.cores.across == blocking.result_cores.across == 1
    if scheme is WIDTH:
        return block * packed * (1 if is_alone else copies + 1) + 2 * blocking.block_width * given
    if given == packed:
        return block * packed * (copies + 1)
    return block * (packed * (1 if is_alone else copies + 1) + copies * given)


def _reused_tiles(blocking: Blocking) -> int:
    """Two readers each keep the windows of one line of the image, and room to slide them down."""
    (rows, columns), line = blocking.problem.window.kernel, blocking.problem.window.output[1]
    step = blocking.channels * columns * (1 + -line % TILE_SIZE * rows)
    halves = blocking.block_height // 2, ceil_div(blocking.block_height, 2)
    slack = sum(ceil_div(ceil_div(each, tiles(line)) * step, TILE_SIZE**2) for each in halves)
    return 2 * tiles(line) * blocking.block_width + slack


def overflow(blocking: Blocking, lowest_tensor: int) -> Refusal:
    sizes = circular_buffers(blocking)
    each = ", ".join(f"{name} {size:,}" for name, size in sizes.items() if size)
    return Refusal(
        f"the convolution's circular buffers need {sum(sizes.values()):,} bytes of L1 on each core ({each}), but "
        f"{room_for_buffers(blocking.problem.machine.chip, lowest_tensor)}. It is {blocking}. Set a smaller "
        "act_block_h_override or another shard_layout, or keep the input in DRAM, where it is taken in strips"
    )


class Usage(NamedTuple):
    """TTNN's estimate, in bytes on each core."""

    cores: int
    image: int
    halo: int
    work: int  # circular buffers and the result

    @property
    def total(self) -> int:
        return self.halo + self.work

    @property
    def peak(self) -> int:
        return self.halo + max(self.image, self.work)


def estimate(problem: Problem, cores: Cores, layout: Layout, shard_channels: int | None = None) -> Usage:
    blocking = Blocking(problem, cores, alignment(problem, cores.scheme, layout))
    window, value_bytes = problem.window, _input_tile(problem) // TILE_SIZE**2
    check_reuse(blocking)
    blocks = fill(problem.channels, blocking.unit) * window.taps // TILE_SIZE // blocking.block_width
    blocks *= tiles(problem.filters) // blocking.width if cores.scheme is BLOCK else 1
    work = sum(circular_buffers(blocking, max(blocks, 1)).values())
    work += blocking.height * _TABLE_PER_TILE * problem.config.config_tensors_in_dram
    work += blocking.height * blocking.width * TILE_BYTES[problem.dtype]
    pixel = (shard_channels or blocking.channels) * value_bytes
    image = whole_tiles(ceil_div(window.input_pixels, cores.down)) * pixel
    return Usage(
        max(cores.grid.num_cores(), blocking.result_cores.grid.num_cores()),
        image // 2 if problem.input_dtype is DataType.BFLOAT8_B else image,
        window.halo_pixels(blocking.height * TILE_SIZE) * pixel,
        work,
    )


def check_reuse(blocking: Blocking) -> None:
    line = tiles(blocking.problem.window.output[1])
    reuses = blocking.problem.config.enable_activation_reuse and blocking.cores.scheme is HEIGHT
    if reuses and blocking.block_height <= line:
        raise Refusal(
            f"enable_activation_reuse needs blocks of more tiles than the {line} of one output row, and these have "
            f"{blocking.block_height}; leave it out, or raise act_block_h_override"
        )


def automatic_scheme(problem: Problem, layout: Layout) -> TensorMemoryLayout:
    """The one with the smallest estimate."""
    if problem.is_transposed:
        problem = replace(
            problem, window=replace(problem.window, size=problem.window.padded, padding=NO_MARGINS, spacing=(1, 1))
        )
    schemes = (HEIGHT,) if problem.is_depthwise_line else SCHEMES
    usage = {x: estimate(problem, input_cores(problem, x, alignment(problem, x, layout)), layout) for x in schemes}
    if BLOCK in usage and usage[BLOCK].cores < problem.machine.grid.x:
        del usage[BLOCK]
    if problem.is_matmul:
        usage.pop(WIDTH, None)
    return min(usage, key=lambda scheme: usage[scheme].total)
