"""`compare()`: what it finds, what it follows, and what it leaves alone."""

import dataclasses
import gc
import json
import sys
import warnings
from html.parser import HTMLParser
from importlib import import_module
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import meshtwin as ttnn
from decoding import indices
from examples import DEVICES, declarations
from helpers import L1, ROOT, TILE, parts, put, read
from ideals import ROUNDING, Trial
from meshtwin import _alias
from meshtwin.ops._define.declaration import DECLARED

pytestmark = pytest.mark.filterwarnings("ignore::meshtwin.UnverifiedWarning")
Fidelity = ttnn.MathFidelity


def config(fidelity=Fidelity.HiFi4, **more):
    return ttnn.WormholeComputeKernelConfig(math_fidelity=fidelity, **more)


CAREFUL = config(fp32_dest_acc_en=True)


def off(actual, ideal):
    return float((actual - ideal).norm() / ideal.norm())


def block(mesh, matmul=CAREFUL, norm=CAREFUL, weight=ttnn.bfloat16, terms=ttnn.bfloat16):
    torch.manual_seed(0)
    x = put(mesh, torch.randn(1, 1, 32, 8192))
    gain = put(mesh, torch.ones(1, 8192))
    w = ttnn.from_torch(
        torch.randn(8192, 256 * 8), weight, layout=TILE, device=mesh, mesh_mapper=ttnn.ShardTensorToMesh(mesh, 1)
    )
    y = ttnn.matmul(ttnn.rms_norm(x, weight=gain, compute_kernel_config=norm), w, compute_kernel_config=matmul)
    return ttnn.experimental.reduce_scatter_minimal_async(
        ttnn.typecast(y, terms),
        dim=3,
        multi_device_global_semaphore=counters(mesh, 3),
        barrier_semaphore=counters(mesh, 1)[0],
        topology=ttnn.Topology.Linear,
    )


def counters(mesh, count):
    return [
        ttnn.create_global_semaphore(mesh, ttnn.num_cores_to_corerangeset(1, ttnn.CoreCoord(8, 8)), 0)
        for _ in range(count)
    ]


@pytest.mark.parametrize(
    ("fault", "op", "remedy", "mended"),
    [
        (
            {"matmul": config(Fidelity.LoFi, fp32_dest_acc_en=True)},
            "matmul",
            "math_fidelity=HiFi2",
            {"matmul": config(Fidelity.HiFi2, fp32_dest_acc_en=True)},
        ),
        ({"norm": None}, "rms_norm", "math_fidelity=HiFi3, fp32_dest_acc_en=True", {}),
        ({"weight": ttnn.bfloat4_b}, "from_torch", "dtype=bfloat8_b", {"weight": ttnn.bfloat8_b}),
        ({"terms": ttnn.bfloat8_b}, "reduce_scatter_minimal_async", "its tensors in bfloat16", {}),
    ],
    ids=["lofi", "norm", "bfloat4", "sum"],
)
def test_a_planted_fault_ranks_first_and_its_remedy_mends_it(ring, fault, op, remedy, mended):
    with ttnn.compare() as report:
        block(ring, **fault)
    with ttnn.compare() as after:
        block(ring, **mended)
    worst = report.lines[0]
    assert (worst.file, worst.op, worst.remedies[0].change) == (__file__, op, remedy)
    (now,) = (each for each in after.lines if (each.line, each.op) == (worst.line, op))
    assert worst.remedies[0].own_error == pytest.approx(now.own_error, rel=0.2)
    assert now.own_error < worst.own_error / 3
    assert f"with {remedy}: " in report.table()
    assert [each.own_error for each in report.lines] == sorted((each.own_error for each in report.lines), reverse=True)


