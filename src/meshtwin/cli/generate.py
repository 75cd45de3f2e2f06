"""`meshtwin generate`: a model's answer, computed on a mesh."""

import math
from typing import Annotated, Any

import torch
import typer

import meshtwin
from meshtwin.cli.display import note, print_json, progress_bar, stream
from meshtwin.cli.model_options import (
    SCOPES,
    JsonOption,
    ModelArgument,
    OnMeshOption,
    PrecisionOption,
    RevisionOption,
    check_on_mesh,
    choose_on_mesh,
    preset_lines,
    warnings_as_notes,
)
from meshtwin.cli.options import (
    BackendOption,
    MachineOption,
    MeshOption,
    NumericsOption,
    RanksOption,
    mesh_or_default,
    settings,
)
from meshtwin.cli.ranks import relaunch
from meshtwin.models.checkpoint.loading import Checkpoint
from meshtwin.models.evaluate.text import check_tokens, check_typed
from meshtwin.models.families.whole import place_whole
from meshtwin.models.generate import Answer, decode_plainly, generate, prompt_tokens
from meshtwin.models.mesh import mesh_name, parse_mesh
from meshtwin.models.mlps.swap import swap_mlps
from meshtwin.models.precision.plan import Precision, chip_of


@warnings_as_notes()
def command(
    model: ModelArgument,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="A question, or text to continue.")],
    revision: RevisionOption = None,
    mesh: MeshOption = None,
    machine: MachineOption = None,
    max_new_tokens: Annotated[int, typer.Option(metavar="N", help="Stop after this many tokens at most.")] = 64,
    precision: PrecisionOption = "accuracy",
    chat: Annotated[bool, typer.Option(help="Use the model's chat template, if it has one.")] = True,
    temperature: Annotated[float, typer.Option(metavar="T", help="0 always takes the likeliest token.")] = 0,
    seed: Annotated[int, typer.Option(metavar="N", min=0, max=2**63, help="For a temperature above 0.")] = 0,
    compare: Annotated[
        bool, typer.Option("--compare", help="Then run plain float32 transformers, and compare answers and speeds.")
    ] = False,
    on_mesh: OnMeshOption = None,
    trace: Annotated[bool, typer.Option(help="With the whole model on the mesh, decode from a trace.")] = True,
    as_json: JsonOption = False,
    backend: BackendOption = None,
    numerics: NumericsOption = None,
    ranks: RanksOption = None,
) -> None:
    """Stream a model's answer, computed on a mesh."""
    relaunch(ranks, precision)
    shape, wanted = parse_mesh(mesh_or_default(mesh, machine)), Precision.read(precision)
    check_typed("PROMPT", prompt)
    check_on_mesh(on_mesh)
    options = _decoding(max_new_tokens, temperature)
    with settings(backend, numerics, machine):
        with progress_bar() as progress:
            checkpoint = Checkpoint(model, progress, revision)
            tokenizer = checkpoint.load_tokenizer()
            tokens = prompt_tokens(tokenizer, prompt, chat)
            _check_length(checkpoint, tokens, max_new_tokens)
            context = len(tokens) + max_new_tokens
            on_mesh = choose_on_mesh(on_mesh, checkpoint, context, wanted)
            if on_mesh == "all":
                placed = language_model = place_whole(checkpoint, shape, wanted, context, progress, trace=trace)
            else:
                checkpoint.check_finite()
                placed = swap_mlps(checkpoint.load_model(), shape, wanted, progress)
                language_model = placed.model
        with placed:
            if unused := decode_plainly(language_model):
                listed = ", ".join(f"{key}={value}" for key, value in sorted(unused.items()))
                note(f"Only --temperature decides the tokens, not the checkpoint's {listed}.")
            torch.manual_seed(seed)
            ours = generate(language_model, tokenizer, tokens, None if as_json else stream, **options)
        report = {
            "model": checkpoint.name,
            "revision": checkpoint.revision,
            "mesh": mesh_name(placed.mesh),
            "chip": chip_of(placed.mesh),
            "on_mesh": on_mesh,
            "precision": precision,
            "preset": wanted.preset_for(checkpoint.name),
            "backend": meshtwin.get_backend(),
            "numerics": meshtwin.get_numerics(),
            "prompt_tokens": len(tokens),
            "text": ours.text,
            "tokens": ours.tokens,
            "seconds": ours.seconds,
            "tokens_per_second": ours.rate,
        }
    if not as_json:
        print(flush=True)
        how = f"{report['chip']}, {precision}, {report['backend']} back end, {report['numerics']} numerics"
        note(f"Mesh {report['mesh']} ({how}): {_speed(ours)}, counting the prompt's time.")
    if compare:
        theirs = _in_float32(checkpoint, tokenizer, tokens, seed, ours.tokens, options)
        report |= {"float32_text": theirs.text, "float32_tokens_per_second": theirs.rate}
        if not as_json:
            share = ours.rate / theirs.rate
            note(f"Plain float32 transformers answers: {theirs.text}")
            note(f"Plain float32 transformers: {_speed(theirs)}. The mesh has {share:.2f} of its speed.")
    if as_json:
        print_json(report | {"scope": SCOPES[on_mesh]})
    else:
        for line in (*preset_lines(wanted.preset_for(checkpoint.name)), SCOPES[on_mesh]):
            note(line)


def _in_float32(
    checkpoint: Checkpoint, tokenizer: Any, prompt: list[int], seed: int, length: int, options: dict[str, Any]
) -> Answer:
    """Its own text, but the time of `length` tokens: a shorter answer would spend more of its time on the prompt."""
    plain = checkpoint.load_plain_model()
    decode_plainly(plain)
    torch.manual_seed(seed)
    text = generate(plain, tokenizer, prompt, None, **options).text
    same_length = {**options, "min_new_tokens": length, "max_new_tokens": length}
    return generate(plain, tokenizer, prompt, None, **same_length)._replace(text=text)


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


def _speed(answer: Answer) -> str:
    return f"{answer.tokens} tokens in {answer.seconds:.2f} s, {answer.rate:.1f} tokens/s"
