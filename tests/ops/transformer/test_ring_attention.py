"""Ring-distributed attention, beyond what the recordings show."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import meshtwin as ttnn
from decoding import indices
from helpers import compute, error, parts, put, read

ring_attention = ttnn.transformer.ring_distributed_scaled_dot_product_attention


def chunks(q, k, **fields):
    return ttnn.SDPAProgramConfig(compute_with_storage_grid_size=(8, 8), q_chunk_size=q, k_chunk_size=k, **fields)


def prompt(rows=256):
    return [torch.randn(1, heads, rows, 32) for heads in (2, 1, 1)]


@pytest.mark.parametrize(("shape", "size", "places"), [((2, 2), 2, [0, 0, 1, 1]), ((2, 4), 4, [0, 1, 2, 3] * 2)])
def test_each_device_takes_the_parts_of_its_place_on_the_first_axis_that_fits(open_mesh, shape, size, places):
    mesh, values = open_mesh(*shape), prompt()
    whole = scaled_dot_product_attention(*values, is_causal=True, enable_gqa=True).chunk(2 * size, 2)
    with ttnn.compare() as comparison:
        out = ring_attention(*(put(mesh, each) for each in values), size)
    for place, actual in zip(places, parts(out), strict=True):
        assert error(actual, torch.cat([whole[place], whole[-1 - place]], 2)) < 0.05
    assert [0 < each.own_error < 0.05 for each in comparison.lines if "ring" in each.op] == [True]


def test_a_paged_cache_gives_the_bits_of_the_whole_prompt(chip):
    (q, k, v), order, config = prompt(), [2, 0, 3, 1], chunks(32, 64)
    whole = [read(ring_attention(*(put(chip, x) for x in (q, k, v)), 4, r, program_config=config)) for r in (3, 0)]
    pages = [put(chip, x.view(4, 1, 64, 32)[torch.tensor(order).argsort()]) for x in (k, v)]
    options = {"page_table": indices(chip, [order]), "chunk_start_idx": 128, "program_config": config}
    second_half = read(ring_attention(put(chip, q[:, :, 128:]), *pages, 2, 0, **options))
    assert torch.equal(second_half, torch.cat([each[:, :, 32:] for each in whole], 2))


@pytest.mark.parametrize("approximate_exp", [False, True])
@pytest.mark.parametrize(("fidelity", "wide"), [("LoFi", True), ("HiFi2", False), ("HiFi4", True)])
def test_the_kernel_gives_the_bits_of_the_programs(chip, fidelity, wide, approximate_exp):
    operands = [put(chip, 2 * each) for each in prompt()]
    options = {"compute_kernel_config": compute(fidelity, wide)}
    options["program_config"] = chunks(64, 96, exp_approx_mode=approximate_exp)
    expected = read(ring_attention(*operands, 2, 1, **options))
    with ttnn.backend("reference"):
        assert torch.equal(read(ring_attention(*operands, 2, 1, **options)), expected)


@pytest.mark.parametrize(
    ("message", "table", "start"),
    [
        ("give both, or neither", None, 0),
        ("give both, or neither", [0, 1, 2], None),
        ("whole pages of 64", [0, 1, 2], 32),
        ("reaches 192 keys", [0, 1, 2], 128),
    ],
)
def test_refusals_of_the_chunked_call(chip, message, table, start):
    q, pages = put(chip, torch.randn(1, 1, 128, 32)), put(chip, torch.randn(4, 1, 64, 32))
    with pytest.raises(ttnn.Refusal, match=message):
        ring_attention(q, pages, pages, 2, 0, page_table=table and indices(chip, [table]), chunk_start_idx=start)


def test_a_page_that_the_cache_lacks(chip):
    q, pages = put(chip, torch.randn(1, 1, 128, 32)), put(chip, torch.randn(4, 1, 64, 32))
    ring_attention(q, pages, pages, 2, 0, page_table=indices(chip, [[0, 1, 9]]), chunk_start_idx=0)
    with pytest.warns(ttnn.HazardWarning, match="is 9, but the cache has 4 pages"):
        ring_attention(q, pages, pages, 2, 0, page_table=indices(chip, [[0, 1, 9]]), chunk_start_idx=64)
