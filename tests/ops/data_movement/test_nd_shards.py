"""Shards of any rank, and views that change the width of rows."""

import pytest
import torch

import meshtwin as ttnn
from examples import DEVICES, declarations, instantiated, random_values, spread
from helpers import L1, ROW_MAJOR, TILE, captured, put, read, semaphores, small_integers


def cores(columns, rows=1):
    return ttnn.CoreRangeSet([ttnn.CoreRange((0, 0), (columns - 1, rows - 1))])


def nd(shard, grid, **options):
    return ttnn.MemoryConfig(ttnn.BufferType.L1, ttnn.NdShardSpec(ttnn.Shape(shard), grid, **options))


SEVERAL_ON_A_CORE = nd([1, 32, 32], cores(3))


def test_l1_is_charged_for_the_fullest_core(chip):
    first = put(chip, torch.zeros(32, 32), memory=L1)
    x = put(chip, torch.zeros(2, 64, 64), memory=SEVERAL_ON_A_CORE)
    assert first.buffer_address() - x.buffer_address() == 3 * 2048  # 8 shards on 3 cores


@pytest.mark.parametrize(("grid", "layout"), [(cores(2, 2), "BLOCK_SHARDED"), (cores(4), "ND_SHARDED")])
def test_blocks_are_ordinary_shards_on_a_grid_of_their_width(chip, grid, layout):
    memory = put(chip, torch.zeros(64, 64), memory=nd([32, 32], grid)).memory_config()
    assert memory.memory_layout.name == layout and memory.nd_shard_spec == nd([32, 32], grid).nd_shard_spec


@pytest.mark.parametrize("memory", [SEVERAL_ON_A_CORE, nd([1, 64, 64], cores(2))])
def test_files_and_json_keep_the_spec(chip, tmp_path, memory):
    x = put(chip, values := small_integers(2, 64, 64), memory=memory)
    ttnn.dump_tensor(tmp_path / "x.tensorbin", x)
    loaded = ttnn.load_tensor(tmp_path / "x.tensorbin", device=chip)
    assert loaded.spec == x.spec and torch.equal(read(loaded), values)
    assert ttnn.MemoryConfig.from_json(x.memory_config().to_json()) == memory


def test_a_destination_may_be_named_by_the_config_that_made_it(chip):
    memory, values = nd([1, 64, 64], cores(2)), small_integers(2, 64, 64)
    into = put(chip, torch.zeros(2, 64, 64), memory=memory)
    assert ttnn.to_memory_config(put(chip, values), memory, output_tensor=into) is into
    assert torch.equal(read(ttnn.neg(into, memory_config=memory, output_tensor=into)), -values)


@pytest.mark.filterwarnings("ignore")
def test_every_op_takes_nd_shards_or_refuses_them(open_mesh):
    mesh, faults = open_mesh(1, DEVICES, "FABRIC_1D_RING", l1_small_size=1 << 15), {}

    def tensor(like):
        shard = [32, 32] if like.layout is TILE else [1, 32][-len(like.shape) :]
        memory = nd(shard, cores(1), shard_distribution_strategy=ttnn.ShardDistributionStrategy.CONTIGUOUS_1D)
        host = spread(mesh, random_values(like, DEVICES), like.dtype or ttnn.bfloat16, like.layout)
        return ttnn.to_device(host, mesh, memory)

    with ttnn.dry_run():
        for name, declaration in declarations().items():
            for example in declaration.examples:
                try:
                    call = instantiated(example, tensor, semaphores(mesh, 8))
                    declaration.function(*call.given, **call.named)
                except (ttnn.Refusal, NotImplementedError, ttnn.HazardWarning):
                    pass
                except Exception as error:
                    faults[name] = repr(error)
    assert faults == {}


def rows_on_cores(chip, values):
    shards = ttnn.ShardSpec(cores(len(values)), [1, values.shape[-1]], ttnn.ShardOrientation.ROW_MAJOR)
    memory = ttnn.MemoryConfig(ttnn.TensorMemoryLayout.HEIGHT_SHARDED, ttnn.BufferType.L1, shards)
    return put(chip, values, memory=memory, layout=ROW_MAJOR)


def overwrite(tensor, values):
    ttnn.copy_host_to_device_tensor(ttnn.from_torch(values, ttnn.bfloat16), tensor)


def test_a_view_of_another_width_shares_the_buffer(chip):
    x = rows_on_cores(chip, torch.zeros(4, 192))
    view = ttnn.experimental.view(x, [4, 3, 64])
    assert view.buffer_address() == x.buffer_address()
    overwrite(x, values := small_integers(4, 192, largest=99))
    assert torch.equal(read(view), values.view(4, 3, 64))
    overwrite(view, -values.view(4, 3, 64))
    assert torch.equal(read(x), -values)


def test_a_trace_sees_new_values_through_such_a_view(open_mesh):
    chip = open_mesh(1, 1, "DISABLED", trace_region_size=1 << 20)
    x = rows_on_cores(chip, torch.zeros(4, 192))
    out, replay = captured(chip, lambda: ttnn.to_memory_config(ttnn.experimental.view(x, [12, 64]), L1))
    for _ in range(3):
        overwrite(x, values := small_integers(4, 192, largest=99))
        replay()
        assert torch.equal(read(out), values.view(12, 64))
