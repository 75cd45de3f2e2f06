"""The ops that draw, and that the simulator cannot run, are held to their distributions."""

import pytest
import torch

import meshtwin as ttnn
from helpers import captured, parts, put, read

pytestmark = pytest.mark.filterwarnings("ignore::meshtwin.UnverifiedWarning")


@pytest.mark.parametrize("dtype", [ttnn.bfloat16, ttnn.float32])
def test_uniform_fills_its_range_in_place(chip, dtype):
    x = put(chip, torch.zeros(3, 200, 200), dtype)
    assert ttnn.uniform(x, -1.0, 3.0, 5) is x
    values = read(x)
    assert -1 <= values.min() < -0.98 and 2.97 < values.max() < 3
    assert torch.histc(values.float(), 4, -1, 3).div(values.numel()).sub(0.25).abs().max() < 0.01
    assert torch.equal(read(ttnn.uniform(x, to=3.0, seed=5, **{"from": -1.0})), values)
    assert not torch.equal(read(ttnn.uniform(x)), read(ttnn.uniform(x)))


def test_bernoulli_follows_each_probability(chip):
    chances = torch.tensor([0.0, 0.25, 0.75, 1.0])
    x = put(chip, chances[:, None, None].expand(4, 150, 150))
    assert (read(ttnn.bernoulli(x, 3)).mean((1, 2)) - chances).abs().max() < 0.01
    assert not torch.equal(read(ttnn.bernoulli(x)), read(ttnn.bernoulli(x)))


def test_randn_is_standard_and_repeats_with_its_seed(chip):
    values = read(ttnn.randn([200, 200], chip, dtype=ttnn.float32, seed=0))
    assert abs(values.mean()) < 0.02 and abs(values.std() - 1) < 0.02
    assert torch.equal(values, read(ttnn.randn([200, 200], chip, dtype=ttnn.float32, seed=0)))
    assert not torch.equal(read(ttnn.randn([8], chip)), read(ttnn.randn([8], chip)))


def test_dropout_adds_each_chips_id_to_its_seed(open_mesh):
    mesh = open_mesh(1, 2)
    x = put(mesh, torch.ones(32, 32))
    own = parts(ttnn.experimental.dropout(x, 0.5, 2.0, 40))
    for device, number in enumerate(mesh.get_device_ids()):
        shared = parts(ttnn.experimental.dropout(x, 0.5, 2.0, 40 + number, use_per_device_seed=False))
        assert torch.equal(shared[0], shared[1]) and torch.equal(shared[0], own[device])
    assert not torch.equal(*own)


def test_a_trace_holds_what_is_made_on_the_device(open_mesh):
    chip = open_mesh(1, 1, trace_region_size=1 << 20)
    result, replay = captured(chip, lambda: ttnn.uniform(ttnn.moreh_full([4, 4], 0, chip), 1.0, 2.0, 9))
    replay()
    assert read(result).min() >= 1 and read(result).max() < 2


def test_they_run_under_a_comparison(chip):
    with ttnn.compare():
        x = ttnn.uniform(ttnn.moreh_full([4, 4], 0, chip), 1.0, 2.0, 9)
        y = ttnn.bernoulli(x)
    assert read(y).eq(1).all()
