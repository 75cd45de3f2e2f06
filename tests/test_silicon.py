"""Numbers that other people printed on real cards, beside ours for the same inputs. The sources are:

- the second TTNN tutorial of https://github.com/tenstorrent/tt-metal, by Tenstorrent, as saved in July 2024;
- notebooks 5 to 7 of https://github.com/urbanspr1nter/ttnn-sandbox, by urbanspr1nter, as saved in April 2025;
- reports at https://github.com/tenstorrent/tt-metal/issues, whose numbers are in the tests' names.

They ran other releases of TTNN, so a call spells out the defaults of its day where those have changed.
docs/explanation/silicon.md has the counts that these tests hold.
"""

import math

import numpy as np
import pytest
import torch

import meshtwin as ttnn
from helpers import TILE, config_2d, put, read

pytestmark = pytest.mark.filterwarnings("ignore::meshtwin.UnverifiedWarning")

CORNERS = [0, 1, -2, -1]  # the rows and columns that a printed tensor shows
BOTH_CHIPS = pytest.mark.parametrize("card", ["n150", "p150"], indirect=True)
BLACKHOLE = pytest.mark.parametrize("card", ["p150"], indirect=True)


@pytest.fixture
def card(request, open_mesh):
    with ttnn.machine(getattr(request, "param", "n150")):
        yield open_mesh(1, 1)


def on(card, values, dtype=ttnn.bfloat16):
    return put(card, torch.as_tensor(values), dtype)


def as_printed(values, form=".5f"):
    """Adding 0 hides the sign of a zero."""
    return [format(each + 0.0, form) for each in torch.as_tensor(values, dtype=torch.float64).flatten().tolist()]


def check(ours, printed, form=".5f", differing=()):
    """`differing` has the places at which the two are known to differ."""
    pairs = list(zip(as_printed(ours, form), as_printed(printed, form), strict=True))
    assert [place for place, (a, b) in enumerate(pairs) if a != b] == list(differing), pairs


def kernel(fidelity, fp32_dest=False):
    return ttnn.WormholeComputeKernelConfig(
        math_fidelity=ttnn.MathFidelity[fidelity],
        fp32_dest_acc_en=fp32_dest,
        packer_l1_acc=False,
        math_approx_mode=True,
    )


def older_softmax(x):
    return ttnn.softmax(x, -1, numeric_stable=False, compute_kernel_config=kernel("HiFi4"))


def randn_of_2024(seed, count):
    """`torch.randn(dtype=bfloat16)` of PyTorch 2.2: Box-Muller in bfloat16, on 8 random bits."""

    def rounded(x):
        return x.bfloat16().float()

    source = np.random.MT19937()
    source.state = np.random.RandomState(seed).get_state(legacy=False)
    uniform = torch.from_numpy((source.random_raw(count) & 255).astype(np.float32) / 256).reshape(-1, 2, 8)
    radius = rounded(rounded(-2 * rounded(rounded(1 - uniform[:, 0]).log())).sqrt())
    angle = rounded((2 * math.pi * uniform[:, 1].double()).float())
    return torch.stack([rounded(radius * rounded(angle.cos())), rounded(radius * rounded(angle.sin()))], 1).flatten()


def test_the_tutorials_matmul(card):
    a, b = randn_of_2024(0, 2 << 20).reshape(2, 1024, 1024)
    product = read(ttnn.matmul(on(card, a), on(card, b), compute_kernel_config=kernel("HiFi2")))
    printed, columns = [33.75, 9.25, -39.5, -6.625], [0, 1, 30, 31]
    check(product[0, columns], printed)
    check((a[0] @ b)[columns].bfloat16(), printed, differing=[1, 2, 3])  # exact arithmetic is not enough


WORDS = torch.tensor([[43, 15, 89], [55, 87, 66], [57, 85, 64], [22, 58, 33], [77, 25, 10], [5, 80, 55]]) / 100


