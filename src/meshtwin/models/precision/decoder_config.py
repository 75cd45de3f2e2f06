"""A plan as the file that tt_transformers' demos take with `--decoder_config_file`."""

from __future__ import annotations

import json
from typing import Any

from meshtwin.models.precision.plan import Plan
from meshtwin.models.precision.presets import AttentionPrecision, LayerPrecision

_DTYPES = {"bfloat16": "BF16", "bfloat8_b": "BFP8", "bfloat4_b": "BFP4"}
# Its names also choose the register, which in our MLPs has 16 bits.
_IN_MLPS = {"LoFi": "LOFI", "HiFi2": "HIFI2_FP16"}
_IN_ATTENTION = {"LoFi": "LOFI", "HiFi2": "HIFI2", "HiFi4": "HIFI4"}


def decoder_config(plan: Plan) -> str:
    """For a plan from the search of a whole model, which keeps to the settings that the file can name."""
    decoders = dict(enumerate(map(_decoder, plan.attention, plan.layers)))
    return json.dumps({"decoders": decoders}, indent=2) + "\n"


def _decoder(attention: AttentionPrecision, mlp: LayerPrecision) -> dict[str, Any]:
    tensors = {"FF1_FF3": mlp.gate, "FF2": mlp.down, "WQKV": attention.wqkv, "WO": attention.wo}
    tensors["KV_CACHE"] = attention.cache
    fidelities = {
        "LI_FF1_FF3": _IN_MLPS[mlp.gate.fidelity],
        "LI_FF2": _IN_MLPS[mlp.down.fidelity],
        **dict.fromkeys(("LI_QKV_PREFILL", "LI_QKV_DECODE"), _IN_ATTENTION[attention.wqkv.fidelity]),
        **dict.fromkeys(("LI_O_PREFILL", "LI_O_DECODE"), _IN_ATTENTION[attention.wo.fidelity]),
        "SDPA_PREFILL": "HIFI4",
        "SDPA_DECODE": _IN_ATTENTION[attention.cache.fidelity],
    }
    return {"precision_cfg": {name: _DTYPES[each.dtype] for name, each in tensors.items()}, "fidelity_cfg": fidelities}
