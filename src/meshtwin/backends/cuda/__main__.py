"""Prints how each kernel did in its trial on this GPU, and which are taken. `make gpu-check` starts with it."""

import sys

import torch

from meshtwin.backends.cuda import untried


def main() -> None:
    backend = untried()
    from meshtwin.backends.cuda import trials

    print("in emulation" if backend.interpreted else torch.cuda.get_device_name(backend.device), flush=True)
    found = trials.findings(backend)
    for rows, method, fault, seconds in found:
        outcome = fault or "right" + (f", {seconds * 1000:.3f} ms" if seconds else "")
        print(f"{rows.replace('_', ' '):10} {method.value:22} {outcome}")
    choice = trials.choose(found)
    print(f"few rows take {choice.few_rows.value}, and many rows take {choice.many_rows.value}")
    if choice.many_rows is trials.Method.TRITON:
        print("attention takes a slow loop on the host")
    else:
        fault = trials.finding(backend, trials.ATTENTION, choice.many_rows).fault
        print(f"attention takes a slow loop on the host: {fault}" if fault else "attention's kernel is right")


if __name__ == "__main__":
    try:
        main()
    except (RuntimeError, ValueError) as error:
        sys.exit(str(error))