def test_notebook_5_whole_attention(card):
    weights = older_softmax(on(card, WORDS) @ on(card, WORDS.T))
    printed = [
        [0.44141, 0.58984, 0.57812],
        [0.43359, 0.64844, 0.56641],
        [0.46094, 0.58594, 0.52344],
        [0.41602, 0.64844, 0.55859],
    ]
    check(read(weights @ on(card, WORDS))[CORNERS], printed)


def test_notebook_6_keys(card):
    torch.manual_seed(123)
    _, weight = torch.rand(3, 2), torch.rand(3, 2)
    printed = [[0.36719, 0.76562], [0.44141, 1.14062], [0.18164, 0.32812], [0.32422, 0.96094]]
    check(read(on(card, WORDS) @ on(card, weight))[CORNERS], printed)


def test_notebook_7_scores_weights_and_context(card):
    torch.manual_seed(789)
    q, k, v = (torch.nn.Linear(3, 2, bias=False)(WORDS).detach() for _ in "qkv")
    scores = on(card, q) @ on(card, k.T)
    printed = [
        [0.28906, 0.07178, 0.13379, -0.04980],
        [0.46484, 0.17090, 0.17676, 0.00867],
        [0.21777, 0.08691, 0.07812, 0.01489],
        [0.34180, 0.12598, 0.12988, 0.00720],
    ]
    check(read(scores)[CORNERS][:, CORNERS], printed)

    # The fifth row's weights are each one bfloat16 step above the card's, and one of its results differs with them.
    weights = older_softmax(on(card, ttnn.to_torch(scores) / 2**0.5))
    printed = [
        [0.19629, 0.16211, 0.17188, 0.15039],
        [0.20898, 0.16504, 0.16602, 0.14355],
        [0.18652, 0.16602, 0.16309, 0.15625],
        [0.19922, 0.16602, 0.16602, 0.14941],
    ]
    check(read(weights)[CORNERS][:, CORNERS], printed, differing=range(8, 12))
    printed = [*[[-0.0737, 0.0708]] * 3, [-0.0757, 0.0684], [-0.0762, 0.0669], [-0.0747, 0.0698]]
    check(read(weights @ on(card, v)), printed, ".4f", differing=[9])


def sum_of_ones(card, count, dtype, config):
    a, b = on(card, torch.ones(32, count), dtype), on(card, torch.ones(count, 32), dtype)
    return read(ttnn.matmul(a, b, program_config=config_2d((8, 8), 2, 1, 1), compute_kernel_config=config)).unique()


@pytest.mark.parametrize(
    ("fidelity", "fp32_dest", "printed"), [("LoFi", False, 8192), ("HiFi2", False, 8192), ("HiFi2", True, 6144)]
)
def test_8449_a_sum_of_6144_ones(card, fidelity, fp32_dest, printed):
    check(sum_of_ones(card, 6144, ttnn.bfloat16, kernel(fidelity, fp32_dest)), [printed])


def test_11954_a_sum_of_4096_ones_in_bfloat4_b(card):
    check(sum_of_ones(card, 4096, ttnn.bfloat4_b, kernel("HiFi2")), [512])


def test_12847_softmax(card):
    x = [[1.296875, -0.625, 0.890625, -0.7734375, 0.30273438, -0.09033203, 0.052978516, -0.4140625, -0.5, 0.071777344]]
    printed = [0.2773, 0.0417, 0.1934, 0.0347, 0.1074, 0.0693, 0.0825, 0.0527, 0.0481, 0.0840]
    ours = read(older_softmax(on(card, x)))[0]
    check(ours, printed, ".4f", differing=[0, 1, *range(3, 10)])
    assert ours.tolist() == pytest.approx(printed, rel=0.03)


def test_12923_a_product_on_the_matrix_unit(card):
    check(read(ttnn.multiply(on(card, [[1.3125]]), on(card, [[7.96875]]), fast_and_approximate_mode=True)), [10.5])


