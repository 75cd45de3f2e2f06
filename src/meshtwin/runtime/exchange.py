"""Traffic between ranks on behalf of tensors."""

from __future__ import annotations

import builtins
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from meshtwin import fabric
from meshtwin.backends.protocol import NONE
from meshtwin.fabric import Fabric, Parcel, documents
from meshtwin.runtime import observers, profile
from meshtwin.runtime.source import user_line
from meshtwin.runtime.store import Devices, Slots, jobs
from meshtwin.spec import Refusal

_ERRORS: dict[str, type[Any]] = {name: each for name, each in vars(builtins).items() if name.endswith("Error")}


def swap(transport: Fabric, name: str, sends: Sequence[Parcel], receives: Sequence[Parcel]) -> None:
    """Exchange parcels, and show that on the timeline."""
    start = time.perf_counter()
    transport.exchange(sends, receives)
    show_transfer(name, start, sends, receives)


def show_transfer(name: str, start: float, sends: Sequence[Parcel], receives: Sequence[Parcel]) -> None:
    """Put a transfer that has just ended on the timeline."""
    if observers.active and (sends or receives):
        sent, received = (sum(each.data.nbytes for each in side if each.data is not None) for side in (sends, receives))
        profile.span("transfers", name, start, time.perf_counter(), sent_bytes=sent, received_bytes=received)


def on_first_rank(op: str, action: Callable[[], object]) -> None:
    """Have rank 0 do something for all. Every rank returns once it is done, or raises what it raised."""
    transport = fabric.current()
    if transport.size == 1:
        action()
        return
    cause, report = None, None
    if transport.rank == 0:
        try:
            action()
        except Exception as error:
            kind = next(each for each in type(error).__mro__ if each.__module__ == "builtins")
            number = error.errno if isinstance(error, OSError) else None
            cause, report = (
                error,
                ("ValueError" if isinstance(error, UnicodeError) else kind.__name__, str(error), number),
            )
    transport.note(op, user_line())
    transport.agree()
    if (failure := documents.from_every_rank(transport, report)[0]) is not None:
        name, message, number = failure
        raised = _ERRORS.get(name, RuntimeError)(message)
        if number is not None:
            raised.errno = number
        raise raised from cause


def refuse_together(transport: Fabric, problem: str | None) -> None:
    """If any rank has found a problem, all raise the lowest such rank's. Every rank must call this, even idle."""
    if transport.size > 1:
        transport.agree()
        ranks = range(transport.size)
        ours = torch.tensor([problem is not None], dtype=torch.uint8)
        found = torch.empty(transport.size, 1, dtype=torch.uint8)
        transport.exchange([Parcel(rank, ours) for rank in ranks], [Parcel(rank, found[rank]) for rank in ranks])
        if found.any():
            problem = next(each for each in documents.from_every_rank(transport, problem) if each is not None)
    if problem is not None:
        raise Refusal(problem)


def runs(data: torch.Tensor, counts: Sequence[tuple[int, int]]) -> list[Parcel]:
    """Consecutive slots of a contiguous array as parcels: so many for each rank."""
    parcels, start = [], 0
    for peer, count in counts:
        parcels.append(Parcel(peer, data[start : start + count]))
        start += count
    return parcels


def whole(
    name: str, data: torch.Tensor, slots: Slots, devices: Devices, owners: tuple[int, ...]
) -> tuple[torch.Tensor, Slots]:
    """An array and slots that hold all of `devices`, wherever they live. Every rank must call this."""
    transport = fabric.current()
    transport.note(f"reading {name}, from devices {list(devices)}", user_line())
    transport.agree()
    ours = jobs(tuple(device for device in devices if owners[device] == transport.rank), slots)
    tables = documents.from_every_rank(transport, ours.slots)
    sizes = [max(table) + 1 for table in tables]
    starts = [sum(sizes[:rank]) for rank in range(transport.size)]
    result = data.new_empty(sum(sizes), *data.shape[1:])
    parts = runs(result, list(enumerate(sizes)))
    mine = result.narrow(0, starts[transport.rank], ours.size)
    torch.index_select(data, 0, torch.tensor(ours.table[:, 0], device=data.device), out=mine)
    others = [part for part in parts if part.peer != transport.rank]
    sends = [Parcel(part.peer, mine) for part in others if ours.size]
    swap(transport, "read", sends, [part for part in others if sizes[part.peer]])
    found = (tables[owner][device] for device, owner in enumerate(owners))
    return result, tuple(
        NONE if slot == NONE else starts[owner] + slot for owner, slot in zip(owners, found, strict=True)
    )
