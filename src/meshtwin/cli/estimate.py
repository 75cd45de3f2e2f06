"""`meshtwin estimate`: whether a model fits a machine, and how fast it would run there, from its config alone."""

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from meshtwin.cli.charts import chart, check_chart, plain
from meshtwin.cli.display import note, print_json, print_table, progress_bar, say
from meshtwin.cli.model_options import (
    JsonOption,
    RevisionOption,
    place_of,
    preset_lines,
    presets_for,
    warnings_as_notes,
)
from meshtwin.models.checkpoint.config_only import ConfigOnly
from meshtwin.models.estimate.whole import ModelEstimate, estimate
from meshtwin.models.precision.plan import Precision
from meshtwin.spec.machines import PRODUCTS
from meshtwin.text import duration, one_line, two_digits

NOTICE = (
    "Times are estimates, for meshtwin's own layers and their configs; tuned code is faster. Over a model's ops, the "
    "estimate has been from 23% too low to 35% too high. Times within 15% are a tie."
)
_COLOURS = "#bbbbbb", "#332288", "#88ccee", "#ddcc77", "#117733", "#aa4499", "#cc6677"


def _many(name: str, metavar: str, help: str, *aliases: str) -> Any:
    return typer.Option(name, *aliases, metavar=metavar, help=f"{help} Repeat it to compare several.")


