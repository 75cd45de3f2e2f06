"""Command queues. Ops finish before they return here, so the choice of a queue is only checked."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar, cast

from meshtwin.spec import QueueId, Refusal
from meshtwin.spec.value import integer

NAMES = "queue_id", "cq_id"  # TTNN takes either of every op, and prefers the first

Function = TypeVar("Function", bound=Callable[..., Any])

chosen: ContextVar[tuple[str, int] | None] = ContextVar("queue", default=None)  # by what, and which


def _index(name: str, value: Any) -> int:
    return value.id if isinstance(value, QueueId) else integer(name, value)


def check_queue(name: str, value: Any, queues: int | None) -> None:
    """None stands for the thread's current queue."""
    name, index = (chosen.get() or (name, 0)) if value is None else (name, _index(name, value))
    if queues is not None and index >= queues:
        raise Refusal(f"{name} is {index}, but the mesh has {queues}; open it with more num_command_queues")


@contextmanager
def _choosing(name: str, value: Any) -> Iterator[None]:
    token = chosen.set((name, _index(name, value)))
    try:
        yield
    finally:
        chosen.reset(token)


@contextmanager
def command_queue(cq_id: QueueId | int) -> Iterator[None]:
    """Inside a `with` block, this thread's ops and transfers use this queue unless they name another.

    The mesh must have been opened with enough `num_command_queues`. No result depends on the queue.
    """
    if cq_id is None:
        raise ValueError("cq_id cannot be None in command_queue; pass 0 or 1")
    with _choosing("command_queue's cq_id", cq_id):
        yield


def get_current_command_queue_id_for_thread() -> QueueId:
    """The queue of the innermost `command_queue` block, or else queue 0."""
    return QueueId((chosen.get() or ("", 0))[1])


def on_a_queue(function: Function) -> Function:
    """Lets a function that TTNN counts among its ops take `queue_id` and `cq_id`, as the declared ops do."""

    @functools.wraps(function)
    def queued(*args: Any, **kwargs: Any) -> Any:
        if "queue_id" in kwargs or "cq_id" in kwargs:
            given = [(name, value) for name in NAMES if (value := kwargs.pop(name, None)) is not None]
            if given:
                with _choosing(*given[0]):
                    return function(*args, **kwargs)
        return function(*args, **kwargs)

    return cast(Function, queued)
