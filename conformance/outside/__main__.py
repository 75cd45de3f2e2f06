"""Run other people's TTNN code, unchanged, and count what passes. benchmarks/README.md says what it needs.

python conformance/outside TT_METAL TTNN_MODELS [SUITE ...]
"""

import argparse
import json
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import galaxy
import model_folders
import offline
import shrunk
import unit_tests

HERE = Path(__file__).resolve().parent
MODULES, MATMUL = "models/common/tests/modules", "tests/ttnn/unit_tests/operations/matmul"
TRANSFORMERS = ["models/tt_transformers/tests/test_model.py", "models/tt_transformers/tests/test_model_prefill.py"]
CHIPS = {"n150": [1], "n300": [2], "t3k": [4, 8], "galaxy": [32]}  # so that each mesh runs on its smallest machine
# The checkout's own options write reports into it.
QUIET = ["-o", "addopts=--import-mode=importlib", "-p", "no:cacheprovider"]


class Tests(NamedTuple):
    machine: str
    arguments: list[str]  # for pytest
    sample: int
    by_function: bool = True  # whether `sample` is of each test function, or of all
    longest: int = 1024  # a `seq_len` above this is left out
    model: str = offline.LLAMA_1B  # for tests that take theirs from HF_MODEL
    prepare: Callable[[Path, Path], dict[str, str]] | None = None  # makes another model, and returns its variables
    runs_in_work: bool = False  # and not in the checkout. Its arguments must then be files


PYTEST = {
    **{
        f"modules-{machine}": Tests(
            machine, [MODULES, f"--ignore={MODULES}/attention/profiling"], 4, model=offline.LLAMA_8B
        )
        for machine in CHIPS
    },
    "matmul": Tests("n150", [f"{MATMUL}/test_matmul.py", f"{MATMUL}/test_linear.py"], 300, by_function=False),
    "all-gather-matmul": Tests(
        "t3k",
        ["tests/nightly/t3000/ccl/test_minimal_all_gather_matmul_async.py", "-p", "older_torch_plugin"],
        8,
    ),
    "tt_transformers-n150": Tests("n150", [*TRANSFORMERS, "-k", "not full", "-p", "no_warm_up_plugin"], 4, longest=128),
    "tt_transformers-t3k": Tests("t3k", [*TRANSFORMERS, "-k", "not full"], 4, longest=128),
    "deepseek": Tests("galaxy", shrunk.DEEPSEEK, 100, prepare=shrunk.deepseek),
    "mixtral": Tests("t3k", shrunk.MIXTRAL, 2, prepare=shrunk.mixtral),
    "gpt-oss-t3k": Tests(
        "t3k", [*shrunk.GPT_OSS, "mesh_1x8 and (low_latency or prefill_128 or b1_s1)"], 8, prepare=shrunk.gpt_oss
    ),
    "gpt-oss-galaxy": Tests("galaxy", [*shrunk.GPT_OSS, "mesh_4x8 and low_latency"], 8, prepare=shrunk.gpt_oss),
    "galaxy-llama": Tests("galaxy", galaxy.TESTS, 100, prepare=galaxy.prepare, runs_in_work=True),
}


