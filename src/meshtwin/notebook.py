"""The code in a Jupyter notebook."""

from __future__ import annotations

import json
from pathlib import Path


def is_notebook(path: str | Path) -> bool:
    return Path(path).suffix.lower() == ".ipynb"


def code_cells(data: bytes) -> dict[int, str]:
    """By their place among all of the cells, from 1."""
    try:
        document = json.loads(data)
        cells = enumerate(document["cells"], 1)
        sources = {at: "".join(each["source"]) for at, each in cells if each["cell_type"] == "code"}
        language = document.get("metadata", {}).get("kernelspec", {}).get("language", "python")
    except (KeyError, TypeError, AttributeError, ValueError, RecursionError):
        raise ValueError("it is not a notebook of format 4") from None
    if not str(language).lower().startswith("python"):
        raise ValueError(f"its language is {language!r}, not Python")
    return {at: source.replace("\r\n", "\n") for at, source in sources.items()}
