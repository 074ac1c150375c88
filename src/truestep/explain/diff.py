"""Comparing two runs by their logs, checkpoints and settings."""

from collections.abc import Iterator, Mapping

from truestep.errors import InputError
from truestep.explain.parting import Comparison, step_rows
from truestep.explain.retraining import saved_steps, start_of, state_at, steps_text
from truestep.recipes.runner.run_folder import RunFolder
from truestep.report.runs import Run, read_run


def diff_runs(one: RunFolder, other: RunFolder) -> tuple[bool, list[str]]:
    """Return whether two runs agree in the steps that both have logged, and lines that say how.

    Either may also be a lone log.
    """
    for folder in (one, other):
        folder.fetch(folder.metrics)
        if not (folder.metrics if folder.path.is_dir() else folder.path).is_file():
            found = "has no log" if folder.has_started() else "is neither a run nor a log"
            raise InputError(
                f"{folder.location} {found}. Give the folder of a run that has begun to train, or "
                "a file that JsonLinesLog wrote."
            )
    runs = read_run(one.path), read_run(other.path)
    comparison = _compare_logs(*runs)
    if comparison.parted_at is None and not comparison.steps:
        raise InputError(f"{one.location} and {other.location} have logged no step in common.")
    steps = comparison.steps
    saved = saved_steps(one) & saved_steps(other) if comparison.parted_at is None else ()
    for step in sorted(saved, reverse=True):
        if (state := state_at(one, step)) and (other_state := state_at(other, step)):
            comparison.add_states(step, state, other_state)
            break

    lines = comparison.findings or [f"They agree in {steps_text(steps[0], steps[-1])}."]
    if comparison.parted_at is None and comparison.weights_agreed_at is not None:
        lines += [f"Their weights after step {comparison.weights_agreed_at} have the same bits."]
    if runs[0].last_step != runs[1].last_step:
        lines += [f"They end at steps {runs[0].last_step} and {runs[1].last_step}."]
    step = comparison.parted_at or steps[-1]
    differences = list(_differences(*(_settings_at(run, step) for run in runs)))
    lines += ["", "These settings and versions differ:" if differences else "No setting differs."]
    return comparison.parted_at is None, lines + differences


def _compare_logs(*runs: Run) -> Comparison:
    rows, others = map(step_rows, runs)
    comparison, row, other = Comparison(), next(rows, None), next(others, None)
    while row and other and comparison.parted_at is None:
        step, other_step = row["step"], other["step"]
        if step == other_step:
            comparison.add_step(row, other)
        row = next(rows, None) if step <= other_step else row
        other = next(others, None) if other_step <= step else other
    return comparison


def _settings_at(run: Run, step: int) -> dict[str, str]:
    """Return the run's keys, and the options, versions and device with which it took `step`."""
    start = start_of(run, step)
    return run.config | (start.settings | start.platform if start else {})


def _differences(one: Mapping[str, str], other: Mapping[str, str]) -> Iterator[str]:
    for name in {**one, **other}:
        if one.get(name, "null") != other.get(name, "null"):
            yield f"  {name}: {one.get(name, 'unset')} and {other.get(name, 'unset')}"
