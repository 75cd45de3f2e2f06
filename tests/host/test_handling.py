"""Tensors as people handle them in Python: printed, listed, built from lists, and in ways that TTNN lacks."""

from collections.abc import Sequence

import numpy as np
import pytest
import torch

import meshtwin as ttnn
from helpers import L1, ROW_MAJOR, TILE, put, read, width_sharded

GAP = "\n" + " " * 13


def ramp(shape, dtype=ttnn.bfloat16, layout=ROW_MAJOR, step=0.37, start=-1):
    return ttnn.Tensor([i * step + start for i in range(int(np.prod(shape)))], shape, dtype, layout)


def body(x):
    return str(x).removeprefix("ttnn.Tensor(").partition(", shape=")[0]


@pytest.fixture
def options():
    yield ttnn.set_printoptions
    ttnn.set_printoptions(profile="short")


def test_the_text_is_ttnns():
    """The strings are what TTNN 0.81.1 printed for these host tensors."""
    assert repr(ramp([2, 3], ttnn.bfloat8_b, TILE)) == (
        f"ttnn.Tensor([[-1.0000, -0.6250, -0.2656],{GAP}[ 0.1094,  0.4766,  0.8516]], shape=Shape([2, 3]), "
        "dtype=DataType::BFLOAT8_B, layout=Layout::TILE)"
    )
    assert body(ramp([7])) == "[-1.0000, -0.6289,  ...,  0.8516,  1.2188]"
    assert (body(ramp([])), body(ramp([0, 3]))) == ("-1.0000", "[]")
    assert body(ramp([5, 1, 6], ttnn.int32, step=1, start=-3)).split(f",\n{GAP}") == [
        "[[[   -3,    -2,  ...,     1,     2]]",
        "[[    3,     4,  ...,     7,     8]]",
        "...",
        "[[   15,    16,  ...,    19,    20]]",
        "[[   21,    22,  ...,    25,    26]]]",
    ]
    special = ttnn.Tensor([1e9, np.inf, np.nan, -1e-7], [4], ttnn.float32, ROW_MAJOR)
    assert body(special) == "[ 1.0000e+09,         inf,         nan, -1.0000e-07]"


def test_print_options(options):
    options(profile="full")
    assert body(ramp([5])) == "[-1.0000, -0.6289, -0.2598,  0.1099,  0.4805]"
    options(profile="short", sci_mode=True, precision=2)
    assert body(ramp([5])) == "[-1.00e+00, -6.29e-01,  ...,  1.10e-01,  4.80e-01]"
    options(profile="Empty")
    with pytest.raises(ValueError, match="profile"):
        options(profile="long")
    assert body(ramp([5])) == "..."


def test_one_chip_prints_no_device_id(open_mesh):
    assert str(put(open_mesh(1, 1), torch.ones(1))).startswith("ttnn.Tensor([ 1.0000]")


def test_a_mesh_is_drawn_in_its_rows_and_columns(open_mesh, capsys):
    ttnn.visualize_mesh_device(mesh := open_mesh(2, 4))
    rows = capsys.readouterr().out.splitlines()[1:]
    assert len(rows) == 2 and rows[1].endswith(f"{mesh.get_device_ids()[-1]} at (1, 3)")


def test_printing_a_mesh_in_every_state(open_mesh):
    mesh = open_mesh(1, 2, trace_region_size=1 << 20)
    x = put(mesh, torch.tensor([1.0, 2.0]), dim=0)
    lines = str(x).splitlines()
    assert lines[2] == "device_id: 1, MeshCoordinate([0, 1])"
    assert [body(each) for each in lines[1::2]] == ["[ 1.0000]", "[ 2.0000]"]
    ttnn.neg(x)
    trace = ttnn.begin_trace_capture(mesh)
    with pytest.raises(ttnn.Refusal, match="printing a tensor involves the host"):
        str([x])
    ttnn.end_trace_capture(mesh, trace)
    x.deallocate()
    assert body(x) == "<buffer is not allocated>"


def test_pythons_values(open_mesh):
    mesh = open_mesh(1, 1)
    x = ttnn.Tensor([1, 2, 2**32 - 1, 4], [2, 2], ttnn.uint32, TILE, mesh, L1)
    assert x.memory_config() == L1 and x.to_list() == [[1, 2], [2**32 - 1, 4]]
    assert x.to_numpy().dtype == np.uint32 and x[0, 1].item() == 2
    assert ttnn.Tensor(x).buffer_address() == x.buffer_address()
    split = ttnn.Tensor(tensor=torch.ones(2, 2), mesh_mapper=ttnn.ShardTensorToMesh(mesh, 0), layout=TILE, pad_value=7)
    assert split.to_torch_with_padded_shape().sum() == 4 + 7 * 1020
    for call in (x.item, lambda: ttnn.Tensor([1.0], [2], ttnn.float32, TILE), lambda: x.unpad([0, 0], [1, 1])):
        with pytest.raises(ttnn.Refusal):
            call()


