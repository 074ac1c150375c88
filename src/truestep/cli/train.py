"""`truestep train` and `truestep resume`."""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from truestep.cli.arguments import Data, Nproc, Overrides, RecipeName, Run, TrustCode
from truestep.cli.launch import launch_and_exit
from truestep.cli.terminal import say, say_scores
from truestep.errors import InputError

if TYPE_CHECKING:
    from truestep.recipes.runner.branches import Parent
    from truestep.recipes.runner.plan import Plan
    from truestep.recipes.runner.run_folder import RunFolder

MaxSteps = Annotated[
    int | None,
    Option(min=1, max=2**62, metavar="N", help="Stop, and score, after N steps in all."),
]
DryRun = Annotated[
    bool, Option("--dry-run", help="Check and show the settings, and write nothing.")
]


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
    nproc: Nproc = 1,
    max_steps: MaxSteps = None,
    dry_run: DryRun = False,
) -> None:
    """Train a recipe. Running the same command again resumes it."""
    overrides = overrides or []
    if nproc > 1 and not dry_run:
        options = {"--out": out, "--data": data, "--max-steps": max_steps}
        launch_and_exit(["train", recipe, *overrides], options, nproc)

    with _importing_torch():
        from truestep.recipes.runner.mirrored import open_run
        from truestep.recipes.runner.plan import default_folder, make_plan

        folder = open_run(out or default_folder(recipe, overrides, data))
        run_config = folder.config if folder.has_started() else None
        plan = make_plan(recipe, overrides, data, run_config=run_config)
    if dry_run:
        _show_dry_run(plan, folder, None, nproc)
    else:
        _train(plan, folder, None, max_steps)


def resume(
    run: Run,
    overrides: Overrides = None,
    step: Annotated[
        int | None,
        Option(
            min=0,
            max=2**62,
            metavar="N",
            help="The checkpoint from which the branch goes on. Default: the newest.",
        ),
    ] = None,
    out: Annotated[
        str | None,
        Option(metavar="NEW", help="Make a branch in this folder or URL, and leave RUN as it is."),
    ] = None,
    data: Data = None,
    nproc: Nproc = 1,
    max_steps: MaxSteps = None,
    dry_run: DryRun = False,
    trust_code: TrustCode = False,
) -> None:
    """Go on with a run, or with a branch of it. Only the settings that are named change."""
    overrides = overrides or []
    if step is not None and out is None:
        raise InputError(
            f"--step makes a branch, so that {run} keeps its later steps. Add --out NEW."
        )
    if nproc > 1 and not dry_run:
        options = {"--step": step, "--out": out, "--data": data, "--max-steps": max_steps}
        launch_and_exit(
            ["resume", str(run), *overrides, *["--trust-code"] * trust_code], options, nproc
        )

    with _importing_torch():
        from truestep.recipes.runner.branches import new_parent
        from truestep.recipes.runner.mirrored import open_run
        from truestep.recipes.runner.trained import open_started, read_plan

        folder, parent = open_started(run), None
        if out is not None:
            folder, original = open_run(out), folder
            parent = new_parent(original, step, folder)
        configured = parent.folder if parent and not folder.has_started() else folder
        plan = read_plan(configured, overrides, data, trust_code)
    if dry_run:
        _show_dry_run(plan, folder, parent, nproc)
    else:
        _train(plan, folder, parent, max_steps)


def _show_dry_run(plan: Plan, folder: RunFolder, parent: Parent | None, nproc: int) -> None:
    from truestep.recipes.runner.dry_run import dry_run

    say(dry_run(plan, folder, nproc, parent))


def _train(plan: Plan, folder: RunFolder, parent: Parent | None, max_steps: int | None) -> None:
    """Train or resume the run unless it has finished, then print its scores and write its report.

    `plan` has the recipe's name and settings. `parent` is the other run's checkpoint to start from,
    if this run is a new branch.
    """
    from truestep.recipes.common.files import is_main_process
    from truestep.recipes.runner import training
    from truestep.report.live import LiveReport
    from truestep.report.page import is_final, write_report

    def say_summary(summary: dict[str, Any]) -> None:
        say(f"Scores at step {summary['step']}:")
        say_scores(summary["eval"])

    def conclude(summary: dict[str, Any]) -> None:
        say_summary(summary)
        if is_main_process():
            write_report([folder.path], folder.report)

    say(f"Run folder: {folder.location}")
    if finished := training.finished_summary(plan, folder, max_steps):
        say_summary(finished)
        if is_main_process():
            folder.fetch(folder.report)
            if not is_final(folder.report):
                with folder.claimed():
                    write_report([folder.path], folder.report)
    else:
        live_report = LiveReport(folder.path, folder.report)
        training.train(plan, folder, max_steps, [live_report], parent, conclude)
    if is_main_process():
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
