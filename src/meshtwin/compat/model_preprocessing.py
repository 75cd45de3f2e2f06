"""`ttnn.model_preprocessing`: a module's parameters, as a tree that is read by attribute."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from meshtwin.compat.dot_access import DotAccessDict, nested
from meshtwin.compat.module_args import ModuleArgs
from meshtwin.host.upload import from_torch, to_device
from meshtwin.ops._define import arguments
from meshtwin.runtime.mesh import MeshDevice
from meshtwin.runtime.tensor import Tensor
from meshtwin.spec import DataType, Layout
from meshtwin.spec.value import instance

_INTEGERS = {
    torch.uint8: DataType.UINT8,
    torch.int16: DataType.UINT16,
    torch.int32: DataType.INT32,
    torch.int64: DataType.UINT32,
}


class ParameterDict(DotAccessDict):
    """A module's parameters and children, by name or as attributes."""


class ParameterList(list[Any]):
    """The parameters of each module of a `torch.nn.ModuleList`."""

    def __contains__(self, index: Any) -> bool:
        """Of the indices, as for the dictionaries beside it."""
        return index < len(self)


def make_parameter_dict(dictionary: Mapping[Any, Any]) -> ParameterDict:
    """A dictionary, and those nested in it, as `ParameterDict`s."""
    return nested(ParameterDict, dictionary, ModuleArgs)


def move_to_device(object: Any, device: MeshDevice) -> Any:
    """Put a tensor, or every tensor of a tree of parameters, on a mesh. A tree is changed in place."""
    if isinstance(object, (ParameterDict, ParameterList)):
        for key in list(object) if isinstance(object, dict) else range(len(object)):
            object[key] = move_to_device(object[key], device)
    return to_device(object, device) if isinstance(object, Tensor) else object


def preprocess_linear_weight(
    weight: torch.Tensor, *, dtype: DataType, layout: Layout = Layout.TILE, weights_mesh_mapper: Any = None
) -> Tensor:
    """A `torch.nn.Linear`'s weight as a host tensor, transposed to the [in, out] that `linear` takes."""
    return from_torch(weight.T, dtype, layout=layout, mesh_mapper=weights_mesh_mapper)


def preprocess_linear_bias(
    bias: torch.Tensor, *, dtype: DataType, layout: Layout = Layout.TILE, weights_mesh_mapper: Any = None
) -> Tensor:
    """A `torch.nn.Linear`'s bias as a host tensor of one row."""
    return from_torch(bias.flatten()[None], dtype, layout=layout, mesh_mapper=weights_mesh_mapper)


def preprocess_layernorm_parameter(parameter: torch.Tensor, *, dtype: DataType, layout: Layout = Layout.TILE) -> Tensor:
    """A norm's weight or bias as a host tensor of one row."""
    return preprocess_linear_bias(parameter, dtype=dtype, layout=layout)


def preprocess_embedding_weight(weight: torch.Tensor, *, dtype: DataType) -> Tensor:
    """An embedding's table as a row-major host tensor."""
    return from_torch(weight, dtype)


_CONVERTERS: dict[type, dict[str, Callable[..., Tensor]]] = {
    torch.nn.Linear: {"weight": preprocess_linear_weight, "bias": preprocess_linear_bias},
    torch.nn.LayerNorm: {"weight": preprocess_layernorm_parameter, "bias": preprocess_layernorm_parameter},
}


def preprocess_model_parameters(
    *,
    model_name: str | None = None,
    version: str | None = None,
    initialize_model: Callable[[], torch.nn.Module] | None = None,
    convert_to_ttnn: Callable[[torch.nn.Module, str], bool] | None = None,
    custom_preprocessor: Callable[..., Any] | None = None,
    device: MeshDevice | None = None,
    prefix: str | None = "",
) -> Any:
    """The parameters of the model that `initialize_model` returns, converted, as a tree that is read by attribute.

    Nothing is cached, so `model_name` and `version` have no effect. The model is put in eval mode.
    """
    if initialize_model is None:
        raise TypeError("initialize_model is None, and meshtwin caches no model; pass a function that returns it")
    wanted = convert_to_ttnn or (lambda module, name: True)
    model = instance("the result of initialize_model", initialize_model(), torch.nn.Module)
    parameters = convert_torch_model_to_ttnn_model(
        model.eval(),
        convert_to_ttnn=wanted,
        custom_preprocessor=custom_preprocessor,
        name=prefix or "",
        ttnn_module_args=None,
    )
    return parameters if device is None else move_to_device(parameters, device)


def convert_torch_model_to_ttnn_model(
    model: torch.nn.Module,
    *,
    convert_to_ttnn: Callable[[torch.nn.Module, str], bool],
    custom_preprocessor: Callable[..., Any] | None,
    name: Any,
    ttnn_module_args: Any,
) -> Any:
    """One module's tree of parameters, for a `custom_preprocessor` that leaves some of its children to the default."""
    asked = inspect.signature(custom_preprocessor).parameters if custom_preprocessor else ()

    def tree(module: torch.nn.Module, name: Any, args: Any) -> Any:
        children = {int(key) if key.isdigit() else key: child for key, child in module.named_children()}

        def branch(key: Any, alone: Any) -> Any:
            return tree(children[key], f"{name}.{key}" if name else alone, args and args.get(key))

        if isinstance(module, torch.nn.ModuleList):
            return ParameterList(branch(key, str(key)) for key in children)
        optional = {"convert_to_ttnn": convert_to_ttnn, "ttnn_module_args": args}
        extras = {key: value for key, value in optional.items() if key in asked}
        if custom_preprocessor and (custom := custom_preprocessor(module, name, **extras)):
            return make_parameter_dict(custom)
        own = _converted(module) if convert_to_ttnn(module, name) else _kept(module)
        return ParameterDict(own | {key: each for key in children if (each := branch(key, key))})

    return tree(model, name, ttnn_module_args)


def preprocess_model(*, run_model: None = None, reader_patterns_cache: object = None, **options: Any) -> Any:
    """`preprocess_model_parameters`. For `run_model`, call `infer_ttnn_module_args`."""
    arguments.not_implemented(run_model=run_model)
    return preprocess_model_parameters(**options)


def _converted(module: torch.nn.Module) -> dict[str, Tensor]:
    special = next((each for kind, each in _CONVERTERS.items() if isinstance(module, kind)), {})
    return {
        name: special.get(name, from_torch)(values, dtype=_INTEGERS.get(values.dtype, DataType.BFLOAT16))
        for name, values in module.named_parameters(recurse=False)
    }


def _kept(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    own: dict[str, torch.Tensor] = dict(module.named_parameters(recurse=False))
    return own | {"weight": module.weight.T.contiguous()} if isinstance(module, torch.nn.Linear) else own
