"""The settings with which a run took its earlier steps, before a resume changed them.

A resume that changes settings at step N first copies `config.yaml` to `config.until-N.yaml`.
"""

import copy
from functools import partial
from pathlib import Path

from truestep.recipes.common.files import write_whole
from truestep.recipes.config.yaml_file import read_yaml, to_yaml
from truestep.recipes.runner.plan import Plan
from truestep.recipes.runner.run_folder import EARLIER_CONFIGS, RunFolder


def as_at_step(run: RunFolder, step: int) -> RunFolder:
    """Return `run`, with a `config` that has the settings with which it went on from `step`."""
    run.fetch(run.path / EARLIER_CONFIGS)
    view = copy.copy(run)
    view.config = next((path for until, path in _earlier(run) if until > step), run.config)
    return view


def steps_of_changes(run: RunFolder) -> list[int]:
    """Return the steps after which a resume has changed the run's settings, in rising order."""
    run.fetch(run.path / EARLIER_CONFIGS)
    return [until for until, _ in _earlier(run)]


def keep_earlier_config(run: RunFolder, plan: Plan, step: int) -> None:
    """Keep the settings of the steps up to `step`, from which the run goes on with `plan`.

    The new places of files that have moved are written into all the earlier configs.
    """
    changes = run.changes_in(plan) if step else {}
    moves = [key for key in changes if run.are_moves([key], plan)]
    # A run that has lost a checkpoint takes some steps again, with the present settings.
    reaching = [path for until, path in _earlier(run) if until >= step]
    kept = run.path / EARLIER_CONFIGS.replace("*", str(step))
    if step and (reaching or len(moves) < len(changes)):
        _write(kept, next(iter(reaching), run.config).read_bytes())
    for path in reaching:
        if path != kept:
            path.unlink()
    present = plan.heading | plan.settings.model_dump(mode="json")
    places = {name: present[name] for name in (key.partition(".")[0] for key in moves)}
    for _, path in _earlier(run) if places else ():
        _write(path, to_yaml(read_yaml(path).values | places).encode())


def _earlier(run: RunFolder) -> list[tuple[int, Path]]:
    """Return each earlier config with the last step that it was used for, oldest first."""
    found = {path: path.stem.rpartition("-")[2] for path in run.path.glob(EARLIER_CONFIGS)}
    return sorted((int(until), path) for path, until in found.items() if until.isdecimal())


def _write(path: Path, contents: bytes) -> None:
    write_whole(path, partial(Path.write_bytes, data=contents))
