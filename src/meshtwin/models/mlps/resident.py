"""An MLP's copy on a mesh, kept in step with the module that it was made from."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
import xxhash

import meshtwin as ttnn
from meshtwin.models.mesh import build_layer
from meshtwin.models.mlps.sites import MlpSite, check_hooks, site_of
from meshtwin.models.precision.presets import LayerPrecision
from meshtwin.nn.layer import in_turn


class ResidentMLP:
    """Call it as the module. If the module's weights have changed since the last call, it places them again."""

    def __init__(
        self, model_name: str, site: MlpSite, module: torch.nn.Module, mesh: ttnn.MeshDevice, precision: LayerPrecision
    ) -> None:
        self._model_name, self._path, self._module = model_name, site.path, module
        self._mesh, self._precision = mesh, precision
        self._layer = build_layer(site.read(), mesh, precision)
        self._stamp: object = _stamp(module)
        self._on_load = module.register_load_state_dict_post_hook(self._outdate)

    @in_turn
    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        check_hooks(f"{self._model_name}: {self._path}", self._module)
        if (stamp := _stamp(self._module)) != self._stamp:
            mlp = site_of(self._model_name, self._path, self._module).read()
            outdated, self._layer = self._layer, build_layer(mlp, self._mesh, self._precision)
            self._stamp = stamp
            outdated.deallocate()
        return _forward(self._layer, x)

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self._path} is on a mesh, so the model cannot be copied or pickled; undo on_mesh first")

    @in_turn
    def close(self) -> None:
        self._on_load.remove()
        self._layer.deallocate()

    def _outdate(self, *_: object) -> None:
        self._stamp = None


def _stamp(module: torch.nn.Module) -> object:
    """What changes when a part is replaced or patched, or a weight is written."""
    parts = [(part, vars(part).get("forward")) for part in module.modules() if part is not module]
    return parts, [_weight_stamp(weight) for weight in module.parameters()]


def _weight_stamp(weight: torch.Tensor) -> object:
    """PyTorch counts no write through `.data`, through NumPy or to an inference tensor, so every byte is hashed."""
    if weight.is_meta:
        return None
    values = weight.detach().cpu().contiguous().flatten().view(torch.uint8)
    return weight.shape, weight.dtype, xxhash.xxh3_128_intdigest(values.numpy().data)


def _forward(layer: Any, x: torch.Tensor) -> torch.Tensor:
    return _WithoutGradient.apply(layer, x) if x.requires_grad else layer.run_torch(x).to(x.device)


class _WithoutGradient(torch.autograd.Function):
    """Lets a forward pass run outside `no_grad`, and stops a backward pass that would skip the MLPs in silence."""

    @staticmethod
    def forward(context: Any, layer: Any, x: torch.Tensor) -> torch.Tensor:
        return _forward(layer, x.detach())

    @staticmethod
    def backward(context: Any, *gradients: Any) -> NoReturn:
        raise NotImplementedError("an MLP on the mesh has no gradient; undo on_mesh before calling backward")
