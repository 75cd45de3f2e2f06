"""What Blackhole's recordings do not reach: choosing it, its limits and guesses, and two chips in one process."""

import warnings
from functools import partial

import pytest
import torch

import meshtwin as ttnn
from checkpoints import report, save, tiny
from helpers import L1, ROW_MAJOR, TILE, compute, config_2d, invoke, parts, put, read, small_integers
from meshtwin import nn

ClusterType, transformer = ttnn.cluster.ClusterType, ttnn.transformer
USABLE_L1 = 1_461_120


@pytest.fixture(autouse=True)
def as_in_a_new_process(monkeypatch):
    monkeypatch.setattr("meshtwin.runtime.guesses._admitted", set())
    warnings.simplefilter("error", ttnn.UnverifiedWarning)


@pytest.fixture
def card(open_mesh):
    with ttnn.machine("p150"):
        return open_mesh(1, 1)


def ones(mesh, *shape, dtype=ttnn.bfloat16, **options):
    return put(mesh, torch.ones(shape), dtype, **options)


def test_what_it_says_of_itself(card):
    assert (card.arch(), card.compute_with_storage_grid_size()) == (ttnn.Arch.BLACKHOLE, ttnn.CoreCoord(11, 10))
    assert card.dram_grid_size() == ttnn.CoreCoord(8, 1)
    with ttnn.machine("p150"):
        assert (ttnn.get_arch_name(), ttnn.cluster.get_cluster_type()) == ("blackhole", ClusterType.P150)
        assert ttnn.device.is_blackhole() and not ttnn.device.is_wormhole_b0() and ttnn.get_num_devices() == 1
        assert (ttnn.get_dram_alignment(), ttnn.get_max_worker_l1_unreserved_size()) == (64, USABLE_L1)
        with pytest.raises(ttnn.Refusal, match="no chip 1"):
            ttnn.open_device(device_id=1)
    with ttnn.machine("n150"):
        assert ttnn.device.is_blackhole(card) and not ttnn.device.is_blackhole()
    assert isinstance(ttnn.init_device_compute_kernel_config(card.arch()), ttnn.types.BlackholeComputeKernelConfig)
    assert not hasattr(ttnn, "BlackholeComputeKernelConfig")


def test_addresses(card):
    rows = [ones(card, 9, 4, layout=ROW_MAJOR) for _ in range(2)]
    assert [each.buffer_address() for each in rows] == [1_048_704, 1_048_704 + 2 * 64]
    small, one_more_tile_than_banks = ones(card, 1, 4, layout=ROW_MAJOR, memory=L1), ones(card, 32, 32 * 111, memory=L1)
    assert small.buffer_address() == 1_572_864 - 64 == one_more_tile_than_banks.buffer_address() + 2 * 2048


def test_a_mesh_of_cards_is_a_guess(open_mesh, monkeypatch):
    with ttnn.machine("p150"):
        with pytest.warns(ttnn.UnverifiedWarning, match="more than one chip, on Blackhole"):
            mesh = open_mesh(1, 4)
        assert (mesh.arch(), ttnn.cluster.get_cluster_type()) == (ttnn.Arch.BLACKHOLE, ClusterType.P150_X4)
        monkeypatch.setenv("MESHTWIN_MESH", "2x4")
        assert ttnn.get_num_devices() == ttnn.GetNumPCIeDevices() == 8
    values = small_integers(4, 1, 32, 128)
    with pytest.warns(ttnn.UnverifiedWarning, match="more than one chip, on Blackhole"):
        total = ttnn.all_reduce(put(mesh, values, ttnn.float32, dim=0))
    assert all(torch.equal(each, values.sum(0, keepdim=True)) for each in parts(total))


def updated_cache(mesh, values, update=ttnn.update_cache):
    cache = put(mesh, torch.zeros(1, 1, 32, 64), ttnn.bfloat8_b)
    return update(cache, put(mesh, values[None, None, :1]), 3, compute_kernel_config=compute(wide=True))


def attention(mesh, values):
    return transformer.scaled_dot_product_attention(*[put(mesh, values[None, None])] * 3)


def minus_one_unit(mesh, _):
    row = torch.zeros(1, 32)
    row[0, [0, 1, 8]] = torch.tensor([1, -1, -(2.0**-23)])
    return ttnn.matmul(put(mesh, row), ones(mesh, 32, 32), compute_kernel_config=compute(wide=True))


