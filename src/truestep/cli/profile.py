"""`truestep profile`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from truestep.cli.arguments import Data, Nproc, Overrides, RecipeName
from truestep.cli.launch import launch_and_exit
from truestep.cli.terminal import say
from truestep.errors import InputError


def profile(
    recipe: RecipeName,
    overrides: Overrides = None,
    data: Data = None,
    steps: Annotated[
        int,
        Option(min=1, max=1000, metavar="N", help="Steps to profile, after 5 more. Default: 5."),
    ] = 5,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="The folder for the trace. Default: profiles/RECIPE-HASH."),
    ] = None,
    nproc: Nproc = 1,
) -> None:
    """Time a few steps of a recipe, and name the slow parts and the option most likely to help."""
    overrides = overrides or []
    if nproc > 1:
        options = {"--data": data, "--steps": steps, "--out": out}
        launch_and_exit(["profile", recipe, *overrides], options, nproc)

    from truestep.explain.advice import advice
    from truestep.explain.profile_text import as_lines
    from truestep.recipes.common.file_tree import is_run_folder
    from truestep.recipes.runner.plan import default_folder, make_plan
    from truestep.recipes.runner.profiling import profile_recipe

    plan, name = make_plan(recipe, overrides, data), default_folder(recipe, overrides, data).name
    folder = out or Path("profiles", name)
    if is_run_folder(folder):
        raise InputError(f"{folder} is a run's folder. Give --out another folder.")
    figures, trainer = profile_recipe(plan, folder, folder / f".{name}", steps)
    say("\n".join(as_lines(figures, trainer.world_size)))
    say(f"\nMost likely to help: {advice(figures, plan.settings, trainer)}")
    say(f"\nProfile: {folder / 'profile.json'}")
    if figures["trace"]:
        say(f"Trace:   {folder / figures['trace']}  (open it in https://ui.perfetto.dev)")
