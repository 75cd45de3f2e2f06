"""Pools whose circular buffers just fit L1, and just do not (N150: 8 x 8 cores, no L1_SMALL region)."""

from functools import partial

import ttnn

from cases.builders import BF16, L1, ROW_MAJOR, zeros

MESH, FABRIC, VALUES = (1, 1), None, False
# The options, and the most bytes of each core that another tensor may hold.
POOLS = {
    "max": (dict(op="max_pool2d", stride=1, dilation=[1, 1]), 1272576),
    "max-indices": (dict(op="max_pool2d", stride=1, dilation=[1, 1], return_indices=True), 1218240),
    "average": (dict(op="avg_pool2d", stride=1, count_include_pad=False), 1264704),
}


def beside(mesh, held, op, stride, **options):
    other = ttnn.allocate_tensor_on_device(ttnn.Shape([64, held // 2]), BF16, ROW_MAJOR, mesh, L1)
    x = zeros(mesh, (1, 1, 200 * 200, 32), layout=ROW_MAJOR)
    result = getattr(ttnn, op)(
        x, 1, 200, 200, 32, [3, 3], [stride, stride], [1, 1], config_tensor_in_dram=True,
        applied_shard_scheme=ttnn.TensorMemoryLayout.HEIGHT_SHARDED, dram_slice_config=ttnn.Op2DL1FullSliceConfig, **options)
    return {"out": result if isinstance(result, ttnn.Tensor) else result[0], "other": other}


def cases(seed):
    for name, (options, most) in POOLS.items():
        yield name, partial(beside, held=most, **options)
        yield f"refuse-{name}", partial(beside, held=most + 32, **options)
