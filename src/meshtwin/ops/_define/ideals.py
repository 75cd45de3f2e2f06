"""What any call of an op means in PyTorch.

An op's ideal takes only the arguments that are particular to it. This leaves out those that say where or how precisely
the chip works, and gives their effect to those that many ops share: activations, and `cluster_axis`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from operator import itemgetter
from typing import Any

import torch

from meshtwin.ops._define.declaration import Declaration, Rows
from meshtwin.ops.ccl.rules.orders import lines
from meshtwin.ops.eltwise.activations import ideal_activated
from meshtwin.rules.activations import activation_of
from meshtwin.spec import MeshShape, Shape, UnaryWithParam

# An ideal that has a parameter of such a name gets the argument all the same.
_NO_MEANING = frozenset(
    """
    device mesh_device queue_id cq_id layout output_layout tile output_tile dtype input_dtype output_dtype
    output output_tensor output_tensors optional_tensor optional_output_tensor preallocated_output buffer_tensor
    persistent_output_buffer persistent_output_buffers persistent_output_tensor
    config core_grid sub_core_grids sub_device_id subdevice_id all_gather_core_grid_offset overlap_qk_coregrid
    fast_and_approximate_mode numeric_stable recip_tensor pad_value skip_padding_fill reshape_tile_mode
    keep_l1_aligned enable_secondary_dm fp32_dest_acc global_cb prefetcher_pipes
    intermediate_packet_buffer
    persistent_intermediate_buffer optional_rs_output_tensor intermediate_tensor using_persistent_buffers
    reduce_scatter_core_grid_offset strided_all_gather_core_grid_offset force_transpose chunk_width_in_mm_blocks
    read_local_slice_from_input mm_signal_aggregator_mode
    topology num_links chunks_per_sync num_workers_per_link num_buffers_per_channel
    """.split()  # noqa: SIM905
)
_BEFORE = "input_tensor_a_activations", "input_tensor_b_activations"
_AFTER = "fused_activation", "activation", "activations"
_SHARED = frozenset([*_BEFORE, *_AFTER, "cluster_axis"])
_SPEC = "_spec"  # An ideal's parameter `x_spec` gets the spec of the argument `x`, where that is known.
_EMPTY = inspect.Parameter.empty


class Meaning:
    """A call of a declared op, with anything in the places of its tensors."""

    def __init__(self, declaration: Declaration, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._declaration = declaration
        self.unactivated: list[torch.Tensor] | None = None  # collects the results before a fused activation
        if declaration.rule is not None and len(declaration.rule.forms) > 1 and args:
            args, kwargs = args[:1], dict(list(declaration.rule.by_name(args, kwargs).items())[1:])
        positional, defaults = _parameters(declaration.function)
        taken = _parameters(declaration.ideal)[1]
        everything = dict(zip(positional, args, strict=False), **kwargs)
        kept = {
            name: tuple(value) if type(value) is Shape else value
            for name, value in everything.items()
            if value is not None and (name in taken or not (name in _SHARED or _has_no_meaning(name)))
        }
        self._given = []
        for name in positional:  # by position, since an ideal may be PyTorch's, with other names
            if name not in kept:
                break
            self._given.append(kept.pop(name))
        self._given += args[len(positional) :]
        self._named = {
            name: value for name, value in kept.items() if name in taken or not _is(value, defaults.get(name, _EMPTY))
        }
        for name in _parameters(declaration.ideal)[0][len(self._given) :]:
            if taken[name] is _EMPTY and defaults.get(name, _EMPTY) is not _EMPTY:
                self._named.setdefault(name, defaults[name])
        for name in taken:
            if name.endswith(_SPEC) and (spec := getattr(everything.get(name.removesuffix(_SPEC)), "spec", None)):
                self._named[name] = spec
        shared = {name: everything.get(name) for name in _SHARED if name not in taken}
        fused = None if "program_config" in taken else everything.get("program_config")
        self._before = [(at, _activations(name, shared[name])) for at, name in enumerate(_BEFORE) if shared.get(name)]
        self._after = _activations("fused_activation", getattr(fused, "fused_activation", None))
        self._after += [each for name in _AFTER for each in _activations(name, shared.get(name))]
        self._axis = shared.get("cluster_axis")
        places = *enumerate(self._given), *self._named.items()
        self._lists = [at for at, x in places if type(x) in (list, tuple) and not all(type(n) is int for n in x)]

    def operands(self, kind: type) -> list[Any]:
        """The tensors that it reads, which are of this kind, in order."""
        return found((self._given, self._named), kind)

    def of(self, kind: type, values: Callable[[Any], Any], mesh: MeshShape | None = None) -> Any:
        """The result, with `values` of each argument of this kind: one device's part, or for an op across devices, all
        of them stacked. Without a `mesh`, they lie in one line. An op that writes a part of a tensor gives `Rows`.
        """
        given = [values(x) if isinstance(x, kind) else x for x in self._given]
        named = {name: values(x) if isinstance(x, kind) else x for name, x in self._named.items()}
        for place in self._lists:
            arguments: Any = named if isinstance(place, str) else given
            arguments[place] = mapped(arguments[place], kind, values)
        if "mesh_shape" in _parameters(self._declaration.ideal)[1]:  # it depends on where each device lies
            named["mesh_shape"] = mesh
        if self._axis is None or mesh is None or not self._declaration.across_devices:
            return self._result(given, named)
        members = [list(line) for line in lines(mesh[0], mesh[1], self._axis % 2)]
        results = [self._result(*mapped((given, named), torch.Tensor, itemgetter(at))) for at in members]
        places = sorted((device, i, j) for i, line in enumerate(members) for j, device in enumerate(line))
        return [
            [each[i][j] for _, i, j in places] for each in zip(*(found(x, torch.Tensor) for x in results), strict=True)
        ]

    def _result(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        for at, activations in self._before:
            args[at] = ideal_activated(activations, torch.as_tensor(args[at]))
        result = self._declaration.ideal(*args, **kwargs)
        if self._after and self.unactivated is not None:
            self.unactivated.append(result)
        return ideal_activated(self._after, result) if self._after else result


def ideal_result(declaration: Declaration, /, *args: Any, **kwargs: Any) -> Any:
    """An op, as a function of PyTorch's tensors."""
    return mapped(Meaning(declaration, args, kwargs).of(torch.Tensor, lambda x: x), Rows, Rows.whole)


