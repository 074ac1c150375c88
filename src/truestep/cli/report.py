"""`truestep report`."""

from pathlib import Path
from typing import Annotated

import typer

from truestep.cli.terminal import say
from truestep.recipes.config.paths import expand


def report(
    runs: Annotated[
        list[Path],
        typer.Argument(metavar="RUN...", help="Run folders, a folder of them, or JSON Lines logs."),
    ],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Where to write it. By default, in the first RUN."),
    ] = None,
) -> None:
    """Write one HTML page of charts and settings, with several runs overlaid."""
    from truestep.report import write_report

    say(str(write_report([expand(run) for run in runs], out and expand(out))))
