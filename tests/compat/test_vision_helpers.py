"""What tt-metal's vision models and encoders call besides the ops: preprocessing, `tt_lib` and sharded heads."""

import pytest
import torch
from torch import nn

import meshtwin as ttnn
from meshtwin.compat.tt_lib import fallback_ops, utils

prepare = ttnn.model_preprocessing


def test_layers_are_found_with_the_sizes_that_they_see():
    model = nn.Sequential(nn.Conv2d(3, 8, 3, stride=2), nn.Sequential(nn.MaxPool2d(2), nn.GroupNorm(2, 8)))
    args = prepare.infer_ttnn_module_args(model=model, run_model=lambda m: m(torch.ones(2, 3, 9, 13)), device=None)
    assert isinstance(args[0], prepare.Conv2dArgs) and (args[0].batch_size, args["0"].stride) == (2, (2, 2))
    assert [(each.input_height, each.input_width) for each in (args[1][0], args[1][1])] == [(4, 6), (2, 3)]
    assert not model[0]._forward_pre_hooks


@pytest.mark.parametrize("bias", [False, True])
def test_a_folded_batch_norm_gives_the_same(bias):
    conv, norm, x = nn.Conv2d(3, 4, 3, bias=bias), nn.BatchNorm2d(4), torch.randn(2, 3, 5, 5)
    norm(conv(x))
    folded = nn.functional.conv2d(x, *prepare.fold_batch_norm2d_into_conv2d(conv, norm.eval()))
    torch.testing.assert_close(folded, norm(conv(x)))


def test_distribute_and_a_host_tensor_that_is_read_into(open_mesh):
    mesh, x = open_mesh(1, 2), torch.randn(2, 32).bfloat16()
    with ttnn.distribute(ttnn.ShardTensorToMesh(mesh, dim=0)):
        parts = ttnn.from_torch(x, device=mesh)
    landing = ttnn.allocate_tensor_on_host(parts.spec, mesh)
    ttnn.copy_device_to_host_tensor(parts, landing)
    with ttnn.distribute(ttnn.ConcatMeshToTensor(mesh, dim=0)):
        assert torch.equal(ttnn.to_torch(landing), x)
    with pytest.raises(RuntimeError, match="host_tensor"):
        ttnn.copy_device_to_host_tensor(ttnn.from_torch(x, device=mesh), landing)


def test_sharded_heads_go_by_key_head_or_by_core(open_mesh):
    x = torch.randn(1, 32, 384).bfloat16()
    blocks = ttnn.create_sharded_memory_config([32, 384], ttnn.CoreGrid(x=2, y=1), ttnn.ShardStrategy.BLOCK)
    tiles = ttnn.from_torch(x, layout=ttnn.TILE_LAYOUT, device=open_mesh(1, 1), memory_config=blocks)
    options = {"num_heads": 4, "memory_config": ttnn.L1_HEIGHT_SHARDED_MEMORY_CONFIG}
    *_, by_head = ttnn.transformer.split_query_key_value_and_split_heads(tiles, **options)
    *_, by_core = ttnn.experimental.split_query_key_value_and_split_heads(
        ttnn.unsqueeze(tiles, 1), ttnn.CoreCoord(2, 1), **options
    )
    assert torch.equal(ttnn.to_torch(by_head)[0], x.view(32, 4, 3, 32)[:, :, 2].transpose(0, 1))
    assert torch.equal(ttnn.to_torch(by_core)[0], x.view(32, 2, 3, 2, 32)[:, :, 2].flatten(1, 2).transpose(0, 1))


def test_tt_lib_runs_pytorch_between_a_download_and_an_upload(open_mesh):
    mesh, x, conv = open_mesh(1, 1), torch.randn(1, 3, 34, 34).bfloat16(), nn.Conv2d(3, 4, 3)
    y = fallback_ops.Conv2d(conv.weight, conv.bias.view(1, 1, 1, 4), 3, 4, 3)(ttnn.from_torch(x, device=mesh))
    assert y.layout is ttnn.TILE_LAYOUT and torch.equal(ttnn.to_torch(y), conv(x.float()).bfloat16())
    assert fallback_ops.reshape(y, 1, 1, -1, 1).storage_type() is ttnn.StorageType.HOST
    assert utils.pad_activation(torch.ones(2, 5)).shape == (2, 1, 32, 32)
    assert utils.pad_weight(torch.ones(2, 5)).shape == (1, 1, 32, 32)


def test_tt_lib_compares_tensors(capsys):
    a = torch.tensor([[100.0, 0.0], [1.0, 2.0]])
    assert utils.is_close(a, a + torch.tensor([[5.0, 0.05], [0.0, 0.0]]))
    assert not utils.is_close(a, far := a + torch.tensor([[0.0, 0.0], [0.5, 0.0]]))
    assert utils.print_diff_argmax(a, far) == 0.5 and "at [1, 0]: 1.0 and 1.5" in capsys.readouterr().out
