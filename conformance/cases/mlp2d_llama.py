"""One decode step of the Galaxy MLP at the size of Llama-3.1-8B, with TTNN's own choice of blocking."""

from functools import partial

from cases.mlp2d import mlp

MESH, FABRIC, VALUES = (8, 4), "FABRIC_1D", True


def cases(seed):
    yield (
        "decode_8b",
        partial(mlp, key=f"{seed}/decode_8b", decode=True, automatic=True, dim=4096, hidden=14336, weights="normal"),
    )
