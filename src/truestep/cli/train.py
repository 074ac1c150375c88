"""`truestep train`."""

import contextlib
import gc
import sys
from collections.abc import Iterator
from typing import Annotated

import typer
from typer import Option

from truestep.cli.arguments import Data, Overrides, RecipeName
from truestep.cli.launch import run_ranks
from truestep.cli.terminal import say, say_scores


def train(
    recipe: RecipeName,
    overrides: Overrides = None,
    data: Data = None,
    out: Annotated[
        str | None,
        Option(
            metavar="DIR",
            help="The run folder, or a URL such as s3://bucket/run. Default: runs/RECIPE-HASH.",
        ),
    ] = None,
    nproc: Annotated[
        int, Option(min=1, max=1024, metavar="N", help="Ranks on this machine. Default: 1.")
    ] = 1,
    max_steps: Annotated[
        int | None,
        Option(min=1, max=2**62, metavar="N", help="Stop, and score, after N steps in all."),
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check and show the settings, and write nothing.")
    ] = False,
) -> None:
    """Train a recipe. Running the same command again resumes it."""
    overrides = overrides or []
    if nproc > 1 and not dry_run:
        options = {"--out": out, "--data": data, "--max-steps": max_steps}
        flags = [f"{flag}={value}" for flag, value in options.items() if value is not None]
        raise typer.Exit(run_ranks(["train", recipe, *overrides, *flags], nproc))

    with _importing_torch():
        from truestep.recipes.common.files import is_main_process
        from truestep.recipes.runner import dry_run as dry_runs
        from truestep.recipes.runner import training
        from truestep.recipes.runner.mirrored import open_run
        from truestep.recipes.runner.plan import default_folder, make_plan
        from truestep.report.live import LiveReport
        from truestep.report.page import is_final, write_report

        folder = open_run(out or default_folder(recipe, overrides, data))
        run_config = folder.config if folder.has_started() else None
        plan = make_plan(recipe, overrides, data, run_config=run_config)
    if dry_run:
        say(dry_runs.dry_run(plan, folder, nproc))
        return

    say(f"Run folder: {folder.location}")
    finished = training.finished_summary(plan, folder, max_steps)
    live_report = LiveReport(folder.path, folder.report)
    summary = finished or training.train(plan, folder, max_steps, [live_report])
    say(f"Scores at step {summary['step']}:")
    say_scores(summary["eval"])
    if is_main_process():
        if finished:
            folder.fetch()
        if not (finished and is_final(folder.report)):
            write_report([folder.path], folder.report)
            folder.store()
        say(f"Report: {folder.location_of(folder.report)}")


@contextlib.contextmanager
def _importing_torch() -> Iterator[None]:
    """Pause the garbage collector while torch is imported, and then freeze the new objects.

    They live as long as the process, so scanning them would only cost time.
    """
    if "torch" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
