"""What prefill and decode have in common."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from meshtwin.rules.memory import room_for_buffers
from meshtwin.spec import TILE_SIZE, BufferType, DataType, Layout, Machine, Refusal, SDPAProgramConfig, TensorSpec
from meshtwin.spec.cores import core_coord

DTYPES = (DataType.BFLOAT16, DataType.BFLOAT8_B, DataType.BFLOAT4_B)


def check_operands(
    q: TensorSpec, k: TensorSpec, v: TensorSpec, mask: TensorSpec | None, heads: int, latent_width: int | None
) -> None:
    named = {"input_tensor_q": q, "input_tensor_k": k, "input_tensor_v": v, "attn_mask": mask}
    for name, x in named.items():
        if x is not None and (
            len(x.shape) != 4 or 0 in x.shape or x.dtype not in DTYPES or x.layout is not Layout.TILE
        ):
            raise Refusal(
                f"{name} is {x}; attention takes tiles of bfloat16, bfloat8_b or bfloat4_b, in 4 dims, none empty"
            )
    if latent_width is not None and not 0 < latent_width <= q.shape[-1]:
        raise Refusal(f"head_dim_v is {latent_width}; make it from 1 to the width of Q, which is {q.shape[-1]}")
    widths = k.shape[-1], latent_width
    if k.shape[:-1] != v.shape[:-1] or q.shape[-1] != k.shape[-1] or v.shape[-1] not in widths:
        raise Refusal(
            f"input_tensor_q is {list(q.shape)}, input_tensor_k {list(k.shape)} and input_tensor_v {list(v.shape)}; "
            + ("give V the shape of K, but for its width" if latent_width else "give K and V one shape")
            + ", and Q the last dim of K"
        )
    if heads % k.shape[1]:
        raise Refusal(
            f"input_tensor_q has {heads} heads and input_tensor_k {k.shape[1]}; make the first a multiple of the second"
        )


def check_sink(sink: TensorSpec, dtypes: Sequence[DataType], has_its_shape: bool, shape: str) -> None:
    if sink.layout is not Layout.TILE or sink.dtype not in dtypes or not has_its_shape:
        names = " or ".join(each.name.lower() for each in dtypes)
        raise Refusal(f"attention_sink is {sink}; make it {shape}, in tiles of {names}")
    if sink.memory_config.buffer_type is not BufferType.DRAM:
        raise Refusal(f"attention_sink is in {sink.memory_config}; move it to DRAM")


def check_mask_alone(mask: TensorSpec | None, causal: bool) -> None:
    if mask is not None and causal:
        raise Refusal("attn_mask is given while is_causal is true; pass is_causal=False, or leave the mask out")


def cores_of(config: SDPAProgramConfig | None, machine: Machine) -> int:
    if config is None:
        return machine.cores
    x, y = core_coord("the grid", config.compute_with_storage_grid_size)._xy
    if not 0 < x * y <= machine.cores:
        raise Refusal(
            f"compute_with_storage_grid_size is {x}x{y}, but a {machine.name} has {machine.cores} cores; "
            f"use at most {machine.grid.x}x{machine.grid.y}"
        )
    return x * y


def check_indices(name: str, x: TensorSpec, rank: int | None = None) -> None:
    if (
        x.dtype is not DataType.INT32
        or x.layout is not Layout.ROW_MAJOR
        or 0 in x.shape
        or rank not in (None, len(x.shape))
    ):
        dims = f", in {rank} dims" if rank else ""
        raise Refusal(f"{name} is {x}; make it int32 in ROW_MAJOR_LAYOUT{dims}")


def paged_keys(k: TensorSpec, table: TensorSpec) -> int:
    """How many keys each user's row of the table reaches."""
    if k.shape[2] % TILE_SIZE:
        raise NotImplementedError(f"pages of {k.shape[2]} rows are not implemented; use a multiple of {TILE_SIZE}")
    return table.shape[1] * k.shape[2]


def row_bytes(x: TensorSpec | None, machine: Machine) -> int:
    """What a row of indices takes in L1."""
    step = machine.chip.dram_alignment
    return 0 if x is None else -(-4 * x.padded_shape[-1] // step) * step


def overflow(sizes: Mapping[str, int], machine: Machine, remedy: str, lowest_tensor: int) -> Refusal:
    each = ", ".join(f"{name} {size:,}" for name, size in sizes.items() if size)
    return Refusal(
        f"attention's circular buffers need {sum(sizes.values()):,} bytes of L1 on each core ({each}), but "
        f"{room_for_buffers(machine.chip, lowest_tensor)}. {remedy}"
    )
