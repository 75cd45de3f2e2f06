"""What the recordings of sparse_matmul leave open: meshes, traces, long tables, and what it leaves unread."""

import hashlib
import warnings

import numpy as np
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


def drawn(*shapes):
    random = np.random.default_rng(2)
    return [torch.tensor(random.standard_normal(each)).float().bfloat16() for each in shapes]


def digest_of(result):
    """The expected ones are from the same calls on TTNN 0.81.1 and ttsim 1.10.0."""
    return hashlib.sha256(ttnn.to_torch(result).float().numpy().tobytes()).hexdigest()[:16]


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


@pytest.mark.parametrize(
    ("of_a", "of_b", "activation", "warning"),
    [
        (40, 40, None, None),
        (40, 40, ttnn.UnaryWithParam(ttnn.UnaryOpType.RELU), ttnn.HazardWarning),
        (40, 60, None, None),
        (60, 40, None, ttnn.UnverifiedWarning),
    ],
)
def test_an_activation_and_a_k_that_differs_within_a_tile_change_nothing(chip, of_a, of_b, activation, warning):
    a, b = drawn((1, 1, 3, 60), (1, 2, 60, 32))
    left, right = ttnn.fill_implicit_tile_padding(put(chip, a[..., :of_a]), 3.0), put(chip, b[:, :, :of_b])
    sparsity, blocks = put(chip, torch.tensor([[0.0, 1]]), layout=ROWS), config(32, fused_activation=activation)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        out = ttnn.sparse_matmul(left, right, sparsity=sparsity, program_config=blocks)
    assert digest_of(out) == "0297d3a21d8f1944"
    assert [each.category for each in seen] == [warning] * bool(warning)


@pytest.mark.parametrize("dtype", [ttnn.bfloat8_b, ttnn.float32])
def test_k_must_have_as_many_tiles_in_both(chip, dtype):
    a, b = small_integers(2, 33), small_integers(1, 65, 64)
    options = {"sparsity": put(chip, torch.ones(1, 1), layout=ROWS), "program_config": config()}
    options["dtype"] = ttnn.bfloat16
    assert torch.equal(read(ttnn.sparse_matmul(put(chip, a, dtype), put(chip, b[:, :64]), **options)), a @ b[:, :33])
    with pytest.raises(ttnn.Refusal, match="K is 33 in one and 65 in the other"):
        ttnn.sparse_matmul(put(chip, a, dtype), put(chip, b), **options)


def test_the_time_is_that_of_the_products_where_the_arguments_tell_their_number():
    def seconds(call, **options):
        with ttnn.estimate_time() as estimate:
            call(a, b, program_config=config(256, in0_block_w=4), **options)
        return None if estimate.unknown else estimate.device_seconds

    with ttnn.dry_run():
        chip = ttnn.open_device(device_id=0)
        a, b = (put(chip, torch.empty(1, 8, *each, device="meta")) for each in ((32, 2048), (2048, 256)))
        options = {"sparsity": put(chip, torch.ones(1, 8), layout=ROWS), "is_input_a_sparse": True}
        unknown, two, eight = (seconds(ttnn.sparse_matmul, nnz=nnz, **options) for nnz in (None, 2, 8))
        dense = seconds(ttnn.matmul)
        ttnn.close_device(chip)
    assert unknown is None and eight == pytest.approx(dense) and 3 < eight / two < 4


def test_a_core_grid_is_refused_as_in_ttnn(chip):
    options = {"sparsity": put(chip, torch.ones(1, 1), layout=ROWS), "core_grid": ttnn.CoreGrid(y=1, x=2)}
    a, b = put(chip, torch.ones(2, 32)), put(chip, torch.ones(32, 64))
    with pytest.raises(ttnn.Refusal, match="program_config has a grid too"):
        ttnn.sparse_matmul(a, b, program_config=config(), **options)


@pytest.mark.parametrize(
    ("rows", "width", "digest"),
    [(1, 32, "210286181ec93e97"), (32, 32, "210286181ec93e97"), (1, 30, "841f3577965184bc")],
)
def test_a_bias_is_the_first_row_of_its_tiles(chip, rows, width, digest):
    a, b, bias = drawn((1, 1, 3, 32), (1, 2, 32, 32), (2, 32, 32))
    options = {"sparsity": put(chip, torch.ones(1, 2), layout=ROWS), "bias": put(chip, bias[:, :rows, :width])}
    options["indices"] = put(chip, torch.tensor([[1]], dtype=torch.int32), ttnn.uint16, layout=ROWS)
    assert digest_of(ttnn.sparse_matmul(put(chip, a), put(chip, b), program_config=config(32), **options)) == digest
