"""All that differs between decode and prefill: the shape of the rows, the blocking, and where tensors live."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from meshtwin.nn.chip import TILE
from meshtwin.nn.layer import count_rows, flatten_rows
from meshtwin.nn.lazy_weight import round_up
from meshtwin.nn.target import ttnn


class PassChoices(NamedTuple):
    """The choices for one pass. A memory config of None leaves the tensor where it is."""

    up_program: Any
    down_program: Any
    product_memory: ttnn.MemoryConfig
    gate_memory: ttnn.MemoryConfig | None = None
    hidden_memory: ttnn.MemoryConfig | None = None
    down_memory: ttnn.MemoryConfig | None = None
    out_memory: ttnn.MemoryConfig | None = None


def input_memory(config: Any, mode: str) -> ttnn.MemoryConfig:
    if mode not in ("decode", "prefill"):
        raise ValueError(f"mode is {mode!r}; it must be 'decode' or 'prefill'")
    return config.decode_input_memcfg if mode == "decode" else config.prefill_input_memcfg


def prepare(config: Any, mode: str, x: ttnn.Tensor) -> tuple[ttnn.Tensor, PassChoices]:
    """The input in the shape that the matmuls will see, and the choices for it."""
    return _decode(config, x) if mode == "decode" else _prefill(config, x)


def _decode(config: Any, x: ttnn.Tensor) -> tuple[ttnn.Tensor, PassChoices]:
    rows = count_rows(x.shape)
    if rows > config.max_batch_size:
        raise ValueError(
            f"decode takes up to max_batch_size={config.max_batch_size} rows, but x has {rows}; "
            "raise max_batch_size, or use prefill"
        )
    return flatten_rows(x), PassChoices(
        up_program=config.decode_w1_w3_prg_config,
        down_program=config.decode_w2_prg_config,
        product_memory=config.decode_product_memcfg or ttnn.L1_WIDTH_SHARDED_MEMORY_CONFIG,
        gate_memory=config.ff1_out_reduce_scatter_memcfg,
        hidden_memory=config.decode_product_memcfg or ttnn.L1_MEMORY_CONFIG,
        down_memory=config.ff2_out_reduce_scatter_memcfg,
        out_memory=config.sharded_attn_input_memcfg or config.ff2_out_reduce_scatter_memcfg,
    )


def _prefill(config: Any, x: ttnn.Tensor) -> tuple[ttnn.Tensor, PassChoices]:
    if len(x.shape) != 4 or x.shape[-2] >= config.prefill_len_cutoff:
        x = flatten_rows(x)
    length = x.shape[-2]
    if length > config.prefill_len_cutoff:
        x = _fold(x, config.prefill_len_cutoff)
        length = count_rows(x.shape)
    up, down = config.prefill_w1_w3_prg_config, config.prefill_w2_prg_config
    return x, PassChoices(up and up(length), down and down(length), ttnn.DRAM_MEMORY_CONFIG)


def _fold(x: ttnn.Tensor, cutoff: int) -> ttnn.Tensor:
    """A long sequence as a batch of equal pieces of at most `cutoff` rows, whose blocks fit in L1."""
    length, width = x.shape[-2], x.shape[-1]
    pieces = math.ceil(length / cutoff)
    piece = min(cutoff, round_up(math.ceil(length / pieces), TILE))
    if pieces * piece > length:
        x = ttnn.pad(x, [(0, 0), (0, 0), (0, pieces * piece - length), (0, 0)], 0.0)
    return ttnn.reshape(x, [1, pieces, piece, width])


def unfold(x: ttnn.Tensor, rows: int) -> ttnn.Tensor:
    """One sequence again, without the rows that folding added."""
    x = flatten_rows(x)
    return x if x.shape[-2] == rows else ttnn.slice(x, [0, 0, 0, 0], [1, 1, rows, x.shape[-1]])


def move(tensor: ttnn.Tensor, memory_config: ttnn.MemoryConfig | None) -> ttnn.Tensor:
    return tensor if memory_config is None else ttnn.to_memory_config(tensor, memory_config)
