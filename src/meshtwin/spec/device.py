"""Values that configure a mesh device."""

from __future__ import annotations

from collections.abc import Sequence

from meshtwin.spec.cores import CoreRangeSet
from meshtwin.spec.enums import DispatchCoreAxis, DispatchCoreType, FabricTensixConfig
from meshtwin.spec.errors import Refusal
from meshtwin.spec.value import Frozen, instance, integer, items, optional


class DispatchCoreConfig(Frozen):
    """Which cores of a chip dispatch commands. Those that do cannot compute, so this decides the grid's size."""

    type: DispatchCoreType | None
    axis: DispatchCoreAxis | None
    fabric_tensix_config: FabricTensixConfig | None

    def __init__(
        self,
        type: DispatchCoreType | None = None,
        axis: DispatchCoreAxis | None = None,
        fabric_tensix_config: FabricTensixConfig | None = None,
    ) -> None:
        if type is DispatchCoreType.ETH and axis is DispatchCoreAxis.COL:
            raise Refusal("axis is COL, but only WORKER cores dispatch from a column; leave out type, or the axis")
        self._freeze(
            type=optional("type", type, DispatchCoreType),
            axis=optional("axis", axis, DispatchCoreAxis),
            fabric_tensix_config=optional("fabric_tensix_config", fabric_tensix_config, FabricTensixConfig),
        )


class FabricRouterConfig(Frozen):
    """The size of the fabric's packets, which changes no result here."""

    max_packet_payload_size_bytes: int | None

    def __init__(self, max_packet_payload_size_bytes: int | None = None) -> None:
        size = max_packet_payload_size_bytes
        self._freeze(
            max_packet_payload_size_bytes=None if size is None else integer("max_packet_payload_size_bytes", size)
        )


class SubDevice(Frozen):
    """Some of each chip's cores, on which ops can run apart from the rest."""

    cores: tuple[CoreRangeSet, ...]

    def __init__(self, cores: Sequence[CoreRangeSet]) -> None:
        self._freeze(cores=tuple(instance("each of cores", each, CoreRangeSet) for each in items("cores", cores)))


class _Id(Frozen):
    id: int

    def __init__(self, id: int) -> None:
        self._freeze(id=integer("id", id))

    def __int__(self) -> int:
        return self.id

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.id})"


class SubDeviceId(_Id):
    """A sub-device, by its place in the list that the loaded manager was made from."""


class SubDeviceManagerId(_Id):
    """A division into sub-devices, from `MeshDevice.create_sub_device_manager`."""


class QueueId(_Id):
    """One of a mesh's command queues. A plain integer serves too."""


class MeshTraceId(_Id):
    """A trace, from `begin_trace_capture`."""
