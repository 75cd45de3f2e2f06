"""`meshtwin eval`: how far a model on a mesh lies from float32."""

from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import meshtwin
from meshtwin import ranks as all_ranks
from meshtwin.cli import scores
from meshtwin.cli.charts import check_chart
from meshtwin.cli.display import print_json, progress_bar, say
from meshtwin.cli.model_options import ContextOption, JsonOption, MaxTokensOption, ModelArgument, TextFileOption
from meshtwin.cli.options import BackendOption, MachineOption, NumericsOption, RanksOption, mesh_or_default, settings
from meshtwin.cli.ranks import relaunch
from meshtwin.models.checkpoint import Checkpoint
from meshtwin.models.evaluate import Variant, evaluate
from meshtwin.models.mesh import opened, parse_mesh
from meshtwin.models.plan import Precision, identify
from meshtwin.models.precision import PRESETS
from meshtwin.models.swap import SCOPE
from meshtwin.models.text import Passage, read_text


def command(
    model: ModelArgument,
    text_file: TextFileOption = None,
    meshes: Annotated[
        list[str] | None,
        typer.Option("--mesh", metavar="RxC", help="Repeat it for several. Default: the machine's, or 8x4."),
    ] = None,
    machine: MachineOption = None,
    precisions: Annotated[
        list[str] | None,
        typer.Option(
            "--precision", metavar="accuracy|performance|PLAN", help="Repeat it for several. Default: both presets."
        ),
    ] = None,
    stand_in: Annotated[bool, typer.Option(help="Also round the weights and multiply in float32.")] = True,
    held_back: Annotated[
        bool, typer.Option("--held-back", help="Use only the text's second half, which `tune` does not search on.")
    ] = False,
    max_tokens: MaxTokensOption = None,
    context: ContextOption = None,
    as_json: JsonOption = False,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a chart: .png, .svg or .pdf.")] = None,
    backend: BackendOption = None,
    numerics: NumericsOption = None,
    ranks: RanksOption = None,
) -> None:
    """Compare a model on a mesh with float32: perplexity, KL divergence, agreement, and error by layer."""
    relaunch(ranks, text_file, *(precisions or ()))
    shapes = dict.fromkeys(map(parse_mesh, meshes or [mesh_or_default(None, machine)]))
    wanted, text = [Precision.read(each) for each in dict.fromkeys(precisions or PRESETS)], read_text(text_file)
    if plot is not None:
        check_chart("--plot", plot, text_file)
    with settings(backend, numerics, machine), progress_bar() as progress, ExitStack() as stack:
        checkpoint = Checkpoint(model, progress)
        passage = Passage.of(text, checkpoint, max_tokens, context)
        checkpoint.check_finite()
        identity = identify(model, checkpoint.sites)
        places = [*(stack.enter_context(opened(shape)) for shape in shapes), *[None] * stand_in]
        variants = [Variant(each.plan_for(identity), mesh) for each in wanted for mesh in places]
        part = passage.halves()[1] if held_back else passage
        result = evaluate(checkpoint.load_model(), checkpoint.sites, part, variants, progress)
        how = {"model": model, "backend": meshtwin.get_backend(), "numerics": meshtwin.get_numerics()}
    title = f"{model}, {result.tokens} tokens, {how['numerics']} numerics"
    if as_json:
        print_json({"version": 1, **how, "scope": SCOPE, **asdict(result)})
    else:
        say("Relative error of each layer's MLP, against float32 on the same input", "")
        scores.print_layer_errors(result)
        say("", title, "")
        scores.print_scores(result)
        say("", *["A stand-in has the mesh's rounded weights, and multiplies in float32."] * stand_in, SCOPE)
    if plot is not None and all_ranks.rank() == 0:
        scores.plot(result, f"{title}. Only the MLPs run on the mesh.", plot)
