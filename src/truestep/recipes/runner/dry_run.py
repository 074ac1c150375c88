"""`--dry-run`: check all that can be checked without training, and show the settings."""

import contextlib
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from truestep.recipes.common.base import Recipe
from truestep.recipes.common.files import RunFiles
from truestep.recipes.common.schedule import schedule_of
from truestep.recipes.config.yaml_file import to_yaml
from truestep.recipes.runner import assembly
from truestep.recipes.runner.branches import Parent
from truestep.recipes.runner.parallelism import describe_plan
from truestep.recipes.runner.plan import Plan
from truestep.recipes.runner.run_folder import RunFolder
from truestep.recipes.runner.trained import stopping_at_conflicts

_STEPS_WITHOUT_DATA = 100
"""The steps in an epoch that the schedule is built for when no data is given."""
_COMMENT_COLUMN = 34


def dry_run(plan: Plan, folder: RunFolder, ranks: int = 1, parent: Parent | None = None) -> str:
    """Build what training would build, without training, and return the settings as YAML text.

    Comments in it describe each key, and what was built. Nothing is written to `folder`. `ranks` is
    the command's `--nproc`, for `strategy=plan`. `parent` is given if the run would start from
    another run's checkpoint.
    """
    earlier = parent.folder if parent else folder
    changes = earlier.changes_in(plan) if earlier.has_started() else {}
    earlier.show_notices(plan)
    # Standard output gets only the YAML, so that it can be saved as a settings file.
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        files = RunFiles(Path(scratch))
        files.run_folder, kept = folder.path, earlier.run_files()
        files.is_dry_run = True
        if earlier.has_started():  # Its classes and its holdout decide how the data is read.
            for path in filter(Path.is_file, kept.folder.glob("[!.]*")):
                shutil.copyfile(path, files.folder / path.name)
        recipe = earlier.create_recipe(plan, 1, files)
        with stopping_at_conflicts(files, earlier, plan):
            notes = list(recipe.dry_run())
        assembly.build_checkpoint(plan.settings, Path(scratch))
        assembly.build_trackers(plan.settings, folder.path.name)
        notes += _build_all(recipe, ranks, kept)
    notes += [f"This would change the run's {change}." for change in changes.values()]
    if parent:
        notes.append(f"It would go on from {parent.checkpoint}, as a branch.")
    notes.append(f"The run would be in {folder.location}")

    values = plan.settings.model_dump(mode="json")
    given = {key: values.pop(key) for key in plan.given_keys if key in values}
    model = type(plan.settings)
    lines = [to_yaml(plan.heading)]
    if given:
        lines += ["# What you set", *_described(given, model), ""]
    lines += ["# The other keys" if given else "# The keys", *_described(values, model), ""]
    return "\n".join([*lines, *(f"# {line}".rstrip() for line in "\n".join(notes).splitlines())])


def _build_all(recipe: Recipe[Any], ranks: int, kept: RunFiles) -> Iterator[str]:
    """Build the network, trainer and schedule, and yield lines that say what could be built.

    `kept` has the files of the real run, which may include a saved parallelism plan to show.
    """
    settings = recipe.settings
    if not recipe.stand_in():
        recipe.trainer_options()
        yield "Without data, the network and the trainer's options were not tried."
        return
    assembly.check_followed_scores(recipe)
    from_file = isinstance(getattr(settings, "pretrained", None), Path)  # nothing is downloaded
    network = assembly.seeded_network(recipe, pretrained=from_file)
    size = sum(parameter.numel() for parameter in network.parameters())
    if settings.strategy == "plan":
        yield describe_plan(recipe, network, ranks, kept)
    trainer = assembly.assemble(recipe, network)
    if not recipe.has_data:
        steps = _STEPS_WITHOUT_DATA
        trainer.set_lr_schedule(recipe.build_schedule(steps, steps * settings.epochs))
        yield f"The network has {size:,} parameters, for made-up data."
        return
    data = recipe.train_data()
    schedule = schedule_of(recipe, trainer, data)
    if schedule.epochs is None:
        length = f"about {schedule.steps_per_epoch:,}"
    else:
        length = f"{trainer.count_steps(schedule.epochs, data):,}"
    yield f"The network has {size:,} parameters. On one rank the run has {length} steps."


def _described(values: dict[str, Any], model: type[BaseModel]) -> Iterator[str]:
    """Yield `values` as lines of YAML, with each key's description as a comment."""
    for key, value in values.items():
        first, *others = to_yaml({key: value}).splitlines()
        description = _description(model, key)
        # A comment can't follow the first line of a text that goes on in the next.
        inline = description and not (others and isinstance(value, str))
        yield f"{first:{_COMMENT_COLUMN - 2}}  # {description}" if inline else first
        yield from others


def _description(model: type[BaseModel], key: str) -> str:
    """Return a key's docstring. A field that is redeclared without one takes its base class's."""
    fields = (getattr(base, "model_fields", {}).get(key) for base in model.__mro__)
    text = next((field.description for field in fields if field and field.description), "")
    return " ".join(text.split())
