"""The shards that elementwise operations choose, where a memory config is sharded and has no shard spec."""

import random
from functools import partial

import ttnn

from cases.builders import BF16, DRAM, ROW_MAJOR, TILE, sharded, zeros

MESH, FABRIC, VALUES = (1, 1), None, False
CALLS = {
    "relu": lambda x, memory, _: ttnn.relu(x, memory_config=memory),
    "add": lambda x, memory, _: ttnn.add(x, x, memory_config=memory),
    "add-row": lambda x, memory, row: ttnn.add(row, x, memory_config=memory),
    "mul-scalar": lambda x, memory, _: ttnn.mul(x, 2.0, memory_config=memory),
    "where": lambda x, memory, _: ttnn.where(x, x, x, memory_config=memory),
    "addcmul": lambda x, memory, row: ttnn.addcmul(x, x, row, memory_config=memory),
    "typecast": lambda x, memory, _: ttnn.typecast(x, ttnn.float32, memory_config=memory),
    "full_like": lambda x, memory, _: ttnn.full_like(x, 2.0, memory_config=memory),
}


def one(call, kind, shape, layout, held, mesh):
    memory = sharded(kind)
    return {"out": call(zeros(mesh, shape, BF16, held, layout), memory, zeros(mesh, [1, shape[-1]], BF16, DRAM, layout))}


def cases(seed):
    draw = random.Random(seed)
    for name, call in CALLS.items():
        for kind in ("HEIGHT", "WIDTH", "BLOCK"):
            long, short = draw.randint(200, 3000), draw.randint(1, 150)
            other = sharded("WIDTH", (2, 1), (128, 64)) if kind == "HEIGHT" else sharded("HEIGHT", (2, 1), (64, 128))
            forms = {
                "tall": ([3, long, short], TILE, DRAM),
                "wide": ([short, long], TILE, DRAM),
                "rows": ([2, short, 16 * draw.randint(1, 40)], ROW_MAJOR, DRAM),
                "other-shards": ([128, 128], TILE, other),
            }
            for form, arguments in forms.items():
                yield f"{name}-{kind}-{form}", partial(one, call, kind, *arguments)
    for name in ("relu", "add", "add-row", "mul-scalar"):
        for kind, shard in (("HEIGHT", (8, 128)), ("HEIGHT", (32, 128)), ("WIDTH", (32, 16)), ("WIDTH", (32, 32))):
            held = sharded(kind, (32 * 128 // (shard[0] * shard[1]), 1), shard)
            yield f"{name}-rows-in-{shard[0]}x{shard[1]}", partial(one, CALLS[name], kind, [32, 128], ROW_MAJOR, held)
