"""Reduce-scatter and all-gather on a ring of eight chips."""

from functools import partial

import ttnn

from cases.collectives import all_gather, reduce_scatter, run

MESH, FABRIC, VALUES = (1, 8), "FABRIC_1D_RING", True


def cases(seed):
    def case(name, op, shape, dtype, **options):
        return name, partial(
            run, op=op, key=f"{seed}/{name}", axis=1, shape=shape, dtype=dtype, topology=ttnn.Topology.Ring, **options
        )

    small = (1, 1, 32, 8 * 32)
    large = (1, 1, 96, 8 * 192)  # 18 tiles a slice: several chunks, which alternate in direction
    for dtype in ("bf16", "bf8"):
        for kind in ("normal", "wide"):
            yield case(f"scatter_18_tiles_{dtype}_{kind}", reduce_scatter, large, dtype, kind=kind)
    yield case("scatter_1_tile_bf16", reduce_scatter, small, "bf16")
    yield case("scatter_18_tiles_bf16_fp32_dest", reduce_scatter, large, "bf16", fp32=True)
    yield case("gather_bf16", all_gather, (1, 1, 32, 64), "bf16")
    yield case("scatter_18_tiles_f32", reduce_scatter, large, "f32")
    yield case("scatter_batched_bf16", reduce_scatter, (2, 2, 64, 8 * 160), "bf16")  # chunks restart per matrix
    yield case(
        "scatter_dim2_bf16_untuned",
        reduce_scatter,
        (1, 1, 8 * 96, 192),
        "bf16",
        dim=2,
        links=2,
        chunks_per_sync=None,
        num_workers_per_link=None,
        num_buffers_per_channel=None,
    )
