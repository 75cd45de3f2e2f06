"""`meshtwin mlp`: one layer's MLP on a mesh, with its error stage by stage."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

import meshtwin
from meshtwin.cli.display import print_json, print_table, progress_bar, say
from meshtwin.cli.model_options import JsonOption, PrecisionOption, RevisionOption, preset_lines, warnings_as_notes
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
from meshtwin.models.evaluate.sample import take_sample
from meshtwin.models.evaluate.stages import compare_stages
from meshtwin.models.mesh import mesh_name, opened, parse_mesh
from meshtwin.models.precision.plan import Precision, chip_of


@warnings_as_notes()
def command(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="A Hugging Face name or folder, or llama-8b or llama-70b (random weights)."
        ),
    ],
    revision: RevisionOption = None,
    mesh: MeshOption = None,
    machine: MachineOption = None,
    layer: Annotated[int, typer.Option(metavar="N", help="Which layer, counted from 0.")] = 0,
    text: Annotated[str | None, typer.Option(help="The text whose activations are the layer's input.")] = None,
    rows: Annotated[
        int | None, typer.Option(metavar="N", help="Rows of input for a named shape. Default: 32, or 512 in prefill.")
    ] = None,
    precision: PrecisionOption = "accuracy",
    mode: Annotated[
        str | None, typer.Option(metavar="decode|prefill", help="Default: decode up to 32 rows, and prefill above.")
    ] = None,
    as_json: JsonOption = False,
    backend: BackendOption = None,
    numerics: NumericsOption = None,
    ranks: RanksOption = None,
) -> None:
    """Run one layer's MLP on a mesh, and show where precision goes."""
    relaunch(ranks, precision)
    shape, wanted = parse_mesh(mesh_or_default(mesh, machine)), Precision.read(precision)
    with settings(backend, numerics, machine), progress_bar() as progress:
        sample = take_sample(model, layer, text, rows, mode, wanted, progress, revision)
        with opened(shape) as device:
            measured = compare_stages(sample.mlp, sample.x, device, sample.precision, sample.mode, progress)
        report = {
            "model": model,
            "revision": sample.revision,
            "layer": layer,
            "dim": sample.mlp.dim,
            "hidden_dim": sample.mlp.hidden_dim,
            "input": sample.origin,
            "rows": len(sample.x),
            "mode": sample.mode,
            "mesh": mesh_name(device),
            "chip": chip_of(device),
            "precision": precision,
            "preset": wanted.preset_for(model),
            "settings": sample.precision.to_dict(),
            "backend": meshtwin.get_backend(),
            "numerics": meshtwin.get_numerics(),
            "pcc": measured.stages[-1].pcc,
            "relative_error": measured.stages[-1].relative_error,
            **asdict(measured),
        }
    if as_json:
        print_json({"version": 1, **report})
    else:
        _print_report(report)


def _print_report(report: dict[str, Any]) -> None:
    weights = ", ".join(" ".join([name, *each.values()]) for name, each in report["settings"].items())
    say(
        "{model}, layer {layer} ({dim} x {hidden_dim}), {input}".format(**report),
        "{layer_class} on mesh {mesh}, {chip}, {mode}, {backend} back end, {numerics} numerics".format(**report),
        f"{report['precision']}: {weights}",
        *preset_lines(report["preset"]),
        "",
    )
    print_table(
        ["stage", "shape per device", "dtype", "PCC", "relative error"],
        (
            [each["name"], str(each["shape"]), each["dtype"], f"{each['pcc']:.6f}", f"{each['relative_error']:.2%}"]
            for each in report["stages"]
        ),
        text_columns=3,
    )
    say(
        "",
        f"Against float32: PCC {report['pcc']:.6f}, relative error {report['relative_error']:.2%}. "
        f"One pass took {report['seconds'] * 1000:.1f} ms.",
    )
