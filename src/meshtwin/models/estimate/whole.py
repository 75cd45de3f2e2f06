"""`estimate_model`: a whole model's memory and time on a machine, from a dry run of the layers that would run it."""

from __future__ import annotations

import copy
import os
from bisect import bisect_right
from dataclasses import dataclass, field, replace

import meshtwin as ttnn
from meshtwin.models.checkpoint.config_only import ConfigOnly
from meshtwin.models.estimate import passes
from meshtwin.models.evaluate.scores import Place
from meshtwin.models.families.architecture import Architecture
from meshtwin.models.families.decoder import Layout
from meshtwin.models.mesh import opened, parse_mesh
from meshtwin.models.precision.plan import Precision, chip_of
from meshtwin.models.precision.presets import ModelPrecision
from meshtwin.models.progress import Progress, silent
from meshtwin.nn.steps import MAX_USERS

HOST_SECONDS = 0.002  # that a token took on silicon beyond its ops
_CONTEXT_STEP = 256  # by which a cache grows
# What layers raise of a mesh that does not suit the model, and TTNN of memory that is full.
UNFIT = ValueError, ttnn.Refusal


@dataclass(frozen=True)
class ModelEstimate:
    """One model at one precision on one mesh. Bytes are those of each chip, and times are estimates for silicon."""

    machine: str
    mesh: str
    precision: str
    batch: int
    context: int
    prompt: int
    weight_bytes: int
    cache_bytes: int
    dram_bytes: int  # at its peak; of a model that does not fit, the weights and the cache
    dram_capacity: int
    l1_capacity: int  # of each core
    fits: bool = False
    reason: str | None = None  # why not
    l1_bytes: int | None = None  # on each core, at its peak
    max_context: int = 0  # the longest that fits with this batch, up to the model's own limit
    first_token_seconds: float | None = None  # for one user's prompt
    token_seconds: float | None = None  # for each user's next token, after the prompt
    tokens_per_second: float | None = None  # of all users together
    tokens_per_second_per_user: float | None = None
    first_token_parts: dict[str, float] = field(default_factory=dict)
    token_parts: dict[str, float] = field(default_factory=dict)
    unknown_ops: list[str] = field(default_factory=list)  # they have no cost rule, so their time comes on top
    doubts: list[str] = field(default_factory=list)  # the known misses that the estimate touches on
    left_out: list[str] = field(default_factory=list)  # what the config has, and the figures do not


def estimate_model(
    name: str | os.PathLike[str],
    mesh: ttnn.MeshShape | str | tuple[int, int] | None = None,
    precision: str | os.PathLike[str] = "accuracy",
    *,
    batch: int = 1,
    context: int | None = None,
    prompt: int | None = None,
    revision: str | None = None,
) -> ModelEstimate:
    """Whether a model fits the machine in force, and how fast `load_on_mesh`'s layers would run it on silicon.

    Only the config is read or downloaded. Tuned code is faster than these layers.

    Args:
        name: a Hugging Face name, a folder, or a config.json.
        mesh: a shape such as "8x4" or (8, 4). By default the whole machine, as in `open_mesh_device`.
        precision: "accuracy", "performance", or the path of a plan from `meshtwin tune`.
        batch: the users that decode together, at most 32.
        context: the most positions of a sequence. By default 4,096, or the model's limit if that is less.
        prompt: the tokens before the first new one. By default they fill the context.
        revision: a branch, a tag or a commit on Hugging Face.
    """
    if not isinstance(name, str | os.PathLike):
        raise TypeError(f"name must be a Hugging Face name, a folder or a config.json, not a {type(name).__name__}")
    wanted = Precision.read(precision)
    with opened(None if mesh is None else parse_mesh(mesh)) as device:
        place = Place(parse_mesh(device.shape), ttnn.get_machine())
    return estimate(ConfigOnly(name, revision), place, wanted, batch, context, prompt)


