"""Hugging Face checkpoints, opened so that weights stay on disk until they are needed."""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import torch
import xxhash

from meshtwin.models.checkpoint import mxfp4
from meshtwin.models.checkpoint.expert_sites import ExpertSite, find_expert_sites
from meshtwin.models.checkpoint.source import CONFIG, Source
from meshtwin.models.checkpoint.weight_file import WeightFile
from meshtwin.models.families.table import experts_of
from meshtwin.models.mlps.sites import (
    FLOAT_DTYPES,
    MlpSite,
    StoredMLP,
    check_config,
    check_dense,
    check_dtype,
    find_sites,
    set_module,
)
from meshtwin.models.progress import Progress, silent

_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_GENERATION_CONFIG = "generation_config.json"
_TOKENIZER_SETTINGS = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"
_OLDER_VOCABULARIES = "tokenizer.model", "vocab.json", "merges.txt", "tekken.json"  # for want of a tokenizer.json
_STRETCHED_ROPES = "linear", "dynamic", "yarn"
_LEARNT = ".weight", ".bias", "_proj", "_proj_bias", ".sinks"  # how the names of parameters end
_CHUNK_BYTES = 2**20
SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")

Site: TypeAlias = MlpSite | ExpertSite


def load_model(name: str | os.PathLike[str], *, revision: str | None = None) -> Any:
    """The causal language model of this Hugging Face name or folder, in float32, for `on_mesh`.

    Its MLPs hold no weights. Each reads its own from the safetensors files when it is called or put on a mesh,
    and refuses if those files have changed. `revision` is a branch, a tag or a commit on Hugging Face.
    """
    checkpoint = Checkpoint(name, revision=revision)
    check_dense(checkpoint.name, checkpoint.config)
    return checkpoint.load_model()


