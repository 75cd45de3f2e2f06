"""What the diffusion models' halves of a norm accept."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from meshtwin.ops.normalization.rules.checks import check_vector
from meshtwin.rules.operands import ANY_FLOAT, NO_BF4, PLAIN_FLOATS, Named, check_dtype, check_interleaved, check_tiles
from meshtwin.spec import TILE_SIZE, DataType, Layout, MemoryConfig, Refusal, TensorSpec

DIT_DTYPES, WAN_DTYPES = NO_BF4, (DataType.BFLOAT16,)


def result(
    x: Named, dtypes: Collection[DataType], dtype: DataType | None, asked: MemoryConfig | None, width: int = 0
) -> TensorSpec:
    """With the input's rows, and its width unless another is given."""
    check_tiles(x, "B, C, S, W", dtypes)
    check_interleaved(x)
    if dtype is not None and dtype not in ANY_FLOAT:
        raise Refusal(f"dtype is {dtype}; use a float type")
    if asked is not None and asked.is_sharded():
        raise Refusal(f"memory_config is {asked}; give an interleaved one, and shard the result afterwards")
    return TensorSpec((*x.shape[:-1], width or x.shape[-1]), dtype or x.dtype, Layout.TILE, asked or x.memory_config)


def check_stats(x: Named, stats: Named, dtypes: Collection[DataType], tiles_each: int) -> None:
    check_tiles(stats, "B, C, S, W", dtypes)
    *rows, width = stats.spec.padded_shape
    if tuple(rows) != x.spec.padded_shape[:-1] or width % (tiles_each * TILE_SIZE):
        raise Refusal(
            f"stats is {list(stats.shape)} and {x.name} is {list(x.shape)}; give each row {tiles_each * TILE_SIZE} "
            "columns from each chip, by gathering the first half's results along the last dim"
        )


def check_affine(x: Named, vectors: Sequence[Named]) -> None:
    if len(vectors) == 1:
        raise Refusal(f"only {vectors[0].name} is given; pass both weight and bias, or neither")
    for each in vectors:
        check_dtype(each, PLAIN_FLOATS)
        check_vector(each.name, each.spec, x.shape[-1])
        if len(each.shape) > 4 or (1, 1, 1, *each.shape)[-4:-2] not in ((1, 1), (1, x.shape[1])):
            raise Refusal(f"{each.name} is {list(each.shape)}; make it [1 or {x.shape[1]}, 1, {x.shape[-1]}]")


def head_width(x: Named, heads: int, weight: Named | None, rope: Sequence[Named]) -> int:
    """Of Wan's second half. `rope` has the matrix, cos and sin, or nothing."""
    check_tiles(x, "1, 1, S, W", WAN_DTYPES)
    width, rest = divmod(x.shape[3], heads)
    if rest or width % TILE_SIZE:
        raise Refusal(f"{x.name} is {list(x.shape)}, for {heads} heads; make each a multiple of {TILE_SIZE} wide")
    if weight is not None:
        check_tiles(weight, f"1, {x.shape[3]}", WAN_DTYPES)
    if len(rope) not in (0, 3):
        raise Refusal("transformation_mat, rope_cos and rope_sin go together; pass all three, or none")
    if rope:
        check_tiles(rope[0], f"1, 1, {TILE_SIZE}, {TILE_SIZE}", WAN_DTYPES)
    for table in rope[1:]:
        check_tiles(table, f"1, 1, S, {width}", PLAIN_FLOATS)
        if table.spec.padded_shape[2] != x.spec.padded_shape[2]:
            raise Refusal(f"{table.name} is {list(table.shape)}; give it the {x.shape[2]} rows of {x.name}")
    return width
