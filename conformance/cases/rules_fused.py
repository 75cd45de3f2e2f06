"""Output specs and refusals of all_gather_matmul_async on a ring of eight chips (T3K: 8 x 8 cores each).

M, K and N are the gathered input's rows and width, and the weights' width per device.
`refuse-*` and `unsafe-*` mean the same as in rules_matmul.
"""

from functools import partial

import ttnn

from cases.builders import (
    BF4,
    BF8,
    BF16,
    DRAM,
    L1,
    ROW_MAJOR,
    compute,
    config_1d,
    config_2d,
    same_buffer,
    semaphores,
    sharded,
    zeros,
)

MESH, FABRIC, VALUES = (1, 8), "FABRIC_1D_RING", False
GRID = (8, 4)
SMALL = config_2d(GRID, 2, (1, 4), fuse_batch=False)


def fused(
    mesh,
    m=32,
    k=512,
    n=1024,
    x=None,
    w=None,
    bias=None,
    buffer=None,
    dim=3,
    count=2,
    barrier=True,
    offset=(0, 4),
    **options,
):
    """`x`, `w`, `bias` and `buffer` are tuples of the arguments of `zeros`."""
    x, w = zeros(mesh, *x or ([1, 1, m, k // 8],)), zeros(mesh, *w or ([1, 1, k, n],))
    bias, buffer = (spec and zeros(mesh, *spec) for spec in (bias, buffer))
    *handles, spare = semaphores(mesh, count + 1)
    defaults = {"program_config": SMALL, "compute_kernel_config": compute(fp32=True, approx=True)}
    gathered, product = ttnn.experimental.all_gather_matmul_async(
        x,
        w,
        persistent_output_buffer=buffer,
        dim=dim,
        multi_device_global_semaphore=handles,
        all_gather_core_grid_offset=offset,
        bias=bias,
        barrier_semaphore=spare if barrier else None,
        **defaults | options,
    )
    results = {"gathered": gathered, "product": product}
    return results if buffer is None else results | {"shares_buffer": same_buffer(gathered, buffer)}


def reference_shapes():
    """The eleven shapes that Tenstorrent's issue 18740 asks the async op to pass."""
    for m, k, n, block_w in [
        (32, 512, 1024, 2),
        (128, 4096, 1024, 16),
        (32, 16384, 1024, 16),
        (1024, 32768, 1024, 16),
        (2048, 8192, 1280, 8),
        (1024, 8192, 4096, 4),
    ]:
        config = config_2d(GRID, block_w, (max(1, m // 128), n // 256), fuse_batch=False)
        yield f"2d-{m}x{k}x{n}", {"m": m, "k": k, "n": n, "bias": ([1, 1, 1, n],), "program_config": config}
    for k, n, dtype in [(512, 1024, BF16), (8192, 4096, BF4), (8192, 1280, BF4)]:
        yield (
            f"1d-32x{k}x{n}",
            {"k": k, "w": ([1, 1, k, n], dtype), "program_config": config_1d(GRID, 2, (1, n // 256))},
        )
    for block_w in (8, 32):
        yield f"selfout-{block_w}", selfout(block_w)


def selfout(block_w, gathered=None):
    return {
        "x": ([1, 1, 32, 1024], BF16, sharded("WIDTH", (8, 1), (32, 128))),
        "w": ([1, 1, 8192, 1024], BF8),
        "memory_config_ag": gathered or sharded("WIDTH", (8, 1), (32, 1024)),
        "memory_config_mm": sharded("WIDTH"),
        "program_config": config_1d(GRID, block_w, (1, 1)),
    }


def variations():
    whole, sixteen_cores = [1, 1, 32, 512], sharded("WIDTH", (8, 2), (32, 512))
    yield "memory-and-dtype-follow-input", {"x": ([1, 1, 32, 64], BF8, L1)}
    yield "memory-and-dtype-given", {"memory_config_ag": L1, "memory_config_mm": sharded("BLOCK"), "dtype": BF8}
    yield "persistent", {"buffer": (whole,), "barrier": False}
    yield "spare-semaphore", {"count": 3}
    yield "refuse-rank-3-input", {"x": ([1, 32, 64],), "dim": 2}
    yield "refuse-rank-2-weights", {"w": ([512, 1024],)}
    yield "refuse-dim-2", {"x": (whole,), "dim": 2, "program_config": config_2d(GRID, 2, (2, 4))}
    yield "refuse-negative-dim", {"dim": -1}
    yield "refuse-batched-input", {"x": ([1, 2, 32, 64],)}
    yield "refuse-no-program-config", {"program_config": None}
    yield (
        "refuse-other-config-family",
        {
            "program_config": ttnn.MatmulMultiCoreReuseProgramConfig(
                compute_with_storage_grid_size=GRID,
                in0_block_w=2,
                out_subblock_h=1,
                out_subblock_w=1,
                per_core_M=1,
                per_core_N=32,
            )
        },
    )
    yield "refuse-config-and-core-grid", {"core_grid": ttnn.CoreGrid(x=8, y=4)}
    yield "refuse-linear-topology", {"topology": ttnn.Topology.Linear}
    yield "refuse-one-semaphore", {"count": 1}
    yield "refuse-three-links", {"num_links": 3}
    yield "refuse-offset-beyond-device", {"offset": (0, 8)}
    yield "refuse-offset-inside-matmul-grid", {"offset": (0, 0)}
    yield "refuse-buffers-too-large", {"m": 2048, "k": 8192, "program_config": config_2d(GRID, 32, (16, 4))}
    yield "refuse-persistent-dtype", {"buffer": (whole, BF8)}
    yield (
        "refuse-persistent-shard-count",
        selfout(8, sixteen_cores) | {"buffer": ([1, 1, 32, 8192], BF16, sixteen_cores)},
    )
    yield "refuse-k-mismatch", {"w": ([1, 1, 256, 1024],)}
    yield "refuse-block-w-not-dividing-k", {"program_config": config_2d(GRID, 3, (1, 4))}
    # The full matmul checks run only when there is a persistent buffer.
    for name, mistake in [
        ("subblock-too-large", {"program_config": config_2d(GRID, 2, (1, 8), (1, 8))}),
        ("row-major-weights", {"w": ([1, 1, 512, 1024], BF16, DRAM, ROW_MAJOR)}),
    ]:
        yield f"refuse-persistent-{name}", mistake | {"buffer": (whole,)}
        yield f"unsafe-{name}", mistake
    yield "unsafe-block-w-wider-than-slice", {"program_config": config_2d(GRID, 4, (1, 4))}
    yield "unsafe-half-tile-slices", {"k": 128, "program_config": config_2d(GRID, 1, (1, 4))}
    yield "unsafe-no-barrier-no-buffer", {"barrier": False}


def cases(seed):
    for section in (reference_shapes, variations):
        for name, arguments in section():
            yield name, partial(fused, **arguments)
