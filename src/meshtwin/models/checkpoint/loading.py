"""Hugging Face checkpoints, opened so that weights stay on disk until they are needed."""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import xxhash

from meshtwin.models.checkpoint.weight_file import WeightFile
from meshtwin.models.mlps.sites import (
    FLOAT_DTYPES,
    MlpSite,
    StoredMLP,
    check_config,
    check_dtype,
    find_sites,
    set_module,
)
from meshtwin.models.progress import Progress, silent

_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_CHUNK_BYTES = 2**20
SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")


def load_model(name: str | os.PathLike[str]) -> Any:
    """The causal language model of this Hugging Face name or folder, in float32, for `on_mesh`.

    Its MLPs hold no weights. Each reads its own from the safetensors files when it is called or put on a mesh,
    and refuses if those files have changed.
    """
    return Checkpoint(name).load_model()


class Checkpoint:
    """A model's files. A model that cannot run is refused by its config, before any weights are downloaded."""

    def __init__(self, name: str | os.PathLike[str], progress: Progress = silent) -> None:
        self.name = os.path.expanduser(name)
        progress(f"Opening {self.name}", 0, 1)
        config_file = self._fetch("config.json")
        if config_file is None:
            raise ValueError(f"{self.name} has no config.json; give a Hugging Face model's name or folder")
        self._folder = config_file.parent
        with quiet():
            self.config = self._read_config(config_file)
            self.skeleton = skeleton = self._build_skeleton()  # without values
        self._model_class = type(skeleton)
        self._empty_sites = find_sites(skeleton)
        self.layers = len(self._empty_sites)
        self.vocabulary: int = self.config.get_text_config().vocab_size
        self.max_positions: int | None = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        progress(f"Opening {self.name}", 1, 1)  # downloads draw their own bars

    @cached_property
    def sites(self) -> list[MlpSite]:
        """The MLPs, as readers of the weight files. Those are downloaded now, if need be."""
        return [self._on_disk(site) for site in self._empty_sites]

    def has_weight(self, name: str) -> bool:
        return self._key(name) is not None

    def weight(self, name: str) -> torch.Tensor:
        """The model's parameter of this name, as a view of its file."""
        if (key := self._key(name)) is None:
            raise ValueError(f"{self.name} lacks the tensor {name}")
        weight, expected = self._tensors[key].read(key), self.skeleton.get_parameter(name).shape
        check_dtype(f"{self.name}: {key}", weight)
        if weight.shape != expected:
            raise ValueError(f"{self.name}: {key} is {list(weight.shape)}, but config.json says {list(expected)}")
        return weight

    def digest(self) -> str:
        """Of every byte of the config and the weights."""
        digest = xxhash.xxh3_128()
        for path in [self._folder / "config.json", *(each.path for each in self._files)]:
            with path.open("rb") as file:
                while chunk := file.read(_CHUNK_BYTES):
                    digest.update(chunk)
        self._check_unchanged()
        return digest.hexdigest()

    def check_finite(self) -> None:
        """Refuse weights from which no answer or score would mean anything."""
        for name, file in self._tensors.items():
            weight = file.read(name)
            if not (name.endswith((".weight", ".bias")) and weight.dtype in FLOAT_DTYPES and weight.numel()):
                continue
            if not torch.stack(weight.aminmax()).isfinite().all():
                place = (~weight.isfinite()).nonzero()[0].tolist()
                raise ValueError(
                    f"{self.name}: {name}{place} is {weight[tuple(place)].item()}; use a checkpoint with finite weights"
                )

    def load_model(self, layers: int | None = None) -> Any:
        """The model in float32 with stored MLPs; only its first `layers` layers, if given."""
        sites = self.sites[:layers]
        config = copy.deepcopy(self.config)
        if len(self.sites) == config.get_text_config().num_hidden_layers:
            config.get_text_config().num_hidden_layers = len(sites)
        base: Any = self._model_class

        # transformers loads the tensors that the instance has room for, and passes over the rest.
        def without_mlps(model: Any, *args: Any, **kwargs: Any) -> None:
            base.__init__(model, *args, **kwargs)
            for site in sites:
                set_module(model, site.path, StoredMLP(site, saves_weights=False))

        hollow: Any = type(base.__name__, (base,), {"__init__": without_mlps, "__module__": base.__module__})
        generation_config = self.read_generation_config()
        with quiet():
            model, report = hollow.from_pretrained(
                self._folder,
                config=config,
                generation_config=generation_config,
                dtype=torch.float32,
                use_safetensors=True,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        if faulty := [*report["missing_keys"], *report["mismatched_keys"]]:
            raise ValueError(f"{self.name}: the weights do not match config.json, starting with {min(faulty, key=str)}")
        for weight in [*model.parameters(), *model.buffers()]:
            if not weight.untyped_storage().resizable():  # mapped, so it would follow a file that is overwritten
                weight.data = weight.data.clone()
        self._check_unchanged()
        for site in sites:
            set_module(model, site.path, StoredMLP(site).eval())
        model.name_or_path = self.name
        return model

    def load_plain_model(self) -> Any:
        """The whole model in float32, as transformers alone would load it."""
        self._check_unchanged()
        generation_config = self.read_generation_config()
        with quiet():
            return self._model_class.from_pretrained(
                self._folder, generation_config=generation_config, dtype=torch.float32, use_safetensors=True
            )

    def load_tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        advice = "put the model's tokenizer.json and tokenizer_config.json beside its weights"
        try:
            with quiet():
                tokenizer = AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)
        except Exception as error:  # the tokenizers library raises bare Exceptions
            raise ValueError(f"{self.name} has no usable tokenizer ({error}); {advice}") from error
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError(f"{self.name} has no tokenizer; {advice}")
        return tokenizer

    def _fetch(self, filename: str) -> Path | None:
        """A file of the checkpoint, downloaded if need be, or None if it has no such file."""
        if Path(self.name).is_dir():
            path = Path(self.name, filename)
            return path if path.is_file() else None
        if Path(self.name).exists():
            raise ValueError(f"{self.name} is a file; give the folder that holds config.json and the safetensors files")

        import huggingface_hub
        from huggingface_hub import errors

        missing = f"{self.name} is neither a folder nor a model that Hugging Face will serve you"
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, filename))
        except errors.GatedRepoError as error:
            raise ValueError(
                f"{self.name} is gated; accept its licence on Hugging Face, then run `hf auth login` or set HF_TOKEN"
            ) from error
        except errors.HFValidationError as error:
            raise ValueError(f"{self.name} is neither a folder nor a Hugging Face name such as owner/model") from error
        except errors.LocalEntryNotFoundError as error:
            if filename != "config.json" and self._is_optional(filename):
                return None
            if isinstance(error.__cause__, errors.HfHubHTTPError):
                status = error.__cause__.response.status_code
                raise ValueError(f"{missing} (HTTP {status}); check the name, and HF_TOKEN if it is gated") from error
            raise ValueError(
                f"{self.name} is not a folder, its {filename} is not in the cache, and Hugging Face cannot be reached"
            ) from error
        except errors.EntryNotFoundError:
            return None
        except errors.HfHubHTTPError as error:
            status = error.response.status_code
            raise ValueError(f"{missing} (HTTP {status}); check the name, and HF_TOKEN if it is private") from error

    @staticmethod
    def _is_optional(filename: str) -> bool:
        """Offline, the cache cannot tell a file that does not exist from one that was never downloaded."""
        return filename in (_INDEX, "generation_config.json")

    def _read_config(self, path: Path) -> Any:
        from transformers import CONFIG_MAPPING, AutoConfig

        kind = _read_json(path).get("model_type")
        if not isinstance(kind, str) or kind not in CONFIG_MAPPING:
            raise ValueError(
                f"{self.name} has the model_type {kind!r}, which transformers does not know, "
                "and meshtwin never runs a checkpoint's own code"
            )
        try:
            config = AutoConfig.from_pretrained(self._folder, trust_remote_code=False)
        except Exception as error:  # config validators raise exceptions of their own
            raise ValueError(f"{path} is not a valid {kind} config: {error}") from error
        check_config(self.name, config)
        config.return_dict = True
        return config

    def read_generation_config(self) -> Any:
        from transformers import GenerationConfig

        path = self._fetch("generation_config.json")
        if path is None:
            return None
        fields = _read_json(path, "utf-8-sig")  # transformers reads the other files too, and takes no byte-order mark
        for key in SPECIAL_TOKENS:
            ids = fields.get(key)
            if ids is not None and any(type(each) is not int for each in (ids if isinstance(ids, list) else [ids])):
                raise ValueError(f"{path}: {key} is {ids!r}; give a token's number, or a list of them")
        try:
            with quiet():
                return GenerationConfig.from_dict(fields)
        except Exception as error:  # a value of the wrong type fails in any way at all
            raise ValueError(f"{path} is not a valid generation config ({error}); mend or remove it") from error

    def _build_skeleton(self) -> Any:
        from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

        if type(self.config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            raise ValueError(f"{self.name} is a {self.config.model_type} model, not a causal language model")
        try:
            with torch.device("meta"):
                skeleton = AutoModelForCausalLM.from_config(copy.deepcopy(self.config), trust_remote_code=False)
        except Exception as error:  # sizes that make no sense fail in any way at all
            raise ValueError(f"{self.name}: no model can be built from its config.json: {error!r}") from error
        skeleton.name_or_path = self.name
        return skeleton.eval()

    @cached_property
    def _files(self) -> list[WeightFile]:
        index = None if (self._folder / _SINGLE).is_file() else self._fetch(_INDEX)
        files = []
        for filename in _shard_names(index) if index else [_SINGLE]:
            path = self._fetch(filename)
            if path is None:
                raise ValueError(f"{self.name} has no {filename}; meshtwin reads safetensors only, never pickles")
            files.append(WeightFile(path))
        return files

    @cached_property
    def _tensors(self) -> dict[str, WeightFile]:
        return {name: file for file in self._files for name in file.names}

    def _check_unchanged(self) -> None:
        for file in self._files:
            file.check_unchanged()

    def _on_disk(self, site: MlpSite) -> MlpSite:
        for projection in site.projections:
            self.weight(f"{site.path}.{projection}.weight")
        return replace(site, read_weight=lambda projection: self.weight(f"{site.path}.{projection}.weight"))

    def _key(self, name: str) -> str | None:
        """Checkpoints differ in what comes before "layers.N.mlp", or before "embed_tokens"."""
        if name in self._tensors:
            return name
        tail = ".".join(name.split(".")[-4:]).removeprefix("model.")
        similar = [key for key in self._tensors if f".{key}".endswith(f".{tail}")]
        return similar[0] if len(similar) == 1 else None


def _shard_names(index: Path) -> list[str]:
    fields = _read_json(index)
    files = fields.get("weight_map")
    if not (isinstance(files, dict) and files and all(isinstance(each, str) for each in files.values())):
        raise ValueError(f"{index} needs a weight_map from each tensor's name to its file's; download it again")
    if not isinstance(fields.get("metadata"), dict):
        raise ValueError(f'{index} needs a metadata object; download it again, or add "metadata": {{}}')
    return sorted(set(files.values()))


def _read_json(path: Path, encoding: str = "utf-8") -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text(encoding=encoding)))
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{path} is not a JSON object in UTF-8: {error}") from error


@contextmanager
def quiet() -> Iterator[None]:
    """Keep transformers from drawing bars, and from listing the MLP weights that we told it to pass over."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
