"""The specs of the images that a window slides over."""

from __future__ import annotations

import math
from functools import lru_cache

from meshtwin.ops.sliding_window.rules.cores import Cores, fill
from meshtwin.ops.sliding_window.rules.window import Window
from meshtwin.spec import DataType, Layout, MemoryConfig, Refusal, TensorSpec
from meshtwin.spec.dtypes import BLOCK_FLOATS


def check_l1_small(has_l1_small: bool, option: str = "") -> None:
    if not has_l1_small:
        raise Refusal(
            "Out of Memory: a sliding window keeps its index tables in L1_SMALL, and the mesh has none. Open it "
            f"with an l1_small_size such as 32768{f', or set {option}' if option else ''}"
        )


def rows_of(spec: TensorSpec) -> int:
    return math.prod(spec.shape[:-1])


def check_image(spec: TensorSpec, window: Window, channels: int, exactly: bool = False) -> None:
    """Unless `exactly`, the tensor may have further pixels and channels."""
    have, need = (rows_of(spec), (1, *spec.shape)[-1]), (window.input_pixels, channels)
    if have[0] < need[0] or have[1] < need[1] or (exactly and have != need):
        raise Refusal(
            f"input_tensor is {list(spec.shape)}, but the arguments describe {[window.batch, *window.size, channels]}; "
            "give the image as [N, H, W, C] or [1, 1, N * H * W, C], with its own sizes"
        )


def in_shards(spec: TensorSpec, memory: MemoryConfig) -> TensorSpec:
    """Rows take the whole width of their shards."""
    spec = spec.replace(memory_config=memory)
    if spec.layout is Layout.TILE or memory.shard_spec is None:
        return spec
    return spec.padded_to((*spec.padded_shape[:-1], fill(spec.shape[-1], memory.shard_spec.shape[1])))


@lru_cache(maxsize=4096)
def flat(spec: TensorSpec) -> TensorSpec:
    return spec.replace(shape=(1, 1, rows_of(spec), spec.shape[-1]))


def in_rows(dtype: DataType) -> DataType:
    return DataType.BFLOAT16 if dtype in BLOCK_FLOATS else dtype


def halo_spec(image: TensorSpec, window: Window, outputs_per_core: int | None) -> TensorSpec:
    """Each core has all that its outputs read, so the shards overlap. Without a count, it lies in DRAM."""
    spec = TensorSpec((window.batch, *window.padded, image.shape[-1]), in_rows(image.dtype), Layout.ROW_MAJOR)
    if outputs_per_core is None or (shards := image.memory_config.shard_spec) is None:
        return spec
    cores, rows, columns = Cores.of(image.memory_config), window.halo_pixels(outputs_per_core), shards.shape[1]
    spec = spec.replace(memory_config=cores.holding(rows, columns))
    return spec.padded_to((1, 1, cores.down * rows, cores.across * columns))
