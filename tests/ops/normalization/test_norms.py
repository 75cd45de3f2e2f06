"""What the recordings of the norms do not show: meshes, the choice of kernel, L1, and what TTNN lets through."""

import warnings

import pytest
import torch

import meshtwin as ttnn
from helpers import DRAM, L1, ROW_MAJOR, TILE, compute, error, parts, put, read, width_sharded

WIDE = compute(wide=True)
L1_BYTES = 1_393_312
pre, post = ttnn.rms_norm_pre_all_gather, ttnn.rms_norm_post_all_gather


@pytest.fixture(autouse=True)
def no_silent_guess(seeded_and_strict, monkeypatch):
    monkeypatch.setattr("meshtwin.runtime.guesses._admitted", set())
    warnings.simplefilter("error", ttnn.UnverifiedWarning)


def ideal(x):
    return x * x.square().mean(-1, keepdim=True).rsqrt()


def randn(mesh, *shape, dtype=ttnn.bfloat16, memory=None, layout=TILE):
    return put(mesh, torch.randn(shape), dtype, memory, layout=layout)


def sharded(shard, *corners, kind="WIDTH", order="ROW_MAJOR"):
    cores = ttnn.CoreRangeSet([ttnn.CoreRange(*each) for each in corners])
    layout = ttnn.TensorMemoryLayout[f"{kind}_SHARDED"]
    return ttnn.MemoryConfig(layout, ttnn.BufferType.L1, ttnn.ShardSpec(cores, shard, ttnn.ShardOrientation[order]))


def blocks(grid=(4, 1), subblock_w=1, block_h=1, block_w=2, inplace=False):
    return ttnn.LayerNormShardedMultiCoreProgramConfig(
        compute_with_storage_grid_size=grid, subblock_w=subblock_w, block_h=block_h, block_w=block_w, inplace=inplace
    )


def on_four_cores(mesh):
    return randn(mesh, 1, 1, 32, 256, memory=width_sharded([32, 64], 4))


