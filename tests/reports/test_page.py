"""The comparison's page in a real browser, if Chromium is installed."""

import json
import os
import re
import runpy
import shutil
import subprocess

import pytest

import meshtwin as ttnn
from helpers import ROOT
from meshtwin import _alias

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
QUIET = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
MEASURE = """<script>
const box = each => each.getBoundingClientRect(), all = (where, what) => [...where.querySelectorAll(what)];
const meet = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
const plots = all(document, ".run svg, .memories svg");
document.title = JSON.stringify({
  overflow: document.documentElement.scrollWidth - innerWidth,
  verdict: box(document.querySelector(".verdict")).bottom < box(plots[0]).top,
  labels: plots.map(plot => all(plot, ".axis").filter(each => box(each).width && box(each).height).length),
  clashes: plots.flatMap(plot => all(plot, "text").filter(
    (a, at, texts) => texts.slice(0, at).some(b => meet(box(a), box(b)))).map(each => each.textContent)),
  dangling: all(document, "a").filter(each => !document.querySelector(each.getAttribute("href"))).length,
});
</script>"""


@pytest.mark.slow
@pytest.mark.skipif(BROWSER is None, reason="needs Chromium")
@pytest.mark.parametrize("width", [500, 1400])
def test_the_page_is_laid_out_with_its_verdict_and_labelled_axes(open_mesh, tmp_path, width):
    _alias.install()
    with ttnn.compare() as report:
        runpy.run_path(str(ROOT / "examples" / "wrong_bias.py"))
    report.write_html(page := tmp_path / "page.html")
    text = re.sub(r'<meta http-equiv="Content-Security-Policy".*', "", page.read_text(encoding="utf-8"))
    page.write_text(text + MEASURE, encoding="utf-8")
    options = [
        *QUIET.split(),
        "--disable-sync",
        f"--user-data-dir={tmp_path / 'profile'}",
        f"--window-size={width},900",
    ]
    options += ["--no-sandbox"] * (os.geteuid() == 0)
    command = [BROWSER, "--headless", *options, "--dump-dom", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    found = json.loads(re.search("<title>(.*?)</title>", dom)[1])
    assert found.pop("overflow") <= 0
    assert found == {"verdict": True, "labels": [2, 2, 2], "clashes": [], "dangling": 0}
