"""`meshtwin bench`: the time of the MLP and of a whole model, beside that of PyTorch and JAX."""

import json
from contextlib import suppress
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

import meshtwin
from meshtwin import backends
from meshtwin import ranks as all_ranks
from meshtwin.bench.machine import measure_machine
from meshtwin.bench.mlp import BASELINE, Result, contestants, race
from meshtwin.bench.model import DEFAULT_MODEL, PRECISION, ModelResult, check_model, race_model
from meshtwin.cli.charts import chart, check_chart
from meshtwin.cli.display import print_table, progress_bar, say
from meshtwin.cli.model_options import RevisionOption, check_output
from meshtwin.cli.options import BackendOption, MeshOption, RanksOption, mesh_or_default, settings
from meshtwin.cli.ranks import relaunch
from meshtwin.models.checkpoint.loading import Checkpoint
from meshtwin.models.checkpoint.random_llama import RANDOM_LLAMAS, RandomLlama
from meshtwin.models.checkpoint.weights import NAMED_SHAPES, NamedShape
from meshtwin.models.evaluate.sample import MAX_ROWS
from meshtwin.models.mesh import opened, parse_mesh
from meshtwin.runtime.files import replacing
from meshtwin.text import parse_pair

_MAX_SIZE = 65536


def command(
    shape: Annotated[
        str | None,
        typer.Argument(metavar="[SHAPE]", help="llama-8b (default), llama-70b, or DIMxHIDDEN such as 1024x4096."),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help=f"Also time this whole model, or one of {', '.join(RANDOM_LLAMAS)}. "
            f"Default: without a SHAPE, {DEFAULT_MODEL}.",
        ),
    ] = None,
    revision: RevisionOption = None,
    mesh: MeshOption = None,
    rows: Annotated[
        list[int] | None,
        typer.Option(metavar="N", min=1, max=MAX_ROWS, help="Repeat it for several. Default: 1, 32 and 512."),
    ] = None,
    repeats: Annotated[int, typer.Option(metavar="N", min=1, help="Timed rounds, after one to warm up.")] = 5,
    jax: Annotated[bool, typer.Option(help="Include JAX, if it is installed.")] = True,
    json_file: Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Write the results.")] = None,
    chart_file: Annotated[Path | None, typer.Option("--chart", metavar="FILE", help="A .png, .svg or .pdf.")] = None,
    backend: BackendOption = None,
    ranks: RanksOption = None,
) -> None:
    """Time the MLP on a mesh beside dense PyTorch and sharded JAX, and a whole model beside transformers, in turns."""
    sizes, (height, width) = _sizes(shape or "llama-8b"), parse_mesh(mesh_or_default(mesh, None))
    if json_file is not None:
        check_output("--json", json_file)
    if chart_file is not None:
        check_chart("--chart", chart_file)
    relaunch(ranks)
    checkpoint = _whole_model(model, revision, repeats, wanted=shape is None)
    with settings(backend, None), progress_bar() as progress, opened((height, width)) as device:
        progress("Making and placing weights", 0, 1)
        name, mlp = meshtwin.get_backend(), sizes.random_mlp()
        where = backends.load(name).device
        even = sizes.dim % width == sizes.hidden_dim % (height * width) == 0
        with_jax = jax and even and where.type == "cpu" and all_ranks.count() == 1 and find_spec("jax") is not None
        machine, field = measure_machine(where), contestants(mlp, device, where, with_jax)
        results = race(field, mlp, rows or [1, 32, 512], repeats, where, machine, progress)
    title = f"MLP {sizes.dim} x {sizes.hidden_dim} on mesh {height}x{width}, {name} back end, {machine.processor}"
    title += f", {machine.threads} threads" + f" on each of {all_ranks.count()} ranks" * (all_ranks.count() > 1)
    say(title, f"Peaks: {machine.products_per_second / 1e9:.0f} G FMA/s, {machine.bytes_per_second / 1e9:.1f} GB/s", "")
    _print_results(results)
    if len(results) < len(field) * len({each.rows for each in results}):
        say("", "PyTorch bfloat16 is left out where it would take over 20 s a pass.")
    del field, mlp
    whole = _race_model(checkpoint, (height, width), repeats, where, backend) if checkpoint else []
    if json_file is not None and all_ranks.rank() == 0:
        report = {"version": 1, "dim": sizes.dim, "hidden_dim": sizes.hidden_dim, "mesh": f"{height}x{width}"}
        report |= {"backend": name, "ranks": all_ranks.count(), "repeats": repeats, "torch": version("torch")}
        report |= {"machine": machine._asdict(), "results": [each._asdict() for each in results]}
        report |= {"model": checkpoint and checkpoint.name, "revision": checkpoint and checkpoint.revision}
        report |= {"preset": checkpoint and PRECISION.preset_for(checkpoint.name)}
        report |= {"model_results": [each._asdict() for each in whole]}
        with replacing(json_file) as draft:
            draft.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
    if chart_file is not None and all_ranks.rank() == 0:
        _draw(results, title, chart_file)


