"""Writing a file so that no reader, and no crash, ever sees half of it."""

from __future__ import annotations

import fcntl
import os
import re
import shutil
import socket
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

# A draft's name starts with its host's mark, because some file systems keep each host's locks to itself.
_HOST = f"{zlib.crc32(os.fsencode(socket.gethostname())):08x}"
_DRAFT = re.compile(r"\.[0-9a-f]{32}\.part")
_ABANDONED_AFTER = 24 * 3600  # seconds, where no lock can tell


@contextmanager
def replacing(path: str | os.PathLike[str], durable: bool = True) -> Iterator[Path]:
    """Yields a path to fill, which then takes the place of `path`. Of two writers at once, the later one wins.

    A file that is not `durable` is spared the wait for the disk, so a power cut may damage it.
    """
    target = Path(os.path.expanduser(path)).resolve()
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write {str(path)!r}: it is a folder or a device, not a file")
    target.parent.mkdir(parents=True, exist_ok=True)
    _sweep(target.parent)
    # A folder, because a library that fills the draft may put temporary files of its own beside it.
    folder = target.with_name(f".{_HOST}{uuid.uuid4().hex[len(_HOST) :]}.part")
    draft = folder / "draft"
    try:
        folder.mkdir()
        with open(folder / "unlocked", "wb") as lock:
            with suppress(OSError):  # the file system has no locks
                fcntl.flock(lock, fcntl.LOCK_EX)
                os.rename(lock.name, folder / "lock")
            yield draft
            if durable:
                with draft.open("rb") as file:
                    os.fsync(file.fileno())
            with suppress(FileNotFoundError, PermissionError):  # it is new, or its file system has no modes
                shutil.copymode(target, draft)
            os.replace(draft, target)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@cache
def _sweep(folder: Path) -> None:
    """Delete the drafts of writers that were killed. Once for a folder, so that many files take no more time each."""
    with suppress(OSError):
        for each in [folder / name for name in os.listdir(folder) if _DRAFT.fullmatch(name)]:
            with suppress(OSError):  # its writer holds the lock or has just finished, or it is another user's
                if not each.is_symlink() and _is_abandoned(each):
                    shutil.rmtree(each) if each.is_dir() else each.unlink()


def _is_abandoned(draft: Path) -> bool:
    if (draft / "lock").exists():
        with open(draft / "lock", "r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if draft.name.startswith(f".{_HOST}"):
            return True
    return time.time() - draft.stat().st_mtime > _ABANDONED_AFTER
