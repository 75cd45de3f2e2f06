"""What the recordings of sparse_matmul leave open: meshes, traces, long tables, and what it leaves unread."""

import pytest
import torch

import meshtwin as ttnn
from helpers import captured, parts, put, read, small_integers

ROWS = ttnn.ROW_MAJOR_LAYOUT


def config(columns=64, **fields):
    sizes = {"in0_block_w": 1, "out_subblock_h": 1, "out_subblock_w": 1, "per_core_M": 1, "per_core_N": 1}
    return ttnn.MatmulMultiCoreReuseMultiCast1DProgramConfig(
        compute_with_storage_grid_size=(columns // 32, 1), fuse_batch=False, mcast_in0=True, **sizes | fields
    )


def test_each_device_follows_its_own_sparsity(open_mesh):
    mesh = open_mesh(1, 2)
    a, b, flags = small_integers(1, 1, 3, 40), small_integers(1, 6, 40, 64), torch.tensor([[1.0, 0, 0, 0, 2, 3]])
    sparsity = put(mesh, flags, dim=1, layout=ROWS)
    out = ttnn.sparse_matmul(put(mesh, a), put(mesh, b, dim=1), sparsity=sparsity, program_config=config())
    expected = (a @ b)[0] * (flags != 0).view(6, 1, 1)
    assert torch.equal(torch.cat([each.view(3, 3, 64) for each in parts(out)]), expected)


def test_a_trace_follows_the_sparsity_that_it_finds(open_mesh):
    chip = open_mesh(1, 1, trace_region_size=1 << 20)
    a, b = small_integers(4, 2, 32), small_integers(4, 32, 64)
    left, right, sparsity = put(chip, a), put(chip, b), put(chip, torch.tensor([[1.0, 1, 0, 0]]), layout=ROWS)
    options = {"sparsity": sparsity, "nnz": 2, "is_input_a_sparse": True, "program_config": config()}
    out, execute = captured(chip, lambda: ttnn.sparse_matmul(left, right, **options))

    def replay(flags):
        ttnn.copy_host_to_device_tensor(ttnn.from_torch(flags, ttnn.bfloat16), sparsity)
        execute()
        return read(out)

    for flags in torch.tensor([[[0.0, 1, 1, 0]], [[1, 0, 0, 1]], [[0, 0, 1, 1]]]):
        assert torch.equal(replay(flags), a @ b * flags.view(4, 1, 1))
    with pytest.warns(ttnn.HazardWarning, match="nnz is 2, but sparsity has 3 set entries .* would hang"):
        flags = torch.tensor([[1.0, 1, 1, 0]])
        assert torch.equal(replay(flags), a @ b * flags.view(4, 1, 1))


def test_weights_that_are_not_chosen_have_no_effect(chip):
    a, b = small_integers(2, 32), small_integers(3, 32, 64)
    b[1] = torch.nan
    sparsity = put(chip, torch.tensor([[1.0, 0, 1]]), layout=ROWS)
    out = ttnn.sparse_matmul(put(chip, a), put(chip, b), sparsity=sparsity, program_config=config())
    assert torch.equal(read(out), a @ b.nan_to_num(0))


def test_a_compact_destination_of_many_groups(chip):
    a, b, flags = small_integers(7, 1, 32), small_integers(11, 32, 64), torch.rand(7, 11) < 0.6
    into = put(chip, torch.ones(1, nnz := int(flags.sum()), 1, 64))
    options = {"sparsity": put(chip, flags.float(), layout=ROWS), "nnz": nnz, "optional_output_tensor": into}
    ttnn.sparse_matmul(put(chip, a), put(chip, b), program_config=config(), **options)
    assert torch.equal(read(into)[0], (a[:, None] @ b)[flags])


def test_an_index_past_the_last_matrix_is_refused(chip):
    indices = put(chip, torch.tensor([[1, 3]], dtype=torch.int32), ttnn.uint16, layout=ROWS)
    options = {"sparsity": put(chip, torch.ones(1, 3), layout=ROWS), "indices": indices, "program_config": config()}
    with pytest.raises(ttnn.Refusal, match="indices holds 3, and input_tensor_b has 3 matrices"):
        ttnn.sparse_matmul(put(chip, torch.ones(2, 32)), put(chip, torch.ones(1, 3, 32, 64)), **options)
