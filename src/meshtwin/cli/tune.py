"""`meshtwin tune`: the smallest or the quickest precision plan within a budget of KL divergence."""

import math
from contextlib import suppress
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer

import meshtwin
from meshtwin.cli import scores
from meshtwin.cli.display import note, print_json, print_table, progress_bar, say
from meshtwin.cli.journal import Journal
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
    check_output,
    choose_on_mesh,
    place_of,
    preset_lines,
    presets_for,
    warnings_as_notes,
)
from meshtwin.cli.options import BackendOption, MachineOption, MeshOption, settings
from meshtwin.models.checkpoint.loading import Checkpoint
from meshtwin.models.estimate.plans import PlanTimes
from meshtwin.models.evaluate.scores import Variant, evaluate, fits
from meshtwin.models.evaluate.text import Passage, read_text
from meshtwin.models.evaluate.under_test import ModelUnderTest
from meshtwin.models.evaluate.under_test_mlp import MLPsAlone
from meshtwin.models.evaluate.under_test_whole import WholeModel
from meshtwin.models.families.architecture import DEFAULT_CONTEXT
from meshtwin.models.precision.costs import cost_of
from meshtwin.models.precision.decoder_config import decoder_config
from meshtwin.models.precision.plan import Identity, Plan, Precision
from meshtwin.models.precision.plan_format import MAX_BYTES
from meshtwin.models.precision.presets import PRESETS, Setting, short_name
from meshtwin.models.tune.search import Search
from meshtwin.models.tune.tunables import MLPTunables, Tunables, WholeTunables
from meshtwin.runtime.files import replacing
from meshtwin.text import duration

_CONFIG_OPTION = "--decoder-config-file"


