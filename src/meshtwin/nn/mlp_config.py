"""The settings of MLP2D and MLP1D, and their defaults."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

from meshtwin.nn.chip import prefill_rows
from meshtwin.nn.layer import check_count, compute_config, find_mesh, line_axis, matrix_shape, split
from meshtwin.nn.lazy_weight import LazyWeight, adopt, also_padded, resolve_lazy_weight
from meshtwin.nn.pools import TT_CCL, default_topology, get_tt_ccl
from meshtwin.nn.target import ttnn

_MAY_STAY_NONE = {
    "decode_w1_w3_prg_config",
    "decode_w2_prg_config",
    "prefill_w1_w3_prg_config",
    "prefill_w2_prg_config",
    "ff1_out_reduce_scatter_memcfg",
    "ff2_out_reduce_scatter_memcfg",
    "sharded_attn_input_memcfg",
    "activation_dtype",
    "ff3_compute_kernel_cfg",
    "row_topology",
    "decode_product_memcfg",
}


@dataclass
class MLPConfig:
    """Names, order and defaults are those of Tenstorrent's MLP2DConfig; the keyword-only fields are ours."""

    w1: LazyWeight
    w2: LazyWeight
    w3: LazyWeight
    mesh_device: ttnn.MeshDevice | None = None
    tt_ccl: TT_CCL | None = None
    topology: ttnn.Topology | None = None
    num_reduce_scatter_links: int = 1
    num_all_gather_links: int = 2
    dim: int | None = None
    hidden_dim: int | None = None
    max_batch_size: int = 32
    mlp_activation_type: ttnn.UnaryOpType = ttnn.UnaryOpType.SILU
    w1_w3_memcfg: ttnn.MemoryConfig | None = None
    w2_memcfg: ttnn.MemoryConfig | None = None
    decode_input_memcfg: ttnn.MemoryConfig | None = None
    decode_w1_w3_prg_config: Any = None
    decode_w2_prg_config: Any = None
    ff1_out_reduce_scatter_memcfg: ttnn.MemoryConfig | None = None
    ff2_out_reduce_scatter_memcfg: ttnn.MemoryConfig | None = None
    sharded_attn_input_memcfg: ttnn.MemoryConfig | None = None
    prefill_input_memcfg: ttnn.MemoryConfig | None = None
    prefill_w1_w3_prg_config: Callable[[int], Any] | None = None
    prefill_w2_prg_config: Callable[[int], Any] | None = None
    w1_w3_dtype: ttnn.DataType | None = None
    w2_dtype: ttnn.DataType | None = None
    activation_dtype: ttnn.DataType | None = None
    ccl_dtype: ttnn.DataType | None = None
    mul_dtype: ttnn.DataType | None = None
    ff1_3_compute_kernel_cfg: ttnn.WormholeComputeKernelConfig | None = None
    ff2_compute_kernel_cfg: ttnn.WormholeComputeKernelConfig | None = None
    prefill_len_cutoff: int | None = None
    ff3_compute_kernel_cfg: ttnn.WormholeComputeKernelConfig | None = field(default=None, kw_only=True)
    row_topology: ttnn.Topology | None = field(default=None, kw_only=True)
    ff1_3_out_dtype: ttnn.DataType = field(default=ttnn.bfloat8_b, kw_only=True)
    decode_product_memcfg: ttnn.MemoryConfig | None = field(default=None, kw_only=True)

    def is_resolved(self) -> bool:
        """Whether every setting that the layer needs has a value, as in a layer's own `config`."""
        unset = {each.name for each in fields(self) if getattr(self, each.name) is None} - _MAY_STAY_NONE
        if self.mesh_device is not None and self.mesh_device.get_num_devices() == 1:
            unset.discard("topology")
        return not unset


@dataclass
class MLP2DConfig(MLPConfig):
    """The settings of an MLP2D. The layer gives a default to each one left as None."""


@dataclass
class MLP1DConfig(MLPConfig):
    """The settings of an MLP1D: those of MLP2DConfig, less the three for collectives that a line does not run."""

    num_all_gather_links: int = field(default=2, init=False, repr=False)
    ff1_out_reduce_scatter_memcfg: None = field(default=None, init=False, repr=False)
    row_topology: None = field(default=None, init=False, repr=False)


Config = TypeVar("Config", bound=MLPConfig)


def settings_of(config: MLPConfig) -> dict[str, Any]:
    """The arguments that would make `config` again."""
    return {each.name: getattr(config, each.name) for each in fields(config) if each.init}


def mesh_axes(config: MLPConfig, mesh: ttnn.MeshDevice) -> tuple[int, int | None]:
    """The mesh axes that split `hidden` and `dim` of the weights. A line has none to spare for `dim`."""
    rows, columns = mesh.shape
    if isinstance(config, MLP1DConfig):
        if min(rows, columns) > 1:
            raise ValueError(f"MLP1D needs a line of chips, but the mesh is {rows}x{columns}; use MLP2D")
        return line_axis(mesh), None
    if min(rows, columns) == 1:
        raise ValueError(f"MLP2D needs a 2D mesh, with both sides over 1, but it is {rows}x{columns}; use MLP1D")
    return 0, 1


