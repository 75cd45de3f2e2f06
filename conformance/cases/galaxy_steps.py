"""Small steps of Galaxy's Llama that the other galaxy groups leave open: some of a batch's users, and its indices."""

from functools import partial

import torch
import ttnn

from cases import sample
from cases.builders import ROW_MAJOR, TILE
from cases.galaxy_chip import DTYPES, WORKERS, cores_of, put, shards, workers

MESH, FABRIC, VALUES = (1, 1), None, True


def some_users(mesh, *, key, offset, size, users=32, overlap=True, layout=TILE, dtype="bf16"):
    x = put(mesh, sample(f"{key}/x", (1, 1, users, 384)), dtype, shards(workers(12), (32, 32)))
    first = None if offset is None else put(mesh, torch.tensor([[offset]], dtype=torch.int32), "i32", layout=layout)
    q, k, v = ttnn.experimental.nlp_create_qkv_heads_decode(
        x, num_heads=4, num_kv_heads=1, batch_offset=first, slice_size=size, overlap_qk_coregrid=overlap,
        memory_config=shards(WORKERS, (32, 64), "HEIGHT"))
    return {"q": q, "k": k, "v": v, "cores": [cores_of(each) for each in (q, k, v)]}


def widened(mesh, *, key, to):
    """Every uint16 is too many to keep, so this takes both ends, and a sample between."""
    numbers = (sample(f"{key}/x", (32, 64)).abs() * 20000).int().clamp(max=65535)
    numbers[0, :4] = torch.tensor([0, 32767, 32768, 65535])
    return {"out": ttnn.typecast(put(mesh, numbers, "u16"), DTYPES[to])}


def programs():
    yield "users-from-8", some_users, dict(offset=8, size=8)
    yield "users-across-faces", some_users, dict(offset=13, size=6, overlap=False, layout=ROW_MAJOR)
    yield "users-of-fewer-float32", some_users, dict(offset=17, size=3, users=20, dtype="f32")
    yield "refuse-offset-without-size", some_users, dict(offset=8, size=None)
    yield "refuse-size-without-offset", some_users, dict(offset=None, size=8)
    yield "uint16-to-int32", widened, dict(to="i32")
    yield "uint16-to-uint32", widened, dict(to="u32")


def cases(seed):
    for name, program, options in programs():
        yield name, partial(program, key=f"{seed}/{name}", **options)
