"""What `dram_prefetcher` sends and ring matmuls take: a queue of DRAM addresses, in a global circular buffer."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch

from meshtwin.backends.formats import as_torch
from meshtwin.runtime import exchange, observers
from meshtwin.runtime.buffer import Buffer
from meshtwin.runtime.dry import is_dry_run
from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.settings import current_backend
from meshtwin.runtime.source import Line, user_line, warn
from meshtwin.runtime.store import Store
from meshtwin.spec import BufferType, CoreRangeSet, HazardWarning, TensorSpec
from meshtwin.spec.dtypes import ceil_div
from meshtwin.spec.global_cb import GlobalCbSpec

_CONFIG_WORDS = 8  # beside those for each receiver


class Named(NamedTuple):
    """A tensor that an op was given. It keeps nothing allocated, so a trace can hold it."""

    spec: TensorSpec
    address: int


class QueueUse(NamedTuple):
    """One op's dealings with a queue. A trace repeats them at each replay."""

    queue: WeightQueue
    layers: int  # to send, or 0 to take a weight
    operands: Sequence[Named]
    line: Line
    argument: str  # the name of the second operand

    def carry_out(self, sources: Sequence[Store]) -> Buffer | None:
        """Returns the weight that takes the place of the second operand, if there is one."""
        if self.layers:
            self.queue.send(self.operands, sources[-1], self.layers, self.line)
            return None
        weight = self.queue.take(self.operands[1], _cores(self.operands[0].spec), self.line)
        for each in observers.active if weight is not None else ():
            each._sent(self.argument, weight)
        return weight


class _Sent(NamedTuple):
    address: int | None  # a dry run keeps none
    like: Named  # the first layer's weight, with whose spec it is read


class WeightQueue:
    def __init__(self, mesh: MeshDevice, layout: GlobalCbSpec) -> None:
        self._mesh, self._layout = mesh, layout
        self._sent: deque[_Sent] = deque()

    def send(self, operands: Sequence[Named], addresses: Store, layers: int, line: Line) -> None:
        """The operands are the first layer's weights, and then the table that `addresses` holds."""
        *weights, table = operands
        mesh, banks = self._mesh, _cores(weights[0].spec).num_cores()
        senders = CoreRangeSet(self._layout.senders.ranges()[:banks])
        mesh.sub_devices.check_wait(f"dram_prefetcher at {line}", [mesh.sub_devices.holder_of(senders)])
        count = layers * len(weights)
        listed = [None] * count if is_dry_run() else self._listed(table, addresses, banks, count, line)
        self._sent = deque(_Sent(each, weights[at % len(weights)]) for at, each in enumerate(listed))
        mesh.sub_devices.occupy(self, senders, f"dram_prefetcher at {line}")

    def take(self, named: Named, ring: CoreRangeSet, line: Line) -> Buffer | None:
        """The next weight. None, after a warning, if the chip would hang or read garbage."""
        matmul, sub_devices = f"the matmul at {line}", self._mesh.sub_devices
        if not self._sent:
            warn(
                f"{matmul} waits for a weight from its global_cb, and none is on its way, so the chip hangs. Call "
                "dram_prefetcher first, with one weight for each matmul of each of num_layers",
                HazardWarning,
            )
            return None
        address, like = self._sent.popleft()
        try:
            sub_devices.check_wait(matmul, [sub_devices.holder_of(ring)])
        finally:
            if not self._sent:
                sub_devices.vacate(self)
        address = named.address if address is None else address
        buffer = self._mesh.memories[BufferType.DRAM].owner_at(address)
        if not _alike(like.spec, named.spec):
            problem = f"names a weight of {named.spec}, but the next in its global_cb is {like.spec}"
        elif not isinstance(buffer, Buffer) or buffer.spec is None or not _alike(buffer.spec, like.spec):
            problem = f"is sent what lies at DRAM address {address:,}, where no tensor of {like.spec} starts"
        else:
            if buffer.spoiled is not None:
                warn(f"{matmul} is sent a weight that {buffer.spoiled}", HazardWarning)
            if named.address not in (address, like.address):
                warn(
                    f"{matmul} names the weight at DRAM address {named.address:,}, but takes the next in its "
                    f"global_cb, from {address:,}. List the weights for dram_prefetcher in the order of their matmuls",
                    HazardWarning,
                )
            return buffer
        warn(
            f"{matmul} {problem}. The chip computes garbage or hangs; here it uses the weight that it names. Give "
            "dram_prefetcher the buffer_address() of each live weight, in the order of the matmuls",
            HazardWarning,
        )
        return None

    def _listed(self, table: Named, store: Store, banks: int, count: int, line: Line) -> Sequence[int | None]:
        """Each active sender of each device reads the start of its own shard."""
        mesh, shards = self._mesh, table.spec.memory_config.shard_spec
        store.bring(current_backend())
        data, slots = as_torch(store.data), store.slots
        if mesh.fabric.size > 1:
            data, slots = exchange.whole("the prefetcher's addresses", data, slots, mesh.devices, mesh.owners)
        words = data[sorted(set(slots) - {-1})].cpu().view(torch.int32).transpose(1, 2).flatten(2).long() & 0xFFFFFFFF
        height, width = shards.shape if shards else (1, 0)
        starts = words[:, : min(banks, words.shape[1] // height) * height, :width]
        rows = starts.reshape(-1, height * width)[:, :count]
        if not (rows == rows[0]).all():
            warn(
                f"dram_prefetcher at {line} has addresses that differ between its senders or its devices, so a weight "
                "is put together from several tensors. Here the first sender's count; repeat one row for all",
                HazardWarning,
            )
        return rows[0].tolist()


class GlobalCircularBuffer:
    """L1 on some senders and their receivers, from `create_global_circular_buffer`."""

    def __init__(self, mesh: MeshDevice, layout: GlobalCbSpec, buffer_type: BufferType) -> None:
        self.mesh, self.layout, self.queue = mesh, layout, WeightQueue(mesh, layout)
        chip, receivers = mesh.machine.chip, max(each.num_cores() for _, each in layout.pairs)
        config = _aligned(4 * (_CONFIG_WORDS + 2 * receivers), chip.l1_alignment) + 2 * receivers * chip.l1_alignment
        memory, line = mesh.memories[buffer_type], user_line()
        memory.allocate(self, _aligned(layout.size, chip.allocation_alignment), "a global circular buffer", line)
        memory.allocate(self, _aligned(config, chip.allocation_alignment), "a global circular buffer's counters", line)

    def size(self) -> int:
        """The bytes that it was given on each core."""
        return self.layout.size

    def sender_cores(self) -> CoreRangeSet:
        """In the order of the mapping."""
        return self.layout.senders

    def receiver_cores(self) -> CoreRangeSet:
        """Those of all senders, merged."""
        return reduce(CoreRangeSet.merge, (each for _, each in self.layout.pairs), CoreRangeSet([]))

    def sender_core_type(self) -> str:
        """Always "worker": DRAM cores do not send here."""
        return "worker"


def _aligned(size: int, step: int) -> int:
    return ceil_div(size, step) * step


def _cores(spec: TensorSpec) -> CoreRangeSet:
    return spec.memory_config.shard_spec.grid if spec.memory_config.shard_spec else CoreRangeSet([])


def _alike(one: TensorSpec, other: TensorSpec) -> bool:
    """Whether the same bytes mean the same matrix. Leading dims of 1 make no difference."""
    return one.replace(shape=one.shape[-2:]) == other.replace(shape=other.shape[-2:])
