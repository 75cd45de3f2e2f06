"""The parts of TTNN's package that are not ops, used as other people's code uses them."""

import copy
import json
import re
from collections import Counter
from importlib import import_module

import pytest
import torch

import meshtwin as ttnn
from helpers import ROOT, TILE, config_2d, error, meshtwin, output_of, put, python, read, semaphores, width_sharded
from meshtwin import _alias
from meshtwin.compat.layout import SPACES

_alias.install()

MACHINES = [("n150", (1, 1), 1, 8), ("n300", (1, 2), 1, 8), ("t3k", (2, 4), 4, 8), ("galaxy", (8, 4), 32, 9)]


@pytest.mark.parametrize("space", SPACES)
def test_a_submodule_is_one_object_by_every_route(space):
    module, parent = import_module(f"ttnn.{space}"), ttnn
    for part in space.split("."):
        parent = getattr(parent, part)
    assert module is parent is import_module(f"meshtwin.{space}")
    with pytest.raises(NotImplementedError, match=f"ttnn.{space}.conv9d is not implemented"):
        module.conv9d  # noqa: B018


def test_the_docs_list_each_name_that_only_a_submodule_has():
    text = "".join((ROOT / "docs" / "reference" / name).read_text() for name in ("submodules.md", "api.md"))
    page = set(re.findall(r"`([\w.]+)", text))
    own = {name for names in SPACES.values() for name in names.split()} - set(ttnn.__all__)
    assert own - page == set()


@pytest.mark.parametrize(("name", "shape", "on_pcie", "rows"), MACHINES)
def test_a_named_machine(name, shape, on_pcie, rows):
    count = shape[0] * shape[1]
    with ttnn.machine(name.upper()):
        assert ttnn.get_machine() == name and ttnn.cluster.get_cluster_type().name == name.upper()
        assert ttnn.get_device_ids() == list(range(count)) and ttnn.GetNumAvailableDevices() == count
        assert ttnn.get_pcie_device_ids() == list(range(on_pcie)) and ttnn.GetNumPCIeDevices() == on_pcie
        assert ttnn.GetPCIeDeviceID(count - 1) == on_pcie - 1 and not ttnn.using_distributed_env()
        assert tuple(ttnn._ttnn.multi_device.SystemMeshDescriptor().shape()) == shape
        with ttnn.create_mesh_device() as whole, ttnn.manage_device(count - 1) as one:
            assert tuple(whole.shape) == shape and one.compute_with_storage_grid_size().y == rows
            assert ttnn.device.is_wormhole_b0(one) and not ttnn.device.is_blackhole()
        with pytest.raises(ttnn.Refusal, match="closed"):
            put(one, torch.ones(32, 32))
        with pytest.raises(ttnn.Refusal, match="does not fit"):
            ttnn.open_mesh_device(ttnn.MeshShape(1, count + 1))
        with pytest.raises((ttnn.Refusal, ValueError), match=str(count)):
            ttnn.CreateDevice(count)
    assert ttnn.get_machine() == "auto"


def test_a_rectangle_must_fit_either_way_round():
    with ttnn.machine("galaxy"):
        ttnn.close_mesh_device(ttnn.open_mesh_device(ttnn.MeshShape(4, 8)))
        with pytest.raises(ttnn.Refusal, match="5x5 does not fit the 8x4"):
            ttnn.open_mesh_device(ttnn.MeshShape(5, 5))
    with pytest.raises(ValueError, match=r"'t4k', but the choices are .*t3k"), ttnn.machine("t4k"):
        pass


def test_without_a_name_the_newest_mesh_is_the_machine(open_mesh):
    kinds = ttnn.cluster.ClusterType
    open_mesh(1, 8)
    with ttnn.manage_device(0):
        assert ttnn.cluster.get_cluster_type() is kinds.N150
    assert ttnn.cluster.get_cluster_type() is kinds.T3K


def test_facts_of_the_chip(chip):
    assert (ttnn.get_l1_alignment(), ttnn.get_dram_alignment()) == (16, 32)
    (semaphore,) = semaphores(chip, 1)
    assert ttnn.get_global_semaphore_address(semaphore) == 105_824 + ttnn.get_max_worker_l1_unreserved_size() - 32
    trace = ttnn.begin_trace_capture(chip)
    assert ttnn.is_trace_capture_active(chip)
    ttnn.end_trace_capture(chip, trace)
    assert not ttnn.is_trace_capture_active(chip)
    assert (ttnn.core.divup(33, 32), ttnn.core.roundup(33, 32)) == (2, 64)