def test_padding_on_the_host():
    x = ramp([2, 3], step=1)
    padded = x.pad([3, 5], [1, 1], 9)
    assert padded.to_list() == [[9] * 5, [9, -1, 0, 1, 9], [9, 2, 3, 4, 9]]
    assert padded.unpad([1, 1], [3, 4]).to_list() == x.to_list()
    tiles = x.pad_to_tile(9).to(TILE)
    assert tiles.to_torch_with_padded_shape()[31, 31] == 9
    assert torch.equal(read(tiles.to(ROW_MAJOR).unpad_from_tile([2, 3])), read(x))
    with pytest.raises(ttnn.Refusal, match="no part of"):
        x.pad([2, 3], [1, 0], 0)


# Each raises the same kind of error on TTNN 0.81.1.
LACKING = {
    "x.shape[:-1]": (TypeError, "tuple"),
    "x.padded_shape[1:]": (TypeError, "tuple"),
    "x.spec.shape[1:]": (TypeError, "tuple"),
    "ttnn.TensorSpec([2, 3], x.dtype, x.layout).shape[1:]": (TypeError, "tuple"),
    "x.shape + (1,)": (TypeError, "tuple"),
    "(1,) + x.shape": (TypeError, "tuple"),
    "x.shape * 1": (TypeError, "tuple"),
    "x.shape < (3,)": (TypeError, "tuple"),
    "x.shape.index(3)": (AttributeError, "tuple"),
    "torch.zeros(x.shape)": (TypeError, "tuple"),
    "mesh.shape[1:]": (TypeError, "tuple"),
    "mesh.shape == (1, 1)": (TypeError, "tuple"),
    "(1, 1) == mesh.shape": (TypeError, "tuple"),
    "len(mesh.shape)": (TypeError, "dims"),
    "ttnn.MeshCoordinate(0, 1) != [0, 1]": (TypeError, "tuple"),
    "[*ttnn.CoreCoord(1, 2)]": (TypeError, "x and y"),
    "-x": (TypeError, "use neg"),
    "x**2": (TypeError, "use pow"),
    "2**x": (TypeError, "use pow"),
    "x.reshape(3, 2)": (TypeError, "in a list"),
    "x.reshape(6)": (TypeError, "in a list"),
    "x.to_numpy()": (RuntimeError, "float"),
    "x.memory_config().with_shard_spec(None)": (AttributeError, "new MemoryConfig"),
}


@pytest.mark.parametrize("code", LACKING)
def test_what_ttnn_lacks_raises_with_the_remedy(open_mesh, code):
    mesh, (error, remedy) = open_mesh(1, 1), LACKING[code]
    with pytest.raises(error, match=remedy):
        eval(code, {"ttnn": ttnn, "torch": torch, "mesh": mesh, "x": put(mesh, torch.ones(2, 3))})


def test_shapes_are_not_tuples_but_ops_take_them(open_mesh):
    mesh = open_mesh(1, 1)
    x = put(mesh, torch.ones(2, 3))
    assert not any(isinstance(each, Sequence) for each in (x.shape, x.spec.shape, mesh.shape, *x.device_coords()))
    with ttnn.compare():
        assert ttnn.repeat(x, x.shape).shape == [4, 9]
        assert ttnn.slice(x, ttnn.Shape([1, 0]), x.shape).shape == ttnn.Shape([1, 3])
        assert ttnn.permute(x, ttnn.Shape([1, 0])).shape == (3, 2)
    made = ttnn.allocate_tensor_on_device(x.spec, mesh)
    assert made.spec == x.spec and ttnn.add(x, x, output_tensor=made).spec == x.spec


def test_what_ttnn_has_works(open_mesh):
    mesh = open_mesh(1, 2)
    x = put(mesh, torch.ones(2, 32, 64), memory=width_sharded([64, 32], 2))
    assert (x.shape[-1], tuple(x.shape)[:-1], list(mesh.shape)) == (64, (2, 32), [1, 2]) and x.shape == (2, 32, 64)
    assert mesh.shape == ttnn.MeshShape(1, 2) and torch.zeros(list(x.shape)).shape == (2, 32, 64)
    assert x.memory_config().shard_spec.shape[:1] == (64,) and x.tile.tile_shape[1:] == (32,)
    assert ttnn.sum(x.reshape(1, 2, 32, 64), 1).reshape([32, 64]).shape == [32, 64]
