"""Every declared op, on each of its examples: against its ideal, and by every other route to the same bits."""

import dataclasses
import inspect
import typing
import warnings

import pytest
import torch
import torch.nn.functional as F

import meshtwin as ttnn
from examples import DEVICES, declarations, destination_of, found
from helpers import ROOT, TILE
from ideals import Trial, all_values, same
from meshtwin.ops._define.declaration import Like

pytestmark = pytest.mark.filterwarnings("ignore::meshtwin.UnverifiedWarning")
OPS = declarations(any_ring=True)
WRITE_A_PART = (
    ttnn.all_to_all_dispatch,
    ttnn.all_to_all_combine,
    ttnn.point_to_point,
    ttnn.experimental.nlp_create_qkv_heads_segformer,
)


def dtypes_of(example):
    """Block floats have no rows."""
    undecided = [each for each in found(example, Like) if each.dtype is None]
    blocks = [ttnn.bfloat8_b] if all(each.layout is TILE for each in undecided) else []
    return [ttnn.bfloat16, ttnn.float32, *blocks] if undecided else [None]


CASES = [
    pytest.param(declaration, example, dtype, id=f"{name}-{number}-{dtype.name.lower() if dtype else 'own'}")
    for name, declaration in OPS.items()
    for number, example in enumerate(declaration.examples)
    for dtype in dtypes_of(example)
]


@pytest.fixture
def mesh(open_mesh):
    return open_mesh(1, DEVICES, "FABRIC_1D_RING", trace_region_size=1 << 20, l1_small_size=1 << 15)


@pytest.mark.parametrize("name", OPS)
def test_the_declaration_is_whole(name):
    declaration = OPS[name]
    assert declaration.examples, "give the op an example"
    for group in declaration.verified.split(", ") if declaration.verified else ():
        assert (ROOT / "conformance" / "recordings" / group).is_dir(), f"{group} has no recordings"


@pytest.mark.parametrize(("declaration", "example", "dtype"), CASES)
def test_example(open_mesh, declaration, example, dtype):
    mesh = open_mesh(
        1, declaration.devices or DEVICES, "FABRIC_1D_RING", trace_region_size=1 << 20, l1_small_size=1 << 15
    )
    trial = Trial(declaration, example, mesh, dtype)
    trial.refill(1)
    try:
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always", ttnn.UnverifiedWarning)
            result = trial.check()
    except ttnn.Refusal as refusal:
        if dtype in (None, ttnn.bfloat16) or str(dtype) not in str(refusal):
            raise
        pytest.skip(f"TTNN refuses {dtype}")
    if any(f"bits of {declaration.function.__name__} with" in str(each.message) for each in warned):
        assert declaration.guesses, f"say in its `guesses` when it warns: {warned[0].message}"
    expected = all_values(result)
    kind, parts = typing.get_origin(declaration.returns) or ttnn.Tensor, typing.get_args(declaration.returns)
    is_declared = type(result) is kind and (kind is not tuple or len(result) == len(parts))
    assert is_declared or declaration.returns is typing.Any, "declare what it `returns`"

    trial.refill(1)
    with ttnn.backend("reference"):
        assert same(all_values(trial.run()), expected), "reference differs from cpu"

    if name := destination_of(declaration.function):
        junk = 0 if declaration.function in WRITE_A_PART else 77
        places = [junk_like(each, mesh, junk) for each in found(result, ttnn.Tensor)]
        takes_all = "[Tensor" in inspect.signature(declaration.function).parameters[name].annotation
        places = places if takes_all else places[:1]  # one destination is for the first result
        trial.refill(1)
        returned = found(trial.run(**{name: places if len(places) > 1 else places[0]}), ttnn.Tensor)
        assert all(each is place for each, place in zip(returned, places, strict=False))
        assert same(all_values(returned), expected), "a destination changes the values"

    trace = ttnn.begin_trace_capture(mesh)
    traced = trial.run()
    ttnn.end_trace_capture(mesh, trace)
    for seed in (2, 3, 2, 1):  # the later replays play what the first recorded
        trial.refill(seed)
        ttnn.execute_trace(mesh, trace)
    assert same(all_values(traced), expected), "a trace differs from the call"


def junk_like(tensor, mesh, value):
    return ttnn.full(tensor.shape, value, tensor.dtype, tensor.layout, mesh, tensor.memory_config())


def one_value_off(x):
    y = torch.exp(x)
    y[-1, -1, -1] += 2
    return y


@pytest.mark.parametrize(
    ("name", "dtype", "wrong"),
    [
        ("silu", ttnn.bfloat8_b, F.mish),
        ("sigmoid", ttnn.bfloat8_b, F.hardsigmoid),
        ("gelu", ttnn.float32, lambda x: F.gelu(x, approximate="tanh")),
        ("exp", ttnn.bfloat16, lambda x: torch.exp(x) * 1.01),
        ("exp", ttnn.bfloat16, one_value_off),
        ("mean", ttnn.bfloat16, lambda x, dim: x.sum(dim) / (x.shape[dim] + 1)),
        ("max", ttnn.bfloat16, lambda x, dim: x[..., :-1].amax(dim)),
        ("softmax", ttnn.bfloat16, lambda x: torch.softmax(x * 1.05, -1)),
        ("matmul", ttnn.bfloat16, lambda a, b: a[..., :-1] @ b[:-1]),
        ("ge", ttnn.bfloat16, torch.gt),
        ("all_gather", ttnn.bfloat16, lambda parts, dim: torch.cat([*parts.flip(0)], dim).expand(DEVICES, -1, -1, -1)),
    ],
)
def test_a_near_miss_fails(mesh, name, dtype, wrong):
    declaration = dataclasses.replace(OPS[name], ideal=wrong)
    with pytest.raises(AssertionError, match="from the ideal"):
        Trial(declaration, declaration.examples[0], mesh, dtype).check()