DIFFERING = {
    "a table": lambda mesh, x: ttnn.sigmoid(put(mesh, x)),
    "multiply-add": lambda mesh, x: put(mesh, x) * put(mesh, x * 0 - torch.inf) * 0.5 * put(mesh, -0.0 * x.abs()),
    "reciprocal": lambda mesh, x: ttnn.reciprocal(put(mesh, x, ttnn.float32)),
    "order": lambda mesh, x: ttnn.sum(put(mesh, x, ttnn.float32), 0),
    "fidelity": lambda mesh, x: put(mesh, x, ttnn.float32) @ put(mesh, x, ttnn.float32),
    "fused": lambda mesh, x: ttnn.matmul(put(mesh, x), put(mesh, x), activation="silu", core_grid=mesh.core_grid),
    "quirk": minus_one_unit,
    "attention": attention,
    "cache": updated_cache,
}


@pytest.mark.parametrize("call", DIFFERING.values(), ids=DIFFERING)
def test_two_chips_in_one_process_share_nothing(card, chip, call):
    warnings.simplefilter("ignore", ttnn.UnverifiedWarning)
    values, results = torch.randn(64, 64), []
    for backend in ("cpu", "reference"):
        with ttnn.backend(backend):
            results += [read(call(mesh, values)) for mesh in (chip, card)]
    assert not torch.equal(*results[:2])
    assert torch.equal(results[0], results[2]) and torch.equal(results[1], results[3])


def test_the_quirk_is_gone(card, chip):
    assert [read(minus_one_unit(mesh, None))[0, 0] for mesh in (chip, card)] == [-16, -(2.0**-23)]


def test_one_cached_weight_serves_both(card, chip, tmp_path):
    """The host converts alike for every chip."""
    values, options = torch.randn(64, 64), {"layout": TILE, "cache_file_name": tmp_path / "w"}
    for mesh in (chip, card):
        cached = ttnn.as_tensor(values, ttnn.bfloat8_b, device=mesh, memory_config=ttnn.DRAM_MEMORY_CONFIG, **options)
        assert cached.device() is mesh and torch.equal(read(cached), read(put(mesh, values, ttnn.bfloat8_b)))
    assert len(list(tmp_path.glob("*.safetensors"))) == 1


def test_the_narrow_reciprocal_is_the_measured_one(card):
    """Fast division computes what `reciprocal` looks up."""
    x = put(card, torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).view(256, 256))
    computed, measured = ttnn.divide(ones(card, 256, 256), x, fast_and_approximate_mode=True), ttnn.reciprocal(x)
    assert torch.equal(read(computed), read(ttnn.mul(ones(card, 256, 256), measured, fast_and_approximate_mode=True)))


