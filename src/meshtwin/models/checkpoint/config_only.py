"""A checkpoint of which only the config is read. Its weights are on PyTorch's meta device, for dry runs."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import torch

from meshtwin.models.checkpoint.loading import Checkpoint, quiet
from meshtwin.models.checkpoint.source import CONFIG, Source

_MOST_CONFIG_BYTES = 2**24


class ConfigOnly(Checkpoint):
    def __init__(self, model: str | os.PathLike[str] | Checkpoint, revision: str | None = None) -> None:
        """`model` is a Hugging Face name, a folder, a config's file, or a checkpoint that is open already."""
        self._files = []
        with quiet():
            if isinstance(model, Checkpoint):
                self.name, self.revision, config = model.name, model.revision, model.config
            elif (path := Path(os.path.expanduser(model))).is_file():
                _check_file(path, revision)
                # Presets go by a model's name, which is then its folder's or the file's.
                self.name = str(path.absolute().parent if path.name == CONFIG else path.with_suffix(""))
                self.revision, self._folder = None, path
                config = self._read_config(path)
            elif path.suffix == ".json" and not path.exists():
                raise ValueError(f"there is no file {path}; give a config.json, its folder, or a Hugging Face name")
            else:
                source = Source(model, revision)
                self.name, self.revision, self._folder = source.name, source.commit, source.folder
                config = self._read_config(source.folder / CONFIG)
            self._describe(config)

    def holds(self, name: str) -> bool:
        """Every tensor, in its plainest form."""
        return not name.endswith("_blocks")

    def tensor(self, name: str, shape: Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.empty(tuple(shape), dtype=dtype or torch.bfloat16, device="meta")


def _check_file(path: Path, revision: str | None) -> None:
    if revision is not None:
        raise ValueError(f"{path} is a file, which has no revision {revision!r}; give one or the other")
    if path.stat().st_size > _MOST_CONFIG_BYTES:
        raise ValueError(f"{path} has over {_MOST_CONFIG_BYTES // 2**20} MiB, so it is no config; give config.json")
