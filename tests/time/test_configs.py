"""`matmul_configs`: each config is accepted, fits, has the profile's time, and tells the truth about its bits."""

import pytest
import torch

import meshtwin as ttnn
from helpers import DRAM, L1, TILE, compute, put, read, width_sharded

pytestmark = pytest.mark.filterwarnings("ignore::meshtwin.UnverifiedWarning")


def pasted(choice):
    return eval(f"dict({choice.python})", {"ttnn": ttnn})


def in_banks(rows, width):
    banks = ttnn.CoreRangeSet([ttnn.CoreRange(ttnn.CoreCoord(0, 0), ttnn.CoreCoord(11, 0))])
    shards = ttnn.ShardSpec(banks, [rows, width], ttnn.ShardOrientation.ROW_MAJOR)
    return ttnn.MemoryConfig(ttnn.TensorMemoryLayout.WIDTH_SHARDED, ttnn.BufferType.DRAM, shards)


CALLS = {
    "plain": ((96, 128), DRAM, (128, 64), DRAM, {}),
    "batches": ((3, 64, 64), L1, (3, 64, 32), L1, {"memory_config": L1}),
    "fused batch": ((2, 64, 64), DRAM, (64, 64), DRAM, {"compute_kernel_config": compute("HiFi4", wide=True)}),
    "activation": ((64, 128), DRAM, (128, 64), DRAM, {"core_grid": ttnn.CoreGrid(x=2, y=2), "activation": "relu"}),
    "transposed": ((64, 128), DRAM, (64, 128), DRAM, {"transpose_b": True, "dtype": ttnn.bfloat8_b}),
    "shards": ((32, 256), width_sharded((32, 64), 4), (256, 128), DRAM, {"memory_config": width_sharded((32, 32), 4)}),
}


@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_every_choice_runs_as_it_says(chip, name, with_bias):
    a, a_memory, b, b_memory, options = CALLS[name]
    a, b = put(chip, torch.randn(a), memory=a_memory), put(chip, torch.randn(b), memory=b_memory)
    columns = b.shape[0 if "transpose_b" in options else -1]
    options = options | {"bias": put(chip, torch.randn(1, columns)) if with_bias else None}
    own, choices = ttnn.linear(a, b, **options), ttnn.matmul_configs(a, b, **options)
    assert [each.seconds for each in choices] == sorted(each.seconds for each in choices)
    kept = {name: value for name, value in options.items() if name not in ("core_grid", "activation")}
    for choice in choices:
        assert pasted(choice)["program_config"] == choice.program_config
        with ttnn.profile() as profile:
            result = ttnn.linear(a, b, **kept | pasted(choice))
        assert (profile.ops[0].device_seconds, result.spec) == (choice.seconds, own.spec)
        assert torch.allclose(read(result), read(own), atol=1, rtol=0.05)
        assert choice.changes_bits or torch.equal(read(result), read(own)), choice.python
    assert any(each.changes_bits for each in choices)


def test_the_first_is_no_slower_than_ttnns_default_and_some_keep_its_bits(chip):
    with ttnn.dry_run(), ttnn.profile() as profile:
        a, b = put(chip, torch.empty(32, 4096, device="meta")), put(chip, torch.empty(4096, 2048, device="meta"))
        a @ b
    choices = ttnn.matmul_configs(a, b)
    assert min(each.seconds for each in choices if not each.changes_bits) <= profile.ops[-1].device_seconds


def test_weights_in_dram_shards_have_no_default_and_yet_a_list():
    a = ttnn.TensorSpec([32, 1024], ttnn.bfloat16, TILE, memory_config=width_sharded((32, 128), 8))
    b = ttnn.TensorSpec([1024, 3072], ttnn.bfloat8_b, TILE, memory_config=in_banks(1024, 256))
    best = ttnn.matmul_configs(a, b, memory_config=ttnn.L1_WIDTH_SHARDED_MEMORY_CONFIG)[0]
    assert type(best.program_config) is ttnn.MatmulMultiCoreReuseMultiCastDRAMShardedProgramConfig


def test_only_what_fits_is_listed(chip):
    spec = ttnn.TensorSpec([32, 2048], ttnn.bfloat16, TILE), ttnn.TensorSpec([2048, 2048], ttnn.bfloat16, TILE)
    assert max(each.circular_buffer_bytes for each in ttnn.matmul_configs(*spec, free_l1=50_000)) <= 50_000
    with pytest.raises(ttnn.Refusal, match="no program config suits these operands and 1,000 free bytes"):
        ttnn.matmul_configs(*spec, free_l1=1000)
    with ttnn.dry_run():
        a, b = (ttnn.allocate_tensor_on_device(each, chip) for each in spec)
        ballast = put(chip, torch.empty(64 * 32, 650 * 32, device="meta"), memory=L1)
    assert max(each.circular_buffer_bytes for each in ttnn.matmul_configs(a, b)) < 70_000 < ballast.volume()
    with pytest.raises(ttnn.Refusal, match="width of the first tensor"):
        ttnn.matmul_configs(b, a)
