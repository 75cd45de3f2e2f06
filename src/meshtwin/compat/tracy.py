"""What `import tracy` gives: signposts, which mark meshtwin's profile."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from meshtwin.ops._define.missing import missing
from meshtwin.ops._define.placeholders import lacking_class
from meshtwin.runtime import profile
from meshtwin.runtime.source import user_line

__all__ = ["Profiler", "signpost"]


def signpost(header: object, message: object = None) -> None:
    profile.mark(str(header), "" if message is None else str(message), str(user_line()))


class Profiler:
    """Tracy's own profiler of Python code, which has no effect here."""

    def enable(self) -> None:
        pass

    def disable(self) -> None:
        pass


def _lacking(name: str) -> ModuleType:
    """A submodule that reads the vendor's profiler's logs. Its names can be imported, and fail when they are used."""
    module, space = ModuleType(f"tracy.{name}"), f"tracy.{name}"

    def stand_in(attribute: str) -> Any:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        return lacking_class(space, attribute, lambda: missing(space, attribute, (), space))

    vars(module)["__getattr__"] = stand_in
    return module


__path__: list[str] = []
SUBMODULES = {
    name: _lacking(name) for name in ("common", "device_post_proc_config", "process_device_log", "process_model_log")
}


def __getattr__(name: str) -> Any:
    if name in SUBMODULES:
        return SUBMODULES[name]
    raise missing("tracy", name, __all__, "tracy")