def _sizes(shape: str) -> NamedShape:
    if shape in NAMED_SHAPES:
        return NAMED_SHAPES[shape]
    with suppress(ValueError):
        if max(sizes := parse_pair(shape)) <= _MAX_SIZE:
            return NamedShape(1, *sizes)
    raise ValueError(f"SHAPE is {shape!r}; give {', '.join(NAMED_SHAPES)}, or DIMxHIDDEN with each up to {_MAX_SIZE}")


def _whole_model(name: str | None, revision: str | None, repeats: int, wanted: bool) -> Checkpoint | None:
    """One that was named must be there. The default is left out where it cannot be had, as without a network."""
    if name == "":
        raise ValueError("--model is empty; give a Hugging Face model's name or folder")
    if name is None and revision is None and not wanted:
        return None
    try:
        is_random = name in RANDOM_LLAMAS and revision is None
        checkpoint = RandomLlama(str(name)) if is_random else Checkpoint(name or DEFAULT_MODEL, revision=revision)
        check_model(checkpoint, repeats)
    except (ValueError, OSError) as error:
        if name is not None or revision is not None:
            raise
        say(f"The whole model is left out: {error}", "")
        return None
    return checkpoint


def _race_model(
    checkpoint: Checkpoint, mesh: tuple[int, int], repeats: int, where: Any, backend: str | None
) -> list[ModelResult]:
    with settings(backend, None), progress_bar() as progress:
        results = race_model(checkpoint, list(dict.fromkeys([(1, 1), mesh])), repeats, where, progress)
    say("", f"{checkpoint.name}, whole, at {PRECISION.preset_for(checkpoint.name)}", "")
    print_table(["", "work", "median ms", "range", "x float32"], ([x.name, x.work, *_times(x)] for x in results))
    return results


def _times(each: Result | ModelResult) -> list[str]:
    spread = f"{1000 * each.fastest_seconds:.1f}-{1000 * each.slowest_seconds:.1f}"
    return [f"{1000 * each.median_seconds:.1f}", spread, f"{each.ratio:.2f}"]


def _print_results(results: list[Result]) -> None:
    def cells(each: Result) -> list[str]:
        return [each.name, str(each.rows), *_times(each), f"{each.fma_share:.0%}", f"{each.memory_share:.0%}"]

    print_table(["", "rows", "median ms", "range", "x float32", "of FMA peak", "of memory peak"], map(cells, results))


def _draw(results: list[Result], title: str, path: Path) -> None:
    names, counts = list(dict.fromkeys(each.name for each in results)), sorted({each.rows for each in results})
    with chart(path, title, len(counts)) as panels:
        for axes, rows in zip(panels, counts, strict=True):
            shown = [each for each in results if each.rows == rows]
            for each in shown:
                scale, color = each.ratio / each.median_seconds, "C0" if "meshtwin" in each.name else "0.7"
                spread = [[each.ratio - each.fastest_seconds * scale], [each.slowest_seconds * scale - each.ratio]]
                bars = axes.barh(names.index(each.name), each.ratio, xerr=[[max(0, x[0])] for x in spread], color=color)
                axes.bar_label(bars, labels=[f"{each.ratio:.2f}"], padding=3)
            axes.axvline(1, color="0.4", linewidth=0.8)
            axes.set_yticks(range(len(names)), names if rows == counts[0] else [""] * len(names))
            axes.set(title=f"{rows} row{'s' * (rows > 1)}", xlabel=f"time, with {BASELINE} as 1")
            axes.set_ylim(len(names) - 0.5, -0.5)
            axes.margins(x=0.18)
