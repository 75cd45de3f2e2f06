"""What tt-metal's Llama-70B for the Galaxy loads: layers of the real size with random weights, and few words."""

import json
from base64 import b64encode
from pathlib import Path

import torch

DEMO = "models/demos/llama3_70b_galaxy"
UNIT_TESTS = "llama_ops", "llama_topk", "llama_mlp", "llama_rms_norm", "llama_attention", "llama_attention_prefill"
TESTS = [
    *(f"{DEMO}/tests/unit_tests/test_{name}.py" for name in (*UNIT_TESTS, "lm_head")),
    f"{DEMO}/tests/test_llama_decoder.py",
]
_PARAMS = f"{DEMO}/model_params/Llama-3.3-70B-Instruct"
_VOCABULARY, _HIDDEN, _LAYERS = 1024, 28672, 2


def prepare(work: Path, tt_metal: Path) -> dict[str, str]:
    """Tests with dummy weights read a params.json by a relative path, and find ours if they run in `work`."""
    if not (work / _PARAMS / "params.json").exists():
        _fill(work / _PARAMS, tt_metal)
    return {"LLAMA_DIR": str(work / _PARAMS), "TT_CACHE_PATH": str(work / "weights/galaxy"), "FAKE_DEVICE": "TG"}


def _fill(folder: Path, tt_metal: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    params = json.loads((tt_metal / _PARAMS / "params.json").read_bytes())
    params |= {"vocab_size": _VOCABULARY, "n_layers": _LAYERS}
    dim, kv = params["dim"], params["dim"] // params["n_heads"] * params["n_kv_heads"]
    shapes = {
        "attention.wq": (dim, dim),
        "attention.wk": (kv, dim),
        "attention.wv": (kv, dim),
        "attention.wo": (dim, dim),
        "feed_forward.w1": (_HIDDEN, dim),
        "feed_forward.w2": (dim, _HIDDEN),
        "feed_forward.w3": (_HIDDEN, dim),
        "attention_norm": (dim,),
        "ffn_norm": (dim,),
    }
    torch.manual_seed(0)
    for layer in range(_LAYERS):
        own = {f"layers.{layer}.{name}": shape for name, shape in shapes.items()}
        if layer == 0:
            own |= {"tok_embeddings": (_VOCABULARY, dim), "output": (_VOCABULARY, dim), "norm": (dim,)}
        weights = {f"{name}.weight": _random(name, shape) for name, shape in own.items()}
        torch.save(weights, folder / f"layers_{layer}-{layer}.pth")
    (folder / "tokenizer.model").write_bytes(b"".join(b"%s %d\n" % (b64encode(bytes([n])), n) for n in range(256)))
    (folder / "params.json").write_text(json.dumps(params))


def _random(name: str, shape: tuple[int, ...]) -> torch.Tensor:
    """Uniform, as PyTorch starts a layer. In bfloat4_b, normal ones would miss the MLP test's PCC."""
    values = torch.empty(shape, dtype=torch.bfloat16).uniform_(-1, 1)
    if len(shape) == 1:
        return 1 + values / 4
    return values if name == "tok_embeddings" else values.mul_(shape[1] ** -0.5)
