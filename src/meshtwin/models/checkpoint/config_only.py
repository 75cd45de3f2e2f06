"""A checkpoint of which only the config is read. Its weights are on PyTorch's meta device, for dry runs."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from meshtwin.models.checkpoint.loading import Checkpoint, is_read_by_us, quiet, read_json, valid_config
from meshtwin.models.checkpoint.source import CONFIG, Source
from meshtwin.models.mlps.sites import check_config

_MOST_CONFIG_BYTES = 2**24


class ConfigOnly(Checkpoint):
    def __init__(self, model: str | os.PathLike[str] | Checkpoint, revision: str | None = None) -> None:
        """`model` is a Hugging Face name, a folder, a config's file, or a checkpoint that is open already."""
        self._files = []
        self.left_out: list[str] = []  # what the config has, and the layers that stand for it do not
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

    def _read_config(self, path: Path) -> Any:
        """No weights are read, so it does not matter how they are stored, or what else the checkpoint holds."""
        from transformers import CONFIG_MAPPING

        fields = read_json(path, None)
        quantisation = fields.pop("quantization_config", None)
        if isinstance(text := fields.get("text_config"), dict) and isinstance(text.get("model_type"), str):
            self.left_out.append(
                f"this is the {text['model_type']} in the config's text_config alone, without any encoder of images or "
                "sound; load_on_mesh does not take the whole checkpoint"
            )
            shared = {key: fields[key] for key in ("tie_word_embeddings",) if key in fields}
            fields, quantisation = shared | text, text.get("quantization_config") or quantisation
            fields.pop("quantization_config", None)
        kind = self._model_type(fields)
        with valid_config(path, kind):
            config = CONFIG_MAPPING[kind].from_dict(fields)
        if quantisation and not is_read_by_us(config, quantisation):
            self.left_out.append(
                "the config's quantization_config is left out: these are the figures of the unquantised checkpoint, "
                "whose weights the mesh rounds itself"
            )
        check_config(self.name, config)
        return config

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
