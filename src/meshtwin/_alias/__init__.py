"""Makes `import ttnn` give meshtwin, `import tracy` its signposts, and `import tt_lib` its oldest helpers."""

import os
import sys
import warnings
from importlib import import_module

# Holds modules that call `install`, for child processes, which inherit a path but no modules.
PATH_ENTRY = os.path.join(os.path.dirname(__file__), "path")


def install() -> None:
    sys.modules["ttnn"] = import_module("meshtwin")
    layout = import_module("meshtwin.compat.layout")
    for space in ("experimental", "transformer", *layout.SPACES, *layout.other_spaces()):
        sys.modules[f"ttnn.{space}"] = import_module(f"meshtwin.{space}")
    for package in ("tracy", "tt_lib"):
        ours = sys.modules[package] = import_module(f"meshtwin.compat.{package}")
        sys.modules.update({f"{package}.{name}": module for name, module in ours.SUBMODULES.items()})
    if os.environ.get("MESHTWIN_STRICT"):
        warnings.simplefilter("error", sys.modules["ttnn"].HazardWarning)


def install_for_children() -> None:
    sys.path.insert(1, PATH_ENTRY)  # multiprocessing copies this list, other programs read the variable
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [PATH_ENTRY, os.environ.get("PYTHONPATH")]))
