"""`truestep eval`, `predict` and `export`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from truestep.cli.arguments import Best, Data, Ema, Overrides, Run
from truestep.cli.terminal import say, say_scores


def evaluate(
    run: Run,
    overrides: Overrides = None,
    data: Data = None,
    ema: Ema = None,
    best: Best = None,
    as_json: Annotated[bool, Option("--json", help="Print the scores as JSON.")] = False,
) -> None:
    """Score a run, on its own data or on other data."""
    from truestep.recipes.runner.trained import TrainedRun

    scores = TrainedRun(run, overrides or [], data, ema=ema, best=best).score()
    if as_json:
        say(json.dumps(scores))
    else:
        say_scores(scores, indent="")


def predict(
    run: Run,
    inputs: Annotated[
        list[str], Argument(metavar="INPUT...", help="Pictures, folders or sentences.")
    ],
    overrides: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="A setting. May be repeated.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="For files. Default: RUN/predictions.")
    ] = None,
    ema: Ema = None,
    best: Best = None,
) -> None:
    """Apply a run's network to new inputs."""
    from truestep.recipes.runner.trained import TrainedRun

    for line in TrainedRun(run, overrides or [], ema=ema, best=best).predict(inputs, out):
        say(line)


def export(
    run: Run,
    file: Annotated[Path, Argument(metavar="FILE", help="A .safetensors, .pt or .pth file.")],
    ema: Ema = None,
    best: Best = None,
) -> None:
    """Write a run's weights as a plain state_dict."""
    from truestep.recipes.runner.trained import TrainedRun

    TrainedRun(run, ema=ema, best=best).export(file)
    say(f"Wrote {file}")
