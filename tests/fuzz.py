"""Seeded random calls of the public API, many with a bad argument. Each must end in a result or a clear error.

    python tests/fuzz.py [--calls N] [--seed S] [--core PATH]

An error is clear if meshtwin itself raised it, with a type that the docs name. --core loads another build of the C++
core, such as one with sanitizers.
"""

import argparse
import collections
import importlib.util
import inspect
import linecache
import random
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import numpy as np
import torch

import meshtwin as ttnn
from fuzzing.calls import embellished, recipes
from fuzzing.core import CoreCalls
from fuzzing.makers import Makers, pick

CLEAR = (ttnn.Refusal, TypeError, ValueError, IndexError, NotImplementedError, OSError)


def is_clear(error):
    frame = traceback.extract_tb(error.__traceback__)[-1]
    raises = linecache.getline(frame.filename, frame.lineno).lstrip().startswith("raise")
    ours = Path(frame.filename).is_relative_to(Path(ttnn.__file__).parent) and raises
    python_says_which_argument = isinstance(error, TypeError) and " argument" in str(error) and "() " in str(error)
    return isinstance(error, CLEAR) and (
        ours or python_says_which_argument or (isinstance(error, OSError) and error.filename)
    )


class Fuzzer:
    def __init__(self, folder):
        self.make, self.core = Makers(folder), CoreCalls()
        self.recipes = recipes(self.make)
        self.weights = [len(inspect.signature(each).parameters) for each in self.recipes]
        self.results = collections.Counter(dict.fromkeys([*self.recipes, "core"], 0))
        self.clear_errors, self.faults = 0, {}

    def call_the_api(self, number):
        """Functions with more parameters get more calls, and so do those that have had the fewest results."""
        fewest = min(map(self.results.get, self.recipes))
        neglected = pick([each for each in self.recipes if self.results[each] == fewest])
        function = neglected if random.random() < 0.2 else random.choices([*self.recipes], self.weights)[0]
        self.make.keeps_sizes = function is neglected and not fewest
        given, named = self.recipes[function]()
        if not (self.make.keeps_sizes and random.random() < 0.7):
            given, named = embellished(self.make, function, given, named)
        try:
            with ttnn.numerics(pick(["exact", "exact", "fast"])):
                self.make.keep(function(*given, **named))
            self.results[function] += 1
        except Exception as error:
            if is_clear(error):
                self.clear_errors += 1
                return
            where = "".join(traceback.format_tb(error.__traceback__)[-1:])
            call = f"call {number}: {function.__name__}{repr((given, named))[:900]}"
            self.faults.setdefault(where, f"{call}\n{where}{error!r}")

    def call_the_core(self):
        try:
            self.core.call()
            self.results["core"] += 1
        except (TypeError, ValueError, BufferError):
            self.clear_errors += 1


def fuzz(calls, seed, folder):
    """Each function's count of results, the count of clear errors, and a report of each kind of other ending."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    fuzzer = Fuzzer(folder)
    with fuzzer.core.watching():
        for number in range(calls):
            if number % 150 == 149:
                fuzzer.make.reopen()
            if number % 4 == 3:
                fuzzer.call_the_core()
            else:
                fuzzer.call_the_api(number)
    ttnn.close_mesh_device(fuzzer.make.mesh)
    ttnn.set_fabric_config(ttnn.FabricConfig.DISABLED)
    return fuzzer.results, fuzzer.clear_errors, list(fuzzer.faults.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--core", type=Path)
    options = parser.parse_args()
    if options.core:
        spec = importlib.util.spec_from_file_location("meshtwin._native", options.core)
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        results, clear_errors, faults = fuzz(options.calls, options.seed, folder)
    endings = f"{results.total()} results ({results['core']} of the core), {clear_errors} clear errors"
    print(*faults, f"{options.calls} calls: {endings}, {len(faults)} kinds of fault", sep="\n\n")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
