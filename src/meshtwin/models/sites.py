"""Finding a model's gated MLPs, refusing those that the mesh would get wrong, and putting others in their place."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import torch

from meshtwin.models.weights import ACTIVATIONS, MLPWeights

Forward: TypeAlias = Callable[[torch.Tensor], torch.Tensor]
ReadWeight: TypeAlias = Callable[[str], torch.Tensor]  # a projection's [out, in] weight, by the projection's name

_SEPARATE = ("gate_proj", "up_proj", "down_proj")
_FUSED = ("gate_up_proj", "down_proj")
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_ACTIVATION_NAMES = {*ACTIVATIONS, "swish", "gelu_new", "gelu_fast", "gelu_python", "gelu_python_tanh"}


@dataclass(frozen=True)
class Site:
    """A gated MLP of a model. Its weights are fetched anew each time, and nothing here holds them."""

    path: str
    projections: tuple[str, ...]
    activation: str
    read_weight: ReadWeight

    def read(self) -> MLPWeights:
        return _assemble([self.read_weight(name) for name in self.projections], self.activation)


class StoredMLP(torch.nn.Module):
    """A float32 MLP that reads its weights from the checkpoint at every call."""

    def __init__(self, site: Site, saves_weights: bool = True) -> None:
        super().__init__()
        self.site, self._saves_weights = site, saves_weights

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.site.read()(x.float()).to(x.dtype)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """A saved model must be whole."""
        for name in self.site.projections if self._saves_weights else ():
            destination[f"{prefix}{name}.weight"] = self.site.read_weight(name).to(torch.float32, copy=True)


class SwappedMLP(torch.nn.Module):
    """Stands in an MLP's place. It adopts the MLP's projections, so that the model's state dict stays whole."""

    def __init__(self, original: torch.nn.Module, compute: Forward) -> None:
        super().__init__()
        self.compute = compute
        self.training = original.training
        self._save_original = original._save_to_state_dict
        for name, child in original.named_children():
            self.add_module(name, child)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.compute(x)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self._save_original(destination, prefix, keep_vars)


def model_name(model: Any) -> str:
    return getattr(model, "name_or_path", "") or type(model).__name__


def check_config(name: str, config: Any) -> None:
    """Refuse what a Hugging Face config alone gives away."""
    if quantisation := getattr(config, "quantization_config", None):
        method = dict(quantisation).get("quant_method", "an unnamed method")
        raise ValueError(
            f"{name} is quantised with {getattr(method, 'value', method)}; "
            "use the unquantised checkpoint, whose weights the mesh rounds itself"
        )
    text = config.get_text_config()
    for key in _EXPERT_COUNTS:
        if getattr(text, key, None):
            raise ValueError(f"{name} is a mixture of experts ({key} = {getattr(text, key)}); use a dense model")
    activation = getattr(text, "hidden_activation", None) or getattr(text, "hidden_act", None)
    if isinstance(activation, str) and activation not in _ACTIVATION_NAMES:
        raise ValueError(f"{name} has the activation {activation!r}; the mesh computes SiLU, GELU and ReLU only")


def find_sites(model: torch.nn.Module) -> list[Site]:
    """The model's gated MLPs, in order."""
    name = model_name(model)
    if hasattr(getattr(model, "config", None), "get_text_config"):
        check_config(name, model.config)
    sites = []
    for path, module in model.named_modules():
        if isinstance(module, SwappedMLP):
            raise ValueError(f"{name} is on a mesh already; call undo() on what on_mesh returned first")
        if path.endswith("experts"):
            raise ValueError(f"{name} is a mixture of experts ({path}); use a dense model")
        if isinstance(module, StoredMLP):
            sites.append(module.site)
        elif path and (projections := _projections(module)):
            _check_parameters(f"{name}: {path}", module, projections)
            activation = _identify_activation(f"{name}: {path}", module, projections)
            sites.append(Site(path, projections, activation, partial(_weight_in_memory, module)))
    if not sites:
        raise ValueError(
            f"{name} has no gated MLP (gate_proj and up_proj, or gate_up_proj, then down_proj); "
            "use a model of the Llama, Mistral, Qwen, Gemma or Phi-3 family"
        )
    return sites


