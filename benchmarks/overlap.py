"""How much of the gather the fused op hides, between two ranks on a slow link.

    sudo python benchmarks/overlap.py [--chart timeline.png]

Each rank gets a network namespace of its own, which this script makes and removes. A veth pair joins the two, and
`tc tbf` slows it until the gather takes about as long as the matmul. It needs Linux and iproute2.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import meshtwin as ttnn
from meshtwin.bench.acceptance import Case, Setup
from meshtwin.bench.timing import interleaved
from meshtwin.cli.charts import chart
from meshtwin.models.mesh import opened

CASE = Case("2D", 1024, 4096, 256, "bfloat16", 16)
BYTES_EACH_WAY = CASE.m * CASE.k * 2 // 2
ADDRESSES = "10.77.0.1", "10.77.0.2"  # inside the two namespaces only


def measure(trace: str) -> None:
    with opened("1x8") as mesh:
        setup = Setup(CASE, mesh)
        gathered, tiny = setup.gather(), ttnn.ones([32, 32], layout=ttnn.TILE_LAYOUT, device=mesh)
        steps = {"gather": setup.gather, "linear": lambda: setup.linear(gathered), "fused": setup.fused}
        steps["apart"] = lambda: setup.linear(setup.gather())
        # A tiny collective ends each step, so that its time is that of the slower rank.
        work = {name: lambda step=step: (step(), ttnn.all_gather(tiny, 0)) for name, step in steps.items()}
        times = interleaved(work, repeats=11)
        with ttnn.profile() as profile:
            work["apart"]()
            work["fused"]()
        profile.write_trace(trace)
        print(json.dumps({name: each.median for name, each in times.items()}))


def run(*command: str) -> None:
    subprocess.run(command, check=True)


def on_two_hosts(spaces: list[str], rate: float, trace: Path) -> dict[str, float]:
    ranks = []
    for rank, space in enumerate(spaces):
        run(
            "tc",
            "-n",
            space,
            "qdisc",
            "replace",
            "dev",
            "link0",
            "root",
            "tbf",
            "rate",
            f"{rate:.0f}bps",
            "burst",
            "32kb",
            "latency",
            "200ms",
        )
        env = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": "29500"}
        env |= {"GLOO_SOCKET_IFNAME": "link0", "OMP_NUM_THREADS": "1"}
        command = [
            "ip",
            "netns",
            "exec",
            space,
            sys.executable,
            "-m",
            "meshtwin",
            "run",
            __file__,
            "--measure",
            str(trace),
        ]
        ranks.append(subprocess.Popen(command, env=os.environ | env, stdout=subprocess.PIPE))
    outputs = [each.communicate()[0] for each in ranks]
    if any(each.returncode for each in ranks):
        sys.exit("a rank failed")
    return json.loads(outputs[0])


def draw(trace: Path, path: Path) -> None:
    events = json.loads(trace.read_text())["traceEvents"]
    names = {(each["pid"], each["tid"]): each["args"]["name"] for each in events if each["name"] == "thread_name"}
    lanes = [(rank, lane) for rank in (0, 1) for lane in ("transfers", "compute")]
    with chart(path, "A gather and then linear, followed by the fused op", 1) as (axes,):
        axes.figure.set_size_inches(10, 2.6)
        for each in (each for each in events if each["ph"] == "X"):
            lane = "compute" if each["name"] == "linear" else names[each["pid"], each["tid"]]
            if lane != "ops":
                bar = {
                    "left": each["ts"] / 1e6,
                    "color": "C0" if lane == "compute" else "C1",
                    "edgecolor": "white",
                    "linewidth": 0.4,
                }
                axes.barh(lanes.index((each["pid"], lane)), each["dur"] / 1e6, **bar)
        axes.set_yticks(range(4), [f"rank {rank} {lane}" for rank, lane in lanes])
        axes.set(xlabel="seconds", ylim=(3.5, -0.5))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--chart", type=Path)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(options.measure)
    spaces = [f"meshtwin-{os.getpid()}-{rank}" for rank in (0, 1)]
    with ExitStack() as undo:
        trace = Path(undo.enter_context(tempfile.TemporaryDirectory()), "trace.json")
        for space in spaces:
            run("ip", "netns", "add", space)
            undo.callback(run, "ip", "netns", "delete", space)
        run("ip", "-n", spaces[0], "link", "add", "link0", "type", "veth", "peer", "name", "link0", "netns", spaces[1])
        for space, address in zip(spaces, ADDRESSES, strict=True):
            run("ip", "-n", space, "address", "add", f"{address}/30", "dev", "link0")
            for link in ("lo", "link0"):
                run("ip", "-n", space, "link", "set", link, "up")
        rate = 1.07 * BYTES_EACH_WAY / on_two_hosts(spaces, 1e9, trace)["linear"]  # 7% for headers and acknowledgements
        times = on_two_hosts(spaces, rate, trace)
        if options.chart:
            draw(trace, options.chart)
    print(f"{CASE}, at {8 * rate / 1e6:.0f} Mbit/s:", ", ".join(f"{name} {each:.3f} s" for name, each in times.items()))
    return print(f"the fused op hides {(times['apart'] - times['fused']) / times['gather']:.0%} of the gather")


if __name__ == "__main__":
    main()
