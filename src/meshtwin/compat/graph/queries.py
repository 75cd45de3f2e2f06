"""What can be read off a graph: its calls, its last results and its peaks of memory."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass

from meshtwin.compat.graph.nodes import Graph, Node
from meshtwin.spec import BufferType, Refusal, Shape


@dataclass(frozen=True)
class TensorInfo:
    """A result's shape, its bytes on one device, and its memory."""

    shape: Shape
    size: int
    type: BufferType


@dataclass(frozen=True)
class PeakMemoryUsagePerCore:
    """The most bytes of a core's L1 that circular buffers, tensors, and both together took."""

    peak_cb: int
    peak_l1: int
    peak_total: int

    def __str__(self) -> str:
        peaks = {"CB": self.peak_cb, "L1": self.peak_l1, "Total": self.peak_total}
        return "\n  ".join(["Peak Memory Usage Per Core:", *(f"{name}: {size} bytes" for name, size in peaks.items())])


def extract_calltrace(trace: Graph) -> list[str]:
    """The names of a graph's ops, in the order in which they ran."""
    return [node["params"]["name"] for node in of_type(trace, "function_start")]


def extract_output_tensors(trace: Graph) -> set[int]:
    """The nodes of the tensors of the last op that gave any."""
    for end in reversed(of_type(trace, "function_end")):
        if tensors := {at for at in end["connections"] if trace[at]["node_type"] == "tensor"}:
            return tensors
    raise Refusal("no op of this graph gave a tensor; capture at least one")


def extract_output_info(trace: Graph) -> list[TensorInfo]:
    """Of the tensors of the last op that gave any."""
    outputs = [trace[at]["params"] for at in sorted(extract_output_tensors(trace))]
    return [
        TensorInfo(Shape(json.loads(x["shape"].removeprefix("Shape(")[:-1])), x["size"], BufferType(x["buffer_type"]))
        for x in outputs
    ]


def count_intermediate_and_output_tensors(trace: Graph) -> tuple[int, int]:
    """How many tensors the earlier ops gave, and how many the last did."""
    outputs = extract_output_tensors(trace)
    made = {at for end in of_type(trace, "function_end") for at in end["connections"]}
    return sum(trace[at]["node_type"] == "tensor" for at in made - outputs), len(outputs)


def extract_peak_L1_memory_usage(trace: Graph) -> int:
    """The most bytes of L1 that the graph's own tensors took on all cores, plus one core's circular buffers."""
    return max((circular + tensors for circular, tensors in _l1_along(trace, "size")), default=0)


def extract_resource_usage_per_core(
    trace: Graph, interleaved_storage_cores: int | None = None
) -> PeakMemoryUsagePerCore:
    """The peaks of one core's L1, without what was there before the capture. As in TTNN, the count is ignored."""
    levels = [(circular, l1, circular + l1) for circular, l1 in _l1_along(trace, "max_size_per_bank")]
    return PeakMemoryUsagePerCore(*(max((each[at] for each in levels), default=0) for at in range(3)))


def extract_total_duration_from_graph(graph: Graph) -> float:
    """The seconds that the capture took on this host."""
    return sum(node["duration_ns"] for node in of_type(graph, "capture_end")) / 1e9


def of_type(graph: Graph, kind: str) -> list[Node]:
    return [node for node in graph if node["node_type"] == kind]


def _l1_along(graph: Graph, size: str) -> Iterator[tuple[int, int]]:
    """The bytes of circular buffers and of tensors, after each node."""
    circular = tensors = 0
    for node in graph:
        kind, params = node["node_type"], node["params"]
        if kind == "circular_buffer_allocate":
            circular += params["size"]
        elif kind == "circular_buffer_deallocate_all":
            circular = 0
        elif kind in ("buffer_allocate", "buffer_deallocate") and params["type"] == "L1":
            tensors += params[size] if kind == "buffer_allocate" else -params[size]
        yield circular, tensors