def test_integer_division_stays_exact(card):
    warnings.simplefilter("ignore", ttnn.UnverifiedWarning)
    a, b = (torch.randint(-(2**31) + 1, 2**31, (64, 64)).int() >> torch.randint(31, (64, 64)).int() for _ in range(2))
    quotient = ttnn.divide(put(card, a, ttnn.int32), put(card, b | 1, ttnn.int32), rounding_mode="floor")
    assert torch.equal(ttnn.to_torch(quotient), a // (b | 1))


@pytest.mark.parametrize(("wide", "widest"), [(False, 6912), (True, 5248)])
def test_the_widest_norm(card, wide, widest):
    def norm(width):
        weight = ones(card, 1, 1, width // 32, 32, layout=ROW_MAJOR)
        ttnn.rms_norm(ones(card, 1, width), weight=weight, compute_kernel_config=compute(wide=wide))

    norm(widest)
    with pytest.raises(ttnn.Refusal, match=f"{USABLE_L1:,}"):
        norm(widest + 32)


def sharded(mesh, columns, rows, orientation=ttnn.ShardOrientation.COL_MAJOR):
    grid = ttnn.num_cores_to_corerangeset(columns * rows, (columns, rows))
    shards = ttnn.ShardSpec(grid, [32, 32], orientation)
    memory = ttnn.MemoryConfig(ttnn.TensorMemoryLayout.WIDTH_SHARDED, ttnn.BufferType.L1, shards)
    return ones(mesh, 1, 1, 32, 32 * columns * rows, memory=memory)


def test_a_norm_takes_no_whole_columns(card):
    ttnn.rms_norm(sharded(card, 2, 9)), ttnn.rms_norm(sharded(card, 2, 10, ttnn.ShardOrientation.ROW_MAJOR))
    with pytest.raises(ttnn.Refusal, match="no COL_MAJOR grid that is 10 cores high"):
        ttnn.rms_norm(sharded(card, 2, 10))


def test_at_most_64_cores_decode_one_head(card):
    def decode(users, most=None):
        q, cache = ones(card, 1, users, 4, 32), ones(card, users, 1, 32, 32)
        sizes = {"compute_with_storage_grid_size": (11, 10), "q_chunk_size": 0, "k_chunk_size": 0}
        config = most and ttnn.SDPAProgramConfig(**sizes, max_cores_per_head_batch=most)
        transformer.scaled_dot_product_attention_decode(q, cache, cache, cur_pos=[0] * users, program_config=config)

    decode(2), decode(1, 64)
    for most in (None, 65):
        with pytest.raises(ttnn.Refusal, match="at most 64"):
            decode(1, most)


def weights_in_banks(mesh):
    shards = ttnn.ShardSpec(ttnn.num_cores_to_corerangeset(2, (2, 1)), [32, 32], ttnn.ShardOrientation.ROW_MAJOR)
    memory = ttnn.MemoryConfig(ttnn.TensorMemoryLayout.WIDTH_SHARDED, ttnn.BufferType.DRAM, shards)
    ttnn.matmul(ones(mesh, 32, 32), ones(mesh, 32, 64, memory=memory), program_config=config_2d((2, 1), 1, 1, 1))


def prefill_in_a_full_l1(mesh, spare=64):
    """Its circular buffers take 40,960 bytes."""
    cores = mesh.core_grid.x * mesh.core_grid.y
    free = USABLE_L1 if ttnn.device.is_blackhole(mesh) else 1_393_312
    filler = ttnn.empty([cores, (free - 40_960 - spare) // 2], ttnn.bfloat16, ROW_MAJOR, mesh, L1)
    attention(mesh, torch.ones(32, 32))
    filler.deallocate()


GUESSES = {
    "sharded in DRAM": weights_in_banks,
    "transpose_a": lambda mesh: ttnn.matmul(ones(mesh, 32, 32), ones(mesh, 32, 32), transpose_a=True),
    "fused activation": partial(DIFFERING["fused"], x=torch.ones(32, 32)),
    "row-major pages": lambda mesh: ttnn.concat([ones(mesh, 2, 16, layout=ROW_MAJOR)] * 2, -1),
    "streamed rows": lambda mesh: ttnn.layer_norm(ones(mesh, 1, 8192)),
    "a sharded input": lambda mesh: ttnn.layer_norm(sharded(mesh, 1, 2)),
    "bfloat8_b cache": partial(updated_cache, values=torch.ones(1, 64)),
    "nearly fill L1": prefill_in_a_full_l1,
}


@pytest.mark.parametrize("topic", GUESSES)
def test_what_only_wormhole_recorded_is_a_guess(card, chip, topic):
    GUESSES[topic](chip)
    with pytest.raises(ttnn.UnverifiedWarning, match=f"{topic}.*, on Blackhole"):
        GUESSES[topic](card)


def test_a_prefill_with_room_to_spare_is_no_guess(card):
    prefill_in_a_full_l1(card, spare=128)


def test_the_model_commands(tmp_path):
    folder = save(tiny(), tmp_path)
    answer = report("generate", folder, "Hello", "--machine", "p150", "--max-new-tokens", 2)
    assert [answer[key] for key in ("mesh", "chip", "on_mesh", "tokens")] == ["1x1", "blackhole", "all", 2]
    layer = report("mlp", folder, "--machine", "p150")
    assert (layer["mesh"], layer["chip"]) == ("1x1", "blackhole") and layer["relative_error"] < 0.06


@pytest.mark.parametrize("command", ["mlp", "generate Hi --max-new-tokens 2", "eval --max-tokens 8", "tune --max-kl 9"])
def test_a_model_command_admits_a_guess_without_a_line_of_code(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    warnings.simplefilter("always", ttnn.UnverifiedWarning)
    name, *options = command.split()
    options += ["--max-tokens", 8] * (name == "tune")
    result = invoke(name, save(tiny(), tmp_path), *options, "--machine", "p150", "--mesh", "1x2")
    assert result.exit_code == 0 and ".py:" not in result.stderr
    assert result.stderr.startswith("UnverifiedWarning: ") and "more than one chip, on Blackhole" in result.stderr


def test_an_mlp_folds_its_prefill_where_tenstorrents_does(card, chip):
    weights = [nn.LazyWeight(torch.ones(32, 32)) for _ in range(3)]
    assert [nn.MLP1D(*weights, mesh_device=each).config.prefill_len_cutoff for each in (card, chip)] == [512, 1024]
