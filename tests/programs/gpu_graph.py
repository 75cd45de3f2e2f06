"""Decodes with the cuda back end's graphs, under a stand-in for the driver, and prints whether cpu agrees."""

import sys
from pathlib import Path

import pytest
import torch

import meshtwin as ttnn
from meshtwin import backends

sys.path.insert(0, str(Path(__file__).parent.parent))
from decoding import indices, refill
from gpu_driver import Driver
from helpers import ROW_MAJOR, captured, put, read
from transformer import random_transformer

ttnn.set_fabric_config(ttnn.FabricConfig.FABRIC_1D)
mesh = ttnn.open_mesh_device(ttnn.MeshShape(1, 2))
models = [random_transformer(mesh, heads=2, kv_heads=2, trace=trace) for trace in (False, True)]
for model in models:
    model.prefill(list(range(27)))
    for position in range(27, 30):
        model.decode([position], [position])
expected = [models[0].decode([position], [position]) for position in range(30, 33)]
with Driver(backends.load("cuda"), computes=True).installed() as driver, ttnn.backend("cuda"):
    actual = [models[1].decode([position], [position]) for position in (30, 31)]
    last = driver.counted(lambda: actual.append(models[1].decode([32], [32])))
    print([torch.equal(*pair) for pair in zip(actual, expected, strict=True)], last["graphs"])

    chip = ttnn.open_mesh_device(ttnn.MeshShape(1, 1))
    tokens, table = indices(chip, [[0]], ttnn.uint32), put(chip, torch.arange(9.0).expand(32, 9).T, layout=ROW_MAJOR)
    row, replay = captured(chip, lambda: ttnn.embedding(tokens, table))
    for token in (1, 2, 3):
        refill(tokens, [[token]])
        replay()
    print(read(row).unique().tolist())
    for token in (9, 4):  # the refusal comes when the host next waits, though a later replay was sound
        refill(tokens, [[token]])
        ttnn.execute_trace(chip, *chip.traces, blocking=False)
    with pytest.raises(ttnn.Refusal, match="index 9"):
        ttnn.synchronize_device(chip)
