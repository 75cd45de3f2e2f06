"""Every fact that another chip would change. Rules, plans and programs read these, and never ask which chip it is."""

from __future__ import annotations

from dataclasses import dataclass

from meshtwin.spec.enums import Arch, MathFidelity


@dataclass(frozen=True, eq=False)
class Chip:
    arch: Arch
    l1_size: int  # bytes per core
    l1_reserved: int  # at the bottom; circular buffers start here, and tensors stack down from the top
    l1_alignment: int  # of a page
    dram_banks: int
    dram_reserved: int  # at the bottom of each bank; tensors stack up from here
    dram_bank_size: int  # usable bytes
    dram_alignment: int  # of a page
    allocation_alignment: int  # of addresses, in both memories
    semaphore_bytes: int
    sub_devices: int  # the most that one manager may have
    register_size: int  # the 16-bit tiles that a kernel can have in the destination register at once
    accurate_fidelity: MathFidelity  # the default of reductions, of softmax and of a matmul of float32
    tables: str  # the file of functions that were measured on every bfloat16

    @property
    def name(self) -> str:
        return self.arch.name.lower()

    @property
    def l1_usable(self) -> int:
        return self.l1_size - self.l1_reserved

    def register_tiles(self, wide: bool, full_sync: bool = False) -> int:
        """With `dst_full_sync_en` a kernel also has the half of the register that the packer would be emptying."""
        return self.register_size * (2 if full_sync else 1) // (2 if wide else 1)


WORMHOLE = Chip(
    arch=Arch.WORMHOLE_B0,
    l1_size=1_499_136,
    l1_reserved=105_824,
    l1_alignment=16,
    dram_banks=12,
    dram_reserved=1_048_640,
    dram_bank_size=1_072_693_184,
    dram_alignment=32,
    allocation_alignment=32,
    semaphore_bytes=32,
    sub_devices=8,
    register_size=8,
    accurate_fidelity=MathFidelity.HiFi3,
    tables="wormhole.npz",
)
CHIPS = {WORMHOLE.arch: WORMHOLE}
