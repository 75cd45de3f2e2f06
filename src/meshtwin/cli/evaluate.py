"""`meshtwin eval`: how far a model on a mesh lies from float32."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import meshtwin
from meshtwin import ranks as all_ranks
from meshtwin.cli import plots, scores
from meshtwin.cli.charts import check_chart
from meshtwin.cli.display import note, print_json, progress_bar, say
from meshtwin.cli.model_options import (
    SCOPES,
    ContextOption,
    JsonOption,
    MaxTokensOption,
    ModelArgument,
    OnMeshOption,
    RevisionOption,
    TextFileOption,
    check_on_mesh,
    choose_on_mesh,
    place_of,
    preset_lines,
    presets_for,
    warnings_as_notes,
)
from meshtwin.cli.options import BackendOption, NumericsOption, RanksOption, settings
from meshtwin.cli.ranks import relaunch
from meshtwin.models.checkpoint.loading import Checkpoint
from meshtwin.models.evaluate.scores import Place, Variant, evaluate
from meshtwin.models.evaluate.text import Passage, read_text
from meshtwin.models.evaluate.under_test import ModelUnderTest
from meshtwin.models.evaluate.under_test_mlp import MLPsAlone
from meshtwin.models.evaluate.under_test_whole import WholeModel
from meshtwin.models.precision.plan import Precision
from meshtwin.models.precision.presets import PRESETS
from meshtwin.spec.machines import PRODUCTS


@warnings_as_notes()
def command(
    model: ModelArgument,
    revision: RevisionOption = None,
    text_file: TextFileOption = None,
    meshes: Annotated[
        list[str] | None,
        typer.Option("--mesh", metavar="RxC", help="Repeat it for several. Default: the machine's, or 8x4."),
    ] = None,
    machines: Annotated[
        list[str] | None,
        typer.Option(
            "--machine",
            metavar="|".join(PRODUCTS),
            help="Repeat it for several. Default: MESHTWIN_MACHINE, or else the size of the mesh chooses.",
        ),
    ] = None,
    precisions: Annotated[
        list[str] | None,
        typer.Option(
            "--precision",
            "--plan",
            metavar="accuracy|performance|PLAN",
            help="Repeat it for several. Default: both presets.",
        ),
    ] = None,
    on_mesh: OnMeshOption = None,
    stand_in: Annotated[bool, typer.Option(help="Also round the weights and multiply in float32.")] = True,
    by_part: Annotated[
        bool, typer.Option(help="Give the error by layer and by part, at three float32 passes for each result.")
    ] = True,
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
    """Compare a model on a mesh with float32: perplexity, KL divergence, agreement, and error by layer and part."""
    relaunch(ranks, text_file, *(precisions or ()))
    places = [place_of(machine, mesh) for machine in _or_default(machines) for mesh in _or_default(meshes)]
    wanted, text = [Precision.read(each) for each in dict.fromkeys(precisions or PRESETS)], read_text(text_file)
    check_on_mesh(on_mesh)
    if plot is not None:
        check_chart("--plot", plot, text_file)
    with settings(backend, numerics), progress_bar() as progress:
        chips = {place: place.chip() for place in places}
        checkpoint = Checkpoint(model, progress, revision)
        passage = Passage.of(text, checkpoint, max_tokens, context)
        on_mesh = choose_on_mesh(on_mesh, checkpoint, passage.context, *wanted)
        under_test: ModelUnderTest = (
            WholeModel(checkpoint, passage.context) if on_mesh == "all" else MLPsAlone(checkpoint)
        )
        variants = [variant for each in wanted for variant in _variants(under_test, each, chips, stand_in)]
        result = evaluate(under_test, passage.halves()[1] if held_back else passage, variants, progress, by_part)
        how = {"model": model, "revision": checkpoint.revision}
        how |= {"backend": meshtwin.get_backend(), "numerics": meshtwin.get_numerics()}
    presets = presets_for(checkpoint.name, wanted)
    title = f"{model}, {result.tokens} tokens, {how['numerics']} numerics"
    if as_json:
        print_json(
            {"version": 1, **how, "presets": presets, "on_mesh": on_mesh, "scope": SCOPES[on_mesh], **asdict(result)}
        )
    else:
        say(title, "")
        scores.print_scores(result, on_mesh)
        say("", scores.MARGINS, *["A stand-in has the mesh's rounded weights, and computes in float32."] * stand_in)
        say(*preset_lines(*presets.values()), SCOPES[on_mesh], *filter(None, [result.notice]))
        if by_part:
            scores.print_parts(result)
    if plot is not None and all_ranks.rank() == 0:
        plots.plot(result.results, "\n".join([title, *preset_lines(*presets.values()), SCOPES[on_mesh]]), plot)


def _or_default(given: Sequence[str | None] | None) -> Sequence[str | None]:
    return given or [None]


def _variants(
    under_test: ModelUnderTest, precision: Precision, chips: dict[Place, str], stand_in: bool
) -> list[Variant]:
    """A plan runs only on the chip that it was made for, and is refused if no place has that."""
    suited = [place for place, chip in chips.items() if precision.suits(chip)]
    plan = under_test.plan(precision, chips[next(iter(suited or chips))])
    for machine in dict.fromkeys(place.machine for place in chips if place not in suited):
        note(f"Plan {plan.name} was made for the chip {plan.chip}, so it does not run on {machine}.")
    return [Variant(plan, place) for place in [*suited, *[None] * stand_in]]
