"""Convolutions beyond their recordings: bands, meshes, prepared weights, hazards and refusals."""

import tracemalloc

import pytest
import torch
import torch.nn.functional as F

import meshtwin as ttnn
from helpers import DRAM, L1, ROW_MAJOR, TILE, captured, compute, parts, put, read, small_integers
from meshtwin.ops.conv import bands

HEIGHT, BLOCK, WIDTH = (ttnn.TensorMemoryLayout[f"{each}_SHARDED"] for each in ("HEIGHT", "BLOCK", "WIDTH"))


@pytest.fixture
def chip(open_mesh):
    return open_mesh(1, 1, l1_small_size=1 << 15, trace_region_size=1 << 20)


def sizes(x, w, groups=1):
    names = "batch_size", "input_height", "input_width", "in_channels"
    return dict(zip(names, x.shape, strict=True), out_channels=len(w), kernel_size=w.shape[2:], groups=groups)


def convolve(mesh, x, w, image=None, weights=None, groups=1, **options):
    """Of PyTorch's tensors, unless the mesh's own are given."""
    return ttnn.conv2d(
        input_tensor=image or put(mesh, x, layout=ROW_MAJOR),
        weight_tensor=weights or ttnn.from_torch(w, ttnn.bfloat16),
        device=mesh,
        **sizes(x, w, groups),
        **options,
    )


def expected(x, w, **options):
    return F.conv2d(x.permute(0, 3, 1, 2), w, **options).permute(0, 2, 3, 1).flatten(0, 2)[None, None]


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize(
    ("shape", "scheme", "dilation"),
    [
        ((7, 9, 11, 32), HEIGHT, 1),  # several images to a band, by whole panels
        ((2, 37, 21, 8), HEIGHT, 1),  # some lines to a band, each line as one row
        ((1, 3, 601, 8), HEIGHT, 1),  # a part of a line to a band
        ((1, 31, 23, 40), BLOCK, 2),  # by tables
    ],
)
def test_bands_give_the_whole(chip, monkeypatch, shape, scheme, dilation, wide):
    """Sums of so few small integers are exact."""
    monkeypatch.setattr(bands, "BAND_BYTES", 1)
    x, w = small_integers(*shape, largest=1).float(), small_integers(35, shape[3], 2, 3, largest=1).float()
    bias, options = small_integers(35).float(), {"padding": (1, 2), "dilation": (dilation, dilation), "stride": (1, 2)}
    result = convolve(
        chip,
        x,
        w,
        bias_tensor=ttnn.from_torch(bias.view(1, 1, 1, -1)),
        conv_config=ttnn.Conv2dConfig(shard_layout=scheme),
        compute_config=compute("HiFi4", wide, l1_acc=False),
        **options,
    )
    assert torch.equal(read(result).float(), expected(x, w, bias=bias, **options))


def test_memory_grows_with_the_image_and_not_with_its_windows(chip):
    x, w = torch.ones(1, 128, 128, 32), torch.ones(32, 32, 9, 9)
    image, config = put(chip, x, layout=ROW_MAJOR), compute("LoFi")
    tracemalloc.start()
    try:
        convolve(chip, x, w, image, padding=(4, 4), compute_config=config)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert x.numel() * 2 < peak < x.numel() * 81 * 2 / 4


def test_each_device_has_its_own_images_and_filters(open_mesh):
    mesh = open_mesh(1, 2, l1_small_size=1 << 15)
    x, w = small_integers(2, 6, 8, 64, largest=1).float(), small_integers(64, 64, 2, 2, largest=1).float()
    weights = ttnn.from_torch(w, ttnn.bfloat16, mesh_mapper=ttnn.ShardTensorToMesh(mesh, 0))
    image, config = put(mesh, x, dim=0), ttnn.Conv2dConfig(shard_layout=BLOCK)
    result = convolve(mesh, x[:1], w[:32], image, weights, conv_config=config)
    for part, own, filters in zip(parts(result), x.split(1), w.split(32), strict=True):
        assert torch.equal(part.float(), expected(own, filters))


