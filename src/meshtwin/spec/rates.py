"""How fast a chip works: the constants of docs/spec/time.md. They were fitted together, so none alone is a fact."""

from __future__ import annotations

from typing import NamedTuple


class Rates(NamedTuple):
    """The names are those of the page, and the defaults hold for both chips."""

    hertz: float
    # Bytes a cycle.
    bank: float
    bank_a: float
    bank_local: float
    bank_write: float
    noc: float
    noc_write: float
    port: float
    mcast: float
    unpack: float
    pack: float
    link: float
    link_sum: float
    # Bytes.
    page_min: float
    # Cycles.
    issue: float
    dram_wait: float
    l1_wait: float
    start: float
    wide_step: float
    packet: float
    ccl_start: float
    hop: float
    norm_sync: float
    score_tile: float
    start_move: float = 500
    sync: float = 170
    sync_core: float = 6.6
    product: float = 4.9
    subblock: float = 37
    copy_tile: float = 120
    fpu_tile: float = 81
    broadcast: float = 1700
    row: float = 88
    element: float = 1.2
    retile: float = 2300
    heads_tile: float = 110
    cache_tile: float = 340
    rope_tile: float = 1100
    rope_start: float = 9100
    norm_tile: float = 350
    norm_row: float = 3100
    softmax_tile: float = 55
    score_depth: float = 190
    score_step: float = 2200
    decode_start: float = 16000
    decode_tile: float = 29
    slow_function: float = 1600
    quick_function: float = 150


WORMHOLE_RATES = Rates(
    hertz=1.0e9,
    bank=21,
    bank_a=14,
    bank_local=21,
    bank_write=14,
    noc=610,
    noc_write=240,
    port=30,
    mcast=19,
    unpack=47,
    pack=29,
    link=10,
    link_sum=9.4,
    page_min=870,
    issue=55,
    dram_wait=430,
    l1_wait=330,
    start=1000,
    wide_step=13,
    packet=260,
    ccl_start=23000,
    hop=1800,
    norm_sync=9400,
    score_tile=18,
)
BLACKHOLE_RATES = Rates(
    hertz=1.35e9,
    bank=40,
    bank_a=19,
    bank_local=43,
    bank_write=24,
    noc=2200,
    noc_write=950,
    port=37,
    mcast=33,
    unpack=110,
    pack=38,
    link=32,
    link_sum=12,
    page_min=1200,
    issue=46,
    dram_wait=490,
    l1_wait=540,
    start=670,
    wide_step=4.1,
    packet=38,
    ccl_start=17000,
    hop=600,
    norm_sync=5000,
    score_tile=140,
)