def test_51557_every_nan(card):
    bits = [sign | 0x7F80 | mantissa for sign in (0, 0x8000) for mantissa in range(1, 128)]
    nans = torch.tensor([bits], dtype=torch.int32).short().view(torch.bfloat16)
    check(read(ttnn.to_layout(ttnn.from_torch(nans, device=card), TILE)), [math.inf] * 127 + [-math.inf] * 127)
    check(read(ttnn.clone(on(card, nans))), [math.nan] * 254)


@BLACKHOLE
@pytest.mark.parametrize(
    ("rows", "causal", "printed"),
    [
        (2048, False, 0.0391),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [(4096, False, 0.0508), (8192, False, 0.2031), (8192, True, 0.1875), (16384, False, 0.2070)]
        ),
    ],
)
def test_51911_the_worst_row_sum_of_attention(card, rows, causal, printed):
    torch.manual_seed(0)  # the report names randn and no seed
    q, k, v = torch.randn(1, 1, rows, 128), torch.randn(1, 1, rows, 128), torch.ones(1, 1, rows, 128)
    sums = ttnn.transformer.scaled_dot_product_attention(on(card, q), on(card, k), on(card, v), is_causal=causal)
    check((read(sums) - 1).abs().max(), [printed], ".4f")


@BLACKHOLE
def test_54513_a_reciprocal_that_vanishes(card):
    check(read(ttnn.reciprocal(on(card, [[2.0**126]], ttnn.float32))), [0], "g")


def test_54514_reciprocals_of_powers_of_two(card):
    powers = [2.0**exponent for exponent in range(127)]
    check(read(ttnn.reciprocal(on(card, [powers], ttnn.float32))), [1 / each for each in powers], ".9g")


@BOTH_CHIPS
def test_55159_norms_that_overflow(card):
    def first(norm, pair, sizes):
        rows = torch.tensor(pair).repeat(32, 256)
        return [read(norm(on(card, size * rows, ttnn.float32)))[0, 0].item() for size in sizes]

    check(first(ttnn.rms_norm, [1.0, 1.0], [1e15, 1e18, 1e19, 1e25, 1e35]), [1, 0, 0, 1.00224e31, math.inf], ".6g")
    check(first(ttnn.layer_norm, [1.0, 2.0], [1e18, 1e19, 1e20]), [-0.999298, 0, 0], ".6g")


def test_55457_log_sigmoid_far_above_zero(card):
    """TTNN 0.81.1 gives 0 for these on the simulator, and so do we."""
    ours = read(ttnn.log_sigmoid(on(card, [[170.0, 172, 174, 176, 256, 266]])))
    check(ours, [-0.00253296, -0.0185547, -0.133789, -0.976562, -5.71153e34, -math.inf], ".6g", differing=range(6))
    check(ours, [0] * 6, "g")


def test_55717_silu_far_below_zero(card):
    check(read(ttnn.silu(on(card, [[-87.5, -88, -90, -91.5]], ttnn.float32))), [0] * 4, "g")


@BLACKHOLE
def test_55797_the_worst_error_of_a_large_reciprocal(card):
    x = 2.0**120 * (1 + torch.arange(1 << 16).reshape(256, 256) / 65536)
    ours = read(ttnn.reciprocal(on(card, x, ttnn.float32)))
    check(100 * (ours.double() * x.double() - 1).abs().max(), [0.56], ".2f")


def test_55798_softplus_far_below_zero(card):
    """Each step of the input changes the result wholly here, and the report gives only six digits of the second."""
    ours = read(ttnn.softplus(on(card, [[-1e7, -8.78182e6]], ttnn.float32)))
    check(ours, [math.inf, 0.715743], ".6g", differing=[1])


@BOTH_CHIPS
def test_56147_a_typecast_that_saturates(card):
    large = [2.0**31, 3e9, 1e38, math.inf]
    x = on(card, [[*large, *(-each for each in large)]], ttnn.float32)
    check(ttnn.to_torch(ttnn.typecast(x, ttnn.int32)), [2**31 - 1] * 4 + [-(2**31)] * 4, ".0f")
