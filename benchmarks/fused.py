"""The fused op beside a gather followed by `linear`, in one process."""

from meshtwin.bench.acceptance import CASES, Setup
from meshtwin.bench.timing import interleaved
from meshtwin.models.mesh import opened

with opened("1x8") as mesh:
    for case in CASES:
        if case.quick and not case.bias:
            setup = Setup(case, mesh)
            work = {"fused": setup.fused, "apart": lambda setup=setup: setup.linear(setup.gather())}
            fused, apart = interleaved(work, repeats=101 if case.k < 1024 else 21).values()
            print(f"{case!s:40} {1000 * fused.median:7.1f} ms  {fused.median / apart.median:.2f} x the two steps")
