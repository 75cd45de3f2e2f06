"""A seeded sample of the test functions of all of TTNN's unit tests, and the pytest plugin that runs one case of each.

Functions are drawn from the source text, so one whose file cannot be imported is in the sample too, and fails.
"""

import ast
import faulthandler
import functools
import json
import random
import re
from pathlib import Path
from typing import NamedTuple

import pytest

FOLDER = "tests/ttnn/unit_tests"
SECONDS = 120  # A case that takes longer fails.
_TRIES = 12  # A case that skips itself gives its place to the next, so many times.

_decided: set[str] = set()
_helped: list[str] = []  # the ops that the running test has given `use_legacy`


class Function(NamedTuple):
    test: str  # pytest's id, without a case
    machine: str

    @property
    def file(self) -> str:
        return self.test.partition("::")[0]


def sample(tt_metal: Path, count: int, seed: int, only: str) -> list[Function]:
    functions = set()
    for path in (tt_metal / FOLDER).rglob("test_*.py"):
        file, body = path.relative_to(tt_metal).as_posix(), ast.parse(path.read_bytes()).body
        classes = [each for each in body if isinstance(each, ast.ClassDef) and each.name.startswith("Test")]
        for owner, members in [(file, body), *((f"{file}::{each.name}", each.body) for each in classes)]:
            for each in members:
                if isinstance(each, ast.FunctionDef) and each.name.startswith("test"):
                    on_mesh = any("mesh" in argument.arg for argument in each.args.args)
                    functions.add(Function(f"{owner}::{each.name}", "t3k" if on_mesh else "n150"))
    pool = sorted(each for each in functions if re.search(only, each.test))
    return sorted(random.Random(seed).sample(pool, min(count, len(pool))))


def pytest_addoption(parser):
    parser.addoption("--unit-tests", type=Path, help="a JSON file of `tests`, `seed` and `outcomes`, the file to write")


def pytest_configure(config):
    config.unit_tests = json.loads(config.getoption("--unit-tests").read_text())
    import ttnn

    for name in ttnn.__all__:
        if hasattr(op := getattr(ttnn, name), "rule") and ".eltwise." in op.__module__:
            setattr(ttnn, name, _without_use_legacy(op))


def _without_use_legacy(op):
    """It chose between two kernels. TTNN 0.81.1 has only the newer, and refuses the keyword, as meshtwin does."""

    @functools.wraps(op)
    def call(*args, **kwargs):
        if "use_legacy" in kwargs:
            _helped.append(op.__name__)
            del kwargs["use_legacy"]
        return op(*args, **kwargs)

    return call


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(collector, name):
    """Some functions have a hundred thousand cases, so those outside the sample are never expanded."""
    if name.startswith("test") and f"{collector.nodeid}::{name}" not in collector.config.unit_tests["tests"]:
        return []
    return None


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc):
    draws = random.Random(f"{metafunc.config.unit_tests['seed']} {metafunc.definition.nodeid}")
    metafunc._calls = draws.sample(metafunc._calls, min(_TRIES, len(metafunc._calls)))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if not report.passed:
        cause = "".join(report.longreprtext.strip().splitlines()[-1:]).removeprefix("E").strip()
        for test in collector.config.unit_tests["tests"]:
            if test.startswith(f"{collector.nodeid}::"):
                _write(collector.config, test=test, outcome=report.outcome, cause=f"on import: {cause}"[:400])
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if _function(item) in _decided:
        pytest.skip("another case of this function has run")
    _write(item.config, test=_function(item), case=item.nodeid, outcome="failed", cause="the process died")
    _helped.clear()
    faulthandler.dump_traceback_later(2 * SECONDS, exit=True, file=2)  # pytest's timeout waits for a native call


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if (report.when == "call" or not report.passed) and _function(item) not in _decided:
        if not report.skipped:
            _decided.add(_function(item))
        cause = "" if call.excinfo is None else " ".join(call.excinfo.exconly().split())[:400]
        row = {"case": item.nodeid, "outcome": report.outcome, "cause": cause, "seconds": round(report.duration, 1)}
        _write(item.config, test=_function(item), helped=bool(_helped), **row)
    return report


def pytest_runtest_logfinish():
    """A test that fails in a capture would leave it open, and under `NO_DISPATCH` all later tests would get zeros."""
    import ttnn

    faulthandler.cancel_dump_traceback_later()
    while ttnn.graph.is_graph_capture_active():
        ttnn.graph.end_graph_capture()


def _function(item):
    return item.nodeid.partition("[")[0]


def _write(config, **row):
    """A function's last row holds."""
    with open(config.unit_tests["outcomes"], "a") as file:
        print(json.dumps(row), file=file)
