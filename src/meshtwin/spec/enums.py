"""TTNN's enumerations with TTNN's numbers, and the short names that it gives to some of their members."""

from enum import Enum


class _Choice(Enum):
    __hash__ = object.__hash__  # Enum's own is Python code, and these are in every cache key

    def __repr__(self) -> str:
        return f"{type(self).__name__}.{self.name}"


class ClusterType(_Choice):
    """The kind of machine, such as a T3K or a Galaxy."""

    INVALID = 0
    N150 = 1
    N300 = 2
    T3K = 3
    GALAXY = 4
    TG = 5
    P100 = 6
    P150 = 7
    P150_X2 = 8
    P150_X4 = 9
    SIMULATOR_WORMHOLE_B0 = 10
    SIMULATOR_BLACKHOLE = 11
    N300_2x2 = 12
    P150_X8 = 13
    P300 = 14
    SIMULATOR_QUASAR = 15
    BLACKHOLE_GALAXY = 16
    P300_X2 = 17
    CUSTOM = 18


class DataType(_Choice):
    """The format of a tensor's values. In the block floats, 16 values share an exponent."""

    BFLOAT16 = 0
    FLOAT32 = 1
    UINT32 = 2
    BFLOAT8_B = 3
    BFLOAT4_B = 4
    UINT8 = 5
    UINT16 = 6
    INT32 = 7
    FP8_E4M3 = 8
    INT8 = 9
    INVALID = 10


class Layout(_Choice):
    """Whether a tensor is stored in rows or in tiles."""

    ROW_MAJOR = 0
    TILE = 1
    INVALID = 2


class TensorMemoryLayout(_Choice):
    """Whether a tensor is interleaved over all banks, or which of its sides is cut into shards."""

    INTERLEAVED = 0
    HEIGHT_SHARDED = 2
    WIDTH_SHARDED = 3
    BLOCK_SHARDED = 4
    ND_SHARDED = 5


class BufferType(_Choice):
    """One of a chip's memories."""

    DRAM = 0
    L1 = 1
    L1_SMALL = 3
    TRACE = 4


class StorageType(_Choice):
    """Whether a tensor is on the host or on a mesh."""

    HOST = 0
    DEVICE = 1


class ShardOrientation(_Choice):
    """Whether cores get their shards row by row, or column by column."""

    ROW_MAJOR = 0
    COL_MAJOR = 1


class ShardDistributionStrategy(_Choice):
    """Whether cores get shards of any rank in turn, as a grid, or in consecutive runs."""

    ROUND_ROBIN_1D = 0
    GRID_2D = 1
    CONTIGUOUS_1D = 2


class ShardShapeAlignment(_Choice):
    """Whether `TensorSpec.sharded` rounds shards up: not at all, to whole tiles, or also rows to 64 bytes."""

    NONE = 0
    REQUIRED = 1
    RECOMMENDED = 2


class NOC(_Choice):
    """One of a chip's two networks."""

    NOC_0 = 0
    NOC_1 = 1
    RISCV_0_default = 0
    RISCV_1_default = 1


class ShardStrategy(_Choice):
    """Whether shards cut a tensor's height, its width or both."""

    HEIGHT = 1
    WIDTH = 2
    BLOCK = 3


class PaddingMode(_Choice):
    """Whether a convolution surrounds its image with zeros, or with the nearest pixels."""

    Zeros = 0
    Replicate = 1


class BcastOpMath(_Choice):
    """What `bcast` computes."""

    ADD = 0
    SUB = 1
    MUL = 2


class BcastOpDim(_Choice):
    """Whether `bcast` spreads a row down the height, a column along the width, or one value over both."""

    H = 0
    W = 1
    HW = 2


class SliceTypeEnum(_Choice):
    """Whether a sliding window takes an image in DRAM by strips of rows or of columns, or has it whole in L1."""

    DRAMSliceHeight = 0
    DRAMSliceWidth = 1
    L1Full = 2


class MathFidelity(_Choice):
    """How many of its four partial products the matrix unit takes: from one in LoFi to all in HiFi4."""

    LoFi = 0
    HiFi2 = 2
    HiFi3 = 3
    HiFi4 = 4
    Invalid = 255


