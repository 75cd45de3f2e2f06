"""Tiles other than 32 x 32, and `col_tilize`."""

import warnings

import pytest
import torch

import meshtwin as ttnn
from examples import DEVICES, declarations, found, instantiated, random_values, spread
from helpers import L1, ROW_MAJOR, TILE, compute, config_2d, put, read, semaphores, small_integers, width_sharded
from meshtwin.ops._define.declaration import Like

pytestmark = pytest.mark.filterwarnings("ignore::meshtwin.UnverifiedWarning")

BF16, BF8, BF4 = ttnn.bfloat16, ttnn.bfloat8_b, ttnn.bfloat4_b
FULL, LOW, NARROW, FACE = (ttnn.Tile(shape) for shape in ([32, 32], [16, 32], [32, 16], [16, 16]))
TURNED = ttnn.Tile([32, 32], transpose_tile=True)


def tiled(mesh, values, tile, dtype=BF16, **options):
    return ttnn.from_torch(values, dtype, layout=TILE, tile=tile, device=mesh, **options)


def spec(shape, tile, dtype=BF16, memory=None):
    return ttnn.TensorSpec(shape, dtype, TILE, memory_config=memory, tile=tile)


@pytest.mark.parametrize(
    ("shape", "faces", "sizes"),
    [
        ([32, 32], 4, [4096, 2048, 1088, 576]),
        ([16, 32], 2, [2048, 1024, 544, 288]),
        ([16, 16], 1, [1024, 512, 272, 144]),
        ([4, 32], 2, [512, 256, 144, 80]),
        ([1, 16], 1, [64, 32, 32, 24]),
    ],
)
def test_the_bytes_of_a_tile(shape, faces, sizes):
    tile = ttnn.Tile(shape)
    assert [tile.get_tile_size(each) for each in (ttnn.float32, BF16, BF8, BF4)] == sizes
    assert (tile.tile_shape, tile.face_shape, tile.num_faces) == (shape, [min(shape[0], 16), 16], faces)


def test_tiles_and_specs_that_cannot_be(chip):
    for arguments in ([[3, 32]], [[32, 8]], [[32]], [[8, 32], True]):
        with pytest.raises(ttnn.Refusal, match="tile_shape is"):
            ttnn.Tile(*arguments)
    with pytest.raises(ttnn.Refusal, match="has no tiles"):
        ttnn.from_torch(torch.ones(2, 2), tile=LOW)
    with pytest.raises(ttnn.Refusal, match="spec sets"):
        ttnn.from_torch(torch.ones(2, 2), tile=LOW, spec=spec([2, 2], LOW))
    with pytest.raises(ttnn.Refusal, match=r"whole tiles, such as \[16, 48\]"):
        tiled(chip, torch.ones(16, 80), FACE, memory_config=shards_of([16, 40], 2))
    with pytest.raises(ttnn.Refusal, match=r"tile +Tile"):
        ttnn.copy_host_to_device_tensor(tiled(None, torch.ones(32, 32), LOW), put(chip, torch.ones(32, 32)))


def shards_of(shape, cores, memory=ttnn.BufferType.L1):
    grid = ttnn.CoreRangeSet([ttnn.CoreRange((0, 0), (cores - 1, 0))])
    shards = ttnn.ShardSpec(grid, shape, ttnn.ShardOrientation.ROW_MAJOR)
    return ttnn.MemoryConfig(ttnn.TensorMemoryLayout.WIDTH_SHARDED, memory, shards)


def test_the_tile_sets_the_padding_and_the_room(chip):
    form = ttnn.TensorSpec([2, 71, 35], BF8, TILE, ttnn.BufferType.L1, ttnn.Tile([2, 16]))
    first, second = (ttnn.allocate_tensor_on_device(form, chip) for _ in range(2))
    assert first.padded_shape == [2, 72, 48] and first.tile == ttnn.Tile([2, 16])
    assert first.buffer_address() - second.buffer_address() == 4 * 48  # 216 tiles, on 64 cores
    assert ttnn.from_torch(torch.ones(2, 71, 35), spec=form).spec == form


