"""Finding a model's gated MLPs, refusing those that the mesh would get wrong, and putting others in their place."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import torch

from meshtwin.models.checkpoint.weights import ACTIVATIONS, MLPWeights
from meshtwin.models.families.table import FAMILIES, experts_of

Forward: TypeAlias = Callable[[torch.Tensor], torch.Tensor]
ReadWeight: TypeAlias = Callable[[str], torch.Tensor]  # a projection's [out, in] weight, by the projection's name

FLOAT_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_SEPARATE = ("gate_proj", "up_proj", "down_proj")
_FUSED = ("gate_up_proj", "down_proj")
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_ACTIVATION_NAMES = {*ACTIVATIONS, "swish", "gelu_new", "gelu_fast", "gelu_python", "gelu_python_tanh"}


@dataclass(frozen=True)
class MlpSite:
    """A gated MLP of a model. Its weights are fetched anew each time, and nothing here holds them."""

    path: str
    projections: tuple[str, ...]
    shapes: tuple[torch.Size, ...]
    activation: str
    read_weight: ReadWeight

    def read(self) -> MLPWeights:
        return _assemble([self.read_weight(name) for name in self.projections], self.activation)


class StoredMLP(torch.nn.Module):
    """A float32 MLP that reads its weights from the checkpoint at every call, until a state dict gives it others."""

    def __init__(self, site: MlpSite, saves_weights: bool = True) -> None:
        super().__init__()
        self._stored, self._saves_weights = site, saves_weights
        self._given: dict[str, torch.Tensor] = {}

    @property
    def site(self) -> MlpSite:
        return replace(self._stored, read_weight=self._weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.site.read()(x.float()).to(x.dtype)

    def _weight(self, projection: str) -> torch.Tensor:
        return self._given[projection] if projection in self._given else self._stored.read_weight(projection)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """A saved model must be whole."""
        for name in self._stored.projections if self._saves_weights else ():
            destination[f"{prefix}{name}.weight"] = self._weight(name).to(torch.float32, copy=True)

    def _load_from_state_dict(
        self, state: Any, prefix: str, metadata: Any, strict: bool, missing: Any, unexpected: Any, errors: Any
    ) -> None:
        keys = [f"{prefix}{name}.weight" for name in self._stored.projections]
        unexpected += [key for key in state if key.startswith(prefix) and key not in keys]
        for key, name, shape in zip(keys, self._stored.projections, self._stored.shapes, strict=True):
            if key not in state:
                missing.append(key)
            elif state[key].shape != shape:
                errors.append(f"size mismatch for {key}: expected {list(shape)}, got {list(state[key].shape)}")
            else:
                self._given[name] = state[key].detach().to("cpu", torch.float32, copy=True)


class _Substitute:
    """Takes the place of an MLP's `forward`. The module itself stays, with its hooks and its state dict."""

    def __init__(self, original: Forward, compute: Forward) -> None:
        self.original, self._compute = original, compute

    def __call__(self, *args: torch.Tensor, **kwargs: torch.Tensor) -> torch.Tensor:
        """The input's name is the original's, which differs between families."""
        return self._compute(*(inspect.signature(self.original).bind(*args, **kwargs).args if kwargs else args))


class _Unhooked(torch.nn.Module):
    """An MLP's own arithmetic, out of sight of the hooks on it."""

    def __init__(self, mlp: torch.nn.Module) -> None:
        super().__init__()
        self.mlp = mlp

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        forward = self.mlp.forward
        return (forward.original if isinstance(forward, _Substitute) else forward)(x)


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
    for key in () if experts_of(config) else _EXPERT_COUNTS:
        if getattr(text, key, None):
            known = ", ".join(each.title for each in FAMILIES.values() if each.experts)
            raise ValueError(
                f"{name} is a mixture of experts ({key} = {getattr(text, key)}) of the model_type "
                f"{config.model_type!r}; use a dense model, or one of {known}"
            )
    activation = getattr(text, "hidden_activation", None) or getattr(text, "hidden_act", None)
    if isinstance(activation, str) and activation not in _ACTIVATION_NAMES:
        raise ValueError(f"{name} has the activation {activation!r}; the mesh computes SiLU, GELU and ReLU only")


