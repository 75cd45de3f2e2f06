"""Semaphores for collectives. Two sets used in turn keep one collective from racing with the next."""

from __future__ import annotations

from typing import Any
from weakref import WeakValueDictionary

from meshtwin.nn.target import ttnn

CCL_CHUNKS_PER_SYNC = 10
CCL_NUM_WORKERS_PER_LINK = 2
CCL_NUM_BUFFERS_PER_CHANNEL = 2

TUNING: dict[str, Any] = {
    "chunks_per_sync": CCL_CHUNKS_PER_SYNC,
    "num_workers_per_link": CCL_NUM_WORKERS_PER_LINK,
    "num_buffers_per_channel": CCL_NUM_BUFFERS_PER_CHANNEL,
}

_SEMAPHORES_PER_SLOT = {"barrier": 1, "all_gather": 2, "reduce_scatter": 3}
# Pools hold their mesh, so it is the mesh that keeps them, and both are collected together.
_KEPT_AS = "_shared_tt_ccl"
_pools_by_mesh_id: WeakValueDictionary[int, TT_CCL] = WeakValueDictionary()
_kept_here: list[TT_CCL] = []  # for meshes that take no attribute, as the vendor's may not


class TT_CCL:
    """A mesh's three pools of semaphores (axis 0, axis 1, no axis), each of two slots."""

    def __init__(self, mesh_device: ttnn.MeshDevice) -> None:
        grid = mesh_device.compute_with_storage_grid_size()
        self.mesh_device = mesh_device
        self.sub_device_crs = ttnn.num_cores_to_corerangeset(grid.x * grid.y, grid, row_wise=True)
        self._slots = {
            (axis, role): [
                [ttnn.create_global_semaphore(mesh_device, self.sub_device_crs, 0) for _ in range(count)]
                for _ in range(2)
            ]
            for axis in (0, 1, None)
            for role, count in _SEMAPHORES_PER_SLOT.items()
        }

    def get_and_cycle_barrier_semaphore_handle(self, cluster_axis: int | None = None) -> ttnn.global_semaphore:
        """The semaphore at which a line's chips meet before any of them writes."""
        return self._take(cluster_axis, "barrier")[0]

    def get_and_cycle_ag_semaphore_handles(self, cluster_axis: int | None = None) -> list[ttnn.global_semaphore]:
        """Two semaphores for an all-gather."""
        return self._take(cluster_axis, "all_gather")

    def get_and_cycle_rs_semaphore_handles(self, cluster_axis: int | None = None) -> list[ttnn.global_semaphore]:
        """Three semaphores for a reduce-scatter."""
        return self._take(cluster_axis, "reduce_scatter")

    def _take(self, cluster_axis: int | None, role: str) -> list[ttnn.global_semaphore]:
        if (cluster_axis, role) not in self._slots:
            raise ValueError(f"cluster_axis is {cluster_axis!r}; the pools serve 0, 1 and None")
        slots = self._slots[cluster_axis, role]
        slots.reverse()
        return slots[1]


def get_tt_ccl(mesh_device: ttnn.MeshDevice) -> TT_CCL:
    """The pools that all layers on this mesh share."""
    pools = _pools_by_mesh_id.get(mesh_device.id())
    if pools is None:
        pools = _pools_by_mesh_id[mesh_device.id()] = TT_CCL(mesh_device)
        try:
            setattr(mesh_device, _KEPT_AS, pools)
        except AttributeError:
            _kept_here.append(pools)
    return pools


def clear_tt_ccl_cache() -> None:
    """Forget every mesh's shared pools. Layers that already exist keep theirs."""
    for pools in list(_pools_by_mesh_id.values()):
        if pools not in _kept_here:
            delattr(pools.mesh_device, _KEPT_AS)
    _pools_by_mesh_id.clear()
    _kept_here.clear()


def default_topology(mesh_device: ttnn.MeshDevice) -> ttnn.Topology | None:
    """None for one chip, Ring for eight, and otherwise Linear."""
    count = mesh_device.get_num_devices()
    if count == 1:
        return None
    return ttnn.Topology.Ring if count == 8 else ttnn.Topology.Linear