@contextmanager
def swapped(model: torch.nn.Module, sites: Sequence[Site], forwards: Sequence[Forward]) -> Iterator[None]:
    """Compute each site by its own function for a while."""
    originals = [model.get_submodule(site.path) for site in sites]
    try:
        for site, original, forward in zip(sites, originals, forwards, strict=True):
            set_module(model, site.path, SwappedMLP(original, forward))
        yield
    finally:
        for site, original in zip(sites, originals, strict=True):
            set_module(model, site.path, original)


def set_module(model: torch.nn.Module, path: str, module: torch.nn.Module) -> None:
    parent, _, name = path.rpartition(".")
    setattr(model.get_submodule(parent), name, module)


def _assemble(weights: Sequence[torch.Tensor], activation: str) -> MLPWeights:
    *first, down = weights
    gate, up = first if len(first) == 2 else first[0].chunk(2)
    return MLPWeights(gate.T, up.T, down.T, activation)


def _projections(module: torch.nn.Module) -> tuple[str, ...] | None:
    children = dict(module.named_children())
    return next((names for names in (_SEPARATE, _FUSED) if children.keys() >= set(names)), None)


def _weight_in_memory(module: torch.nn.Module, projection: str) -> torch.Tensor:
    weight = module.get_parameter(f"{projection}.weight")
    if weight.is_meta:
        raise ValueError(f"{projection} is offloaded or was never loaded; use meshtwin.models.load_model instead")
    return weight.detach().cpu()


def _check_parameters(where: str, module: torch.nn.Module, projections: tuple[str, ...]) -> None:
    for name in projections:
        linear = module.get_submodule(name)
        if type(linear) is not torch.nn.Linear:
            kind = f"{type(linear).__module__}.{type(linear).__name__}"
            raise ValueError(f"{where}.{name} is a {kind}; use unquantised weights, and merge adapters first")
        check_dtype(f"{where}.{name}", linear.weight)
        if linear.bias is not None:
            raise ValueError(f"{where}.{name} has a bias, and the mesh's MLP has none; use a model without mlp_bias")
    expected = {f"{name}.weight" for name in projections}
    if extra := [name for name, _ in module.named_parameters(remove_duplicate=False) if name not in expected]:
        raise ValueError(f"{where} has the parameter {extra[0]}, for which the mesh's MLP has no place")


def check_dtype(where: str, weight: torch.Tensor) -> None:
    if weight.dtype not in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(f"{where} is quantised to {weight.dtype}; use the unquantised checkpoint")


def _identify_activation(where: str, module: torch.nn.Module, projections: tuple[str, ...]) -> str:
    """Run the module on small weights of our own. Names alone would miss a scale, a clamp or a swap of gate and up."""
    generator = torch.Generator().manual_seed(0)

    def normal(rows: int) -> torch.Tensor:
        return torch.randn(rows, 8, generator=generator, dtype=torch.float64, device="cpu")

    weights = {f"{name}.weight": normal(16 if name == "gate_up_proj" else 8) for name in projections}
    x = (normal(8) * torch.logspace(-1, 2, 8, dtype=torch.float64, device="cpu")[:, None])[None]
    try:
        actual = torch.func.functional_call(module, weights, (x,))
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"{where} ({type(module).__name__}) is not a plain gated MLP: {error}") from error
    for activation, function in ACTIVATIONS.items():
        mlp = _assemble(list(weights.values()), activation)
        expected = (function(x @ mlp.gate) * (x @ mlp.up)) @ mlp.down
        if isinstance(actual, torch.Tensor) and torch.allclose(actual, expected, rtol=1e-6, atol=1e-6):
            return activation
    others = ", ".join(type(child).__name__ for name, child in module.named_children() if name not in projections)
    raise ValueError(
        f"{where} ({type(module).__name__}, with {others or 'no activation module'}) does not compute "
        "down(activation(gate) * up) for any activation that the mesh has: SiLU, GELU or ReLU"
    )
