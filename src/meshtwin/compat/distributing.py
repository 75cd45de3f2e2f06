"""`ttnn.distribute`."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from meshtwin.host.placement import MeshToTensor, TensorToMesh


@contextmanager
def distribute(default: TensorToMesh | MeshToTensor) -> Iterator[None]:
    """Within it, `ttnn.from_torch` has this mapper by default, or `ttnn.to_torch` this composer.

    As in TTNN, it replaces the package's attribute: all threads see it, and a name imported earlier does not.
    """
    if not isinstance(default, (TensorToMesh, MeshToTensor)):
        raise ValueError(f"default must be a mesh mapper or a mesh composer, not {type(default).__name__}")
    name, keyword = (
        ("from_torch", "mesh_mapper") if isinstance(default, TensorToMesh) else ("to_torch", "mesh_composer")
    )
    package = vars(sys.modules["meshtwin"])
    before = package[name]
    package[name] = partial(before, **{keyword: default})
    try:
        yield
    finally:
        package[name] = before
