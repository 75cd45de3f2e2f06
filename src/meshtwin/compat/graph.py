"""`ttnn.graph`: the ops of a stretch of the program, as a list of TTNN's nodes. It has none for buffers."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from contextlib import ExitStack
from enum import Enum
from typing import Any

from meshtwin.runtime.dry import dry_run
from meshtwin.runtime.files import replacing
from meshtwin.runtime.profile import Profile, profile
from meshtwin.spec import Refusal
from meshtwin.spec.value import optional

Graph = list[dict[str, Any]]

_captures: list[tuple[Profile, ExitStack]] = []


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
    _captures.append((stack.enter_context(profile()), stack))


def is_graph_capture_active() -> bool:
    """Whether a capture of the graph has begun and not ended."""
    return bool(_captures)


def end_graph_capture() -> Graph:
    """End the innermost capture, and give its nodes: a start and an end for each op."""
    if not _captures:
        raise Refusal("no graph is being captured; call begin_graph_capture first")
    captured, stack = _captures.pop()
    stack.close()
    nodes: list[tuple[str, dict[str, str]]] = [("capture_start", {})]
    for each in captured.ops:
        name = {"name": f"ttnn.{each.op}"}
        nodes += (
            ("function_start", name | {"operands": each.operands}),
            ("function_end", name | {"results": each.results}),
        )
    nodes.append(("capture_end", {}))
    return [
        {"counter": at, "node_type": kind, "params": params, "connections": [at + 1][: len(nodes) - at - 1]}
        for at, (kind, params) in enumerate(nodes)
    ]


def end_graph_capture_to_file(report_path: str | os.PathLike[str]) -> Graph:
    """`end_graph_capture`, which also writes the nodes to a JSON file of meshtwin's own form."""
    graph = end_graph_capture()
    with replacing(report_path) as draft:
        draft.write_text(json.dumps({"graph": graph, "meshtwin_format_version": 1}), encoding="utf-8")
    return graph


def extract_calltrace(trace: Graph) -> list[str]:
    """The names of a graph's ops, in the order in which they ran."""
    return [node["params"]["name"] for node in trace if node["node_type"] == "function_start"]


def pretty_format(captured_graph: Graph) -> str:
    """A graph as text: a line for each op, with its operands and results."""
    starts, ends = (
        [n["params"] for n in captured_graph if n["node_type"] == f"function_{k}"] for k in ("start", "end")
    )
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
