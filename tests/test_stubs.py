"""The stubs are those of today's code. What they accept and refuse is in typing/, which `make lint` checks."""

import runpy

from helpers import ROOT


def test_the_stubs_are_fresh():
    generator = runpy.run_path(str(ROOT / "docs" / "stubs.py"))
    fresh, present = generator["fresh_stubs"](), generator["present_stubs"]()
    stale = sorted(str(path.relative_to(ROOT)) for path in fresh | present if fresh.get(path) != present.get(path))
    assert not stale, "run `make docs`, or only `python docs/stubs.py`"
