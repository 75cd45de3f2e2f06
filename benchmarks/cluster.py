"""Bytes per rank and expected time for one Llama-70B MLP on 8x4, calculated from the routes.

python benchmarks/cluster.py                                       the table
meshtwin run --ranks N benchmarks/cluster.py --check [--small]     measure the bytes, and compare
"""

import argparse
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch

import meshtwin as ttnn
from meshtwin import fabric
from meshtwin.models.checkpoint.weights import NAMED_SHAPES, NamedShape
from meshtwin.models.mesh import build_layer, opened
from meshtwin.models.precision.presets import PRESETS
from meshtwin.ops.ccl.rules.orders import Order, lines
from meshtwin.ops.ccl.rules.routes import gather_route, sum_route

BYTES_PER_VALUE = 17 / 16


def sent_bytes(shape: NamedShape, rows: int, ranks: int) -> list[int]:
    """By rank: two sums and a gather of hidden along each row, and one of each of dim along each column."""
    owners, sent = fabric.owners(8, 4, ranks), []
    for rank in range(ranks):
        values = 0
        for axis, sums, width in ((1, 2, shape.hidden_dim), (0, 1, shape.dim)):
            partial_sums = sum(
                len(relay.jobs) for relay in sum_route(lines(8, 4, axis), Order.LINE, owners, rank).relays
            )
            shards = sum(len(devices) for _, devices in gather_route(lines(8, 4, axis), owners, rank).sends)
            values += (sums * partial_sums + shards) * rows * width // 32
        sent.append(round(values * BYTES_PER_VALUE))
    return sent


def table(one_host_seconds: float) -> None:
    shape = NAMED_SHAPES["llama-70b"]
    print("| hosts | weights per rank | sent by the busiest rank | at 1 Gbit/s | at 10 Gbit/s |\n|---|---|---|---|---|")
    for hosts in (2, 4, 8, 16, 32):
        weights, sent = PRESETS["accuracy"].weight_bytes(*shape[1:]) / hosts, sent_bytes(shape, 512, hosts)
        # A sum passes along its line one rank at a time, so the bound is all of a line's traffic in turn.
        serial = max(sent) * min(hosts, 8) / 2
        times = (f"{one_host_seconds / hosts + 8 * serial / rate:.2f} s" for rate in (1e9, 1e10))
        print(f"| {hosts} | {weights / 1e6:.0f} MB | {max(sent) / 1e6:.1f} MB | {' | '.join(times)} |")


def check(shape: NamedShape, rows: int) -> None:
    with opened("8x4") as mesh, tempfile.TemporaryDirectory() as folder, ttnn.numerics("fast"):
        layer = build_layer(shape.random_mlp(), mesh, PRESETS["accuracy"])
        with ttnn.profile() as profile:
            layer(layer.from_torch(torch.ones(rows, shape.dim), "prefill"), "prefill")
        profile.write_trace(Path(folder, "trace.json"))
        if ttnn.ranks.rank() > 0:
            return
        sent: Counter[int] = Counter()
        for event in json.loads(Path(folder, "trace.json").read_text())["traceEvents"]:
            sent[event["pid"]] += event["args"].get("sent_bytes", 0)
    measured, calculated = (
        [sent[rank] for rank in range(ttnn.ranks.count())],
        sent_bytes(shape, rows, ttnn.ranks.count()),
    )
    print(f"measured   {measured}\ncalculated {calculated}")
    sys.exit(measured != calculated)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--small", action="store_true", help="check with 1024 x 2048 weights")
    parser.add_argument("--one-host-seconds", type=float, default=25.5, help="for 512 rows")
    options = parser.parse_args()
    if options.check:
        check(NamedShape(1, 1024, 2048) if options.small else NAMED_SHAPES["llama-70b"], 512)
    else:
        table(options.one_host_seconds)