class Runner:
    def __init__(self, tt_metal: Path, ttnn_models: Path, work: Path):
        self.tt_metal, self.work = tt_metal, work
        self.env = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(HERE), str(tt_metal)])),
            "PYTHONPYCACHEPREFIX": str(work / "bytecode"),
            "TTNN_MODELS": str(ttnn_models),
            "HF_HUB_CACHE": str(work / "hub"),
            "HF_HUB_OFFLINE": "1",
            "MAX_PREFILL_CHUNK_SIZE": "1",  # in 1,024s; a prefill first warms up every length to that
            "TT_DEVICE_LOCK_PATH": str(work / f"{os.getpid()}.lock"),
            "TTNN_TUTORIALS_MODELS_TRACER_PATH": str(work / "tutorials"),
            "TTNN_TUTORIALS_MODELS_CLIP_PATH": str(work / "tutorials" / "clip"),
        }

    def run(self, name, arguments, cwd, **env):
        """The outcome of one `meshtwin run`, whose output goes to a log of this name."""
        with open(path := self.work / f"{name}.log", "w") as log:
            command = [sys.executable, "-m", "meshtwin", "run", *map(str, arguments)]
            failed = subprocess.run(command, cwd=cwd, env=self.env | env, stdout=log, stderr=log).returncode
        cause = "".join(path.read_text(errors="replace").strip().splitlines()[-1:])
        return {"test": name, "outcome": "failed" if failed else "passed", "cause": cause}

    def llama(self):
        check = [HERE.parent / "harness.py", "check", "--recordings", HERE / "recordings"]
        return [
            self.run(group.name, [*check, group.name], self.work) for group in sorted((HERE / "recordings").iterdir())
        ]

    def tutorials(self):
        offline.fill_tutorials(folder := self.work / "tutorials")
        tutorials = self.tt_metal / "ttnn/tutorials"
        scripts = sorted(tutorials.glob("basic_python/ttnn_*.py"))
        for notebook in sorted(tutorials.glob("*.ipynb")):
            cells = [
                cell["source"] for cell in json.loads(notebook.read_bytes())["cells"] if cell["cell_type"] == "code"
            ]
            scripts.append(folder / f"{notebook.stem}_notebook.py")
            scripts[-1].write_text("\n".join(map("".join, cells)))
        return [self.run(each.stem, [HERE / "without_downloads.py", each], folder) for each in scripts]

    def examples(self):
        scripts = sorted(self.tt_metal.glob("ttnn/ttnn/examples/usage/[a-z]*.py"))
        return [self.run(each.stem, [each], self.work) for each in scripts]

    def galaxy(self):
        script = ["--machine", "galaxy", HERE / "galaxy_model.py"]
        return [self.run("galaxy_model", script, self.work, **galaxy.prepare(self.work, self.tt_metal))]

    def folders(self):
        return model_folders.rows(self.tt_metal)

    def unit(self, count, seed, only):
        functions, rows = unit_tests.sample(self.tt_metal, count, seed, only), []
        for machine in sorted({each.machine for each in functions}):
            name, left = f"unit-{machine}", [each for each in functions if each.machine == machine]
            (outcomes := self.work / f"{name}.jsonl").write_text("")
            options, last = self.work / f"{name}.json", {}
            pytest = ["--machine", machine, "-m", "pytest", "-p", "unit_tests", f"--unit-tests={options}", *QUIET]
            pytest += ["--continue-on-collection-errors", f"--timeout={unit_tests.SECONDS}"]
            # A test that takes its process down fails, and another process goes on from there.
            while left:
                tests = [each.test for each in left]
                options.write_text(json.dumps({"tests": tests, "seed": seed, "outcomes": str(outcomes)}))
                whole = self.run(name, [*pytest, *sorted({each.file for each in left})], self.tt_metal)
                last = {row["test"]: row for row in map(json.loads, outcomes.read_text().splitlines())}
                if not any(test in last for test in tests):
                    last |= {test: whole | {"test": test, "outcome": "failed"} for test in tests}
                left = [each for each in left if each.test not in last]
            rows += last.values()
        return rows

    def tests(self, name, suite):
        if suite.prepare is None:
            offline.fill_hub(self.work / "hub", self.tt_metal)
            env = {"HF_MODEL": suite.model, "TT_CACHE_PATH": str(self.work / "weights" / suite.model)}
        else:
            env = suite.prepare(self.work, self.tt_metal)
        (outcomes := self.work / f"{name}.jsonl").write_text("")
        options = {"outcomes": str(outcomes), "chips": CHIPS[suite.machine], "models": list(offline.CONFIGS)}
        sampling = [
            "-p",
            "sampling_plugin",
            f"--outside={json.dumps(options | suite._replace(prepare=None)._asdict())}",
        ]
        arguments = [self.tt_metal / each for each in suite.arguments] if suite.runs_in_work else suite.arguments
        pytest = ["--machine", suite.machine, "-m", "pytest", *arguments, *sampling, *QUIET, "-p", "no:timeout"]
        whole = self.run(name, pytest, self.work if suite.runs_in_work else self.tt_metal, **env)
        rows = list(map(json.loads, outcomes.read_text().splitlines()))
        explained = any(row.get("outcome") == "failed" for row in rows)
        return rows + [whole] * (whole["outcome"] == "failed" and not explained)


def main():
    suites = ["llama", "tutorials", "examples", "galaxy", "folders", "unit", *PYTEST]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tt_metal", type=Path, help="a checkout of tt-metal")
    parser.add_argument("ttnn_models", type=Path, help="a checkout of yieldthought/ttnn_models")
    parser.add_argument("suites", nargs="*", help=f"default: {' '.join(suites)}")
    parser.add_argument("--work", type=Path, default=Path("build/outside"), help="for logs and weights (%(default)s)")
    parser.add_argument("--functions", type=int, default=400, help="the size of `unit`'s sample (%(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="of `unit`'s sample (%(default)s)")
    parser.add_argument("--only", default="", metavar="REGEX", help="draw that sample from the functions that match")
    args = parser.parse_intermixed_args()
    for checkout, sign in ((args.tt_metal, MODULES), (args.ttnn_models, "models/meta-llama")):
        if not (checkout / sign).is_dir():
            parser.error(f"{checkout} has no {sign}; give the checkouts that benchmarks/README.md names")
    if unknown := set(args.suites) - set(suites):
        parser.error(f"there is no suite {', '.join(sorted(unknown))}; choose from {', '.join(suites)}")
    args.work.mkdir(parents=True, exist_ok=True)
    runner, failures = Runner(args.tt_metal.resolve(), args.ttnn_models.resolve(), args.work.resolve()), 0
    for name in args.suites or suites:
        if name == "unit":
            rows = runner.unit(args.functions, args.seed, args.only)
        else:
            rows = runner.tests(name, PYTEST[name]) if name in PYTEST else getattr(runner, name)()
        counts = Counter(row.get("outcome") for row in rows)
        pool = "".join(f" (sampled from {r['eligible']} of {r['collected']})" for r in rows if "collected" in r)
        if helped := sum(row.get("outcome") == "passed" and row.get("helped", False) for row in rows):
            pool += f" ({helped} pass only without `use_legacy`)"
        print(
            f"{name}: {', '.join(f'{counts[each]} {each}' for each in ('passed', 'failed', 'skipped'))}{pool}",
            flush=True,
        )
        for row in rows:
            if row.get("outcome") == "failed":
                print(f"  {row['test']}\n    {row['cause']}", flush=True)
        failures += counts["failed"]
    sys.exit(1 if failures else 0)


main()
