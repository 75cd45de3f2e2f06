"""A pytest plugin that runs a seeded sample of the tests that can run here, and writes each outcome as it comes."""

import json
import math
import random
from collections import Counter

import pytest

SEED = 0

_ran = Counter()


def pytest_addoption(parser):
    parser.addoption("--outside", type=json.loads, help="a suite's sampling, with `outcomes`, the file to write")


def _can_run(item, options):
    params = getattr(getattr(item, "callspec", None), "params", {})
    mesh = params.get("ttnn_mesh_device")
    mesh = mesh["mesh_shape"] if isinstance(mesh, dict) else mesh
    return (
        (mesh is None or math.prod(mesh) in options["chips"])
        and params.get("hf_model_name", options["models"][0]) in options["models"]
        and (params.get("seq_len") or 0) <= options["longest"]
    )


def _pool(item):
    return item.nodeid.partition("[")[0] if item.config.getoption("--outside")["by_function"] else ""


def _has_enough(item):
    return _ran[_pool(item)] >= item.config.getoption("--outside")["sample"]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    options = config.getoption("--outside")
    eligible = [item for item in items if _can_run(item, options)]
    _write(config, collected=len(items), eligible=len(eligible))
    items[:] = sorted(eligible, key=lambda item: (_pool(item), random.Random(f"{SEED} {item.nodeid}").random()))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """A test that skips itself gives its place in the sample to the next."""
    if _has_enough(item):
        pytest.skip("not in the sample")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if (report.when == "call" or not report.passed) and not (report.skipped and _has_enough(item)):
        _ran[_pool(item)] += not report.skipped
        cause = "" if call.excinfo is None else " ".join(call.excinfo.exconly().split())[:300]
        _write(item.config, test=item.nodeid, outcome=report.outcome, cause=cause, seconds=round(report.duration, 1))
    return report


def _write(config, **row):
    with open(config.getoption("--outside")["outcomes"], "a") as file:
        print(json.dumps(row), file=file)
