"""minimal_matmul with the gate and the residual of a diffusion transformer."""

from functools import partial

import ttnn

from cases import sample
from cases.builders import BF4, BF8, BF16, DRAM, F32, L1, ROW_MAJOR, TILE, compute

MESH, FABRIC, VALUES = (1, 1), None, True


def gated(mesh, *, key, rows=(40,), k=96, n=80, scalar=0.7, a=BF16, b=BF16, residual=None, gate=BF16, bias=BF16, gate_shape=None,
          residual_shape=None, gate_layout=TILE, kind="normal", blocks=(2, 2, 2), gate_memory=DRAM, **options):
    def put(name, shape, dtype, layout=TILE, memory=DRAM):
        host = ttnn.from_torch(sample(f"{key}/{name}", shape, kind), dtype=dtype, layout=layout)
        return ttnn.to_device(host, mesh, memory_config=memory)

    config = blocks and ttnn.MinimalMatmulConfig(
        M_block_size=blocks[0], K_block_size=blocks[1], N_block_size=blocks[2], subblock_h=1, subblock_w=1,
        compute_with_storage_grid_size=ttnn.CoreCoord(2, 2))
    return {"out": ttnn.experimental.dit_minimal_matmul_addcmul_fused(
        put("a", (*rows, k), a), put("b", (k, n), b), scalar, put("residual", residual_shape or (*rows, n), residual or b),
        put("gate", gate_shape or (1, n), gate, gate_layout, gate_memory), bias and put("bias", (1, n), bias), config=config, **options)}


def ungated(mesh, *, key):
    """Of float32, in the 16-bit register."""
    a, b, bias = (ttnn.to_device(ttnn.from_torch(sample(f"{key}/{shape}", shape), dtype=F32, layout=TILE), mesh)
                  for shape in ((32, 96), (96, 64), (1, 64)))
    config = ttnn.MinimalMatmulConfig(M_block_size=1, K_block_size=2, N_block_size=1, subblock_h=1, subblock_w=1,
                                      compute_with_storage_grid_size=ttnn.CoreCoord(2, 2))
    return {"out": ttnn.experimental.minimal_matmul(a, b, bias_tensor=bias, config=config, compute_kernel_config=compute("HiFi4"))}


def settings():
    for fp32 in (True, False):
        for name, options in dict(
            plain={}, no_bias=dict(bias=None), one=dict(scalar=1.0), negative=dict(scalar=-2.3), zero=dict(scalar=0.0), wide=dict(kind="wide"),
            full_gate=dict(gate_shape=(40, 80)), f32_gate=dict(gate=F32), full_f32_gate=dict(gate=F32, gate_shape=(40, 80)),
            f32_gate_no_bias=dict(gate=F32, bias=None, dtype=F32, kind="wide"),
            bf8_gate=dict(gate=BF8), bf8_weights=dict(b=BF8), bf4_weights=dict(b=BF4), bf8=dict(a=BF8, b=BF8, gate=BF8, bias=BF8),
            to_f32=dict(dtype=F32), to_bf8=dict(dtype=BF8), f32=dict(a=F32, b=F32, gate=F32, bias=F32), f32_bias=dict(bias=F32),
            turning=dict(n=160, k=160, blocks=(1, 2, 1)),
        ).items():
            yield f"{name}-{32 if fp32 else 16}", options | dict(compute_kernel_config=compute(fp32=fp32))
        for fidelity in ("LoFi", "HiFi3", "HiFi4"):
            yield f"{fidelity}-{32 if fp32 else 16}", dict(compute_kernel_config=compute(fidelity, fp32=fp32), dtype=F32)
    yield from dict(
        defaults=dict(blocks=None), rank_4=dict(rows=(1, 1, 64), gate_shape=(1, 1, 1, 80)), to_l1=dict(memory_config=L1, gate_memory=L1),
        batch=dict(rows=(2, 64)), ragged_batch=dict(rows=(2, 40)), batch_full_gate=dict(rows=(2, 64), gate_shape=(2, 64, 80)),
        batch_of_gates=dict(rows=(2, 64), gate_shape=(2, 1, 80)), lower_residual=dict(rows=(1, 1, 40), residual_shape=(40, 80)),
        more_residuals=dict(residual_shape=(2, 40, 80)), one_row=dict(rows=(1,)), one_tile_full_gate=dict(rows=(20,), gate_shape=(20, 80)),
        other_residual=dict(residual=F32), row_of_residual=dict(residual_shape=(1, 80)), narrow_residual=dict(residual_shape=(40, 64)),
        column_of_gate=dict(gate_shape=(40, 1)), short_gate=dict(gate_shape=(8, 80)), vector_gate=dict(gate_shape=(80,)),
        row_major_gate=dict(gate_layout=ROW_MAJOR), integer_gate=dict(gate=ttnn.int32),
        whole_tile_full_gate=dict(rows=(32,), gate_shape=(32, 80)), batch_one_tile_full_gate=dict(rows=(2, 20), gate_shape=(2, 20, 80)),
        f32_weights_16=dict(b=F32, compute_kernel_config=compute()), f32_input_16=dict(a=F32, compute_kernel_config=compute()),
        f32_input_HiFi4_16=dict(a=F32, compute_kernel_config=compute("HiFi4")),
        large_blocks=dict(blocks=(9, 7, 9)), huge_blocks=dict(blocks=(9, 8, 9)),
    ).items()


def cases(seed):
    for name, options in settings():
        yield name.replace("_", "-"), partial(gated, key=f"{seed}/{name}", **options)
    yield "ungated-f32-16", partial(ungated, key=f"{seed}/ungated")
