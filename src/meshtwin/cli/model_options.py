"""What the commands that take a Hugging Face model share."""

import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

import meshtwin
from meshtwin.cli.display import note
from meshtwin.cli.options import mesh_or_default
from meshtwin.models.checkpoint.loading import Checkpoint
from meshtwin.models.evaluate.scores import Place
from meshtwin.models.families import whole
from meshtwin.models.families.architecture import Architecture, NotWhole
from meshtwin.models.families.table import experts_of
from meshtwin.models.mesh import parse_mesh
from meshtwin.models.mlps import swap
from meshtwin.models.mlps.sites import check_dense
from meshtwin.models.precision.plan import Precision

SCOPES = {"all": whole.SCOPE, "mlp": swap.SCOPE}  # what ran where, for each value of --on-mesh

ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face name or folder.")]
RevisionOption = Annotated[
    str | None,
    typer.Option("--revision", metavar="REV", help="The model's branch, tag or commit on Hugging Face. Default: main."),
]
PrecisionOption = Annotated[
    str,
    typer.Option("--precision", "--plan", metavar="accuracy|performance|PLAN", help="A preset, or a plan from `tune`."),
]
OnMeshOption = Annotated[
    str | None,
    typer.Option(
        "--on-mesh", metavar="all|mlp", help="The whole model, or only its MLPs. Default: all, if the model allows it."
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of tables.")]
TextFileOption = Annotated[
    Path | None, typer.Option("--text-file", metavar="FILE", help="UTF-8 text. Default: a short built-in text.")
]
MaxTokensOption = Annotated[
    int | None, typer.Option("--max-tokens", metavar="N", help="Use only the text's first N tokens.")
]
ContextOption = Annotated[
    int | None,
    typer.Option("--context", metavar="N", help="Tokens read at a time. Default: 512, or the model's limit if less."),
]


@contextmanager
def warnings_as_notes() -> Iterator[None]:
    """No line of the user's is running, so Python would point at one of PyTorch's."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, category, *_, **__: note(f"{category.__name__}: {message}")
        yield


def place_of(machine: str | None, mesh: str | None) -> Place:
    """The machine gets its own name, however it was spelt."""
    with meshtwin.machine(meshtwin.get_machine() if machine is None else machine):
        return Place(parse_mesh(mesh_or_default(mesh, None)), meshtwin.get_machine())


def check_on_mesh(on_mesh: str | None) -> None:
    if on_mesh is not None and on_mesh not in SCOPES:
        raise ValueError(f"--on-mesh is {on_mesh!r}; choose all or mlp")


def choose_on_mesh(on_mesh: str | None, checkpoint: Checkpoint, context: int, *precisions: Precision) -> str:
    """The value of --on-mesh, for sequences of `context` positions."""
    if experts_of(checkpoint.config):
        if on_mesh == "mlp":
            check_dense(checkpoint.name, checkpoint.config)
        Architecture.of(checkpoint).context(context)
        return "all"
    if on_mesh == "mlp":
        return "mlp"
    if on_mesh is None and (narrow := [each.name for each in precisions if not each.covers_whole_models]):
        if len(narrow) < len(precisions):
            note(f"Using --on-mesh mlp for every precision: plan {narrow[0]} is for the MLPs alone.")
        return "mlp"
    try:
        Architecture.of(checkpoint).context(context)
    except NotWhole as reason:
        if on_mesh is not None:
            raise ValueError(f"{reason}; use --on-mesh mlp") from reason
        note(f"Using --on-mesh mlp: {reason}.")
        return "mlp"
    return "all"


def presets_for(model: str, precisions: Iterable[Precision]) -> dict[str, str]:
    """Which variant the model gets of each of these that is a preset."""
    return {each.name: preset for each in precisions if (preset := each.preset_for(model))}


def preset_lines(*presets: str | None) -> list[str]:
    return [f"Preset: {each}." for each in presets if each]


def check_output(option: str, path: Path, *inputs: Path | None) -> None:
    """Refuse now a file that could not, or should not, be written after minutes of work."""
    if path.exists() and not path.is_file():
        raise ValueError(f"{option} {path} is a folder or a device; give a file's name")
    if not path.resolve().parent.is_dir():
        raise ValueError(f"{option} {path}: there is no folder {path.parent}; create it first")
    if not os.access(path.resolve().parent, os.W_OK):
        raise ValueError(f"{option} {path}: the folder {path.parent} is not writable; choose another")
    if path.exists() and any(given is not None and given.exists() and path.samefile(given) for given in inputs):
        raise ValueError(f"{option} {path} is also an input, and would be overwritten; give another name")
