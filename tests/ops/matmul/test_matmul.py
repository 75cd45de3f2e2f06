"""The matmuls' values, verdicts and warnings that no recording holds."""

import warnings

import pytest
import torch

import meshtwin as ttnn
from helpers import L1, TILE, compute, config_2d, error, parts, put, read, small_integers, width_sharded

BF16, BF8, F32 = ttnn.bfloat16, ttnn.bfloat8_b, ttnn.float32
WIDTH = ttnn.L1_WIDTH_SHARDED_MEMORY_CONFIG
minimal_matmul = ttnn.experimental.minimal_matmul


@pytest.fixture(autouse=True)
def guesses_are_errors(monkeypatch):
    """An op warns only once in a process, so what earlier tests have heard is forgotten."""
    monkeypatch.setattr("meshtwin.runtime.guesses._admitted", set())
    with warnings.catch_warnings():
        warnings.simplefilter("error", ttnn.UnverifiedWarning)
        yield


def sharded(kind, shard, columns, rows=1, buffer="L1", left=0):
    cores = ttnn.CoreRangeSet([ttnn.CoreRange(ttnn.CoreCoord(left, 0), ttnn.CoreCoord(left + columns - 1, rows - 1))])
    shards = ttnn.ShardSpec(cores, shard, ttnn.ShardOrientation.ROW_MAJOR)
    return ttnn.MemoryConfig(ttnn.TensorMemoryLayout[f"{kind}_SHARDED"], ttnn.BufferType[buffer], shards)


def in_banks(rows, width=32, banks=12, **options):
    return sharded("WIDTH", (rows, width), banks, buffer="DRAM", **options)


def config_1d(grid, k, m, n, mcast_in0=True, **fields):
    sizes = {"compute_with_storage_grid_size": grid, "in0_block_w": k, "per_core_M": m, "per_core_N": n}
    defaults = {"out_subblock_h": 1, "out_subblock_w": 1, "fuse_batch": True}
    return ttnn.MatmulMultiCoreReuseMultiCast1DProgramConfig(**sizes, mcast_in0=mcast_in0, **defaults | fields)


def reuse(k, m, n, height=1):
    sizes = {"in0_block_w": k, "per_core_M": m, "per_core_N": n, "out_subblock_h": height, "out_subblock_w": 1}
    return ttnn.MatmulMultiCoreReuseProgramConfig(compute_with_storage_grid_size=(4, 1), **sizes)


def banked(k=2, n=6):
    return ttnn.MatmulMultiCoreReuseMultiCastDRAMShardedProgramConfig(in0_block_w=k, per_core_M=1, per_core_N=n)


def blocks(k, n=1, grid=(2, 2), **fields):
    return ttnn.MinimalMatmulConfig(K_block_size=k, N_block_size=n, compute_with_storage_grid_size=grid, **fields)


def linear_of_zeros(mesh, a=(32, 128), b=(128, 384), a_in=None, b_in=None, bias=None, bias_in=None, **options):
    bias = None if bias is None else put(mesh, torch.zeros(bias), memory=bias_in)
    operands = put(mesh, torch.zeros(a), memory=a_in), put(mesh, torch.zeros(b), memory=b_in)
    return ttnn.linear(*operands, bias=bias, **options)


A_BY_COLUMNS = width_sharded((32, 64), 2)
DECODE = {"a_in": A_BY_COLUMNS, "b_in": in_banks(128), "program_config": banked(), "memory_config": WIDTH}
PAIRS = {"a": (2, 64, 128), "b": (2, 128, 64)}


