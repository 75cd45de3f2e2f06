"""An `nn.Transformer` as transformers' `generate` expects a model to be."""

from __future__ import annotations

import copy
from contextlib import ExitStack
from dataclasses import dataclass, fields
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from transformers import GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from meshtwin.models.families.decoder import Decoder
from meshtwin.models.mesh import mesh_name
from meshtwin.nn.steps import MAX_USERS

# transformers renamed `past_key_values`, and `generate` hands it on only under the name that its release has.
CACHE_KEYWORD = "cache" if any(each.name == "cache" for each in fields(CausalLMOutputWithPast)) else "past_key_values"


@dataclass
class Past:
    """Stands for transformers' cache. Keys and values stay on the mesh, and these tokens can make them again."""

    rows: list[list[int]]  # without padding
    columns: int  # with it
    is_compileable = False

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.columns

    def reorder_cache(self, beams: torch.Tensor) -> None:
        self.rows = [self.rows[beam] for beam in beams.tolist()]


class MeshCausalLM(PreTrainedModel, GenerationMixin):
    """Each row of a batch is a user. Logits are float32, and zeros where `attention_mask` hides a token."""

    _is_stateful = True  # so that transformers refuses the ways of decoding that cut a cache short

    def __init__(self, decoder: Decoder, description: str) -> None:
        config = copy.deepcopy(decoder.checkpoint.config)
        config._attn_implementation = "eager"
        super().__init__(config)
        self.generation_config = decoder.checkpoint.read_generation_config() or self.generation_config
        self.generation_config._from_model_config = False  # or transformers 4 would look for a hash that it lacks
        self.name_or_path, self.mesh, self.transformer = decoder.checkpoint.name, decoder.mesh, decoder.transformer
        self.cleanup = ExitStack()
        self._decoder, self._description, self._closed = decoder, description, False
        self.eval()

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        past_key_values: Past | None = None,
        labels: torch.Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        return_dict: bool | None = None,
        cache: Past | None = None,
    ) -> Any:
        """One new token for each row of the cache is a decode. Anything else prefills the whole sequences."""
        past_key_values = past_key_values if cache is None else cache
        shown = self._check(input_ids, attention_mask, past_key_values, logits_to_keep)
        if labels is not None and (logits_to_keep or getattr(labels, "shape", None) != input_ids.shape):
            raise ValueError("labels must be a tensor like input_ids, and need all logits: leave logits_to_keep at 0")
        (users, columns), past = input_ids.shape, past_key_values or Past([[]] * len(input_ids), 0)
        fresh = [tokens[mask].tolist() for tokens, mask in zip(input_ids.cpu(), shown, strict=True)]
        rows = [before + new for before, new in zip(past.rows, fresh, strict=True)]
        self._make_room(users, max(map(len, rows)))
        if columns == 1 and all(past.rows) and all(fresh):
            logits = self._add_tokens(rows)
        else:
            logits = self._read_prompts(rows, shown[:, -logits_to_keep:])
        outputs: dict[str, Any] = {"logits": logits}
        if labels is not None:
            outputs["loss"] = F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        if use_cache is not False:
            outputs[CACHE_KEYWORD] = Past(rows, past.columns + columns)
        result = CausalLMOutputWithPast(**outputs)
        return result.to_tuple() if return_dict is False else result

    def prepare_inputs_for_generation(self, input_ids: torch.Tensor, **kwargs: Any) -> dict[str, Any]:  # type: ignore[override]
        for name in ("output_attentions", "output_hidden_states"):
            if kwargs.get(name):
                raise NotImplementedError(f"{name} is not offered; model.transformer.observe shows each part's output")
        if kwargs.get("position_ids") is not None:
            raise NotImplementedError("position_ids is not offered; each row's shown tokens are numbered from 0")
        options = {name: kwargs.get(name) for name in (CACHE_KEYWORD, "attention_mask", "use_cache")}
        if (mask := options["attention_mask"]) is not None and not mask[:, -1].all():  # its logits would be zeros
            raise ValueError(
                "attention_mask hides a row's last token, which generate would continue; "
                "pad on the left, with the tokenizer's padding_side='left'"
            )
        seen = 0 if (past := options[CACHE_KEYWORD]) is None else past.get_seq_length()
        return {"input_ids": input_ids[:, seen:], "logits_to_keep": 1, **options}

    def close(self) -> None:
        """Free the model's memory on the mesh, and close the mesh if `load_on_mesh` opened it."""
        self._closed = True
        self.cleanup.close()

    def __enter__(self) -> MeshCausalLM:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{self.name_or_path} on mesh {mesh_name(self.mesh)}, {self._description}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self.name_or_path} is on a mesh, so it cannot be copied or pickled; load it again")

    def save_pretrained(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("the weights are on the mesh, rounded, and cannot be saved; keep the checkpoint")

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def _check(self, ids: Any, mask: torch.Tensor | None, past: Any, logits_to_keep: Any) -> torch.Tensor:
        """Returns which of the new tokens count."""
        if self._closed:
            raise ValueError(f"{self.name_or_path} has been closed; call load_on_mesh again")
        if not isinstance(ids, torch.Tensor) or ids.ndim != 2 or ids.is_floating_point() or not ids.numel():
            raise ValueError("input_ids must be a tensor of integers, [batch, tokens], with at least one of each")
        if past is not None and not (isinstance(past, Past) and len(past.rows) == len(ids)):
            raise ValueError(f"{CACHE_KEYWORD} must be what this model returned for the same batch, or None")
        if type(logits_to_keep) is not int or logits_to_keep < 0:
            raise ValueError(f"logits_to_keep is {logits_to_keep!r}; give a number of last positions, or 0 for all")
        if mask is None:
            return torch.ones(ids.shape, dtype=torch.bool)
        if not isinstance(mask, torch.Tensor):
            raise ValueError(f"attention_mask is a {type(mask).__name__}; give a tensor, [batch, tokens]")
        if list(mask.shape) != (shape := [len(ids), ids.shape[1] + (past.columns if past else 0)]):
            raise ValueError(f"attention_mask is {list(mask.shape)}; it must be {shape}, with any earlier tokens")
        return mask[:, -ids.shape[1] :].cpu().bool()

    def _make_room(self, users: int, length: int) -> None:
        if length > self.transformer.context:
            raise ValueError(
                f"a sequence has {length} tokens, and the cache holds {self.transformer.context}; "
                "give load_on_mesh a larger context"
            )
        if users > MAX_USERS:
            raise ValueError(f"the batch has {users} rows, counting beams; a mesh decodes at most {MAX_USERS}")
        if users != self.transformer.users:
            self._decoder.check_fit(users, held=sum(self._decoder.dram_bytes(self.transformer.users)))
            self.transformer.setup_caches(users)

    def _read_prompts(self, rows: list[list[int]], wanted: torch.Tensor) -> torch.Tensor:
        logits = torch.zeros(*wanted.shape, self.config.vocab_size)
        for user, (tokens, places) in enumerate(zip(rows, wanted, strict=True)):
            if count := int(places.sum()):
                logits[user, places] = self.transformer.prefill(tokens, user=user, all_positions=count > 1)[-count:]
        return logits

    def _add_tokens(self, rows: list[list[int]]) -> torch.Tensor:
        for user, tokens in enumerate(rows):
            if self.transformer.sequences[user] != tokens[:-1]:  # another call came between, or beams changed places
                self.transformer.prefill(tokens[:-1], user=user)
        return self.transformer.decode([each[-1] for each in rows], [len(each) - 1 for each in rows])[:, None]
