"""What the elementwise ops of several operands share: scalars, broadcasts, dtypes and activations."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch

from meshtwin.backends.formats import Format, format_of
from meshtwin.ops._define.builder import programmed
from meshtwin.ops._define.declaration import keyword
from meshtwin.ops.eltwise import costs
from meshtwin.ops.eltwise.activations import activated
from meshtwin.ops.eltwise.programs import Pair
from meshtwin.programs import conversions
from meshtwin.programs.kernel import Kernel, pack
from meshtwin.programs.values import Value, constant, select
from meshtwin.programs.words import bfloat16_bits, fit, to_float
from meshtwin.rules.activations import Activation, binary_activation_of
from meshtwin.rules.eltwise import any_size, elementwise_spec, recut_rows
from meshtwin.rules.reductions import check_dtype
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand, common_devices, destination
from meshtwin.spec import TILE_SIZE, DataType, Layout, Refusal, TensorSpec, UnaryWithParam
from meshtwin.spec.dtypes import INTEGERS, integer_range

Side: TypeAlias = Operand | int | float
WIDE = frozenset([DataType.FLOAT32, DataType.INT32, DataType.UINT32])  # these need the 32-bit register
FLOATS = frozenset([DataType.BFLOAT16, DataType.FLOAT32, DataType.BFLOAT8_B, DataType.BFLOAT4_B])
NOT_NARROW = FLOATS | WIDE
NOT_BYTES = NOT_NARROW | {DataType.UINT16}
_ON_MATRIX_UNIT = "squared_difference", "hypot", "ldexp", "bias_gelu"
ACTIVATIONS = [
    keyword(name, Sequence[Activation] | None, ())
    for name in ("activations", "input_tensor_a_activations", "input_tensor_b_activations")
]


class Arithmetic(NamedTuple):
    """One binary op."""

    name: str
    floats: Callable[[Kernel, Pair], Value]
    integers: Callable[[Value, Value, DataType], Value] | None  # without this, integers are taken as float32
    mixes: bool = True  # whether it takes two float dtypes
    scalars_whole: bool = False  # whether a scalar keeps its float32 bits, where others round it to bfloat16
    takes_fractions: bool = False  # whether integers and a float give float32, where others refuse them
    dtypes: Collection[DataType] = NOT_BYTES  # those that it takes


def tensors_of(op: str, sides: Sequence[Side]) -> list[Operand]:
    if not (tensors := [each for each in sides if isinstance(each, Operand)]):
        raise TypeError(f"{op} of two numbers makes no tensor; pass a Tensor as one of the operands")
    return tensors


def widened(function: Callable[..., torch.Tensor], x: torch.Tensor, *others: Any) -> torch.Tensor:
    """For ideals. PyTorch would round scalars and steps to bfloat16, where the chip keeps float32."""
    return function(x.float(), *others).to(x.dtype) if x.dtype is torch.bfloat16 else function(x, *others)


def is_fraction(value: Side) -> bool:
    return isinstance(value, float) and not value.is_integer()


def makes_floats(value: Side | None, dtype: DataType) -> bool:
    """Whether a product with this scalar, say, is of floats. Even a whole float does that, but only of 32 bits."""
    return isinstance(value, float) and dtype in WIDE


def whole_number(value: Any, dtype: DataType) -> Value:
    allowed = integer_range(dtype)
    if is_fraction(value) or int(value) not in allowed:
        raise Refusal(
            f"the tensor is {dtype}, so a scalar must be a whole number from {allowed[0]} to {allowed[-1]}, not "
            f"{value}; convert the tensor with typecast"
        )
    return constant(int(value))


def check_same_dtype(op: str, tensors: Sequence[Operand]) -> None:
    for each in tensors[1:]:
        if each.dtype is not tensors[0].dtype:
            raise Refusal(
                f"{tensors[0].name} is {tensors[0].dtype} and {each.name} is {each.dtype}, which {op} cannot mix; "
                "convert one with typecast"
            )


def check_takes_destination(op: str, tensors: Sequence[Operand], into: Operand | None) -> None:
    if into is not None and all(each.layout is Layout.ROW_MAJOR for each in tensors):
        raise Refusal(
            f"{tensors[0].name} is {tensors[0].layout}, with which {op} writes to no existing tensor; "
            "take a new result, or convert the operands with to_layout"
        )


def result_spec(tensors: Sequence[Operand], dtype: DataType | None, options: dict[str, Any]) -> TensorSpec:
    into = destination("output_tensor", options["output_tensor"], tensors[0], common_devices(*tensors))
    grid = tensors[0].mesh_spec.machine.grid
    return elementwise_spec(tuple(each.spec for each in tensors), dtype, options["memory_config"], into, grid)


def most_cores_first(tensors: Sequence[Operand]) -> list[Operand]:
    """A ternary kernel's result takes the shards of the operand that has the most cores."""
    return sorted(tensors, key=lambda x: -shards.num_cores() if (shards := x.memory_config.shard_spec) else 0)


