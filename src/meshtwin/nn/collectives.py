"""Collectives as a layer issues them: on the last dim, behind a barrier, with semaphores from the pools."""

from __future__ import annotations

from typing import Any, NamedTuple

from meshtwin.nn.pools import TUNING
from meshtwin.nn.target import ttnn


class AxisCollectives(NamedTuple):
    """One axis of a layer's mesh. With no axis, there is nobody to talk to, and tensors pass through."""

    config: Any
    axis: int | None
    topology: ttnn.Topology

    def reduce_scatter(self, tensor: ttnn.Tensor, memory_config: ttnn.MemoryConfig | None) -> ttnn.Tensor:
        if self.axis is None:
            return tensor
        pools = self.config.tt_ccl
        return ttnn.experimental.reduce_scatter_minimal_async(
            tensor,
            dim=3,
            cluster_axis=self.axis,
            topology=self.topology,
            num_links=self.config.num_reduce_scatter_links,
            multi_device_global_semaphore=pools.get_and_cycle_rs_semaphore_handles(self.axis),
            barrier_semaphore=pools.get_and_cycle_barrier_semaphore_handle(self.axis),
            memory_config=memory_config,
            intermediate_memory_config=ttnn.DRAM_MEMORY_CONFIG,
            **TUNING,
        )

    def all_gather(self, tensor: ttnn.Tensor, memory_config: ttnn.MemoryConfig) -> ttnn.Tensor:
        if self.axis is None:
            return tensor
        pools = self.config.tt_ccl
        return ttnn.experimental.all_gather_async(
            tensor,
            dim=3,
            cluster_axis=self.axis,
            topology=self.topology,
            num_links=self.config.num_all_gather_links,
            multi_device_global_semaphore=pools.get_and_cycle_ag_semaphore_handles(self.axis),
            barrier_semaphore=pools.get_and_cycle_barrier_semaphore_handle(self.axis),
            memory_config=memory_config,
            **TUNING,
        )

    def all_reduce(self, tensor: ttnn.Tensor, memory_config: ttnn.MemoryConfig) -> ttnn.Tensor:
        return self.all_gather(self.reduce_scatter(tensor, memory_config), memory_config)