def test_the_program_cache_counts_distinct_ops(chip):
    x, wider = put(chip, torch.ones(32, 32)), put(chip, torch.ones(32, 64))
    for scalar in range(3):
        ttnn.add(x @ x, scalar)
    assert chip.num_program_cache_entries() == 2
    x @ wider
    assert chip.num_program_cache_entries() == 3
    chip.disable_and_clear_program_cache()
    x @ x
    assert chip.num_program_cache_entries() == 0
    chip.enable_program_cache()
    x @ x
    assert chip.num_program_cache_entries() == 1
    chip.clear_program_cache()
    assert chip.num_program_cache_entries() == 0


@pytest.mark.parametrize("waits_for", ["the later event", "the earlier event", "each chip's own"])
def test_an_event_ends_a_race_with_what_came_before_it(ring, waits_for):
    x, counters = put(ring, torch.ones(1, 1, 32, 256), dim=3), semaphores(ring, 2)
    first, second = (put(ring, torch.zeros(1, 1, 32, 256)) for _ in range(2))

    def gather(into):
        ttnn.experimental.all_gather_async(
            x, persistent_output_buffer=into, dim=3, multi_device_global_semaphore=counters
        )

    earlier = ttnn.record_event(ring, 0)
    gather(first)
    later = ttnn.record_event(ring, 0)
    if waits_for == "the later event":
        ttnn.event_synchronize(later)
        gather(second)
        return
    ttnn.event_synchronize(earlier) if waits_for == "the earlier event" else ttnn.wait_for_event(0, later)
    with pytest.warns(ttnn.HazardWarning, match="same semaphores"):
        gather(second)


def test_config(tmp_path, monkeypatch):
    monkeypatch.setattr(ttnn, "CONFIG", ttnn.Config(ttnn.CONFIG))
    assert ttnn.CONFIG.enable_fast_runtime_mode and ttnn.CONFIG.report_path is None
    with ttnn.manage_config("report_name", "../a b"):
        assert ttnn.CONFIG.report_path == ttnn.CONFIG.root_report_path / "___a_b"
        ttnn.save_config_to_json_file(tmp_path / "config.json")
    assert ttnn.CONFIG.report_name is None
    with pytest.raises(ValueError, match="no setting 'colour'"):
        ttnn.load_config_from_dictionary({"enable_logging": True, "colour": 1})
    assert not ttnn.CONFIG.enable_logging
    (tmp_path / "config.json").write_text((tmp_path / "config.json").read_text(), encoding="utf-8-sig")
    ttnn.load_config_from_json_file(tmp_path / "config.json")
    assert str(ttnn.CONFIG.report_name) == "../a b"
    with pytest.warns(UserWarning, match="compares nothing here.*--compare"):
        ttnn.CONFIG.enable_comparison_mode = True


def test_dictionaries_that_are_read_by_attribute():
    tree = ttnn.dot_access.make_dot_access_dict({"a": {"b": 1}, "c": Counter(d=2)}, ignore_types=Counter)
    assert tree.a.b == 1 and type(tree.c) is Counter and not hasattr(tree, "e")


@pytest.mark.parametrize("row_wise", [False, True])
@pytest.mark.parametrize("units", [0, 5, 12, 24, 29, 100])
def test_work_is_split_among_the_first_cores(units, row_wise):
    apart = ttnn.CoreRangeSet([ttnn.CoreRange((0, 0), (1, 2)), ttnn.CoreRange((4, 1), (6, 2))])
    for grid, cores in (ttnn.CoreCoord(4, 3), ttnn.num_cores_to_corerangeset(12, (4, 3))), (apart, apart):
        count, used, more, less, *shares = ttnn.split_work_to_cores(grid, units, row_wise=row_wise)
        assert count == used.num_cores() == min(units, 12) and more.merge(less) == used.merge(used)
        order = ttnn.corerange_to_cores(cores, None, row_wise)
        taken = [shares[0] * more.contains(each) + shares[1] * less.contains(each) for each in order]
        assert taken == [len(range(at, units, 12)) for at in range(12)] and bool(shares[1]) != less.empty()


def test_a_core_of_a_mesh():
    given = ttnn.MeshCoordinate(1, 0), ttnn.CoreCoord(2, 3)
    core = ttnn.MeshCoreCoord(*given)
    assert (core.device_coord, core.core_coord) == given and core == ttnn.MeshCoreCoord(*given)
    with pytest.raises(TypeError, match="device_coord must be a MeshCoordinate"):
        ttnn.MeshCoreCoord(*given[::-1])


