"""addmm and minimal_matmul_split, on one Wormhole chip."""

from functools import partial

import ttnn

from cases.builders import BF8, F32, L1, compute
from cases.matmul_variants import put

MESH, FABRIC, VALUES = (1, 1), None, True


def addmm(mesh, key, *, m=40, k=96, n=50, added=None, dtypes=("bf16",) * 3, into=None, **options):
    shapes = added or (m, n), (m, k), (k, n)
    operands = [put(mesh, f"{key}/{at}", shape, dtypes[at]) for at, shape in enumerate(shapes)]
    if into:
        options["optional_output_tensor"] = put(mesh, f"{key}/into", (m, n), into)
    return {"y": ttnn.addmm(*operands, **options)} | ({"into": options["optional_output_tensor"]} if into else {})


def split(mesh, key, *, m=64, k=160, n=192, b="bf16", bias=False, blocks=None, **options):
    config = blocks and ttnn.MinimalMatmulConfig(
        M_block_size=blocks[0], K_block_size=blocks[1], N_block_size=blocks[2],
        compute_with_storage_grid_size=ttnn.CoreCoord(2, 2))
    parts = ttnn.experimental.minimal_matmul_split(
        put(mesh, f"{key}/a", (1, 1, m, k), "bf16"), put(mesh, f"{key}/b", (k, n), b, scale=k**-0.5),
        bias_tensor=put(mesh, f"{key}/bias", (1, n), "bf16") if bias else None, config=config, **options)
    return {f"y{at}": each for at, each in enumerate(parts)}


CASES = {
    "addmm": addmm,
    "addmm-scaled": partial(addmm, alpha=0.3, beta=-1.7),
    "addmm-beta-0-ignores-the-shape": partial(addmm, added=(3, 7), alpha=2.0, beta=0.0),
    "addmm-bf8": partial(addmm, dtypes=("bf8",) * 3, alpha=1.5, beta=0.5),
    "addmm-mixed": partial(addmm, dtypes=("bf16", "bf8", "bf16"), memory_config=L1),
    "addmm-to-bf8": partial(addmm, dtype=BF8, compute_kernel_config=compute("HiFi4", True)),
    "addmm-on-a-grid": partial(addmm, m=64, n=64, core_grid=ttnn.CoreGrid(x=2, y=2)),
    "addmm-into": partial(addmm, into="bf16", alpha=0.5),
    "addmm-f32": partial(addmm, dtypes=("f32",) * 3, alpha=0.3, beta=1.1),
    "addmm-mixed-scaled": partial(addmm, dtypes=("bf16", "bf8", "bf16"), beta=0.3),
    "addmm-of-f32-to-bf16": partial(addmm, dtypes=("f32", "bf16", "bf16"), beta=0.3),
    "addmm-of-bf8-to-bf16": partial(addmm, dtypes=("bf8", "bf16", "bf16"), beta=0.3),
    "refuse-addmm-alpha-0": partial(addmm, alpha=0.0),
    "refuse-addmm-of-a-row": partial(addmm, added=(1, 50)),
    "refuse-addmm-bf4": partial(addmm, dtypes=("bf16", "bf4", "bf16")),
    "refuse-addmm-output-tile": partial(addmm, output_tile=ttnn.Tile([32, 32])),
    "split": split,
    "split-in-blocks": partial(split, b="bf8", bias=True, blocks=(2, 2, 2), chunks=2),
    "split-ragged-rows": partial(split, m=40, blocks=(2, 2, 2), chunks=6, dtype=F32, memory_config=L1),
    "split-in-one": partial(split, n=64, blocks=(2, 2, 2), chunks=1),
    "refuse-split-inside-a-tile": partial(split, chunks=4),
    "refuse-split-unevenly": partial(split, chunks=5),
    "refuse-split-rows": partial(split, chunks=2, dim=-2),
}


def cases(seed):
    for name, case in CASES.items():
        yield name, partial(case, key=f"{seed}/{name}")
