"""The docs' examples run, their links lead somewhere, and the API page is complete."""

import itertools
import re
import runpy
from importlib import import_module
from unittest import mock

import pytest

import meshtwin as ttnn
from checkpoints import save, tiny
from helpers import ROOT, meshtwin, output_of
from ideals import Trial
from meshtwin.ops._define.declaration import DECLARED

DOCS = ROOT / "docs"
README, API = ROOT / "README.md", DOCS / "reference" / "api.md"
RACES, ADDING_OPS = DOCS / "how-to" / "fix-a-race.md", DOCS / "contributing" / "adding-ops.md"
MODELS = DOCS / "how-to" / "run-a-model.md"
PAGES = [README, ROOT / "CHANGELOG.md", ROOT / "benchmarks" / "README.md", *sorted(DOCS.rglob("*.md"))]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.fixture(autouse=True)
def fabric_restored(open_mesh):
    """The examples set the fabric."""


PLAIN_PAGES = [each for each in PAGES if each not in (README, RACES, ADDING_OPS, MODELS) and examples(each)]


@pytest.mark.parametrize("page", PLAIN_PAGES, ids=name_of)
def test_examples(page):
    for example in examples(page):
        exec(example, {})


@pytest.mark.filterwarnings("ignore::meshtwin.UnverifiedWarning")
@pytest.mark.parametrize("example", examples(ADDING_OPS), ids=["unary", "composite"])
def test_an_added_op_meets_its_ideal(open_mesh, example):
    with mock.patch.dict(DECLARED, clear=True):
        exec(example, {})
        (declaration,) = DECLARED.values()
    for backend, dtype in itertools.product(("cpu", "reference"), (ttnn.bfloat16, ttnn.float32)):
        with ttnn.backend(backend):
            Trial(declaration, declaration.examples[0], open_mesh(1, 2), dtype).check()


def test_the_readmes_script(tmp_path):
    (tmp_path / "script.py").write_text(examples(README)[0])
    assert output_of(meshtwin("run", "--strict", tmp_path / "script.py")).strip() in README.read_text()


def test_the_model_page_on_a_tiny_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tiny(), tmp_path / "tiny")
    names = {}
    for example in examples(MODELS):
        exec(re.sub(r"HuggingFaceTB/[\w-]+", "tiny", example).replace("8x4", "1x2"), names)
    assert names["logits"].shape[:2] == names["input_ids"].shape


SET_UP, *HAZARDS = examples(RACES)


@pytest.mark.parametrize("example", HAZARDS, ids=lambda each: each.splitlines()[0])
def test_hazards(example):
    names, (heading, *lines) = {}, example.splitlines()
    exec(SET_UP, names)
    code = compile(example, "example.py", "exec")
    if heading == "# Right":
        exec(code, names)  # a HazardWarning would be an error
        return
    with pytest.warns(ttnn.HazardWarning, match=heading.removeprefix("# Wrong: ")) as warned:
        exec(code, names)
    (warning,) = warned
    assert (warning.filename, warning.lineno) == ("example.py", 1 + len(lines))
    assert len(lines) == 1 or re.search(r"races with .* at example.py:2\b", str(warning.message))


def test_the_api_page_lists_every_public_name_once():
    rows = re.findall(r"^\| (`.*?) \| (?:verified|read from source|ours) \|", API.read_text(), re.M)
    spaces = ["experimental", "transformer", "kv_cache", "nn", "models", "ranks"]
    public = [
        *ttnn.__all__,
        *(f"{space}.{name}" for space in spaces for name in import_module(f"meshtwin.{space}").__all__),
    ]
    assert sorted(re.findall(r"`([\w.]+)`", " ".join(rows))) == sorted(public)


def test_the_api_pages_ops_are_as_declared():
    fresh = runpy.run_path(str(DOCS / "op_table.py"))["fresh_page"]()
    assert API.read_text() == fresh, "run `make docs`"


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    """As GitHub makes them. `make lint` checks the site's."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_code_cites_pages_and_sections_that_exist():
    source = " ".join(each.read_text() for each in (ROOT / "src").rglob("*.py"))
    cited = set(re.findall(r"(?:sections? (\d+)(?: (?:and|to) (\d+))? of )?(docs/[\w/-]+\.md)", source))
    assert cited
    for *numbers, page in cited:
        assert set(filter(None, numbers)) <= set(re.findall(r"^## (\d+)\.", (ROOT / page).read_text(), re.M)), page
