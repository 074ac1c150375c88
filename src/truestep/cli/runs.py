"""`truestep eval` and `export`."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from truestep.cli.arguments import Best, Data, Ema, Overrides, Run, Set, Step, TrustCode
from truestep.cli.terminal import say, say_scores
from truestep.errors import InputError
from truestep.recipes.config.paths import expand

MAX_SIDE = 8192


def evaluate(
    run: Run,
    overrides: Overrides = None,
    data: Data = None,
    ema: Ema = None,
    best: Best = None,
    step: Step = None,
    as_json: Annotated[bool, Option("--json", help="Print the scores as JSON.")] = False,
    trust_code: TrustCode = False,
) -> None:
    """Score a run, on the data that it was trained with or on other data."""
    from truestep.recipes.common.files import strict_json
    from truestep.recipes.runner.trained import TrainedRun

    trained = TrainedRun(
        run, overrides or [], data, ema=ema, best=best, step=step, trust_code=trust_code
    )
    scores = trained.score()
    if as_json:
        say(strict_json(scores))
    else:
        say_scores(scores, indent="")


def export(
    run: Run,
    file: Annotated[
        Path,
        Argument(
            metavar="FILE",
            help="A model that runs by itself (.onnx, .pt2), or weights (.safetensors, .pt, .pth). "
            "For a language model, a new folder that from_pretrained loads.",
        ),
    ],
    size: Annotated[
        str | None,
        Option(metavar="WxH", help="A segmenter's input size. Default: the commonest in its data."),
    ] = None,
    overrides: Set = None,
    ema: Ema = None,
    best: Best = None,
    step: Step = None,
    trust_code: TrustCode = False,
) -> None:
    """Write a run's network to a file or folder, with what it needs to be used."""
    from truestep.recipes.runner import export as exporting
    from truestep.recipes.runner.trained import TrainedRun

    file, sides = expand(file), _height_and_width(size) if size else None
    exporting.check_target(file)
    trained = TrainedRun(run, overrides or [], ema=ema, best=best, step=step, trust_code=trust_code)
    exporting.export(trained.recipe, trained.network, file, sides)
    say(f"Wrote {file}")


def _height_and_width(size: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9]\d{0,4})[xX]([1-9]\d{0,4})", size)
    if not match or max(map(int, match.groups())) > MAX_SIDE:
        raise InputError(f"--size is {size!r}. Write it as 640x480, with sides up to {MAX_SIDE}.")
    return int(match[2]), int(match[1])