def taking_l1(mesh, leaving):
    """A tensor below which at most so many bytes are free, and less than a tile fewer."""
    width = -((leaving - L1_BYTES) // 2048) * 32
    return ttnn.empty([32, width], ttnn.bfloat16, TILE, mesh, width_sharded([32, width], 1))


def streams(mesh, width, residual=False, **options):
    """A row-major weight keeps the resident kernel, whose squares at LoFi have other bits."""
    x, ones = randn(mesh, 1, 1, 4, width), torch.ones(1, 1, width // 32, 32)
    options |= {"residual_input_tensor": x} if residual else {}
    resident = read(ttnn.rms_norm(x, weight=put(mesh, ones, layout=ROW_MAJOR), **options))
    return not torch.equal(read(ttnn.rms_norm(x, weight=put(mesh, ones.flatten()), **options)), resident)


@pytest.mark.parametrize(
    ("wide", "residual", "widest"), [(False, False, 6400), (True, False, 4736), (False, True, 5888), (True, True, 3712)]
)
def test_the_widest_resident_rows(chip, wide, residual, widest):
    config = compute("LoFi", wide)
    assert not streams(chip, widest, residual, compute_kernel_config=config)
    assert streams(chip, widest + 32, residual, compute_kernel_config=config)


def test_other_tensors_in_l1_choose_the_kernel(chip):
    """A row of 1,024 needs 290,816 bytes."""
    config = compute("LoFi")
    assert not streams(chip, 1024, compute_kernel_config=config)
    other = taking_l1(chip, leaving=300_000)
    assert streams(chip, 1024, compute_kernel_config=config)
    other.deallocate()
    assert not streams(chip, 1024, compute_kernel_config=config)


def test_a_result_in_l1_that_decides_the_kernel_is_a_guess(chip):
    x, weight, _other = randn(chip, 32, 1024), randn(chip, 1024), taking_l1(chip, leaving=308_000)
    ttnn.rms_norm(x, weight=weight)
    with pytest.raises(ttnn.UnverifiedWarning, match="lowest place in L1"):
        ttnn.rms_norm(x, weight=weight, memory_config=L1)


def test_the_default_is_too_small_on_wide_rows(chip):
    x = randn(chip, 32, 4096)
    assert 0.01 < 1 - read(ttnn.rms_norm(x)).norm() / ideal(read(x)).norm() < 0.03
    assert error(read(ttnn.rms_norm(x, compute_kernel_config=WIDE)), ideal(read(x))) < 0.004


BUFFERS = {
    "resident": (lambda x, w, s: ttnn.rms_norm(x, weight=w), DRAM, 143_360),
    "sharded": (lambda x, w, s: ttnn.rms_norm(x, weight=w), width_sharded([32, 64], 4), 34_816),
    "first half": (lambda x, w, s: pre(x), DRAM, 69_632),
    "second half": (lambda x, w, s: post(x, s, weight=w), DRAM, 81_920),
}


@pytest.mark.parametrize(("call", "memory", "size"), BUFFERS.values(), ids=BUFFERS)
def test_buffers_count_against_l1(chip, call, memory, size):
    x, weight = randn(chip, 1, 1, 32, 256, memory=memory), randn(chip, 1, 1, 8, 32, layout=ROW_MAJOR)
    stats, shards = randn(chip, 1, 1, 32, 128), 2 * 4096 * memory.is_sharded()
    other = taking_l1(chip, leaving=size + shards + 2048)
    call(x, weight, stats)
    other.deallocate()
    other = taking_l1(chip, leaving=size + shards - 1)
    with pytest.raises(ttnn.Refusal, match=f"need {size:,} bytes of L1.*below the L1 tensor"):
        call(x, weight, stats)


@pytest.mark.parametrize("op", [ttnn.rms_norm, ttnn.layer_norm])
@pytest.mark.parametrize("grid", [(8, 1), (4, 2)])
def test_a_shards_rows_are_counted_with_their_padding(chip, op, grid):
    """Each tile row starts at another core, and matrices of 40 rows take two. Unequal parts show the order."""
    values = torch.randn(2, 1, 64, 256) * torch.rand(2, 1, 64, 8).repeat_interleave(32, -1)
    memory, config = width_sharded([128, 32], *grid), compute()
    whole = read(op(put(chip, values.reshape(128, 256), memory=memory), compute_kernel_config=config))
    ragged = read(op(put(chip, values[..., :40, :], memory=memory), compute_kernel_config=config))
    assert torch.equal(ragged, whole.reshape(2, 1, 64, 256)[..., :40, :])
    last = put(chip, values[1, 0, 32:], memory=width_sharded([32, 32], *grid))
    assert not torch.equal(read(op(last, compute_kernel_config=config)), whole[96:])


@pytest.mark.parametrize(("order", "corner"), [("ROW_MAJOR", (2, 1)), ("COL_MAJOR", (1, 2))])
def test_each_line_of_block_shards_sums_alone(chip, order, corner):
    values, memory = torch.randn(192, 192), sharded([96, 64], ((0, 0), corner), kind="BLOCK", order=order)
    lines = [read(ttnn.rms_norm(put(chip, each, memory=width_sharded([96, 64], 3)))) for each in values.split(96)]
    assert torch.equal(read(ttnn.rms_norm(put(chip, values, memory=memory))), torch.cat(lines))


@pytest.mark.parametrize("op", [ttnn.rms_norm, ttnn.layer_norm])
@pytest.mark.parametrize("shape", [(1,), (70,), (3, 1), (2, 1, 3, 5, 33), (0, 64), (4, 0)])
def test_any_shape(chip, op, shape):
    x = randn(chip, *shape)
    values = read(x) - read(x).mean(-1, keepdim=True) * (op is ttnn.layer_norm)
    expected = values * (values.square().mean(-1, keepdim=True) + 0.5).rsqrt()
    torch.testing.assert_close(read(op(x, epsilon=0.5)), expected, atol=0.02, rtol=0.02)


def test_rows_and_tiles_give_the_same(chip):
    values, weight = torch.randn(5, 64), torch.randn(2, 3, 64)
    expected = read(ttnn.layer_norm(put(chip, values), weight=put(chip, weight)))
    as_rows = put(chip, weight[0, 0].reshape(1, 1, 2, 32), layout=ROW_MAJOR)
    assert torch.equal(read(ttnn.layer_norm(put(chip, values, layout=ROW_MAJOR), weight=as_rows)), expected)


@pytest.mark.parametrize("in_shards", [False, True])
def test_the_halves_around_a_gather(ring, in_shards):
    values, gain = torch.randn(1, 1, 5, 2048) * torch.linspace(0.1, 4, 2048), torch.randn(1, 2048)
    options = {"compute_kernel_config": WIDE} | ({"program_config": blocks()} if in_shards else {})
    x = put(ring, values, dim=3, memory=width_sharded([32, 64], 4) if in_shards else None)
    stats = ttnn.all_gather(pre(x, **options), 3, memory_config=width_sharded([32, 256], 1) if in_shards else None)
    y = post(x, stats, weight=put(ring, gain, dim=1), **options)
    assert error(torch.cat(parts(y), 3), ideal(values) * gain) < 0.01


def test_the_sharded_first_half_adds_into_replicas_at_each_replay(open_mesh):
    mesh, memory = open_mesh(1, 2, trace_region_size=1 << 20), sharded([32, 64], ((2, 3), (5, 3)))
    x = put(mesh, torch.ones(1, 1, 32, 256), memory=memory)
    residual = put(mesh, torch.tensor([1.0, 2.0]).reshape(2, 1, 1, 1).expand(2, 1, 32, 256), memory=memory, dim=0)
    pre(ttnn.clone(x), residual_input_tensor=residual, program_config=blocks(), compute_kernel_config=WIDE)
    trace = ttnn.begin_trace_capture(mesh)
    stats = pre(x, residual_input_tensor=residual, program_config=blocks(), compute_kernel_config=WIDE)
    ttnn.end_trace_capture(mesh, trace)
    assert stats.memory_config() == sharded([32, 32], ((2, 3), (2, 3)))
    for sums in [2, 3], [3, 5]:
        ttnn.execute_trace(mesh, trace)
        assert [each.unique().item() for each in parts(x)] == sums
        assert [each[..., 0].unique().item() for each in parts(stats)] == [each**2 for each in sums]


def test_stats_may_show_rows_that_the_input_hides(chip):
    values = torch.randn(2, 3, 32, 64)
    stats = pre(put(chip, values))
    assert torch.equal(
        read(post(put(chip, values[..., :5, :]), stats)), read(post(put(chip, values), stats))[..., :5, :]
    )


def test_a_bias_without_a_weight_is_dropped(chip):
    x = randn(chip, 1, 1, 32, 64)
    with pytest.warns(ttnn.HazardWarning, match="pass a weight of ones"):
        y = post(x, pre(x), bias=randn(chip, 64))
    assert torch.equal(read(y), read(post(x, pre(x))))


FIVE_CORES = ((0, 0), (2, 0)), ((0, 1), (1, 1))
HAZARDS = {
    "hide the padding with a mask": lambda m: ttnn.softmax_in_place(
        randn(m, 1, 1, 32, 20, memory=sharded([32, 32], ((0, 0), (0, 0)), kind="HEIGHT")),
        program_config=ttnn.SoftmaxShardedMultiCoreProgramConfig(
            compute_with_storage_grid_size=(1, 1), subblock_w=1, block_h=1, block_w=1
        ),
    ),
    "pass fast_and_approximate_mode": lambda m: pre(
        randn(m, 1, 1, 32, 32, dtype=ttnn.float32), compute_kernel_config=WIDE
    ),
    "Use a full rectangle": lambda m: ttnn.rms_norm(randn(m, 64, 160, memory=sharded([64, 32], *FIVE_CORES))),
    "reshard with to_memory_config": lambda m: ttnn.rms_norm(
        on_four_cores(m), memory_config=width_sharded([32, 128], 2)
    ),
    r"Put stats on CoreCoord\(0, 0\)": lambda m: post(
        on_four_cores(m), randn(m, 1, 1, 32, 64, memory=sharded([32, 64], ((1, 0), (1, 0)))), program_config=blocks()
    ),
    "set inplace=False": lambda m: post(
        x := on_four_cores(m), pre(x, program_config=blocks()), program_config=blocks(inplace=True), dtype=ttnn.float32
    ),
}


@pytest.mark.parametrize("remedy", HAZARDS)
def test_hazards(chip, remedy):
    with pytest.warns(ttnn.HazardWarning, match=remedy):
        HAZARDS[remedy](chip)


def test_one_tile_row_needs_no_rectangle(chip):
    values = torch.randn(32, 160)
    y = ttnn.rms_norm(put(chip, values, memory=sharded([32, 32], *FIVE_CORES)))
    assert torch.equal(read(y), read(ttnn.rms_norm(put(chip, values, memory=width_sharded([32, 32], 5)))))


WELFORD = ttnn.LayerNormDefaultProgramConfig(use_welford=True)
GUESSES = {
    "NaN": lambda m: ttnn.rms_norm(randn(m, 32, 32), epsilon=float("nan")),
    "without dims": lambda m: ttnn.rms_norm(randn(m)),
    "use_welford": lambda m: ttnn.layer_norm(x := randn(m, 32, 32), program_config=WELFORD, recip_tensor=x),
    "row-major": lambda m: ttnn.layer_norm(randn(m, 2, 16384, dtype=ttnn.float32, layout=ROW_MAJOR)),
    "use_2d_core_grid": lambda m: pre(randn(m, 1, 1, 32, 32), use_2d_core_grid=True),
    "fewer rows": lambda m: post(randn(m, 1, 1, 32, 32), randn(m, 1, 1, 1, 32)),
}


@pytest.mark.parametrize("what", GUESSES)
def test_guesses(chip, what):
    with pytest.warns(ttnn.UnverifiedWarning, match=what):
        GUESSES[what](chip)


REFUSALS = {
    "only in tiles": lambda m: ttnn.layer_norm(randn(m, 2, 50, layout=ROW_MAJOR)),
    r"weight is \[60\]": lambda m: ttnn.rms_norm(randn(m, 32, 64), weight=randn(m, 60)),
    r"bias is \[33, 64\]": lambda m: ttnn.rms_norm(randn(m, 32, 64), bias=randn(m, 33, 64)),
    "pass a LayerNormDefault": lambda m: ttnn.rms_norm(randn(m, 32, 64), program_config=blocks()),
    "pass a LayerNormSharded": lambda m: ttnn.layer_norm(on_four_cores(m), program_config=WELFORD),
    "recip_tensor is None": lambda m: ttnn.layer_norm(randn(m, 32, 64), program_config=WELFORD),
    "on 3 cores": lambda m: ttnn.rms_norm(randn(m, 32, 192, memory=width_sharded([32, 64], 4))),
    "use shards 96 wide": lambda m: ttnn.rms_norm(randn(m, 32, 160, memory=width_sharded([32, 128], 2))),
    "use shards 32 high": lambda m: ttnn.rms_norm(
        randn(m, 96, 64, memory=sharded([64, 32], ((0, 0), (1, 2)), kind="BLOCK"))
    ),
    "only the last may be missing": lambda m: ttnn.rms_norm(
        randn(m, 32, 96, memory=sharded([32, 32], ((0, 0), (1, 0)), ((1, 1), (1, 1))))
    ),
    r"use one of \[1, 2\]": lambda m: ttnn.rms_norm(on_four_cores(m), program_config=blocks(subblock_w=0)),
    "fit the device's 8x8": lambda m: ttnn.rms_norm(on_four_cores(m), program_config=blocks((9, 1))),
    "needs 4 dims": lambda m: pre(randn(m, 32, 64)),
    "interleaved statistics": lambda m: pre(randn(m, 1, 1, 32, 64), memory_config=width_sharded([32, 32], 1)),
    "only one tile of rows": lambda m: pre(
        randn(m, 1, 1, 64, 256, memory=width_sharded([64, 64], 4)), program_config=blocks(block_h=2)
    ),
    "a full rectangle": lambda m: pre(
        randn(m, 1, 1, 32, 320, memory=sharded([32, 64], *FIVE_CORES)), program_config=blocks((3, 2))
    ),
    "its own statistics": lambda m: post(randn(m, 1, 1, 32, 64), randn(m, 1, 1, 32, 0)),
    "stats is DataType.FLOAT32": lambda m: post(randn(m, 1, 1, 32, 64), randn(m, 1, 1, 32, 32, dtype=ttnn.float32)),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(chip, message):
    with pytest.raises(ttnn.Refusal, match=message):
        REFUSALS[message](chip)


def test_full_sync_doubles_the_subblock(chip):
    x, config = randn(chip, 32, 512, memory=width_sharded([32, 256], 2)), compute(wide=True)
    expected = read(ttnn.rms_norm(x, compute_kernel_config=config))
    config.dst_full_sync_en = True
    y = ttnn.rms_norm(x, program_config=blocks((2, 1), 8, 1, 8), compute_kernel_config=config)
    assert torch.equal(read(y), expected)


def test_welford_of_bfloat16_is_close_far_from_zero(chip):
    x = put(chip, torch.randn(5, 150) + 100)
    with pytest.warns(ttnn.UnverifiedWarning, match="use_welford"):
        y = ttnn.layer_norm(x, program_config=WELFORD, recip_tensor=x)
    assert (read(y) - torch.nn.functional.layer_norm(read(x).float(), [150])).abs().max() < 0.02
