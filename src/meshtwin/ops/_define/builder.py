"""How a rule puts a Call together: arrays as Values, launches over them, and the facts."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from meshtwin.backends.formats import Format, Geometry, stored_format
from meshtwin.backends.program import Access, Affine, Primitive, Step
from meshtwin.ops.matmul.rules.request import NO_FIDELITY
from meshtwin.programs.kernel import Kernel
from meshtwin.programs.lowering import InTurn, Write, lower
from meshtwin.programs.moves import Shards, Tiles
from meshtwin.programs.values import Array, Stored, Value, select
from meshtwin.rules.costs import CostRule, Work
from meshtwin.rules.placement import MeshTopology, propagate
from meshtwin.runtime.calls import Call, Output
from meshtwin.runtime.commands import Inspect
from meshtwin.runtime.facts import NO_FACTS, Facts
from meshtwin.runtime.launches import Check, Listed, Pad, Run
from meshtwin.runtime.operands import Operand, common_devices
from meshtwin.runtime.overhang import overhang_of, overhang_shape
from meshtwin.runtime.padding import padding_shape
from meshtwin.runtime.resolver import Launch, Ref
from meshtwin.spec import TILE_SIZE, Chip, MathFidelity, TensorMemoryLayout, TensorSpec, WormholeComputeKernelConfig
from meshtwin.spec.dtypes import TILE_BYTES, ceil_div


class Finding(NamedTuple):
    """Something that only the values can show. The first place of a matrix where `found` is all ones is reported."""

    found: Value
    value: Value
    message: str  # with fields for that place's row and column, and for `value` there, which may also be `unsigned`
    category: type[Exception]
    op: str = ""  # of a guess


def ref(x: Stored) -> Ref:
    return Ref(x.array.number, Geometry.of(x.array.shape, x.array.format))


class Builder:
    """Writes the launches of a call. It sees only specs, so they can serve calls that differ in what is `listed`."""

    def __init__(self, reads: Sequence[TensorSpec], results: Sequence[TensorSpec], chip: Chip | None = None) -> None:
        self._specs, self._chip = [*reads, *results], chip
        self._arrays: dict[int, Stored] = {}
        self._count = 0
        self.inputs, self.results = (
            [self.scratch(x.shape, stored_format(x)) for x in side] for side in (reads, results)
        )
        self.launches: list[Launch] = []

    @staticmethod
    def of(reads: Sequence[Operand], *results: TensorSpec) -> Builder:
        return Builder([each.spec for each in reads], results, chip_of(reads[0]))

    def scratch(self, shape: Sequence[int], format: Format = Format.INTEGER) -> Stored:
        """An array that one launch leaves for another."""
        self._count += 1
        return self._arrays.setdefault(self._count - 1, Stored(Array(shape, format, self._count - 1)))

    def padding(self, x: Stored) -> Stored:
        """The padding rows of an operand or a result. Those that no rule gives are read as zeros."""
        number = x.array.number
        return self._arrays.setdefault(
            ~number, Stored(Array(padding_shape(self._specs[number]), x.array.format, ~number))
        )

    def tiles(self, x: Stored) -> Tiles:
        return Tiles(x, self.padding(x))

    def shards(self, x: Stored) -> Shards:
        """An operand or a result, with its overhang. A call lists such operands as `overhung`."""
        spec, number = self._specs[x.array.number], overhang_of(x.array.number)
        overhang = self._arrays.setdefault(number, Stored(Array(overhang_shape(spec), x.array.format, number)))
        own = x.reshape((math.prod(x.shape[:-1]), x.shape[-1]))
        return Shards(own, overhang, int(spec.memory_config.memory_layout is TensorMemoryLayout.WIDTH_SHARDED))

    def listed(self, count: int) -> Stored:
        """So many integers, which `given` supplies."""
        self._listed = self.scratch([count])
        return self._listed

    def given(self, integers: Sequence[int]) -> list[Launch]:
        return [Listed(ref(self._listed), [integers]), *self.launches] if integers else self.launches

    def run(
        self,
        *writes: Write | InTurn,
        findings: Sequence[Finding] = (),
        edits: Mapping[Stored, Stored] | None = None,
        shows_padding: bool = False,
    ) -> None:
        """One program. `edits` has each result that it writes only in part, with the operand that the result is."""
        found = [(self.scratch([2, *each.found.shape]), each) for each in findings]
        marks = [Write(to, (select(to.position(0), x.value, -1) & x.found).padded(-1, 0)) for to, x in found]
        program = lower([*writes, *marks], self._count, self._chip)
        steps = [step for each in program.passes for step in each.steps if type(step.detail) is Access]
        loaded, stored = (
            {step.detail.array for step in steps if step.primitive is kind and step.detail.array < self._count}
            for kind in (Primitive.LOAD, Primitive.STORE)
        )
        edited = {result.array.number: operand.array.number for result, operand in (edits or {}).items()}
        reads, written = sorted(loaded - stored, key=abs), sorted(stored - edited.keys(), key=abs)
        if stored or edited:
            order = [*reads, *edited, *written, *range(self._count, self._count + len(program.scratch))]
            passes = tuple(
                x._replace(steps=tuple(_renumbered(step, order, len(reads) + len(edited)) for step in x.steps))
                for x in program.passes
            )
            refs = {number: ref(self._arrays[number]) for number in (*reads, *edited, *written)}
            self.launches.append(
                Run(
                    replace(program, passes=passes),
                    [refs[number] for number in reads],
                    [(refs[number], operand) for number, operand in edited.items()],
                    [refs[number] for number in written],
                    follows_operands=min(stored, default=0) < len(self._specs),
                    is_indexed=any(len(step.operands) > (step.primitive is Primitive.STORE) for step in steps),
                    shows_padding=shows_padding,
                )
            )
        self.launches += [Check(ref(to), Inspect(x.op, x.message, x.category)) for to, x in found if 0 not in to.shape]

    def pad(self, results: Sequence[Stored], follows: Sequence[Stored] = (), launches: Sequence[Launch] = ()) -> None:
        """These results' padding rows are zeros, or what a launch wrote, if those that they follow are known."""
        self.launches.append(Pad([x.array.number for x in results], [x.array.number for x in follows], launches))

    @contextmanager
    def carrying(self, results: Sequence[Stored], follows: Sequence[Stored]) -> Iterator[None]:
        """Inside, launches make the results' padding rows of the operands'. Zeros must stay zeros."""
        outer, self.launches = self.launches, []
        yield
        inner, self.launches = self.launches, outer
        self.pad(results, follows, inner)


