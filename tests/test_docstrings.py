"""Everything public has a docstring, and its examples run."""

import doctest
import inspect
from collections import defaultdict
from functools import cached_property
from importlib import import_module

import pytest
import torch

import meshtwin as ttnn
from examples import declarations
from meshtwin.compat.layout import SPACES


def public_members(kind):
    """Its own methods and properties, and those that it has from our other classes."""
    for name in dir(kind):
        owner = next((each for each in kind.__mro__ if name in vars(each)), None)
        if owner and owner.__module__.startswith("meshtwin") and not name.startswith("_"):
            member = getattr(kind, name, None)
            if inspect.isroutine(member) or isinstance(member, (property, cached_property)):
                yield name, member


def public():
    """Each function, class and method, under the first of its names."""
    found = {}
    for space in ("", "experimental", "transformer", "nn", "models", "ranks", *SPACES):
        module = import_module(f"meshtwin.{space}".rstrip("."))
        for name in module.__all__:
            value, path = getattr(module, name), f"{space}.{name}".lstrip(".")
            if inspect.isclass(value) or inspect.isroutine(value):
                found.setdefault(value, path)
            if inspect.isclass(value):
                for member_name, member in public_members(value):
                    found.setdefault(member, f"{path}.{member_name}")
    return {path: value for value, path in found.items()}


PUBLIC = public()


@pytest.mark.parametrize("name", [name for name, value in PUBLIC.items() if ">>>" in (value.__doc__ or "")])
def test_example(name, open_mesh, tmp_path, monkeypatch):
    """It has `ttnn`, `torch`, a 1x1 `device` and a 1x8 ring `mesh`, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    names = {"ttnn": ttnn, "torch": torch, "device": open_mesh(1, 1), "mesh": open_mesh(1, 8, "FABRIC_1D_RING")}
    examples = doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC[name]), names, name, None, None)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    report = []
    assert not runner.run(examples, out=report.append).failed, "".join(report)


def own_doc(value):
    """A dataclass or a named tuple without a docstring is given its signature as one."""
    doc = (value.__doc__ or "").strip()
    return "" if inspect.isclass(value) and doc.startswith((f"{value.__name__}(", "An enumeration.")) else doc


def test_everything_public_has_a_docstring():
    assert not [name for name, value in PUBLIC.items() if not own_doc(value)]


def test_no_two_ops_have_the_same_docstring():
    names = defaultdict(list)
    for name, declaration in declarations(any_ring=True).items():
        names[" ".join(own_doc(declaration.function).split())].append(name)
    assert not [each for each in names.values() if len(each) > 1]
