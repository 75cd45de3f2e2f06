"""The gated MLP, (activation(x @ w1) * (x @ w3)) @ w2, spread over a mesh."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch

from meshtwin.nn import model_args, modes
from meshtwin.nn.layer import Activations, count_rows, in_turn, like
from meshtwin.nn.lazy_weight import LazyWeight, release_source, unload
from meshtwin.nn.mlp_config import MLP1DConfig, MLP2DConfig, MLPConfig, mesh_axes, resolve, settings_of
from meshtwin.nn.mlp_pass import MLPPass
from meshtwin.nn.pools import TT_CCL
from meshtwin.nn.stages import SPREADS_1D, SPREADS_2D, Observer, Spread
from meshtwin.nn.target import ttnn

Layer = TypeVar("Layer", bound="GatedMLP")


class GatedMLP:
    """One mesh axis splits `hidden`, and on a 2D mesh the other splits `dim`."""

    _config_type: ClassVar[type[MLPConfig]]
    _spreads: ClassVar[dict[str, Spread]]

    def __init__(self, w1: LazyWeight, w2: LazyWeight, w3: LazyWeight, **settings: Any) -> None:
        """`w1` (gate) and `w3` (up) are [dim, hidden], and `w2` (down) is [hidden, dim]. Settings are config fields."""
        config: Any = resolve(self._config_type(w1, w2, w3, **settings))
        self.config, mesh, dim = config, config.mesh_device, config.dim
        self._hidden_axis, self._dim_axis = mesh_axes(self.config, mesh)
        self._inputs = Activations(mesh, dim, self._dim_axis)
        self._outputs = Activations(mesh, dim, self._hidden_axis) if self._dim_axis is None else self._inputs

    @classmethod
    def from_config(cls: type[Layer], config: MLPConfig) -> Layer:
        """The layer that `config` describes. `config` itself is left as it is."""
        if not isinstance(config, cls._config_type):
            raise TypeError(f"{cls.__name__} takes an {cls._config_type.__name__}, not {type(config).__name__}")
        return cls(**settings_of(config))

    def forward(self, x: ttnn.Tensor | LazyWeight, mode: str, *, observer: Observer | None = None) -> ttnn.Tensor:
        """The MLP of each row of `x`, as [1, 1, rows, width] on each device. `mode` is "decode" or "prefill".

        A device tensor `x` is deallocated, to make room in L1. A LazyWeight can be used again.
        `observer` is called with each Stage in turn.
        """
        x, on = self._begin(x, mode, observer)
        hidden = on.gathered(on.gated(on.gate(x, self.w1), on.up(x, self.w3)))
        return on.summed(on.down(hidden, self.w2))

    def __call__(self, x: ttnn.Tensor | LazyWeight, mode: str, **options: Any) -> ttnn.Tensor:
        return self.forward(x, mode, **options)

    def decode_forward(self, x: ttnn.Tensor | LazyWeight) -> ttnn.Tensor:
        """`forward` for up to `max_batch_size` rows, which stay in L1."""
        return self.forward(x, "decode")

    def prefill_forward(self, x: ttnn.Tensor | LazyWeight) -> ttnn.Tensor:
        """`forward` for any number of rows, which stay in DRAM."""
        return self.forward(x, "prefill")

    def from_torch(self, x: torch.Tensor, mode: str, *, dtype: ttnn.DataType = ttnn.bfloat16) -> ttnn.Tensor:
        """`x`, of shape [..., dim], padded and placed as `forward` needs it in this mode."""
        return self._inputs.from_torch(x, dtype, modes.input_memory(self.config, mode))

    def to_torch(self, out: ttnn.Tensor) -> torch.Tensor:
        """A result of `forward` on the host, as [1, 1, rows, dim], without its padding."""
        return self._outputs.to_torch(out)

    @in_turn
    def run_torch(
        self,
        x: torch.Tensor,
        mode: str | None = None,
        *,
        dtype: ttnn.DataType = ttnn.bfloat16,
        observer: Observer | None = None,
    ) -> torch.Tensor:
        """From a host tensor to a host tensor of the same shape and type. On the mesh, the input has `dtype`.

        Without a `mode`, up to `max_batch_size` rows are a decode, and more are a prefill.
        """
        if mode is None:
            mode = "decode" if count_rows(getattr(x, "shape", ())) <= self.config.max_batch_size else "prefill"
        return like(self.to_torch(self.forward(self.from_torch(x, mode, dtype=dtype), mode, observer=observer)), x)

    def load_device_weights(self, *, release_sources: bool = False) -> None:
        """Upload the weights, unless that is done. With `release_sources`, let go of their host tensors."""
        self.w1, self.w2, self.w3 = (weight.get_device_weight() for weight in self._weights())
        if release_sources:
            for weight in self._weights():
                release_source(weight)

    def deallocate(self) -> None:
        """Free the weights on the mesh. The next pass uploads them again, unless their sources were released."""
        for weight in self._weights():
            unload(weight)

    def _weights(self) -> tuple[LazyWeight, ...]:
        return self.config.w1, self.config.w2, self.config.w3

    def _begin(self, x: ttnn.Tensor | LazyWeight, mode: str, observer: Observer | None) -> tuple[ttnn.Tensor, MLPPass]:
        """The input as the matmuls take it, and the pass that knows where each product goes."""
        memory = modes.input_memory(self.config, mode)
        self.load_device_weights()
        given = self._inputs.take(x, memory)
        x, choices = modes.prepare(self.config, mode, given)
        on = MLPPass(self.config, choices, given, self._spreads, observer)
        return on.seen("input", x), on


class MLP2D(GatedMLP):
    """The gated MLP on an R×C mesh. Input and output are split on dim over axis 1, and replicated over axis 0."""

    _config_type = MLP2DConfig
    _spreads = SPREADS_2D

    @classmethod
    def from_model_args(
        cls,
        mesh_device: ttnn.MeshDevice,
        tt_ccl: TT_CCL | None,
        args: Any,
        state_dict: Mapping[str, torch.Tensor],
        weight_cache_path: Path | str | None,
        layer_num: int,
        state_dict_prefix: str | None = None,
    ) -> MLP2D:
        """One layer of a model that tt-metal's `ModelArgs` describes, on a Galaxy."""
        model_args.check_mesh(args, mesh_device)
        settings = model_args.read_settings(args, layer_num)
        weights = model_args.read_weights(args, state_dict, weight_cache_path, layer_num, state_dict_prefix)
        return cls(*weights, mesh_device=mesh_device, tt_ccl=tt_ccl, **settings)


class MLP1D(GatedMLP):
    """The gated MLP on a line of chips, or on one. The input is replicated, and the output is split on dim."""

    _config_type = MLP1DConfig
    _spreads = SPREADS_1D
