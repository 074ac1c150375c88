"""`truestep diff` and `truestep verify`, which exit with 1 if they find a difference."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from truestep.cli.arguments import Data, Run, Set, TrustCode
from truestep.cli.terminal import say

RunOrLog = Annotated[Path, Argument(metavar="RUN", help="A run folder, or a JSON Lines log.")]


def diff(one: RunOrLog, other: RunOrLog) -> None:
    """Find the first step at which two runs part, and the settings that differ."""
    from truestep.explain.diff import diff_runs
    from truestep.recipes.runner.mirrored import open_run

    _conclude(*diff_runs(open_run(one), open_run(other)))


def verify(
    run: Run,
    step: Annotated[
        int | None,
        Option(metavar="N", min=1, help="The last step to repeat. Default: the last checkpoint's."),
    ] = None,
    data: Data = None,
    overrides: Set = None,
    trust_code: TrustCode = False,
) -> None:
    """Train again from an earlier checkpoint, and compare with what the run has stored."""
    from truestep.explain.verify import verify_run
    from truestep.recipes.runner.trained import open_started, read_plan

    folder, changes = open_started(run), overrides or []
    _conclude(
        *verify_run(folder, lambda then: read_plan(then, changes, data, trust_code), step, changes)
    )


def _conclude(agree: bool, lines: list[str]) -> None:
    say("\n".join(lines))
    raise Exit(0 if agree else 1)
