"""The fused op, and its pipeline on transports that misbehave."""

import json
import random
import threading
from functools import partial

import pytest
import torch

import meshtwin as ttnn
from helpers import compute, config_2d, error, parts, printed_by, put, synchronised, width_sharded
from meshtwin import backends
from meshtwin.fabric.local import LocalFabric
from meshtwin.nn import AllGatherLinear, LazyWeight


def operands(mesh, bias=True):
    count = mesh.get_num_devices()
    return (
        torch.randn(1, 1, 40, 64 * count),
        torch.randn(1, 1, 64 * count, 48 * count),
        torch.randn(48 * count) if bias else None,
    )


def fused(mesh, x, w, bias, **options):
    options = {"program_config": config_2d((8, 4), 1, 1, 1), "compute_kernel_config": compute()} | options
    options |= {
        "bias": None if bias is None else put(mesh, bias, dim=0),
        "dim": 3,
        "all_gather_core_grid_offset": (0, 4),
    }
    return ttnn.experimental.all_gather_matmul_async(
        put(mesh, x, dim=3), put(mesh, w, dim=3), **options, **synchronised(mesh, 2)
    )


@pytest.mark.parametrize("count", [3, 8, 32])
def test_each_device_multiplies_in_its_own_order(open_mesh, chip, count):
    mesh = open_mesh(1, count, "FABRIC_1D_RING")
    x, w, bias = operands(mesh)
    buffer = put(mesh, torch.zeros_like(x))
    config = config_2d((8, 4), 1, 1, 1, fused_activation=ttnn.UnaryOpType.SILU)
    _, product = fused(mesh, x, w, bias, persistent_output_buffer=buffer, program_config=config)
    assert all(torch.equal(each, x.bfloat16().float()) for each in parts(buffer))
    for device, actual in enumerate(parts(product)):
        order = [(device + step) % count for distance in range(count) for step in (-distance, distance)]
        k = torch.arange(64 * count).view(count, 64)[list(dict.fromkeys(order))].flatten()
        own = slice(48 * device, 48 * device + 48)
        options = {"program_config": config, "compute_kernel_config": compute(), "bias": put(chip, bias[own])}
        assert torch.equal(actual, parts(ttnn.linear(put(chip, x[..., k]), put(chip, w[..., k, own]), **options))[0])


@pytest.mark.filterwarnings("error::meshtwin.UnverifiedWarning")
def test_only_an_order_that_no_recording_fixes_warns(open_mesh, monkeypatch):
    monkeypatch.setattr("meshtwin.runtime.guesses._admitted", set())
    four, eight = (open_mesh(1, count, "FABRIC_1D_RING") for count in (4, 8))
    fused(eight, *operands(eight))
    with pytest.raises(ttnn.UnverifiedWarning, match="a ring of 4"):
        fused(four, *operands(four))


def test_the_activation_argument_is_ignored(ring):
    data = operands(ring)
    with pytest.warns(ttnn.HazardWarning, match="ignores activation='relu'.*fused_activation to .*RELU"):
        _, product = fused(ring, *data, activation="relu")
    assert all(map(torch.equal, parts(product), parts(fused(ring, *data)[1])))


def test_a_line_that_does_not_wrap_is_refused(open_mesh):
    mesh = open_mesh(1, 4)
    with pytest.raises(ttnn.Refusal, match="FABRIC_1D_RING"):
        fused(mesh, *operands(mesh))


class Unreliable(LocalFabric):
    """Lands nothing until a first multiply has begun, and then lands signals from another thread, in any order."""

    is_instant = False

    def __init__(self, seed, withheld=None, timeout=60):
        super().__init__(timeout)
        self.random, self.withheld, self.landed = random.Random(seed), withheld, set()
        self.multiplying = threading.Semaphore(0)

    def post(self, sends, receives, landed):
        signals = [(device, position) for device in range(8) for position in range(1, 8)]
        assert len(receives) == len(signals)

        def deliver():
            for index in self.random.sample(range(len(signals)), len(signals)):
                self.multiplying.acquire(timeout=60 if not self.landed else 0.002)
                if signals[index] != self.withheld:
                    self.landed.add(signals[index])
                    landed(index)

        threading.Thread(target=deliver, daemon=True).start()


@pytest.fixture
def partial_products(ring, monkeypatch):
    """For each call of the kernel: its spans, and the signals that had landed by then."""
    backend, calls = backends.load(ttnn.get_backend()), []
    multiply = backend.matmul

    def watched(*arguments):
        if isinstance(ring.fabric, Unreliable):
            calls.append((arguments[-1].spans.tolist(), set(ring.fabric.landed)))
            ring.fabric.multiplying.release()
        multiply(*arguments)

    monkeypatch.setattr(backend, "matmul", watched)
    return calls