def test_attention_without_a_program_config_is_mended(chip):
    def worst(**options):
        torch.manual_seed(0)
        with ttnn.compare() as report:
            q, k, v = (put(chip, torch.randn(1, 2, 64, 64)) for _ in range(3))
            ttnn.transformer.scaled_dot_product_attention(q, k, v, **options)
        return report.lines[0]

    before = worst()
    remedy = before.remedies[0]
    assert remedy.change == "math_fidelity=HiFi3, fp32_dest_acc_en=True, math_approx_mode=False, exp_approx_mode=False"
    program = ttnn.SDPAProgramConfig(
        compute_with_storage_grid_size=(8, 8), q_chunk_size=32, k_chunk_size=32, exp_approx_mode=False
    )
    after = worst(
        program_config=program,
        compute_kernel_config=config(Fidelity.HiFi3, fp32_dest_acc_en=True, math_approx_mode=False),
    )
    assert remedy.own_error == pytest.approx(after.own_error) and after.own_error < before.own_error / 5


def test_the_fault_of_wormholes_register_is_mended_by_a_lower_fidelity(chip):
    a, b = torch.zeros(1, 96), torch.zeros(96, 1)
    a[0, :3], b[:3, 0] = torch.tensor([-129, 128, 1]) / 2**16, torch.tensor([129, 129, 128]) / 2**7  # sums to -2^-23
    a[0, 32:34], b[32:34, 0] = 1, torch.tensor([1, -1])  # which is then one last place
    a[0, 64], b[64, 0] = 1, 1
    with ttnn.compare() as report:
        ttnn.matmul(put(chip, a), put(chip, b), compute_kernel_config=CAREFUL)
    worst = report.lines[0]
    assert worst.own_error > 1 and worst.remedies[0].own_error < 1e-6
    assert worst.remedies[0].change == "math_fidelity=HiFi3"


@pytest.mark.parametrize("on_the_host", [False, True])
def test_a_conversions_remedy_covers_every_part(ring, on_the_host):
    values, mapper = torch.randn(8, 32, 32), ttnn.ShardTensorToMesh(ring, 0)
    values[0] = 0
    with ttnn.compare() as report:
        if on_the_host:
            ttnn.to_dtype(ttnn.from_torch(values, ttnn.float32, layout=TILE, mesh_mapper=mapper), ttnn.bfloat4_b)
        else:
            put(ring, values, ttnn.bfloat4_b, dim=0)
    remedy = report.lines[0].remedies[0]
    assert remedy.change == "dtype=bfloat8_b"
    assert remedy.own_error == pytest.approx(off(read(ttnn.from_torch(values, ttnn.bfloat8_b)), values), rel=0.05)


def test_the_caller_of_a_helper_is_named(chip):
    with ttnn.compare() as report:
        x = put(chip, torch.randn(32, 32))
        w, line = put(chip, torch.randn(32, 32), ttnn.bfloat4_b), sys._getframe().f_lineno
        x @ w
    assert f"off, when called from test_compare.py:{line}\n" in report.table()
    assert f"from test_compare.py:{line}" in [each.via for each in report.memory.peaks["DRAM"].tensors]


def test_the_figures_are_those_that_pytorch_gives(chip):
    a, b = torch.randn(64, 96), torch.randn(96, 40) + 1
    with ttnn.compare() as report:
        x, w = put(chip, a, ttnn.bfloat8_b), put(chip, b, ttnn.bfloat4_b)
        y = read(ttnn.linear(x, w, activation="relu"))
    upload, _, call = report.calls
    ideal, own = (a @ b).relu(), (read(x) @ read(w)).relu()
    assert upload.own_error == upload.accumulated_error == pytest.approx(off(read(x), a), rel=1e-3)
    assert (call.own_error, call.accumulated_error) == pytest.approx((off(y, own), off(y, ideal)), rel=1e-3)
    assert call.pcc == pytest.approx(float(torch.corrcoef(torch.stack([y, ideal]).flatten(1))[0, 1]), abs=1e-5)


def test_an_offered_remedy_fits_beside_the_programs_tensors(chip):
    """In float32 the product would not."""
    hog = ttnn.empty([64 * 32, 620 * 32], layout=TILE, device=chip, memory_config=L1)
    x, w = put(chip, torch.randn(2048, 32), ttnn.bfloat16), put(chip, torch.randn(32, 1024), ttnn.bfloat16)
    offered = []
    for _ in range(2):
        with ttnn.compare() as report:
            ttnn.matmul(x, w, memory_config=L1, compute_kernel_config=config(Fidelity.LoFi))
        offered.append({each.change for each in report.lines[0].remedies})
        ttnn.deallocate(hog)
    assert "dtype=float32" in offered[1] - offered[0] and "math_fidelity=HiFi4" in offered[0]


