"""`truestep report`."""

from pathlib import Path
from typing import Annotated

import typer


def report(
    runs: Annotated[
        list[Path],
        typer.Argument(metavar="RUN...", help="Run folders or JSON Lines logs, finished or not."),
    ],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Where to write it. By default, in the first run."),
    ] = None,
) -> None:
    """Write one HTML page of charts and settings, with several runs overlaid."""
    from truestep.report import write_report

    print(write_report(runs, out))