@pytest.mark.parametrize("dtype", [ttnn.float32, BF16, BF8, BF4, ttnn.int32])
def test_small_tiles_hold_the_values_of_full_ones(ring, dtype):
    values, split = 50 * torch.randn(2, 19, 8 * 35), {"mesh_mapper": ttnn.ShardTensorToMesh(ring, -1)}
    join = {"mesh_composer": ttnn.ConcatMeshToTensor(ring, -1)}
    expected = ttnn.to_torch(tiled(ring, values, FULL, dtype, pad_value=99.0, **split), **join)
    for tile in (LOW, NARROW, ttnn.Tile([1, 16])):
        x = ttnn.from_device(tiled(ring, values, tile, dtype, pad_value=99.0, **split))
        assert x.tile == tile and torch.equal(ttnn.to_torch(x, **join), expected)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("dtype", [BF16, BF8, BF4])
def test_transposed_tiles_share_exponents_down_columns(chip, dtype, backend):
    values = torch.randn(2, 37, 50) * torch.logspace(-3, 3, 50)
    with ttnn.backend(backend):
        expected = ttnn.to_torch(tiled(chip, values.mT, FULL, dtype, pad_value=3.0)).mT
        actual = ttnn.to_torch(tiled(chip, values, TURNED, dtype, pad_value=3.0))
    assert actual.dtype is expected.dtype and torch.equal(actual, expected)


def test_col_tilize_is_the_transposed_matrix(ring):
    values = torch.randn(2, 64, 40)
    x = ttnn.from_torch(values, BF4, col_tilize=True, device=ring, mesh_mapper=ttnn.ShardTensorToMesh(ring, -1))
    assert x.shape == [2, 40, 8]
    assert torch.equal(read(ttnn.get_device_tensors(x)[1]), read(ttnn.from_torch(values[:, 8:16].mT, BF4)))
    for arguments, message in [
        ({"tensor": values, "dtype": BF16}, "requires BFP dtype"),
        ({"tensor": values[0, 0], "dtype": BF8}, "requires tensor.ndim >= 2"),
        ({"tensor": values, "spec": spec([2, 64, 40], FULL, BF8)}, "is not supported with spec"),
        ({"tensor": values, "dtype": BF8, "layout": ROW_MAJOR}, "requires layout to be None or ttnn.TILE_LAYOUT"),
    ]:
        with pytest.raises(RuntimeError, match=f"col_tilize=True {message}"):
            ttnn.from_torch(**arguments, col_tilize=True)


def test_col_tilize_rounds_once_even_into_shards(chip):
    values = torch.randn(64, 32)
    x = ttnn.from_torch(values, BF8, col_tilize=True, device=chip, memory_config=width_sharded([32, 32], 2))
    assert torch.equal(read(x), read(ttnn.from_torch(values.T, BF8)))


@pytest.mark.parametrize("tile", [ttnn.Tile([4, 16]), TURNED])
def test_a_file_keeps_the_tile(chip, tmp_path, tile):
    x = tiled(chip, torch.randn(37, 50), tile, BF8)
    ttnn.dump_tensor(tmp_path / "x", x)
    loaded = ttnn.load_tensor(tmp_path / "x", device=chip)
    assert loaded.spec == x.spec and loaded.tile == tile and torch.equal(read(loaded), read(x))


@pytest.mark.parametrize(("a_tile", "b_tile"), [(LOW, FULL), (LOW, NARROW), (ttnn.Tile([2, 32]), FULL), (FULL, TURNED)])
def test_a_product_has_the_bits_that_full_tiles_give(chip, a_tile, b_tile):
    a, b, bias = torch.randn(2, 27, 128), torch.randn(128, 75), torch.randn(1, 75)
    made = ttnn.Tile([a_tile.tile_shape[0], b_tile.tile_shape[1]])
    options = {"compute_kernel_config": compute(), "program_config": config_2d((8, 8), 2, 2, 1)}
    actual = ttnn.linear(tiled(chip, a, a_tile), tiled(chip, b, b_tile), bias=tiled(chip, bias, made), **options)
    expected = ttnn.linear(put(chip, a), put(chip, b), bias=put(chip, bias), **options)
    assert actual.tile == made and torch.equal(read(actual), read(expected))