def test_ideals_follow_shards_views_destinations_and_collectives(open_mesh, tmp_path):
    mesh, a = open_mesh(2, 2), torch.randn(1, 1, 64, 128)
    mapper = ttnn.ShardTensor2dMesh(mesh, (2, 2), (2, 3))
    cache = {"layout": ttnn.TILE_LAYOUT, "mesh_mapper": mapper, "cache_file_name": tmp_path / "a"}
    ttnn.as_tensor(a, ttnn.bfloat8_b, **cache)
    with ttnn.compare() as report:
        source = a.clone()
        cached = ttnn.as_tensor(source, ttnn.bfloat8_b, device=mesh, memory_config=ttnn.DRAM_MEMORY_CONFIG, **cache)
        split = ttnn.distribute_tensor(ttnn.from_torch(source, ttnn.bfloat8_b), mapper, mesh)
        source.zero_()
        into = ttnn.zeros([1, 1, 32, 64], ttnn.bfloat8_b, TILE, mesh)
        view = ttnn.reshape(into, [32, 64])
        ttnn.mul(cached, split, input_tensor_a_activations=[ttnn.UnaryOpType.SILU], output_tensor=into)
        whole = ttnn.all_reduce(ttnn.all_gather(view, 0, cluster_axis=0), cluster_axis=1)
        back = ttnn.to_device(ttnn.from_device(whole), mesh)[:, 32:]
        expected = sum((F.silu(a) * a)[0, 0].chunk(2, 1))[:, 32:]
        torch.testing.assert_close(report.ideal(back), [expected] * 4)
        torch.testing.assert_close(report.ideal(ttnn.get_device_tensors(cached)[3]), [a[..., 32:, 64:]])
        joined = ttnn.aggregate_tensor(cached, ttnn.ConcatMesh2dToTensor(mesh, (2, 2), (2, 3)))
        torch.testing.assert_close(report.ideal(joined), [a])
    assert not report.gaps
    with pytest.raises(ValueError, match="inside the with block"):
        report.ideal(back)


def test_padding_that_a_view_shows_is_its_own_ideal(chip):
    a = torch.randn(2, 5, 64)
    with ttnn.compare() as report:
        x = ttnn.from_torch(a, ttnn.bfloat16, layout=TILE, device=chip, pad_value=2)
        shown = ttnn.reshape(x, ttnn.Shape([2, 32, 64]), ttnn.Shape([2, 32, 64]))
        torch.testing.assert_close(report.ideal(ttnn.neg(shown)), [-F.pad(a, (0, 0, 0, 27), value=2)])