def estimate(
    model: ConfigOnly,
    place: Place,
    precision: Precision,
    batch: int,
    context: int | None,
    prompt: int | None,
    progress: Progress = silent,
) -> ModelEstimate:
    context = Architecture.of(model).context(context)
    prompt = context if prompt is None else prompt
    if type(batch) is not int or not 1 <= batch <= MAX_USERS:
        raise ValueError(f"batch is {batch!r}; a mesh decodes from 1 to {MAX_USERS} users")
    if type(prompt) is not int or not 1 <= prompt <= context:
        raise ValueError(f"prompt is {prompt!r}; give from 1 token to the context, {context}")
    with passes.dry_mesh(place, model.layers) as mesh:
        settings = precision.whole_for(model, chip_of(mesh)).whole
        trial = _Trial(model, place, settings, batch, Layout(model, mesh, settings, context))
        weights, caches = trial.layout.dram_bytes(batch)
        dram, l1 = (ttnn.get_memory_view(mesh, each) for each in (ttnn.BufferType.DRAM, ttnn.BufferType.L1))
        sizes = weights, caches, weights + caches, dram.num_banks * dram.total_bytes_per_bank, l1.total_bytes_per_bank
        found = ModelEstimate(_machine_name(place), place.mesh, precision.name, batch, context, prompt, *sizes)
        found.left_out.extend(model.left_out)
        task = f"Running {precision.name} dry on {found.machine}"
        progress(task, 0, 2)
        try:
            found = trial.timed(found)
        except UNFIT as error:
            found = replace(found, reason=str(error))
        progress(task, 1, 2)
        found = replace(found, max_context=trial.longest_context(found))
        progress(task, 2, 2)
        return found


def _machine_name(place: Place) -> str:
    if place.machine != "auto":
        return place.machine
    chips = place.shape[0] * place.shape[1]
    return next((name for name in ("n150", "n300", "t3k") if chips <= _chips_of(name)), "galaxy")


def _chips_of(machine: str) -> int:
    with ttnn.machine(machine):
        return ttnn.get_num_devices()


@dataclass
class _Trial:
    """Each run has a mesh of its own, so that one which is refused leaves nothing behind."""

    model: ConfigOnly
    place: Place
    precision: ModelPrecision
    batch: int
    layout: Layout

    def run(self, context: int, prompt: int | None) -> tuple[ttnn.MemoryUse, passes.Pass, passes.Pass]:
        """Without a `prompt`, only the passes that need the most memory are run."""
        with (
            passes.dry_mesh(self.place, self.model.layers) as mesh,
            passes.placed(self.model, mesh, self.precision, self.batch, context) as decoder,
            ttnn.memory_use() as memory,
        ):
            transformer, rows = decoder.transformer, min(context, passes.PREFILL_CHUNK)
            reading = passes.prefill_chunk(transformer, 0, rows) if (prompt or 0) < rows else passes.Pass()
            reading = reading if prompt is None else passes.prefill(transformer, prompt)
            return memory, reading, passes.decode(transformer, min(prompt or context, context - 1))

    def timed(self, found: ModelEstimate) -> ModelEstimate:
        memory, reading, step = self.run(found.context, found.prompt)
        first, later = (each.by_part | {"host": HOST_SECONDS} for each in (reading, step))
        seconds = sum(later.values())
        return replace(
            found,
            fits=True,
            dram_bytes=_dram_peak(memory),
            l1_bytes=memory.peaks["L1"].bytes,
            first_token_seconds=sum(first.values()),
            token_seconds=seconds,
            tokens_per_second=self.batch / seconds,
            tokens_per_second_per_user=1 / seconds,
            first_token_parts=first,
            token_parts=later,
            unknown_ops=sorted(reading.unknown | step.unknown),
            doubts=[*dict.fromkeys([*step.doubts, *reading.doubts])],
        )

    def longest_context(self, found: ModelEstimate) -> int:
        """The sizes propose one, and a dry run must bear it out. Where L1 gives out first, further runs find it."""
        limit = self.layout.architecture.max_context

        def context(steps: int) -> int:
            return min(steps * _CONTEXT_STEP, limit)

        def is_refused(steps: int) -> bool:
            return context(steps) > known and self._peak(context(steps)) is None

        known, peak = (found.context, found.dram_bytes) if found.fits else (context(1), self._peak(context(1)))
        if peak is None:
            return 0
        room, all_steps = found.dram_capacity - (peak - self._held(known)), range(1, -(-limit // _CONTEXT_STEP) + 1)
        steps, stride = bisect_right(all_steps, room, key=lambda each: self._held(context(each))), 1
        too_many = steps + 1
        while is_refused(steps):
            too_many, steps, stride = steps, max(steps - stride, 0), 8 * stride
        steps += bisect_right(range(steps + 1, too_many), False, key=is_refused)
        return max(known, context(steps))

    def _held(self, context: int) -> int:
        layout = copy.copy(self.layout)
        layout.context = context
        return sum(layout.dram_bytes(self.batch))

    def _peak(self, context: int) -> int | None:
        try:
            return _dram_peak(self.run(context, None)[0])
        except UNFIT:
            return None


def _dram_peak(memory: ttnn.MemoryUse) -> int:
    peak = memory.peaks["DRAM"]
    return peak.bytes * peak.banks
