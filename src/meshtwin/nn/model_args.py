"""Reads an MLP's settings and weights out of tt-metal's `ModelArgs` and a state dict."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from meshtwin.nn.lazy_weight import LazyWeight, grow
from meshtwin.nn.target import ttnn

# Our settings, and their keys in the model's config.
_KEYS = {
    "decode_w1_w3_prg_config": "FF1_3_TG_PROGCFG",
    "decode_w2_prg_config": "FF2_TG_PROGCFG",
    "prefill_w1_w3_prg_config": "PREFILL_MLP_W1_W3_PRG_CONFIG",
    "prefill_w2_prg_config": "PREFILL_MLP_W2_PRG_CONFIG",
    "ff1_out_reduce_scatter_memcfg": "FF1_OUT_REDUCE_SCATTER_MEMCFG",
    "ff2_out_reduce_scatter_memcfg": "FF2_OUT_REDUCE_SCATTER_MEMCFG",
    "sharded_attn_input_memcfg": "SHARDED_ATTN_INPUT_MEMCFG",
}
# A narrower model's decode entries describe tensors that this layer does not make. TTNN then picks the blocking.
_NARROWEST_TUNED_DIM = 8192
_NARROW_KEYS = {name: key for name, key in _KEYS.items() if not name.startswith("decode")} | {
    "ff2_out_reduce_scatter_memcfg": _KEYS["sharded_attn_input_memcfg"]
}


def check_mesh(args: Any, mesh: ttnn.MeshDevice) -> None:
    shape = list(args.cluster_shape)
    if sorted(shape) != [4, 8]:
        raise ValueError(
            f"from_model_args reads the settings of a Galaxy, 8x4 or 4x8, but args.cluster_shape is {shape}; "
            "build the layer from an MLP2DConfig, or on a line use MLP1D"
        )
    if mesh is not None and shape != list(mesh.shape):
        raise ValueError(f"args.cluster_shape is {shape}, but the mesh is {list(mesh.shape)}; make args for this mesh")


def read_settings(args: Any, layer_num: int) -> dict[str, Any]:
    # These enums are the keys of the model's precision tables, so they must be tt-metal's own.
    from models.tt_transformers.tt.model_config import OpGroup, TensorGroup

    model_config = args.get_model_config()
    precision, decoder = model_config["DECODERS_OPTIMIZATIONS"], max(layer_num, 0)
    keys = _KEYS if args.dim >= _NARROWEST_TUNED_DIM else _NARROW_KEYS
    dtypes = {"w1_w3": TensorGroup.FF1_FF3, "w2": TensorGroup.FF2, "activation": TensorGroup.ACTIVATION}
    kernels = {"ff1_3": OpGroup.LI_FF1_FF3, "ff2": OpGroup.LI_FF2}
    return {
        **{name: model_config.get(key) for name, key in keys.items()},
        **{
            f"{name}_dtype": precision.get_tensor_dtype(decoder_id=decoder, tensor=group)
            for name, group in dtypes.items()
        },
        **{
            f"{name}_compute_kernel_cfg": precision.get_math_fidelity(decoder_id=decoder, op=op, configuration=args)
            for name, op in kernels.items()
        },
        **{name: getattr(args, name) for name in ("dim", "hidden_dim", "max_batch_size", "ccl_dtype")},
        "mlp_activation_type": getattr(args, "mlp_activation_type", ttnn.UnaryOpType.SILU),
        "topology": args.ccl_topology(),
        "row_topology": ttnn.Topology.Linear,  # Tenstorrent's models sum along a row in a line's order, on a torus too
    }


def read_weights(
    args: Any, state_dict: Mapping[str, torch.Tensor], cache: Path | str | None, layer_num: int, prefix: str | None
) -> tuple[LazyWeight, LazyWeight, LazyWeight]:
    """w1, w2 and w3, with hidden padded to `args.hidden_dim`. Their dtypes are left to the settings."""
    if prefix is None:
        prefix = args.get_state_dict_prefix("MLP", layer_num)
    folder = None if args.dummy_weights or cache is None else Path(cache, prefix)

    def read(name: str, *shape: int) -> LazyWeight:
        key = f"{prefix}.{name}.weight"
        if key not in state_dict:
            raise KeyError(f"state_dict has no {key!r}; check layer_num and state_dict_prefix")
        stored = state_dict[key]
        dim, hidden = stored.shape[-2:] if name == "w2" else reversed(stored.shape[-2:])
        if dim != args.dim or hidden > args.hidden_dim:
            raise ValueError(
                f"{key} has shape {list(stored.shape)}, which does not suit args.dim={args.dim} and "
                f"args.hidden_dim={args.hidden_dim}; the state dict is another model's"
            )
        return LazyWeight(grow(stored.mT, shape), None if folder is None else (folder, name), dtype=None)

    up = args.dim, args.hidden_dim
    return read("w1", *up), read("w2", *reversed(up)), read("w3", *up)
