"""`meshtwin tune`: the smallest precision plan within a budget of KL divergence."""

import math
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

import meshtwin
from meshtwin.cli import scores
from meshtwin.cli.display import print_json, print_table, progress_bar, say
from meshtwin.cli.journal import Journal
from meshtwin.cli.model_options import (
    ContextOption,
    JsonOption,
    MaxTokensOption,
    ModelArgument,
    TextFileOption,
    check_output,
)
from meshtwin.cli.options import BackendOption, MachineOption, MeshOption, mesh_or_default, settings
from meshtwin.models.checkpoint import Checkpoint
from meshtwin.models.evaluate import Variant, evaluate
from meshtwin.models.mesh import mesh_name, opened, parse_mesh
from meshtwin.models.plan import Plan, Precision, identify
from meshtwin.models.precision import PRESETS, LayerPrecision
from meshtwin.models.swap import SCOPE
from meshtwin.models.text import Passage, read_text
from meshtwin.models.tune import Search
from meshtwin.runtime.files import replacing


def command(
    model: ModelArgument,
    max_kl: Annotated[float, typer.Option(metavar="X", help="The budget: KL from float32, in nats per token.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The plan to write.")] = Path(
        "plan.json"
    ),
    mesh: MeshOption = None,
    machine: MachineOption = None,
    text_file: TextFileOption = None,
    max_tokens: MaxTokensOption = None,
    context: ContextOption = None,
    numerics: Annotated[
        str, typer.Option(metavar="exact|fast", help="For the search. The plan is always confirmed in exact.")
    ] = "fast",
    as_json: JsonOption = False,
    backend: BackendOption = None,
) -> None:
    """Search dtype and fidelity per layer and projection, on the text's first half, and report on its second."""
    if not 0 < max_kl < math.inf:
        raise ValueError(f"--max-kl is {max_kl}; give a number above 0, such as 0.05")
    shape, text = parse_mesh(mesh_or_default(mesh, machine)), read_text(text_file)
    _check_plan_file(output, text_file)
    with (
        settings(backend, numerics, machine),
        settings(None, "exact"),
        progress_bar() as progress,
        opened(shape) as device,
    ):
        checkpoint = Checkpoint(model, progress)
        searched, held_back = Passage.of(text, checkpoint, max_tokens, context).halves()
        checkpoint.check_finite()
        loaded, sites = checkpoint.load_model(), checkpoint.sites
        identity = identify(model, sites)
        subject = checkpoint.digest(), searched, shape, numerics, meshtwin.get_backend(), version("meshtwin")
        journal = Journal(output.with_name(f"{output.name}.search"), subject)
        found, kl = Search(loaded, sites, identity, searched, device, numerics, journal.remember, progress).run(max_kl)
        plan = replace(found, name=str(output))
        search = {"mesh": mesh_name(device), "max_kl": max_kl, "search_kl": kl}
        search |= {"search_tokens": searched.predictions, "context": searched.context}
        with replacing(output) as draft:
            draft.write_text(plan.to_json(search), encoding="utf-8")
        plans = [*(Precision(name).plan_for(identity) for name in PRESETS), plan]
        report = evaluate(loaded, sites, held_back, [Variant(each, device) for each in plans], progress)
        journal.remove()
    if as_json:
        layers = [layer.to_dict() for layer in plan.layers]
        about = {"version": 1, "model": model, "plan": str(output), "scope": SCOPE}
        print_json({**about, **search, "layers": layers, "held_back": asdict(report)})
        return
    _print_settings(plan)
    say("", f"Wrote {output}. Its KL is {kl:.5f} on the {searched.predictions} tokens searched, in exact numerics.")
    say(f"On the {report.tokens} tokens held back:", "")
    scores.print_scores(report)
    say("", SCOPE)


def _check_plan_file(output: Path, text_file: Path | None) -> None:
    check_output("--output", output, text_file)
    if str(output) in PRESETS:
        raise ValueError(f"--output {output} is a preset's name; give another, such as {output}.json")
    if output.exists() and output.stat().st_size:
        try:
            Precision.read(output)
        except ValueError as error:
            raise ValueError(f"--output {output} exists and is not a plan; give another name, or remove it") from error


def _print_settings(plan: Plan) -> None:
    layers: dict[LayerPrecision, list[int]] = {}
    for index, precision in enumerate(plan.layers):
        layers.setdefault(precision, []).append(index)
    say("MLP2DConfig settings: the dtype of each LazyWeight, and the math_fidelity of each compute config", "")
    headings = ["w1", "ff1_3_compute_kernel_cfg", "w3", "ff3_compute_kernel_cfg", "w2", "ff2_compute_kernel_cfg"]
    rows = ([*(cell for setting in each for cell in setting), " ".join(map(str, at))] for each, at in layers.items())
    print_table([*headings, "layers"], rows, text_columns=7)