@warnings_as_notes()
def command(
    model: ModelArgument,
    max_kl: Annotated[float, typer.Option(metavar="X", help="The budget: KL from float32, in nats per token.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The plan to write.")] = Path(
        "plan.json"
    ),
    goal: Annotated[
        str, typer.Option(metavar="bytes|time", help="What to save: memory, or a token's estimated time on silicon.")
    ] = "bytes",
    revision: RevisionOption = None,
    mesh: MeshOption = None,
    machine: MachineOption = None,
    on_mesh: OnMeshOption = None,
    cache_tokens: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, max=2**40, help="What the KV cache is to hold, over all users. Default: 4096."
        ),
    ] = None,
    config_file: Annotated[
        Path | None,
        typer.Option(
            _CONFIG_OPTION,
            "--decoder_config_file",
            metavar="FILE",
            help="Also write the plan for tt_transformers. The head then stays as it is there.",
        ),
    ] = None,
    text_file: TextFileOption = None,
    max_tokens: MaxTokensOption = None,
    context: ContextOption = None,
    numerics: Annotated[
        str, typer.Option(metavar="exact|fast", help="For the search. The plan is always confirmed in exact.")
    ] = "fast",
    as_json: JsonOption = False,
    backend: BackendOption = None,
) -> None:
    """Search dtype and fidelity per layer and matrix, on the text's first half, and report on its second."""
    if not 0 < max_kl < math.inf:
        raise ValueError(f"--max-kl is {max_kl}; give a number above 0, such as 0.05")
    if goal not in ("bytes", "time"):
        raise ValueError(f"--goal is {goal!r}; choose bytes or time")
    place, text = place_of(machine, mesh), read_text(text_file)
    _check_plan_file(output, text_file)
    journal_file = output.with_name(f"{output.name}.search")
    on_mesh = _implied_on_mesh(on_mesh, {_CONFIG_OPTION: config_file, "--cache-tokens": cache_tokens})
    if config_file is not None:
        _check_config_file(config_file, text_file, output, journal_file)
        _check_companion(config_file, output)
    with settings(backend, numerics), settings(None, "exact"), progress_bar() as progress:
        chip, checkpoint = place.chip(), Checkpoint(model, progress, revision)
        searched, held_back = Passage.of(text, checkpoint, max_tokens, context).halves()
        named = {} if place.machine == "auto" else {"machine": place.machine}
        search: dict[str, Any] = {"mesh": place.mesh, **named}
        topic = [searched, place.shape, numerics, meshtwin.get_backend(), version("meshtwin"), *named.values()]
        topic += [goal] * (goal != "bytes")
        if on_mesh is None and journal_file.exists() and Journal.holds(journal_file, (checkpoint.digest(), *topic)):
            note(f"Using --on-mesh mlp: {journal_file} holds such a search.")
            on_mesh = "mlp"
        on_mesh = choose_on_mesh(on_mesh, checkpoint, searched.context)
        under_test: ModelUnderTest
        tunables: Tunables
        if on_mesh == "all":
            search["cache_tokens"] = cache_tokens or DEFAULT_CONTEXT
            under_test = whole = WholeModel(checkpoint, searched.context)
            tunables = WholeTunables(whole, searched, place, search["cache_tokens"], config_file is not None, progress)
            topic += [on_mesh, search["cache_tokens"], config_file is not None]
        else:
            under_test = mlps = MLPsAlone(checkpoint)
            tunables = MLPTunables(mlps, searched, progress)
        _check_replaceable(output, tunables.identity, chip)
        journal, times = (
            Journal(journal_file, (checkpoint.digest(), *topic)),
            PlanTimes(checkpoint, place, cache_tokens or DEFAULT_CONTEXT),
        )
        how = numerics, journal.remember, progress, times if goal == "time" else None
        found, kl = Search(under_test, tunables, searched, place, *how).run(max_kl)
        plan = replace(found, name=str(output))
        search |= {
            "max_kl": max_kl,
            "search_kl": kl,
            "search_tokens": searched.predictions,
            "context": searched.context,
        }
        if _check_replaceable(output, plan.model, chip):  # again, as another search may have ended meanwhile
            note(f"Replacing {output}, an earlier plan for this model.")
        if config_file is not None:
            _check_companion(config_file, output)
        _write(output, plan.to_json(search))
        if config_file is not None:
            _write(config_file, decoder_config(plan))
        presets = [Variant(under_test.plan(Precision(name), chip), place) for name in PRESETS]
        variants = [*(each for each in presets if fits(under_test, each)), Variant(plan, place)]
        report = evaluate(under_test, held_back, variants, progress, by_part=as_json)
        seconds = {each.plan.name: times.token(each.plan) for each in variants}
        journal.remove()
    applied = presets_for(checkpoint.name, map(Precision, PRESETS))
    if as_json:
        about = {"version": 1, "model": model, "revision": checkpoint.revision, "plan": str(output), "chip": chip}
        about |= {"presets": applied, "on_mesh": on_mesh, "goal": goal}
        about |= {"estimated_token_seconds": seconds, "unknown_ops": sorted(times.unknown)}
        about |= {"scope": SCOPES[on_mesh], **search, **cost_of(plan, under_test.sizes)._asdict()}
        print_json({**about, **plan.to_dict(), "held_back": asdict(report)})
        return
    _print_settings(plan)
    say("", f"Wrote {output}, for the chip {chip}.")
    say(f"Its KL is {kl:.5f} on the {searched.predictions} tokens searched, in exact numerics.")
    if config_file is not None:
        say(f"Wrote {config_file}, for tt_transformers' --decoder_config_file.")
    say(f"On the {report.tokens} tokens held back:", "")
    scores.print_scores(report, on_mesh)
    _print_times(seconds, times, on_mesh)
    say("", scores.MARGINS, *preset_lines(*applied.values()), SCOPES[on_mesh], *filter(None, [report.notice]))


def _implied_on_mesh(on_mesh: str | None, for_whole_models: dict[str, object]) -> str | None:
    check_on_mesh(on_mesh)
    given = [option for option, value in for_whole_models.items() if value is not None]
    if given and on_mesh == "mlp":
        raise ValueError(f"{given[0]} is for a whole model; drop it, or use --on-mesh all")
    return "all" if given else on_mesh


