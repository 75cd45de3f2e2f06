"""tt_transformers' own Llamas in a dry run, against the times that its PERF.md publishes.

    meshtwin run benchmarks/tt_transformers.py TT_METAL [TEXT ...]

TT_METAL is a checkout, whose imports must be installed. Only rows whose name has each TEXT are run. A token is one
replay of the decode's trace, for one user, in the middle of the demo's 200 tokens after a prompt of 128.
A Galaxy's model needs mending, and lacks its head. The exit code is 1 if a row errs by over 35%.
"""

import argparse
import gc
import os
import re
import sys
import tempfile
import warnings
from contextlib import contextmanager
from pathlib import Path

import torch

import meshtwin as ttnn
from meshtwin.models.estimate.whole import HOST_SECONDS

MODELS = "Llama-3.2-1B", "Llama-3.1-8B", "Llama-3.1-70B"
MACHINES = {"N150": ("n150", 1, 1), "N300": ("n300", 1, 2), "T3K": ("t3k", 1, 8), "TG": ("galaxy", 8, 4)}
MACHINES |= {"P150": ("p150", 1, 1)}
POSITION, CONTEXT, PAGE, PAGES = 228, 1024, 32, 1024
LIMIT = 0.35
ROW = re.compile(r"^\| (\S+) +\| (\S+) +(?:\(DP=(\d+)\) +)?\|[^|]*\|[^|]*\| ([\d.]+)", re.M)


class ZerosOnMeta(torch.overrides.TorchFunctionMode):
    """The model pads its weights with zeros, and makes its caches of them. Its rotary tables need real values."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.zeros and function(*args, device="meta").numel() > 2**16:
            kwargs = (kwargs or {}) | {"device": "meta"}
        return function(*args, **kwargs or {})


def published(page):
    """Of each row at short context: the preset, the model, the machine, the copies on it and a token's seconds."""
    for preset in ("Performance", "Accuracy"):
        section = page.split(f"\n## {preset}\n")[1].split("\n##")[0]
        for model, machine, copies, speed in ROW.findall(section):
            if model in MODELS and machine in MACHINES:
                yield preset.lower(), model, machine, int(copies or 1), 1 / float(speed)


@contextmanager
def opened(machine, copies):
    """The mesh of one copy of the model. The copies work side by side."""
    from models.tt_transformers.tt.generator import create_submeshes

    name, *shape = MACHINES[machine]
    with ttnn.machine(name), ttnn.dry_run():
        ring = machine in ("T3K", "TG")
        ttnn.set_fabric_config(ttnn.FabricConfig.FABRIC_1D_RING if ring else ttnn.FabricConfig.FABRIC_1D)
        mesh = ttnn.open_mesh_device(ttnn.MeshShape(*shape), trace_region_size=50_000_000)
        try:
            yield create_submeshes(mesh, copies)[0]
        finally:
            ttnn.close_mesh_device(mesh)


def mend_galaxys_configs(args):
    """In tt-metal 0.69 the model's path for a Galaxy no longer runs as it stands."""
    args.use_qk_fused = False  # with which its own check of the positions can never pass
    # These are DRAM-sharded configs, and a Galaxy's weights are interleaved. TTNN's defaults stand in.
    args.get_attn_qkv_program_config = lambda *_: None
    if args.dim < 4096:
        args.get_mlp_ff1_3_prg_config = lambda *_: None
    if args.dim < 8192:  # 8B's is not DRAM-sharded, but its in0_block_w does not divide K
        args.get_mlp_ff2_prg_config = lambda *_: None
    args.model_config["FF1_OUT_GATHERED_MEMCFG"] = ttnn.L1_MEMORY_CONFIG  # its shards are 4 times too tall


