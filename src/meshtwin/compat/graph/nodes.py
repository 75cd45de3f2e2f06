"""An observer that writes what it sees as the nodes of TTNN's graph: ops, their tensors, and the memory they take."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary, ref

from meshtwin.compat.buffers import pages
from meshtwin.host.device import open_meshes
from meshtwin.runtime.allocator import Allocator, Held
from meshtwin.runtime.buffer import Buffer
from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.observers import Observer, OpRun
from meshtwin.runtime.settings import current_backend, wait_for
from meshtwin.spec import BufferType, TensorSpec

Node = dict[str, Any]
Graph = list[Node]


class _Watch:
    """One memory's changes since the last op, and the buffer nodes of what it holds."""

    def __init__(self, memory: Allocator, mesh_id: int, kind: BufferType, is_new: bool) -> None:
        self.memory, self.mesh_id, self.kind = memory, mesh_id, kind
        self.before = {} if is_new else memory.held()
        self.changed = set(memory.held()) if is_new else set()
        self.buffers: dict[int, tuple[Held, Node]] = {}
        memory.watchers.append(self.changed)


class Nodes(Observer):
    def __init__(self) -> None:
        self.graph: Graph = []
        self.calls: list[dict[str, Any]] = []  # what TTNN's reports keep of Python's side of each op
        self.devices: dict[int, dict[str, Any]] = {}
        self._watches: dict[Allocator, _Watch] = {}
        self._tensors: WeakKeyDictionary[Buffer, Node] = WeakKeyDictionary()
        self._writes: WeakKeyDictionary[OpRun, list[ref[Buffer]]] = WeakKeyDictionary()
        self._open: dict[OpRun, tuple[Node, dict[str, Any], int]] = {}
        self._began, self._last = _now(), self._add("capture_start", {})
        for mesh in open_meshes():
            self._watch(mesh, is_new=False)

    def close(self) -> None:
        self._catch_up(self._last)
        for memory, watch in self._watches.items():
            memory.watchers[:] = [each for each in memory.watchers if each is not watch.changed]
        self._add("capture_end", {}, after=self._last)["duration_ns"] = _now() - self._began

    def _issued(self, run: OpRun, writes: Sequence[Any]) -> None:
        self._writes[run] = [ref(each.buffer) for each in writes]

    def _starting(self, run: OpRun) -> None:
        if run.mesh.id() not in self.devices:
            self._watch(run.mesh, is_new=True)
        self._free(self._last)
        name = f"ttnn.{run.op}"
        start = self._add("function_start", {"name": name, "operands": run.operands}, after=self._last, level=1)
        self._catch_up(start)
        inputs = self._nodes_of(run.read_buffers, run.mesh)
        for each in inputs:
            start["input_tensors"].append(each["counter"])
            each["connections"].append(start["counter"])
        if run.circular_bytes:
            where = {"device_id": run.mesh.id(), "address": run.mesh.l1.base, "globally_allocated": "0"}
            self._add("circular_buffer_allocate", where | {"size": run.circular_bytes}, after=start, level=1)
        call = {
            "name": name,
            "arguments": {} if run.facts.config is None else {"program_config": str(run.facts.config)},
            "input_tensor_ids": [each["params"]["tensor_id"] for each in inputs],
            "python_stack_trace": [f'  File "{run.line.file}", line {run.line.number}, in {run.line.function}\n'],
        }
        self.calls.append(call)
        self._open[run] = start, call, _now()

    def _finished(self, run: OpRun) -> None:
        start, call, began = self._open.pop(run)
        if run.circular_bytes:
            self._add("circular_buffer_deallocate_all", {"device_id": run.mesh.id()}, after=start, level=1)
        self._last = end = self._add("function_end", {"name": call["name"], "results": run.results}, start, level=1)
        end["duration_ns"] = _now() - began
        outputs = self._nodes_of(self._writes.get(run, ()), run.mesh)
        end["connections"] += [each["counter"] for each in outputs]
        call["output_tensor_ids"] = [each["params"]["tensor_id"] for each in outputs]

    def _add(self, kind: str, params: dict[str, Any], after: Node | None = None, level: int = 0) -> Node:
        node = {"counter": len(self.graph), "node_type": kind, "params": params, "stacking_level": level}
        self.graph.append(node := node | {"connections": [], "arguments": [], "input_tensors": []})
        if after is not None:
            after["connections"].append(node["counter"])
        return node

    def _watch(self, mesh: MeshDevice, is_new: bool) -> None:
        self.devices[mesh.id()] = _device(mesh)
        for kind in (BufferType.L1, BufferType.L1_SMALL, BufferType.DRAM):
            self._watches[mesh.memories[kind]] = _Watch(mesh.memories[kind], mesh.id(), kind, is_new)

    def _free(self, after: Node) -> None:
        for watch in self._watches.values():
            watch.memory.used()  # which carries out the releases that are waiting
            for address in sorted(watch.changed & watch.buffers.keys()):
                if watch.memory.held_at(address) is not watch.buffers[address][0]:
                    buffer = watch.buffers.pop(address)[1]
                    self._add("buffer_deallocate", dict(buffer["params"]), after)["connections"].append(
                        buffer["counter"]
                    )

    def _catch_up(self, after: Node) -> None:
        self._free(after)
        for watch in self._watches.values():
            for address in sorted(watch.changed - watch.buffers.keys()):
                if (held := watch.memory.held_at(address)) is not None and held is not watch.before.get(address):
                    buffer = self._add("buffer", _buffer(watch, address, held), after, after["stacking_level"])
                    allocation = self._add("buffer_allocate", dict(buffer["params"]), after, after["stacking_level"])
                    allocation["connections"].append(buffer["counter"])
                    watch.buffers[address] = held, buffer
            watch.changed.clear()

    def _nodes_of(self, buffers: Sequence[ref[Buffer]], mesh: MeshDevice) -> list[Node]:
        """A replay may name tensors that are gone, and an op's intermediates have no memory."""
        found = []
        for buffer in filter(None, (each() for each in buffers)):
            if buffer.spec is None or buffer.memory is None:
                continue
            if buffer not in self._tensors:
                self._tensors[buffer] = node = self._add("tensor", _tensor(buffer, buffer.spec, mesh, len(self.graph)))
                if (taken := self._watches[buffer.memory].buffers.get(buffer.address)) is not None:
                    taken[1]["connections"].append(node["counter"])
            found.append(self._tensors[buffer])
        return found