class Checkpoint:
    """A model's files. A model that cannot run is refused by its config, before any weights are downloaded."""

    def __init__(self, name: str | os.PathLike[str], progress: Progress = silent, revision: str | None = None) -> None:
        progress(f"Opening {os.path.expanduser(name)}", 0, 1)
        self._source = source = Source(name, revision)
        self.name, self.revision, self._folder = source.name, source.commit, source.folder
        with quiet():
            self._describe(self._read_config(self._folder / CONFIG))
        progress(f"Opening {self.name}", 1, 1)  # downloads draw their own bars

    def _describe(self, config: Any) -> None:
        self.config = config
        self.skeleton = skeleton = self._build_skeleton()  # without values
        self._model_class = type(skeleton)
        experts = experts_of(config)
        # They tell the sizes, but the MLPs among them have no weights to read.
        self.empty_sites: Sequence[Site] = (
            find_expert_sites(self, skeleton, experts) if experts else find_sites(skeleton)
        )
        self.layers = len(self.empty_sites)
        self.vocabulary: int = self.config.get_text_config().vocab_size
        self.max_positions: int | None = _max_positions(self.config.get_text_config())

    @cached_property
    def sites(self) -> list[Site]:
        """The MLPs and the mixtures, as readers of the weight files. Those are downloaded now, if need be."""
        return [self._on_disk(site) for site in self.empty_sites]

    @property
    def dense_sites(self) -> list[MlpSite]:
        """For what takes MLPs alone."""
        check_dense(self.name, self.config)
        return [site for site in self.sites if isinstance(site, MlpSite)]

    def weight(self, name: str) -> torch.Tensor:
        """The model's parameter of this name, as a view of its file. Of tied parameters, any one may be stored."""
        stored = name if self.holds(name) else next(filter(self.holds, self._tied_to(name)), name)
        return self.tensor(stored, self.skeleton.get_parameter(name).shape)

    def holds(self, name: str) -> bool:
        return self._key(name) is not None

    def tensor(self, name: str, shape: Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
        """What the files hold under this name, which must have this shape, and this dtype or else be floats."""
        if (key := self._key(name)) is None:
            raise ValueError(f"{self.name} lacks the tensor {name}")
        weight = self._tensors[key].read(key)
        if dtype is None:
            check_dtype(f"{self.name}: {key}", weight)
        elif weight.dtype != dtype:
            raise ValueError(f"{self.name}: {key} is {weight.dtype}, and must be {dtype}; download it again")
        if list(weight.shape) != list(shape):
            raise ValueError(f"{self.name}: {key} is {list(weight.shape)}, but config.json says {list(shape)}")
        return weight

    def digest(self) -> str:
        """Of every byte of the config and the weights."""
        digest = xxhash.xxh3_128()
        for path in [self._folder / CONFIG, *(each.path for each in self._files)]:
            with path.open("rb") as file:
                while chunk := file.read(_CHUNK_BYTES):
                    digest.update(chunk)
        self._check_unchanged()
        return digest.hexdigest()

    def check_finite(self) -> None:
        """Refuse weights from which no answer or score would mean anything."""
        for name, file in self._tensors.items():
            weight = file.read(name)
            if name.endswith("_scales") and weight.dtype == torch.uint8 and (weight > mxfp4.LARGEST_SCALE).any():
                raise ValueError(
                    f"{self.name}: {name} stands for NaN or infinity; use a checkpoint with finite weights"
                )
            if not (name.endswith(_LEARNT) and weight.dtype in FLOAT_DTYPES and weight.numel()):
                continue
            if not torch.stack(weight.aminmax()).isfinite().all():
                place = (~weight.isfinite()).nonzero()[0].tolist()
                raise ValueError(
                    f"{self.name}: {name}{place} is {weight[tuple(place)].item()}; use a checkpoint with finite weights"
                )

    def load_model(self, layers: int | None = None) -> Any:
        """The model in float32 with stored MLPs; only its first `layers` layers, if given.

        In the place of a mixture of experts it has a module that cannot be called.
        """
        sites = self.sites[:layers]
        config = copy.deepcopy(self.config)
        if len(self.sites) == config.get_text_config().num_hidden_layers:
            config.get_text_config().num_hidden_layers = len(sites)
        base: Any = self._model_class

        # transformers loads the tensors that the instance has room for, and passes over the rest.
        def without_mlps(model: Any, *args: Any, **kwargs: Any) -> None:
            base.__init__(model, *args, **kwargs)
            for site in sites:
                stored = StoredMLP(site, saves_weights=False) if isinstance(site, MlpSite) else torch.nn.Module()
                set_module(model, site.path, stored)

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
        self._tie_embedding(model)
        for weight in [*model.parameters(), *model.buffers()]:
            if not weight.untyped_storage().resizable():  # mapped, so it would follow a file that is overwritten
                weight.data = weight.data.clone()
        self._check_unchanged()
        for site in sites:
            if isinstance(site, MlpSite):
                set_module(model, site.path, StoredMLP(site).eval())
        model.name_or_path = self.name
        return model

    def load_plain_model(self, device: torch.device | str = "cpu") -> Any:
        """The whole model in float32, as transformers alone would load it, but for MXFP4, which we decode."""
        self._check_unchanged()
        generation_config = self.read_generation_config()
        with quiet():
            model = self._model_class.from_pretrained(
                self._folder,
                config=copy.deepcopy(self.config),
                generation_config=generation_config,
                dtype=torch.float32,
                use_safetensors=True,
            )
        for site in self.empty_sites:
            if isinstance(site, ExpertSite):
                site.decode_into(model)
        self._tie_embedding(model)
        return model.to(device)

    def load_tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        # transformers would take a file that failed to come for one that does not exist.
        for filename in (*_TOKENIZER_SETTINGS, *(() if self._source.fetch("tokenizer.json") else _OLDER_VOCABULARIES)):
            self._source.fetch(filename)
        advice = "put the model's tokenizer.json and tokenizer_config.json beside its weights"
        try:
            with quiet():
                tokenizer = AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False)
        except Exception as error:  # the tokenizers library raises bare Exceptions
            raise ValueError(f"{self.name} has no usable tokenizer ({error}); {advice}") from error
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError(f"{self.name} has no tokenizer; {advice}")
        return tokenizer

    def _read_config(self, path: Path) -> Any:
        from transformers import AutoConfig

        with valid_config(path, self._model_type(read_json(path))):
            config = AutoConfig.from_pretrained(self._folder, trust_remote_code=False)
        if is_read_by_us(config, getattr(config, "quantization_config", None)):
            del config.quantization_config  # we read those tensors ourselves, and transformers must not try to
        check_config(self.name, config)
        weights = getattr(config, "transformers_weights", None)
        if weights is not None and not str(weights).endswith((".safetensors", ".safetensors.index.json")):
            raise ValueError(
                f"{path}: transformers_weights is {weights!r}; meshtwin reads safetensors only, never pickles"
            )
        config.return_dict = True
        return config

    def _model_type(self, fields: dict[str, Any]) -> str:
        from transformers import CONFIG_MAPPING

        if (kind := fields.get("model_type")) is None:
            raise ValueError(f"{self.name} has no model_type in its config; give the config.json from Hugging Face")
        if not isinstance(kind, str) or kind not in CONFIG_MAPPING:
            raise ValueError(
                f"{self.name} has the model_type {kind!r}, which transformers does not know, "
                "and meshtwin never runs a checkpoint's own code"
            )
        return kind

    def read_generation_config(self) -> Any:
        from transformers import GenerationConfig

        path = self._source.fetch(_GENERATION_CONFIG)
        if path is None:
            return None
        fields = read_json(path, "utf-8-sig")  # transformers reads the other files too, and takes no byte-order mark
        for key in SPECIAL_TOKENS:
            ids = fields.get(key)
            if ids is not None and any(type(each) is not int for each in (ids if isinstance(ids, list) else [ids])):
                raise ValueError(f"{path}: {key} is {ids!r}; give a token's number, or a list of them")
        try:
            with quiet():
                # With this flag, transformers 4 would look for a hash that only its own loader sets.
                return GenerationConfig.from_dict(fields | {"_from_model_config": False})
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
        """Those that transformers would read."""
        # A cache that holds weights is trusted offline, so what decides the answers must come before them.
        self._source.fetch(_GENERATION_CONFIG)
        first = getattr(self.config, "transformers_weights", None)
        if first is None:
            first = _INDEX if not self._source.fetch(_SINGLE) and self._source.fetch(_INDEX) else _SINGLE
        names = _shard_names(self._needed(first)) if first.endswith(".json") else [first]
        return [WeightFile(self._needed(each)) for each in names]

    def _needed(self, filename: str) -> Path:
        if (path := self._source.fetch(filename, needed=True)) is None:
            raise ValueError(f"{self.name} has no {filename}; meshtwin reads safetensors only, never pickles")
        return path

    @cached_property
    def _tensors(self) -> dict[str, WeightFile]:
        return {name: file for file in self._files for name in file.names}

    def _check_unchanged(self) -> None:
        for file in self._files:
            file.check_unchanged()

    def _on_disk(self, site: Site) -> Site:
        if isinstance(site, ExpertSite):
            return site
        for projection in site.projections:
            self.weight(f"{site.path}.{projection}.weight")
        return replace(site, read_weight=lambda projection: self.weight(f"{site.path}.{projection}.weight"))

    def _tie_embedding(self, model: Any) -> None:
        """Where only the head is stored, transformers 4 ties it to an embedding that has no values."""
        if (embedding := model.get_input_embeddings()).weight.is_meta:
            name = next(name for name, each in model.named_parameters() if each is embedding.weight)
            embedding.weight = torch.nn.Parameter(self.weight(name).to(torch.float32, copy=True))
            model.tie_weights()

    def _tied_to(self, name: str) -> list[str]:
        parameter = self.skeleton.get_parameter(name)
        return [other for other, each in self.skeleton.named_parameters(remove_duplicate=False) if each is parameter]

    def _key(self, name: str) -> str | None:
        """Checkpoints differ in what comes before "layers.N.mlp", or before "embed_tokens"."""
        if name in self._tensors:
            return name
        words = name.split(".")
        layer = next((at for at, word in enumerate(words) if word.isdigit()), len(words))
        tail = ".".join(words[min(layer, max(len(words) - 4, 0)) :]).removeprefix("model.")
        similar = [key for key in self._tensors if f".{key}".endswith(f".{tail}")]
        return similar[0] if len(similar) == 1 else None


