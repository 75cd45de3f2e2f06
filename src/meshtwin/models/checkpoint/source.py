"""Where a checkpoint's files come from: a folder, or one commit of a model on Hugging Face."""

from __future__ import annotations

import os
from pathlib import Path, PurePosixPath

CONFIG = "config.json"
_RETRY = "try again later, or set HF_HUB_OFFLINE=1 to use only what is in the cache"


class Source:
    """The download of config.json settles `commit`, so a branch that moves meanwhile cannot mix two versions."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name, self.commit = os.path.expanduser(name), revision
        self._is_local, self._unreachable = Path(self.name).is_dir(), False
        if revision is not None and not (isinstance(revision, str) and revision.strip()):
            raise ValueError(f"revision is {revision!r}; give a branch, a tag or a commit's hash")
        if self._is_local and revision is not None:
            raise ValueError(f"{self.name} is a folder, which has no revision {revision!r}; give one or the other")
        if not self._is_local and Path(self.name).exists():
            raise ValueError(f"{self.name} is a file; give the folder that holds config.json and the safetensors files")
        self.folder = Path(self.name)
        if (config := self.fetch(CONFIG, needed=True)) is None:
            raise ValueError(f"{self.name} has no config.json; give a Hugging Face model's name or folder")
        if not self._is_local:
            self.folder, self.commit = config.parent, config.parent.name

    def fetch(self, filename: str, *, needed: bool = False) -> Path | None:
        """A file of the checkpoint, downloaded if need be, or None if it has no such file.

        Offline, the cache may not know whether a file exists. One that is not `needed` is then taken not to.
        """
        parts = PurePosixPath(filename.replace("\\", "/"))
        if parts.is_absolute() or ".." in parts.parts or not filename.isprintable():
            raise ValueError(f"{self.name} names the file {filename!r}; it may name only plain files inside its folder")
        if self._is_local:
            return path if (path := self.folder / filename).is_file() else None
        from huggingface_hub import _CACHED_NO_EXIST, errors, hf_hub_download, try_to_load_from_cache

        if filename != CONFIG and try_to_load_from_cache(self.name, filename, revision=self.commit) is _CACHED_NO_EXIST:
            return None
        try:
            return Path(hf_hub_download(self.name, filename, revision=self.commit, local_files_only=self._unreachable))
        except errors.LocalEntryNotFoundError as error:
            if (status := _status(error)) == 404 and filename != CONFIG:
                return None
            if status is None and not needed and self._is_offline():
                return None
            raise ValueError(self._explain(filename, error)) from error
        except errors.EntryNotFoundError:
            return None
        except Exception as error:  # each release of huggingface_hub has another HTTP library's errors
            raise ValueError(self._explain(filename, error)) from error

    def _is_offline(self) -> bool:
        """One request that fails is not enough. Once it is true, nothing more is downloaded."""
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        if not self._unreachable:
            try:
                get_hf_file_metadata(hf_hub_url(self.name, CONFIG, revision=self.commit))
            except Exception as error:
                self._unreachable = _status(error) is None
        return self._unreachable

    def _explain(self, filename: str, error: Exception) -> str:
        from huggingface_hub import errors

        name, status = self.name, _status(error)
        if isinstance(error, errors.HFValidationError):
            return f"{name} is neither a folder nor a Hugging Face name such as owner/model"
        if isinstance(error, errors.GatedRepoError):
            return f"{name} is gated; accept its licence on Hugging Face, then run `hf auth login` or set HF_TOKEN"
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{name} has no revision {self.commit!r}; give a branch, a tag or a commit's hash"
        if status in (401, 403, 404) and filename == CONFIG:
            return (
                f"{name} is neither a folder nor a model that Hugging Face will serve you (HTTP {status}); "
                "check the name, and HF_TOKEN if it is gated or private"
            )
        if status is not None:
            return f"Hugging Face answered HTTP {status} for {filename} of {name}; {_RETRY}"
        if isinstance(error, errors.LocalEntryNotFoundError):
            return f"{name} is not a folder, its {filename} is not in the cache, and Hugging Face cannot be reached"
        return f"the download of {filename} of {name} failed ({error}); try again, which keeps the finished files"


def _status(error: Exception) -> int | None:
    """Of the HTTP answer behind an error, if there was one."""
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    return next((each.status_code for each in responses if each is not None), None)
