"""What `meshtwin run --compare` costs: whole commands, against the same without it. A model needs its checkpoint."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

SMOLLM = """
import torch
from meshtwin.models import load_on_mesh
model = load_on_mesh("HuggingFaceTB/SmolLM2-135M-Instruct", "1x8", context=256)
model.generate(torch.arange(100, 164)[None], min_new_tokens={0}, max_new_tokens={0}, do_sample=False)
"""


def seconds(*arguments):
    """Of the processor, on one thread, so that other work on the machine matters less."""
    start, one_thread = sum(os.times()[2:4]), os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run(
        [sys.executable, "-m", "meshtwin", "run", *arguments], check=True, capture_output=True, env=one_thread
    )
    return sum(os.times()[2:4]) - start


with tempfile.TemporaryDirectory() as folder:
    scripts = {"examples/lost_accuracy.py": Path(__file__).parent.parent / "examples" / "lost_accuracy.py"}
    for tokens in (1, 8, 32):
        scripts[f"SmolLM2 on 1x8, {tokens} new"] = script = Path(folder, f"smollm_{tokens}.py")
        script.write_text(SMOLLM.format(tokens))
    for name, script in scripts.items():
        plain, compared = seconds(script), seconds("--compare", script)
        print(f"{name:30} {plain:5.1f} s, compared {compared:5.1f} s: {compared / plain:.1f} times", flush=True)