@contextmanager
def valid_config(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # config validators raise exceptions of their own
        raise ValueError(f"{path} is not a valid {kind} config: {error}") from error


def is_read_by_us(config: Any, quantisation: Any) -> bool:
    """Of quantised checkpoints, only gpt-oss's."""
    experts, method = experts_of(config), quantisation.get("quant_method") if isinstance(quantisation, dict) else None
    return bool(experts and experts.as_gpt_oss and method == "mxfp4")


def rope_settings(config: Any) -> dict[str, Any]:
    return getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}


def _max_positions(config: Any) -> int | None:
    """A config that stretches its rotary embedding may still state the length from before that."""
    stated, rope = getattr(config, "max_position_embeddings", None), rope_settings(config)
    if not stated or rope.get("rope_type", rope.get("type")) not in _STRETCHED_ROPES:
        return stated
    return max(stated, int((rope.get("factor") or 1) * (rope.get("original_max_position_embeddings") or stated)))


def _shard_names(index: Path) -> list[str]:
    fields = read_json(index)
    files = fields.get("weight_map")
    if not (isinstance(files, dict) and files and all(isinstance(each, str) for each in files.values())):
        raise ValueError(f"{index} needs a weight_map from each tensor's name to its file's; download it again")
    if not isinstance(fields.get("metadata"), dict):
        raise ValueError(f'{index} needs a metadata object; download it again, or add "metadata": {{}}')
    return sorted(set(files.values()))


def read_json(path: Path, encoding: str | None = "utf-8") -> dict[str, Any]:
    """Without an `encoding`, the file's first bytes tell it."""
    try:
        return dict(json.loads(path.read_text(encoding=encoding) if encoding else path.read_bytes()))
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
