"""Every call in conformance/tables/signatures.txt can be written here as it is for TTNN."""

import inspect
from operator import attrgetter

import pytest
import torch

import meshtwin as ttnn
from helpers import L1, TILE, parts, put, semaphores, width_sharded
from signatures import FORMS, forms_of

DIFFERENCES = {
    "MatmulMultiCoreReuseMultiCast1DProgramConfig-0": "hop_cores defaults to None, not an empty set",
}


def ours(form):
    return attrgetter(form.name)(ttnn)


def parameters_of(form):
    parameters = dict(inspect.signature(ours(form)).parameters)
    parameters.pop("self", None)
    return parameters


def sorts_its_own_arguments(form):
    return any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters_of(form).values())


def lines(forms):
    def line(form):
        name = f"{form.name}-{forms_of(form.name).index(form)}"
        marks = [pytest.mark.xfail(reason=DIFFERENCES[name], strict=True)] if name in DIFFERENCES else []
        return pytest.param(form, id=name, marks=marks)

    return pytest.mark.parametrize("form", list(map(line, forms)))


def defaults_of(form):
    """Without those that the table could not spell."""
    spelt = [each for each in form.arguments if each.default not in (None, "...")]
    return {each.name: eval(each.default, dict(vars(ttnn))) for each in spelt}


def comparable(value):
    if isinstance(value, ttnn.Tensor):
        return value.spec, [each.tolist() for each in parts(value)]
    return () if isinstance(value, list | dict) and not value else value


@lines([each for each in FORMS if not sorts_its_own_arguments(each)])
def test_names_order_and_defaults(form):
    parameters = parameters_of(form)
    by_position = [name for name, each in parameters.items() if each.kind is not each.KEYWORD_ONLY]
    by_name = {name for name, each in parameters.items() if each.kind is not each.POSITIONAL_ONLY}
    assert {each.name for each in form.arguments if each.by_name} <= by_name
    assert len(by_position) >= len(form.positional)
    for at, (name, theirs) in enumerate(zip(by_position, form.arguments, strict=False)):
        if theirs.by_position and theirs.by_name:  # overloads may give one position several names
            assert [name] in [each.positional[at : at + 1] for each in forms_of(form.name)]
    required = {name for name, each in parameters.items() if each.default is each.empty}
    unnamed = by_position[: sum(not each.by_name for each in form.arguments)]
    assert required <= {*unnamed, *(each.name for each in form.arguments if each.default is None)}
    for name, default in defaults_of(form).items():
        assert comparable(parameters[name].default) == comparable(default), name


def example_values(mesh):
    """For each argument that has no default, by its name or else its type. No two of a call are alike."""
    barrier, *counters = semaphores(mesh, 3)
    return {
        "start": 3,
        "end": 40,
        "num_devices": 2,
        "barrier_semaphores": semaphores(mesh, 2),
        "rs_global_semaphores": semaphores(mesh, 3),
        "ag_global_semaphores": semaphores(mesh, 2),
        "ReduceType": ttnn.ReduceType.Sum,
        "s0": 2,
        "s1": 3,
        "s2": 4,
        "c0": 2,
        "c1": 3,
        "c2": 4,
        "row_dim": 2,
        "col_dim": 3,
        "coords": [2, 3],
        "dims": [2, 3],
        "shape": [2, 32],
        "dim": 1,
        "cluster_axis": 1,
        "value": 2.5,
        "input_dtype": ttnn.bfloat16,
        "dtype": ttnn.float32,
        "output_dtype": ttnn.float32,
        "padding": [(0, 32), (0, 0)],
        "output_padded_shape": [64, 64],
        "input_tensor_start": [0, 0],
        "grid": ttnn.CoreCoord(2, 1),
        "shard_shape": [32, 32],
        "placements": [ttnn.PlacementShard(1)],
        "multi_device_global_semaphore": counters,
        "barrier_semaphore": barrier,
        "sharded_memory_config": width_sharded([32, 32], 2),
        "Tensor": put(mesh, torch.randn(32, 64)),
        "TensorSpec": ttnn.TensorSpec([32, 64], ttnn.bfloat16, TILE, L1),
        "TensorMemoryLayout": ttnn.TensorMemoryLayout.WIDTH_SHARDED,
        "ShardOrientation": ttnn.ShardOrientation.ROW_MAJOR,
        "MeshDevice": mesh,
        "Layout": TILE,
        "Topology": ttnn.Topology.Ring,
        "UnaryOpType": ttnn.UnaryOpType.GELU,
        "float": 1.0,
        **{f"tuple[UnaryOpType, {kind.__name__}]": (ttnn.UnaryOpType.GELU, kind(1)) for kind in (float, int, bool)},
    }


@lines([each for each in FORMS if sorts_its_own_arguments(each)])
def test_by_position_and_by_name_give_the_same(open_mesh, form):
    """Where Python's signature shows only `*given`, calls tell: one with every default spelt out, and one with none."""
    examples, defaults = example_values(open_mesh(1, 2, "FABRIC_1D_RING")), defaults_of(form)
    defaults.pop("barrier_semaphore", None)  # without one, a collective is a hazard
    if "buffer_tensor" in form.positional:  # this all-reduce takes shards, and one semaphore
        examples["Tensor"], examples["buffer_tensor"] = (
            put(examples["MeshDevice"], torch.randn(32, 2 * width), memory=width_sharded([32, width], 2))
            for width in (32, 64)
        )
        examples["multi_device_global_semaphore"] = examples["barrier_semaphore"]
    chosen = {
        each.name: examples[each.name if each.name in examples else each.type]
        for each in form.arguments
        if each.name not in defaults
    }
    spelt_out = defaults | chosen
    first = ours(form)(*[spelt_out.pop(name) for name in form.positional], **spelt_out)
    ttnn.synchronize_device(examples["MeshDevice"])
    second = ours(form)(*[chosen.pop(each.name) for each in form.arguments if not each.by_name], **chosen)
    if form.name == "allocate_tensor_on_device":  # its values are arbitrary
        first, second = first.spec, second.spec
    assert comparable(first) == comparable(second)