@pytest.mark.parametrize("seed", range(6))
def test_arrival_times_change_no_bit(ring, partial_products, seed):
    data = operands(ring, bias=seed % 2)
    options = {"compute_kernel_config": compute(wide=seed % 3 == 0, l1_acc=seed < 3), "dtype": ttnn.bfloat8_b}
    expected = parts(fused(ring, *data, **options)[1])
    ring.fabric = Unreliable(seed)
    assert all(map(torch.equal, parts(fused(ring, *data, **options)[1]), expected))
    assert partial_products[0] == ([[0, 1]] * 8, set())
    assert len(partial_products) > 2
    for spans, landed in partial_products:
        assert {
            (device, position) for device, span in enumerate(spans) for position in range(*span) if position
        } <= landed


def test_a_slice_that_never_comes(ring, partial_products):
    ring.fabric = Unreliable(0, withheld=(5, 3), timeout=2)
    with pytest.raises(TimeoutError, match="device 5 waited 2 s for slice 3, which travels forward"):
        fused(ring, *operands(ring))


@pytest.mark.parametrize("rows", [(1,), (2, 50), (700,)])
def test_the_layer(ring, rows):
    w, bias, x = torch.randn(300, 200), torch.randn(200), torch.randn(*rows, 300)
    layer = AllGatherLinear(LazyWeight(w), LazyWeight(10 * bias), activation="relu", mesh_device=ring)
    for _ in range(3):
        assert error(layer.run_torch(x), (x @ w + 10 * bias).relu()) < 0.01


@pytest.mark.parametrize("dtype", [ttnn.bfloat16, ttnn.bfloat8_b])
@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("silu", ttnn.silu),
        ("neg", ttnn.neg),
        ("gelu", ttnn.gelu),
        ("gelu_approx", partial(ttnn.gelu, fast_and_approximate_mode=True)),
    ],
)
def test_the_layers_activation_beside_a_program_config(ring, name, function, dtype):
    weights, x = [LazyWeight(torch.randn(256, 256) / 16), LazyWeight(torch.randn(256))], torch.randn(32, 256)

    def result(activation, fused_activation):
        config = config_2d((8, 4), 1, 1, 1, fused_activation=fused_activation)
        options = {"program_config": config, "compute_kernel_config": compute(), "dtype": dtype}
        layer = AllGatherLinear(*weights, activation=activation, mesh_device=ring, **options)
        out = layer(layer.from_torch(x))
        assert config == config_2d((8, 4), 1, 1, 1, fused_activation=fused_activation)
        return out

    first = result(None, ttnn.UnaryOpType.SILU)
    assert all(map(torch.equal, parts(result(name, ttnn.UnaryOpType.SILU)), parts(function(first))))
    if dtype is ttnn.bfloat16:  # which holds the register exactly
        assert all(map(torch.equal, parts(result(name, None)), parts(function(result(None, None)))))


def test_the_layer_names_an_unknown_activation(ring):
    with pytest.raises(ValueError, match="activation 'swish' is unknown"):
        AllGatherLinear(LazyWeight(torch.randn(256, 256)), activation="swish", mesh_device=ring)


@pytest.mark.parametrize(("options", "count"), [(["--quick"], 10), pytest.param([], 17, marks=pytest.mark.slow)])
def test_acceptance(options, count):
    cases = json.loads(printed_by("acceptance", "--json", *options))["cases"]
    assert len(cases) == count
    for case in cases:
        assert case["gathered_exactly"] and case["pcc"] >= 0.99
        assert case["relative_error"] < (0.13 if "bfloat4_b" in case["case"] else 0.01)


def test_the_products_shards_are_checked_only_with_a_buffer(open_mesh):
    mesh = open_mesh(1, 8, "FABRIC_1D_RING")
    x, w = torch.randn(1, 1, 32, 256), torch.randn(1, 1, 256, 4096)
    blocks = {"in0_block_w": 1, "out_subblock_h": 1, "out_subblock_w": 1, "per_core_M": 1, "per_core_N": 2}
    config = ttnn.MatmulMultiCoreReuseMultiCast1DProgramConfig(
        compute_with_storage_grid_size=(8, 1), fuse_batch=True, mcast_in0=True, **blocks
    )
    call = partial(fused, mesh, x, w, None, program_config=config, memory_config_mm=width_sharded((32, 32), 8, 2))
    assert call()[1].memory_config() == width_sharded((32, 64), 8)
    with pytest.raises(ttnn.Refusal, match="outside the matmul's 8x1 grid"):
        call(persistent_output_buffer=put(mesh, torch.zeros_like(x)))
