"""A declared example with one bad operand: the refusal names that operand, and what is wrong with it."""

import pytest

import meshtwin as ttnn
from examples import declarations, mapped, random_values
from meshtwin.ops._define.declaration import ItsMesh, Like

EMPTY, NO_DIMS, INTEGERS = "empty", {"shape": ()}, {"dtype": ttnn.uint8, "low": 0, "high": 3}


@pytest.mark.parametrize(
    ("name", "place", "change", "message"),
    [
        ("experimental.conv3d", 1, NO_DIMS, r"bias_tensor is .* needs tiles of \[1, 40\]"),
        ("experimental.conv3d", 1, {"shape": (0, 40)}, r"bias_tensor is .* needs tiles of \[1, 40\]"),
        ("experimental.conv3d", 0, EMPTY, "input_tensor is .* no empty tensor"),
        ("experimental.prepare_conv3d_weights", 0, EMPTY, "weight_tensor is .* no empty tensor"),
        ("experimental.hc_sum_reduce", 0, EMPTY, "input is .* no empty tensor"),
        ("experimental.nlp_concat_heads_boltz", 0, EMPTY, "input_tensor is .* no empty tensor"),
        ("grid_sample", 1, EMPTY, "grid is .* no empty tensor"),
        ("rotate", 0, EMPTY, "input_tensor is .* no empty tensor"),
        ("addmm", 2, INTEGERS, "mat2_tensor is DataType.UINT8"),
        ("addmm", 1, {"layout": ttnn.ROW_MAJOR_LAYOUT}, "mat1_tensor is Layout.ROW_MAJOR"),
        ("addcdiv", 2, INTEGERS, "input_c is DataType.UINT8"),
        ("lerp", 1, INTEGERS, "end is DataType.UINT8"),
        ("bcast", 1, INTEGERS, "input_b is DataType.UINT8"),
        ("experimental.isin", 0, INTEGERS, "^elements is DataType.UINT8; use int32"),
        ("index_fill", 0, NO_DIMS, r"dim is 1, which is out of range for a tensor of \[\]"),
        ("transformer.joint_scaled_dot_product_attention", 1, NO_DIMS, r"input_tensor_k is \[\]; .* \[1, 2, S, 32\]"),
    ],
)
def test_a_bad_operand(chip, name, place, change, message):
    declaration, places = declarations()[name], iter(range(9))

    def tensor(like):
        if next(places) == place:
            like = like._replace(**{"shape": (*like.shape[:-1], 0)} if change is EMPTY else change)
        return ttnn.from_torch(random_values(like, 1)[0], like.dtype or ttnn.bfloat16, layout=like.layout, device=chip)

    given, named = mapped(mapped(declaration.examples[0], ItsMesh, lambda _: chip), Like, tensor)
    with pytest.raises(ttnn.Refusal, match=message):
        declaration.function(*given, **named)


def test_a_choice_of_types_reads_as_english(chip):
    with pytest.raises(TypeError, match="shifts must be an int or a sequence of int, not 'x'"):
        ttnn.roll(ttnn.zeros([2, 2], device=chip), "x")
