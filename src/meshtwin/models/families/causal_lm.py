"""An `nn.Transformer` as transformers' `generate` expects a model to be."""

from __future__ import annotations

import copy
import threading
import warnings
from contextlib import ExitStack
from dataclasses import fields
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from transformers import DynamicCache, GenerationMixin, PreTrainedModel, StoppingCriteria, StoppingCriteriaList
from transformers.modeling_outputs import CausalLMOutputWithPast

from meshtwin.models.families.decoder import Decoder
from meshtwin.models.families.past import Past, Token, Users
from meshtwin.models.mesh import mesh_name
from meshtwin.nn.steps import MAX_USERS

# transformers renamed `past_key_values`, and `generate` hands it on only under the name that its release has.
CACHE_KEYWORD = "cache" if any(each.name == "cache" for each in fields(CausalLMOutputWithPast)) else "past_key_values"


class MeshCausalLM(PreTrainedModel, GenerationMixin):
    """Each row of a batch is a user. Logits are float32, and zeros where `attention_mask` hides a token."""

    _is_stateful = True  # so that transformers refuses the ways of decoding that cut a cache short

    def __init__(self, decoder: Decoder, description: str) -> None:
        config = copy.deepcopy(decoder.checkpoint.config)
        config._attn_implementation = "eager"
        super().__init__(config)
        self.generation_config = decoder.checkpoint.read_generation_config() or self.generation_config
        self.name_or_path, self.mesh, self.transformer = decoder.checkpoint.name, decoder.mesh, decoder.transformer
        self.revision, self.cleanup = decoder.checkpoint.revision, ExitStack()
        self._decoder, self._description, self._closed = decoder, description, False
        self._users, self._busy = Users(self.transformer), threading.RLock()
        self.eval()

    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        past_key_values: Past | None = None,
        inputs_embeds: None = None,
        labels: torch.Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        return_dict: bool | None = None,
        cache: Past | None = None,
        cache_position: torch.Tensor | None = None,
        token_type_ids: torch.Tensor | None = None,  # which tokenizers give, and these families ignore
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
    ) -> Any:
        """One new token for each row of the cache is a decode. Anything else prefills the whole sequences."""
        _check_outputs({"output_attentions": output_attentions, "output_hidden_states": output_hidden_states})
        if inputs_embeds is not None:
            raise NotImplementedError("inputs_embeds is not offered; give input_ids")
        given, ids = past_key_values if cache is None else cache, _integers("input_ids", input_ids)
        if isinstance(given, DynamicCache) and not given.get_seq_length():
            # The caller goes on passing this very object, so it becomes one of ours.
            given.__class__, given.__dict__ = Past, vars(Past.empty(len(ids)))
        if given is not None and not (isinstance(given, Past) and len(given.rows) == len(ids)):
            raise ValueError(f"{CACHE_KEYWORD} must be what this model returned for the same batch, empty, or None")
        if type(logits_to_keep) is not int or logits_to_keep < 0:
            raise ValueError(f"logits_to_keep is {logits_to_keep!r}; give a number of last positions, or 0 for all")
        if labels is not None and (logits_to_keep or getattr(labels, "shape", None) != ids.shape):
            raise ValueError("labels must be a tensor like input_ids, and need all logits: leave logits_to_keep at 0")
        with self._busy:
            past = given or Past.empty(len(ids))
            shown = self._shown(attention_mask, past, ids.shape[1])
            may_be_packed = attention_mask is None and given is None and use_cache is False
            numbers = _position_ids(position_ids, cache_position, past, ids, may_be_packed)
            logits = self._advance(past, past.extended(ids, shown, numbers), logits_to_keep)
        outputs: dict[str, Any] = {"logits": logits}
        if labels is not None:
            outputs["loss"] = F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        if use_cache is not False:
            outputs[CACHE_KEYWORD] = past
        result = CausalLMOutputWithPast(**outputs)
        return result.to_tuple() if return_dict is False else result

    def generate(  # type: ignore[override]
        self,
        inputs: torch.Tensor | None = None,
        generation_config: Any = None,
        logits_processor: Any = None,
        stopping_criteria: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """transformers' `generate`. Threads take turns, because they share the cache on the mesh.

        A length that the context cannot hold is refused at once. One from the checkpoint's own generation config
        ends with the context instead.
        """
        prompt = kwargs.get("input_ids") if inputs is None else inputs
        width = 1 if prompt is None else _integers("input_ids", prompt).shape[1]
        stop = _EndOfContext(self.transformer.context, width, kwargs.get("attention_mask"), kwargs.get("position_ids"))
        asked = (kwargs, {} if generation_config is None else generation_config.to_diff_dict())
        counts = [each.get("max_new_tokens") for each in asked]
        counts += [each["max_length"] - width for each in asked if each.get("max_length")]
        stop.check(next(filter(None, counts), 1))
        criteria = StoppingCriteriaList([*(stopping_criteria or ()), stop])
        with self._busy:
            return super().generate(inputs, generation_config, logits_processor, criteria, *args, **kwargs)  # type: ignore[misc]

    def prepare_inputs_for_generation(self, input_ids: torch.Tensor, **kwargs: Any) -> dict[str, Any]:  # type: ignore[override]
        _check_outputs(kwargs)
        options = {name: kwargs.get(name) for name in (CACHE_KEYWORD, "attention_mask", "use_cache")}
        if (mask := options["attention_mask"]) is not None and not mask[:, -1].all():  # its logits would be zeros
            raise ValueError(
                "attention_mask hides a row's last token, which generate would continue; "
                "pad on the left, with the tokenizer's padding_side='left'"
            )
        # transformers 4 leaves it to the model to make the position ids, or to continue the caller's.
        if (numbers := kwargs.get("position_ids")) is None:
            numbers = (torch.ones_like(input_ids) if mask is None else mask.long()).cumsum(1) - 1
        later = numbers[:, -1:] + 1 + torch.arange(max(0, input_ids.shape[1] - numbers.shape[1]))
        seen = 0 if (past := options[CACHE_KEYWORD]) is None else past.get_seq_length()
        fresh = {"input_ids": input_ids[:, seen:], "position_ids": torch.cat([numbers, later], 1)[:, seen:]}
        return {**fresh, "logits_to_keep": 1, **options}

    def close(self) -> None:
        """Free the model's memory on the mesh, and close the mesh if `load_on_mesh` opened it."""
        with self._busy:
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

    def _shown(self, mask: Any, past: Past, columns: int) -> torch.Tensor:
        """The attention mask of the earlier tokens and the new ones, if the mesh can follow it."""
        seen = past.get_seq_length()
        shape = [len(past.rows), seen + columns]
        if mask is None:
            mask = torch.ones(shape, dtype=torch.bool)
        if not isinstance(mask, torch.Tensor):
            raise ValueError(f"attention_mask is a {type(mask).__name__}; give a tensor, [batch, tokens]")
        if list(mask.shape) != shape:
            raise ValueError(f"attention_mask is {list(mask.shape)}; it must be {shape}, with any earlier tokens")
        shown = mask.to("cpu", torch.bool, copy=True)
        if (shown[:, :seen] & ~past.shown).any():
            raise ValueError(
                "an earlier attention_mask hid tokens, such as padding, which the cache therefore lacks; "
                "give a mask that still hides them"
            )
        window = min(filter(None, self._decoder.architecture.windows), default=shape[1])
        for row in shown if window < shape[1] else ():
            at = row.nonzero()
            if len(at) and at[-1] - at[0] >= max(window, len(at)):
                raise NotImplementedError(
                    f"attention_mask has holes in a row that is longer than the sliding window of {window}, which "
                    "on the mesh counts only shown tokens; remove the hidden ones, and give position_ids"
                )
        return shown

    def _advance(self, past: Past, after: Past, logits_to_keep: int) -> torch.Tensor:
        """The logits of what `after` adds. Only if that succeeds does `past` become it."""
        fresh = after.shown[:, past.get_seq_length() :]
        self._make_room(past, after)
        if fresh.shape[1] == 1 and all(past.rows) and fresh.all():
            logits = self._users.add(past.rows, after.rows)[:, None]
        else:
            wanted = fresh[:, -logits_to_keep:]
            logits = torch.zeros(*wanted.shape, self.config.vocab_size, dtype=torch.float32)
            for user, (steps, places) in enumerate(zip(after.rows, wanted, strict=True)):
                if count := int(places.sum()):
                    logits[user, places] = self._users.read(user, steps, count)
        vars(past).update(vars(after))
        return logits

    def _make_room(self, past: Past, after: Past) -> None:
        users, context, remedy = len(after.rows), self.transformer.context, "give load_on_mesh a larger context"
        if self._closed:
            raise ValueError(f"{self.name_or_path} has been closed; call load_on_mesh again")
        if (length := int(after.shown.sum(1).max())) > context:
            raise ValueError(f"a sequence has {length} tokens, and the cache holds {context}; {remedy}")
        for old, new in zip(past.rows, after.rows, strict=True):
            for step in new[len(old) :]:
                if isinstance(step, Token) and not 0 <= step.position_id < context:
                    raise ValueError(
                        f"a token has the position id {step.position_id}, and the context has 0 to {context - 1}; "
                        f"give other position_ids, or {remedy}"
                    )
        if users > MAX_USERS:
            raise ValueError(f"the batch has {users} rows, counting beams; a mesh decodes at most {MAX_USERS}")
        if users != self.transformer.users:
            self._decoder.check_fit(users, held=sum(self._decoder.dram_bytes(self.transformer.users)))
            self.transformer.setup_caches(users)


class _EndOfContext(StoppingCriteria):
    """Stops `generate` at the last token that the context allows. That one is never read, and so needs no room."""

    def __init__(self, context: int, width: int, mask: Any, position_ids: Any) -> None:
        taken = int(mask.bool().sum(-1).max()) if isinstance(mask, torch.Tensor) and mask.numel() else width
        if position_ids is not None:
            taken = max(taken, int(_integers("position_ids", position_ids).max()) + 1)
        self._context, self._width, self._taken, self._room = context, width, taken, context - taken + 1
        self._was_asked_for = False

    def check(self, new_tokens: int) -> None:
        if new_tokens > self._room:
            raise ValueError(
                f"a prompt of {self._taken} tokens and {new_tokens} new ones exceed the context of {self._context}; "
                "give a smaller max_new_tokens, or give load_on_mesh a larger context"
            )
        self._was_asked_for = new_tokens == self._room

    def __call__(self, input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> Any:
        full = input_ids.shape[1] - self._width >= self._room
        if full and not self._was_asked_for:
            message = f"generate stopped at the end of the context, {self._context}; give load_on_mesh a larger one"
            warnings.warn(message, stacklevel=2)
        return torch.full((len(input_ids),), full)


def _check_outputs(options: dict[str, Any]) -> None:
    for name in ("output_attentions", "output_hidden_states"):
        if options.get(name):
            raise NotImplementedError(f"{name} is not offered; model.transformer.observe shows each part's output")


def _integers(name: str, value: Any) -> torch.Tensor:
    if not isinstance(value, torch.Tensor) or value.ndim != 2 or value.is_floating_point() or not value.numel():
        raise ValueError(f"{name} must be a tensor of integers, [batch, tokens], with at least one of each")
    return value.cpu()


def _position_ids(
    given: Any, cache_position: Any, past: Past, ids: torch.Tensor, may_be_packed: bool
) -> torch.Tensor | None:
    seen, (batch, columns) = past.get_seq_length(), ids.shape
    if cache_position is not None and torch.as_tensor(cache_position).tolist() != list(range(seen, seen + columns)):
        raise NotImplementedError(f"cache_position must go on from the cache's {seen} tokens; leave it out")
    if given is None:
        return None
    if list((numbers := _integers("position_ids", given)).shape) not in ([batch, columns], [1, columns]):
        raise ValueError(f"position_ids is {list(numbers.shape)}; it must be {[batch, columns]}, as input_ids is")
    if may_be_packed and (numbers.diff() != 1).any():
        raise NotImplementedError(
            "with no mask and no cache, position_ids that jump mean packed sequences; give each a row of its own"
        )
    return numbers.expand(batch, columns)
