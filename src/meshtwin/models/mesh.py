"""Opening a mesh, and building the layer that suits it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any, TypeAlias

import torch

import meshtwin as ttnn
from meshtwin import nn
from meshtwin.models.checkpoint.mixture import MixtureWeights
from meshtwin.models.checkpoint.weights import MLPWeights
from meshtwin.models.precision.presets import FP32_MLP, LayerPrecision, Setting
from meshtwin.nn.layer import compute_config, in_turn
from meshtwin.text import parse_pair

# Weights are padded to a multiple of 32 times the device count both ways, so memory grows with its square.
MAX_DEVICES = 256
DECODE_ROWS = 32
# tt_transformers reserves up to 1.6 MB a layer, for the traces of a decode and of prefills.
_TRACE_BYTES_PER_LAYER = 2 * 2**20

# The mesh has one GELU, a six-piece approximation, for both of PyTorch's.
_ACTIVATION_OPS = {"silu": "SILU", "gelu": "GELU", "gelu_pytorch_tanh": "GELU", "relu": "RELU"}


Mesh: TypeAlias = ttnn.MeshDevice | ttnn.MeshShape | str | Sequence[int] | None  # as a caller may give one


def parse_mesh(mesh: ttnn.MeshShape | str | Sequence[int]) -> tuple[int, int]:
    """The rows and columns that "8x4" or (8, 4) names."""
    text = "x".join(map(repr, mesh)) if isinstance(mesh, tuple | list | ttnn.MeshShape) else str(mesh)
    try:
        rows, columns = parse_pair(text)
    except ValueError:
        raise ValueError(f"{mesh!r} is not a mesh; give rows x columns, each 1 or more, such as 8x4 or 1x8") from None
    if rows * columns > MAX_DEVICES:
        raise ValueError(f"mesh {rows}x{columns} has {rows * columns} chips; models run on at most {MAX_DEVICES}")
    return rows, columns


@contextmanager
def opened(mesh: Mesh, traced_layers: int = 0) -> Iterator[ttnn.MeshDevice]:
    """The caller's own open mesh, or a new one that is closed afterwards: of the given shape, or the whole machine.

    A new one has room for the trace of a decoder with `traced_layers` layers.
    """
    if isinstance(mesh, ttnn.MeshDevice):
        yield mesh
        return
    shape = None if mesh is None else ttnn.MeshShape(*parse_mesh(mesh))
    device = _open(shape, _TRACE_BYTES_PER_LAYER * (traced_layers + 1) if traced_layers else 0)
    try:
        parse_mesh(device.shape)  # MESHTWIN_MESH may have named it
        yield device
    except GeneratorExit:  # its owner was collected, and a layer that the user kept may still need the mesh
        raise
    except BaseException:
        ttnn.close_mesh_device(device)
        raise
    ttnn.close_mesh_device(device)


@in_turn
def _open(shape: ttnn.MeshShape | None, trace_region_size: int) -> ttnn.MeshDevice:
    earlier = ttnn.get_fabric_config()
    ttnn.set_fabric_config(ttnn.FabricConfig.FABRIC_1D)
    try:
        return ttnn.open_mesh_device(shape, trace_region_size=trace_region_size)
    finally:
        ttnn.set_fabric_config(earlier)


def mesh_name(mesh: ttnn.MeshDevice) -> str:
    return "x".join(map(str, mesh.shape))


def is_line(mesh: ttnn.MeshDevice) -> bool:
    return min(mesh.shape) == 1


def dtype_of(setting: Setting) -> ttnn.DataType:
    return getattr(ttnn, setting.dtype)


@in_turn
def build_layer(
    mlp: MLPWeights, mesh: ttnn.MeshDevice, precision: LayerPrecision, **settings: Any
) -> nn.MLP1D | nn.MLP2D:
    """MLP2D, or MLP1D on a line, with its weights on the mesh. It keeps no reference to `mlp`."""

    def weight(source: torch.Tensor, setting: Setting) -> nn.LazyWeight:
        return nn.LazyWeight(source, dtype=dtype_of(setting))

    def compute(setting: Setting) -> ttnn.WormholeComputeKernelConfig:
        return compute_config(setting.fidelity, fp32_dest_acc_en=setting.variant == FP32_MLP)

    fields: dict[str, Any] = {
        "w1": weight(mlp.gate, precision.gate),
        "w2": weight(mlp.down, precision.down),
        "w3": weight(mlp.up, precision.up),
        "mesh_device": mesh,
        "max_batch_size": DECODE_ROWS,
        "mlp_activation_type": getattr(ttnn.UnaryOpType, _ACTIVATION_OPS[mlp.activation]),
        "ff1_3_compute_kernel_cfg": compute(precision.gate),
        "ff2_compute_kernel_cfg": compute(precision.down),
        "ff3_compute_kernel_cfg": compute(precision.up),
        "activation_dtype": ttnn.bfloat16 if precision.gate.variant == FP32_MLP else None,
        **settings,
    }
    layer: nn.MLP1D | nn.MLP2D
    if is_line(mesh):
        layer = nn.MLP1D.from_config(nn.MLP1DConfig(**fields))
    else:
        layer = nn.MLP2D.from_config(nn.MLP2DConfig(**fields))
    layer.load_device_weights(release_sources=True)
    return layer


@in_turn
def build_mixture(weights: MixtureWeights, mesh: ttnn.MeshDevice, precision: LayerPrecision, **settings: Any) -> nn.MoE:
    """`precision` is that of every expert. The router is in bfloat16."""
    mixture = weights.mixture
    w1, w3, w2 = (nn.LazyWeight(weights.stacked(at), dtype=dtype_of(each)) for at, each in enumerate(precision))
    settings |= zip(("w1_bias", "w3_bias", "w2_bias"), map(nn.LazyWeight, weights.biases), strict=False)
    settings |= zip(("swiglu_limit", "swiglu_alpha"), mixture.swiglu or (), strict=False)
    for name, each in zip(("ff1", "ff3", "ff2"), precision, strict=True):
        settings[f"{name}_compute_kernel_cfg"] = compute_config(each.fidelity, fp32_dest_acc_en=False)
    return nn.MoE(
        nn.LazyWeight(weights.router),
        w1,
        w2,
        w3,
        top_k=mixture.top_k,
        normalize=mixture.normalize,
        router_bias=None if weights.router_bias is None else nn.LazyWeight(weights.router_bias),
        activation=getattr(ttnn.UnaryOpType, _ACTIVATION_OPS[mixture.activation]),
        mesh_device=mesh,
        **settings,
    )


def placed(
    mlp: MLPWeights, mesh: ttnn.MeshDevice, precision: LayerPrecision
) -> AbstractContextManager[nn.MLP1D | nn.MLP2D]:
    """The layer of `build_layer`, taken off the mesh afterwards.

    This is no generator, whose frame would keep `mlp`, and with it the mappings of whole checkpoint files.
    """
    return _until_deallocated(build_layer(mlp, mesh, precision))


@contextmanager
def _until_deallocated(layer: nn.MLP1D | nn.MLP2D) -> Iterator[nn.MLP1D | nn.MLP2D]:
    try:
        yield layer
    finally:
        layer.deallocate()


def with_rounded_weights(mlp: MLPWeights, precision: LayerPrecision) -> MLPWeights:
    """The usual stand-in for a mesh: the weights as it stores them, to be multiplied in float32."""
    gate, up, down = map(rounded, mlp.matrices, precision)
    return MLPWeights(gate, up, down, mlp.activation)


def with_rounded_experts(weights: MixtureWeights, precision: LayerPrecision) -> MixtureWeights:
    return replace(weights, matrix=lambda at, expert: rounded(weights.matrix(at, expert), precision[at]))


def rounded(matrix: torch.Tensor, setting: Setting) -> torch.Tensor:
    return ttnn.to_torch(ttnn.from_torch(matrix, dtype=dtype_of(setting), layout=ttnn.TILE_LAYOUT))