class ThrottleLevel(_Choice):
    """How much a matmul is slowed to save power. It changes no result."""

    NO_THROTTLE = 0
    LEVEL_1 = 1
    LEVEL_2 = 2
    LEVEL_3 = 3
    LEVEL_4 = 4
    LEVEL_5 = 5


class UnaryOpType(_Choice):
    """A function that another op can apply as its activation."""

    RELU = 4
    SILU = 58
    GELU = 2
    RELU6 = 40
    SIGMOID = 6
    TANH = 9
    EXP = 0
    SQRT = 5
    RECIP = 1
    LOG = 7
    SOFTPLUS = 59
    MISH = 93
    HARDSIGMOID = 102
    GELU_TANH = 3
    RSQRT = 39
    SIN = 12
    COS = 13
    ERF = 44
    HARDSWISH = 103
    LOG1P = 8
    EXPM1 = 34
    EXP2 = 32
    LOG2 = 10
    ELU = 31
    LOGSIGMOID = 112
    NEG = 61
    ABS = 16
    SIGN = 18
    FLOOR = 80
    CEIL = 81
    ROUND = 84
    SQUARE = 19
    LEAKY_RELU = 30
    # The first release wrote a member by its place, so new ones go last.
    LOG10 = 11
    COSH = 14
    SINH = 15
    ABS_INT32 = 17
    EQZ = 20
    NEZ = 21
    GTZ = 22
    LTZ = 23
    GEZ = 24
    LEZ = 25
    RELU_MAX = 26
    RELU_MIN = 27
    POWER = 28
    POWER_ITERATIVE = 29
    HEAVISIDE = 33
    SIGNBIT = 35
    ASIN = 36
    ACOS = 37
    ACOSH = 38
    ATAN = 41
    ASINH = 42
    ATANH = 43
    ERFC = 45
    ISINF = 46
    ISPOSINF = 47
    ISNEGINF = 48
    ISNAN = 49
    LOGICAL_NOT_UNARY = 50
    ISFINITE = 51
    ERFINV = 52
    I0 = 53
    I1 = 54
    TAN = 55
    RSUB = 56
    RDIV = 57
    IDENTITY = 60
    ADD_UNARY_SFPU = 62
    SUB_UNARY_SFPU = 63
    MUL_UNARY_SFPU = 64
    DIV_UNARY_SFPU = 65
    UNARY_NE = 66
    UNARY_EQ = 67
    UNARY_GT = 68
    UNARY_LT = 69
    UNARY_GE = 70
    UNARY_LE = 71
    BITWISE_XOR = 75
    BITWISE_NOT = 76
    BITWISE_AND = 77
    BITWISE_OR = 78
    RIGHT_SHIFT = 79
    TRUNC = 82
    FRAC = 83
    LEFT_SHIFT = 85
    REMAINDER = 86
    FMOD = 87
    FILL = 89
    PRELU_SFPU = 90
    HARDMISH = 94
    MAXIMUM = 95
    MINIMUM = 96
    TANHSHRINK = 97
    THRESHOLD = 98
    SOFTSHRINK = 99
    HARDSHRINK = 100
    HARDTANH = 101
    SOFTSIGN = 106
    CELU = 107
    CLAMP_TSS = 108
    SELU = 109
    RPOW = 110
    CBRT = 111
    LOGIT = 113
    XIELU = 114
    LGAMMA = 115
    DIGAMMA = 116
    POLYGAMMA = 117
    TYPECAST = 73


class BinaryOpType(_Choice):
    """TTNN's names for its binary kernels. No op here takes one."""

    ADD = 0
    SUB = 1
    MUL = 2
    GT = 3
    LT = 4
    LE = 5
    GE = 6
    EQ = 7
    NE = 8
    SQUARED_DIFFERENCE = 9
    BIAS_GELU = 10
    LOGADDEXP = 11
    LOGICAL_AND = 12
    LOGICAL_OR = 13
    LOGICAL_XOR = 14
    LDEXP = 15
    LOGADDEXP2 = 16
    DIV = 17
    DIV_FLOOR = 18
    DIV_TRUNC = 19
    REMAINDER = 20
    FMOD = 21
    RSUB = 22
    POWER = 23
    BITWISE_XOR = 24
    BITWISE_AND = 25
    BITWISE_OR = 26
    LEFT_SHIFT = 27
    RIGHT_SHIFT = 28
    LOGICAL_RIGHT_SHIFT = 29
    QUANT = 30
    REQUANT = 31
    DEQUANT = 32
    MAXIMUM = 33
    MINIMUM = 34
    GCD = 35
    LCM = 36
    ADDALPHA = 37
    SUBALPHA = 38
    XLOGY = 39
    HYPOT = 40
    ATAN2 = 41
    NEXTAFTER = 42
    WHERE_TST = 43
    WHERE_TTS = 44
    ISCLOSE = 45
    SITU_GLU = 46


