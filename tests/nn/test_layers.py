import dataclasses
import os
import runpy

import pytest
import torch
import torch.nn.functional as F

import meshtwin as ttnn
from helpers import DRAM, L1, PROGRAMS, ROOT, compute, config_2d, error, meshtwin, output_of, python, width_sharded
from meshtwin.nn import MLP1D, MLP2D, TT_CCL, LazyWeight, MLP2DConfig, default_topology, get_tt_ccl, resolve_lazy_weight


def weights(dim, hidden):
    return [torch.randn(shape) / shape[0] ** 0.5 for shape in [(dim, hidden), (hidden, dim), (dim, hidden)]]


def dense(x, w1, w2, w3):
    return (F.silu(x @ w1) * (x @ w3)) @ w2


def lazy(matrices):
    return [LazyWeight(each, dtype=None) for each in matrices]


@pytest.mark.parametrize(
    ("shape", "kind"),
    [((8, 4), MLP2D), ((4, 8), MLP2D), ((2, 3), MLP2D), ((1, 8), MLP1D), ((3, 1), MLP1D), ((1, 1), MLP1D)],
)
def test_sizes_that_fill_no_tile(open_mesh, shape, kind):
    matrices = weights(100, 250)
    layer = kind(*lazy(matrices), mesh_device=open_mesh(*shape), prefill_len_cutoff=64)
    for rows in [(1,), (32,), (2, 17), (150,)]:
        x = torch.randn(*rows, 100)
        assert error(layer.run_torch(x), dense(x, *matrices)) < 0.08


def test_every_way_to_call_it_gives_the_same(open_mesh):
    mesh, matrices, x = open_mesh(2, 2), weights(128, 256), torch.randn(1, 1, 32, 128)
    ttnn.SetDefaultDevice(mesh)
    config = MLP2DConfig(*lazy(matrices))
    layer, again = MLP2D.from_config(config), LazyWeight(x)
    assert layer.config.is_resolved() and not config.is_resolved()
    assert layer.config.w1_w3_dtype == ttnn.bfloat8_b
    assert MLP2D(*map(LazyWeight, matrices)).config.w1_w3_dtype == ttnn.bfloat16
    for mode in ("decode", "prefill"):
        results = [
            layer(again, mode),
            layer.forward(layer.from_torch(x, mode), mode),
            getattr(layer, f"{mode}_forward")(again),
        ]
        assert all(torch.equal(layer.to_torch(each), layer.run_torch(x, mode)) for each in results)


def observed(mesh, mode, **settings):
    """All that a pass shows: its ops, its stages' specs, and its result."""
    torch.manual_seed(0)
    layer, specs = MLP2D(*lazy(weights(512, 1024)), mesh_device=mesh, **settings), []
    with ttnn.profile() as profile:
        out = layer.run_torch(
            torch.randn(32 if mode == "decode" else 128, 512), observer=lambda stage: specs.append(stage.tensor.spec)
        )
    return (
        [(op.op, op.operands, op.results, op.program_config, op.link_bytes) for op in profile.ops],
        specs,
        out.tolist(),
    )


def wide_1d(k, n):
    sizes = {"in0_block_w": k, "out_subblock_h": 1, "out_subblock_w": 1, "per_core_M": 1, "per_core_N": n}
    return ttnn.MatmulMultiCoreReuseMultiCast1DProgramConfig(
        compute_with_storage_grid_size=(8, 1), fuse_batch=True, mcast_in0=True, **sizes
    )


