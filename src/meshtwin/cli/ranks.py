"""`--ranks`: run this command line on several local processes, through torch's launcher."""

from __future__ import annotations

import logging
import os
import random
import socket
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from meshtwin import fabric
from meshtwin.cli import shared_input
from meshtwin.fabric import documents

MAX_LOCAL_RANKS = 64  # each is a Python process that has imported PyTorch
_LOOPBACK = "127.0.0.1"


def relaunch(ranks: int | None, *inputs: str | Path | None) -> None:
    """Return in each process that is to do the work. The process that only started the ranks exits with their code.

    `inputs` are what the command may go on to read as files.
    """
    shared_input.take()
    if fabric.launched() or (ranks or 1) > 1:
        for each in filter(None, inputs):
            if os.path.exists(each) and not os.path.isfile(each):
                raise ValueError(f"{each} is not a plain file, and each rank reads it for itself; save it as one")
    fabric.timeout()  # refuse a bad setting once, not on every rank
    if fabric.launched():
        _take_part(ranks)
    elif ranks is not None and ranks > MAX_LOCAL_RANKS:
        raise ValueError(f"--ranks {ranks} is too many for one host; give at most {MAX_LOCAL_RANKS}")
    elif ranks is not None and ranks > 1:
        sys.exit(_launch(ranks))


def _take_part(ranks: int | None) -> None:
    from meshtwin.fabric.distributed import DistributedFabric

    transport = fabric.current()
    if transport.rank > 0 and isinstance(transport, DistributedFabric):
        transport.console.mute()
    if ranks not in (None, transport.size):
        raise ValueError(f"--ranks is {ranks}, but the launcher started {transport.size}; leave --ranks out")
    # Each rank uploads its own shards of what must be one tensor, so an unseeded script needs the same draws in all.
    seed = documents.from_every_rank(transport, random.getrandbits(32))[0]
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(seed)


def _launch(ranks: int) -> int:
    from torch.distributed import TCPStore
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    logging.disable(logging.ERROR)  # the ranks explain a failure themselves
    os.environ.pop(fabric.JOINED, None)
    os.environ["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS") or str(max(1, torch.get_num_threads() // ranks))
    if os.environ.get("PYTHONHASHSEED", "") in ("", "random"):  # so that sets have one order
        os.environ["PYTHONHASHSEED"] = str(random.getrandbits(32))
    shared_input.offer(ranks)
    # The launcher's own store would listen on every interface. It shares one that this process already serves.
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    _store = TCPStore(_LOOPBACK, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
    with tempfile.TemporaryDirectory(prefix="meshtwin-") as logs:
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=ranks,
            logs_specs=DefaultLogsSpecs(logs),
            run_id="meshtwin",
            rdzv_backend="static",
            rdzv_endpoint=f"{_LOOPBACK}:{port}",
            rdzv_configs={"rank": 0},
            local_addr=_LOOPBACK,
            max_restarts=0,
        )
        try:
            # The launcher takes each argument for a string.Template.
            elastic_launch(config, sys.executable)(*(each.replace("$", "$$") for each in sys.orig_argv[1:]))
        except SignalException as interruption:
            return 128 + interruption.sigval
        except ChildFailedError as error:
            rank, failure = error.get_first_failure()
            if failure.exitcode > 0:
                return failure.exitcode
            print(f"meshtwin: rank {rank} was ended by {failure.signal_name()}", file=sys.stderr)
            return 128 - failure.exitcode
    return 0