def resolve(config: Config) -> Config:
    """A checked copy of `config`, with its defaults filled in."""
    config = replace(config, w1=adopt("w1", config.w1), w2=adopt("w2", config.w2), w3=adopt("w3", config.w3))
    mesh = find_mesh(config.mesh_device, w1=config.w1, w2=config.w2, w3=config.w3)
    sizes, weights = _sizes(config), _placed_weights(config, mesh)
    defaults: dict[str, Any] = {
        "mesh_device": mesh,
        "tt_ccl": config.tt_ccl or get_tt_ccl(mesh),
        "topology": default_topology(mesh),
        "decode_input_memcfg": ttnn.L1_MEMORY_CONFIG,
        "prefill_input_memcfg": ttnn.DRAM_MEMORY_CONFIG,
        "ccl_dtype": ttnn.bfloat8_b,
        "mul_dtype": config.activation_dtype or ttnn.bfloat8_b,
        "ff1_3_compute_kernel_cfg": compute_config("HiFi2", fp32_dest_acc_en=False),
        "ff2_compute_kernel_cfg": compute_config("HiFi2", fp32_dest_acc_en=False),
        "prefill_len_cutoff": prefill_rows(mesh),
    }
    if isinstance(config, MLP2DConfig) and config.topology is None and defaults["topology"] == ttnn.Topology.Ring:
        defaults["row_topology"] = ttnn.Topology.Linear  # unless a ring is asked for, sum in Tenstorrent's order
    unset = {name: value for name, value in defaults.items() if getattr(config, name) is None}
    resolved = replace(config, **unset, **sizes, **weights)
    _check_values(resolved)
    return resolved


def _sizes(config: MLPConfig) -> dict[str, Any]:
    (dim, hidden), w2, w3 = (matrix_shape(name, getattr(config, name)) for name in ("w1", "w2", "w3"))
    if w3 != (dim, hidden) or w2 != (hidden, dim):
        raise ValueError(
            f"w1, w2 and w3 have shapes {[dim, hidden]}, {list(w2)} and {list(w3)}; they must be [dim, hidden], "
            "[hidden, dim] and [dim, hidden]: the transposes of the gate, down and up weights of a checkpoint"
        )
    sizes = {"dim": dim, "hidden_dim": hidden}
    for name, size in sizes.items():
        if getattr(config, name) not in (None, size):
            raise ValueError(f"{name} is {getattr(config, name)}, but the weights have {size}; leave it as None")
    return sizes


def _placed_weights(config: MLPConfig, mesh: ttnn.MeshDevice) -> dict[str, Any]:
    """The resolved weights, and the dtypes and memory configs that they really have."""
    hidden_axis, dim_axis = mesh_axes(config, mesh)
    # A line's reduce-scatter splits the columns of w2.
    w2 = also_padded(config.w2, -1) if dim_axis is None else config.w2
    resolved: dict[str, Any] = {}
    for group, weights, hidden, dim in (
        ("w1_w3", {"w1": config.w1, "w3": config.w3}, -1, -2),
        ("w2", {"w2": w2}, -2, -1),
    ):
        placement = split(mesh, {hidden_axis: hidden} if dim_axis is None else {hidden_axis: hidden, dim_axis: dim})
        for name, weight in weights.items():
            resolved[name] = resolve_lazy_weight(
                weight,
                dtype=getattr(config, f"{group}_dtype") or ttnn.bfloat8_b,
                memory_config=getattr(config, f"{group}_memcfg") or ttnn.DRAM_MEMORY_CONFIG,
                device=mesh,
                mesh_mapper_config=placement,
                layout=ttnn.TILE_LAYOUT,
            )
        for setting, attribute in ((f"{group}_dtype", "dtype"), (f"{group}_memcfg", "memory_config")):
            asked, used = getattr(config, setting), [getattr(resolved[name], attribute) for name in weights]
            if asked is not None and asked not in used:
                warnings.warn(
                    f"{setting}={asked} has no effect, because the weight has its own {attribute}, {used[0]}; "
                    f"make the LazyWeight with {attribute}=None",
                    stacklevel=_callers_level(),
                )
            resolved[setting] = used[0]
    return resolved


def _callers_level() -> int:
    """The `stacklevel` of the first frame outside the layers, whichever constructor was used."""
    modules = (each.frame.f_globals.get("__name__", "") for each in inspect.stack(context=0))
    return next((level for level, name in enumerate(modules) if not name.startswith("meshtwin.nn.")), 1)


def _check_values(config: MLPConfig) -> None:
    for name in ("num_reduce_scatter_links", "num_all_gather_links", "max_batch_size", "prefill_len_cutoff"):
        check_count(name, getattr(config, name))
    for name in ("prefill_w1_w3_prg_config", "prefill_w2_prg_config"):
        value = getattr(config, name)
        if value is not None and not callable(value):
            raise TypeError(f"{name} must be a function from a row count to a program config: `lambda rows: config`")