@warnings_as_notes()
def command(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face name, a folder or a config.json.")],
    revision: RevisionOption = None,
    machine: Annotated[
        list[str] | None, _many("--machine", "|".join(PRODUCTS), "Default: MESHTWIN_MACHINE, or else the mesh chooses.")
    ] = None,
    mesh: Annotated[list[str] | None, _many("--mesh", "RxC", "Default: the machine's, or 8x4.")] = None,
    precision: Annotated[
        list[str] | None, _many("--precision", "accuracy|performance|PLAN", "Default: accuracy.", "--plan")
    ] = None,
    batch: Annotated[int, typer.Option(metavar="N", help="The users that decode together, at most 32.")] = 1,
    context: Annotated[
        int | None, typer.Option(metavar="N", help="The positions of each user. Default: 4096, or the model's limit.")
    ] = None,
    prompt: Annotated[
        int | None, typer.Option(metavar="N", help="The tokens before the first new one. Default: the whole context.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Also draw a .png, .svg or .pdf.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Tell from a model's config whether it fits, and estimate its speed on silicon. Exits with 1 if nothing fits."""
    places = [*dict.fromkeys(place_of(*each) for each in _paired(machine or [None], mesh or [None]))]
    precisions = [Precision.read(each) for each in dict.fromkeys(precision or ["accuracy"])]
    for place in places:  # before any work
        for each in precisions:
            each.check_chip(place.chip())
    if plot is not None:
        check_chart("--plot", plot, Path(model), *(Path(each.name) for each in precisions))
    config = ConfigOnly(model, revision)
    with progress_bar() as progress:
        results = [estimate(config, x, each, batch, context, prompt, progress) for x in places for each in precisions]
    presets = presets_for(config.name, precisions)
    if as_json:
        about = {"version": 1, "model": model, "revision": config.revision, "presets": presets, "notice": NOTICE}
        print_json(about | (asdict(results[0]) if len(results) == 1 else {}) | {"results": [*map(asdict, results)]})
    else:
        _print(results)
        say(*(f"Note: {each}." for each in config.left_out), *preset_lines(*presets.values()))
    if plot is not None:
        _plot(results, f"{model}\n{_setting(results[0])}", plot)
    if not any(each.fits for each in results):
        for result in results:
            note(f"meshtwin estimate: {_refusal(result)}")
        raise typer.Exit(1)


def _paired(machines: Sequence[str | None], meshes: Sequence[str | None]) -> list[tuple[str | None, str | None]]:
    if len(machines) == 1 or len(meshes) == 1:
        return [(machine, mesh) for machine in machines for mesh in meshes]
    if len(machines) != len(meshes):
        raise ValueError(
            f"there are {len(machines)} of --machine and {len(meshes)} of --mesh; give one, or one for each"
        )
    return list(zip(machines, meshes, strict=True))


def _label(result: ModelEstimate) -> str:
    return f"{result.machine} {result.mesh}, {result.precision}"


def _setting(result: ModelEstimate) -> str:
    return f"Batch {result.batch}, a context of {result.context:,}, and a prompt of {result.prompt:,} tokens"


def _refusal(result: ModelEstimate) -> str:
    return f"it does not fit {_label(result)}: {one_line(result.reason or '')}"


def _size(size: int) -> str:
    unit, name = next(((unit, name) for unit, name in ((1e9, "GB"), (1e6, "MB")) if size >= unit), (1e3, "kB"))
    return f"{size / unit:.{3 if size < 999 * unit else 4}g} {name}"


def _print(results: Sequence[ModelEstimate]) -> None:
    fitting = [each for each in results if each.fits]

    def row(name: str, cell: Callable[[Any], str], needs_a_run: bool = True) -> list[str]:
        return [name, *(cell(each) if each.fits or not needs_a_run else "" for each in results)]

    def time(name: str, field: str) -> list[list[str]]:
        total = row(name, lambda x: "over " * bool(x.unknown_ops) + duration(getattr(x, f"{field}_seconds")))
        return [total, *(part(f"{field}_parts", each) for each in getattr(fitting[0], f"{field}_parts"))]

    def part(field: str, name: str) -> list[str]:
        return row(f"  {name}", lambda x: duration(getattr(x, field)[name]))

    def rate(name: str, field: str) -> list[str]:
        return row(name, lambda x: "under " * bool(x.unknown_ops) + two_digits(getattr(x, field)))

    rows = [
        row("fits", lambda x: "yes" if x.fits else "no", needs_a_run=False),
        row("DRAM on each chip", lambda x: f"{_size(x.dram_bytes)} of {_size(x.dram_capacity)}", needs_a_run=False),
        row("  weights", lambda x: _size(x.weight_bytes), needs_a_run=False),
        row("  KV cache", lambda x: _size(x.cache_bytes), needs_a_run=False),
        row("longest context", lambda x: f"{x.max_context:,}" if x.max_context else "none", needs_a_run=False),
    ]
    if fitting:
        rows.insert(4, row("L1 on each core", lambda x: f"{_size(x.l1_bytes)} of {_size(x.l1_capacity)}"))
        rows += [
            *time("estimated time to the first token", "first_token"),
            *time("estimated time for a token", "token"),
        ]
        rows.append(rate("estimated tokens a second", "tokens_per_second"))
        rows += [rate("  for each user", "tokens_per_second_per_user")] * (results[0].batch > 1)
    say(f"{_setting(results[0])}.", "")
    print_table(["", *map(_label, results)], rows)
    if fitting:
        say("", *(f"{_refusal(each)[0].upper()}{_refusal(each)[1:]}." for each in results if not each.fits))
        if unknown := sorted({op for each in fitting for op in each.unknown_ops}):
            say(f"The time of these ops is unknown, and comes on top: {', '.join(unknown)}.")
        say(*textwrap.wrap(NOTICE, 120), *dict.fromkeys(f"Known miss: {x}." for each in fitting for x in each.doubts))


def _plot(results: Sequence[ModelEstimate], title: str, path: Path) -> None:
    def bars(axes: Any, stacks: Sequence[dict[str, float]], colours: Sequence[str], labels: Sequence[str]) -> None:
        for at, (stack, label) in enumerate(zip(stacks, labels, strict=True)):
            left = 0.0
            for (name, size), colour in zip(stack.items(), colours, strict=False):
                handles[name], left = axes.barh(at, size, left=left, color=colour), left + size
            axes.annotate(label, (left, at), xytext=(4, 0), textcoords="offset points", va="center")
        names = [plain(_label(each)).replace(", ", "\n") * (axes is panels[0]) for each in results]
        axes.set_yticks(range(len(results)), names)
        axes.set(ylim=(len(results) - 0.4, -0.6), xlim=(0, 1.35 * max(sum(each.values()) for each in stacks) or 1))

    handles: dict[str, Any] = {}
    with chart(path, f"{title}. Estimates for meshtwin's layers; tuned code is faster.", panels=3) as panels:
        held = [
            {
                "weights": x.weight_bytes,
                "KV cache": x.cache_bytes,
                "activations": x.dram_bytes - x.weight_bytes - x.cache_bytes,
            }
            for x in results
        ]
        shares = [
            {name: 100 * size / x.dram_capacity for name, size in each.items()}
            for each, x in zip(held, results, strict=True)
        ]
        bars(panels[0], shares, ("#44607a", "#ee8a1c", "#dde3ea"), [_size(x.dram_bytes) for x in results])
        panels[0].axvline(100, color="#e5482d", linestyle="--", linewidth=1)
        panels[0].set(xlabel="DRAM on each chip (%)", xlim=(0, max(110, panels[0].get_xlim()[1])))
        for axes, field, name in (
            (panels[1], "first_token", "to the first token"),
            (panels[2], "token", "for a token"),
        ):
            stacks = [{part: 1e3 * time for part, time in getattr(x, f"{field}_parts").items()} for x in results]
            totals = [
                "over " * bool(x.unknown_ops) + duration(getattr(x, f"{field}_seconds")) if x.fits else "does not fit"
                for x in results
            ]
            bars(axes, stacks, _COLOURS, totals)
            axes.set(xlabel=f"estimated time {name} (ms)")
        panels[0].figure.legend(
            handles.values(), handles, loc="outside lower center", ncols=len(handles), frameon=False
        )
