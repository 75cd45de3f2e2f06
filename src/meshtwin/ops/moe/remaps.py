"""From a router's weights to those of each device's own experts. Nothing is sent."""

from __future__ import annotations

from meshtwin.ops._define.builder import Builder, Finding, call_of
from meshtwin.ops._define.declaration import example, op
from meshtwin.ops.ccl.neighbours import place_in_line
from meshtwin.ops.ccl.rules.orders import lines
from meshtwin.ops.moe import ideals, programs, rules
from meshtwin.ops.moe.traffic import MAPPING, as_rows, choices, local_numbers, tokens
from meshtwin.programs.lowering import Write
from meshtwin.programs.moves import along
from meshtwin.programs.reductions import combined
from meshtwin.programs.values import Value, equal, less, within
from meshtwin.rules.destination import check_destination
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand, destination
from meshtwin.spec import DRAM_MEMORY_CONFIG, DataType, HazardWarning, Layout, MemoryConfig, Refusal, TensorSpec


def _into(name: str, into: Operand | None, beside: Operand, spec: TensorSpec) -> None:
    if (given := destination(name, into, beside, beside.devices)) is not None:
        check_destination(name, given, spec)


@op(
    example(tokens(1, 40), 8, 4, 1),
    ideal=ideals.routing_remap,
    verified="experts_mesh, experts_grid",
    across_devices=True,
)
def moe_routing_remap(
    routing_weights_tensor: Operand,
    non_zero_weight_size: int,
    expert_parallel_size: int,
    cluster_axis: int,
    *,
    memory_config: MemoryConfig | None = None,
    optional_output_tensor: Operand | None = None,
) -> Call:
    """Shares out the `non_zero_weight_size` weights that are set in one row. The n-th device along the axis keeps the
    n-th share of them, from the left, and has zeros elsewhere."""
    x, count, mesh = routing_weights_tensor, non_zero_weight_size, routing_weights_tensor.mesh_spec.shape
    if x.layout is not Layout.ROW_MAJOR or len(x.shape) != 2 or x.shape[0] != 1:
        raise Refusal(f"routing_weights_tensor is {x.spec}; make it [1, experts], in ROW_MAJOR_LAYOUT")
    if cluster_axis not in (0, 1) or expert_parallel_size != mesh[cluster_axis]:
        raise Refusal(
            f"expert_parallel_size is {expert_parallel_size} and cluster_axis {cluster_axis}; on a {mesh[0]}x{mesh[1]} "
            f"mesh, use {mesh[0]} and 0, or {mesh[1]} and 1"
        )
    if not 0 < count <= x.shape[1] or count % expert_parallel_size or x.shape[1] % expert_parallel_size:
        raise Refusal(
            f"non_zero_weight_size is {count}, of {x.shape[1]} experts; make both positive multiples of "
            f"expert_parallel_size, {expert_parallel_size}, and the first no larger"
        )
    spec = x.spec.replace(memory_config=memory_config or (optional_output_tensor or x).memory_config)
    _into("optional_output_tensor", optional_output_tensor, x, spec)
    builder, share = Builder.of([x], spec), count // expert_parallel_size
    weights, place = builder.inputs[0], place_in_line(builder, lines(mesh[0], mesh[1], cluster_axis))
    is_set = programs.kept(~equal(weights, 0))
    found = combined(is_set & 1, -1, 0, Value.__add__)
    few = (
        f"routing_weights_tensor has {{value}} weights that are set, and non_zero_weight_size is {count}. The chip's "
        "result is then undefined; make them agree"
    )
    builder.run(
        Write(builder.results[0], weights & within(programs.count_before(is_set) - place * share, share)),
        findings=[Finding(less(found, count), found, few, HazardWarning)],
    )
    return call_of("moe_routing_remap", [x], [spec], builder.launches, [optional_output_tensor])


@op(
    example(tokens(1, 3, 2, 8), MAPPING, choices(1, 3, 2, 3), reduction_size=2),
    ideal=ideals.token_remap,
    verified="experts_mesh",
    across_devices=True,
    returns=list[Operand],
)
def moe_expert_token_remap(
    topk_tensor: Operand,
    expert_mapping_tensor: Operand,
    expert_metadata_tensor: Operand,
    *,
    memory_config: MemoryConfig | None = None,
    optional_output_mapping_tensor: Operand | None = None,
    optional_output_reduced_tensor: Operand | None = None,
    reduction_size: int = 16,
) -> Call:
    """From weights of [1, users, rows, experts], those of each device's own experts, with 0 where a token has not
    chosen one. The second result says which of those experts each run of `reduction_size` tokens needs."""
    x, mapping, metadata = reads = topk_tensor, expert_mapping_tensor, expert_metadata_tensor
    rules.check_rows("topk_tensor", x.spec, None)
    rules.check_rows("expert_metadata_tensor", metadata.spec, DataType.UINT16)
    rules.check_mapping(mapping.spec)
    devices, (_, users, rows, experts) = len(x.mesh_spec.owners), x.shape
    if (
        mapping.shape[2:] != (experts, devices)
        or experts < devices
        or {x.shape[:3], metadata.shape[:3]} != {(1, users, rows)}
    ):
        raise Refusal(
            f"topk_tensor is {list(x.shape)}, expert_mapping_tensor {list(mapping.shape)} and expert_metadata_tensor "
            f"{list(metadata.shape)}; make them [1, users, rows, experts], [1, 1, experts, {devices}] and "
            "[1, users, rows, k], with an expert for each device"
        )
    if reduction_size < 1 or users * rows % reduction_size:
        raise Refusal(f"reduction_size is {reduction_size}; use a divisor of the {users * rows} tokens")
    into, count, runs = (
        [optional_output_mapping_tensor, optional_output_reduced_tensor],
        experts // devices,
        users * rows // reduction_size,
    )
    specs = [
        like.spec.replace(
            shape=shape, memory_config=memory_config or (each.memory_config if each else DRAM_MEMORY_CONFIG)
        )
        for like, shape, each in zip((x, metadata), ([1, users, rows, count], [1, 1, runs, count]), into, strict=True)
    ]
    for each, spec in zip(into, specs, strict=True):
        _into(each.name if each else "", each, x, spec)
    builder = Builder.of(reads, *specs)
    own = programs.local_experts(local_numbers(builder, builder.inputs[1], x), count)
    chosen = programs.kept(programs.is_chosen(as_rows(builder.inputs[2]), own))
    weights = along(as_rows(builder.inputs[0]), -1, own.expand(chosen.shape))
    used = combined(chosen.split(0, runs, reduction_size), 1, 0, Value.__or__).squeeze(1)
    builder.run(*map(Write, map(as_rows, builder.results), (weights & chosen, used & 1)))
    return call_of("moe_expert_token_remap", reads, specs, builder.launches, into)
