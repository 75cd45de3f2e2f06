"""Follows every call while a comparison runs, and tells the comparisons how far each result lies from its ideal."""

from __future__ import annotations

import math
import operator
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, Protocol
from weakref import WeakSet

import torch

from meshtwin import fabric
from meshtwin.backends.protocol import NONE
from meshtwin.host import download, parts, residence
from meshtwin.host.upload import Conversion, cut_parts
from meshtwin.ops._define.declaration import DECLARED, Declaration
from meshtwin.ops._define.ideals import found
from meshtwin.ops.data_movement import slicing
from meshtwin.ops.prefetcher.prefetcher import dram_prefetcher
from meshtwin.reports import choices
from meshtwin.reports.compared_call import ComparedCall, Outcome, Record, between, of_every_rank
from meshtwin.reports.golden import GoldenValues, Handle, Parts, decoded
from meshtwin.reports.host_values import NARROW, Lineage, unwatched
from meshtwin.reports.model.matching import ROUNDED
from meshtwin.reports.model.modules import ModuleWatcher
from meshtwin.reports.model.port import PortRecorder
from meshtwin.reports.model.records import Records
from meshtwin.reports.places import CallSite, Stack, here, site_of
from meshtwin.reports.remedies import Case, UploadCase, case_of
from meshtwin.reports.remembered import Memento, Remembered
from meshtwin.runtime import observers
from meshtwin.runtime.allocator import in_short
from meshtwin.runtime.buffer import Buffer
from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.observers import Observer, OpRun
from meshtwin.runtime.store import Devices, Store
from meshtwin.runtime.tensor import Tensor
from meshtwin.runtime.trace import Trace
from meshtwin.spec.dtypes import INTEGERS
from meshtwin.text import one_line

_INDEXING = Declaration(slicing.getitem, operator.getitem, (), None, False, 0.0, "")
_MOVING = Declaration(residence._move, lambda tensor, spec: tensor, (), None, False, 0.0, "")
_DOWNLOADS = "to_torch", "from_device"
# The first two are a download and an upload. The prefetcher's result means nothing, and its matmuls read its weights.
_UNFOLLOWED = parts.distribute_tensor, parts.aggregate_tensor, dram_prefetcher


class Event(NamedTuple):
    op: str
    stack: Stack
    result: str
    outcomes: Sequence[Outcome]
    is_infinity_given: bool = False  # by the caller, as in a mask
    gap: str = ""  # why the ideals start again from the actual values here
    choice: choices.Choice | None = None  # of an op that chooses, in an event of its own
    value: int = -1  # its result's number in the records for the model


class Listener(Protocol):
    def _add(self, event: Event, case: Callable[[], Case] | None) -> None: ...

    def _hold_to_model(self, records: Records) -> None: ...


class _Thread(threading.local):
    written: set[Store] | None = None  # by the public call that is under way, if one is
    run: _Run | None = None  # the call that has begun and not finished, in a replay too


