"""The transport between processes: point-to-point messages of `torch.distributed`."""

from __future__ import annotations

import atexit
import ctypes
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from datetime import timedelta
from types import TracebackType
from typing import Any

import torch
import torch.distributed as dist

from meshtwin.fabric.console import Console
from meshtwin.fabric.documents import as_tensor, from_every_rank
from meshtwin.fabric.history import History, first_difference
from meshtwin.fabric.local import LocalFabric
from meshtwin.fabric.protocol import Parcel
from meshtwin.fabric.watchdog import Watchdog

_TIME_TO_START = 60.0  # seconds; imports may take longer than a short timeout
_TIME_TO_RAISE_TOO = 2.0  # seconds for which a rank that raised waits to see if all did
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_DIGEST_TAG = 0

_Batch = tuple[Sequence[Parcel], Sequence[Parcel], Callable[[int], None]]


class DistributedFabric:
    """gloo carries bytes on the CPU. NCCL carries those on a GPU if each rank has its own; else they go by gloo."""

    is_instant = False

    def __init__(self, timeout: float) -> None:
        self.rank, self.size, self.timeout = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), timeout
        self.console = Console()
        self._history = History()
        self._to_self = LocalFabric(timeout)
        self._tag = 1  # changes with each agreement, so that one op's bytes cannot pass for another's
        self._error: str | None = None
        self._forked = False
        self._join()
        self._posted: queue.Queue[_Batch] = queue.Queue()
        threading.Thread(target=self._deliver, name="meshtwin courier", daemon=True).start()
        self._excepthook, sys.excepthook = sys.excepthook, self._on_exception
        atexit.register(self._leave)
        os.register_at_fork(after_in_child=self._disown)

    def note(self, op: str, where: object = None) -> None:
        self._history.add(op, where)

    def agree(self) -> None:
        ours = as_tensor(self._history.digest())
        digests = ours.repeat(self.size, 1)
        others = [rank for rank in range(self.size) if rank != self.rank]
        sends, receives = [Parcel(rank, ours) for rank in others], [Parcel(rank, digests[rank]) for rank in others]
        self._move(sends, receives, _ignore, _DIGEST_TAG)
        self._tag = self._tag % 2**30 + 1
        if not bool((digests == ours).all()):
            self._watchdog.stop(first_difference(from_every_rank(self, self._history.to_compare())))
        self._history.unchecked.clear()

    def exchange(self, sends: Sequence[Parcel], receives: Sequence[Parcel]) -> None:
        self._move(sends, receives, _ignore, self._tag)

    def post(self, sends: Sequence[Parcel], receives: Sequence[Parcel], landed: Callable[[int], None]) -> None:
        if all(parcel.peer == self.rank for parcel in (*sends, *receives)):
            self._to_self.post(sends, receives, landed)
        else:
            self._posted.put((sends, receives, landed))

    def flush(self) -> None:
        self._posted.join()

    def _join(self) -> None:
        local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if local_ranks == self.size:
            # NCCL avoids loopback unless it is named. Without "=", the name would be a prefix.
            os.environ.update(GLOO_SOCKET_IFNAME=_LOOPBACK, NCCL_SOCKET_IFNAME=f"={_LOOPBACK}")
        start = timedelta(seconds=max(self.timeout, _TIME_TO_START))
        store, _, _ = next(dist.rendezvous("env://", timeout=start))
        store = dist.PrefixStore(f"meshtwin/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        self._watchdog = Watchdog(store, self.rank, self.size, self.timeout, self._history, self.console)
        store.set_timeout(timedelta(seconds=self.timeout))
        # Groups of our own leave the default one to the script. The watchdog knows whom to blame, so it goes first.
        with self.console.without_output():  # the Gloo of PyTorch 2.8 announces its peers
            self._gloo: Any = dist.ProcessGroupGloo(dist.PrefixStore("gloo", store), self.rank, self.size, 2 * start)
        self._nccl: Any = None
        if all(from_every_rank(self, dist.is_nccl_available() and torch.cuda.device_count() >= local_ranks)):
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = 2 * start  # as init_process_group sets it
            self._nccl = dist.ProcessGroupNCCL(dist.PrefixStore("nccl", store), self.rank, self.size, options)

    def _disown(self) -> None:
        """A forked child shares this rank's sockets, and has none of the threads that serve them."""
        self._forked = True
        atexit.unregister(self._leave)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # gloo's destructor would wait for those threads

    def _move(
        self, sends: Sequence[Parcel], receives: Sequence[Parcel], landed: Callable[[int], None], tag: int
    ) -> None:
        if self._forked:
            raise RuntimeError(
                f"this process was forked from rank {self.rank}, and cannot reach the other ranks; "
                "read tensors and run collectives in the rank itself"
            )
        own = [index for index, parcel in enumerate(receives) if parcel.peer == self.rank]
        own_sends = [parcel for parcel in sends if parcel.peer == self.rank]
        self._to_self.post(own_sends, [receives[index] for index in own], lambda index: landed(own[index]))
        messages: list[tuple[Parcel, int | None]] = [(parcel, index) for index, parcel in enumerate(receives)]
        messages += [(parcel, None) for parcel in sends]
        messages = [message for message in messages if message[0].peer != self.rank]
        if self._nccl is not None:  # it ignores tags and runs a pair's messages in turn: the lower rank sends first
            messages.sort(key=lambda message: (message[0].peer, (message[1] is None) == (message[0].peer < self.rank)))
        started = [(parcel.peer, index, self._start(parcel, index is None, tag)) for parcel, index in messages]
        for peer, index, finish in started:
            self._watchdog.waiting = peer, time.monotonic()
            try:
                finish()
            except RuntimeError:
                self._watchdog.lost(peer)
            self._watchdog.waiting = None
            if index is not None:
                landed(index)

    def _start(self, parcel: Parcel, sending: bool, tag: int) -> Callable[[], object]:
        """Start one message, and return the function that waits for it."""
        data = parcel.data if parcel.data is not None and parcel.data.numel() else torch.zeros(1, dtype=torch.uint8)
        group = self._nccl if data.is_cuda and self._nccl is not None else self._gloo
        wire = data
        if data.is_cuda and group is self._gloo:
            wire = data.cpu() if sending else torch.empty_like(data, device="cpu")
        try:
            work = (group.send if sending else group.recv)([wire], parcel.peer, tag)
        except RuntimeError:
            self._watchdog.lost(parcel.peer)

        def finish() -> None:
            if wire.is_cuda:
                with torch.cuda.stream(stream := torch.cuda.Stream(wire.device)):  # not the stream that computes
                    work.wait()
                stream.synchronize()
                return
            work.wait()
            if wire is not data and not sending:
                data.copy_(wire)

        return finish

    def _deliver(self) -> None:
        while True:
            try:
                batch = self._posted.get()
                gpu = next(
                    (
                        each.data.device
                        for each in (*batch[0], *batch[1])
                        if each.data is not None and each.data.is_cuda
                    ),
                    None,
                )
                # The buffers may be inference tensors. On the default stream, they would wait for matmuls.
                with (
                    torch.inference_mode(),
                    nullcontext() if gpu is None else torch.cuda.stream(torch.cuda.Stream(gpu)),
                ):
                    self._move(*batch, self._tag)
            except Exception as error:
                self._watchdog.stop(self._raised(_describe(error)))
            self._posted.task_done()

    def _on_exception(self, kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        self._error = _describe(error)
        self._excepthook(kind, error, frames)

    def _raised(self, error: str) -> str:
        return "rank {} raised {}, at or after op {}, {}".format(self.rank, error, *self._history.latest)

    def _leave(self) -> None:
        """Ending is the last op, on which all must agree: either no rank raised, or all raised the same."""
        self.console.flush()
        self._watchdog.ending = True
        if self._error is not None:
            self._watchdog.deadline = time.monotonic() + _TIME_TO_RAISE_TOO, self._raised(self._error)
        self.note("the end of the program" if self._error is None else f"raised {self._error}")
        self.agree()
        self._watchdog.close()


def _ignore(index: int) -> None:
    pass


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}({str(error)[:500]!r})"