def test_the_dram_sharded_matmul_has_the_bits_of_the_others(ring):
    x, w, row = torch.randn(20, 128), torch.randn(128, 8 * 384), torch.randn(1, 8 * 384)
    options = {"compute_kernel_config": compute(), "dtype": BF8}
    operands = put(ring, x), put(ring, w, BF8, dim=1)
    expected = ttnn.linear(*operands, bias=put(ring, row, dim=1), program_config=config_2d((4, 1), 2, 1, 3), **options)
    a, b, bias = put(ring, x, BF16, A_BY_COLUMNS), operands[1], put(ring, row, BF16, in_banks(32), dim=1)
    b, options = ttnn.to_memory_config(b, in_banks(128)), options | {"bias": bias, "program_config": banked()}
    explained = ttnn.explain_matmul(a, b, memory_config=WIDTH, **options)
    assert explained.program_config == banked()
    into = ttnn.allocate_tensor_on_device(explained.output_spec, ring)
    assert ttnn.linear(a, b, optional_output_tensor=into, **options) is into
    assert all(map(torch.equal, parts(into), parts(expected)))


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize(("rows", "backwards"), [(40, [2, 3, 7, 8]), (330, [2, 3, 6, 7])])
def test_minimal_matmul_turns_round_after_each_block_of_columns(chip, wide, rows, backwards):
    """With a bias, `linear` sums in the same way. Here it is given K in each order, filled up to whole blocks."""
    x, w = torch.randn(rows, 192), torch.randn(192, 320)
    x[:, 150:], x[:, [0, 64]], w[64] = 0, 2**16 if wide else 8, -w[0]  # two blocks cancel, so that the order shows
    a, b, bias = put(chip, x[:, :150]), put(chip, w[:150]), put(chip, torch.randn(320))
    options = {"compute_kernel_config": compute(wide=wide), "dtype": F32}
    orders = torch.arange(192), torch.arange(192).view(3, 64).flip(0).flatten()
    config = config_2d((5, 6), 2, 2, 2)
    one_way, other_way = (
        read(ttnn.linear(put(chip, x[:, k]), put(chip, w[k]), bias=bias, program_config=config, **options))
        for k in orders
    )
    options["compute_kernel_config"].packer_l1_acc = False  # which changes nothing
    actual = read(minimal_matmul(a, b, bias_tensor=bias, config=blocks(2, 2, (2, 3)), **options))
    assert not torch.equal(one_way, other_way)
    assert torch.equal(
        actual, torch.where(torch.isin(torch.arange(320) // 32, torch.tensor(backwards)), other_way, one_way)
    )


def test_minimal_matmul_keeps_a_single_block_in_bfloat16(chip):
    """`linear` would keep it in the result's dtype, and round twice."""
    x, w, row = small_integers(32, 16), small_integers(16, 64), small_integers(64) * 8
    x[:, 0], w[0] = 1, 160  # sums that bfloat16 holds and bfloat8_b does not, until the bias brings them back
    options = {"bias_tensor": put(chip, row - 160), "dtype": BF8, "compute_kernel_config": compute("HiFi4")}
    assert torch.equal(read(minimal_matmul(put(chip, x), put(chip, w), **options)), x @ w + row - 160)


def test_minimal_matmul_in_fast_numerics(ring):
    a, b = put(ring, torch.randn(40, 300), F32), put(ring, torch.randn(300, 8 * 130), dim=1)
    exact = torch.cat(parts(minimal_matmul(a, b, config=blocks(3))), 1)
    with ttnn.numerics("fast"):
        fast = torch.cat(parts(minimal_matmul(a, b, config=blocks(3))), 1)
    assert 0 < error(fast, exact) < 1e-3
    assert error(exact, read(ttnn.get_device_tensors(a)[0]) @ torch.cat(parts(b), 1)) < 0.01
    assert not (fast.view(torch.int32) & 0x1FFF).any()  # 11 significant bits


def test_minimal_matmul_names_what_it_lacks(chip):
    a = put(chip, torch.zeros(32, 32))
    with pytest.raises(NotImplementedError, match="fuse_swiglu"):
        minimal_matmul(a, a, fuse_swiglu=True)
    with pytest.raises(NotImplementedError, match="a pair of tensors"):
        minimal_matmul([a, a], a)
    with pytest.raises(ttnn.Refusal, match="K_block_size is 0"):
        minimal_matmul(a, a, config=blocks(0))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_fused_bias_with_rows_serves_each_matrix_of_a_batch(chip, backend):
    x, b, bias = torch.randn(3, 20, 64), put(chip, torch.randn(64, 40)), put(chip, torch.randn(20, 40))
    options = {"program_config": config_2d((2, 1), 1, 1, 1), "compute_kernel_config": compute(wide=True)}
    with ttnn.backend(backend):
        whole = read(ttnn.linear(put(chip, x), b, bias=bias, **options))
    assert torch.equal(whole, torch.stack([read(ttnn.linear(put(chip, each), b, bias=bias, **options)) for each in x]))
    assert not torch.equal(whole, read(ttnn.linear(put(chip, x), b, **options) + bias))


def test_a_fused_bias_may_be_taller_than_a_thread_s_rows(chip):
    x, w, bias = small_integers(2, 320, 32, largest=1), small_integers(2, 32, 32, largest=1), small_integers(320, 32)
    result = ttnn.linear(put(chip, x), put(chip, w), bias=put(chip, bias), program_config=reuse(1, 10, 1))
    assert torch.equal(read(result), x @ w + bias)


def test_the_reuse_kernel_fuses_a_bias_only_into_whole_matrices(chip):
    x, w, bias = (put(chip, torch.randn(shape)) for shape in ((2, 64, 64), (2, 64, 32), (64, 32)))
    wide = {"compute_kernel_config": compute(wide=True)}
    apart = read(ttnn.matmul(x, w, program_config=reuse(2, 1, 1), **wide) + bias)
    assert torch.equal(read(ttnn.linear(x, w, bias=bias, program_config=reuse(2, 1, 1), **wide)), apart)
    assert not torch.equal(read(ttnn.linear(x, w, bias=bias, program_config=reuse(2, 2, 1), **wide)), apart)


@pytest.mark.parametrize(("k", "has_effect"), [(6, False), (3, True)])
def test_packer_l1_acc_needs_two_blocks_in_the_reuse_kernel(chip, k, has_effect):
    x, w = put(chip, torch.randn(2, 32, 192)), put(chip, torch.randn(2, 192, 32))
    on, off = (
        read(ttnn.matmul(x, w, dtype=BF8, program_config=reuse(k, 1, 1), compute_kernel_config=compute(l1_acc=each)))
        for each in (True, False)
    )
    assert torch.equal(on, off) is not has_effect


def test_batches_in_height_shards_have_a_default(chip):
    x, w = small_integers(2, 96, 64), small_integers(2, 64, 32)
    a, b = put(chip, x, memory=sharded("HEIGHT", (96, 64), 2)), put(chip, w, memory=sharded("HEIGHT", (64, 32), 2))
    assert torch.equal(read(ttnn.matmul(a, b)), x @ w)
    told = ttnn.explain_matmul(a, b)
    assert told.program_config.in0_block_w == 2 and told.circular_buffer_bytes == 3 * 2048  # the output alone


def test_transpose_a_takes_a_buffer_that_the_default_leaves_room_for():
    a, b = (ttnn.TensorSpec(shape, BF16, TILE) for shape in ((4096, 4096), (4096, 2048)))
    usual, turned = ttnn.explain_matmul(a, b), ttnn.explain_matmul(a, b, transpose_a=True)
    assert (usual.program_config.in0_block_w, turned.program_config.in0_block_w) == (8, 4)
    assert turned.circular_buffer_bytes == (2 * 2 * 4 * 16 + 2 * 4 * 8 + 16 * 8) * 2048


def test_shards_in_l1_need_no_buffers():
    def tiles_needed(config, a_in=None, b_in=None, bias_in=None):
        shapes = ((32, 128), a_in), ((128, 128), b_in), ((1, 128), bias_in)
        a, b, bias = (ttnn.TensorSpec(shape, BF16, TILE, memory_config=memory) for shape, memory in shapes)
        return ttnn.explain_matmul(a, b, bias=bias, program_config=config).circular_buffer_bytes / 2048

    weights, row, wide = width_sharded((128, 64), 2), width_sharded((32, 64), 2), config_1d((2, 1), 2, 1, 2)
    assert tiles_needed(wide) == 4 + 8 + 2 + 2  # A, B, the output and the bias
    assert tiles_needed(wide, b_in=weights, bias_in=row) == 4 + 2
    assert tiles_needed(config_2d((2, 1), 2, 1, 2), b_in=weights) == 4 + 2 + 2
    one_column = config_2d((1, 1), 4, 1, 4, fuse_batch=True)
    assert tiles_needed(one_column, a_in=sharded("HEIGHT", (32, 128), 1)) == 16 + 4 + 4


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("full_sync", [False, True])
def test_dst_full_sync_en_doubles_the_subblock(chip, wide, full_sync):
    a, b, config = put(chip, torch.zeros(32, 32)), put(chip, torch.zeros(32, 32)), compute(wide=wide)
    config.dst_full_sync_en, most = full_sync, (4 if wide else 8) * (2 if full_sync else 1)
    for op, options in (
        (ttnn.matmul, lambda n: {"program_config": config_2d((1, 1), 1, 1, n, out_subblock_w=n)}),
        (minimal_matmul, lambda n: {"config": blocks(1, n, subblock_w=n)}),
    ):
        op(a, b, compute_kernel_config=config, **options(most))
        with pytest.raises(ttnn.Refusal, match=f"the register holds {most} tiles"):
            op(a, b, compute_kernel_config=config, **options(most + 1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (DECODE | {"b_in": width_sharded((128, 96), 4)}, "garbage; shard it over the banks"),
        (DECODE | {"a_in": width_sharded((32, 64), 3)}, "garbage; shard it on exactly 2 cores"),
        (DECODE | {"bias": (1, 384)}, "garbage; shard the bias"),
        (DECODE | {"bias": (1, 384), "bias_in": in_banks(32, 64)}, "garbage; shard the bias"),
        (DECODE | {"program_config": banked(k=0)}, "in0_block_w is 0"),
        (DECODE | {"program_config": banked(n=0)}, "per_core_N is 0"),
        (DECODE | {"b": (2, 128, 384), "b_in": in_banks(256)}, "needs one matrix"),
        (
            {"program_config": config_1d((4, 1), 2, 1, 3), "memory_config": width_sharded((32, 96), 2, 2)},
            "outside the matmul's 4x1 grid",
        ),
        (
            {"program_config": config_2d((4, 1), 2, 1, 3), "memory_config": sharded("BLOCK", (32, 96), 4, left=1)},
            "outside the matmul's 4x1 grid",
        ),
        ({"program_config": config_2d((4, 1), 2, 1, 3, fused_activation=ttnn.UnaryOpType.EXP)}, "cannot fuse EXP"),
        ({"core_grid": ttnn.CoreGrid(x=4, y=1), "activation": "sqrt"}, "cannot fuse SQRT"),
        (
            {"program_config": config_1d((4, 1), 2, 1, 3, hop_cores=ttnn.num_cores_to_corerangeset(1, (8, 8)))},
            "only gather_in0",
        ),
        ({"b_in": width_sharded((128, 96), 2, 2), "program_config": config_2d((4, 1), 2, 1, 3)}, "one row of cores"),
        ({"b_in": width_sharded((128, 96), 4), "program_config": config_2d((6, 1), 2, 1, 2)}, "tiles wide, not 3"),
        (
            {"b_in": width_sharded((128, 96), 4), "bias": (384,), "program_config": config_1d((4, 1), 2, 1, 3)},
            "shard the bias with the same width",
        ),
        ({"b_in": in_banks(128), "core_grid": ttnn.CoreGrid(x=4, y=2)}, "no default config takes shards in DRAM"),
        ({"b": (2, 128, 384), "a_in": A_BY_COLUMNS}, "without a program_config TTNN picks"),
        (
            {
                "b": (2, 128, 384),
                "program_config": config_1d(
                    (1, 1), 2, 1, 12, False, fuse_batch=False, fused_activation=ttnn.UnaryOpType.RELU
                ),
            },
            "without mcast_in0, fuse_batch or fused_activation",
        ),
        (PAIRS | {"program_config": reuse(4, 2, 3)}, "use per_core_N=2"),
        ({"b": (96, 32)}, "The width of the first tensor must be equal to the height of the second tensor"),
        (PAIRS | {"program_config": reuse(4, 4, 2, height=4)}, "out_subblock_h is 4"),
        (PAIRS | {"b_in": sharded("HEIGHT", (128, 64), 2), "program_config": reuse(4, 1, 2)}, "a multiple of"),
        (PAIRS | {"b_in": width_sharded((256, 32), 2), "program_config": reuse(4, 2, 2)}, "whole matrices"),
        (
            PAIRS
            | {"a_in": sharded("HEIGHT", (64, 128), 2), "b_in": sharded("HEIGHT", (128, 64), 2, left=1)}
            | {"program_config": reuse(4, 2, 2)},
            "on the cores of input_tensor_a",
        ),
    ],
)
def test_refusal(chip, call, message):
    with pytest.raises(ttnn.Refusal, match=message):
        linear_of_zeros(chip, **call)


def test_a_destination_has_its_own_tile(chip):
    a, into = put(chip, torch.zeros(32, 32)), ttnn.empty([32, 32], BF16, TILE, chip)
    for op in (ttnn.matmul, ttnn.linear, ttnn.explain_matmul):
        op(a, a, output_tile=ttnn.Tile())
        with pytest.raises(ttnn.Refusal, match="leave out output_tile"):
            op(a, a, output_tile=ttnn.Tile(), optional_output_tensor=into)


def fusing(activation, wide=False):
    config = config_2d((4, 1), 2, 1, 3, fused_activation=activation)
    return {"program_config": config, "compute_kernel_config": compute(wide=wide)}


GRID = {"core_grid": ttnn.CoreGrid(x=2, y=1)}


@pytest.mark.parametrize(
    ("call", "guess"),
    [
        (fusing(ttnn.UnaryOpType.GELU), None),
        (fusing(ttnn.UnaryOpType.SILU, wide=True), None),
        (fusing(ttnn.UnaryOpType.GELU, wide=True), "as a fused activation with fp32_dest_acc_en"),
        (fusing(ttnn.UnaryOpType.TANH), "as a fused activation"),
        ({"bias": (384,), "memory_config": L1}, None),
        ({"bias": (384,), "a_in": A_BY_COLUMNS}, "whether a bias is fused"),
        ({"bias": (384,), "memory_config": L1, **GRID}, "whether a bias is fused"),
        ({"bias": (64,), **PAIRS, **GRID}, "whether a bias is fused"),
        ({"a": (1, 128), "bias": (4, 384)}, "more rows than the product"),
        ({"a": (1, 128), "bias": (384,), "program_config": reuse(4, 1, 12)}, "a result of one row"),
        ({"a": (32, 96), "b": (96, 96), "a_in": L1, "transpose_b": True, "bias": (96,)}, "in the plain kernel"),
        ({"dtype": F32}, "the default compute_kernel_config"),
        ({"dtype": F32, "compute_kernel_config": compute()}, None),
        ({"a_in": A_BY_COLUMNS}, None),
        ({"a_in": width_sharded((32, 96), 2)}, "overhang K"),
        ({"a_in": A_BY_COLUMNS, **GRID}, "core_grid and a sharded"),
        ({"a": (2, 640, 32), "b": (2, 32, 640), **GRID}, "too large for one core"),
        (DECODE, None),
        (DECODE | {"bias": (32, 384), "bias_in": in_banks(32)}, None),
        (DECODE | {"b_in": in_banks(128, 160)}, "wider than an even share"),
        (DECODE | {"b_in": in_banks(128, 64, 6, left=1)}, "skip banks"),
        (
            {"b": (384, 128), "b_in": in_banks(384), "transpose_b": True, "program_config": config_2d((4, 1), 2, 1, 3)},
            "both sharded and transposed",
        ),
    ],
)
def test_what_rests_on_the_source_warns(chip, call, guess):
    if guess is None:
        linear_of_zeros(chip, **call)
        return
    with pytest.raises(ttnn.UnverifiedWarning, match=guess):
        linear_of_zeros(chip, **call)


@pytest.mark.parametrize(
    ("machine", "axis", "blocks"), [("n150", "ROW", [7, 11]), ("n150", "COL", [8, 1]), ("p150", "COL", [1, 8])]
)
def test_the_default_config_cuts_k_by_the_width_of_the_grid(machine, axis, blocks):
    dispatch = ttnn.DispatchCoreConfig(axis=ttnn.DispatchCoreAxis[axis])
    for tiles, block in zip([56, 88], blocks, strict=True):
        a, b = (ttnn.TensorSpec(shape, ttnn.bfloat16, TILE) for shape in ([64, 32 * tiles], [32 * tiles, 64]))
        with ttnn.machine(machine):
            choice = ttnn.explain_matmul(a, b, mesh_shape=(1, 1), dispatch_core_config=dispatch)
        assert choice.program_config.in0_block_w == block


def test_minimal_matmul_warns_of_a_bare_gelu(chip):
    a, gelu = put(chip, torch.randn(32, 32)), ttnn.UnaryOpType.GELU
    minimal_matmul(a, a, fused_activation=ttnn.UnaryWithParam(gelu, 1.0))
    with pytest.raises(ttnn.UnverifiedWarning, match="GELU without a parameter"):
        minimal_matmul(a, a, fused_activation=gelu)


def test_matrices_in_pairs_from_a_column_of_blocks(chip):
    a, b = small_integers(1, 1, 256, 128), small_integers(1, 1, 128, 64)
    blocks = ttnn.create_sharded_memory_config((256, 128), ttnn.CoreGrid(y=4, x=1), ttnn.ShardStrategy.BLOCK)
    config = ttnn.MatmulMultiCoreReuseProgramConfig(
        compute_with_storage_grid_size=(1, 4),
        in0_block_w=4,
        out_subblock_h=1,
        out_subblock_w=2,
        per_core_M=2,
        per_core_N=2,
    )
    options = {"program_config": config, "dtype": F32, "compute_kernel_config": compute("HiFi4", True)}
    out = ttnn.matmul(
        put(chip, a, memory=blocks), put(chip, b), memory_config=ttnn.L1_BLOCK_SHARDED_MEMORY_CONFIG, **options
    )
    assert torch.equal(read(out), a.float() @ b.float())


def test_core_grid_takes_sharded_matrices_in_pairs(chip):
    a, b, grid = small_integers(1, 4, 64, 128), small_integers(1, 4, 128, 32), ttnn.CoreGrid(y=1, x=4)
    rows = ttnn.create_sharded_memory_config((256, 128), grid, ttnn.ShardStrategy.HEIGHT)
    options = {"core_grid": grid, "dtype": F32, "compute_kernel_config": compute("HiFi4", True)}
    with pytest.warns(ttnn.UnverifiedWarning, match="core_grid and a sharded"):
        out = ttnn.matmul(put(chip, a, memory=rows), put(chip, b), **options)
    assert torch.equal(read(out), a.float() @ b.float())