@pytest.mark.parametrize("dtype", [BF8, BF4])
def test_weights_in_transposed_tiles_are_those_of_col_tilize(chip, dtype):
    a, b = put(chip, torch.randn(40, 70)), torch.randn(70, 50)
    expected = read(ttnn.matmul(a, ttnn.from_torch(b, dtype, device=chip, col_tilize=True), transpose_b=True))
    assert torch.equal(read(ttnn.matmul(a, tiled(chip, b, TURNED, dtype))), expected)
    twice = ttnn.matmul(a, tiled(chip, b.T, TURNED, dtype), transpose_b=True)
    assert torch.equal(read(twice), read(ttnn.matmul(a, put(chip, b, dtype))))


def test_defaults_transposes_and_destinations(chip):
    a, b = small_integers(40, 64), small_integers(64, 48)
    into, weights = tiled(chip, torch.zeros(40, 48), FACE), tiled(chip, b, NARROW)
    ttnn.matmul(tiled(chip, a.T, NARROW), weights, transpose_a=True, optional_output_tensor=into)
    assert torch.equal(read(into), a @ b)
    with pytest.raises(ttnn.Refusal, match=r"the tile of optional_output_tensor is Tile\(\[16, 16\]\)"):
        ttnn.matmul(put(chip, a), weights, optional_output_tensor=into)


def test_shards_and_buffers_count_in_the_operands_tiles():
    a, b = spec([16, 128], LOW, memory=shards_of([16, 64], 2)), spec([128, 64], NARROW, BF8)
    told = ttnn.explain_matmul(a, b, memory_config=ttnn.L1_WIDTH_SHARDED_MEMORY_CONFIG, output_tile=LOW)
    assert told.output_spec == spec([16, 64], LOW, memory=shards_of([16, 32], 2))
    assert (told.program_config.per_core_M, told.program_config.per_core_N) == (1, 2)
    assert told.circular_buffer_bytes == 2 * 2 * 1024 + 2 * 2 * 2 * 544
    config = config_2d((1, 1), 1, 4, 4, out_subblock_h=4, out_subblock_w=4)  # the register holds 16 half tiles
    assert ttnn.matmul_output_spec(spec([64, 32], LOW), spec([32, 128], FULL), program_config=config).tile == LOW


def banked(rows):
    config = ttnn.MatmulMultiCoreReuseMultiCastDRAMShardedProgramConfig(in0_block_w=1, per_core_M=1, per_core_N=1)
    a = spec([rows, 64], ttnn.Tile([rows, 32]), memory=shards_of([rows, 32], 2))
    b = spec([64, 64], FULL, memory=shards_of([64, 32], 2, ttnn.BufferType.DRAM))
    return a, b, {"program_config": config, "memory_config": ttnn.L1_WIDTH_SHARDED_MEMORY_CONFIG}


def square(tile, dtype=BF16):
    return spec([64, 64], tile, dtype)


JOINED = {"output_tile": LOW, "memory_config": ttnn.L1_BLOCK_SHARDED_MEMORY_CONFIG}