def test_ideals_follow_a_cache_through_a_trace(open_mesh):
    mesh, q, rows = open_mesh(1, 2, trace_region_size=1 << 20), torch.randn(1, 1, 4, 64), torch.randn(3, 1, 1, 1, 64)
    on_a_core = ttnn.create_sharded_memory_config([32, 64], ttnn.CoreGrid(x=1, y=1), ttnn.ShardStrategy.HEIGHT)
    spare, start = put(mesh, torch.zeros(1, 1, 64, 64), ttnn.bfloat8_b), indices(mesh, [0])
    ttnn.experimental.paged_update_cache(spare, put(mesh, rows[0], memory=on_a_core), update_idxs_tensor=start)
    ttnn.transformer.scaled_dot_product_attention_decode(put(mesh, q), spare, spare, cur_pos_tensor=start)
    with ttnn.compare() as report:
        cache, row, query = (
            put(mesh, torch.zeros(1, 1, 64, 64), ttnn.bfloat8_b),
            put(mesh, rows[0], memory=on_a_core),
            put(mesh, q),
        )
        before = ttnn.clone(cache)
        position = put(mesh, torch.tensor([0]), ttnn.int32, layout=ttnn.ROW_MAJOR_LAYOUT)
        trace = ttnn.begin_trace_capture(mesh)
        ttnn.experimental.paged_update_cache(cache, row, update_idxs_tensor=position)
        out = ttnn.transformer.scaled_dot_product_attention_decode(query, cache, cache, cur_pos_tensor=position)
        ttnn.end_trace_capture(mesh, trace)
        for at, values in enumerate(rows):
            ttnn.copy_host_to_device_tensor(ttnn.from_torch(values, ttnn.bfloat16, layout=TILE), row)
            ttnn.copy_host_to_device_tensor(ttnn.from_torch(torch.tensor([at]), ttnn.int32), position)
            ttnn.execute_trace(mesh, trace)
        keys = rows.view(3, 64)
        torch.testing.assert_close(report.ideal(out), [(q @ keys.T / 8).softmax(-1) @ keys] * 2)
        assert not report.ideal(before)[0].any()
    (update,) = (each for each in report.lines if each.op == "paged_update_cache")
    assert len(update.calls) == 3 and 0.003 < update.own_error < 0.03 and not report.gaps
    expected = parts(out)
    for _ in range(3):
        ttnn.execute_trace(mesh, trace)
    torch.testing.assert_close(parts(out), expected, rtol=0, atol=0)
    with ttnn.compare() as later:
        ttnn.execute_trace(mesh, trace)
    assert [each.op for each in later.gaps] == ["execute_trace"]


def test_a_long_run_keeps_its_worst_call_exact(ring):
    a = torch.randn(8, 32, 32)
    with ttnn.compare() as report:
        x, large = put(ring, a, dim=0), put(ring, a * 4, dim=0)
        results = [ttnn.softmax(large if at == 110 else x, -1) for at in range(120)]
    (line,) = (each for each in report.lines if each.op == "softmax")
    errors = [
        off(torch.cat(parts(results[at])), torch.cat(parts(source)).softmax(-1))
        for at, source in [(0, x), (110, large)]
    ]
    assert len(line.calls) == 120 and line.calls[0].own_error == pytest.approx(errors[0], rel=1e-3)
    assert any(line.own_error == pytest.approx(each, rel=1e-3) for each in errors)


def test_the_first_nan_is_named_and_a_mask_is_not(chip):
    with ttnn.compare() as report:
        mask = put(chip, torch.full((32, 32), torch.finfo(torch.float32).min).triu(1))
        scores = ttnn.softmax(put(chip, torch.randn(32, 32)) + mask, -1)
        assert report.first_nonfinite is None
        ttnn.neg(ttnn.log(scores - 2))
    assert report.first_nonfinite.op == "log" and "The first " in report.table()


def test_an_ideal_that_fails_is_a_gap_and_nothing_more(chip):
    broken = dataclasses.replace(DECLARED["exp"], ideal=lambda: None)
    with mock.patch.dict(DECLARED, exp=broken), ttnn.compare() as report:
        y = ttnn.exp(put(chip, torch.randn(32, 32)))
        torch.testing.assert_close(report.ideal(y * 2), [2 * read(y)])
    assert [each.op for each in report.gaps] == ["exp"] and "exp, 1 call: its ideal cannot" in report.table()


def test_the_program_sees_no_difference(open_mesh):
    def observed(watch):
        mesh = open_mesh(1, 8)
        with warnings.catch_warnings(record=True) as warned, ttnn.profile() as profile:
            with watch, torch.inference_mode(), torch.autocast("cpu"):
                y = block(mesh, norm=None, terms=ttnn.bfloat8_b)
            state = ttnn.get_memory_view(mesh, ttnn.BufferType.L1), y.buffer_address(), mesh.num_program_cache_entries()
        return state, [x.tolist() for x in parts(y)], [x.op for x in profile.ops], len(warned), torch.rand(1)

    assert observed(ttnn.compare()) == observed(torch.no_grad())


def test_an_ideal_is_freed_with_its_tensor(chip):
    def arrays():
        gc.collect()
        return sum(type(each) is torch.Tensor and each.shape == (33, 47) for each in gc.get_objects())

    with ttnn.compare():
        x = put(chip, torch.randn(33, 47))
        held = [x + 1 for _ in range(10)]
        before = arrays()
        for each in held[:5]:
            ttnn.deallocate(each)
        del held[5:]
        assert before - arrays() == 20  # an ideal, and the actual values
    assert arrays() == 0


