"""What an op's rule answers: a call, whose work is a list of launches; an alias; or the results of other ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from meshtwin.rules.placement import MeshTopology
from meshtwin.runtime.facts import Facts
from meshtwin.runtime.operands import GlobalCb, Operand, Semaphore
from meshtwin.runtime.padding import ragged_height
from meshtwin.runtime.resolver import Launch, Resolved
from meshtwin.runtime.results import Footprint, footprint
from meshtwin.runtime.store import Devices
from meshtwin.spec import BufferType, Refusal, TensorSpec

# Ops for which TTNN launches one and the same program; and those whose programs were seen to depend on the shapes.
_SAME_PROGRAM = {"linear": "matmul", "transpose": "permute", "scatter_add": "scatter"}
_SAME_PROGRAM |= dict.fromkeys(
    ("tilize", "tilize_with_zero_padding", "tilize_with_val_padding", "untilize", "untilize_with_unpadding"),
    "to_layout",
)
_SAME_PROGRAM |= dict.fromkeys(
    ("clone", "to_memory_config", "interleaved_to_sharded", "sharded_to_interleaved", "reshard"), "copy"
)
_BY_SHAPE = frozenset(("matmul", "permute", "softmax", "rms_norm", "sum"))


class Output(NamedTuple):
    spec: TensorSpec
    topology: MeshTopology
    into: Operand | None = None  # the caller's destination, which has been checked


class Buffers(NamedTuple):
    """The circular buffers that an op keeps at the bottom of each core's L1."""

    size: int
    refusal: Callable[[int], Refusal]  # given the address of the lowest tensor
    doubt: int = 0  # the bytes more that a prefill's may take, where no rule is known


class Staging(NamedTuple):
    """Memory that an op holds while it runs. It lies above the outputs, and leaves a hole there."""

    buffer_type: BufferType
    size: int
    purpose: str


class Signals(NamedTuple):
    """What the search for races needs of a collective. Without counters, TTNN brings its own and a barrier."""

    axis: int
    counters: Sequence[Semaphore] = ()
    barrier: Semaphore | None = None
    persistent: Sequence[Operand] = ()  # the caller's buffers
    rereads: Sequence[Operand] = ()  # those of them that the op fills and then reads
    rereads_result: bool = False
    workers: object = None  # calls for which this is equal put each counter on cores of its own, the same in both
    result: int = 0  # the number of the one that the other chips write


class Prefetch(NamedTuple):
    """A call's use of a global circular buffer. It sends so many `layers`, or else takes its second operand from it."""

    global_cb: GlobalCb
    layers: int = 0


@dataclass(frozen=True, eq=False)
class Call:
    """One op on the chip, which has passed every check that needs no state."""

    op: str
    reads: Sequence[Operand]
    outputs: Sequence[Output]
    devices: Devices
    launches: Sequence[Launch]
    facts: Facts
    guesses: Sequence[str] = ()  # what no recording or rule fixes
    hazards: Sequence[str] = ()
    apart: Sequence[tuple[Operand, Operand]] = ()  # destinations, each with an operand whose buffer it may not share
    buffers: Buffers | None = None
    staging: Staging | None = None
    signals: Signals | None = None
    prefetch: Prefetch | None = None
    returned: Callable[[Any], Any] = list  # of several results
    edits: bool = False  # it writes a part of its destinations, and the rest may hold anything
    overhung: Sequence[int] = ()  # the operands whose whole shards it reads
    misplaces: bool = False  # its result lies in whole shards, and not where its shape says
    reads_values: bool = True  # if not, its operands lend only their specs
    variant: object = None  # the arguments that choose between kernels for the same specs
    built_for: object = None  # what tells its program from others of the op, if that serves several specs
    resolved: dict[tuple[Any, ...], Resolved] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def footprints(self) -> list[Footprint]:
        machine = None if self.reads[0].on_host else self.reads[0].mesh_spec.machine
        return [footprint(spec, topology, self.devices, machine) for spec, topology, _ in self.outputs]

    @cached_property
    def only_new_result(self) -> Footprint | None:
        """Of the usual call, which needs no other memory."""
        is_usual = len(self.outputs) == 1 and self.outputs[0].into is None and self.buffers is None
        return self.footprints[0] if is_usual else None

    @cached_property
    def ragged(self) -> list[int]:
        """The operands that have padding rows."""
        return [number for number, each in enumerate(self.reads) if ragged_height(each.spec)]

    @cached_property
    def program(self) -> int:
        """What TTNN's program cache would tell this call from others by."""
        specs = *(each.spec for each in self.reads), *(each.spec for each in self.outputs)
        return hash((self.op, str(self.facts.config), self.variant, self.built_for or specs))

    @cached_property
    def family(self) -> object:
        """Calls that differ in this surely have different programs on the chip. None, if it may launch none."""
        op = _SAME_PROGRAM.get(self.op, self.op)
        if op == "move" or any(0 in each.shape for each in self.reads):
            return None
        return op, *((x.dtype, x.shape if op in _BY_SHAPE else None) for x in self.reads[:2])


class Alias(NamedTuple):
    """The answer of an op that moves nothing: an operand itself, or with a spec, a view of its buffer."""

    of: Operand
    spec: TensorSpec | None = None
    hazards: Sequence[str] = ()


class OnHost(NamedTuple):
    """A tensor that the host makes, by a function of the arguments. Later steps find it on the devices of `like`."""

    function: Callable[..., Any]
    args: Sequence[Any]
    like: Operand
    spec: TensorSpec


def result_of(answer: Any) -> Any:
    """Make an answer a step of the op that is being planned. Its results can be the operands of further steps."""
    made: list[Operand]
    if isinstance(answer, Call):
        made = [answer.reads[0].beside(spec, topology, answer.devices) for spec, topology, _ in answer.outputs]
    elif isinstance(answer, Alias):
        made = [answer.of.beside(answer.spec or answer.of.spec, answer.of.topology, answer.of.devices)]
    elif isinstance(answer, OnHost):
        made = [answer.like.beside(answer.spec, answer.like.topology, answer.like.devices)]
    else:
        return answer
    made[0].scope.steps.append(answer)
    return made[0] if len(made) == 1 else answer.returned(made)
