"""Which integers the commonest elementwise operations take, and what they return."""

from functools import partial

import torch
import ttnn

from .unary import call

MESH = (1, 1)
FABRIC = None
VALUES = False

SHAPE = (1, 1, 32, 64)
CALLS = {
    **{name: (call(name), 1) for name in "eqz logical_not tril".split()},
    **{name: (call(name), 2) for name in "add mul logical_or div floor_div remainder maximum lt".split()},
    **{f"{name}-float": (call(name, 2.0), 1) for name in ("mul", "div", "remainder")},
    "div-floor": (call("div", rounding_mode="floor"), 2),
    "clamp": (call("clamp", 2, 7), 1),
    "clamp-tensors": (call("clamp"), 3),
    "where-scalar": (call("where", 2), 2),
    "where-scalars": (call("where", 2, 2), 1),
}


def tensor(mesh, dtype, shape=SHAPE):
    data = torch.ones(shape, dtype=torch.uint8 if dtype == "uint8" else torch.int32 if "int" in dtype else torch.float32)
    return ttnn.to_device(ttnn.from_torch(data, dtype=getattr(ttnn, dtype), layout=ttnn.TILE_LAYOUT), mesh)


def of_dtypes(function, dtypes, mesh):
    return {"out": function(*(tensor(mesh, each) for each in dtypes))}


def into_dram(name, count, mesh):
    x, into = tensor(mesh, "bfloat16"), tensor(mesh, "bfloat16")
    return {"out": getattr(ttnn, name)(*[x] * count, memory_config=ttnn.L1_MEMORY_CONFIG, output_tensor=into)}


def programs(mesh):
    """The size of the program cache after each call."""
    mesh.disable_and_clear_program_cache()
    mesh.enable_program_cache()
    cores = ttnn.CoreRangeSet([ttnn.CoreRange(ttnn.CoreCoord(0, 0), ttnn.CoreCoord(3, 3))])
    counts = []
    for function, *shapes in (
        (ttnn.relu, (32, 64)),
        (ttnn.relu, (2, 5, 7)),
        (call("relu", sub_core_grids=cores), (32, 64)),
        (call("leaky_relu", 0.1), (32, 64)),
        (call("leaky_relu", 0.2), (32, 64)),
        (ttnn.add, (32, 32), (32, 32)),
        (ttnn.add, (2, 64, 64), (64, 64)),
        (ttnn.add, (64, 64), (1, 64)),
        (ttnn.add, (32, 32), (1, 32)),
        (ttnn.add, (32, 32), (32, 1)),
        (call("add", sub_core_grids=cores), (32, 32), (32, 32)),
        (call("add", 1.0), (32, 32)),
        (call("add", 2.0), (64, 32)),
    ):
        function(*(tensor(mesh, "float32", shape) for shape in shapes))
        counts.append(mesh.num_program_cache_entries())
    return {"counts": counts}


def cases(seed):
    for name, (function, count) in CALLS.items():
        for dtype in ("int32", "uint32", "uint16", "uint8"):
            yield f"{name}-{dtype}", partial(of_dtypes, function, [dtype] * count)
    yield "lt-uint8-uint16", partial(of_dtypes, call("lt"), ["uint8", "uint16"])
    yield "remainder-mixed", partial(of_dtypes, call("remainder"), ["bfloat16", "float32"])
    for dtypes in (["int32", "bfloat16"], ["uint16", "float32"], ["bfloat16", "int32"], ["bfloat16", "float32"]):
        yield f"where-scalar-{'-'.join(dtypes)}", partial(of_dtypes, call("where", 1), dtypes)
    for name, count in (("relu", 1), ("logical_xor", 2), ("where", 3)):
        yield f"{name}-destination-against-memory_config", partial(into_dram, name, count)
    yield "program-cache", programs
