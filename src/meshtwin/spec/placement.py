"""How a tensor is spread over a mesh, and how it is put together again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from meshtwin.spec.limits import MAX_SIZE
from meshtwin.spec.shapes import MeshCoordinate, MeshShape
from meshtwin.spec.value import Frozen, integer, integers, items, optional, shown


class PlacementReplicate(Frozen):
    """Every device along an axis of the mesh gets the same values."""

    def __init__(self) -> None:
        self._freeze()


class PlacementShard(Frozen):
    """The devices along an axis of the mesh each get an equal part of this dim."""

    dim: int

    def __init__(self, dim: int, /) -> None:
        self._freeze(dim=integer("a placement's dim", dim, low=-MAX_SIZE))

    def __repr__(self) -> str:
        return f"PlacementShard({self.dim})"


Placement: TypeAlias = PlacementReplicate | PlacementShard


def placement_of(dim: int | None) -> Placement:
    return PlacementReplicate() if dim is None else PlacementShard(dim)


def _arguments(owner: str, listed: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Name the arguments of either of TTNN's two forms: one list, or `row_dim` and `col_dim`."""
    as_list = listed in kwargs or (bool(args) and isinstance(args[0], (list, tuple)))
    names = [*([listed] if as_list else ["row_dim", "col_dim"]), "mesh_shape_override", "mesh_offset_override"]
    if len(args) > len(names) or not set(kwargs) <= set(names[len(args) :]):
        raise TypeError(f"{owner} takes ({', '.join(names)}), not {len(args)} positional arguments and {list(kwargs)}")
    return dict(zip(names, args, strict=False)) | kwargs


def _overrides(arguments: dict[str, Any]) -> dict[str, Any]:
    offset = optional("mesh_offset_override", arguments.get("mesh_offset_override"), MeshCoordinate)
    shape = optional("mesh_shape_override", arguments.get("mesh_shape_override"), MeshShape)
    return {"mesh_shape_override": shape, "mesh_offset_override": offset or MeshCoordinate([])}


class MeshMapperConfig(Frozen):
    """`(placements, ...)` or `(row_dim, col_dim, ...)`, then `mesh_shape_override` and `mesh_offset_override`."""

    placements: tuple[Placement, ...]
    mesh_shape_override: MeshShape | None
    mesh_offset_override: MeshCoordinate

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        arguments = _arguments("MeshMapperConfig", "placements", args, kwargs)
        if "placements" in arguments:
            placements = items("placements", arguments["placements"])
        else:
            placements = placement_of(arguments.get("row_dim")), placement_of(arguments.get("col_dim"))
        for each in placements:
            if not isinstance(each, Placement):
                raise TypeError(f"each of placements must be a PlacementShard or PlacementReplicate, not {shown(each)}")
        self._freeze(placements=placements, **_overrides(arguments))


class MeshComposerConfig(Frozen):
    """`(dims, ...)` or `(row_dim, col_dim, ...)`, then `mesh_shape_override` and `mesh_offset_override`."""

    dims: tuple[int, ...]
    mesh_shape_override: MeshShape | None
    mesh_offset_override: MeshCoordinate

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        arguments = _arguments("MeshComposerConfig", "dims", args, kwargs)
        dims: Sequence[Any] = arguments.get("dims", (arguments.get("row_dim"), arguments.get("col_dim")))
        self._freeze(dims=integers("dims", dims, low=-MAX_SIZE), **_overrides(arguments))
