"""What the ops that move tokens to their experts, and back, accept."""

from __future__ import annotations

from meshtwin.spec import DataType, Layout, MemoryConfig, Refusal, TensorSpec


def check_rows(name: str, x: TensorSpec, dtype: DataType | None) -> None:
    if x.layout is not Layout.ROW_MAJOR or dtype not in (None, x.dtype) or len(x.shape) != 4 or 0 in x.shape:
        kind = "" if dtype is None else f"{dtype.name.lower()} "
        raise Refusal(f"{name} is {x}; make it {kind}in ROW_MAJOR_LAYOUT, with 4 dims, none empty")


def _interleaved(x: TensorSpec, asked: MemoryConfig | None, into: TensorSpec | None) -> MemoryConfig:
    if (memory := asked or (into or x).memory_config).is_sharded():
        raise Refusal(f"the result would be in {memory}, but it cannot be sharded; pass an interleaved memory_config")
    return memory


def _token_dim(name: str, dim: int) -> int:
    if dim not in (1, 2):
        raise Refusal(f"{name} is {dim}; use 1 for the users, or 2 for their rows")
    return dim


def check_mapping(mapping: TensorSpec) -> None:
    check_rows("expert_mapping_tensor", mapping, DataType.UINT16)


def mapping_hazards(mapping: TensorSpec, devices: int) -> list[str]:
    message = (
        f"expert_mapping_tensor has {mapping.shape[-1]} columns, but the chip reads one for each of the mesh's "
        f"{devices} devices, whatever cluster_axis is. Here the others hold no expert; give it {devices}"
    )
    return [message] * (mapping.shape[-1] < devices)


def of_dispatch(
    x: TensorSpec, indices: TensorSpec, line: int, dim: int, asked: MemoryConfig | None, into: TensorSpec | None
) -> list[TensorSpec]:
    """The tokens and the metadata."""
    check_rows("input_tensor", x, DataType.BFLOAT16)
    check_rows("expert_indices_tensor", indices, DataType.UINT16)
    if x.shape[:-1] != indices.shape[:-1] or x.shape[1] != 1:
        raise Refusal(
            f"input_tensor is {list(x.shape)} and expert_indices_tensor {list(indices.shape)}; make them "
            "[users, 1, rows, width] and [users, 1, rows, experts of a token]"
        )
    shape, memory = [1, x.shape[0], x.shape[2]], _interleaved(x, asked, into)
    shape[_token_dim("output_concat_dim", dim)] *= line
    return [each.replace(shape=[*shape, each.shape[-1]], memory_config=memory) for each in (x, indices)]


def of_combine(
    x: TensorSpec,
    metadata: TensorSpec,
    experts: int,
    devices: int,
    line: int,
    is_reduced: bool,
    dim: int,
    asked: MemoryConfig | None,
    into: TensorSpec | None,
) -> TensorSpec:
    check_rows("input_tensor", x, DataType.BFLOAT16)
    check_rows("expert_metadata_tensor", metadata, DataType.UINT16)
    if experts % devices:
        raise Refusal(f"expert_mapping_tensor has {experts} experts; give each of the {devices} devices as many")
    (_, users, rows, count), answers = metadata.shape, 1 if is_reduced else experts // devices
    if x.shape[0] != answers or x.shape[1] * x.shape[2] != users * rows or metadata.shape[0] != 1:
        raise Refusal(
            f"input_tensor is {list(x.shape)} and expert_metadata_tensor {list(metadata.shape)}; make them "
            f"[{answers}, {users}, {rows}, width] and [1, {users}, {rows}, {count}], for "
            + ("local_reduce" if is_reduced else f"the {answers} experts of each device")
        )
    shape = [count, users, rows, x.shape[-1]]
    if shape[_token_dim("output_shard_dim", dim)] % line:
        raise Refusal(f"dim {dim} of expert_metadata_tensor is {shape[dim]}; make it a multiple of the line's {line}")
    shape[dim] //= line
    return x.replace(shape=shape, memory_config=_interleaved(x, asked, into))