def _check_shards_tilize(op: str, tensors: Sequence[Operand]) -> None:
    for each in tensors:
        shards = each.spec.memory_config.shard_spec
        if each.layout is Layout.ROW_MAJOR and shards and any(size % TILE_SIZE for size in shards.shape):
            raise Refusal(
                f"{each.name} is row-major in shards of {list(shards.shape)}, which {op} tilizes where they lie; "
                "give it shards of whole tiles, or interleave it"
            )


def far_broadcasts(op: str, tensors: Sequence[Operand]) -> list[str]:
    """The kernels count through all dims before the last five as one."""
    outer = [math.prod(each.shape[:-5]) for each in tensors]
    if len(set(outer) - {1}) < 2:
        return []
    return [
        f"{op} broadcasts {' and '.join(str(list(each.shape)) for each in tensors)} along dim -6. Beyond 6 dims the "
        "chip then reads past an operand's end, so its result is garbage; here it is not. Use repeat, or fewer dims"
    ]


def in_register(t: Kernel, x: Operand, value: Value, result: TensorSpec) -> Value:
    """An operand as the kernel meets it."""
    if x.layout is not result.layout and x.layout is Layout.ROW_MAJOR:
        value = value.padded(-1, 0) if value.shape[-1] > 1 else value
    value = value.expand(result.shape)
    return fit(value) if t.fp32_dest and x.format not in (Format.F32, Format.INTEGER) else value


