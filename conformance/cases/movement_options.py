"""The rarer arguments of the ops that move values. A case's name ends in its input's dtype, as in `movement_more`."""

from functools import partial

import torch
import ttnn

from cases.builders import L1, ROW_MAJOR, TILE, cores, sharded
from cases.movement_more import DTYPES, ROUNDS_UP, run

MESH, FABRIC, VALUES = (1, 1), None, True


def with_padding(x):
    whole = x.cpu().to_torch_with_padded_shape().float()
    return {"out": x, "whole": ttnn.from_torch(whole), "rows": ttnn.to_layout(x, ROW_MAJOR)}


def further_tiles():
    def tiles(x, shape, value=ROUNDS_UP, **options):
        return with_padding(ttnn.tilize_with_val_padding(x, shape, value, **options))

    wide = sharded("WIDTH", (2, 1), (20, 32))
    yield "further-tiles", "bf16 f32", lambda x: tiles(x.rows((20, 40)), [64, 96])
    yield "further-integers", "i32", lambda x: tiles(x.rows((20, 40)), [32, 96], 7)
    yield "further-matrices", "bf16", lambda x: tiles(x.rows((2, 20, 8)), [3, 32, 32], -2.0, memory_config=L1)
    yield "further-in-shards", "bf16", lambda x: tiles(x((1, 1, 20, 64), ROW_MAJOR, wide), [1, 1, 32, 64], 3.0)
    yield "unpad-into-padding", "bf16 i32", lambda x: ttnn.untilize_with_unpadding(ttnn.to_layout(x.rows((17, 47)), TILE, pad_value=5), [31, 63])
    yield "reshape-shows-columns", "bf16", lambda x: ttnn.reshape(ttnn.to_layout(x.rows((17, 47)), TILE, pad_value=5), ttnn.Shape([32, 64]))


def joins():
    def grouped(x, layout, groups, widths=(64, 128), kind="HEIGHT"):
        def memory(width):
            return sharded(kind, (2, 1), (32, width)) if kind == "HEIGHT" else sharded(kind, (1, 2), (32, width))

        parts = [x((1, 1, 64, width), layout, memory(width)) for width in widths]
        return ttnn.concat(parts, 3, groups=groups, memory_config=memory(sum(widths)))

    yield "groups-rows", "bf16-odd i32", lambda x: grouped(x, ROW_MAJOR, 4)
    yield "groups-tiles", "bf16-odd f32 bf8", lambda x: grouped(x, TILE, 2)
    yield "groups-half-tiles", "bf16 bf8", lambda x: grouped(x, TILE, 4)
    yield "groups-quarter-tiles", "bf16", lambda x: grouped(x, TILE, 8)
    yield "groups-blocks", "bf16", lambda x: grouped(x, TILE, 2, kind="BLOCK")


def others():
    def on_host(*numbers):
        return ttnn.from_torch(torch.tensor(numbers))

    def look_up(x, rows, kind, **options):
        kind = getattr(ttnn.EmbeddingsType, kind)
        return ttnn.embedding(x.below((2, 32), rows), x.rows((rows, 32)), embeddings_type=kind, **options)

    margins = [(0, 32), (0, 32)]
    yield "slice-host-bounds", "bf16", lambda x: ttnn.slice(x.rows((6, 40)), on_host(1, 3), on_host(5, 30))
    yield "slice-device-bounds-steps", "bf16", lambda x: ttnn.slice(x((6, 40)), x.listed([1, 3]), x.listed([5, 30]), [2, 3])
    yield "slice-host-bounds-tiles", "bf16", lambda x: ttnn.slice(x((64, 64)), on_host(0, 0), on_host(32, 64), slice_dim=0, num_devices=2)
    yield "pad-cores", "bf16", lambda x: ttnn.pad(x((32, 32)), margins, 1.0, sub_core_grids=cores(2, 2))
    yield "pad-cores-one-core", "bf16", lambda x: ttnn.pad(x((32, 32)), margins, 1.0, use_multicore=False, sub_core_grids=cores(2, 2))
    yield "embedding-binary", "bf16", lambda x: look_up(x, 2, "BINARY")
    yield "embedding-binary-rows", "bf16", lambda x: look_up(x, 5, "BINARY")
    yield "embedding-padded", "bf16", lambda x: look_up(x, 5, "PADDED", padding_idx=3)
    yield "embedding-padded-without-index", "bf16", lambda x: look_up(x, 5, "PADDED")
    yield "gather-rows-of-rows", "bf16-odd", lambda x: ttnn.gather(x.rows((2, 9, 40)), 1, x.below((2, 20, 40), 9))


def cases(seed):
    for family in (further_tiles, joins, others):
        for name, kinds, program in family():
            for kind in kinds.split():
                dtype, _, odd = kind.partition("-")
                yield f"{name}-{kind}", partial(run, program, f"{seed}/{name}/{kind}", DTYPES[dtype], bool(odd))