def test_configs_as_json():
    activation = ttnn.UnaryWithParam(ttnn.UnaryOpType.GELU, True)
    for value in (
        config_2d((2, 3), 4, 1, 2, fused_activation=activation),
        width_sharded([32, 64], 4),
        ttnn.L1_MEMORY_CONFIG,
    ):
        assert type(value).from_json(value.to_json()) == value
    fields = json.loads(config_2d((2, 3), 4, 1, 2).to_json())
    assert fields["in0_block_w"] == 4 and fields["compute_with_storage_grid_size"] == {"x": 2, "y": 3}


def test_golden_and_fallback_functions(chip):
    a, b = torch.randn(32, 64).bfloat16(), torch.randn(64, 32).bfloat16()
    assert torch.equal(ttnn.get_golden_function(ttnn.exp)(a, device=chip), a.exp())
    assert torch.equal(ttnn.matmul.golden_function(input_tensor_a=a, input_tensor_b=b, memory_config=None), a @ b)
    norm = ttnn.get_golden_function(ttnn.rms_norm)
    assert torch.equal(norm(a, a[0]), norm(a, weight=a[0])) and not torch.equal(norm(a, a[0]), norm(a))
    assert ttnn.transformer.scaled_dot_product_attention.python_fully_qualified_name.startswith("ttnn.transformer.")
    assert ttnn.from_torch.python_fully_qualified_name == "ttnn.from_torch"
    result = ttnn.get_fallback_function(ttnn.reshape)(put(chip, a), (64, 32))
    assert result.device() is chip and result.layout is TILE and torch.equal(read(result), a.reshape(64, 32).float())
    for activation in ("relu", ttnn.UnaryOpType.RELU, ttnn.UnaryWithParam(ttnn.UnaryOpType.RELU)):
        assert torch.equal(ttnn.operations.activations.get_golden_function_for_activation(activation)(a), a.relu())
    with pytest.raises(RuntimeError, match="open_device has no golden function"):
        ttnn.get_golden_function(ttnn.open_device)


class Tiny(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = torch.nn.Embedding(8, 32), torch.nn.LayerNorm(32)
        self.layers = torch.nn.ModuleList([torch.nn.Linear(32, 64), torch.nn.Linear(64, 32, bias=False)])
        self.head = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Linear(32, 4))


def test_a_models_parameters(chip):
    model, x = Tiny(), torch.randn(32, 32)
    parameters = ttnn.model_preprocessing.preprocess_model_parameters(
        initialize_model=lambda: model,
        convert_to_ttnn=lambda module, name: name != "tiny.head.1",
        custom_preprocessor=lambda module, name, ttnn_module_args: (
            {"own": {"name": name}} if module is model.norm else {}
        ),
        device=chip,
        prefix="tiny",
    )
    assert not model.training and parameters.norm.own.name == "tiny.norm"
    assert parameters.table.weight.layout is ttnn.ROW_MAJOR_LAYOUT and not hasattr(parameters.layers[1], "bias")
    assert list(parameters.head) == [1] and torch.equal(parameters.head[1].weight, model.head[1].weight.T)
    first = copy.copy(parameters.layers[0])
    assert error(read(ttnn.linear(put(chip, x), first.weight, bias=first.bias)), model.layers[0](x).detach()) < 0.02
    assert ttnn.model_preprocessing.preprocess_model(initialize_model=Tiny).norm.bias.shape == [1, 32]


def test_a_graph_follows_tensors_and_memory(chip, tmp_path):
    older = put(chip, torch.ones(64, 32), memory=ttnn.L1_MEMORY_CONFIG)
    ttnn.graph.begin_graph_capture()
    a = ttnn.neg(older)
    b = ttnn.add(a, older)
    a.deallocate()
    ttnn.concat([b, b], -1, memory_config=ttnn.DRAM_MEMORY_CONFIG)
    graph = ttnn.graph.end_graph_capture_to_file(tmp_path / "graph.json")
    assert ttnn.graph.extract_peak_L1_memory_usage(graph) == 2 * 4096
    assert ttnn.graph.extract_resource_usage_per_core(graph).peak_l1 == 2 * 2048
    assert ttnn.graph.extract_output_info(graph) == [ttnn.graph.TensorInfo([64, 64], 8192, ttnn.BufferType.DRAM)]
    assert ttnn.graph.count_intermediate_and_output_tensors(graph) == (2, 1)
    assert [each["node_type"] for each in graph].count("buffer_deallocate") == 2
    neg, add, _ = json.loads((tmp_path / "graph.python_io.json").read_text())
    assert add["input_tensor_ids"] == neg["output_tensor_ids"] + neg["input_tensor_ids"]
    assert __file__ in add["python_stack_trace"][0]


