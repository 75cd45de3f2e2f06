"""The steps of one pass through an MLP, with what its mathematics leaves out: memory, collectives and observers."""

from __future__ import annotations

from typing import Any

from meshtwin.nn import modes
from meshtwin.nn.collectives import AxisCollectives
from meshtwin.nn.layer import count_rows
from meshtwin.nn.mlp_config import mesh_axes
from meshtwin.nn.stages import Observer, Spread, Stage
from meshtwin.nn.target import ttnn


class MLPPass:
    """Each tensor is freed once it has been used, to make room in L1."""

    def __init__(
        self,
        config: Any,
        choices: modes.PassChoices,
        given: ttnn.Tensor,
        spreads: dict[str, Spread],
        observer: Observer | None,
    ) -> None:
        self._config, self._choices, self._spreads, self._observer = config, choices, spreads, observer
        self._given, self._rows = given, count_rows(given.shape)
        self._hidden_axis, dim_axis = mesh_axes(config, config.mesh_device)
        one_chip = config.mesh_device.get_num_devices() == 1
        self._over_dim = AxisCollectives(config, dim_axis, config.row_topology or config.topology)
        self._over_hidden = AxisCollectives(config, None if one_chip else self._hidden_axis, config.topology)

    def gate(self, x: ttnn.Tensor, w1: ttnn.Tensor) -> ttnn.Tensor:
        """Each device multiplies its share of dim. Those terms are added up over dim, and each keeps a slice."""
        terms = self.seen("gate_partial", self._widened(x, w1, self._config.ff1_3_compute_kernel_cfg))
        self._hidden_memory = terms.memory_config()
        return self.seen("gate", self._over_dim.reduce_scatter(terms, self._choices.gate_memory))

    def up(self, x: ttnn.Tensor, w3: ttnn.Tensor) -> ttnn.Tensor:
        """As `gate`. This is the last use of the input."""
        compute = self._config.ff3_compute_kernel_cfg or self._config.ff1_3_compute_kernel_cfg
        terms = self.seen("up_partial", self._widened(x, w3, compute))
        for each in (self._given, x):
            if each.is_allocated():  # x is a view of what was given, or a copy
                ttnn.deallocate(each)
        return self.seen("up", self._over_dim.reduce_scatter(terms, self._choices.gate_memory))

    def gated(self, gate: ttnn.Tensor, up: ttnn.Tensor) -> ttnn.Tensor:
        """activation(gate) * up, on the slices, so that no device repeats another's work."""
        activation, dtype, memory = [self._config.mlp_activation_type], self._config.mul_dtype, gate.memory_config()
        product = ttnn.mul(gate, up, input_tensor_a_activations=activation, dtype=dtype, memory_config=memory)
        return self.seen("gated", product)

    def gathered(self, slices: ttnn.Tensor) -> ttnn.Tensor:
        hidden = self._over_dim.all_gather(slices, self._hidden_memory)
        return self.seen("hidden", modes.move(hidden, self._choices.hidden_memory))

    def down(self, hidden: ttnn.Tensor, w2: ttnn.Tensor) -> ttnn.Tensor:
        """Each device multiplies its share of hidden."""
        config = self._config
        terms = self._linear(hidden, w2, self._choices.down_program, config.ff2_compute_kernel_cfg, config.ccl_dtype)
        ttnn.deallocate(hidden)
        return self.seen("down_partial", modes.unfold(terms, self._rows))

    def summed(self, terms: ttnn.Tensor) -> ttnn.Tensor:
        """Over hidden. A line leaves the result split; a 2D mesh gathers it."""
        whole = terms.memory_config()
        out = self.seen("down", self._over_hidden.reduce_scatter(terms, self._choices.down_memory))
        if self._over_dim.axis is not None:
            ttnn.deallocate(terms)
            out = self._over_hidden.all_gather(out, whole)
        return self.seen("out", modes.move(out, self._choices.out_memory))

    def seen(self, name: str, tensor: ttnn.Tensor) -> ttnn.Tensor:
        if self._observer is not None and (spread := self._spreads.get(name)):
            width = getattr(self._config, spread.width)
            self._observer(Stage(name, tensor, spread, self._config.mesh_device, self._hidden_axis, self._rows, width))
        return tensor

    def _widened(self, x: ttnn.Tensor, weight: ttnn.Tensor, compute: Any) -> ttnn.Tensor:
        return self._linear(x, weight, self._choices.up_program, compute, self._config.ff1_3_out_dtype)

    def _linear(
        self, x: ttnn.Tensor, weight: ttnn.Tensor, program: Any, compute: Any, dtype: ttnn.DataType
    ) -> ttnn.Tensor:
        memory = self._choices.product_memory
        return ttnn.linear(
            x, weight, program_config=program, compute_kernel_config=compute, dtype=dtype, memory_config=memory
        )