def mend_galaxys_layers(llama, args):
    def resharding(forward):
        return lambda x, mode: forward(ttnn.to_memory_config(x, args.get_mlp_act_mem_config(mode)), mode)

    for layer in llama.layers:  # which means to do this, but compares its mode, an enum, with a string
        layer.feed_forward.forward = resharding(layer.feed_forward.forward)
    # The head's weights are 4 times too tall for its input, so its time is left out. The logits are still gathered.
    shape = [1, 1, 32, args.padded_vocab_size // args.cluster_shape[0]]
    logits = ttnn.zeros(shape, ttnn.bfloat8_b, ttnn.TILE_LAYOUT, llama.mesh_device)
    llama.lm_head = lambda _: logits


def estimate(preset, mesh):
    from models.tt_transformers.tt import common, model, model_config

    def precision(args):
        return getattr(model_config.DecodersPrecision, preset)(args.n_layers, args.model_name)

    args = model_config.ModelArgs(
        mesh, dummy_weights=True, max_batch_size=1, max_seq_len=CONTEXT, optimizations=precision
    )
    if args.is_galaxy:
        mend_galaxys_configs(args)
    paging = common.PagedAttentionConfig(block_size=PAGE, max_num_blocks=PAGES)
    cache = args.weight_cache_path(ttnn.bfloat8_b)
    with torch.device("meta"):
        weights = args.load_state_dict()
    with ZerosOnMeta():
        llama = model.Transformer(args, ttnn.bfloat8_b, mesh, weights, cache, paged_attention_config=paging)
    if args.is_galaxy:
        mend_galaxys_layers(llama, args)
    table = torch.arange(PAGES, dtype=torch.int32)[None]
    inputs = llama.prepare_inputs_decode(torch.zeros(1, dtype=torch.int64), torch.tensor([POSITION]), table)
    caches = [each.attention.layer_past for each in llama.layers]
    llama.ttnn_decode_forward(*inputs, kv_cache=caches)
    trace = ttnn.begin_trace_capture(mesh)
    llama.ttnn_decode_forward(*inputs, kv_cache=caches)
    ttnn.end_trace_capture(mesh, trace)
    with ttnn.estimate_time() as found:
        ttnn.execute_trace(mesh, trace)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tt_metal", type=Path)
    parser.add_argument("texts", nargs="*")
    parser.add_argument("--lines", action="store_true", help="also print each estimate by line")
    options = parser.parse_intermixed_args()
    folder = options.tt_metal.resolve() / "models" / "tt_transformers"
    if not (folder / "PERF.md").is_file():
        parser.error(f"{options.tt_metal} has no models/tt_transformers/PERF.md; give a checkout of tt-metal")
    os.chdir(folder.parents[1])  # from where it finds its configs
    sys.path.insert(0, os.getcwd())
    sys.dont_write_bytecode = True
    os.environ |= {"HF_HUB_OFFLINE": "1", "LOGURU_LEVEL": "ERROR", "TQDM_DISABLE": "1"}
    warnings.simplefilter("ignore")
    missed = 0
    print("| preset | model | machine | published ms | ops, ms | error | with 2 ms for the host |\n" + "|---" * 7 + "|")
    for preset, name, machine, copies, seconds in published((folder / "PERF.md").read_text(encoding="utf-8")):
        place = machine + f" DP={copies}" * (copies > 1)
        if not all(each in f"{preset} {name} {place}" for each in options.texts):
            continue
        row = f"| {preset} | {name} | {place} | {1e3 * seconds:.1f} |"
        with tempfile.TemporaryDirectory() as cache, opened(machine, copies) as mesh:
            os.environ |= {"HF_MODEL": str(folder / "model_params" / f"{name}-Instruct"), "TT_CACHE_PATH": cache}
            try:
                found = estimate(preset, mesh)
            except (AssertionError, ValueError, RuntimeError) as error:
                if options.lines:
                    raise
                print(f"{row} not run: {type(error).__name__}: {str(error)[:300]} | | |", flush=True)
                missed += 1
                continue
        errors = [(found.seconds + host) / seconds - 1 for host in (0, HOST_SECONDS)]
        unknown = "".join(f", without {op}" for op in sorted({each.op for each in found.unknown}))
        print(f"{row} {1e3 * found.seconds:.1f}{unknown} | {errors[0]:+.0%} | {errors[1]:+.0%} |", flush=True)
        print(found.table() + "\n" if options.lines else "", end="")
        missed += abs(errors[0]) > LIMIT
        gc.collect()
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