def _check_plan_file(output: Path, text_file: Path | None) -> None:
    check_output("--output", output, text_file)
    if str(output) in PRESETS:
        raise ValueError(f"--output {output} is a preset's name; give another, such as {output}.json")
    _earlier_plan(output)


def _earlier_plan(output: Path) -> Plan | None:
    try:
        return Precision.read(output).plan if _has_contents(output) else None
    except ValueError as error:
        raise ValueError(f"--output {output} exists and is not a plan; give another name, or remove it") from error


def _check_replaceable(output: Path, model: Identity, chip: str) -> bool:
    """Whether there is a plan to replace. Only one for the same model and chip may be."""
    if (earlier := _earlier_plan(output)) is None:
        return False
    # A light fine-tuning keeps the fingerprint, so the names must agree too.
    theirs = earlier.model._replace(name=short_name(earlier.model.name))
    ours = model._replace(name=short_name(model.name), fingerprint=theirs.fingerprint and model.fingerprint)
    if theirs != ours or earlier.chip not in (None, chip):
        other = f"another model, {earlier.model}" if theirs != ours else f"the chip {earlier.chip}"
        raise ValueError(f"--output {output} is a plan for {other}; give another name with -o, or remove it")
    return True


def _check_config_file(path: Path, text_file: Path | None, *own: Path) -> None:
    check_output(_CONFIG_OPTION, path, text_file)
    if path.resolve() in (each.resolve() for each in own):
        raise ValueError(f"{_CONFIG_OPTION} {path} is where the plan or its search is kept; give another name")


def _check_companion(path: Path, output: Path) -> None:
    """The file does not say which model it is for, so it is replaced only along with the plan that it came from."""
    if _has_contents(path):
        earlier = _earlier_plan(output)
        # A KeyError is from a plan that such a file cannot describe.
        with path.open(encoding="utf-8", errors="replace") as file, suppress(KeyError):
            if earlier and earlier.head and file.read(MAX_BYTES) == decoder_config(earlier):
                return
        raise ValueError(
            f"{_CONFIG_OPTION} {path} exists and was not made from {output}; give another name, or remove it"
        )


def _has_contents(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _write(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def _print_times(seconds: dict[str, float | None], times: PlanTimes, on_mesh: str) -> None:
    what = "the MLPs' part of a token" if on_mesh == "mlp" else f"a token, with {times.context:,} in the cache"
    say("", f"Estimated time on silicon for {what}. Times within 15% are a tie, and tuned code is faster.", "")
    least = "over " * bool(times.unknown)
    rows = ([name, "does not fit" if each is None else least + duration(each)] for name, each in seconds.items())
    print_table(["precision", "estimate"], rows)
    if times.unknown:
        say("", f"The time of these ops is unknown, and comes on top: {', '.join(sorted(times.unknown))}.")


def _print_settings(plan: Plan) -> None:
    layers: dict[tuple[Setting, ...], list[int]] = {}
    for index, each in enumerate(plan.by_layer):
        layers.setdefault(tuple(each.values()), []).append(index)
    if plan.head is None:
        say("MLP2DConfig settings: the dtype of each LazyWeight, and the math_fidelity of each compute config", "")
        headings = ["w1", "ff1_3_compute_kernel_cfg", "w3", "ff3_compute_kernel_cfg", "w2", "ff2_compute_kernel_cfg"]
        cells = [[cell for setting in each for cell in (setting.dtype, setting.fidelity)] for each in layers]
    else:
        say(f"The dtype and fidelity of each layer's parts. The head has {plan.head}.", "")
        headings, cells = list(plan.by_layer[0]), [list(map(str, each)) for each in layers]
    rows = ([*row, " ".join(map(str, at))] for row, at in zip(cells, layers.values(), strict=True))
    print_table([*headings, "layers"], rows, text_columns=7)
