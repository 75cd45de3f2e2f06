"""tt-metal's mixtures of experts, shrunk. Each function makes what one model loads, and returns its variables."""

import json
import shutil
from pathlib import Path

import offline
import torch
import transformers

GPT_OSS = ["models/demos/gpt_oss/tests/unit/test_modules.py", "-k"]
_DEEPSEEK = "models/demos/deepseek_v3"
DEEPSEEK = [
    *(f"{_DEEPSEEK}/tests/test_{name}.py" for name in ("moe", "moe_gate")),
    *(
        f"{_DEEPSEEK}/tests/unit/test_{name}.py"
        for name in ("topk", "scatter", "gather", "tilize", "untilize", "reduce")
    ),
    *("-k", "not real", "-p", "fast_approx_plugin"),
]
MIXTRAL = ["models/tt_transformers/tests/mixtral/test_mixtral_moe.py"]


def gpt_oss(work: Path, tt_metal: Path) -> dict[str, str]:
    """Its tests make their own random weights."""
    if not hasattr(transformers, "GptOssConfig"):
        raise SystemExit(f"gpt-oss needs transformers 4.55, and this is {transformers.__version__}")
    config = transformers.GptOssConfig(num_local_experts=4, num_hidden_layers=2, vocab_size=4096, swiglu_limit=7.0)
    config.rope_scaling["original_max_position_embeddings"] = 4096  # the checkpoint has both, and the defaults neither
    config.save_pretrained(folder := work / "gpt-oss-20b")
    return {"HF_MODEL": str(folder), "TT_CACHE_PATH": str(work / "weights" / folder.name)}


def deepseek(work: Path, tt_metal: Path) -> dict[str, str]:
    """The checkout's own config and code, with fewer and narrower experts."""
    reference = tt_metal / _DEEPSEEK / "reference"
    (folder := work / "deepseek-v3").mkdir(exist_ok=True)
    shutil.copyfile(reference / "configuration_deepseek.py", folder / "configuration_deepseek.py")
    config = json.loads((reference / "config.json").read_bytes()) | {
        "n_routed_experts": 64,
        "moe_intermediate_size": 64,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return {
        "DEEPSEEK_V3_HF_MODEL": str(folder),
        "DEEPSEEK_V3_CACHE": str(work / "weights" / folder.name),
        "HF_MODULES_CACHE": str(work / "modules"),
        "MESH_DEVICE": "TG",
    }


def mixtral(work: Path, tt_metal: Path) -> dict[str, str]:
    """One random layer, with an eighth of the experts' width."""
    if not (folder := work / "Mixtral-8x7B-v0.1").exists():
        torch.manual_seed(0)
        config = transformers.MixtralConfig(num_hidden_layers=1, intermediate_size=1792, vocab_size=4096)
        offline.save_random_model(config, folder)
    return {"HF_MODEL": str(folder), "TT_CACHE_PATH": str(work / "weights" / folder.name)}
