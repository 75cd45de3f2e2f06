"""A tensor-parallel linear layer that multiplies while its input is still being gathered."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch

from meshtwin.nn.chip import CIRCULAR_BUFFER_BYTES, TILE, WIDE_REGISTER_TILES, tile_bytes
from meshtwin.nn.layer import (
    Activations,
    compute_config,
    find_mesh,
    flatten_rows,
    in_turn,
    like,
    line_axis,
    matrix_shape,
    split,
)
from meshtwin.nn.lazy_weight import LazyWeight, adopt, also_padded, release_source, resolve_lazy_weight, unload
from meshtwin.nn.pools import TT_CCL, TUNING, get_tt_ccl
from meshtwin.nn.target import ttnn

_MATMUL_ROWS = 4  # of cores, across the whole grid; the gather has those below them
_MAX_K_BLOCK = 8
_FUSABLE = "RELU", "SILU", "GELU", "GELU_TANH", "TANH", "RELU6", "SIGMOID", "HARDSIGMOID", "SOFTPLUS"
_WITH_PARAMETERS = {"gelu": ("GELU", [0.0]), "gelu_approx": ("GELU", [1.0]), "sigmoid_approx": ("SIGMOID", [4.0, 1.0])}
# Of the 1D and 2D program configs. TTNN's cannot be copied whole.
_CONFIG_FIELDS = (
    *("compute_with_storage_grid_size", "in0_block_w", "per_core_M", "per_core_N", "fuse_batch"),
    *("out_block_h", "out_block_w", "out_subblock_h", "out_subblock_w", "transpose_mcast", "mcast_in0"),
    *("gather_in0", "hop_cores", "num_global_cb_receivers", "untilize_out", "allowed_worker_cores", "stream_in1"),
)


class AllGatherLinear:
    """activation(x @ weight + bias) on a ring of chips, by one `all_gather_matmul_async`.

    `weight` is [inputs, outputs] and `bias` is [outputs]. Input and output are both split on their last dim.
    By default the result has the input's dtype, lies in DRAM, and is computed at HiFi2 in the 32-bit register.
    `activation` becomes the config's `fused_activation`, or if that is taken or cannot be this one, an op after it.
    """

    def __init__(
        self,
        weight: LazyWeight,
        bias: LazyWeight | None = None,
        *,
        activation: str | None = None,
        mesh_device: ttnn.MeshDevice | None = None,
        tt_ccl: TT_CCL | None = None,
        num_links: int = 1,
        dtype: ttnn.DataType | None = None,
        memory_config: ttnn.MemoryConfig | None = None,
        compute_kernel_config: ttnn.WormholeComputeKernelConfig | None = None,
        program_config: Any = None,
    ) -> None:
        weight, bias = adopt("weight", weight), None if bias is None else adopt("bias", bias)
        mesh = find_mesh(mesh_device, weight=weight, **({} if bias is None else {"bias": bias}))
        rows, columns = mesh.shape
        if min(rows, columns) > 1 or rows * columns < 3:  # to TTNN, two chips are a line
            raise ValueError(f"AllGatherLinear needs a ring of 3 or more chips, such as 1x8, not {rows}x{columns}")
        inputs, outputs = matrix_shape("weight", weight)
        if bias is not None and list(bias.source.shape) != [1] * (bias.source.ndim - 1) + [outputs]:
            raise ValueError(f"bias has shape {list(bias.source.shape)}; it must be [{outputs}], one per column")
        axis = line_axis(mesh)
        self._weight = also_padded(_place(weight, mesh, axis), -2)
        self._bias = None if bias is None else _place(bias, mesh, axis)
        self._inputs, self._outputs = Activations(mesh, inputs, axis), Activations(mesh, outputs, axis)
        self._pools = tt_ccl or get_tt_ccl(mesh)
        self._mesh, self._program_config, self._dtype = mesh, program_config, dtype
        self._activation = _named(activation) if isinstance(activation, str) else activation
        self._options: dict[str, Any] = {
            "num_links": num_links,
            "memory_config_mm": memory_config or ttnn.DRAM_MEMORY_CONFIG,
            "compute_kernel_config": compute_kernel_config or compute_config("HiFi2", fp32_dest_acc_en=True),
        }

    def forward(self, x: ttnn.Tensor | LazyWeight) -> ttnn.Tensor:
        """The product as [1, 1, rows, width] on each device. `x` stays allocated."""
        x = flatten_rows(self._inputs.take(x, ttnn.DRAM_MEMORY_CONFIG))
        weight = self._weight.get_device_weight()
        config = self._program_config or _choose_program(self._mesh, x, weight, self._dtype or x.dtype)
        fuses = _is_fusable(self._activation) and getattr(config, "fused_activation", False) is None
        _, product = ttnn.experimental.all_gather_matmul_async(
            x,
            weight,
            persistent_output_buffer=None,
            dim=3,
            multi_device_global_semaphore=self._pools.get_and_cycle_ag_semaphore_handles(),
            barrier_semaphore=self._pools.get_and_cycle_barrier_semaphore_handle(),
            all_gather_core_grid_offset=ttnn.CoreCoord(0, _MATMUL_ROWS),
            topology=ttnn.Topology.Ring,
            bias=None if self._bias is None else self._bias.get_device_weight(),
            memory_config_ag=ttnn.DRAM_MEMORY_CONFIG,
            dtype=self._dtype,
            program_config=_activated(config, self._activation) if fuses else config,
            **self._options,
            **TUNING,
        )
        if self._activation is None or fuses:
            return product
        return ttnn.mul(product, 1.0, input_tensor_a_activations=[self._activation], output_tensor=product)

    def __call__(self, x: ttnn.Tensor | LazyWeight) -> ttnn.Tensor:
        return self.forward(x)

    def load_device_weights(self, *, release_sources: bool = False) -> None:
        """Upload the weights, unless that is done. With `release_sources`, let go of their host tensors."""
        for weight in filter(None, (self._weight, self._bias)):
            weight.get_device_weight()
            if release_sources:
                release_source(weight)

    def deallocate(self) -> None:
        """Free the weights on the mesh. The next pass uploads them again, unless their sources were released."""
        for weight in filter(None, (self._weight, self._bias)):
            unload(weight)

    def from_torch(self, x: torch.Tensor, *, dtype: ttnn.DataType = ttnn.bfloat16) -> ttnn.Tensor:
        """`x`, of shape [..., inputs], padded and split as `forward` needs it."""
        return self._inputs.from_torch(x, dtype, ttnn.DRAM_MEMORY_CONFIG)

    def to_torch(self, out: ttnn.Tensor) -> torch.Tensor:
        """A result of `forward` on the host, as [1, 1, rows, outputs], without its padding."""
        return self._outputs.to_torch(out)

    @in_turn
    def run_torch(self, x: torch.Tensor, *, dtype: ttnn.DataType = ttnn.bfloat16) -> torch.Tensor:
        """From a host tensor [..., inputs] to one of the same type, [..., outputs]."""
        return like(self.to_torch(self.forward(self.from_torch(x, dtype=dtype))), x)


def _named(activation: str) -> ttnn.UnaryWithParam:
    kind, parameters = _WITH_PARAMETERS.get(activation, (activation.upper(), []))
    if not (activation.islower() and activation[0].isalpha() and kind in ttnn.UnaryOpType.__members__):
        raise ValueError(
            f"activation {activation!r} is unknown; use a UnaryOpType's name in lower case, such as 'silu'"
        )
    return ttnn.UnaryWithParam(getattr(ttnn.UnaryOpType, kind), *parameters)


def _is_fusable(activation: Any) -> bool:
    kind = getattr(activation, "op_type", activation)
    return getattr(kind, "name", None) in _FUSABLE


def _activated(config: Any, activation: ttnn.UnaryWithParam | None) -> Any:
    """A copy, since the config may be the caller's. The fused op's own `activation` has no effect."""
    fields = {name: getattr(config, name) for name in _CONFIG_FIELDS if hasattr(config, name)}
    return type(config)(fused_activation=activation, **fields)


def _place(weight: LazyWeight, mesh: ttnn.MeshDevice, axis: int) -> LazyWeight:
    """Split on its columns, and of rank 4, as the fused op demands."""
    return resolve_lazy_weight(
        replace(weight, source=weight.source[(None,) * (4 - weight.source.ndim)]),
        dtype=ttnn.bfloat16,
        device=mesh,
        mesh_mapper_config=split(mesh, {axis: -1}),
        memory_config=ttnn.DRAM_MEMORY_CONFIG,
        layout=ttnn.TILE_LAYOUT,
    )


def _choose_program(mesh: ttnn.MeshDevice, x: ttnn.Tensor, weight: ttnn.Tensor, dtype: ttnn.DataType) -> Any:
    tiles = (math.ceil(size / TILE) for size in (x.shape[-2], x.shape[-1], weight.shape[-1]))
    return _program(mesh.compute_with_storage_grid_size().x, *tiles, (x.dtype, weight.dtype, dtype))


@lru_cache(maxsize=256)
def _program(grid_columns: int, rows: int, slice_width: int, columns: int, dtypes: tuple[ttnn.DataType, ...]) -> Any:
    """The largest blocks that fit in L1, for sizes in tiles and the dtypes of input, weight and output.

    The K block divides a slice, so that none spans two, and does not depend on the rows, so neither do the bits.
    """
    x_tile, weight_tile, out_tile, sum_tile = map(tile_bytes, (*dtypes, ttnn.float32))
    k = max(_divisors(slice_width, _MAX_K_BLOCK))
    m = math.ceil(rows / _MATMUL_ROWS)
    n = math.ceil(columns / (grid_columns * _MATMUL_ROWS if rows == 1 else grid_columns))

    def l1_bytes(h: int, w: int) -> int:
        double_buffered_inputs, partial_sums_and_bias = 2 * k * (h * x_tile + w * weight_tile), (h + 1) * w
        return double_buffered_inputs + h * w * out_tile + partial_sums_and_bias * sum_tile

    fitting = [(h, w) for h in _divisors(m, m) for w in _divisors(n, n) if l1_bytes(h, w) <= CIRCULAR_BUFFER_BYTES]
    h, w = max(fitting, key=math.prod)
    blocks: dict[str, Any] = {
        "compute_with_storage_grid_size": ttnn.CoreCoord(grid_columns, _MATMUL_ROWS),
        "in0_block_w": k,
        "per_core_M": m,
        "per_core_N": n,
        "out_block_h": h,
        "out_block_w": w,
        "out_subblock_h": 1,
        "out_subblock_w": max(_divisors(w, WIDE_REGISTER_TILES)),
    }
    if rows == 1:
        return ttnn.MatmulMultiCoreReuseMultiCast1DProgramConfig(fuse_batch=True, mcast_in0=True, **blocks)
    return ttnn.MatmulMultiCoreReuseMultiCastProgramConfig(fuse_batch=False, transpose_mcast=False, **blocks)


def _divisors(number: int, limit: int) -> list[int]:
    return [each for each in range(1, limit + 1) if number % each == 0]