def test_a_layers_calls_are_told_apart(ring):
    weights = [ttnn.nn.LazyWeight(torch.randn(256, 256) / 16, device=ring) for _ in range(3)]
    with ttnn.compare() as report:
        ttnn.nn.MLP1D(*weights)(put(ring, torch.randn(1, 1, 32, 256)), "decode")
    products = [each for each in report.lines if each.op == "linear"]
    assert len({each.via for each in products}) == 3 and all("from test_compare.py:" in each.via for each in products)
    assert any("mlp" in each.file for each in report.memory.peaks["L1"].tensors)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text, self.links, self.ids = set(), "", set(), set()
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links |= {value for name, value in attributes if name in ("href", "src")}
        self.ids |= {f"#{value}" for name, value in attributes if name == "id"}

    def handle_data(self, data):
        self.text += data


def test_the_files_keep_source_as_text(chip, tmp_path):
    line = 'y = ttnn.reciprocal(put(chip, torch.zeros(32, 32)))  # </code><script>alert("é")</script> {{ 7*7 }}'
    script = tmp_path / '<img src="x">.py'
    script.write_bytes(f"# coding: latin-1\r\n{line}\r\n".encode("latin-1"))
    with ttnn.compare() as report:
        exec(compile(script.read_bytes(), str(script), "exec"), globals(), {"chip": chip})
    report.write_html(tmp_path / "page.html")
    report.write_json(tmp_path / "report.json")
    page = Page((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert line in page.text and page.tags.isdisjoint({"script", "img", "link"}) and page.links <= page.ids
    document = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    assert document["first_nonfinite"]["line"] == 2
    assert [(x["file"], x["line"], x["op"]) for x in document["lines"]] == [
        (x.file, x.line, x.op) for x in report.lines
    ]


def test_an_empty_run_has_reports(tmp_path):
    with ttnn.compare() as report:
        pass
    report.write_html(tmp_path / "page.html")
    assert "nothing to compare" in report.table() and "no memory" in report.memory.table()


def test_every_example_is_followed(open_mesh):
    mesh, problems = open_mesh(1, DEVICES, "FABRIC_1D_RING", l1_small_size=1 << 15), []
    for name, declaration in declarations().items():
        trial = Trial(declaration, declaration.examples[-1], mesh, ttnn.bfloat16)
        with ttnn.compare() as report:
            trial.run()
        bound = ROUNDING[ttnn.bfloat8_b] + declaration.error
        problems += [(name, each) for each in (*report.gaps, *(x for x in report.calls if x.own_error > bound))]
    assert not problems


# Where the chip leaves the plain meaning, or a case's values are chosen to be extreme.
ODD = (
    "special",
    "odd",
    "unsafe",
    "decode-mask",
    "short-tables",
    "sharded-residual",
    "infinite",
    "apart",
    "embedding-tile",
)
QUICK = ["movement", "norms", "heads", "collectives_generic", "matmul_variants"]
OTHERS = ["reductions", "attention", "decoder", "field", "matmul", "collectives", "collectives_ring", "mlp2d", "fused"]


@pytest.mark.parametrize("group", [*QUICK, *(pytest.param(each, marks=pytest.mark.slow) for each in OTHERS)])
def test_recordings_keep_their_bits_and_meet_their_ideals(open_mesh, group):
    _alias.install()
    harness, folder = import_module("harness"), ROOT / "conformance" / "recordings" / group
    cases = harness.selected(folder, skip=["llama"])
    replays, problems = harness.replay(import_module(f"cases.{group}"), folder, cases), {}
    for _ in cases:
        with ttnn.compare() as report:
            case, problem = next(replays)
            far = [each for each in report.lines if each.own_error > (0.5 if "bfloat4" in each.result else 0.12)]
        problems[case] = problem or (not any(each in case for each in ODD) and (far or report.gaps))
    assert {case: each for case, each in problems.items() if each} == {}
