"""A pytest plugin that runs a seeded sample of the tests that can run here, and writes each outcome as it comes."""

import json
import math
import random
from collections import defaultdict

import pytest

SEED = 0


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


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    options = config.getoption("--outside")
    pools = defaultdict(list)
    for item in items:
        if _can_run(item, options):
            pools[item.nodeid.partition("[")[0] if options["by_function"] else ""].append(item)
    chosen = set()
    for name, pool in pools.items():
        chosen.update(random.Random(f"{SEED} {name}").sample(pool, min(len(pool), options["sample"])))
    _write(config, collected=len(items), eligible=sum(map(len, pools.values())))
    items[:] = [item for item in items if item in chosen]  # in their order, in which they share meshes


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.when == "call" or not report.passed:
        cause = "" if call.excinfo is None else " ".join(call.excinfo.exconly().split())[:300]
        _write(item.config, test=item.nodeid, outcome=report.outcome, cause=cause, seconds=round(report.duration, 1))
    return report


def _write(config, **row):
    with open(config.getoption("--outside")["outcomes"], "a") as file:
        print(json.dumps(row), file=file)