def _now() -> int:
    wait_for(current_backend())
    return time.perf_counter_ns()


def _buffer(watch: _Watch, address: int, held: Held) -> dict[str, Any]:
    in_each_bank, purpose, _ = held
    return {
        "address": address,
        "buffer_type": watch.kind.value,
        "device_id": watch.mesh_id,
        "layout": purpose.memory_config.memory_layout.name if isinstance(purpose, TensorSpec) else "HEIGHT_SHARDED",
        "max_size_per_bank": in_each_bank,
        "size": math.prod(pages(purpose)) if isinstance(purpose, TensorSpec) else in_each_bank,
        "type": "DRAM" if watch.kind is BufferType.DRAM else "L1",
    }


def _tensor(buffer: Buffer, spec: TensorSpec, mesh: MeshDevice, number: int) -> dict[str, Any]:
    parts = [{"address": buffer.address, "device_id": x, "mesh_device_id": mesh.id()} for x in mesh.get_device_ids()]
    return {
        "tensor_id": number,
        "shape": f"Shape({list(spec.shape)})",
        "dtype": f"DataType::{spec.dtype.name}",
        "layout": f"Layout::{spec.layout.name}",
        "memory_config": str(spec.memory_config),
        "size": math.prod(pages(spec)),
        "storage_type": "DEVICE",
        "buffer_type": spec.memory_config.buffer_type.value,
        "device_id": mesh.id(),
        "address": buffer.address,
        "device_tensors": json.dumps(parts),
    }


def _device(mesh: MeshDevice) -> dict[str, Any]:
    chip, grid, cores = mesh.machine.chip, mesh.machine.grid, mesh.machine.cores
    return {
        "device_id": mesh.id(),
        "arch": chip.arch.name,
        "num_x_cores": grid.x,
        "num_y_cores": grid.y,
        "num_x_compute_cores": grid.x,
        "num_y_compute_cores": grid.y,
        "num_compute_cores": cores,
        "num_dram_channels": chip.dram_banks,
        "worker_l1_size": chip.l1_size,
        "l1_num_banks": cores,
        "l1_bank_size": chip.l1_usable,
        "address_at_first_l1_cb_buffer": chip.l1_reserved,
        "cb_limit": chip.l1_usable,
        "total_l1_memory": cores * chip.l1_size,
        "total_l1_for_interleaved_buffers": cores * chip.l1_usable,
        "total_l1_for_sharded_buffers": cores * chip.l1_usable,
    }
