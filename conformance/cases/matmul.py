"""Values of matmul and linear on one Wormhole chip, across formats, fidelities and blockings."""

import random
from functools import partial

import ttnn

from cases import sample

MESH, FABRIC, VALUES = (1, 1), None, True
DTYPES = {"f32": ttnn.float32, "bf16": ttnn.bfloat16, "bf8": ttnn.bfloat8_b, "bf4": ttnn.bfloat4_b}


def program_config(family, m, n, block_w):
    rows, columns = -(-m // 32), -(-n // 32)
    blocks = {"in0_block_w": block_w, "out_subblock_h": 1, "out_subblock_w": 1, "fused_activation": None}
    if family == "1d":
        return ttnn.MatmulMultiCoreReuseMultiCast1DProgramConfig(
            compute_with_storage_grid_size=(8, 1),
            per_core_M=rows,
            per_core_N=-(-columns // 8),
            fuse_batch=True,
            mcast_in0=True,
            **blocks,
        )
    return ttnn.MatmulMultiCoreReuseMultiCastProgramConfig(
        compute_with_storage_grid_size=(8, 2),
        per_core_M=-(-rows // 2),
        per_core_N=-(-columns // 8),
        transpose_mcast=False,
        **blocks,
    )


def product(
    mesh,
    *,
    key,
    m=32,
    k=256,
    n=64,
    a="bf16",
    b="bf16",
    out="bf16",
    fidelity="HiFi2",
    fp32=False,
    l1=False,
    block_w=None,
    family="1d",
    bias=False,
    kind="normal",
    into=False,
    scale=1.0,
    edit=None,
):
    def put(name, shape, dtype):
        data = sample(f"{key}/{name}", shape, kind) * scale
        if edit:
            edit(name, data[0, 0])
        return ttnn.from_torch(data, dtype=DTYPES[dtype], layout=ttnn.TILE_LAYOUT).to(mesh)

    options = {"dtype": DTYPES[out]}
    if fidelity:
        options["compute_kernel_config"] = ttnn.WormholeComputeKernelConfig(
            math_fidelity=getattr(ttnn.MathFidelity, fidelity),
            math_approx_mode=False,
            fp32_dest_acc_en=fp32,
            packer_l1_acc=l1,
        )
    if family:
        options["program_config"] = program_config(family, m, n, block_w or -(-k // 32))
    if bias:
        options["bias"] = put("bias", (1, 1, 1, n), b)
    if into:
        options["optional_output_tensor"] = put("old", (1, 1, m, n), out)
    result = ttnn.linear(put("a", (1, 1, m, k), a), put("b", (1, 1, k, n), b), **options)
    return {"out": options.get("optional_output_tensor", result)}


def cancel_to_one_unit(name, matrix):
    """Leaves out[0, 0] at minus one unit of the 32-bit register, and out[1, 0] at plus one."""
    matrix.zero_()
    if name == "a":
        matrix[0, 0], matrix[0, 8], matrix[0, 16] = -1.0, -(2.0**-23), 1.0
        matrix[1] = -matrix[0]
    else:
        matrix[:, 0] = 1.0


def not_finite(name, matrix):
    matrix[1, 2], matrix[3, 20], matrix[5, 7] = float("inf"), float("-inf"), float("nan")


def ladder():
    """One new rule at a time, simplest first."""
    for fidelity in ("LoFi", "HiFi2", "HiFi3", "HiFi4"):
        yield f"step-{fidelity}", {"k": 32, "fidelity": fidelity}
        yield f"step-{fidelity}-fp32", {"k": 32, "fidelity": fidelity, "fp32": True, "out": "f32"}
    for kind in ("uniform", "wide"):
        yield f"data-{kind}", {"kind": kind}
        yield f"data-{kind}-fp32", {"kind": kind, "fidelity": "HiFi4", "fp32": True, "out": "f32"}
    yield "format-bf8", {"a": "bf8", "b": "bf8", "out": "bf8"}
    yield "format-bf4", {"b": "bf4", "out": "bf8", "fidelity": "LoFi"}
    yield "format-f32", {"a": "f32", "b": "f32", "out": "f32", "fidelity": "HiFi4", "fp32": True}
    for family in ("1d", "2d"):
        for block_w in (4, 2):
            for l1 in (False, True):
                name = f"blocks-{family}-{8 // block_w}" + "-l1" * l1
                yield name, {"family": family, "block_w": block_w, "l1": l1, "b": "bf8", "out": "bf8"}
                yield f"{name}-fp32", {"family": family, "block_w": block_w, "l1": l1, "fp32": True}
    for l1 in (False, True):
        yield "bias" + "-l1" * l1, {"bias": True, "block_w": 2, "l1": l1}
        yield "bias" + "-l1" * l1 + "-fp32", {"bias": True, "block_w": 2, "l1": l1, "fp32": True}
    yield "into", {"into": True}
    yield "into-bias", {"into": True, "bias": True}
    yield "ragged", {"m": 5, "k": 70, "n": 50}
    yield "defaults", {"family": None, "fidelity": None}
    yield (
        "defaults-bf8",
        {"family": None, "fidelity": None, "a": "bf8", "b": "bf8", "out": "bf8", "m": 64, "k": 512, "n": 128},
    )
    yield (
        "special-minus-one-unit",
        {"k": 32, "fidelity": "LoFi", "fp32": True, "out": "f32", "edit": cancel_to_one_unit},
    )
    yield "special-not-finite", {"k": 64, "edit": not_finite}
    for power in (-64, -58, 55, 63):
        yield f"special-scale{power:+}", {"k": 64, "kind": "wide", "scale": 2.0**power}
    mlp = {"a": "bf8", "out": "bf8", "l1": True, "k": 2048, "n": 3584, "block_w": 4}
    yield "llama70b-ff1-bf8", dict(b="bf8", **mlp)
    yield "llama70b-ff1-bf4", dict(b="bf4", fidelity="LoFi", **mlp)


def drawn(rng):
    blocks, block_w, fp32 = rng.choice([1, 2, 3, 5, 8]), rng.choice([1, 2, 4]), rng.random() < 0.4
    return {
        "m": rng.choice([1, 32, 64]),
        "k": 32 * blocks * block_w,
        "n": rng.choice([64, 96, 128]),
        "block_w": block_w,
        "a": rng.choice(["bf16", "bf8"]),
        "b": rng.choice(["bf16", "bf8", "bf4"]),
        "out": rng.choice(["bf16", "bf8", "f32"] if fp32 else ["bf16", "bf8"]),
        "fidelity": rng.choice(["LoFi", "HiFi2", "HiFi2", "HiFi3", "HiFi4"]),
        "fp32": fp32,
        "l1": rng.random() < 0.6,
        "family": rng.choice(["1d", "2d"]),
        "bias": rng.random() < 0.25,
        "kind": rng.choice(["normal", "uniform", "wide"]),
    }


def cases(seed):
    rng = random.Random(seed)
    settings = [*(ladder() if seed == 0 else []), *((f"drawn-{i}", drawn(rng)) for i in range(40))]
    for name, options in settings:
        yield name, partial(product, key=f"{seed}/{name}", **options)
