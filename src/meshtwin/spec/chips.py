"""Every fact that another chip would change. Rules, plans and programs read these, and never ask which chip it is.

See docs/spec/blackhole.md.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum
from functools import cache

from meshtwin.spec.enums import Arch, MathFidelity
from meshtwin.spec.rates import BLACKHOLE_RATES, WORMHOLE_RATES, Rates


class Topic(Enum):
    """What Wormhole's recordings fix, and another chip's may leave open."""

    MESHES = "more than one chip"
    SHARDS_IN_DRAM = "weights that are sharded in DRAM"
    OTHER_MATMULS = "transpose_a, or whole matrices on each core"
    FUSED_ACTIVATIONS = "a fused activation"
    UNALIGNED_ROWS = "row-major pages that are sharded, or that DRAM's alignment pads"
    STREAMED_LAYER_NORM = "streamed rows"
    SHARDED_LAYER_NORM = "a sharded input"
    FLOAT32_STATISTICS = "float32 rows that are split over chips"
    FP32_DEST_CACHE_UPDATES = "a bfloat8_b cache with fp32_dest_acc_en"
    FUNCTIONS = "a function that no table holds"
    VARIANCES = "a variance"
    TIES = "the order of equal values"
    OTHER_SOFTMAXES = "a sharded program_config, another dim than the last, or more than 4 dims"
    EXPERTS = "attention sinks, latent attention and the sums over experts"
    PACKED_SEQUENCES = "cu_window_seqlens"
    RING_ATTENTION = "attention that is joint, or distributed over a ring"
    WINDOWS = "a sliding window, or groups of channels"
    PREFILL_BUFFERS = "circular buffers that nearly fill L1, which TTNN may refuse"


@dataclass(frozen=True, eq=False)
class Chip:
    arch: Arch
    l1_size: int  # bytes per core
    l1_reserved: int  # at the bottom; circular buffers start here, and tensors stack down from the top
    most_worker_l1: int  # that `worker_l1_size` may ask for
    l1_alignment: int  # of a page
    worker_columns: tuple[int, ...]  # where the logical columns of cores lie on the network
    first_worker_row: int
    dram_banks: int
    dram_reserved: int  # at the bottom of each bank; tensors stack up from here
    dram_bank_size: int  # usable bytes
    dram_alignment: int  # of a page
    allocation_alignment: int  # of addresses, in both memories
    semaphore_bytes: int
    sub_devices: int  # the most that one manager may have
    register_size: int  # the 16-bit tiles that a kernel can have in the destination register at once
    accurate_fidelity: MathFidelity  # the default of reductions, of softmax and of a matmul of float32
    tables: tuple[str, ...]  # files of functions that were measured on every bfloat16; the first to have one counts
    accumulator_bug: (
        bool  # in the matrix unit's 32-bit register, a sum of minus one last place comes out 2^27 times too large
    )
    revised_mad: bool  # the vector unit's multiply-add drops no bit of a sum, signs its zeros and has one NaN
    reciprocal_instruction: bool  # or else a reciprocal starts from a polynomial
    ends_column_sums_in_pairs: bool  # the vector unit's last four sums down a column; or else in turn
    fp32_dest_cache_updates_round_once: bool  # into bfloat8_b, as typecast does
    norms_take_whole_columns: bool  # width shards in COL_MAJOR order, on a grid as high as the chip's
    soft_caps: bool  # whether TTNN has a kernel of softcap for it
    unrecorded: frozenset[Topic]  # these run by Wormhole's rule, as guesses
    rates: Rates

    @property
    def name(self) -> str:
        return self.arch.name.lower()

    @property
    def l1_usable(self) -> int:
        return self.l1_size - self.l1_reserved

    def register_tiles(self, fp32_dest: bool, full_sync: bool = False) -> int:
        """With `dst_full_sync_en` a kernel also has the half of the register that the packer would be emptying."""
        return self.register_size * (2 if full_sync else 1) // (2 if fp32_dest else 1)

    def guesses(self, topic: Topic) -> list[str]:
        """What a call that touches on this topic has to admit."""
        return [f"{topic.value}, on {self.name.title()}"] if topic in self.unrecorded else []


WORMHOLE = Chip(
    arch=Arch.WORMHOLE_B0,
    l1_size=1_499_136,
    l1_reserved=105_824,
    most_worker_l1=1_463_968,
    l1_alignment=16,
    worker_columns=(*range(18, 26),),
    first_worker_row=18,
    dram_banks=12,
    dram_reserved=1_048_640,
    dram_bank_size=1_072_693_184,
    dram_alignment=32,
    allocation_alignment=32,
    semaphore_bytes=32,
    sub_devices=8,
    register_size=8,
    accurate_fidelity=MathFidelity.HiFi3,
    tables=("wormhole.npz",),
    accumulator_bug=True,
    revised_mad=False,
    reciprocal_instruction=False,
    ends_column_sums_in_pairs=True,
    fp32_dest_cache_updates_round_once=False,
    norms_take_whole_columns=True,
    soft_caps=False,
    unrecorded=frozenset(),
    rates=WORMHOLE_RATES,
)
BLACKHOLE = Chip(
    arch=Arch.BLACKHOLE,
    l1_size=1_572_864,
    l1_reserved=111_744,
    most_worker_l1=1_531_776,
    l1_alignment=16,
    worker_columns=(*range(1, 8), *range(10, 17)),
    first_worker_row=2,
    dram_banks=8,
    dram_reserved=1_048_704,
    dram_bank_size=4_277_141_376,
    dram_alignment=64,
    allocation_alignment=64,
    semaphore_bytes=64,
    sub_devices=8,
    register_size=8,
    accurate_fidelity=MathFidelity.HiFi4,
    tables=("blackhole.npz", "wormhole.npz"),
    accumulator_bug=False,
    revised_mad=True,
    reciprocal_instruction=True,
    ends_column_sums_in_pairs=False,
    fp32_dest_cache_updates_round_once=True,
    norms_take_whole_columns=False,
    soft_caps=True,
    unrecorded=frozenset(Topic),
    rates=BLACKHOLE_RATES,
)
CHIPS = {each.arch: each for each in (WORMHOLE, BLACKHOLE)}


@cache
def with_worker_l1(chip: Chip, size: int) -> Chip:
    """The start of usable L1 moves, and its top stays."""
    return replace(chip, l1_reserved=chip.l1_size - size // chip.allocation_alignment * chip.allocation_alignment)
