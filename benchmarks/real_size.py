"""Load a Llama of its real size, with random weights, then prefill and decode. It prints times and the peak of memory.

meshtwin run benchmarks/real_size.py [NAME] [--mesh RxC] [--precision NAME] [--prompt TOKENS] [--layers N]
"""

import argparse
import resource
import statistics
import time
from collections.abc import Callable
from typing import Any

from meshtwin.models.checkpoint.random_llama import RANDOM_LLAMAS, RandomLlama
from meshtwin.models.families.whole import place_whole
from meshtwin.models.precision.plan import Precision
from meshtwin.models.progress import silent

TOKENS = 9


def timed(work: Callable[..., Any], *arguments: Any) -> tuple[Any, float, float]:
    """With the seconds on the clock, and those of all processors."""
    clock, processors = time.perf_counter(), time.process_time()
    return work(*arguments), time.perf_counter() - clock, time.process_time() - processors


def report(what: str, clock: float, processors: float) -> None:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9  # Linux counts KiB
    print(f"{what:16} {clock:8.2f} s, {processors:8.2f} s of processor time, {peak:5.1f} GB at most so far", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", nargs="?", choices=RANDOM_LLAMAS, default="random-llama-8b")
    parser.add_argument("--mesh", default="8x4")
    parser.add_argument("--precision", default="accuracy")
    parser.add_argument("--prompt", type=int, default=128)
    parser.add_argument("--layers", type=int)
    options = parser.parse_args()
    checkpoint = RandomLlama(options.name, **({"num_hidden_layers": options.layers} if options.layers else {}))
    model, *times = timed(place_whole, checkpoint, options.mesh, Precision.read(options.precision), None, silent)
    report("loading", *times)
    with model:
        logits, *times = timed(model.transformer.prefill, list(range(options.prompt)))
        report(f"prefill of {options.prompt}", *times)
        tokens = []
        for position in range(options.prompt, options.prompt + TOKENS):
            logits, *times = timed(model.transformer.decode, [int(logits.argmax())], [position])
            tokens.append(times)
        report("the first token", *tokens[0])
        report("a later token", *map(statistics.median, zip(*tokens[-5:], strict=True)))
        print(f"The last logits have a deviation of {logits.std():.2f}.")


if __name__ == "__main__":
    main()
