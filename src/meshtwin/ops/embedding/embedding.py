"""Looking up the rows of a table."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from meshtwin.backends.formats import format_of
from meshtwin.backends.program import Affine
from meshtwin.backends.protocol import Backend
from meshtwin.fabric import Fabric
from meshtwin.ops._define import arguments
from meshtwin.ops._define.declaration import Like, example, op
from meshtwin.ops._define.examples import indices
from meshtwin.ops._define.indices import integers, refuse_together
from meshtwin.ops._define.windows import slot_step, windows
from meshtwin.ops.embedding.rules import looked_up
from meshtwin.programs.conversions import typecast
from meshtwin.programs.lowering import Write, lower
from meshtwin.programs.values import Array, Stored
from meshtwin.programs.words import fit
from meshtwin.rules.destination import check_destination, requested
from meshtwin.rules.placement import propagate
from meshtwin.runtime.calls import Call, Operand, Output, common_devices, destination, on_mesh
from meshtwin.runtime.padding import ZEROS
from meshtwin.runtime.store import Store, jobs
from meshtwin.spec import DataType, EmbeddingsType, Layout, MemoryConfig
from meshtwin.spec.value import instance, integer, optional


@op(
    example(indices(2, 5, below=40, dtype=DataType.UINT32), Like((40, 70))),
    example(indices(33, below=40, dtype=DataType.UINT32), Like((40, 64), layout=Layout.ROW_MAJOR)),
    ideal=lambda tokens, weight, padding_idx=None, embeddings_type=None: weight.flatten(0, -2)[tokens.long()],
    verified="heads",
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
    """[B, S, D], in the weight's layout by default. An index that the weight has no row for is refused.
    `padding_idx` changes no value."""
    tokens, weight = reads = on_mesh("input_tensor", input_tensor), on_mesh("weight", weight)
    arguments.output_options(dtype, memory_config)
    if padding_idx is not None:
        integer("padding_idx", padding_idx)
    if instance("embeddings_type", embeddings_type, EmbeddingsType) is not EmbeddingsType.GENERIC and (
        padding_idx is None or embeddings_type is EmbeddingsType.BINARY
    ):
        raise NotImplementedError(f"embeddings_type {embeddings_type} is not implemented; leave it out")
    devices = common_devices(*reads)
    into = destination("output_tensor", output_tensor, tokens, devices)
    asked = requested("output_tensor", into, dtype, memory_config)
    spec, hazards = looked_up(tokens, weight, optional("layout", layout, Layout), *asked)
    if into is not None:
        check_destination("output_tensor", into, spec)

    (vocabulary, width), count = weight.shape[-2:], math.prod(spec.shape[:-1])
    row = Stored(Array([1, width], weight.format, 0, Affine(0))).padded(-1, 0)
    row = fit(row) if Layout.TILE in (weight.layout, spec.layout) else row
    row = row if spec.dtype is DataType.BFLOAT16 else typecast(row, DataType.BFLOAT16, spec.dtype)
    program = lower([Write(Stored(Array([1, width], format_of(spec.dtype), 1, Affine(1))), row)], arrays=2)
    shape, rows = (math.prod(tokens.shape[:-1]), tokens.shape[-1]), np.arange(count)

    def work(backend: Backend, fabric: Fabric, sources: Sequence[Store], targets: Sequence[Store]) -> None:
        slots, size, table = jobs(devices, sources[0].slots, sources[1].slots)
        given = integers(sources[0], shape)[table[:, 0], : count // shape[1]].reshape(size, count).view(np.uint32)
        problem = None
        if (largest := given.max(initial=0)) >= vocabulary:
            problem = (
                f"input_tensor holds the index {largest}, and weight has {vocabulary} rows, so the chip would read "
                f"other memory; use indices below {vocabulary}"
            )
        refuse_together(fabric, problem)
        source, moves = windows(sources[1].data, 1), np.empty((size, count, 2), np.int32)
        moves[..., 0] = given + table[:, 1:] * slot_step(sources[1].geometry)
        moves[..., 1] = rows + np.arange(size)[:, None] * slot_step(targets[0].geometry)
        out = windows(targets[0].claim(backend, slots, size, sources), 1)
        backend.run(program, (source, out), moves.reshape(-1, 2))
        targets[0].pad(ZEROS, slots)

    return Call(
        "embedding",
        reads,
        [Output(spec, propagate(tokens.topology, weight.topology), output_tensor)],
        devices,
        work,
        ["indices in tile layout"] if tokens.layout is Layout.TILE else [],
        hazards,
        apart=[] if output_tensor is None else [(output_tensor, each) for each in reads],
    )
