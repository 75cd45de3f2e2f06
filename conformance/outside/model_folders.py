"""Which of tt-metal's model folders, with their imports, use a name that `meshtwin check` finds missing."""

import contextlib
import os
from pathlib import Path

import meshtwin
from meshtwin.reports.check.survey import survey

# These only hold models, and are none themselves.
_SHELVES = [
    ".",
    "experimental",
    "demos",
    *(f"demos/{each}" for each in ("audio", "blackhole", "multimodal", "t3000", "tg", "vision", "wormhole")),
    *(f"demos/vision/{each}" for each in ("classification", "generative", "segmentation")),
]


def rows(tt_metal):
    shelves = [Path("models", each) for each in _SHELVES]
    with contextlib.ExitStack() as stack:
        stack.callback(os.chdir, Path.cwd())
        os.chdir(tt_metal)  # where the folders' imports start
        folders = [each for shelf in shelves for each in sorted(shelf.iterdir()) if each.is_dir()]
        found = {each: survey([each], meshtwin) for each in folders if each not in shelves}
    # A keyword that an op lacks stands with a bracket, and is no name.
    missing = {each: [x for x in seen.missing if "(" not in x] for each, seen in found.items() if seen.files}
    return [
        {"test": str(each), "outcome": "failed" if names else "passed", "cause": " ".join(names)}
        for each, names in missing.items()
    ]
