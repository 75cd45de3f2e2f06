"""`ttnn.graph`: the ops of a stretch of the program, as a list of TTNN's nodes."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from contextlib import ExitStack
from enum import Enum
from pathlib import Path
from typing import Any

from meshtwin.compat.graph.nodes import Graph, Nodes
from meshtwin.compat.graph.queries import of_type
from meshtwin.runtime import observers
from meshtwin.runtime.dry import dry_run
from meshtwin.runtime.files import replacing
from meshtwin.spec import Refusal
from meshtwin.spec.value import optional

REPORT_VERSION = 1  # of TTNN's format

_captures: list[tuple[Nodes, ExitStack]] = []


class RunMode(Enum):
    """Under `NO_DISPATCH`, the capture is a dry run."""

    NORMAL = 0
    NO_DISPATCH = 1


def begin_graph_capture(run_mode: RunMode | None = None) -> None:
    """Start to list the ops that run, until `end_graph_capture`. Captures nest."""
    optional("run_mode", run_mode, RunMode)
    stack = ExitStack()
    if run_mode is RunMode.NO_DISPATCH:
        stack.enter_context(dry_run())
    stack.enter_context(observers.attached(nodes := Nodes()))
    _captures.append((nodes, stack))


def is_graph_capture_active() -> bool:
    """Whether a capture of the graph has begun and not ended."""
    return bool(_captures)


def end_graph_capture() -> Graph:
    """End the innermost capture, and give its nodes."""
    return _end().graph


def end_graph_capture_to_file(report_path: str | os.PathLike[str]) -> Graph:
    """`end_graph_capture`, which also writes TTNN's report, and a `.python_io.json` of source lines beside it."""
    path = Path(report_path)
    nodes = _end()
    report = {"version": REPORT_VERSION, "graph": nodes.graph, "devices": [*nodes.devices.values()], "metadata": {}}
    with replacing(path) as draft, replacing(path.with_suffix(".python_io.json")) as beside:
        draft.write_text(json.dumps(report | {"meshtwin_format_version": 2}), encoding="utf-8")
        beside.write_text(json.dumps(nodes.calls), encoding="utf-8")
    return nodes.graph


def _end() -> Nodes:
    if not _captures:
        raise Refusal("no graph is being captured; call begin_graph_capture first")
    nodes, stack = _captures.pop()
    stack.close()
    nodes.close()
    return nodes


def pretty_format(captured_graph: Graph) -> str:
    """A graph as text: a line for each op, with its operands and results."""
    starts, ends = ([n["params"] for n in of_type(captured_graph, f"function_{k}")] for k in ("start", "end"))
    return "".join(f"{a['name']}({a['operands']}) -> {b['results']}\n" for a, b in zip(starts, ends, strict=True))


def pretty_print(captured_graph: Graph) -> None:
    """Print what `pretty_format` gives."""
    print(pretty_format(captured_graph))


def visualize(captured_graph: Graph, *, file_name: str | os.PathLike[str] | None = None) -> Any:
    """A Matplotlib figure of the ops, from top to bottom."""
    return drawn(pretty_format(captured_graph).splitlines(), file_name)


def drawn(calls: Sequence[str], file_name: str | os.PathLike[str] | None) -> Any:
    from matplotlib.figure import Figure  # which takes half a second to import

    figure = Figure(figsize=(8, 0.5 * len(calls) + 0.5))
    for at, call in enumerate(calls):
        box = {"boxstyle": "round", "facecolor": "aliceblue"}
        figure.text(0.5, 1 - (at + 1) / (len(calls) + 1), call, ha="center", va="center", bbox=box, parse_math=False)
    if file_name is not None:
        figure.savefig(file_name, bbox_inches="tight")
    return figure