def test_a_graph_counts_circular_buffers_as_the_report_of_memory_does(chip):
    x = put(chip, torch.ones(64, 64))
    with ttnn.memory_use() as seen:
        ttnn.graph.begin_graph_capture()
        x @ x
        usage = ttnn.graph.extract_resource_usage_per_core(ttnn.graph.end_graph_capture())
    assert usage.peak_total == usage.peak_cb == seen.peaks["L1"].circular_buffer_bytes > 0


def test_graphs_and_traces_list_the_calls(chip, tmp_path):
    x = put(chip, torch.ones(32, 32))
    with ttnn.tracer.trace():
        ttnn.graph.begin_graph_capture(ttnn.graph.RunMode.NORMAL)
        ttnn.exp(x)
        result = torch.zeros(3)
        assert ttnn.graph.is_graph_capture_active() and ttnn.tracer.is_tracing_enabled()
        x @ x
        graph = ttnn.graph.end_graph_capture_to_file(tmp_path / "graph.json")
    assert ttnn.graph.extract_calltrace(graph) == ["ttnn.exp", "ttnn.matmul"]
    assert json.loads((tmp_path / "graph.json").read_text())["graph"] == graph
    drawn = [each.get_text() for each in ttnn.tracer.visualize(result).texts]
    assert [re.match(r"[\w.]+", each)[0] for each in drawn] == ["ttnn.exp", "torch.zeros", "ttnn.matmul"]
    ttnn.graph.visualize(graph, file_name=tmp_path / "graph.svg")
    assert "ttnn.matmul" in (tmp_path / "graph.svg").read_text()
    with pytest.raises(ttnn.Refusal, match="begin_graph_capture"):
        ttnn.graph.end_graph_capture()
    with pytest.warns(UserWarning, match="no database"):
        ttnn.graph_report.import_report(tmp_path / "graph.json", tmp_path)


def test_a_signpost_marks_the_profile(chip):
    x = put(chip, torch.ones(32, 32))
    with ttnn.profile() as profile:
        import_module("tracy").signpost("decode\x1b[2J", "step 3")
        ttnn.exp(x)
    assert [(each.op, each.program_config) for each in profile.ops] == [("signpost", "step 3"), ("exp", "")]
    assert "decode" in profile.table() and "\x1b" not in profile.table() and profile.ops[0].line.startswith(__file__)


def test_the_prefetcher_takes_l1_and_checks_its_tensors(chip):
    def cores(x, y, columns):
        return ttnn.CoreRangeSet([ttnn.CoreRange(ttnn.CoreCoord(x, y), ttnn.CoreCoord(x + columns - 1, y))])

    def sharded(layout, memory, shape):
        return ttnn.MemoryConfig(layout, memory, ttnn.ShardSpec(cores(0, 0, 1), shape, ttnn.ShardOrientation.ROW_MAJOR))

    layouts, mapping = ttnn.TensorMemoryLayout, [(ttnn.CoreCoord(0, 0), cores(1, 0, 2))]
    buffer = ttnn.create_global_circular_buffer(chip, mapping, 1_000_000)
    weight = put(chip, torch.ones(32, 64), memory=sharded(layouts.WIDTH_SHARDED, ttnn.BufferType.DRAM, [32, 64]))
    in_l1 = sharded(layouts.HEIGHT_SHARDED, ttnn.BufferType.L1, [1, 8])
    addresses = put(chip, torch.zeros(1, 8, dtype=torch.int32), ttnn.uint32, in_l1, layout=ttnn.ROW_MAJOR_LAYOUT)
    assert ttnn.dram_prefetcher([weight, addresses], num_layers=1, global_cb=buffer).shape == [32, 32]
    with pytest.raises(ttnn.Refusal, match=r"tensors\[0\]"):
        ttnn.dram_prefetcher([addresses, addresses], num_layers=1, global_cb=buffer)
    with pytest.raises(ttnn.Refusal, match="L1"):
        ttnn.create_global_circular_buffer(chip, mapping, 1_000_000)
    del buffer
    assert ttnn.create_global_circular_buffer(chip, mapping, 1_000_000).size() == 1_000_000


