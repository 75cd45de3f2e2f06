"""`ttnn.CONFIG`. Its settings choose TTNN's own logs, reports and caches, so here they are only kept."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from meshtwin.runtime.files import replacing
from meshtwin.runtime.source import warn
from meshtwin.spec.value import flag, instance, optional, shown

_CACHE = Path(os.path.expanduser("~/.cache/ttnn"))
_PATHS = {
    "cache_path": _CACHE,
    "model_cache_path": _CACHE / "models",
    "tmp_dir": Path("/tmp/ttnn"),
    "root_report_path": Path("generated/ttnn/reports"),
    "report_name": None,
}
_OFF = (
    *("enable_model_cache", "throw_exception_on_fallback", "enable_logging", "enable_graph_report"),
    *("enable_graph_python_stack_traces", "enable_detailed_buffer_report", "enable_detailed_tensor_report"),
    *("enable_comparison_mode", "comparison_mode_should_raise_exception"),
)
_DEFAULTS: dict[str, Any] = {
    **_PATHS,
    **dict.fromkeys(_OFF, False),
    "enable_fast_runtime_mode": True,
    "comparison_mode_pcc": 0.9999,
}


class Config:
    """TTNN's settings, or a copy of some."""

    def __init__(self, other: Config | None = None) -> None:
        vars(self).update(_DEFAULTS if optional("other", other, Config) is None else vars(other))

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _DEFAULTS:
            raise AttributeError(f"ttnn.CONFIG has no setting {name!r}; it has {', '.join(_DEFAULTS)}")
        vars(self)[name] = _checked(name, value)
        if name == "enable_comparison_mode" and value:  # or a run without complaints would pass for a checked one
            warn("enable_comparison_mode compares nothing here; use `meshtwin run --compare` or meshtwin.compare()")

    def __repr__(self) -> str:
        return f"Config{{{', '.join(f'{name}={value}' for name, value in vars(self).items())}}}"

    @property
    def report_path(self) -> Path | None:
        """The folder in which TTNN would keep the report of `report_name`, or None without a name."""
        name = vars(self)["report_name"]
        return name and vars(self)["root_report_path"] / "".join(c if c.isalnum() else "_" for c in str(name))[:64]


def _checked(name: str, value: Any) -> Any:
    if name in _PATHS:
        if name == "report_name" and not value:
            return None
        if not isinstance(value, (str, os.PathLike)):
            raise TypeError(f"{name} must be a path, not {shown(value)}")
        return Path(value)
    if isinstance(_DEFAULTS[name], bool):
        return flag(name, value)
    if not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a number, not {shown(value)}")
    return float(value)


CONFIG = Config()
CONFIG_PATH = Path(os.environ["TTNN_CONFIG_PATH"]) if "TTNN_CONFIG_PATH" in os.environ else None
CONFIG_OVERRIDES = os.environ.get("TTNN_CONFIG_OVERRIDES")


def _current() -> Config:
    """tt-metal's fixtures assign to `ttnn.CONFIG` itself."""
    return sys.modules["meshtwin"].CONFIG


@contextmanager
def manage_config(name: str, value: Any) -> Iterator[None]:
    """Change one setting inside a `with` block."""
    config = _current()
    earlier = vars(config).get(name)
    setattr(config, name, value)
    try:
        yield
    finally:
        setattr(config, name, earlier)


def load_config_from_dictionary(config: Mapping[str, Any], from_file: bool = False, source: object = None) -> None:
    """Set all of them, or none. Unknown names are refused, unless they come from a file."""
    changed = Config(_current())
    try:
        for name, value in instance("config", config, dict).items():
            if name in _DEFAULTS or not from_file:
                setattr(changed, name, value)
    except (AttributeError, TypeError) as error:
        raise ValueError(f"{source}: {error}" if source else str(error)) from None
    vars(_current()).update(vars(changed))


def load_config_from_json_file(json_path: str | os.PathLike[str]) -> None:
    """Set `CONFIG` from a JSON object in a file. Names that it does not know are skipped."""
    try:
        settings = json.loads(Path(json_path).read_bytes())
    except ValueError as error:
        raise ValueError(f"{json_path} is not JSON: {error}") from None
    load_config_from_dictionary(settings, from_file=True, source=json_path)


def save_config_to_json_file(json_path: str | os.PathLike[str]) -> None:
    """Write every setting of `CONFIG` to a file, as a JSON object."""
    with replacing(json_path) as draft:
        draft.write_text(json.dumps(vars(_current()), indent=4, default=str), encoding="utf-8")
