"""A name that TTNN has and meshtwin lacks fails when it is used, and not when it is named."""

import json
from importlib import import_module
from operator import attrgetter

import pytest
import torch

import meshtwin as ttnn
from helpers import invoke, put
from meshtwin import _alias
from meshtwin.ops._define.placeholders import error_of, ttnn_names

_alias.install()


def test_each_of_ttnns_names_can_be_named_and_none_passes_for_implemented():
    lacking = 0
    for space, names in ttnn_names().items():
        module = import_module(space) if space.islower() else attrgetter(space.removeprefix("ttnn."))(ttnn)
        for name in names:
            if error_of(value := getattr(module, name)) is not None:
                assert value is getattr(module, name) and name not in getattr(module, "__all__", ())
                with pytest.raises(NotImplementedError, match=rf"\b{name} is not implemented by meshtwin"):
                    value(1, dim=2)
                lacking += 1
    assert lacking > 100


def test_placeholders_stand_in_imports_tables_and_annotations():
    from ttnn.experimental.quasar import conv2d

    table = {ttnn.moreh_adam: "adam", conv2d: "conv", ttnn.MeshSocket.anything: "member"}
    assert table[ttnn.moreh_adam] == "adam" and len(table) == 3
    assert ttnn.moreh_adam.python_fully_qualified_name == "ttnn.moreh_adam"
    assert isinstance(None, ttnn.MeshSocket | None) and not isinstance(1, ttnn.MeshSocket)
    with pytest.raises(NotImplementedError, match=r"ttnn\.moreh_adam is not implemented"):
        ttnn.get_golden_function(ttnn.moreh_adam)(1)


def test_a_placeholder_as_an_argument_is_named(chip):
    with pytest.raises(TypeError, match=r"ttnn\.MeshSocket, which is not implemented by meshtwin"):
        ttnn.relu(put(chip, torch.ones(2, 2)), memory_config=ttnn.MeshSocket)


def test_a_name_that_ttnn_lacks_too_fails_at_once():
    assert not hasattr(ttnn, "conv9d") and not hasattr(ttnn.experimental.quasar, "conv9d")


def test_check_lists_placeholders_as_missing(tmp_path):
    names = ["ttnn.moreh_adam", "ttnn.MeshSocket", "ttnn.experimental.quasar.conv2d", "ttnn.UnaryOpType.DROPOUT"]
    (tmp_path / "model.py").write_text("\n".join(["import ttnn", "ttnn.conv2d", *names]))
    result = invoke("check", "--json", tmp_path)
    assert result.exit_code == 1
    assert {each["name"] for each in json.loads(result.stdout)["missing"]} == set(names)