def prepared(chip, x, w, config, memory=DRAM):
    return ttnn.prepare_conv_weights(
        weight_tensor=ttnn.from_torch(w, ttnn.bfloat16),
        input_memory_config=memory,
        input_layout=ROW_MAJOR,
        weights_format="OIHW",
        has_bias=False,
        device=chip,
        input_dtype=ttnn.bfloat16,
        conv_config=config,
        stride=(1, 1),
        padding=(0, 0),
        dilation=(1, 1),
        **sizes(x, w),
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scheme", [HEIGHT, BLOCK, WIDTH, None])
def test_prepared_weights_give_the_same_bits_in_a_trace(chip, scheme):
    x, w, config = torch.randn(1, 8, 9, 40), torch.randn(24, 40, 3, 2), ttnn.Conv2dConfig(shard_layout=scheme)
    image, weights = put(chip, x, layout=ROW_MAJOR), prepared(chip, x, w, config)
    first = read(convolve(chip, x, w, image, conv_config=config))
    result, replay = captured(chip, lambda: convolve(chip, x, w, image, weights, conv_config=config))
    replay()
    assert torch.equal(read(result), first)


def test_weights_for_another_scheme_are_a_hazard(chip):
    x, w = torch.randn(1, 8, 8, 64), torch.randn(32, 64, 3, 3)
    weights, config = (
        prepared(chip, x, w, ttnn.Conv2dConfig(shard_layout=BLOCK)),
        ttnn.Conv2dConfig(shard_layout=HEIGHT),
    )
    with pytest.warns(ttnn.HazardWarning, match="prepared for another sharding"):
        result = convolve(chip, x, w, weights=weights, conv_config=config)
    assert torch.equal(read(result), read(convolve(chip, x, w, conv_config=config)))


def test_a_config_that_is_changed_later_is_read_again(chip):
    x, w, config = -torch.ones(1, 4, 8, 8), torch.ones(8, 8, 2, 2), ttnn.Conv2dConfig()
    assert read(convolve(chip, x, w, conv_config=config)).max() == -32
    config.activation = ttnn.UnaryWithParam(ttnn.UnaryOpType.RELU)
    assert read(convolve(chip, x, w, conv_config=config)).min() == 0


def test_a_call_leaves_only_its_result_in_l1(chip):
    x, w = torch.randn(1, 8, 8, 32), torch.randn(32, 32, 3, 3)
    image = put(chip, x, memory=L1, layout=ROW_MAJOR)
    result = convolve(chip, x, w, image, conv_config=ttnn.Conv2dConfig(deallocate_activation=True))
    assert not image.is_allocated() and result.is_sharded()
    ttnn.deallocate(result)
    assert ttnn.get_memory_view(chip, ttnn.BufferType.L1).total_bytes_allocated_per_bank == 0


def test_wrong_weights_are_refused_before_the_input_is_freed(chip):
    x, w = torch.randn(1, 8, 8, 32), torch.randn(32, 32, 3, 3)
    image, config = put(chip, x, memory=L1, layout=ROW_MAJOR), ttnn.Conv2dConfig(deallocate_activation=True)
    with pytest.raises(ttnn.Refusal, match=r"weight_tensor is \[32, 16, 3, 3\].*\[32, 32, 3, 3\]"):
        convolve(chip, x, w, image, ttnn.from_torch(w[:, :16]), conv_config=config)
    assert image.is_allocated()


@pytest.mark.parametrize(
    ("shape", "kernel", "options", "words"),
    [
        ((1, 2, 8, 8), (3, 3), {}, "covers"),
        ((1, 32, 3, 8), (3, 3), {}, "index table"),
        ((1, 8, 8, 8), (3, 3), {"stride": (0, 1)}, "stride"),
        ((1, 8, 8, 8), (3, 3), {"groups": 3}, "groups is 3"),
        ((1, 8, 8, 8), (3, 3), {"padding": (1, 1, 1)}, "padding"),
        ((1, 8, 8, 8), (3, 3), {"bias_tensor": ttnn.from_torch(torch.ones(1, 1, 1, 8).int())}, "only floats"),
    ],
)
def test_refusals_name_the_cause(chip, shape, kernel, options, words):
    with pytest.raises((ttnn.Refusal, ValueError, TypeError), match=words):
        convolve(chip, torch.ones(shape), torch.ones(8, 8, *kernel), **options)


def test_a_depthwise_line_warns_that_it_has_no_activation(chip):
    x, w = -torch.ones(1, 1, 32, 32), torch.ones(32, 1, 1, 3)
    with pytest.warns(ttnn.HazardWarning, match="ignores"):
        result = convolve(chip, x, w, groups=32, conv_config=ttnn.Conv2dConfig(activation=ttnn.UnaryOpType.RELU))
    assert read(result).max() == -3


@pytest.mark.parametrize("groups", [1, 4])
def test_the_comparison_follows_raw_and_prepared_weights(chip, groups):
    x, w = torch.randn(1, 8, 8, 32), torch.randn(32, 32 // groups, 3, 3)
    with ttnn.compare() as comparison:
        _, (weights, _) = convolve(chip, x, w, groups=groups, return_weights_and_bias=True)
        convolve(chip, x, w, weights=weights, groups=groups)
    rows = [each for each in comparison.lines if each.op == "conv2d"]
    assert rows and all(0 < each.own_error < 0.03 for each in rows)


def test_a_mask_for_other_cores_is_a_hazard(chip):
    memory = ttnn.create_sharded_memory_config([32, 80], ttnn.CoreGrid(x=2, y=1), ttnn.ShardStrategy.BLOCK)
    x = put(chip, torch.randn(1, 1, 32, 80), memory=memory, layout=ROW_MAJOR)
    mask = ttnn.to_device(ttnn.create_group_norm_input_mask(80, 8, 1), chip)
    with pytest.warns(ttnn.HazardWarning, match="group 4's columns"):
        ttnn.group_norm(x, num_groups=8, input_mask=mask)


def test_bilinear_upsampling_is_pytorchs(chip):
    x = small_integers(2, 3, 5, 32).float()
    result = ttnn.upsample(put(chip, x, layout=ROW_MAJOR), (2, 4), mode="bilinear")
    planes = F.interpolate(x.permute(0, 3, 1, 2), scale_factor=(2, 4), mode="bilinear")
    assert torch.equal(read(result).float(), planes.permute(0, 2, 3, 1))


def test_a_pool_of_strips_gives_images_in_dram(chip):
    x = torch.randn(1, 12, 8, 32).bfloat16()
    slices = ttnn.Op2DSliceConfig(slice_type=ttnn.Op2DDRAMSliceHeight, num_slices=2)
    result = ttnn.max_pool2d(
        put(chip, x, layout=TILE), *x.shape, (3, 3), (2, 2), (1, 1), (1, 1), dram_slice_config=slices
    )
    assert result.memory_config() == DRAM
    assert torch.equal(read(result).float(), F.max_pool2d(x.float().permute(0, 3, 1, 2), 3, 2, 1).permute(0, 2, 3, 1))
