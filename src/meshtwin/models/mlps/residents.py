"""All of a model's MLPs on a mesh, kept in step with the modules that the model holds."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import NoReturn

import torch

import meshtwin as ttnn
from meshtwin.models.mlps.resident import ResidentMLP
from meshtwin.models.mlps.sites import MlpSite, check_not_swapped, is_gated_mlp, model_name, site_of, swapped
from meshtwin.models.precision.presets import LayerPrecision
from meshtwin.models.progress import Progress, silent
from meshtwin.nn.layer import in_turn


class Residents:
    """Every module above an MLP looks at its own children when it is called, and so sees one that was replaced.

    `settings` has the precision for each path. An MLP that moves keeps its own.
    """

    def __init__(self, model: torch.nn.Module, mesh: ttnn.MeshDevice, settings: dict[str, LayerPrecision]) -> None:
        self._model, self._name, self._mesh, self._settings = model, model_name(model), mesh, settings
        self._placed: dict[torch.nn.Module, ExitStack] = {}
        self._children: dict[torch.nn.Module, list[torch.nn.Module]] = {}
        self._hooks = ExitStack()

    def place(self, sites: Sequence[MlpSite], progress: Progress = silent) -> None:
        for done, site in enumerate(sites):
            progress("Placing weights", done, len(sites))
            if (module := self._model.get_submodule(site.path)) not in self._placed:
                with ExitStack() as undo:
                    resident = ResidentMLP(self._name, site, module, self._mesh, self._setting(site.path))
                    undo.enter_context(swapped(self._model, [site], [undo.enter_context(closing(resident))]))
                    self._placed[module] = undo.pop_all()
        self._watch()

    def close(self) -> None:
        self._hooks.close()
        while self._placed:
            self._placed.popitem()[1].close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self._name} is on a mesh, so the model cannot be copied or pickled; undo on_mesh first")

    def _setting(self, path: str) -> LayerPrecision:
        for known, setting in self._settings.items():
            if f"{path}.".startswith(f"{known}."):
                return setting
        raise ValueError(
            f"{self._name} has gained an MLP, {path}, which has no precision; undo on_mesh, and call it again"
        )

    def _watch(self) -> None:
        modules = dict(self._model.named_modules())
        mlps = [path for path, module in modules.items() if module in self._placed]
        above = {
            ".".join(path.split(".")[:depth])
            for path in (*self._settings, *mlps)
            for depth in range(path.count(".") + 1)
        }
        self._hooks.close()
        self._children = {modules[path]: list(modules[path].children()) for path in above if path in modules}
        for module in self._children:
            self._hooks.enter_context(module.register_forward_pre_hook(self._look))

    def _look(self, module: torch.nn.Module, _: object) -> None:
        if self._has_changed(module):
            self._follow()

    def _has_changed(self, module: torch.nn.Module) -> bool:
        if (children := self._children.get(module)) is None:
            return False
        return list(module.children()) != children or any(map(self._has_changed, children))

    @in_turn
    def _follow(self) -> None:
        modules = dict(self._model.named_modules(remove_duplicate=False))
        for gone in set(self._placed).difference(modules.values()):
            self._placed.pop(gone).close()
        mlps = {path: module for path, module in modules.items() if path and is_gated_mlp(module)}
        new = {path: module for path, module in mlps.items() if module not in self._placed}
        for path, module in new.items():
            check_not_swapped(f"{self._name}: {path}", module)
        for path in self._settings:
            if path in modules and not any(f"{each}.".startswith(f"{path}.") for each in mlps):
                warnings.warn(f"{self._name}: {path} is no longer a gated MLP, and runs in PyTorch", stacklevel=2)
        self.place([site_of(self._name, path, module) for path, module in new.items()])
