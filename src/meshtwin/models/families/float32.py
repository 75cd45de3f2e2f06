"""A whole model in PyTorch, a part at a time, under the names that `nn.Transformer` gives its parts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

import meshtwin as ttnn
from meshtwin.models.checkpoint.expert_sites import ExpertSite
from meshtwin.models.checkpoint.loading import Checkpoint
from meshtwin.models.checkpoint.weights import MLPWeights
from meshtwin.models.evaluate.under_test import Tick
from meshtwin.models.families.table import FAMILIES
from meshtwin.models.mesh import rounded, with_rounded_experts, with_rounded_weights
from meshtwin.models.mlps.sites import Forward, MlpSite
from meshtwin.models.precision.presets import AttentionPrecision, LayerPrecision, ModelPrecision

Trace = dict[str, torch.Tensor]  # a window's [rows, dim], by the name of the stage, such as "layers.0.mlp.out"
_BYTES_TO_STAY = 7  # of the GPU for each parameter: its own four, the mesh's two, and room to work


class Branch(NamedTuple):
    """Attention or an MLP, with its norm: x + compute(norm(x))."""

    layer: int
    part: str
    norm: Forward
    compute: Callable[..., torch.Tensor]  # a mixture of experts may also be given the choice that it is to follow
    choose: Forward | None = None  # of a mixture: whether each row goes to each expert

    @property
    def name(self) -> str:
        return f"layers.{self.layer}.{self.part}"

    @property
    def choice(self) -> str:
        """The name of the stage that is not zero where a row went to an expert."""
        return f"{self.name}.router.out"


class Float32:
    """The arithmetic is that of transformers' modules. With `rounding`, weights are rounded as they are used.

    It takes and gives tensors on the host. With the cuda back end, attention, MLPs and head compute on the GPU.
    Their weights stay there if they fit beside the mesh's, and otherwise go there at each use.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.model, self._sites = checkpoint.load_model().requires_grad_(False), checkpoint.sites
        self.norm, self._times = (
            self.model.model.norm,
            FAMILIES[checkpoint.config.model_type].multipliers(checkpoint.config),
        )
        self._rows, self._arguments = 0, list[dict[str, Any]]()
        self._device = torch.device("cuda" if ttnn.get_backend() == "cuda" and torch.cuda.is_available() else "cpu")
        needed = _BYTES_TO_STAY * checkpoint.skeleton.num_parameters()
        self._weights_stay = self._device.type == "cuda" and needed < torch.cuda.mem_get_info()[0]
        self._staying: dict[object, Any] = {}

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model.model.embed_tokens(tokens) * self._times.embedding

    def head(self, x: torch.Tensor, rounding: ModelPrecision | None = None) -> torch.Tensor:
        weight = self._weights("head", lambda: self.model.lm_head.weight).T
        weight = weight if rounding is None else rounded(weight, rounding.head).float()
        return (x.to(self._device) * self._times.logits @ weight).cpu()

    def branches(self, rows: int, rounding: ModelPrecision | None = None) -> list[Branch]:
        return list(self._branches(rows, rounding))

    def trace(self, tokens: torch.Tensor, tick: Tick, rounding: ModelPrecision | None = None) -> Trace:
        """Every stage up to the head's input, "norm.out"."""
        x, trace = self.embed(tokens), {}
        for branch in self._branches(len(tokens), rounding):
            if branch.part == "attention":
                tick()
            trace[f"{branch.name}_norm.input"] = x
            trace[f"{branch.name}_norm.out"] = normed = branch.norm(x)
            if branch.choose is not None:
                trace[branch.choice] = branch.choose(normed)
            trace[f"{branch.name}.out"] = out = branch.compute(normed)
            x = x + out
        return trace | {"norm.input": x, "norm.out": self.norm(x)}

    def _branches(self, rows: int, rounding: ModelPrecision | None) -> Iterator[Branch]:
        for index, (layer, arguments) in enumerate(zip(self.model.model.layers, self._masks(rows), strict=True)):
            attention = partial(
                self._attend, layer.self_attn, arguments, rounding.attention[index] if rounding else None
            )
            yield Branch(index, "attention", layer.input_layernorm, attention)
            site, norm, precision = self._sites[index], layer.post_attention_layernorm, rounding and rounding.mlp[index]
            if isinstance(site, ExpertSite):
                yield Branch(index, "mlp", norm, partial(self._mixture, site, precision), partial(self._choose, site))
            else:
                yield Branch(index, "mlp", norm, partial(self._mlp, site, precision))

    def _mlp(self, site: MlpSite, rounding: LayerPrecision | None, x: torch.Tensor) -> torch.Tensor:
        gate, up, down = self._weights(site.path, lambda: site.read().matrices)
        mlp = MLPWeights(gate, up, down, site.activation)
        return (mlp if rounding is None else with_rounded_weights(mlp, rounding))(x.to(self._device)).cpu()

    def _mixture(
        self, site: ExpertSite, rounding: LayerPrecision | None, x: torch.Tensor, chosen: torch.Tensor | None = None
    ) -> torch.Tensor:
        mixture = site.read() if rounding is None else with_rounded_experts(site.read(), rounding)
        return mixture(x.to(self._device), None if chosen is None else chosen.to(self._device) != 0).cpu()

    def _choose(self, site: ExpertSite, x: torch.Tensor) -> torch.Tensor:
        return site.read().choose(x.to(self._device)).cpu()

    def _attend(
        self, module: Any, arguments: dict[str, Any], rounding: AttentionPrecision | None, x: torch.Tensor
    ) -> torch.Tensor:
        weights = dict(self._weights(module, lambda: dict(module.named_parameters())))
        for name, weight in weights.items():
            if rounding is not None and name.endswith("_proj.weight"):
                weights[name] = rounded(weight.T, rounding.wo if name.startswith("o_") else rounding.wqkv).float().T
        out = torch.func.functional_call(module, weights, *self._moved(((x[None],), arguments)))[0][0]
        return out.cpu() * self._times.residual

    def _weights(self, key: object, read: Callable[[], Any]) -> Any:
        if (weights := self._staying.get(key)) is None:
            weights = self._moved(read())
            self._staying |= {key: weights} if self._weights_stay else {}
        return weights

    def _moved(self, tensors: Any) -> Any:
        return tree_map_only(torch.Tensor, lambda each: each.to(self._device), tensors)

    def _masks(self, rows: int) -> list[dict[str, Any]]:
        """The mask and the angles that the model gives each layer, seen in a pass in which the layers do nothing."""

        def note(hidden_states: torch.Tensor, **arguments: Any) -> torch.Tensor:
            self._arguments.append({key: arguments[key] for key in ("attention_mask", "position_embeddings")})
            return hidden_states

        if rows != self._rows:
            self._rows, self._arguments, layers = rows, [], self.model.model.layers
            try:
                for layer in layers:
                    layer.forward = note
                self.model.model(torch.zeros(1, rows, dtype=torch.long), use_cache=False)
            finally:
                for layer in layers:
                    vars(layer).pop("forward", None)
        return self._arguments


def pull_back(compute: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor, gradients: torch.Tensor) -> Any:
    """`compute(x)`, and the gradients at x that these, [any number, rows, width], at its output give."""
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        out = compute(x)
        return out.detach(), torch.stack(
            [torch.autograd.grad(out, x, each, retain_graph=True)[0] for each in gradients]
        )
