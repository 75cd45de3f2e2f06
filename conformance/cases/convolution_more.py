"""Values of convolutions, pools and group_norm in forms that the group `convolution` leaves out, on one Wormhole chip."""

from functools import partial

import ttnn

from cases.builders import DRAM, ROW_MAJOR, TILE, compute
from cases.convolution import AVERAGE, BACK, LARGEST, LINE, POINT, conv, group_norm, plain, pool

MESH, FABRIC, VALUES, L1_SMALL = (1, 1), None, True, 32768
SMALL = dict(shape=(1, 4, 8, 32))
DEPTHWISE = dict(LINE, shape=(1, 1, 32, 32), groups=32, bias=False, memory=None, config_tensors_in_dram=False)
CONVOLUTIONS = {
    "block-wide-register": dict(split="BLOCK", shape=(1, 4, 8, 16), config=dict(fp32=True, l1_acc=False)),
    "width-l1-acc": dict(split="WIDTH", shape=(1, 4, 4, 96), bias=False, out="bf8", config=dict(fidelity="HiFi2")),
    "float32-weights-to-bf16": dict(SMALL, source="f32", weights="bf16", kernel=(1, 3)),
    "float32-out-narrow": dict(SMALL, out="f32", kernel=(2, 1), padding=(0, 0)),
    "bf4-weights": dict(SMALL, weights_dtype=ttnn.bfloat4_b, kernel=(2, 2)),
    "silu-wide-register": dict(SMALL, activation="SILU", kernel=(1, 2), config=dict(fp32=True)),
    "sigmoid": dict(SMALL, activation="SIGMOID", kernel=(1, 2)),
    "rows-out-to-dram": dict(shape=(1, 5, 5, 8), filters=24, output_layout=ROW_MAJOR, call=dict(memory_config=DRAM)),
    "point-gelu": dict(POINT, **SMALL, activation="GELU"),
    "transposed-groups": dict(BACK, shape=(1, 3, 3, 16), filters=16, groups=4, dilation=(2, 1)),
    "transposed-unmirrored": dict(BACK, shape=(1, 3, 3, 8), kernel=(2, 3), padding=(0, 1, 1, 0), call=dict(mirror_kernel=False)),
    "strips-automatic": dict(shape=(1, 4, 8, 64), tiles=True, memory="DRAM", split=None, slices=("Height", 2)),
    "reuse-48-wide": dict(shape=(1, 4, 48, 8), memory=("HEIGHT", (1, 1), (192, 8)), enable_activation_reuse=True),
    "depthwise-24-channels": dict(DEPTHWISE, shape=(1, 1, 32, 24), filters=24, groups=24),
    "depthwise-wide-register": dict(DEPTHWISE, config=dict(fp32=True)),
    "depthwise-relu": dict(DEPTHWISE, activation="RELU"),
}
ONE_CORE = dict(shape=(1, 6, 6, 32), memory=("HEIGHT", (1, 1), (36, 32)))
WHOLE = dict(AVERAGE, stride=(1, 1), padding=(0, 0), memory="DRAM")
POOLS = {
    "max-indices": dict(LARGEST, **ONE_CORE, return_indices=True),
    "max-float32": dict(LARGEST, **ONE_CORE, dtype="f32"),
    "average-ceil-with-padding": dict(AVERAGE, **ONE_CORE, ceil_mode=True),
    "average-large-narrow": dict(AVERAGE, **ONE_CORE, kernel=(7, 7), padding=(2, 2), config=dict(fp32=False)),
    "average-bf8-24-channels": dict(AVERAGE, shape=(1, 6, 6, 24), memory=("HEIGHT", (1, 1), (36, 24)), out="bf8", output_layout=TILE),
    "average-whole-tiles": dict(WHOLE, shape=(2, 8, 8, 32), kernel=(8, 8), tiles=True),
    "average-whole-bf8": dict(WHOLE, shape=(2, 8, 8, 32), kernel=(8, 8), tiles=True, dtype="bf8"),
    "average-whole-300-pixels": dict(WHOLE, shape=(1, 15, 20, 32), kernel=(15, 20), divisor_override=7),
}
GROUP_NORMS = {
    "wide-groups": dict(shape=(1, 1, 64, 144), groups=2),
    "exact-root": dict(shape=(1, 1, 32, 32), config=dict(approx=False)),
    "dram-lofi": dict(shape=(2, 1, 32, 96), groups=2, split=None, config=dict(fidelity="LoFi")),
    "dram-uneven-runs": dict(shape=(1, 1, 320, 32), groups=2, grid=(1, 2), split=None, num_out_blocks=2),
    "dram-padded-rows": dict(shape=(1, 1, 40, 32), groups=2, split=None),
}
OTHERS = {
    "upsample-bilinear-wide-register": dict(op="upsample", shape=(1, 2, 2, 32), args=(3,), mode="bilinear",
                                            compute_kernel_config=compute(fidelity="HiFi2", fp32=True)),
}


def cases(seed):
    tables = ("conv-", conv, CONVOLUTIONS), ("pool-", pool, POOLS), ("group-norm-", group_norm, GROUP_NORMS), ("", plain, OTHERS)
    for prefix, program, table in tables:
        for name, options in table.items():
            yield prefix + name, partial(program, key=f"{seed}/{prefix}{name}", **options)
