"""`meshtwin generate`: a model's answer, with its MLPs on a mesh."""

import math
from functools import partial
from typing import Annotated, Any

import torch
import typer

import meshtwin
from meshtwin.cli.display import note, progress_bar
from meshtwin.cli.model_options import ModelArgument, PrecisionOption
from meshtwin.cli.options import BackendOption, MeshOption, NumericsOption, RanksOption, settings
from meshtwin.cli.ranks import relaunch
from meshtwin.models.checkpoint import Checkpoint
from meshtwin.models.generate import Timing, decode_plainly, generate, prompt_tokens
from meshtwin.models.mesh import mesh_name, parse_mesh
from meshtwin.models.plan import Precision
from meshtwin.models.swap import SCOPE, swap_mlps
from meshtwin.models.text import check_tokens, check_typed


def command(
    model: ModelArgument,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="A question, or text to continue.")],
    mesh: MeshOption = "8x4",
    max_new_tokens: Annotated[int, typer.Option(metavar="N", help="Stop after this many tokens at most.")] = 64,
    precision: PrecisionOption = "accuracy",
    chat: Annotated[bool, typer.Option(help="Use the model's chat template, if it has one.")] = True,
    temperature: Annotated[float, typer.Option(metavar="T", help="0 always takes the likeliest token.")] = 0,
    seed: Annotated[int, typer.Option(metavar="N", min=0, max=2**63, help="For a temperature above 0.")] = 0,
    compare: Annotated[
        bool, typer.Option("--compare", help="Then run plain float32 transformers, and compare answers and speeds.")
    ] = False,
    backend: BackendOption = None,
    numerics: NumericsOption = None,
    ranks: RanksOption = None,
) -> None:
    """Stream a model's answer, with its MLPs on a mesh."""
    relaunch(ranks, precision)
    shape, wanted = parse_mesh(mesh), Precision.read(precision)
    check_typed("PROMPT", prompt)
    options = _decoding(max_new_tokens, temperature)
    with settings(backend, numerics):
        with progress_bar() as progress:
            checkpoint = Checkpoint(model, progress)
            tokenizer = checkpoint.load_tokenizer()
            tokens = prompt_tokens(tokenizer, prompt, chat)
            _check_length(checkpoint, tokens, max_new_tokens)
            checkpoint.check_finite()
            swap = swap_mlps(checkpoint.load_model(), shape, wanted, progress)
        with swap:
            if unused := decode_plainly(swap.model):
                listed = ", ".join(f"{key}={value}" for key, value in sorted(unused.items()))
                note(f"Only --temperature decides the tokens, not the checkpoint's {listed}.")
            torch.manual_seed(seed)
            ours = generate(swap.model, tokenizer, tokens, partial(print, end="", flush=True), **options)
        print(flush=True)
        how = f"{precision}, {meshtwin.get_backend()} back end, {meshtwin.get_numerics()} numerics"
        note(f"Mesh {mesh_name(swap.mesh)} ({how}): {_speed(ours)}, counting the prompt's time.")
    if compare:
        plain, answer = checkpoint.load_plain_model(), list[str]()
        decode_plainly(plain)
        torch.manual_seed(seed)
        generate(plain, tokenizer, tokens, answer.append, **options)
        note(f"Plain float32 transformers answers: {''.join(answer)}")
        # The answers may differ in length, and a shorter one spends more of its time on the prompt.
        same_length = {**options, "min_new_tokens": ours.tokens, "max_new_tokens": ours.tokens}
        theirs = generate(plain, tokenizer, tokens, answer.append, **same_length)
        note(f"Plain float32 transformers: {_speed(theirs)}. The mesh has {ours.rate / theirs.rate:.2f} of its speed.")
    note(SCOPE)


def _decoding(max_new_tokens: int, temperature: float) -> dict[str, Any]:
    if max_new_tokens < 1:
        raise ValueError(f"--max-new-tokens is {max_new_tokens}; give 1 or more")
    if temperature != 0 and not 1e-6 <= temperature < math.inf:
        raise ValueError(f"--temperature is {temperature}; give 0, or 1e-6 or more")
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    return {"max_new_tokens": max_new_tokens, **sampling}


def _check_length(checkpoint: Checkpoint, tokens: list[int], max_new_tokens: int) -> None:
    check_tokens("PROMPT", tokens, checkpoint)
    if checkpoint.max_positions and len(tokens) + max_new_tokens > checkpoint.max_positions:
        raise ValueError(
            f"the prompt's {len(tokens)} tokens and --max-new-tokens {max_new_tokens} exceed the "
            f"{checkpoint.max_positions} positions of {checkpoint.name}; shorten one of them"
        )


def _speed(timing: Timing) -> str:
    return f"{timing.tokens} tokens in {timing.seconds:.2f} s, {timing.rate:.1f} tokens/s"
