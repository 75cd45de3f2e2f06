"""A checkpoint as an `nn.Transformer`. Weights are read and placed a part at a time."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch

import meshtwin as ttnn
from meshtwin import nn
from meshtwin.models.checkpoint.loading import Checkpoint
from meshtwin.models.checkpoint.mixture import MixtureWeights
from meshtwin.models.families.architecture import Architecture
from meshtwin.models.mesh import build_layer, build_mixture, dtype_of, is_line, mesh_name
from meshtwin.models.precision.presets import (
    FP16_PREFILL,
    AttentionPrecision,
    LayerPrecision,
    ModelPrecision,
    Setting,
    has_fp16_norms,
)
from meshtwin.models.progress import Progress, silent
from meshtwin.nn.footprint import Footprint
from meshtwin.nn.layer import compute_config, in_turn

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_GALAXY_CHIPS = 32


class Layout:
    """What a model would take on a mesh, from its config alone."""

    def __init__(
        self, checkpoint: Checkpoint, mesh: ttnn.MeshDevice, precision: ModelPrecision, context: int | None
    ) -> None:
        self.checkpoint, self.mesh, self.precision = checkpoint, mesh, precision
        self.architecture = Architecture.of(checkpoint)
        self.context = self.architecture.context(context)

    def dram_bytes(self, users: int) -> tuple[int, int]:
        """What the weights, and the caches, take on each chip."""
        model, precision = self.architecture, self.precision
        size = Footprint(self.mesh, model.dim, model.n_heads, model.n_kv_heads, model.head_dim)
        weights = size.embedding(model.vocabulary) + size.head(model.vocabulary, dtype_of(precision.head))
        weights += size.rotary(self.context) + (2 * model.layers + 1) * size.norm()
        weights += sum(size.attention(dtype_of(each.wqkv), dtype_of(each.wo)) for each in precision.attention)
        for mixture, each in zip(model.mixtures, precision.mlp, strict=True):
            if mixture is None:
                weights += size.mlp(model.hidden_dim, *map(dtype_of, each))
            else:
                weights += size.moe(mixture.experts, mixture.hidden_dim, *map(dtype_of, each))
        return weights, sum(size.cache(users, self.context, dtype_of(each.cache)) for each in precision.attention)

    def check_fit(self, users: int, held: int = 0) -> None:
        """`held` is what the model has on each chip already."""
        dram = ttnn.get_memory_view(self.mesh, ttnn.BufferType.DRAM)
        free, (weights, caches) = dram.num_banks * dram.total_bytes_free_per_bank + held, self.dram_bytes(users)
        if weights + caches > free:
            raise ValueError(
                f"{self.checkpoint.name} needs {(weights + caches) / 1e9:.4g} GB of DRAM on each chip of mesh "
                f"{mesh_name(self.mesh)}, which has {free / 1e9:.4g} GB free. Of that, {caches / 1e9:.4g} GB is the "
                f"cache for {users} x {self.context} positions; use more chips, a lower precision or fewer positions"
            )


class Decoder(Layout):
    """Builds `transformer`, and changes its precision. Activations have the dtypes that tt_transformers gives them."""

    @in_turn
    def __init__(
        self,
        checkpoint: Checkpoint,
        mesh: ttnn.MeshDevice,
        precision: ModelPrecision,
        context: int | None = None,
        progress: Progress = silent,
        **options: Any,
    ) -> None:
        """`options` are those of `nn.Transformer`."""
        super().__init__(checkpoint, mesh, precision, context)
        model = self.architecture
        self._terms_dtype = ttnn.bfloat16 if is_line(mesh) else ttnn.bfloat8_b
        self.check_fit(options.get("users", 1))
        checkpoint.check_finite()
        with ExitStack() as unless_finished:

            def kept(part: Any) -> Any:
                unless_finished.callback(part.deallocate)
                return part

            blocks = []
            for index in range(model.layers):
                progress("Placing weights", index, model.layers + 1)
                parts = [
                    kept(self._norm(f"model.layers.{index}.input_layernorm")),
                    kept(self._attention(index, precision.attention[index])),
                    kept(self._norm(f"model.layers.{index}.post_attention_layernorm")),
                    kept(self._mlp(index, precision.mlp[index])),
                ]
                blocks.append(nn.TransformerBlock(*parts))
            progress("Placing weights", model.layers, model.layers + 1)
            embedding = kept(self._embedding())
            frequencies = model.frequencies.to("meta") if ttnn.is_dry_run() else model.frequencies
            rotary = nn.Rotary(frequencies, model.head_dim, self.context, scale=model.rope_scale, mesh_device=mesh)
            ending = kept(self._norm("model.norm")), kept(self._head(precision.head))
            self.transformer = nn.Transformer(embedding, kept(rotary), blocks, *ending, **options)
            unless_finished.pop_all()

    def set_precision(self, precision: ModelPrecision) -> None:
        """Place again just the parts whose settings differ. Sequences must then be prefilled again."""
        for kind, build in (("attention", self._attention), ("mlp", self._mlp)):
            for index, wanted in enumerate(getattr(precision, kind)):
                if wanted != (present := getattr(self.precision, kind))[index]:
                    self.transformer.replace(f"layers.{index}.{kind}", build(index, wanted))
                    change: dict[str, Any] = {kind: (*present[:index], wanted, *present[index + 1 :])}
                    self.precision = self.precision._replace(**change)  # true even if a later part fails
        if precision.head != self.precision.head:
            self.transformer.replace("head", self._head(precision.head))
        self.precision = precision

    def _embedding(self) -> nn.Embedding:
        table = _times(self.checkpoint.weight(_EMBEDDING), self.architecture.multipliers.embedding)
        return nn.Embedding(nn.LazyWeight(table), mesh_device=self.mesh)

    def _norm(self, path: str) -> nn.RMSNorm:
        weight = nn.LazyWeight(self.checkpoint.weight(f"{path}.weight"))
        on_a_galaxy = self.mesh.get_num_devices() == _GALAXY_CHIPS
        fp16 = on_a_galaxy or (".layers." in path and has_fp16_norms(self.checkpoint.name))
        compute = compute_config("HiFi2", fp32_dest_acc_en=not fp16)
        return nn.RMSNorm(weight, self.architecture.epsilon, mesh_device=self.mesh, compute_kernel_config=compute)

    def _attention(self, index: int, precision: AttentionPrecision) -> nn.Attention:
        model, path = self.architecture, f"model.layers.{index}.self_attn"
        present = {name for name, _ in self.checkpoint.skeleton.get_submodule(path).named_parameters()}

        def joined(*names: str) -> torch.Tensor:
            whole = torch.cat([self.checkpoint.weight(f"{path}.{name}") for name in names if name in present])
            return _times(whole, model.multipliers.residual) if names[0].startswith("o_proj") else whole

        def optional(*names: str) -> nn.LazyWeight | None:
            return nn.LazyWeight(joined(*names)) if present.intersection(names) else None

        fp16 = compute_config(precision.wqkv.fidelity, fp32_dest_acc_en=False)
        into = "q_proj", "k_proj", "v_proj", "qkv_proj"
        return nn.Attention(
            nn.LazyWeight(joined(*(f"{each}.weight" for each in into)).T, dtype=dtype_of(precision.wqkv)),
            nn.LazyWeight(joined("o_proj.weight").T, dtype=dtype_of(precision.wo)),
            n_heads=model.n_heads,
            n_kv_heads=model.n_kv_heads,
            qkv_bias=optional(*(f"{each}.bias" for each in into)),
            out_bias=optional("o_proj.bias"),
            q_norm=optional("q_norm.weight"),
            k_norm=optional("k_norm.weight"),
            norm_epsilon=model.epsilon,
            rotary_dim=2 * len(model.frequencies),
            window=model.windows[index],
            scale=model.multipliers.scores,
            sinks=optional("sinks"),
            mesh_device=self.mesh,
            cache_dtype=dtype_of(precision.cache),
            ccl_dtype=self._terms_dtype,
            qkv_compute_kernel_cfg=_attention_compute(precision.wqkv),
            prefill_qkv_compute_kernel_cfg=fp16 if precision.wqkv.variant == FP16_PREFILL else None,
            out_compute_kernel_cfg=_attention_compute(precision.wo),
            decode_compute_kernel_cfg=_attention_compute(precision.cache),
        )

    def _mlp(self, index: int, precision: LayerPrecision) -> nn.MLP1D | nn.MLP2D | nn.MoE:
        dtypes = dict.fromkeys(("ff1_3_out_dtype", "ccl_dtype"), self._terms_dtype)
        weights = self.checkpoint.sites[index].read()
        if isinstance(weights, MixtureWeights):
            return build_mixture(weights, self.mesh, precision, ccl_dtype=self._terms_dtype)
        # With all of its tensors in DRAM, a product of one row gets the same blocks whatever its width.
        return build_layer(weights, self.mesh, precision, decode_product_memcfg=ttnn.DRAM_MEMORY_CONFIG, **dtypes)

    def _head(self, setting: Setting) -> nn.LMHead:
        matrix = _times(self.checkpoint.weight(_HEAD), self.architecture.multipliers.logits)
        weight = nn.LazyWeight(matrix.T, dtype=dtype_of(setting))
        compute = compute_config(setting.fidelity, fp32_dest_acc_en=False)
        logits = ttnn.bfloat16 if setting.dtype == "bfloat16" else ttnn.bfloat8_b
        return nn.LMHead(weight, mesh_device=self.mesh, dtype=logits, compute_kernel_config=compute)


def _times(weight: torch.Tensor, multiplier: float) -> torch.Tensor:
    """A model's multipliers are folded into its weights, before those are rounded."""
    return weight if multiplier == 1 else weight.to(torch.float32, copy=True).mul_(multiplier)


def _attention_compute(setting: Setting) -> ttnn.WormholeComputeKernelConfig:
    """What tt_transformers means by a fidelity's name. Only a decode's softmax heeds the approximation."""
    config = compute_config(setting.fidelity, fp32_dest_acc_en=setting.fidelity != "LoFi")
    config.math_approx_mode = setting.fidelity == "HiFi2"
    return config
