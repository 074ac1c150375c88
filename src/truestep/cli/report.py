"""`truestep report`."""

from pathlib import Path
from typing import Annotated

import typer

from truestep.cli.terminal import say
from truestep.errors import InputError
from truestep.recipes.config.paths import expand


def report(
    runs: Annotated[
        list[Path],
        typer.Argument(metavar="RUN...", help="Run folders, a folder of them, or JSON Lines logs."),
    ],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The file to write. Default: in the first RUN."),
    ] = None,
) -> None:
    """Write one HTML page of charts and settings, with several runs overlaid."""
    from truestep.recipes.runner.mirrored import open_run
    from truestep.report import write_report

    folders = [open_run(run) for run in runs]
    for folder in folders:
        folder.fetch()
        if folder.location != folder.path and not folder.metrics.exists():
            raise InputError(f"{folder.location} has no log. Give a run that has begun to train.")
    written = write_report([folder.path for folder in folders], out and expand(out))
    if written == folders[0].report:
        folders[0].store()
    say(str(folders[0].location_of(written) if written == folders[0].report else written))