SETTINGS = {
    "topology": ttnn.Topology.Ring,
    "row_topology": ttnn.Topology.Ring,
    "num_reduce_scatter_links": 2,
    "num_all_gather_links": 1,
    "max_batch_size": 8,
    "mlp_activation_type": ttnn.UnaryOpType.GELU,
    "w1_w3_memcfg": L1,
    "w2_memcfg": L1,
    "decode_input_memcfg": DRAM,
    "decode_w1_w3_prg_config": wide_1d(1, 2),
    "decode_w2_prg_config": wide_1d(1, 2),
    "ff1_out_reduce_scatter_memcfg": width_sharded([32, 64], 1),
    "ff2_out_reduce_scatter_memcfg": width_sharded([32, 128], 1),
    "sharded_attn_input_memcfg": width_sharded([32, 64], 2),
    "prefill_input_memcfg": L1,
    "prefill_w1_w3_prg_config": lambda rows: config_2d((8, 4), 2, rows // 128, 1),
    "prefill_w2_prg_config": lambda rows: config_2d((8, 4), 2, rows // 128, 1),
    "w1_w3_dtype": ttnn.bfloat4_b,
    "w2_dtype": ttnn.bfloat4_b,
    "activation_dtype": ttnn.bfloat16,
    "ccl_dtype": ttnn.bfloat16,
    "mul_dtype": ttnn.bfloat16,
    "ff1_3_compute_kernel_cfg": compute("LoFi"),
    "ff2_compute_kernel_cfg": compute("LoFi"),
    "ff3_compute_kernel_cfg": compute("LoFi"),
    "prefill_len_cutoff": 64,
    "ff1_3_out_dtype": ttnn.bfloat16,
    "decode_product_memcfg": L1,
}


def test_no_setting_lacks_a_test():
    checked_elsewhere = {"w1", "w2", "w3", "mesh_device", "tt_ccl", "dim", "hidden_dim"}
    assert {each.name for each in dataclasses.fields(MLP2DConfig)} == {*SETTINGS, *checked_elsewhere}


@pytest.mark.parametrize("name", SETTINGS)
def test_each_setting_has_an_effect(open_mesh, name):
    mesh, mode = open_mesh(4, 4, "FABRIC_1D_RING"), "prefill" if name.startswith("prefill") else "decode"
    assert observed(mesh, mode, **{name: SETTINGS[name]}) != observed(mesh, mode) == observed(mesh, mode)


def test_mistakes_are_named(open_mesh):
    mesh, matrices = open_mesh(2, 2), weights(128, 256)
    layer = MLP2D(*lazy(matrices), mesh_device=mesh)
    for mistake, message in [
        (lambda: layer.run_torch(torch.ones(1, 128), "Decode"), "mode is 'Decode'"),
        (lambda: layer.run_torch(torch.ones(33, 128), "decode"), "max_batch_size=32"),
        (lambda: layer.run_torch(torch.ones(1, 100)), "rows of 128 values"),
        (lambda: MLP2D(*lazy(matrices), mesh_device=mesh, dim=64), "dim is 64"),
        (lambda: MLP2D(*lazy(matrices), mesh_device=mesh, hidden_dim=64), "hidden_dim is 64"),
        (lambda: MLP2D(*lazy(matrices[:1] * 3), mesh_device=mesh), "must be .dim, hidden."),
        (lambda: MLP2D(*lazy(matrices), mesh_device=open_mesh(1, 2)), "use MLP1D"),
        (lambda: MLP2D(*lazy(matrices)), "pass mesh_device="),
        (LazyWeight(matrices[0]).get_device_weight, "device and layout and memory_config"),
    ]:
        with pytest.raises(ValueError, match=message):
            mistake()


def test_lazy_weights(galaxy):
    weight = LazyWeight(torch.ones(40, 40), memory_config=L1, mesh_mapper_config=ttnn.MeshMapperConfig(None, -1))
    resolved = resolve_lazy_weight(
        weight, dtype=ttnn.bfloat4_b, memory_config=DRAM, device=galaxy, layout=ttnn.TILE_LAYOUT
    )
    assert (resolved.dtype, resolved.memory_config, resolved.padded_shape, weight.device) == (
        ttnn.bfloat16,
        L1,
        (40, 1024),
        None,
    )
    assert resolved.get_device_weight() is resolved.get_device_weight()


def test_pools(galaxy, ring, chip):
    assert [default_topology(each) for each in (galaxy, ring, chip)] == [ttnn.Topology.Linear, ttnn.Topology.Ring, None]
    pools = TT_CCL(galaxy)
    assert get_tt_ccl(galaxy) is get_tt_ccl(galaxy) is not pools
    first = pools.get_and_cycle_ag_semaphore_handles(0)
    MLP2D(*lazy(weights(64, 64)), mesh_device=galaxy, tt_ccl=pools).run_torch(torch.ones(1, 64))  # one gather on axis 0
    assert pools.get_and_cycle_ag_semaphore_handles(0) == first != pools.get_and_cycle_ag_semaphore_handles(0)


def test_from_model_args(galaxy, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests" / "mocks")
    from models.tt_transformers.tt.model_config import ModelArgs

    matrices = weights(1024, 2000)
    state = {
        f"layers.3.feed_forward.{name}.weight": each.T for name, each in zip(("w1", "w2", "w3"), matrices, strict=True)
    }
    layer = MLP2D.from_model_args(galaxy, None, ModelArgs(1024, 2048), state, tmp_path, 3)
    assert (layer.config.w1_w3_dtype, layer.config.decode_w1_w3_prg_config) == (ttnn.bfloat4_b, None)
    for rows in (32, 128):
        x = torch.randn(rows, 1024)
        assert 0.1 < error(layer.run_torch(x), dense(x, *matrices)) < 0.2
    assert len(list((tmp_path / "layers.3.feed_forward").iterdir())) == 3
    with pytest.raises(ValueError, match=r"cluster_shape is \[1, 8\]"):
        MLP2D.from_model_args(galaxy, None, ModelArgs(1024, 2048, (1, 8)), state, None, 3)


@pytest.mark.slow
@pytest.mark.skipif(
    "TENSTORRENT_MLP_2D" not in os.environ, reason="TENSTORRENT_MLP_2D must name the folder of mlp_2d.py"
)
def test_the_same_bits_as_tenstorrents_layer():
    output = output_of(
        meshtwin("run", "--strict", PROGRAMS / "against_tenstorrent.py", os.environ["TENSTORRENT_MLP_2D"])
    )
    assert len(output.splitlines()) == 14


def test_the_layers_need_only_ttnns_names_and_signatures(open_mesh, monkeypatch, capsys):
    folders = [ROOT / "tests" / "mocks" / "vendor", ROOT / "tests" / "mocks", ROOT / "tests"]
    path = os.pathsep.join(filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")]))
    restricted = python(PROGRAMS / "every_layer.py", env={"MESHTWIN_TARGET": "ttnn", "PYTHONPATH": path})
    monkeypatch.syspath_prepend(folders[1])
    try:
        runpy.run_path(PROGRAMS / "every_layer.py")
    finally:
        ttnn.SetDefaultDevice(None)
    package, digest = capsys.readouterr().out.split()
    assert (package, output_of(restricted)) == ("meshtwin", f"ttnn {digest}\n")


def test_a_weight_is_loaded_again_once_it_is_freed_or_changed(open_mesh):
    first, x = MLP2D(*lazy(weights(64, 64)), mesh_device=open_mesh(2, 2)), torch.randn(1, 64)
    expected, second = first.run_torch(x), MLP2D.from_config(first.config)
    assert torch.equal(second.run_torch(x), expected)
    first.deallocate()
    assert torch.equal(second.run_torch(x), expected)
    second.config.w2.source = torch.zeros(64, 64)
    assert not second.run_torch(x).any()
