"""tt-metal's device fixtures, so that a test written for hardware runs unchanged: `pytest -p meshtwin.pytest_plugin`.

Loading the plugin makes `import ttnn` give meshtwin.
"""

from __future__ import annotations

import os
import random
import shlex
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch

import meshtwin as ttnn
from meshtwin import _alias
from meshtwin.reports.comparison import end_of_test
from meshtwin.reports.requested import HELP, check_files, reported
from meshtwin.reports.requested_time import TIME_HELP, TimeRequest
from meshtwin.runtime.dry import DRY_HELP
from meshtwin.spec.machines import PRODUCTS
from meshtwin.text import parse_pair

# Now and not in a hook: a conftest.py imports ttnn before pytest is configured.
_alias.install()

_SEED = 213919  # tt-metal's, so that a test draws the values that it draws on hardware
_FILES = "--compare-json", "--compare-html"
_REPORTS = pytest.StashKey[list[str]]()

# The keys of device_params that are for set_fabric_config, and its name for each.
_FABRIC_KEYS = {
    "reliability_mode": "reliability_mode",
    "fabric_tensix_config": "fabric_tensix_config",
    "fabric_manager": "fabric_manager_mode",
    "fabric_router_config": "router_config",
}


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    group = parser.getgroup("meshtwin")
    group.addoption(
        "--meshtwin-mesh",
        metavar="RxC",
        help="the mesh_device of a test that names none (the machine's chips in a row, or 1x8)",
    )
    group.addoption(
        "--machine",
        dest="meshtwin_machine",
        metavar="|".join(PRODUCTS),
        help="default: MESHTWIN_MACHINE, or else the size of each mesh chooses",
    )
    group.addoption("--dry", dest="meshtwin_dry", action="store_true", help=DRY_HELP)
    for option, text in HELP.items():
        kind: dict[str, Any] = {"metavar": "FILE"} if option in _FILES else {"action": "store_true"}
        group.addoption(option, help=text, **kind)
    for (option, text), metavar in zip(TIME_HELP.items(), (None, "FILE", "FILE", "FOLDER", "N"), strict=True):
        kind = {"metavar": metavar, "type": float if metavar == "N" else Path} if metavar else {"action": "store_true"}
        group.addoption(option, help=text, **kind)
    # Named in a conftest.py's `pytest_plugins`, it is too late for the next hook, and yet other conftests follow.
    config: Any = pluginmanager.get_plugin("pytestconfig")
    if hasattr(config, "known_args_namespace"):
        added = [*config.getini("addopts"), *shlex.split(os.environ.get("PYTEST_ADDOPTS", ""))]
        _use_machine(config, parser.parse_known_args([*added, *config.invocation_params.args]).meshtwin_machine)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest.py asks about the machine as soon as it is loaded."""
    _use_machine(early_config, early_config.known_args_namespace.meshtwin_machine)


def pytest_configure(config: pytest.Config) -> None:
    _use_machine(config, config.getoption("meshtwin_machine"))
    if config.getoption("meshtwin_dry"):
        if any(config.getoption(each) for each in HELP if each.startswith("--compare")):
            raise pytest.UsageError("a dry run has no values to compare; leave out either the comparison or --dry")
        config.add_cleanup((undo := ExitStack()).close)
        undo.enter_context(ttnn.dry_run())
    config.addinivalue_line("markers", "use_module_device(device_params): the module's tests share one device")
    _default_shape(config)
    if (asked := [each for each in HELP | TIME_HELP if config.getoption(each)]) and config.getoption(
        "numprocesses", None
    ):
        raise pytest.UsageError(f"{asked[0]} follows one process; leave -n out")
    try:
        check_files(_files(config) | _timed(config).files())
    except ValueError as error:
        raise pytest.UsageError(error) from None


@pytest.hookimpl(hookwrapper=True)
def pytest_runtestloop(session: pytest.Session) -> Iterator[None]:
    """One report covers all of the tests."""
    config = session.config
    show, (json, html) = config.stash.setdefault(_REPORTS, []).append, _files(config).values()
    with (
        reported(show, config.getoption("--compare"), json, html, config.getoption("--memory")),
        _timed(config).reported(show),
    ):
        yield


def pytest_runtest_logfinish() -> None:
    end_of_test()


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if reports := config.stash.get(_REPORTS, []):
        terminalreporter.section("meshtwin")
        terminalreporter.line("\n\n".join(reports))


def pytest_report_header() -> str:
    settings = f"{ttnn.get_backend()} back end, {ttnn.get_numerics()} numerics, machine {ttnn.get_machine()}"
    return f"ttnn is meshtwin: {settings}"


@pytest.fixture
def device_params(request: pytest.FixtureRequest) -> dict[str, Any]:
    """The options of `device` and `mesh_device`. Parametrise it indirectly."""
    return dict(getattr(request, "param", {}))


@pytest.fixture
def device(request: pytest.FixtureRequest, device_params: dict[str, Any]) -> Iterator[ttnn.MeshDevice]:
    """One chip, which is also the default device."""
    if request.node.get_closest_marker("use_module_device") is None:
        with _one_chip(device_params) as chip:
            yield chip
    elif device_params:
        raise ValueError("a device shared by use_module_device cannot follow device_params; give them to the marker")
    else:
        yield request.getfixturevalue("_module_device")


@pytest.fixture(scope="module")
def _module_device(request: pytest.FixtureRequest) -> Iterator[ttnn.MeshDevice]:
    marker = request.node.get_closest_marker("use_module_device") or pytest.mark.use_module_device
    with _one_chip(marker.args[0] if marker.args else marker.kwargs.get("device_params", {})) as chip:
        yield chip


@pytest.fixture
def mesh_device(request: pytest.FixtureRequest, device_params: dict[str, Any]) -> Iterator[ttnn.MeshDevice]:
    """A mesh. Parametrise it indirectly, with (rows, columns) or with the length of one row."""
    with _mesh(getattr(request, "param", None) or _default_shape(request.config), device_params) as mesh:
        yield mesh


@pytest.fixture(scope="module")
def ttnn_mesh_device(request: pytest.FixtureRequest) -> Iterator[ttnn.MeshDevice]:
    """A mesh for a whole module, with its fabric on: (rows, columns), or device_params that hold a `mesh_shape`."""
    asked = getattr(request, "param", None) or _default_shape(request.config)
    params = dict(asked) if isinstance(asked, dict) else {"mesh_shape": asked}
    rows, columns = params.pop("mesh_shape")
    fabric = ttnn.FabricConfig.FABRIC_1D_RING if rows == 1 and columns >= 8 else ttnn.FabricConfig.FABRIC_1D
    with _mesh((rows, columns), {"fabric_config": fabric} | params) as mesh:
        yield mesh


@pytest.fixture
def reset_seeds() -> None:
    """Seeds PyTorch, NumPy and `random`."""
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(_SEED)


@pytest.fixture
def function_level_defaults(reset_seeds: None) -> None:
    """Another name for `reset_seeds`."""


@pytest.fixture(scope="session")
def silicon_arch_name() -> str:
    """The chip: "wormhole_b0" or "blackhole"."""
    return ttnn.get_arch_name()


def _use_machine(config: pytest.Config, name: str | None) -> None:
    """Until pytest ends."""
    undo = ExitStack()
    config.add_cleanup(undo.close)
    try:
        undo.enter_context(ttnn.machine(name or ttnn.get_machine()))
    except ValueError as error:
        raise pytest.UsageError(error) from None


def _files(config: pytest.Config) -> dict[str, Path | None]:
    names = {option: config.getoption(option) for option in _FILES}
    here = config.invocation_params.dir
    return {option: (here / Path(name).expanduser()).resolve() if name else None for option, name in names.items()}


def _timed(config: pytest.Config) -> TimeRequest:
    return TimeRequest.of(config.invocation_params.dir, *map(config.getoption, TIME_HELP))


def _default_shape(config: pytest.Config) -> ttnn.MeshShape:
    text = config.getoption("--meshtwin-mesh") or f"1x{_chips() or 8}"
    try:
        return ttnn.MeshShape(*parse_pair(text))
    except (ValueError, ttnn.Refusal) as error:
        raise pytest.UsageError(f"--meshtwin-mesh {text!r} is not a mesh such as 8x4: {error}") from None


def _chips() -> int | None:
    """Of the machine, if one is named."""
    return None if ttnn.get_machine() == "auto" else ttnn.get_num_devices()


@contextmanager
def _one_chip(params: dict[str, Any]) -> Iterator[ttnn.MeshDevice]:
    with _opened(partial(ttnn.open_device, device_id=0), params) as chip:
        earlier = ttnn.GetDefaultDevice()
        ttnn.SetDefaultDevice(chip)
        try:
            yield chip
        finally:
            ttnn.SetDefaultDevice(earlier)


def _mesh(shape: int | tuple[int, ...] | ttnn.MeshShape, params: dict[str, Any]) -> Any:
    mesh_shape = ttnn.MeshShape(1, shape) if isinstance(shape, int) else ttnn.MeshShape(list(shape))
    if (chips := _chips()) and mesh_shape.mesh_size() > chips:
        pytest.skip(f"the test needs {mesh_shape.mesh_size()} chips, and the machine has {chips}")
    return _opened(partial(ttnn.open_mesh_device, mesh_shape), params)


@contextmanager
def _opened(open_it: Callable[..., ttnn.MeshDevice], params: dict[str, Any]) -> Iterator[ttnn.MeshDevice]:
    """Sort device_params into those of the fabric, the dispatch cores and the device, and undo it all afterwards."""
    options = {name: value for name, value in params.items() if value is not None}
    options.pop("require_exact_physical_num_devices", None)  # every mesh is a machine of just its size
    dispatch = {name: options.pop(f"dispatch_core_{name}", None) for name in ("type", "axis")}
    options.setdefault("dispatch_core_config", ttnn.DispatchCoreConfig(**dispatch))
    fabric = {name: options.pop(key) for key, name in _FABRIC_KEYS.items() if key in options}
    with ExitStack() as undo:
        if config := options.pop("fabric_config", None):
            undo.callback(ttnn.set_fabric_config, ttnn.get_fabric_config())
            # tt-transformers' tests say True, and leave the choice to the machine.
            ttnn.set_fabric_config(ttnn.FabricConfig.FABRIC_1D if config is True else config, **fabric)
        mesh = open_it(**options)
        undo.callback(ttnn.close_mesh_device, mesh)
        yield mesh