def mapped(argument: Any, kind: Any, function: Callable[[Any], Any]) -> Any:
    """Arguments or results, with `function` of everything in them that is a `kind`."""
    if isinstance(argument, kind):
        return function(argument)
    if type(argument) is dict:
        return {name: mapped(each, kind, function) for name, each in argument.items()}
    if isinstance(argument, (list, tuple)) and type(argument).__module__ in ("builtins", "torch.return_types"):
        return type(argument)([mapped(each, kind, function) for each in argument])
    return argument


def found(argument: Any, kind: Any) -> list[Any]:
    everything: list[Any] = []
    mapped(argument, kind, everything.append)
    return everything


@cache
def _has_no_meaning(name: str) -> bool:
    return name in _NO_MEANING or name.startswith("use_") or "_config" in name or "semaphore" in name


@cache
def _parameters(function: Callable[..., Any]) -> tuple[list[str], dict[str, Any]]:
    """The names of those that go by position, and the defaults of all. PyTorch's own functions tell of none."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return [], {}
    return (
        [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD],
        {each.name: each.default for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)},
    )


def _is(value: Any, default: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return not value and not default
    return (type(value) is type(default) or isinstance(value, (int, float))) and value == default


def _activations(name: str, given: Any) -> list[UnaryWithParam]:
    listed = () if given is None else given if name.endswith("activations") else [given]
    return [activation_of(name, each) for each in listed]
