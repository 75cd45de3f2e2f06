"""The masks of the softmaxes that work in place, and the general kernels for long dims."""

import ttnn

from cases.builders import BF8, BF16, DRAM, F32, ROW_MAJOR, TILE, compute, sharded
from cases.field_second import case_maker, put

MESH, FABRIC, VALUES = (1, 1), None, True
SCALE = 0.30000001192092896  # exactly a float32
HW_DIMS, IN_PLACE = "scale_causal_mask_hw_dims_softmax_in_place", "scale_mask_softmax_in_place"


def masked(mesh, draw, name, shape, mask, grid, *, dtype=BF16, mask_form=(BF16, TILE, DRAM), scale=SCALE, spread=3,
           orientation="ROW_MAJOR", **options):
    """In height shards on a grid, if there is one."""
    memory = DRAM
    if grid:
        rows = shape[0] * shape[1] * shape[2] // (grid[0] * grid[1])
        memory = sharded("HEIGHT", grid, (rows, shape[3]), orientation)
        options["program_config"] = ttnn.SoftmaxShardedMultiCoreProgramConfig(
            compute_with_storage_grid_size=grid, subblock_w=1, block_h=rows // 32, block_w=shape[3] // 32)
    x = put(mesh, spread * draw("x", shape), dtype, memory=memory)
    hidden = put(mesh, 2 * draw("mask", mask), *mask_form[:2], mask_form[2] or memory)
    return {"out": getattr(ttnn, name)(x, scale, hidden, **options)}


def along(mesh, draw, shape, dim, dtype=BF16, **options):
    return {"out": ttnn.softmax(put(mesh, draw("x", shape), dtype), dim, **options)}


def cases(seed):
    case = case_maker(f"softmax_masks/{seed}")
    shape, table, wide = [1, 3, 64, 64], [1, 1, 64, 64], compute("HiFi4", True, approx=True)
    yield "hw-dims", case(masked, HW_DIMS, shape, table, (2, 1))
    yield "hw-dims-of-a-longer-mask", case(masked, HW_DIMS, [1, 1, 128, 32], [1, 1, 96, 32], (2, 2), dtype=BF8)
    yield "hw-dims-stable-wide", case(
        masked, HW_DIMS, [2, 1, 32, 64], [1, 1, 32, 64], (1, 2), mask_form=(BF8, TILE, DRAM), numeric_stable=True,
        compute_kernel_config=wide)
    yield "refuse-hw-dims-interleaved", case(masked, HW_DIMS, shape, table, None)
    yield "refuse-hw-dims-by-columns", case(masked, HW_DIMS, shape, table, (2, 1), orientation="COL_MAJOR")
    yield "refuse-hw-dims-without-scale", case(masked, HW_DIMS, shape, table, (2, 1), scale=None)
    yield "refuse-hw-dims-inexact-scale", case(masked, HW_DIMS, shape, table, (2, 1), scale=0.3)
    yield "refuse-hw-dims-mask-for-each-head", case(masked, HW_DIMS, shape, shape, (2, 1))

    shape, rows = [2, 2, 32, 64], (BF16, ROW_MAJOR, DRAM)
    yield "sharded", case(masked, IN_PLACE, shape, [2, 1, 1, 64], (2, 2))
    yield "sharded-causal", case(masked, IN_PLACE, shape, [2, 1, 32, 64], (2, 1), is_causal_mask=True)
    yield "sharded-mask", case(masked, IN_PLACE, shape, shape, (2, 1), mask_form=(BF16, TILE, None), is_causal_mask=True)
    yield "sharded-row-major-mask", case(masked, IN_PLACE, shape, [2, 1, 2, 32], (2, 2), mask_form=rows)
    yield "sharded-stable-wide-bf8", case(
        masked, IN_PLACE, shape, [2, 1, 1, 64], (2, 2), dtype=BF8, scale=1.0, spread=300, numeric_stable=True,
        compute_kernel_config=wide)
    yield "sharded-float32", case(
        masked, IN_PLACE, [1, 1, 32, 64], [1, 1, 2, 32], (1, 1), dtype=F32, mask_form=(F32, ROW_MAJOR, DRAM),
        compute_kernel_config=wide)
    yield "refuse-row-major-mask-of-one-row", case(masked, IN_PLACE, shape, [2, 1, 1, 64], (2, 2), mask_form=rows)

    stable = {"numeric_stable": True, "compute_kernel_config": wide}
    yield "interleaved-stable-wide", case(masked, IN_PLACE, [1, 1, 8, 64], [1, 1, 1, 64], None, **stable)
    yield "interleaved-stable-float32", case(masked, IN_PLACE, [1, 1, 8, 64], [1, 1, 1, 64], None, dtype=F32, **stable)
    yield "sharded-stable-float32", case(masked, IN_PLACE, [1, 1, 32, 32], [1, 1, 1, 32], (1, 1), dtype=F32, **stable)
    yield "float32", case(along, [1, 1, 8, 64], -1, F32)
    yield "float32-columns", case(along, [1, 1, 64, 8], -2, F32)
    yield "long-columns", case(along, [1, 1, 2000, 3], -2)
    yield "long-columns-narrow", case(along, [1, 1, 2048, 2], -2, compute_kernel_config=compute("HiFi4"))
    yield "long-rows-of-5-dims", case(along, [1, 1, 1, 3, 2000], -1)
    yield "long-rows-of-5-dims-float32", case(along, [1, 1, 1, 2, 1536], -1, F32)