def binary_call(how: Arithmetic, a: Side, b: Side, fast: bool = False, guess: str = "", **options: Any) -> Call:
    tensors = tensors_of(how.name, (a, b))
    first, asked = tensors[0], options.get("dtype")
    check_dtype(how.name, first.spec, [each for each in DataType if each in how.dtypes])
    if not how.mixes or any(each.dtype in INTEGERS for each in tensors):
        check_same_dtype(how.name, tensors)
    check_takes_destination(how.name, tensors, options["output_tensor"])
    _check_shards_tilize(how.name, tensors)
    fraction = how.takes_fractions and (makes_floats(a, first.dtype) or makes_floats(b, first.dtype))
    promoted = first.dtype in INTEGERS and (how.integers is None or fraction)
    dtype = DataType.FLOAT32 if promoted else first.dtype  # of the arithmetic, if that is on integers
    spec = result_spec(tensors, dtype if asked is None and options["output_tensor"] is None else asked, options)
    t = Kernel(first.mesh_spec.machine.chip, fp32_dest=not WIDE.isdisjoint((dtype, tensors[-1].dtype, spec.dtype)))
    after, *before = (
        [binary_activation_of(each.name, x) for x in options.get(each.name) or ()] for each in ACTIVATIONS
    )
    is_mixed = t.fp32_dest and any(each.dtype not in WIDE for each in tensors)
    if is_mixed and any(each.op_type.name != "RELU" for listed in before for each in listed):
        t.guess("activations of the operands on the 32-bit register, where one is not float32")
    if guess:
        t.guess(guess)
    scalar_format = Format.F32 if dtype is DataType.FLOAT32 else Format.BF16

    def read(each: Side, value: Value | None, activations: list[UnaryWithParam]) -> tuple[Value, Format]:
        if not isinstance(each, Operand) or value is None:
            value, format = _scalar(each, dtype, how.scalars_whole), scalar_format
        elif promoted and not fraction:  # the kernel reads a sign and a size, so the least int32 is 0
            value, format = select(value << 1, to_float(value), 0), Format.F32
        elif promoted:
            value, format = conversions.integer_to_float(value, each.dtype), Format.F32
        else:
            value, format = in_register(t, each, value, spec), each.format
            repeated = (1, 1, *each.shape)[-2:] != (1, 1, *spec.shape)[-2:]
            if repeated and [each.format for each in tensors] == [Format.BF16] * 2:
                value = pack(value, format)
        if activations:
            value = activated(t, activations, value, dtype)
            value = value if dtype in INTEGERS else pack(value, format)
        return value, format

    def result(*values: Value) -> Value:
        x, x_format = read(a, values[0] if isinstance(a, Operand) else None, before[0])
        y, y_format = read(b, values[-1] if isinstance(b, Operand) else None, before[1])
        if dtype in INTEGERS and how.integers is not None:
            register = conversions.wrapped(how.integers(x, y, dtype), dtype)
        else:
            register = how.floats(t, Pair(x, y, (x_format, y_format), fast))
        return finished(t, activated(t, after, register, dtype), dtype, spec.dtype)

    hazards = far_broadcasts(how.name, tensors)
    if not any(each.spec.memory_config.is_sharded() for each in tensors):  # TTNN tilizes sharded rows first
        hazards += recut_rows(how.name, spec.replace(memory_config=first.spec.memory_config), spec)
    activations = [each.op_type.name for listed in (after, *before) for each in listed]
    cost = partial(costs.binary, _takes_matrix_unit(how.name, tensors, fast), activations)
    repeats = [[size == 1 for size in (1, 1, *each.shape)[-2:]] for each in tensors]
    within_tiles = tuple(tuple(own and not all(sides) for own in sides) for sides in zip(*repeats, strict=True))
    built = any_size(*(each.spec for each in tensors), spec), within_tiles, options.get("sub_core_grids"), *activations
    return programmed(
        how.name, tensors, spec, result, options["output_tensor"], t, hazards=hazards, cost=cost, built_for=built
    )


def _takes_matrix_unit(name: str, tensors: Sequence[Operand], fast: bool) -> bool:
    """For its time. Measured comparisons and logical ops are as quick as a sum there."""
    if all(each.format.is_32_bit for each in tensors):
        return False
    if name in ("add", "subtract", "rsub", "addalpha", "subalpha", "mul"):
        return fast or (name == "mul" and any(each.format.block_bits for each in tensors))
    return name in ("eq", "ne", "lt", "le", "gt", "ge", *_ON_MATRIX_UNIT) or name.startswith("logical")


def finished(t: Kernel, register: Value, held: DataType, wanted: DataType) -> Value:
    """The register in the result's dtype."""
    if held is wanted or INTEGERS.isdisjoint((held, wanted)):
        return pack(register, format_of(wanted))
    if DataType.UINT8 in (held, wanted) or (held is DataType.UINT16 and wanted in WIDE):
        t.guess(f"a result of {wanted} from {held}")
    if format_of(wanted).block_bits:  # unlike typecast's, this packer rounds twice
        return pack(conversions.typecast(register, held, DataType.BFLOAT16), format_of(wanted))
    return conversions.typecast(register, held, wanted)


def _scalar(value: Any, dtype: DataType, whole: bool) -> Value:
    if dtype in INTEGERS:
        return whole_number(value, dtype)
    return constant(float(value) if whole or dtype is DataType.FLOAT32 else bfloat16_bits(float(value)))