CONFTEST = """
import pytest, ttnn, ttnn.database
from ttnn.device import Arch
from tracy import Profiler, signpost

CHIPS = ttnn.get_device_ids()

@pytest.fixture
def device():
    chip = ttnn.CreateDevice(device_id=CHIPS[-1], dispatch_core_config=ttnn.DispatchCoreConfig(None, None, None))
    yield chip
    ttnn.ReadDeviceProfiler(chip)
    ttnn.tracer.disable_tracing()
    ttnn.CloseDevice(chip)
"""
TESTS = """
import pytest, ttnn

def test_own_fixture(device):
    assert device.get_device_ids() == [1] and ttnn.cluster.get_cluster_type() == ttnn.cluster.ClusterType.N300

def test_default_mesh(mesh_device):
    assert list(mesh_device.shape) == [1, 2]

@pytest.mark.parametrize("mesh_device", [8], indirect=True)
def test_too_large(mesh_device):
    raise AssertionError
"""


def test_a_checkouts_own_conftest_sees_the_machine(tmp_path):
    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "test_it.py").write_text(TESTS)
    (tmp_path / "ttnn").mkdir()  # as in tt-metal, where it holds the vendor's source
    with_plugin = python("-m", "pytest", "-p", "meshtwin.pytest_plugin", "--machine=n300", cwd=tmp_path)
    assert "2 passed, 1 skipped" in output_of(with_plugin)
    assert "1 passed" in output_of(meshtwin("run", "--machine", "n300", "-m", "pytest", "-k", "own", cwd=tmp_path))


def test_a_composer_of_one_part_ignores_its_dims(open_mesh):
    mesh = open_mesh(1, 2)
    x = ttnn.from_torch(torch.eye(4), device=mesh)

    def joined(*shape):
        config = ttnn.MeshComposerConfig([0, 0], ttnn.MeshShape(*shape))
        return ttnn.to_torch(x, mesh_composer=ttnn.create_mesh_composer(mesh, config))

    assert torch.equal(joined(1, 1), torch.eye(4))
    with pytest.raises(ttnn.Refusal, match="twice"):
        joined(1, 2)


def test_readers_of_the_vendors_profiler_fail_only_when_they_are_called(tmp_path):
    (script := tmp_path / "perf.py").write_text(
        "from tracy.process_model_log import run_device_profiler\nprint('imported')\nrun_device_profiler('x', 'y')"
    )
    done = meshtwin("run", script)
    assert done.stdout == "imported\n" and "run_device_profiler is not implemented" in done.stderr


def test_reports_list_buffers_and_the_pages_in_l1(chip):
    reports, l1 = ttnn._ttnn.reports, ttnn.L1_MEMORY_CONFIG
    tiles, rows = put(chip, torch.ones(64, 32)), put(chip, torch.ones(3, 20), memory=l1, layout=ttnn.ROW_MAJOR_LAYOUT)
    assert {each.address for each in reports.get_buffers([chip])} == {tiles.buffer_address(), rows.buffer_address()}
    assert [(each.page_index, each.page_size) for each in reports.get_buffer_pages(chip)] == [(0, 40), (1, 40), (2, 40)]
    rows.deallocate()
    assert reports.get_buffer_pages(chip) == []


def test_all_buffers_are_freed_at_once(chip):
    kept = [put(chip, torch.ones(32, 32), memory=each) for each in (ttnn.DRAM_MEMORY_CONFIG, ttnn.L1_MEMORY_CONFIG)]
    address = kept[0].buffer_address()
    ttnn.device.DeallocateBuffers(chip)
    assert not any(each.is_allocated() for each in kept)
    assert put(chip, torch.ones(32, 32)).buffer_address() == address


def test_the_cores_beside_the_banks_are_the_simulators():
    with ttnn.machine("n150"), ttnn.manage_device(0) as card:
        cores = ttnn.device.get_optimal_dram_bank_to_logical_worker_assignment(card, ttnn.NOC.NOC_0)
    assert " ".join(f"{each.x}-{each.y}" for each in cores) == "3-7 0-0 0-4 0-5 4-0 7-3 4-1 4-7 4-6 4-2 4-4 4-5"


def test_the_golden_quotient_takes_its_rounding_mode_by_position():
    assert ttnn.get_golden_function(ttnn.div)(torch.tensor([7.0]), torch.tensor([2.5]), "trunc").tolist() == [2.0]
