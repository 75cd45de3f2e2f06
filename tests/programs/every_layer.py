"""Takes each layer down each of its paths. Prints the package that they ran on, and a digest of the results."""

import hashlib
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from models.tt_transformers.tt.model_config import ModelArgs

import meshtwin
from meshtwin.nn import MLP1D, MLP2D, AllGatherLinear, LazyWeight, target
from transformer import converse, random_transformer


def results(cache):
    def weight(name, *shape):
        return LazyWeight(torch.randn(shape) / 8, (cache, name))

    for kind, shape in [(MLP2D, (2, 2)), (MLP1D, (1, 1)), (MLP1D, (1, 8))]:
        meshtwin.SetDefaultDevice(meshtwin.open_mesh_device(meshtwin.MeshShape(shape)))
        layer = kind(weight("w1", 64, 96), weight("w2", 96, 64), weight("w3", 64, 96), prefill_len_cutoff=64)
        stages = []
        for rows in (3, 150):  # a decode, and a prefill that is padded and folded
            yield layer.run_torch(torch.randn(rows, 64), observer=lambda stage, to=stages: to.append(stage.to_torch()))
        yield from stages
        yield layer.to_torch(layer(LazyWeight(torch.randn(1, 1, 32, 64)), "decode"))
        layer.deallocate()

        extras = {"qkv_bias": weight("b", 288), "q_norm": weight("n", 24), "out_bias": weight("o", 72), "window": 40}
        model = random_transformer(meshtwin.GetDefaultDevice(), attention=extras, users=2, prefill_chunk=64)
        yield converse(model)
        model.reorder([1, 1])
        model.evict([3], user=0)
        yield model.decode([1, 2], [72, 73])
        yield model.decode([3, 4], [73, 74], position_ids=[74, 74])
        model.reorder([1, 1])
        yield model.decode([5, 6], [75, 75])
        yield model.run_part("layers.0", torch.randn(3, 72))
        model.deallocate()

    linear = AllGatherLinear(weight("w", 256, 100), weight("bias", 100), activation="relu")
    for rows in (1, 100):  # a 1D and a 2D program
        yield linear.run_torch(torch.randn(rows, 256))

    galaxy = meshtwin.open_mesh_device(meshtwin.MeshShape(8, 4))
    state = {f"layers.0.feed_forward.{name}.weight": torch.randn(1024, 1024) / 32 for name in ("w1", "w2", "w3")}
    yield MLP2D.from_model_args(galaxy, None, ModelArgs(1024, 1024), state, None, 0).run_torch(torch.randn(32, 1024))


def digest():
    torch.manual_seed(0)
    meshtwin.set_fabric_config(meshtwin.FabricConfig.FABRIC_1D_RING)
    with TemporaryDirectory() as cache:
        return hashlib.sha256(b"".join(each.numpy().tobytes() for each in results(Path(cache)))).hexdigest()


print(target.ttnn.__name__, digest())
