"""Two layers of tt-metal's Llama-70B prefill a prompt, and then decode from a trace, sampling on the device.

Each token is held to the checkout's own PyTorch model. It needs LLAMA_DIR, and the checkout on PYTHONPATH.
"""

import sys

import torch
import ttnn
from models.common.sampling import SamplingParams
from models.demos.llama3_70b_galaxy.tt.generator import Generator
from models.demos.llama3_70b_galaxy.tt.llama_common import PagedAttentionConfig
from models.demos.llama3_70b_galaxy.tt.llama_model import TtTransformer
from models.demos.llama3_70b_galaxy.tt.model_config import LlamaOptimizations, TtModelArgs
from models.demos.t3000.llama2_70b.reference.llama.llama31_8b.model import Transformer

USERS, PROMPT, STEPS, CONTEXT, PAGE = 32, 20, 4, 1024, 64
WORST_RANK = 5  # among PyTorch's logits. The MLP's weights have 4 bits, and random logits lie close together


def open_galaxy():
    ttnn.set_fabric_config(ttnn.FabricConfig.FABRIC_1D_RING)
    columns = ttnn.DispatchCoreConfig(axis=ttnn.DispatchCoreAxis.COL)
    return ttnn.open_mesh_device(
        ttnn.MeshShape(8, 4), trace_region_size=216_580_672, dispatch_core_config=columns, worker_l1_size=1_345_000
    )


def generate(mesh, args, weights, prompt):
    """User 0's greedy tokens. The others are idle."""
    pages = PagedAttentionConfig(block_size=PAGE, max_num_blocks=USERS * CONTEXT // PAGE)
    cache_path = args.weight_cache_path(ttnn.bfloat8_b)
    model = TtTransformer(args, ttnn.bfloat8_b, mesh, weights, cache_path, pages, mode="prefill")
    generator = Generator(model, args, mesh)
    generator.prefill_warmup_completed = True  # which would run every length, to compile its kernels
    shared = {
        "page_table": torch.randperm(pages.max_num_blocks).view(USERS, -1),
        "kv_cache": [[layer.attention.layer_past for layer in model.layers]],
        "sampling_params": SamplingParams(temperature=0.0, top_k=1, top_p=1.0),
    }
    first = generator.prefill_forward_text(prompt, prompt_lens=[PROMPT], enable_trace=False, **shared)
    tokens = [int((first[0] if isinstance(first, tuple) else first)[0])]
    for step in range(STEPS):
        last, positions = torch.zeros(USERS, 1, dtype=torch.long), torch.full([USERS], -1)
        last[0], positions[0] = tokens[-1], PROMPT + step
        sharded = {"is_cur_pos_sharded": True, "is_page_table_sharded": True}
        sampled, _ = generator.decode_forward(last, positions, reset_inputs=step == 0, **sharded, **shared)
        tokens.append(int(sampled[0]))
    return tokens


def ranks(args, weights, prompt, tokens):
    """How many words PyTorch's model prefers to each token, given those before it."""
    torch.set_default_dtype(torch.bfloat16)
    reference = Transformer(args)
    reference.load_state_dict(weights, assign=True)
    words = torch.tensor([[*prompt[0].tolist(), *tokens[:-1]]])
    logits = reference(weights["tok_embeddings.weight"][words], 0)[0, PROMPT - 1 :]
    return [int((row > row[token]).sum()) for row, token in zip(logits, tokens, strict=True)]


def main():
    torch.manual_seed(0)
    mesh = open_galaxy()
    args = TtModelArgs(mesh, max_batch_size=USERS, max_seq_len=CONTEXT, optimizations=LlamaOptimizations.performance)
    weights, prompt = args.load_state_dict(), torch.randint(args.vocab_size, (1, PROMPT))
    tokens = generate(mesh, args, weights, prompt)
    ttnn.close_mesh_device(mesh)
    places = ranks(args, weights, prompt, tokens)
    print(f"tokens {tokens}; of {args.vocab_size} words, PyTorch prefers {places} to each")
    sys.exit(max(places) >= WORST_RANK)


main()
