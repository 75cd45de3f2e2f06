"""Writing a file so that no reader, and no crash, ever sees half of it."""

from __future__ import annotations

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def replacing(path: str | os.PathLike[str], durable: bool = True) -> Iterator[Path]:
    """Yields a path to fill, which then takes the place of `path`. Of two writers at once, the later one wins.

    A file that is not `durable` is spared the wait for the disk, so a power cut may damage it.
    """
    target = Path(os.path.expanduser(path)).resolve()
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write {str(path)!r}: it is a folder or a device, not a file")
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        yield draft
        if durable:
            with draft.open("rb") as file:
                os.fsync(file.fileno())
        with suppress(FileNotFoundError, PermissionError):  # it is new, or its file system has no modes
            shutil.copymode(target, draft)
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)