class GeluVariant(_Choice):
    """The formula by which `gelu` is computed."""

    Accurate = 0
    FastLut = 1
    Tanh = 2


class SigmoidMode(_Choice):
    """The formula by which `sigmoid` is computed."""

    Accurate = 2
    AccurateWithFastExp = 1
    FastApproximate = 0


class LossReductionMode(_Choice):
    """What a loss makes of its elements."""

    NONE = 0
    MEAN = 1
    SUM = 2


class ReduceType(_Choice):
    """How a reduction combines values."""

    Sum = 0
    Mean = 1
    Max = 2
    Min = 3
    Std = 4
    Var = 5
    Prod = 6


class Topology(_Choice):
    """The way that a collective's data takes between chips, which decides the order of its sums."""

    Ring = 2
    Linear = 1
    Mesh = 3
    Torus = 4


class FabricConfig(_Choice):
    """How chips are connected for collectives. `set_fabric_config` chooses it before a mesh is opened."""

    DISABLED = 0
    FABRIC_1D = 2
    FABRIC_1D_RING = 3
    FABRIC_1D_NEIGHBOR_EXCHANGE = 1
    FABRIC_2D = 4
    FABRIC_2D_TORUS_XY = 7
    FABRIC_2D_TORUS_X = 5
    FABRIC_2D_TORUS_Y = 6
    CUSTOM = 8


class FabricReliabilityMode(_Choice):
    """Whether the fabric starts with links missing. It changes no result here."""

    STRICT_INIT = 0
    RELAXED_INIT = 1
    DYNAMIC_RECONFIG = 2


class FabricTensixConfig(_Choice):
    """Whether worker cores help the fabric's routers."""

    DISABLED = 0
    MUX = 1


class FabricUDMMode(_Choice):
    """Whether the fabric's unified data movement is on. It changes no result here."""

    DISABLED = 0
    ENABLED = 1


class FabricManagerMode(_Choice):
    """Whether this process starts and stops the fabric. It changes no result here."""

    DEFAULT = 3
    ENABLED = 0
    INIT_FABRIC = 1
    TERMINATE_FABRIC = 2


class Arch(_Choice):
    """A kind of chip."""

    WORMHOLE_B0 = 2
    BLACKHOLE = 3
    QUASAR = 4


class DispatchCoreType(_Choice):
    """Whether worker cores or Ethernet cores dispatch commands."""

    WORKER = 0
    ETH = 1


class DispatchCoreAxis(_Choice):
    """Whether a row or a column of worker cores dispatches commands."""

    ROW = 0
    COL = 1


class DumpTensorMode(_Choice):
    """Whether one rank writes all of a tensor, or each its own parts."""

    DISTRIBUTED_GATHER = 0
    LOCAL = 1


class EmbeddingsType(_Choice):
    """Which rows of its table `embedding` keeps near at hand."""

    GENERIC = 0
    PADDED = 1
    BINARY = 2


class MMSignalAggregatorMode(_Choice):
    """Whether a core of its own passes a strided gather's signals to the matmul. It changes no result."""

    Auto = 0
    On = 1
    Off = 2


class TileReshapeMapMode(_Choice):
    """Whether `reshape` keeps its map of tiles for the next call. It changes no result."""

    CACHE = 0
    RECREATE = 1


bfloat16 = DataType.BFLOAT16
float32 = DataType.FLOAT32
bfloat8_b = DataType.BFLOAT8_B
bfloat4_b = DataType.BFLOAT4_B
int32 = DataType.INT32
uint32 = DataType.UINT32
uint16 = DataType.UINT16
uint8 = DataType.UINT8
TILE_LAYOUT = Layout.TILE
ROW_MAJOR_LAYOUT = Layout.ROW_MAJOR
