"""`meshtwin acceptance`: the fused op's reference shapes, at full size."""

from typing import Annotated

import typer

from meshtwin.bench.acceptance import CASES, DEVICES, MIN_PCC, run_case
from meshtwin.cli.display import print_json, print_table, progress_bar, say
from meshtwin.cli.model_options import JsonOption
from meshtwin.cli.options import BackendOption, NumericsOption, RanksOption, settings
from meshtwin.cli.ranks import relaunch
from meshtwin.models.mesh import opened


def command(
    quick: Annotated[bool, typer.Option("--quick", help="Only the cases that take seconds.")] = False,
    only: Annotated[str, typer.Option("-k", metavar="TEXT", help="Only the cases whose name contains this.")] = "",
    as_json: JsonOption = False,
    backend: BackendOption = None,
    numerics: NumericsOption = None,
    ranks: RanksOption = None,
) -> None:
    """Run the acceptance cases of all_gather_matmul_async on eight chips, and compare with float32."""
    cases = [case for case in CASES if (case.quick or not quick) and only in str(case)]
    if not cases:
        raise ValueError(f"-k {only!r} is in no case's name; one of them is {str(CASES[0])!r}")
    relaunch(ranks)
    outcomes = {}
    with settings(backend, numerics), progress_bar() as progress, opened((1, DEVICES)) as mesh:
        for done, case in enumerate(cases):
            progress(str(case), done, len(cases))
            outcomes[str(case)] = run_case(case, mesh)
    passed = sum(each.passed for each in outcomes.values())
    if as_json:
        rows = [{"case": name, "passed": each.passed, **each._asdict()} for name, each in outcomes.items()]
        print_json({"version": 1, "cases": rows})
    else:
        print_table(
            ["case", "result", "PCC", "relative error", "seconds"],
            (
                [
                    name,
                    "pass" if each.passed else "FAIL",
                    f"{each.pcc:.6f}",
                    f"{each.relative_error:.2%}",
                    f"{each.seconds:.2f}",
                ]
                for name, each in outcomes.items()
            ),
            text_columns=2,
        )
        say(
            "",
            f"{passed} of {len(cases)} pass: each device gathers the input exactly, and PCC is at least {MIN_PCC}.",
        )
    if passed < len(cases):
        raise typer.Exit(1)
