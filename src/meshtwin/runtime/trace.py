"""A trace: calls that were captured instead of run, and their replay."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from meshtwin.backends.dry import DRY
from meshtwin.backends.protocol import Backend
from meshtwin.runtime import observers
from meshtwin.runtime.addresses import Addresses, Region
from meshtwin.runtime.calls import Call
from meshtwin.runtime.executor import execute
from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.observers import OpRun
from meshtwin.runtime.overhang import MISPLACED
from meshtwin.runtime.recording import Recording
from meshtwin.runtime.settings import current_backend, get_numerics
from meshtwin.runtime.source import user_line, warn
from meshtwin.runtime.store import Store, replicas
from meshtwin.runtime.tensor import Tensor
from meshtwin.runtime.weight_queue import QueueUse
from meshtwin.spec import HazardWarning
from meshtwin.spec.dtypes import ceil_div

# The least that TTNN writes into a trace for each program, and the least page that holds it.
_PROGRAM_BYTES, _PAGE_BYTES = 192, 1024


class _Queued(NamedTuple):
    use: QueueUse
    sources: list[Store]  # its call's
    named: Store  # the second of those, as it was captured


class _Captured(NamedTuple):
    call: Call
    run: OpRun
    sources: list[Store]
    targets: Sequence[Store]
    asides: Sequence[Callable[[], None]]  # what observers do before it
    queued: _Queued | None


class Trace:
    """On one rank and unobserved, a replay is recorded, and later ones play the recording for as long as it holds."""

    def __init__(self, mesh: MeshDevice) -> None:
        self.addresses, self._mesh, self._line = Addresses(), mesh, user_line()
        self._built = set((mesh.programs or {}).values())
        self._calls: list[_Captured] = []
        self._asides: list[Callable[[], None]] = []  # after the last call
        self._queued: list[_Queued] = []
        self._writes_addresses = False  # that its prefetcher reads, which are then not known ahead of a replay
        self._last_uses: dict[Region, int] = {}
        self._new: list[Region] = []  # the results that the capture allocated
        self._misplaced: list[Region] = []  # results that lie in whole shards
        self._blank: list[Region] = []  # from `empty`, and first used by an op that writes a part of them
        self._runs: list[OpRun] = []
        self._pinned: list[Store] = []  # of the regions that are kept
        self._inputs: list[Store] = []  # those of them whose values a replay starts from
        self._outputs: list[Region] = []  # the kept regions that it writes
        self._dropped: list[list[Store]] = []  # the temporaries that each call uses last
        self._recording: Recording | None = None
        self._settings: object = None  # under which the stores were pinned; None until the first replay

    def admit(self, call: Call) -> None:
        if call.family is not None and (self._mesh.programs is None or call.family not in self._built):
            cause = "the program cache is off" if self._mesh.programs is None else "it has not run with such tensors"
            warn(
                f"{call.op} is being captured, but {cause}. TTNN then refuses: it cannot load new binaries during "
                "trace capture. Run the same ops once before begin_trace_capture, with the program cache on",
                HazardWarning,
            )
            self._built.add(call.family)

    def add(
        self,
        call: Call,
        run: OpRun,
        reads: Sequence[Tensor],
        writes: Sequence[Tensor],
        staged_at: int,
        use: QueueUse | None,
    ) -> None:
        mesh, addresses, line = self._mesh, self.addresses, run.line
        if call.buffers is not None:
            addresses.overwrite(mesh.l1, mesh.l1.base, call.buffers.size, line, "its circular buffers")
        if call.staging is not None:
            addresses.overwrite(
                mesh.memories[call.staging.buffer_type], staged_at, call.staging.size, line, call.staging.purpose
            )
        for number, each in enumerate((*reads, *writes)):
            is_first_use = each.buffer.store not in addresses.regions
            region = addresses.use(each.buffer, each.store, line, writes=number >= len(reads))
            self._last_uses[region] = len(self._calls)
            if is_first_use and not region.store.slots:
                self._new.append(region)
            elif is_first_use and call.devices != mesh.devices:  # the other devices keep their values
                region.is_carried, addresses.kept[region] = True, None
            if is_first_use and call.edits and any(each is x for x in writes) and each.buffer in addresses.arrivals:
                self._blank.append(region)
        sources = [x.store for x in reads]
        queued = use and _Queued(use, sources, sources[1])
        self._calls.append(_Captured(call, run, sources, [x.store for x in writes], self._asides, queued))
        self._asides = []
        if call.misplaces:
            self._misplaced.append(addresses.regions[writes[0].buffer.store])
        if queued is not None:
            self._queued.append(queued)
            if queued.use.layers and addresses.regions[reads[-1].buffer.store].last_written is not None:
                self._writes_addresses = True

    def aside(self, action: Callable[[], None]) -> None:
        """Have each observed replay do this between the calls before and after."""
        self._asides.append(action)

    def least_bytes(self) -> int:
        programs = sum(each.call.family is not None for each in self._calls)
        return ceil_div(max(programs * _PROGRAM_BYTES, 1), _PAGE_BYTES) * _PAGE_BYTES

    def end(self) -> None:
        mesh, self._runs = self._mesh, [each.run for each in self._calls]
        for region in self._new:
            region.is_temporary = (buffer := region.live_holder()) is None
            if buffer is not None:
                region.store.clear(current_backend(), replicas(mesh.devices, mesh.owners, mesh.fabric.rank))
                buffer.spoiled = f"has no values yet: capture runs nothing. Execute the trace of {self._line} first"
        for region in self._blank:
            region.is_temporary = region.live_holder() is None
        for other in mesh.traces.values():
            if other is not self:
                self.addresses.keep_for(other.addresses)
                other.addresses.keep_for(self.addresses)

    def release(self) -> None:
        for each in self._pinned:
            each.pins -= 1
        self._pinned, self._recording = [], None

    def replay(self) -> None:
        mesh, addresses, backend = self._mesh, self.addresses, current_backend()
        if self._settings is None:
            addresses.kept |= {each: None for each in addresses.regions.values() if each.live_holder() is not None}
        stand_ins = addresses.settle()
        self._pin_for(backend)
        for region, buffer in stand_ins.items():
            if region.is_carried:
                _copy(backend, buffer.store, region.store)
        is_recorded = not (observers.active or mesh.fabric.size > 1 or backend is DRY or self._writes_addresses)
        for queued in self._queued if is_recorded else ():
            self._prefetch(queued)
        self._pin_for(backend)  # again, if other weights have come
        for each in self._inputs:
            if each.device is not backend.device:
                each.bring(backend)
        if not is_recorded:
            outputs = [region.store for region in addresses.regions.values() if region.last_written is not None]
            for observer in observers.active:
                observer._replaying(self, outputs, {region.store: each for region, each in stand_ins.items()})
            self._call_by_call(backend, None)
        else:
            mesh.hazards.replay(self._runs)
            self._play(backend)
        for region in self._outputs:
            if (holder := region.holder()) is not None and holder.freed_at is None:
                if region in stand_ins:
                    _copy(backend, region.store, holder.store)
                if holder.spoiled is not None and not region.is_temporary:
                    mesh._tell_traces(holder)
        for region in self._misplaced:
            if (holder := region.live_holder()) is not None:
                holder.spoiled = MISPLACED
        while addresses.spoils:
            buffer, buffer.spoiled = addresses.spoils.popitem()

    def _prefetch(self, queued: _Queued) -> None:
        """Which weight a ring matmul gets is known only now. If it is another than before, the recording is void."""
        use, sources, named = queued
        weight = use.carry_out(sources)
        if (store := named if weight is None else weight.store) is not sources[1]:
            sources[1], self._settings = store, ()

    def _pin_for(self, backend: Backend) -> None:
        kept = self.addresses.kept
        if (settings := (backend, get_numerics(), torch.get_num_threads(), len(kept))) == self._settings:
            return
        self._settings = settings
        self.release()
        sent = [sources[1] for _, sources, named in self._queued if sources[1] is not named]
        self._pinned = [store for region in kept for store in region.stores] + sent
        self._inputs = [store for region in kept if region.is_carried for store in region.stores] + sent
        self._outputs = [region for region in kept if region.last_written is not None]
        for each in self._pinned:
            each.pins += 1
        self._dropped = [[] for _ in self._calls]
        for region, number in self._last_uses.items():
            self._dropped[number] += [] if region in kept else [region.store]

    def _play(self, backend: Backend) -> None:
        if self._recording is not None and self._recording.holds():
            self._recording.play()
            return
        self._recording = None
        recording = Recording(backend, self._mesh.fabric, self._pinned, self._inputs)
        self._call_by_call(backend, recording)
        recording.end([region.last_written for region in self._outputs if region.last_written is not None])
        self._recording = recording

    def _call_by_call(self, backend: Backend, recording: Recording | None) -> None:
        """An observer may look at a public call's tensors until the last of its ops has run."""
        fabric, is_observed = self._mesh.fabric, recording is None
        dead: list[Store] = []
        try:
            for (call, run, sources, targets, asides, queued), dropped in zip(self._calls, self._dropped, strict=True):
                for action in asides if is_observed else ():
                    action()
                while dead and (asides or not (is_observed and self._asides)):
                    dead.pop().drop()
                if queued is not None and is_observed:
                    self._prefetch(queued)
                for each in sources:
                    if each.device is not backend.device:
                        each.bring(recording or backend)
                dead += dropped
                if is_observed:
                    run.renew()
                    run.start()
                execute(call, backend, fabric, sources, targets, recording)
                if is_observed:
                    run.finish()
            for action in self._asides if is_observed else ():
                action()
        finally:
            for dropped in self._dropped:
                for each in dropped:
                    each.drop()


def _copy(backend: Backend, source: Store, target: Store) -> None:
    source.bring(backend)
    target.assign(backend, source, source.slots)