def _renumbered(step: Step, order: Sequence[int], in_table: int) -> Step:
    if type(step.detail) is not Access:
        return step
    number = order.index(step.detail.array)
    return step._replace(detail=step.detail._replace(array=number, entry=Affine(number) if number < in_table else None))


def call_of(
    op: str,
    reads: Sequence[Operand],
    specs: Sequence[TensorSpec],
    launches: Sequence[Launch],
    into: Sequence[Operand | None] = (),
    t: Kernel | None = None,
    topologies: Sequence[MeshTopology] = (),
    *,
    guesses: Sequence[str] = (),
    facts: Facts = NO_FACTS,
    cost: CostRule | None = None,
    positions: Operand | None = None,
    **more: Any,
) -> Call:
    """`t` brings its guesses and settings, and the specs fill in the other `facts`. `more` are fields of the Call.

    Without a `cost` rule the op's time is unknown. The rule is told the values of `positions`, which is among `reads`.
    """
    topologies = topologies or [propagate(*(each.topology for each in reads))] * len(specs)
    outputs = list(map(Output, specs, topologies, into or [None] * len(specs)))
    tiles, (read, written) = sum(map(_tiles, specs)), (sum(map(_bytes, x)) for x in ([x.spec for x in reads], specs))
    facts = facts._replace(
        cores=facts.cores or cores_for(reads[0], specs[0], tiles), tiles=tiles, read_bytes=read, written_bytes=written
    )
    if t is not None:
        facts, guesses = facts._replace(fidelity=t.fidelity, fp32_dest=t.fp32_dest), [*t.guesses, *guesses]
    if not reads[0].on_host:
        place, compute = None if positions is None else reads.index(positions), (facts.fidelity, facts.fp32_dest)
        work = Work(op, reads[0].mesh_spec.machine, [x.spec for x in reads], specs, cost, *compute, place)
        facts = facts._replace(work=work)
    return Call(op, reads, outputs, common_devices(*reads), launches, facts, guesses, **more)


def programmed(
    op: str,
    reads: Sequence[Operand],
    spec: TensorSpec,
    result: Callable[..., Value],
    into: Operand | None = None,
    t: Kernel | None = None,
    **more: Any,
) -> Call:
    """The usual call: each device stores `result(*its parts of reads)`, which has been packed."""
    builder = Builder.of(reads, spec)
    builder.run(Write(builder.results[0], result(*builder.inputs)))
    return call_of(op, reads, [spec], builder.launches, [into], t, **more)


def costed(result: Operand, cost: CostRule) -> Operand:
    """The result of another op, whose last call TTNN carries out with a kernel of this cost."""
    steps = result.scope.steps
    if isinstance(call := steps[-1], Call) and call.facts.work is not None:
        steps[-1] = replace(call, facts=call.facts._replace(work=replace(call.facts.work, rule=cost)))
    return result


def cores_for(x: Operand, result: TensorSpec, units: int) -> int:
    """TTNN works where the shards lie, and otherwise deals so many units of work out over the grid."""
    if shards := result.memory_config.shard_spec or x.memory_config.shard_spec:
        return shards.num_cores()
    return 0 if x.on_host else min(units, x.mesh_spec.machine.cores)


def _tiles(spec: TensorSpec) -> int:
    return ceil_div(math.prod(spec.padded_shape), TILE_SIZE**2)


def _bytes(spec: TensorSpec) -> int:
    return math.prod(spec.padded_shape) * TILE_BYTES[spec.dtype] // TILE_SIZE**2


def chip_of(x: Operand) -> Chip | None:
    return None if x.on_host else x.mesh_spec.machine.chip


def configured(default: Kernel, config: WormholeComputeKernelConfig | None) -> Kernel:
    """The kernel that a `compute_kernel_config` asks for."""
    if config is None:
        return default
    t = Kernel(default.chip, config.fp32_dest_acc_en, config.math_fidelity, config.math_approx_mode)
    if t.fidelity is MathFidelity.Invalid:
        t.fidelity = default.fidelity
        t.guess(NO_FIDELITY)
    return t
