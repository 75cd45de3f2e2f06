"""The cost rules, against docs/spec/time.md and against silicon.

`measured.csv` has a few calls that other people timed. They are from Tenstorrent's repositories, under Apache-2.0:
tt-metal (the GEMM report, `perf_modeling`, the Llama-3.1-8B autoport, and Llama-70B's tests for a Galaxy), tt-mlir
(`ds-perf`) and ttnn-visualizer (the SegFormer report). The column `spec_us` is the page's own answer.
"""

import runpy
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

import meshtwin as ttnn
from helpers import ROOT, ROW_MAJOR, captured, put

pytestmark = pytest.mark.filterwarnings("ignore::meshtwin.UnverifiedWarning", "ignore::meshtwin.HazardWarning")
SILICON = runpy.run_path(str(ROOT / "benchmarks" / "silicon.py"))
ROWS = SILICON["read"](Path(__file__).with_name("measured.csv"))


@pytest.mark.parametrize("row", ROWS, ids=[f"{each['op']}-{each['card']}" for each in ROWS])
def test_a_measured_call_has_the_pages_time(row):
    assert SILICON["estimate_us"](row) == pytest.approx(float(row["spec_us"]), rel=0.005)


def rebuilt(op, inputs, output, args=""):
    row = {"card": "n150", "mesh": "1x1", "op": op, "inputs": inputs, "output": output, "args": args}
    return SILICON["estimate_us"](row)


def test_the_benchmark_rebuilds_forms_that_the_table_lacks():
    x, row, w = "32x1024:bf16:dram", "1x1024:bf16:dram", "1024x1024:bf8:dram"
    assert rebuilt("matmul", f"{x} {w}", x, "act=gelu") > rebuilt("matmul", f"{x} {w}", x)
    assert rebuilt("layer_norm", f"{x} {x} {row} {row}", x) > rebuilt("layer_norm", f"{x} {row} {row}", x)
    assert rebuilt("leaky_relu", x, x) == rebuilt("relu", x, x)
    assert rebuilt("sum", x, row) == rebuilt("sum", x, row, "dim=-2")
    shards, config = "32x1024:bf16:width/32x128", "config=dram_sharded in0_block_w=4 per_core=1x4"
    assert rebuilt("matmul", f"{shards} {w}_width {row}", shards, config) > 0


def test_the_benchmark_takes_a_view_which_has_no_time(tmp_path):
    call = "n150,1x1,reshape,64x64:bf16:dram,2x32x64:bf16:dram,,1.5,0"
    (table := tmp_path / "timings.csv").write_text(f"card,mesh,op,inputs,output,args,us,spec_us\n{call}\n")
    (row,) = SILICON["read"](table)
    assert SILICON["is_met"](row, SILICON["estimate_us"](row))


def timed(action):
    with ttnn.profile() as profile:
        action()
    return [each for each in profile.ops if each.bound]


def test_each_bound_is_named(ring):
    with ttnn.dry_run():
        big, row = put(ring, torch.empty(4096, 4096, device="meta")), put(ring, torch.empty(32, 4096, device="meta"))
        in_l1 = put(ring, torch.empty(2048, 2048, device="meta"), memory=ttnn.L1_MEMORY_CONFIG)
        calls = {
            "math": lambda: ttnn.exp(in_l1),
            "DRAM": lambda: row @ big,
            "NoC": lambda: ttnn.clone(in_l1),
            "link": lambda: ttnn.all_gather(row, -1),
            "host": lambda: ttnn.neg(row),
        }
        assert [timed(each)[0].bound for each in calls.values()] == list(calls)


def test_the_host_delays_only_ops_outside_a_trace_whose_queue_is_empty(chip, monkeypatch):
    monkeypatch.setenv("MESHTWIN_HOST_US", "100")
    with ttnn.dry_run():
        small, big = put(chip, torch.ones(32, 32)), put(chip, torch.empty(4096, 4096, device="meta"))
        first, second = timed(lambda: ttnn.neg(ttnn.neg(small)))
        assert (first.gap_seconds, first.device_seconds + second.gap_seconds) == pytest.approx((100e-6, 100e-6))
        assert timed(lambda: (ttnn.neg(big), ttnn.neg(small)))[1].gap_seconds == 0.7e-6
        assert timed(lambda: (ttnn.neg(big), ttnn.synchronize_device(chip), ttnn.neg(small)))[1].bound == "host"
        replayed = timed(captured(chip, lambda: ttnn.neg(ttnn.neg(small)))[1])
    assert [(each.gap_seconds, each.device_seconds) for each in replayed] == [(0.7e-6, first.device_seconds)] * 2


def test_an_op_without_a_rule_is_unknown_and_a_transfer_is_left_out(chip):
    with ttnn.profile() as profile:
        ttnn.topk(put(chip, torch.randn(1, 1, 32, 64)), 32)
    assert [(each.device_seconds, each.bound) for each in profile.ops] == [(None, ""), (None, "unknown")]
    assert "unknown" in profile.table()


def test_attention_follows_the_positions_in_a_tensor_whether_dry_or_traced(chip):
    def seconds(mode):
        with mode():
            q, cache = put(chip, torch.zeros(1, 2, 4, 32)), put(chip, torch.zeros(2, 1, 1024, 32))
            positions = put(chip, torch.tensor([31, 31]), ttnn.int32, layout=ROW_MAJOR)
            config = ttnn.SDPAProgramConfig(compute_with_storage_grid_size=(2, 1), q_chunk_size=0, k_chunk_size=32)

            def attend(**where):
                decode = ttnn.transformer.scaled_dot_product_attention_decode
                return decode(q, cache, cache, program_config=config, **where)

            replay = captured(chip, lambda: (attend(cur_pos_tensor=positions), ttnn.plus_one(positions)))[1]
            found = timed(replay)[:1]
            ttnn.copy_host_to_device_tensor(ttnn.from_torch(torch.tensor([900, 900]), ttnn.int32), positions)
            found += timed(replay)[:1] + timed(lambda: [attend(cur_pos=[each] * 2) for each in (32, 900)])
        return [each.device_seconds for each in found]

    early, late, *listed = ordinary = seconds(nullcontext)
    assert [early, late] == listed and late > 1.1 * early and seconds(ttnn.dry_run) == ordinary
