"""`truestep explain`."""

from typing import Annotated

from typer import Option

from truestep.cli.arguments import Data, Run, Set, TrustCode
from truestep.cli.terminal import say


def explain(
    run: Run,
    step: Annotated[
        int | None, Option(metavar="N", min=1, help="The step to explain. Default: the worst.")
    ] = None,
    top: Annotated[int, Option(metavar="N", min=1, help="How many samples to list.")] = 5,
    data: Data = None,
    overrides: Set = None,
    as_json: Annotated[bool, Option("--json", help="Print all findings as JSON.")] = False,
    trust_code: TrustCode = False,
) -> None:
    """Run a step again, and name the samples and the layer behind its loss, norm or NaN."""
    from truestep.explain.replay import explain_run
    from truestep.explain.text import as_lines, as_values
    from truestep.recipes.common.files import strict_json
    from truestep.recipes.runner.trained import open_started, read_plan

    replayed = explain_run(
        open_started(run), lambda then: read_plan(then, overrides or [], data, trust_code), step
    )
    if as_json:
        say(strict_json(as_values(replayed)))
    else:
        say("\n".join(as_lines(replayed, top)).rstrip())