class ComparisonHook(Observer):
    """There is one, however comparisons nest. Nothing that goes wrong in here may reach the program."""

    def __init__(self) -> None:
        self.listeners: list[Listener] = []
        self.golden = GoldenValues()
        self.records: defaultdict[tuple[str, CallSite], Record] = defaultdict(Record)
        self._declarations = {each.function: each for each in (*DECLARED.values(), _INDEXING, _MOVING)}
        self._traces: WeakSet[Trace] = WeakSet()  # that were captured under these eyes
        self._thread, self._mesh = _Thread(), 0
        self.modules = ModuleWatcher(self.settle)
        self.port, self.remembered = PortRecorder(self.modules), Remembered()
        self.undo = ExitStack()

    def settle(self) -> None:
        """Hold what the port has computed so far to the modules that have run, and forget both."""
        for each in self.listeners:
            each._hold_to_model(self.modules.records)
        self.modules.begin_anew()

    def _around(self, public: Any, proceed: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        if self._thread.written is not None or public in _UNFOLLOWED:
            return proceed()
        self.modules.port_runs()
        with unwatched():
            return self._followed(public, proceed, args, kwargs)

    def _followed(self, public: Any, proceed: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        thread = self._thread
        name, stack, tensors = public.__name__.lstrip("_"), here(), found((args, kwargs), Tensor)
        mesh = next((each.mesh for each in tensors if each.mesh is not None), None)
        trace = mesh and mesh.capture
        run = _Run(self, name, stack, [*map(Handle, tensors)])
        declaration = self._declarations.get(public)
        run.attempt(lambda: run.prepare(declaration, args, kwargs, mesh))
        if trace:
            self._traces.add(trace)
            trace.aside(run.begin)
        else:
            run.begin()
        written: set[Store] = set()
        thread.written = written
        try:
            result = proceed()
        except BaseException:
            run.step = thread.run = None
            for store in written:
                self.golden.forget(store)
            raise
        finally:
            thread.written = None
        before = {each.buffer for each in tensors}
        overwritten = [kwargs.get(name) for name in declaration.overwrites] if declaration else []
        for each in found((result, overwritten), Tensor):
            run.results.append(Handle(each))
            run.written.append(each.buffer not in before or each.buffer.store in written)
        run.others = written.intersection(each.store for each in before if each.freed_at is None)
        run.others -= {each.key for each in run.results}
        if trace:
            trace.aside(run.finish)
        else:
            run.finish()
        return result

    def _issued(self, run: OpRun, writes: Sequence[Any]) -> None:
        if run.mesh.id() != self._mesh:
            self._mesh = run.mesh.id()
            self.golden.drop_closed()
        if (written := self._thread.written) is None:
            for each in writes if run.read_buffers else ():  # an op that no public call accounts for
                self.golden.forget(each.buffer.store)
        elif run.op not in _DOWNLOADS:
            written.update(each.buffer.store for each in writes)

    def _sent(self, argument: str, weight: Buffer) -> None:
        if (run := self._thread.run) is not None and run.step is not None:
            run.attempt(partial(run.step.substitute, argument, weight.store, self.golden))

    def _uploaded(self, source: torch.Tensor, how: Conversion, result: Tensor) -> None:
        if self._thread.written is not None or how.spec.dtype in INTEGERS or not math.prod(how.spec.shape):
            return
        x, stack = Handle(result), here()
        self.modules.port_runs()
        with self._guarded("from_torch", x):
            actual, own, (better, lineage) = decoded(x), _cut(source, how), self._before_upload(source)
            ideal = own if better is None else _cut(better, how)
            self.port.uploaded(x, lineage, stack)
            first = between(actual, own)
            outcome = Outcome(first, first if ideal is own else between(actual, ideal))
            self.golden.write(x, actual, actual if ideal is own and not first.error else ideal)
            case = partial(UploadCase, own, how.spec.dtype) if own else None
            self.tell(Event("from_torch", stack, in_short(how.spec), [outcome], not first.broken), case)

    def _before_upload(self, source: torch.Tensor) -> tuple[torch.Tensor | None, Lineage]:
        """Its ideal, unless it is exact, and where it comes from."""
        trail, ideal = self.modules.host.trail(source), self.modules.host.ideal(source)
        if trail is None and (memento := self.remembered.recall([source])) is not None:
            return torch.stack(list(memento.ideal)).reshape(source.shape), memento.lineage
        lineage = Lineage() if trail is None else trail.lineage
        is_rounded = source.dtype in NARROW and ideal is None
        return ideal, lineage._replace(slack=max(lineage.slack, ROUNDED * is_rounded))

    def _downloaded(self, tensor: Tensor, composer: Any, result: torch.Tensor) -> None:
        if self._thread.written is not None or tensor.dtype in INTEGERS or not math.prod(tensor._spec.shape):
            return
        self.modules.port_runs()
        with self._guarded("to_torch", None):
            ideal = download.joined_like(tensor, composer, self._whole(x := Handle(tensor))[1]).reshape(result.shape)
            if result.is_floating_point():
                is_exact = torch.equal(ideal, result.to(ideal))
                self.modules.host.mark(result, self.port.lineage(x), None if is_exact else ideal)
                if not is_exact:
                    self.remembered.keep([result], Memento([ideal], self.port.lineage(x)))

    def _dumped(self, tensor: Tensor) -> None:
        if tensor.dtype not in INTEGERS and 0 not in tensor._spec.shape:
            with self._guarded("dump_tensor", None):
                actual, ideal = ([side[each] for each in tensor.devices] for side in self._whole(Handle(tensor)))
                self.remembered.keep(actual, Memento([x.clone() for x in ideal], self.port.lineage(Handle(tensor))))

    def _loaded(self, tensor: Tensor) -> None:
        if tensor.dtype in INTEGERS or not math.prod(tensor._spec.shape):
            return
        with self._guarded("load_tensor", x := Handle(tensor)):
            actual = decoded(x)
            memento = self.remembered.recall([actual[each] for each in x.devices])
            if memento is not None and len(memento.ideal) == len(x.devices):
                ideal = (each.reshape(tuple(x.spec.shape)) for each in memento.ideal)
                self.golden.write(x, actual, dict(zip(x.devices, ideal, strict=True)))
                self.port.uploaded(x, memento.lineage, here())
            else:
                self.tell(Event("load_tensor", here(), "", [], gap="the error of the file's values is not known"))

    def _whole(self, x: Handle) -> tuple[Parts, Parts]:
        """With the other ranks' parts."""
        if x.store.owners is None or fabric.current().size == 1:
            return self.golden.read(x)
        return of_every_rank(x, *self.golden.read(x), x.store.owners)

    def _stacked(self, parts: Sequence[Tensor], result: Tensor) -> None:
        with self._guarded("from_host_shards", x := Handle(result)):
            actual = decoded(x)
            ideal = {each: self.golden.read(Handle(parts[each]))[1][parts[each].devices[0]] for each in actual}
            self.golden.write(x, actual, ideal)
            self.port.stacked([*map(Handle, parts)], x)

    def _copied(self, source: Tensor, target: Tensor, devices: Devices) -> None:
        if self._thread.written is None:
            with self._guarded("a copy", x := Handle(target)):
                self.golden.copy(Handle(source), x, devices)
                self.port.copied(Handle(source).key, x.key)

    @contextmanager
    def _guarded(self, op: str, x: Handle | None) -> Iterator[None]:
        try:
            with _plain():
                yield
        except Exception as error:
            if x is not None:
                self.golden.forget(x.key)
            self.tell(Event(op, here(), "", [], gap=_failure(error)))

    def _replaying(self, trace: object, outputs: Iterable[Store], stand_ins: Mapping[Store, Buffer]) -> None:
        self.modules.port_runs()
        for store, buffer in stand_ins.items():
            self.golden.share(buffer.store, store)
            self.port.copied(buffer.store, store)
            if store in outputs:
                self.golden.forget(buffer.store)
        if outputs and trace not in self._traces:
            for store in outputs:
                self.golden.forget(store)
            self.tell(Event("execute_trace", here(), "", [], gap="it was captured before the comparison began"))

    def tell(self, event: Event, case: Callable[[], Case] | None = None) -> None:
        for each in self.listeners:
            each._add(event, case)


class _Run:
    """A call's step, with what happens when it cannot be followed."""

    def __init__(self, hook: ComparisonHook, op: str, stack: Stack, tensors: list[Handle]) -> None:
        self._tensors = tensors
        self._hook, self._op, self._stack, self._gap = hook, op, stack, ""
        self._record = hook.records[op, site_of(stack)]
        self._result = ""  # in words, which every replay shares
        self.step: ComparedCall | None = None
        self.results: list[Handle] = []
        self.written: list[bool] = []
        self.others: set[Store] = set()  # arguments that it writes, and does not return

    def attempt(self, work: Callable[[], Any]) -> Any:
        try:
            with _plain():
                return work()
        except Exception as error:
            self._gap = self._gap or _failure(error)
            return None

    def prepare(self, declaration: Declaration | None, args: Any, kwargs: Any, mesh: MeshDevice | None) -> None:
        if declaration is None:
            self._gap = "it has no ideal"
        else:
            self.step = ComparedCall(declaration, args, kwargs, mesh)

    def begin(self) -> None:
        if self.step is not None and self._hook in observers.active:
            self._hook._thread.run = self
            self.attempt(partial(self.step.begin, self._hook.golden))

    def finish(self) -> None:
        self._hook._thread.run = None
        if self._hook not in observers.active:
            return
        golden, step = self._hook.golden, self.step
        made = [each for each, is_written in zip(self.results, self.written, strict=True) if is_written]
        floats = [each for each in made if each.spec.dtype not in INTEGERS and 0 not in each.spec.shape]
        outcomes = None
        if floats and step is not None and not self._gap:
            outcomes = self.attempt(partial(step.finish, golden, self.results, self.written, self._record))
        others = self.others - (self.attempt(step.untouched) or set()) if self.others and step else self.others
        for store in (*others, *(each.key for each in made if outcomes is None)):
            golden.forget(store)
        if step is not None and not self._gap and (choice := self.attempt(partial(choices.follow, step, made, golden))):
            self._hook.tell(Event(self._op, self._stack, "", [], choice=choice))
        if floats:
            gap = self._gap or "it also overwrites an argument that it does not return" * bool(others)
            self._result = self._result or ", ".join(in_short(each.spec) for each in floats)
            value = -1
            with suppress(Exception), _plain():
                self._record_for_the_model(floats, is_followed=outcomes is not None)
                value = max(self._hook.port.lineage(floats[0]).port)
            event = Event(self._op, self._stack, self._result, outcomes or [], gap=gap, value=value)
            if step is not None and any(each.accumulated.infinities for each in event.outcomes):
                event = event._replace(is_infinity_given=_has_infinity(step))
            self._hook.tell(event, partial(case_of, step, self.results, golden) if outcomes and step else None)
        if step is not None:
            step.end()

    def _record_for_the_model(self, results: list[Handle], is_followed: bool) -> None:
        port, golden, step = self._hook.port, self._hook.golden, self.step
        if is_followed and step is not None:
            port.computed(step.declaration, self._stack, step.ideal, results, golden, step.unactivated)
        else:
            for each in results:
                port.lost(self._op, self._stack, self._tensors, each, golden)


def _failure(error: Exception) -> str:
    return f"its ideal cannot take this call ({type(error).__name__}: {one_line(str(error))[:200]})"


def _has_infinity(step: ComparedCall) -> bool:
    numbers = found((step.given, step.named), float)
    arrays = (part for each in step.actual.values() for part in each.values())
    return any(abs(each) > 3e38 for each in numbers) or any(each.isinf().any() for each in arrays)


def _cut(source: torch.Tensor, how: Conversion) -> Parts:
    """A copy of each part, since the caller may go on to change the source."""
    cut, shape = cut_parts(source, how.cuts), tuple(how.spec.shape)
    copies = [
        cut[divmod(pick, cut.shape[1])]
        .to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format)
        .view(shape)
        for pick in how.work.table[:, 0].tolist()
    ]
    return {device: copies[slot] for device, slot in enumerate(how.work.slots) if slot != NONE}


@contextmanager
def _plain() -> Iterator[None]:
    """Ideals are float32 whatever the program has asked of PyTorch. In inference mode, small ops take less time."""
    with unwatched(), torch.inference_mode():
        if torch.is_autocast_enabled("cpu"):
            with torch.autocast("cpu", enabled=False):
                yield
        else:
            yield


@contextmanager
def listening(listener: Listener) -> Iterator[ComparisonHook]:
    hook = next((each for each in observers.active if isinstance(each, ComparisonHook)), None)
    if hook is None:
        observers.active.append(hook := ComparisonHook())
        hook.undo.enter_context(hook.modules.watching())
    hook.listeners.append(listener)
    try:
        yield hook
    finally:
        hook.listeners.remove(listener)
        if not hook.listeners:
            hook.golden = GoldenValues()  # a trace may hold the hook
            hook.remembered = Remembered()
            hook.undo.close()
            observers.active.remove(hook)
