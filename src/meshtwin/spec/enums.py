"""TTNN's enumerations, and the short names that it gives to some of their members."""

from enum import Enum, auto


class _Choice(Enum):
    __hash__ = object.__hash__  # Enum's own is Python code, and these are in every cache key

    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[int]) -> int:
        return count

    def __repr__(self) -> str:
        return f"{type(self).__name__}.{self.name}"


class ClusterType(_Choice):
    INVALID = auto()
    N150 = auto()
    N300 = auto()
    T3K = auto()
    GALAXY = auto()
    TG = auto()
    P100 = auto()
    P150 = auto()
    P150_X2 = auto()
    P150_X4 = auto()
    SIMULATOR_WORMHOLE_B0 = auto()
    SIMULATOR_BLACKHOLE = auto()
    N300_2x2 = auto()
    P150_X8 = auto()
    P300 = auto()
    SIMULATOR_QUASAR = auto()
    BLACKHOLE_GALAXY = auto()
    P300_X2 = auto()
    CUSTOM = auto()


class DataType(_Choice):
    BFLOAT16 = auto()
    FLOAT32 = auto()
    UINT32 = auto()
    BFLOAT8_B = auto()
    BFLOAT4_B = auto()
    UINT8 = auto()
    UINT16 = auto()
    INT32 = auto()
    FP8_E4M3 = auto()
    INT8 = auto()
    INVALID = auto()


class Layout(_Choice):
    ROW_MAJOR = auto()
    TILE = auto()
    INVALID = auto()


class TensorMemoryLayout(_Choice):
    INTERLEAVED = auto()
    HEIGHT_SHARDED = auto()
    WIDTH_SHARDED = auto()
    BLOCK_SHARDED = auto()
    ND_SHARDED = auto()


class BufferType(_Choice):
    DRAM = auto()
    L1 = auto()
    L1_SMALL = auto()
    TRACE = auto()


class StorageType(_Choice):
    HOST = auto()
    DEVICE = auto()


class ShardOrientation(_Choice):
    ROW_MAJOR = auto()
    COL_MAJOR = auto()


class ShardStrategy(_Choice):
    HEIGHT = auto()
    WIDTH = auto()
    BLOCK = auto()


class MathFidelity(_Choice):
    LoFi = auto()
    HiFi2 = auto()
    HiFi3 = auto()
    HiFi4 = auto()
    Invalid = auto()


class ThrottleLevel(_Choice):
    NO_THROTTLE = auto()
    LEVEL_1 = auto()
    LEVEL_2 = auto()
    LEVEL_3 = auto()
    LEVEL_4 = auto()
    LEVEL_5 = auto()


class UnaryOpType(_Choice):
    RELU = auto()
    SILU = auto()
    GELU = auto()
    RELU6 = auto()
    SIGMOID = auto()
    TANH = auto()
    EXP = auto()
    SQRT = auto()
    RECIP = auto()
    LOG = auto()
    SOFTPLUS = auto()
    MISH = auto()
    HARDSIGMOID = auto()
    GELU_TANH = auto()
    RSQRT = auto()
    SIN = auto()
    COS = auto()
    ERF = auto()
    HARDSWISH = auto()
    LOG1P = auto()
    EXPM1 = auto()
    EXP2 = auto()
    LOG2 = auto()
    ELU = auto()
    LOGSIGMOID = auto()
    NEG = auto()
    ABS = auto()
    SIGN = auto()
    FLOOR = auto()
    CEIL = auto()
    ROUND = auto()
    SQUARE = auto()
    LEAKY_RELU = auto()


class GeluVariant(_Choice):
    Accurate = auto()
    FastLut = auto()
    Tanh = auto()


class SigmoidMode(_Choice):
    Accurate = auto()
    AccurateWithFastExp = auto()
    FastApproximate = auto()


class ReduceType(_Choice):
    Sum = auto()
    Mean = auto()
    Max = auto()
    Min = auto()
    Std = auto()
    Var = auto()
    Prod = auto()


class Topology(_Choice):
    Ring = auto()
    Linear = auto()
    Mesh = auto()
    Torus = auto()


class FabricConfig(_Choice):
    DISABLED = auto()
    FABRIC_1D = auto()
    FABRIC_1D_RING = auto()
    FABRIC_1D_NEIGHBOR_EXCHANGE = auto()
    FABRIC_2D = auto()
    FABRIC_2D_TORUS_XY = auto()
    FABRIC_2D_TORUS_X = auto()
    FABRIC_2D_TORUS_Y = auto()
    CUSTOM = auto()


class FabricReliabilityMode(_Choice):
    STRICT_INIT = auto()
    RELAXED_INIT = auto()
    DYNAMIC_RECONFIG = auto()


class FabricTensixConfig(_Choice):
    DISABLED = auto()
    MUX = auto()
    UDM = auto()


class FabricUDMMode(_Choice):
    DISABLED = auto()
    ENABLED = auto()


class FabricManagerMode(_Choice):
    DEFAULT = auto()
    ENABLED = auto()
    INIT_FABRIC = auto()
    TERMINATE_FABRIC = auto()


class Arch(_Choice):
    WORMHOLE_B0 = auto()
    BLACKHOLE = auto()


class DispatchCoreType(_Choice):
    WORKER = auto()
    ETH = auto()


class DispatchCoreAxis(_Choice):
    ROW = auto()
    COL = auto()


class DumpTensorMode(_Choice):
    DISTRIBUTED_GATHER = auto()
    LOCAL = auto()


class EmbeddingsType(_Choice):
    GENERIC = auto()
    PADDED = auto()
    BINARY = auto()


class TileReshapeMapMode(_Choice):
    CACHE = auto()
    RECREATE = auto()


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
