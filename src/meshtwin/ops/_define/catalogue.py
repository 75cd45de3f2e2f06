"""Every declared op, by importing the modules that declare them."""

import pkgutil
from collections.abc import Callable
from importlib import import_module
from typing import Any

from meshtwin import ops
from meshtwin.ops._define.declaration import DECLARED

for _module in pkgutil.walk_packages(ops.__path__, f"{ops.__name__}."):
    import_module(_module.name)


def declared_in(space: str) -> dict[str, Callable[..., Any]]:
    """The ops of a namespace such as "experimental", or of "", which is the package itself."""
    names = ((*name.rpartition(".")[::2], each.function) for name, each in DECLARED.items())
    return {name: function for within, name, function in names if within == space}
