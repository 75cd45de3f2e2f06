"""conv3d and its weights on one Wormhole chip: values and refusals."""

from functools import partial

import ttnn

from cases import sample
from cases.builders import BF16, F32, L1, ROW_MAJOR, TILE, compute

MESH, FABRIC, VALUES = (1, 1), None, True


def conv3d(mesh, key, shape=(1, 3, 3, 4, 64), filters=32, kernel=(2, 2, 2), groups=1, given=BF16, weights=None, out=None,
           bias=True, config=None, raw=False, layout=ROW_MAJOR, split=False, **keywords):
    x = ttnn.to_device(ttnn.from_torch(sample(key, shape), dtype=given, layout=layout), mesh)
    values = sample(key + "w", (filters, shape[-1] // groups, *kernel), "weights")
    blocks = {} if config is None else dict(C_in_block=config.get("C_in_block", 0))

    def weight(data):
        host = ttnn.from_torch(data, dtype=weights or given)
        return host if raw else ttnn.experimental.prepare_conv3d_weights(weight_tensor=host, groups=groups, device=mesh, **blocks)

    if split:
        keywords["weight_lo_tensor"] = weight(values - (values := values.bfloat16().float()))
    if bias:
        keywords["bias_tensor"] = ttnn.to_device(ttnn.from_torch(sample(key + "b", (1, filters)), dtype=given, layout=TILE), mesh)
    if config is not None:
        keywords["config"] = ttnn.Conv3dConfig(**{"compute_with_storage_grid_size": ttnn.CoreCoord(2, 2), **config})
    return {"out": ttnn.experimental.conv3d(
        input_tensor=x, weight_tensor=weight(values), device=mesh, dtype=out or given, output_channels=filters,
        kernel_size=kernel, groups=groups, **keywords)}


def prepare(mesh, key, shape=(6, 12, 2, 1, 2), dtype=BF16, **keywords):
    host = ttnn.from_torch(sample(key, shape), dtype=dtype)
    return {"out": ttnn.experimental.prepare_conv3d_weights(weight_tensor=host, device=mesh, **keywords)}


WHOLE, BLOCKS, WIDE = dict(config=dict(C_in_block=64)), dict(config=dict(C_in_block=16)), dict(compute_kernel_config=compute(fp32=True, l1_acc=False))
CONVOLUTIONS = {
    "no-config": {},
    "no-config-raw": dict(raw=True, shape=(1, 2, 2, 3, 96), kernel=(1, 1, 3)),
    "one-block": WHOLE,
    "one-block-wide": WHOLE | WIDE,
    "one-block-wide-no-bias": dict(WHOLE | WIDE, bias=False),
    "blocks": BLOCKS,
    "blocks-wide": BLOCKS | WIDE,
    "blocks-wide-no-bias": dict(BLOCKS | WIDE, bias=False),
    "one-block-ragged": dict(config=dict(alignment=16, C_in_block=16), raw=True, kernel=(1, 3, 1), shape=(1, 1, 4, 4, 16)),
    "f32": dict(WHOLE, given=F32),
    "f32-wide": dict(WHOLE | WIDE, given=F32),
    "f32-wide-no-bias": dict(WHOLE | WIDE, given=F32, bias=False),
    "f32-blocks": dict(BLOCKS, given=F32),
    "f32-blocks-wide": dict(BLOCKS | WIDE, given=F32),
    "f32-split": dict(config=dict(C_in_block=32, enable_fp32_operand_split=True), given=F32, split=True,
                      compute_kernel_config=compute("HiFi4", fp32=True)),
    "padded-strided": dict(config={}, shape=(2, 4, 4, 5, 32), kernel=(3, 2, 3), stride=(2, 1, 2), padding=(1, 0, 2), filters=48, memory_config=L1),
    "replicated-dilated": dict(config=dict(H_out_block=2, W_out_block=3, dilation=(1, 2, 1)), shape=(1, 2, 4, 4, 32), padding=(1, 2, 1), padding_mode="replicate"),
    "groups": dict(config=dict(C_in_block=32, C_out_block=32), groups=4, filters=64, compute_kernel_config=compute("LoFi")),
    "tiles": dict(layout=TILE),
    "other-weights": dict(weights=F32),
    "reflect": dict(padding_mode="reflect"),
    "kernel-too-large": dict(kernel=(4, 1, 1)),
    "channels-12": dict(shape=(1, 3, 3, 4, 12)),
    "out-block-48": dict(config=dict(C_out_block=48), filters=96),
    "blocks-beyond-cores": dict(BLOCKS, shape=(1, 3, 3, 4, 96)),
    "two-dilations": dict(config=dict(dilation=(1, 2, 1)), dilation=(1, 1, 2)),
    "grid-too-large": dict(config=dict(compute_with_storage_grid_size=ttnn.CoreCoord(9, 9))),
    "beyond-l1": dict(config=dict(C_in_block=256), shape=(1, 3, 3, 3, 256), kernel=(3, 3, 3), filters=128),
    "five-tiles-wide": dict(WHOLE | WIDE, filters=160, kernel=(1, 1, 1), shape=(1, 1, 1, 3, 64)),
}
WEIGHTS = {
    "plain": {},
    "wide": dict(shape=(2, 96, 2, 1, 1)),
    "blocks-groups": dict(groups=3, C_in_block=16, alignment=16, dtype=F32),
    "uneven-blocks": dict(C_in_block=48),
}


def cases(seed):
    for prefix, program, table in (("", conv3d, CONVOLUTIONS), ("weights-", prepare, WEIGHTS)):
        for name, options in table.items():
            yield prefix + name, partial(program, key=f"{seed}/{prefix}{name}", **options)
