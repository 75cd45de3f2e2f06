"""Looking up the rows of a table."""

from __future__ import annotations

import math

from meshtwin.ops._define.builder import Builder, Finding, call_of
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops._define.examples import indices
from meshtwin.ops.embedding import costs
from meshtwin.ops.embedding.rules import looked_up
from meshtwin.programs.conversions import typecast
from meshtwin.programs.lowering import Write
from meshtwin.programs.values import indexed, keep, within
from meshtwin.programs.words import fit
from meshtwin.rules.destination import check_destination, requested
from meshtwin.runtime.calls import Call
from meshtwin.runtime.operands import Operand, common_devices, destination
from meshtwin.spec import DataType, EmbeddingsType, Layout, MemoryConfig, Refusal
from meshtwin.spec.value import integer


@op(
    example(indices(2, 5, below=40, dtype=DataType.UINT32), Like((40, 70))),
    example(indices(33, below=40, dtype=DataType.UINT32), Like((40, 64), layout=Layout.ROW_MAJOR)),
    ideal=lambda tokens, weight, padding_idx=None, embeddings_type=None: weight.flatten(0, -2)[tokens.long()],
    verified="heads",
    guesses=["indices in tiles, of several users or in bfloat16"],
)
def embedding(
    input_tensor: Operand,
    weight: Operand,
    *,
    padding_idx: int | None = None,
    layout: Layout | None = None,
    embeddings_type: EmbeddingsType = EmbeddingsType.GENERIC,
    dtype: DataType | None = None,
    memory_config: MemoryConfig | None = None,
    output_tensor: Operand | None = None,
) -> Call:
    """Looks up a row of `weight` for each index. An index that the weight has no row for is refused. `padding_idx`
    changes no value.

    Args:
        input_tensor: The indices, as [B, S] or [S], in uint32 or bfloat16.
        weight: The table, as [V, D] or [1, 1, V, D], in bfloat16 or bfloat8_b.
        layout: The result's; by default the weight's.
        dtype: That of a tiled result; by default bfloat16.
        memory_config: Where the result lies; by default, as the indices do.
        output_tensor: A tensor to write into.

    Returns:
        [B, S, D], or [S, D].

    Example:
        >>> table = ttnn.from_torch(torch.arange(6.0).reshape(3, 2), ttnn.bfloat16, device=device)
        >>> tokens = ttnn.from_torch(torch.tensor([[2, 0]]), ttnn.uint32, device=device)
        >>> ttnn.to_torch(ttnn.embedding(tokens, table)).tolist()
        [[[4.0, 5.0], [0.0, 1.0]]]
    """
    tokens, weight = reads = input_tensor, weight
    if padding_idx is not None:
        integer("padding_idx", padding_idx)
    elif embeddings_type is EmbeddingsType.PADDED:
        raise Refusal(f"embeddings_type is {embeddings_type}, but padding_idx is None; give one, or leave both out")
    if embeddings_type is EmbeddingsType.BINARY and padding_idx is None and weight.shape[-2:-1] != (2,):
        raise Refusal(f"embeddings_type is {embeddings_type}, but weight is {list(weight.shape)}; give it two rows")
    devices = common_devices(*reads)
    into = destination("output_tensor", output_tensor, tokens, devices)
    asked = requested("output_tensor", into, dtype, memory_config)
    spec, hazards = looked_up(tokens, weight, layout, *asked)
    if into is not None:
        check_destination("output_tensor", into, spec)

    builder, (vocabulary, width), length = Builder.of(reads, spec), weight.shape[-2:], tokens.shape[-1]
    (stored, table), count = builder.inputs, math.prod(spec.shape[:-2])
    ids = stored.reshape((count, length))
    if tokens.dtype is DataType.BFLOAT16:
        ids = keep(typecast(ids, tokens.dtype, DataType.INT32))
    message = (
        f"input_tensor holds the index {{unsigned}}, and weight has {vocabulary} rows, so the chip would read other "
        f"memory; use indices below {vocabulary}"
    )
    builder.run(findings=[Finding(~within(ids, vocabulary), ids, message, Refusal)])
    rows = indexed(
        table.reshape((vocabulary, width)).window(0, 0), ids.view((count, length, 1), lambda i: i[:2])
    ).padded(-1, 0)
    rows = fit(rows) if Layout.TILE in (weight.layout, spec.layout) else rows
    builder.run(
        Write(
            builder.results[0],
            rows if spec.dtype is DataType.BFLOAT16 else typecast(rows, DataType.BFLOAT16, spec.dtype),
        )
    )
    builder.pad(builder.results)
    return call_of(
        "embedding",
        reads,
        [spec],
        builder.launches,
        [output_tensor],
        guesses=["indices in tile layout"]
        * (tokens.layout is Layout.TILE and (count > 1 or tokens.dtype is DataType.BFLOAT16)),
        hazards=hazards,
        cost=costs.embedding,
        apart=[] if output_tensor is None else [(output_tensor, each) for each in reads],
    )
