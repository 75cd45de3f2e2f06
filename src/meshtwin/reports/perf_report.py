"""Estimates in the files of Tenstorrent's profiler: section 9 of docs/spec/time.md."""

from __future__ import annotations

import csv
import math
import os
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

from meshtwin.ops.data_movement.rules import costs as movement
from meshtwin.ops.eltwise import costs as eltwise
from meshtwin.ops.matmul.rules.costs import MatmulCost
from meshtwin.ops.matmul.rules.kinds import config_of
from meshtwin.rules.costs import Work
from meshtwin.runtime.files import replacing
from meshtwin.spec import Layout, TensorSpec
from meshtwin.spec.chips import WORMHOLE

# Its name keeps it apart from the files of a real profiler, which end in a date.
OPS_FILE, DEVICE_FILE = "ops_perf_results_meshtwin_estimate.csv", "profile_log_device.csv"
_DEVICE_COLUMNS = (
    "PCIe slot, core_x, core_y, RISC processor type, timer_id, time[cycles since reset], data, run host ID, trace id, "
    "trace id counter, zone name, type, source line, source file, meta data"
)
_TENSORS = "INPUT_0", "INPUT_1", "OUTPUT_0"
_OF_A_TENSOR = *(f"{dim}_PAD[LOGICAL]" for dim in "WZYX"), "LAYOUT", "DATATYPE", "MEMORY"
_COLUMNS = (
    *("OP CODE", "OP TYPE", "DEVICE ARCH", "AVAILABLE WORKER CORE COUNT", "MATH FIDELITY", "ATTRIBUTES"),
    *(f"{tensor}_{each}" for tensor in _TENSORS for each in _OF_A_TENSOR),
    *("CORE COUNT", "DEVICE KERNEL DURATION [ns]", "OP TO OP LATENCY [ns]", "HOST START TS"),
    *("GLOBAL CALL COUNT", "DEVICE ID"),
)
# By a part of the op's name; the first that is found counts.
_CODES = {
    "all_gather_matmul": "AllGatherMatmulAsync",
    "all_gather_minimal": "AllGatherMinimalMatmulAsync",
    "pre_all_gather": "LayerNormPreAllGather",
    "post_all_gather": "LayerNormPostAllGather",
    "linear": "Matmul",
    "rms_norm": "LayerNorm",
    "attention_decode": "SdpaDecode",
    "all_gather": "AllGatherAsync",
    "reduce_scatter": "ReduceScatterMinimalAsync",
    "all_reduce": "AllReduceAsync",
    "nlp_create_qkv_heads_decode": "NLPCreateQKVHeadsDecode",
    "nlp_create_qkv_heads": "NlpCreateHeads",
    "nlp_concat_heads_decode": "NLPConcatHeadsDecode",
    "nlp_concat_heads": "NLPConcatHeads",
    "softmax": "Softmax",
    "embedding_llama": "RotaryEmbeddingLlama",
}
_EXACT_CODES = dict.fromkeys(("sum", "mean", "max", "min"), "Reduce") | {"embedding": "Embeddings"}
_EXACT_CODES |= {"typecast": "Typecast", "reshape": "ReshapeView"}


class Row(NamedTuple):
    work: Work
    seconds: float | None
    gap: float
    cores: int
    devices: Sequence[int]


def check_folder(folder: str | os.PathLike[str]) -> None:
    """Refuse to overwrite what a real profiler has measured."""
    log = Path(os.path.expanduser(folder), DEVICE_FILE)
    if log.exists() and not log.with_name(OPS_FILE).exists():
        raise ValueError(f"{str(log)!r} is not one of meshtwin's, and would be overwritten; name another folder")


def write(folder: str | os.PathLike[str], rows: Sequence[Row]) -> None:
    """An op without a cost rule has an empty cell for its time."""
    check_folder(folder)
    chip, cores = (rows[0].work.machine.chip, rows[0].work.machine.cores) if rows else (WORMHOLE, 64)
    with replacing(Path(folder, OPS_FILE)) as draft, open(draft, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(_lines(rows))
    with replacing(Path(folder, DEVICE_FILE)) as draft:
        first = f"ARCH: {chip.name}, CHIP_FREQ[MHz]: {chip.rates.hertz / 1e6:.0f}, Max Compute Cores: {cores}"
        draft.write_text(f"{first}\n{_DEVICE_COLUMNS}\n", encoding="utf-8")


def _lines(rows: Sequence[Row]) -> Iterator[Sequence[object]]:
    yield _COLUMNS
    clock = count = 0
    for work, seconds, gap, cores, devices in rows:
        duration, wait = None if seconds is None else round(1e9 * seconds), round(1e9 * gap)
        clock += wait
        for device in devices:
            count += 1
            yield *_described(work), cores, duration, wait, clock, count, device
        clock += duration or 0


@lru_cache(maxsize=4096)
def _described(work: Work) -> tuple[object, ...]:
    machine, (a, b, *_) = work.machine, (*work.reads, None)
    facts = _code(work), "tt_dnn_device", machine.chip.name, machine.cores, work.fidelity and work.fidelity.name
    return (
        *facts,
        _attributes(work),
        *_tensor(a),
        *_tensor(b),
        *_tensor(work.results[-1] if "matmul" in work.op else work.results[0]),
    )


def _code(work: Work) -> str:
    op, rule = work.op, work.rule.func if isinstance(work.rule, partial) else work.rule
    if op.endswith("dot_product_attention"):
        return "SDPAOperation"
    name = _EXACT_CODES.get(op)
    if name is None and rule in (eltwise.unary, eltwise.binary):
        name = "Unary" if rule is eltwise.unary else "BinaryNg"
    elif rule is movement.to_other_layout:
        name = "Tilize" if work.results[0].layout is Layout.TILE else "Untilize"
    elif rule is movement.to_other_memory:
        sharded = work.reads[0].memory_config.is_sharded() + 2 * work.results[0].memory_config.is_sharded()
        name = ("Copy", "ShardedToInterleaved", "InterleavedToSharded", "Reshard")[sharded]
    name = name or next((code for part, code in _CODES.items() if part in op), op.title().replace("_", ""))
    return f"{name}DeviceOperation"


def _attributes(work: Work) -> str:
    if not isinstance(work.rule, MatmulCost) or (config := config_of(work.rule.plan.blocking)) is None:
        return "{}"
    numbers = ";".join(f"{name}={int(value)}" for name, value in vars(config).items() if isinstance(value, int))
    return f"{{'program_config': '{type(config).__name__}({numbers})'}}"


def _tensor(spec: TensorSpec | None) -> Sequence[str]:
    if spec is None:
        return [""] * len(_OF_A_TENSOR)
    padded, logical, memory = _four(spec.padded_shape), _four(spec.shape), spec.memory_config
    sizes = [f"{whole}[{own}]" for whole, own in zip(padded, logical, strict=True)]
    return *sizes, spec.layout.name, spec.dtype.name, f"DEV_0_{memory.buffer_type.name}_{memory.memory_layout.name}"


def _four(shape: Sequence[int]) -> tuple[int, ...]:
    *leading, z, y, x = 1, 1, 1, *shape
    return math.prod(leading), z, y, x
