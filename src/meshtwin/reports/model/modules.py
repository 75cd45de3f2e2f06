"""Notices the `torch.nn.Module`s that run, and records what they take and give."""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from weakref import ref

import torch
from torch.nn import Module
from torch.nn.modules import module as hooks
from torch.utils.weak import WeakIdKeyDictionary

from meshtwin.reports.host_values import NARROW, HostValues, Lineage, is_plain, unwatched
from meshtwin.reports.model.records import ModelRun, ModelValue, ModuleCall, Records, next_number
from meshtwin.reports.model.spool import Spooled
from meshtwin.reports.places import here

_MOST_TENSORS = 4  # of a module's arguments, and of its results
_LARGEST_WEIGHT = 2**22
_HOST_MOVES = frozenset(["_to_copy", "to", "clone", "contiguous", "copy_", "cat", "stack", "reshape", "index"])


class ModuleWatcher:
    """A module that calls TTNN, or that is only given the mesh's results, is a part of the port and no reference."""

    def __init__(self, when_full: Callable[[], None]) -> None:
        self.records, self.host = Records(), HostValues(self)
        self._when_full, self._thread = when_full, threading.get_ident()
        self._open: list[tuple[Module, ModuleCall | None]] = []
        self._run: ModelRun | None = None
        self._fallback_depth: int | None = None  # of the module that is a step of the port on the host
        self._port_has_run = False  # since the last outermost module began
        self._owners: Any = WeakIdKeyDictionary()  # of each module: a reference to its parent, and its name there
        self._families: Any = WeakIdKeyDictionary()

    @property
    def is_in_module(self) -> bool:
        return self._run is not None

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as undo:
            undo.callback(lambda: self.records.close())
            undo.enter_context(hooks.register_module_module_registration_hook(self._adopt))
            undo.enter_context(hooks.register_module_forward_pre_hook(self._before))
            after = undo.enter_context(hooks.register_module_forward_hook(self._after, always_call=True))
            undo.callback(hooks._global_forward_hooks_always_called.pop, after.id, None)
            with self.host:
                yield

    def begin_anew(self) -> None:
        self.records.close()
        self.records = Records()

    def learn(self, model: Module) -> None:
        """Note its modules' names."""
        for parent in model.modules():
            for name, child in parent.named_children():
                self._adopt(parent, name, child)

    def place(self, module: Module) -> tuple[int, tuple[str, ...], tuple[str, ...]]:
        """Its family, its path in that, and the classes along the path."""
        names, chain = [], [module]
        while (owner := self._owners.get(chain[-1])) and (parent := owner[0]()) is not None:
            if parent._modules.get(owner[1]) is not chain[-1] or any(parent is each for each in chain):
                break
            names.append(owner[1])
            chain.append(parent)
        family = self._families.setdefault(chain[-1], next_number())
        return family, tuple(reversed(names)), tuple(type(each).__name__ for each in reversed(chain))

    def port_runs(self) -> None:
        """The modules that are running are then the port's."""
        self._port_has_run = True
        if self._run is not None and threading.get_ident() == self._thread:
            self._run.is_whole, self._run = False, None
            self._open = [(module, None) for module, _ in self._open]

    def hand_over(self, name: str, value: torch.Tensor) -> None:
        call = ModuleCall(next_number(), (name,), ("", "tensor"), None)
        run = ModelRun(next_number(), [call], is_narrow=value.dtype in NARROW, is_handed_over=True)
        ideal = self.host.ideal(value)
        if (values := self.records.model_spool.put([value if ideal is None else ideal])) is not None:
            call.output = next_number()
            self.records.model[call.output] = ModelValue(values, frozenset(), call)
            run.values.append(call.output)
        self.records.runs.append(run)

    def on_host(self, op: str, lineage: Lineage, ideal: torch.Tensor | None) -> Lineage:
        if self._run is None:
            self.use(lineage)
            if lineage.is_computed and not lineage.model and ideal is not None and ideal.numel() > 1:
                return self.records.add_result(f"torch.{op}", here(), [ideal], lineage, op in _HOST_MOVES, True)
        return lineage

    def use(self, lineage: Lineage) -> None:
        for number in lineage.model & self.records.model.keys():
            self.records.model[number].is_used = True

    def _adopt(self, parent: Module, name: str, child: Module | None) -> None:
        if child is not None:
            self._owners[child] = ref(parent), name

    def _before(self, module: Module, args: Any) -> None:
        if not torch.compiler.is_compiling() and threading.get_ident() == self._thread:
            self._open.append((module, None))
            with suppress(Exception), unwatched(), torch.inference_mode():
                named = sys._getframe(1).f_locals.get("kwargs")  # PyTorch hands a global hook no keywords
                self._open[-1] = module, self._begin(module, _tensors([args, named]))

    def _after(self, module: Module, args: Any, result: Any) -> None:
        if torch.compiler.is_compiling() or threading.get_ident() != self._thread:
            return
        if not any(each is module for each, _ in self._open):
            return  # it began before the comparison
        while (last := self._open.pop())[0] is not module:  # Ctrl-C passes the hooks by
            pass
        if len(self._open) == self._fallback_depth:
            self._fallback_depth = None
        if (call := last[1]) is not None and (run := self._run) is not None:
            with suppress(Exception), unwatched(), torch.inference_mode():
                self._end(module, call, run, _tensors(result))
            if call.caller is None:
                self._run = None

    def _begin(self, module: Module, inputs: list[torch.Tensor]) -> ModuleCall | None:
        if self._fallback_depth is not None or torch.jit.is_tracing():
            return None
        floats = [each for each in inputs if each.is_floating_point()][:_MOST_TENSORS]
        if self._run is None:
            lineages = [trail.lineage for each in floats[:1] if (trail := self.host.trail(each))]
            if _is_called_by_our_models() or any(each.is_computed and not each.model for each in lineages):
                self._fallback_depth = len(self._open) - 1
                return None
            if self.records.is_full and self.records.runs and self._port_has_run:
                self._when_full()
            if self.records.model_spool.is_full:
                return None
            self._port_has_run = False
            self.learn(module)
            self._run = ModelRun(next_number())
            self.records.runs.append(self._run)
        caller = next((call for _, call in reversed(self._open) if call is not None), None)
        family, path, kinds = self.place(module)
        if caller is not None and family != caller.family:  # it is not registered, such as one in a plain list
            family, path, kinds = caller.family, (*caller.path, kinds[-1]), (*caller.kinds, kinds[-1])
        self._run.calls.append(call := ModuleCall(family, path, kinds, caller))
        call.inputs = [number for each in floats if (number := self._record(each, self._run)) is not None]
        if inputs and not inputs[0].is_floating_point():
            call.tokens = hash(inputs[0].cpu().numpy().tobytes())
        return call

    def _end(self, module: Module, call: ModuleCall, run: ModelRun, results: list[torch.Tensor]) -> None:
        floats = [each for each in results if each.is_floating_point() and each.ndim][:_MOST_TENSORS]  # and no loss
        numbers = [number for each in floats if (number := self._record(each, run)) is not None]
        for value in (self.records.model[each] for each in numbers if each not in call.inputs):
            value.module = value.module or call
        call.output = next(iter(numbers), None)
        call.drops_out = module.training and "Dropout" in call.kinds[-1] and bool(getattr(module, "p", 0))
        call.has_weights = bool(module._parameters)
        weight, bias = (module._parameters.get(name) for name in ("weight", "bias"))
        if bias is not None and bias.ndim == 1:
            call.bias = self._parameter(bias)
        if weight is not None and weight.shape == 2 * weight.shape[:1] and weight.numel() <= _LARGEST_WEIGHT:
            call.weight = self._parameter(weight)

    def _parameter(self, x: torch.Tensor) -> Spooled | None:
        if (key := (x.data_ptr(), hash(x.detach().flatten()[0].item()))) not in self.records.parameters:
            self.records.parameters[key] = self.records.model_spool.put([x])
        return self.records.parameters[key]

    def _record(self, x: torch.Tensor, run: ModelRun) -> int | None:
        """One module's result is the next one's argument, and is kept once."""
        run.is_narrow |= x.dtype in NARROW
        trail, view = self.host.trail(x) or self.host.mark(x, Lineage()), (x.shape, x.stride(), x.storage_offset())
        if (number := trail.recorded.get(view, -1)) in self.records.model:
            if number > run.number or self.records.model[number].module is not None:
                return number
            trail.lineage = trail.lineage._replace(model=self.records.model[number].parents)  # an input, used again
        ideal = self.host.ideal(x)
        if (values := self.records.model_spool.put([x if ideal is None else ideal])) is None:
            run.is_whole &= not self.records.model_spool.is_full
            return None
        trail.recorded[view] = number = next_number()
        self.records.model[number] = ModelValue(values, trail.lineage.model)
        run.values.append(number)
        if x.nbytes >= x.untyped_storage().nbytes():  # of a slice, the rest still comes from where it did
            trail.lineage = trail.lineage._replace(model=frozenset([number]))
        else:
            trail.lineage = trail.lineage._replace(model=trail.lineage.model | {number})
        return number


def _is_called_by_our_models() -> bool:
    """The loader tries modules on values of its own, which would be looked for all over the port, in vain."""
    names = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    caller = next((each for each in names if each != __name__ and not each.startswith("torch.")), "")
    return caller.startswith("meshtwin.models.")


def _tensors(argument: Any, depth: int = 3) -> list[torch.Tensor]:
    if isinstance(argument, torch.Tensor):
        return [argument] if is_plain(argument) and argument.numel() else []
    inside = argument.values() if isinstance(argument, Mapping) else argument
    if depth and isinstance(argument, (Mapping, list, tuple)):
        return [x for each in inside for x in _tensors(each, depth - 1)]
    return []
