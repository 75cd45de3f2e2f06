"""One safetensors file of a checkpoint, which is read a tensor at a time and so must not change meanwhile."""

from __future__ import annotations

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open


class WeightFile:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._opened_as = self._stamp()
        try:
            with safe_open(self.path, "pt") as tensors:
                self.names: list[str] = list(tensors.keys())
        except SafetensorError as error:
            raise ValueError(f"{path} is damaged ({error}); download it again") from error

    def read(self, name: str) -> torch.Tensor:
        """A view of the mapped file, which is unmapped when the last view goes."""
        self.check_unchanged()
        with safe_open(self.path, "pt") as tensors:
            return tensors.get_tensor(name)

    def check_unchanged(self) -> None:
        if self._stamp() != self._opened_as:
            raise ValueError(
                f"{self.path} has been changed or removed since the model was loaded, and its weights are read "
                "from there; load the model again, or save new checkpoints to another folder"
            )

    def _stamp(self) -> tuple[int, int, int] | None:
        try:
            status = self.path.stat()
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns
