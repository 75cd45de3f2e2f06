"""The long tail of elementwise ops, in what their recordings and their examples leave out."""

import math

import pytest
import torch

import meshtwin as ttnn
from activations import OF_FLOATS, OF_INTEGERS, PARAMETERS
from helpers import put, read, width_sharded

pytestmark = pytest.mark.filterwarnings("ignore::meshtwin.UnverifiedWarning")
Type = ttnn.UnaryOpType
golden_of = ttnn.operations.activations.get_golden_function_for_activation


def activation(kind):
    return ttnn.UnaryWithParam(kind, *PARAMETERS.get(kind.name, ()))


def test_every_activation_follows_its_golden_function(chip):
    for kind in [*OF_FLOATS, Type.LGAMMA]:
        values = torch.linspace(0.1, 0.95, 18) + (kind in (Type.ACOSH, Type.LGAMMA))
        ours = read(ttnn.unary_chain(put(chip, values, ttnn.float32), [activation(kind)]))
        golden = golden_of(activation(kind))(values).float()
        torch.testing.assert_close(ours, golden, rtol=0.01, atol=0.025 if kind is Type.GELU else 0.002, msg=kind.name)


@pytest.mark.parametrize(
    ("dtype", "names"),
    [
        (ttnn.int32, "ADD_UNARY_SFPU SUB_UNARY_SFPU RSUB MAXIMUM MINIMUM UNARY_GE UNARY_EQ RELU_MAX RELU_MIN FILL"),
        (ttnn.uint32, "ADD_UNARY_SFPU MAXIMUM MINIMUM UNARY_LT UNARY_GT RELU_MAX RELU_MIN"),
    ],
    ids=["int32", "uint32"],
)
def test_activations_of_integers(chip, dtype, names):
    values = torch.tensor([0, 2, 3, 4, 1000, -7 if dtype is ttnn.int32 else 2**31 + 5])
    x = put(chip, values.to(torch.int32 if dtype is ttnn.int32 else torch.uint32), dtype)
    steps = [ttnn.UnaryWithParam(Type[name], 3) for name in names.split()]
    for step in steps + [activation(each) for each in OF_INTEGERS] * (dtype is ttnn.int32):
        golden = golden_of(step)(values.double() if step in steps else values)
        assert ttnn.to_torch(ttnn.unary_chain(x, [step])).long().tolist() == golden.long().tolist(), step


def test_common_divisors_at_the_ends_of_the_range(chip):
    pairs = [(0, 0), (0, -5), (2**31 - 1, 1), (1, 2**31 - 1), (2**30, -(2**20)), (1836311903, 1134903170), (-12, -18)]
    a, b = (put(chip, torch.tensor(each, dtype=torch.int32), ttnn.int32) for each in zip(*pairs, strict=True))
    assert ttnn.to_torch(ttnn.gcd(a, b)).tolist() == [math.gcd(*each) for each in pairs]


def test_goldens_write_in_place_and_know_the_packer():
    x = torch.tensor([0.0, 2.0], dtype=torch.bfloat16)
    assert ttnn.get_golden_function(ttnn.asin)(x).tolist() == [0, math.inf]
    assert ttnn.get_golden_function(ttnn.logical_and_)(x, x) is x and x.tolist() == [0, 1]


def test_a_ternary_result_takes_the_shards_on_the_most_cores(chip):
    a, b = (put(chip, torch.ones(32, 128), memory=width_sharded([32, 128 // cores], cores)) for cores in (2, 4))
    assert ttnn.addcmul(a, b, a).memory_config() == ttnn.where(a, a, b).memory_config() == b.memory_config()


def test_a_scalar_of_mac_has_any_of_its_names(chip):
    x = put(chip, torch.tensor([3.0]))
    calls = ttnn.mac(x, x, value=2), ttnn.mac(x, value=2, input_tensor_c=x), ttnn.mac(x, value1=2, value2=5)
    assert [read(each).item() for each in calls] == [11, 9, 11]
    with pytest.raises(TypeError, match="three operands"):
        ttnn.mac(x, x, x, value=2)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: ttnn.unary_chain(x, []), "ops_chain is empty"),
        (lambda x: ttnn.unary_chain(x, [Type.THRESHOLD]), "needs its threshold and value"),
        (lambda x: ttnn.unary_chain(x, [activation(Type.LEFT_SHIFT)]), "LEFT_SHIFT does not take"),
        (lambda x: ttnn.polyval(x, []), "coeffs is empty"),
        (lambda x: ttnn.clamped_silu_glu(x, x, 0), "limit is 0"),
        (lambda x: ttnn.bitcast(x, ttnn.float32), "two types of 16 bits"),
    ],
)
def test_refusals_name_their_cause(chip, call, words):
    with pytest.raises(ttnn.Refusal, match=words):
        call(put(chip, torch.ones(2, 2)))
