"""Parameters with which each `UnaryOpType` can be tried."""

import meshtwin as ttnn

_WITH_A_NUMBER = """
    LEAKY_RELU RELU_MAX RELU_MIN HEAVISIDE RSUB RDIV ADD_UNARY_SFPU SUB_UNARY_SFPU MUL_UNARY_SFPU DIV_UNARY_SFPU
    UNARY_NE UNARY_EQ UNARY_GT UNARY_LT UNARY_GE UNARY_LE REMAINDER FMOD FILL PRELU_SFPU MAXIMUM MINIMUM RPOW POWER
"""
_ON_BITS = ["BITWISE_AND", "BITWISE_OR", "BITWISE_XOR", "LEFT_SHIFT", "RIGHT_SHIFT"]
PARAMETERS = {
    **dict.fromkeys(_WITH_A_NUMBER.split(), (0.75,)),
    **dict.fromkeys([*_ON_BITS, "POWER_ITERATIVE", "POLYGAMMA"], (3,)),
    **dict.fromkeys(["THRESHOLD", "CLAMP_TSS"], (0.25, 0.5)),
    "TYPECAST": (ttnn.float32.value, ttnn.bfloat16.value),
}
OF_INTEGERS = [ttnn.UnaryOpType[name] for name in [*_ON_BITS, "BITWISE_NOT"]]
OF_FLOATS = [each for each in ttnn.UnaryOpType if each not in OF_INTEGERS and each.name != "LGAMMA"]  # any float dtype
