"""One safetensors file of a checkpoint, which is read a tensor at a time and so must not change meanwhile."""

from __future__ import annotations

import json
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

_LENGTH_BYTES = 8  # of the number before the header
_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "U8": torch.uint8}


class WeightFile:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._opened_as = self._stamp()
        try:
            with safe_open(self.path, "pt") as tensors:
                self.names: list[str] = list(tensors.keys())
        except SafetensorError as error:
            raise ValueError(f"{path} is damaged ({error}); download it again") from error
        # safetensors has checked the header, but would parse it again for each of a mixture's thousands of tensors.
        with self.path.open("rb") as file:
            length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            self._header, self._data_at = json.loads(file.read(length)), _LENGTH_BYTES + length

    def read(self, name: str) -> torch.Tensor:
        """A view of the mapped file, which is unmapped when the last view goes."""
        self.check_unchanged()
        entry = self._header[name]
        dtype, (start, end) = _DTYPES.get(entry["dtype"]), (self._data_at + each for each in entry["data_offsets"])
        if dtype is None or start % dtype.itemsize or start == end:
            with safe_open(self.path, "pt") as tensors:
                return tensors.get_tensor(name)
        mapped = torch.from_file(str(self.path), shared=False, size=end, dtype=torch.uint8, device="cpu")
        return mapped[start:].view(dtype).view(entry["shape"])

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