@pytest.mark.parametrize(
    ("a", "b", "options", "kind", "message"),
    [
        (square(NARROW), square(FULL), {}, ttnn.Refusal, "32 along K"),
        (square(FULL), square(LOW), {}, ttnn.Refusal, "32 along K"),
        (square(FULL), square(ttnn.Tile([32, 16], True)), {}, ttnn.Refusal, "cannot transpose a tile"),
        (square(FULL), square(LOW), {"transpose_b": True}, ttnn.Refusal, "cannot transpose a tile"),
        (square(ttnn.Tile([2, 32]), BF4), square(FULL), {}, ttnn.Refusal, "at least 4 high"),
        (square(ttnn.Tile([8, 32])), square(FULL, BF8), {}, ttnn.Refusal, "16 or 32 high"),
        (*banked(8), ttnn.Refusal, "16 or 32 high"),
        (spec([16, 32], LOW), spec([32, 32], FULL), {"memory_config": L1}, ttnn.Refusal, "the plain kernel takes only"),
        (square(FULL), square(NARROW), {"bias": spec([64], NARROW)}, ttnn.Refusal, "no bias is fused"),
        (square(LOW), square(NARROW), {"bias": spec([64], LOW)}, ttnn.Refusal, "bias has"),
        (square(FULL), square(FULL), {"output_tile": LOW}, ttnn.Refusal, "output_tile is"),
        (square(LOW), square(NARROW), {"output_tile": LOW}, ttnn.Refusal, "output_tile is"),
        (square(LOW), square(NARROW), JOINED | {"program_config": config_2d((4, 4), 1, 1, 1)}, ttnn.Refusal, "pairs"),
        (square(TURNED), square(FULL), {}, NotImplementedError, "only input_tensor_b's"),
        (square(FULL), square(FULL), {"output_tile": TURNED}, NotImplementedError, "a transposed result"),
        (square(FULL), square(FULL), {"bias": spec([64], TURNED, BF8)}, NotImplementedError, "bias has"),
        (square(FULL), square(FULL), {"bias": spec([64], LOW)}, NotImplementedError, "an op of its own"),
        (square(LOW), square(FULL), {"activation": "relu"}, NotImplementedError, "fused_activation"),
        (square(LOW), square(FULL), {"core_grid": ttnn.CoreGrid(x=2, y=2)}, NotImplementedError, "core_grid"),
    ],
)
def test_products_that_are_turned_down(a, b, options, kind, message):
    with pytest.raises(kind, match=message):
        ttnn.explain_matmul(a, b, **options)


def test_the_dram_sharded_kernel_takes_half_tiles():
    a, b, options = banked(16)
    assert ttnn.matmul_output_spec(a, b, **options) == spec([16, 64], LOW, memory=shards_of([16, 32], 2))


@pytest.mark.parametrize("name", sorted(declarations().keys() - {"matmul", "linear"}))
def test_every_other_op_says_that_it_lacks_such_tiles(open_mesh, name):
    mesh, declared = open_mesh(1, DEVICES), declarations()[name]

    def tensor(like):
        tile = TURNED if like.layout is TILE else None
        options = {"device": mesh, "memory_config": like.memory_config, "tile": tile}
        return spread(mesh, random_values(like, DEVICES), like.dtype or BF16, like.layout, **options)

    for example in declared.examples:
        if any(like.layout is TILE for like in found(example, Like)):
            given, named = instantiated(example, tensor, semaphores(mesh, 12))
            with pytest.raises(NotImplementedError, match=r"has Tile\("):
                declared.function(*given, **named)


def test_no_other_op_writes_such_tiles(chip):
    x, full = tiled(chip, torch.ones(32, 64), LOW), put(chip, torch.ones(32, 64))
    for call in (lambda: ttnn.add(full, full, output_tensor=x), lambda: ttnn.tilize(ttnn.untilize(full), tile=LOW)):
        with pytest.raises(NotImplementedError, match=r"Tile\("):
            call()


@pytest.mark.parametrize("tile", [FACE, TURNED])
def test_parts_on_the_host_keep_their_tile(tile):
    x = tiled(None, torch.randn(20, 40), tile, BF8)
    last = ttnn.get_device_tensors(ttnn.from_host_shards([x, x], ttnn.MeshShape(1, 2)))[1]
    assert last.tile == tile and torch.equal(read(last), read(x))


def test_small_tiles_become_rows_on_the_host():
    values = small_integers(5, 40)
    rows = ttnn.to_layout(tiled(None, values, FACE), ROW_MAJOR)
    assert rows.spec == ttnn.TensorSpec([5, 40], BF16, ROW_MAJOR) and torch.equal(read(rows), values)


def test_what_no_recording_fixes_warns(chip, monkeypatch):
    monkeypatch.setattr("meshtwin.runtime.guesses._admitted", set())
    warnings.simplefilter("error", ttnn.UnverifiedWarning)
    values = torch.ones(64, 64)
    a, b = tiled(chip, values, LOW, BF8), ttnn.from_torch(values, BF8, device=chip, col_tilize=True)
    for call in (lambda: ttnn.matmul(a, b), lambda: tiled(chip, values, TURNED, BF8)):
        with pytest.raises(ttnn.UnverifiedWarning, match="transposed"):
            call()
