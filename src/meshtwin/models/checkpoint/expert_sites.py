"""Finding a model's mixtures of experts, and reading their weights in any of the forms that checkpoints have."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Protocol

import torch

from meshtwin.models.checkpoint import mxfp4
from meshtwin.models.checkpoint.mixture import DOWN, GATE, UP, Mixture, MixtureWeights
from meshtwin.models.checkpoint.weights import ACTIVATIONS
from meshtwin.models.families.table import FAMILIES, Experts
from meshtwin.models.mlps.sites import MlpSite, is_gated_mlp, site_of

_COUNTS = "num_local_experts", "num_experts"
_SWIGLU = {"swiglu_limit": 7.0, "swiglu_alpha": 1.702}  # older configs leave these to the model's code


class Files(Protocol):
    """A checkpoint's tensors, under the names that its files give them."""

    name: str

    def holds(self, name: str) -> bool: ...

    def tensor(self, name: str, shape: Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor: ...


@dataclass(frozen=True)
class ExpertSite:
    """A layer's mixture of experts. Its weights are fetched anew each time, and nothing here holds them."""

    path: str
    mixture: Mixture
    names: Experts
    scale: float  # of its result, which is folded into the weights
    files: Files

    def read(self) -> MixtureWeights:
        (experts, _, dim, hidden, *_), layer = self.mixture, self.path.rpartition(".")[0]
        pairs = [(f"{layer}.{module}", router) for module in self.names.modules for router in self.names.routers]
        path, router = next((each for each in pairs if self.files.holds("{}.{}.weight".format(*each))), pairs[0])
        weight = self.files.tensor(f"{path}.{router}.weight", (experts, dim)).T
        matrix = partial(self._scaled, self._reader(path))
        if not self.names.as_gpt_oss:
            return MixtureWeights(self.mixture, weight, matrix)
        first, down = self.names.stacked[0]
        both = self.files.tensor(f"{path}.{first}_bias", (experts, 2 * hidden))
        biases = both[:, GATE::2], both[:, UP::2], self.files.tensor(f"{path}.{down}_bias", (experts, dim)) * self.scale
        return MixtureWeights(
            self.mixture, weight, matrix, self.files.tensor(f"{path}.{router}.bias", [experts]), biases
        )

    @torch.no_grad()
    def decode_into(self, model: torch.nn.Module) -> None:
        """Gives transformers' model the experts that are stored in MXFP4, if these are."""
        first, down = (f"{self.path}.{name}" for name in self.names.stacked[0])
        if self.names.as_gpt_oss and any(self.files.holds(f"{each}_blocks") for each in (first, down)):
            both, weights = model.get_parameter(first), self.read()
            for projection, stack in enumerate((both[..., GATE::2], both[..., UP::2], model.get_parameter(down))):
                stack.copy_(weights.stacked(projection))

    def _scaled(self, read: Callable[[int, int], torch.Tensor], projection: int, expert: int) -> torch.Tensor:
        matrix = read(projection, expert).T
        return matrix.float() * self.scale if projection == DOWN and self.scale != 1 else matrix

    def _reader(self, path: str) -> Callable[[int, int], torch.Tensor]:
        """Gives a matrix as [outputs, inputs], by projection and expert."""
        names, files, (experts, _, dim, hidden, *_) = self.names, self.files, self.mixture
        stacks = next((each for each in names.stacked if files.holds(f"{path}.{each[0]}")), None)
        if stacks is None and names.apart:
            shapes = (hidden, dim), (hidden, dim), (dim, hidden)
            return lambda at, expert: files.tensor(f"{path}.experts.{expert}.{names.apart[at]}.weight", shapes[at])
        tensor = cache(files.tensor)

        def read(projection: int, expert: int) -> torch.Tensor:
            name = f"{path}.{(stacks or names.stacked[0])[projection == DOWN]}"
            outputs, inputs = (dim, hidden) if projection == DOWN else (2 * hidden, dim)
            half = slice(projection * hidden, (projection + 1) * hidden)
            rows = slice(None) if projection == DOWN else slice(projection, None, 2) if names.as_gpt_oss else half
            if not names.as_gpt_oss:
                return tensor(name, (experts, outputs, inputs))[expert, rows]
            if not files.holds(f"{name}_blocks"):
                return tensor(name, (experts, inputs, outputs))[expert].T[rows]
            shape = experts, outputs, -(-inputs // mxfp4.BLOCK)
            blocks = tensor(f"{name}_blocks", (*shape, mxfp4.BLOCK // 2), torch.uint8)[expert, rows]
            return mxfp4.decoded(blocks, tensor(f"{name}_scales", shape, torch.uint8)[expert, rows])[:, :inputs]

        return read


def find_expert_sites(files: Files, skeleton: Any, names: Experts) -> list[MlpSite | ExpertSite]:
    """One for each layer. Among the mixtures, Qwen3-MoE may have plain MLPs."""
    config, sites = skeleton.config, list[MlpSite | ExpertSite]()
    scale = FAMILIES[config.model_type].multipliers(config).residual
    for index, layer in enumerate(skeleton.model.layers):
        module = next(each for each in names.modules if hasattr(layer, each))
        path, found = f"model.layers.{index}.{module}", getattr(layer, module)
        if is_gated_mlp(found):
            sites.append(site_of(files.name, path, found))
        else:
            sites.append(ExpertSite(path, _mixture(files.name, config, names), names, scale, files))
    if not sites:
        raise ValueError(f"{files.name} has num_hidden_layers = {config.num_hidden_layers}; it needs 1 or more")
    return sites


def _mixture(name: str, config: Any, names: Experts) -> Mixture:
    experts = next((getattr(config, key) for key in _COUNTS if hasattr(config, key)), 0)
    if type(top_k := config.num_experts_per_tok) is not int or not 1 <= top_k <= experts:
        raise ValueError(f"{name} has num_experts_per_tok = {top_k!r}; it must be from 1 to its {experts} experts")
    limit, alpha = (getattr(config, key, default) for key, default in _SWIGLU.items())
    activation = "silu" if names.as_gpt_oss or config.hidden_act == "swish" else config.hidden_act
    if activation not in ACTIVATIONS:
        raise ValueError(f"{name} has hidden_act = {activation!r}; the mesh's experts have {', '.join(ACTIVATIONS)}")
    normalize = names.normalize is None or bool(getattr(config, names.normalize))
    sizes = config.hidden_size, getattr(config, names.width)
    return Mixture(experts, top_k, *sizes, normalize, activation, (limit, alpha) if names.as_gpt_oss else None)