def check_dense(name: str, config: Any) -> None:
    if experts_of(config):
        raise ValueError(
            f"{name} is a mixture of experts, which runs on a mesh only as a whole; use load_on_mesh, "
            "or generate, eval or tune with --on-mesh all"
        )


def find_sites(model: torch.nn.Module) -> list[MlpSite]:
    """The model's gated MLPs, in order."""
    name = model_name(model)
    if hasattr(getattr(model, "config", None), "get_text_config"):
        check_dense(name, model.config)
        check_config(name, model.config)
    sites = []
    for path, module in model.named_modules():
        check_not_swapped(name, module)
        if path.endswith("experts"):
            raise ValueError(f"{name} is a mixture of experts ({path}); use a dense model")
        if path and is_gated_mlp(module):
            sites.append(site_of(name, path, module))
    if not sites:
        raise ValueError(
            f"{name} has no gated MLP (gate_proj and up_proj, or gate_up_proj, then down_proj); "
            "use a model of the Llama, Mistral, Qwen, Gemma or Phi-3 family"
        )
    return sites


def is_gated_mlp(module: torch.nn.Module) -> bool:
    return isinstance(module, StoredMLP) or _projections(module) is not None


def site_of(name: str, path: str, module: torch.nn.Module) -> MlpSite:
    """One MLP of the model of this name, as it is now."""
    if isinstance(module, StoredMLP):
        return module.site
    where, projections = f"{name}: {path}", _projections(module)
    if projections is None:
        raise ValueError(f"{where} has lost a projection, and is no longer a gated MLP; undo on_mesh first")
    _check_parameters(where, module, projections)
    check_hooks(where, module)
    shapes = tuple(module.get_parameter(f"{each}.weight").shape for each in projections)
    activation = _identify_activation(where, module, projections)
    return MlpSite(path, projections, shapes, activation, partial(_weight_in_memory, module))


def check_not_swapped(name: str, module: torch.nn.Module) -> None:
    if isinstance(module.forward, _Substitute):
        raise ValueError(f"{name} is on a mesh already; call undo() on what on_mesh returned first")


def check_hooks(where: str, module: torch.nn.Module) -> None:
    """The mesh computes the MLP as a whole, so its parts are never called."""
    for name, part in module.named_children():
        if part._forward_hooks or part._forward_pre_hooks:
            raise ValueError(f"{where}.{name} has a forward hook, which the mesh would never call; hook the whole MLP")


@contextmanager
def swapped(model: torch.nn.Module, sites: Sequence[MlpSite], forwards: Sequence[Forward]) -> Iterator[None]:
    """Compute each site by its own function for a while."""
    modules = [model.get_submodule(site.path) for site in sites]
    patches = [vars(module).get("forward") for module in modules]  # such as accelerate's
    try:
        for module, forward in zip(modules, forwards, strict=True):
            vars(module)["forward"] = _Substitute(module.forward, forward)
        yield
    finally:
        for module, patch in zip(modules, patches, strict=True):
            vars(module).pop("forward", None)
            if patch is not None:
                vars(module)["forward"] = patch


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
    if weight.dtype not in FLOAT_DTYPES:
        raise ValueError(f"{where} is quantised to {weight.dtype}; use the unquantised checkpoint")


def _identify_activation(where: str, module: torch.nn.Module, projections: tuple[str, ...]) -> str:
    """Run the module on small weights of our own. Names alone would miss a scale, a clamp or a swap of gate and up."""
    generator = torch.Generator().manual_seed(0)

    def normal(rows: int) -> torch.Tensor:
        return torch.randn(rows, 8, generator=generator, dtype=torch.float64, device="cpu")

    weights = {f"{name}.weight": normal(16 if name == "gate_up_proj" else 8) for name in projections}
    x = (normal(8) * torch.logspace(-1, 2, 8, dtype=torch.float64, device="cpu")[:, None])[None]
    try:
        actual = torch.func.functional_call(_Unhooked(module), {f"mlp.{key}": weights[key] for key in weights}, (x,))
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
