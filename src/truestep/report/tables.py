"""The contents of the report's tables, formatted as strings."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from pathlib import Path

import numpy as np

from truestep.callbacks.reporter import format_bytes
from truestep.report.runs import Run, Start
from truestep.report.spikes import StepOutliers

ABSENT = "·"
_HEADLINE_SCORES = 4
_MOST_IN_A_NAME = 3
_MOST_BAD_STEPS = 10
_LEADING_KEYS = ("recipe", "model")
_PATH_KEYS = ("recipe", "model", "data", "dataset", "pretrained")


@dataclass
class Comparison:
    """A titled table that has a row for each name and a column for each run."""

    title: str
    rows: dict[str, list[str]]


def overview(runs: Sequence[Run]) -> dict[str, list[str]]:
    """Return the overview table as {heading: one cell per run}: totals, then the main scores."""
    scores = _side_by_side([_scores(run) for run in runs])
    general = sorted(scores, key=lambda name: (name.count("/"), name.endswith("loss")))
    by_class = {name for run in runs for _, name in run.scores if "/" in name}
    general = [name for name in general if name not in by_class][:_HEADLINE_SCORES]
    headline = {name: scores[name] for name in general}
    return _side_by_side([_totals(run) for run in runs]) | {
        f"eval {name}": values for name, values in headline.items()
    }


def differences(runs: Sequence[Run]) -> Comparison:
    """Return a table of the settings, versions and devices that differ between the runs."""
    described = [_describe(run.starts[-1]) if run.starts else {} for run in runs]
    rows = _side_by_side([run.config | start for start, run in zip(described, runs, strict=True)])
    differing = {name: values for name, values in rows.items() if len(set(values)) > 1}
    return Comparison("Settings that differ", differing)


def names_by_difference(runs: Sequence[Run], folders: Sequence[str]) -> list[str]:
    """Return a name for each run, such as "lr=0.1 model=cnn", from the settings that differ.

    If only a few settings differ, the names show them all. Otherwise they show only the settings
    that help to tell the runs apart. A name that is empty or not unique gets the run's folder.
    """
    rows = _side_by_side([run.config for run in runs])
    rows = {key: values for key, values in rows.items() if len(set(values)) > 1}
    rows = dict(sorted(rows.items(), key=lambda row: row[0] not in _LEADING_KEYS))
    chosen: list[list[str]] = [[] for _ in runs]
    for key, values in rows.items():
        texts = [Path(value).name if key in _PATH_KEYS else value for value in values]
        longer = [[*parts, f"{key}={text[:40]}"] for parts, text in zip(chosen, texts, strict=True)]
        tells_more_apart = len(set(map(tuple, longer))) > len(set(map(tuple, chosen)))
        if tells_more_apart or len(rows) <= _MOST_IN_A_NAME:
            chosen = longer
    names = [" ".join(p for p in parts if not p.endswith(f"={ABSENT}")) for parts in chosen]
    return [
        name if name and names.count(name) == 1 else f"{name} ({folder})" if name else folder
        for name, folder in zip(names, folders, strict=True)
    ]


def cell(value: str | float | None) -> str:
    """Format a cell of a table that a recipe adds to the report. A float gets three decimals."""
    if isinstance(value, float):
        return f"{value:.3f}"
    return ABSENT if value is None else value if isinstance(value, str) else f"{value:,}"


def details(runs: Sequence[Run]) -> list[Comparison]:
    """Return the full tables of settings, trainer options, platform and scores, unless empty."""
    latest = [run.starts[-1] if run.starts else None for run in runs]
    sections = {
        "Recipe settings": [run.config for run in runs],
        "Trainer options, as resolved": [start.settings if start else {} for start in latest],
        "Versions and device": [start.platform if start else {} for start in latest],
        "Latest scores": [_scores(run) for run in runs],
    }
    return [
        Comparison(title, _side_by_side(values))
        for title, values in sections.items()
        if any(values)
    ]


def origin(run: Run, runs: Mapping[str, Run]) -> str:
    """Return "<parent>, at step N" for a run branched from another's checkpoint, else `ABSENT`.

    The parent is called by its key in `runs` if it is there, and otherwise by its folder's name.
    """
    if run.parent is None:
        return ABSENT
    return f"{run.parent_among(runs) or run.parent.name}, at step {run.parent.step:,}"


def resumes(run: Run, runs: Mapping[str, Run]) -> list[tuple[str, str, str]]:
    """Return a row for each resume of the run: the step, the time, and the changed settings.

    A run that was branched from another's checkpoint gets a row for its first start too. That is
    compared with the parent's settings, if the parent is among `runs`.
    """
    rows, parent = [], run.parent_among(runs)
    before = [s for s in runs[parent].starts if s.step < run.first_step] if parent else []
    for earlier, start in pairwise([before[-1] if before else None, *run.starts]):
        if start is not None and start.step:
            both = _side_by_side([_describe(earlier or start), _describe(start)])
            changes = [f"{name}: {old} → {new}" for name, (old, new) in both.items() if old != new]
            when = datetime.fromtimestamp(start.time, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
            unchanged = "nothing" if earlier else ABSENT
            rows.append((f"{start.step:,}", when, "; ".join(changes) or unchanged))
    return rows


def bad_steps(run: Run) -> tuple[int, list[list[str]]]:
    """Return how many steps had a gradient spike or were not finite, and rows for the worst ten.

    A row has the step, its outcome, loss, gradient norm and typical gradient norm, and the names of
    its first samples if it was skipped.
    """
    if not run.last_step:
        return 0, []
    outliers, rows = StepOutliers(run), []
    is_bad, order = outliers.is_spike | outliers.is_broken, outliers.worst_first()
    for logged in map(outliers.at, sorted(order[is_bad[order]][:_MOST_BAD_STEPS])):
        count, first = run.skipped_samples.get(logged.step, (0, []))
        more = f" and {count - len(first):,} more" if count > len(first) else ""
        figures = map(_number, (logged.loss, logged.grad_norm, logged.typical_grad_norm))
        rows.append([str(logged.step), logged.outcome, *figures, ", ".join(first) + more or ABSENT])
    return int(is_bad.sum()), rows


def _describe(start: Start) -> dict[str, str]:
    return start.settings | start.platform | {"total steps": str(start.total_steps or "unknown")}


def _side_by_side(columns: Sequence[dict[str, str]]) -> dict[str, list[str]]:
    """Merge one dict per run into {name: one value per run}, with `ABSENT` for missing names."""
    names = dict.fromkeys(name for column in columns for name in column)
    return {name: [column.get(name, ABSENT) for column in columns] for name in names}


def _scores(run: Run) -> dict[str, str]:
    return {
        f"{eval_set}/{name}" if eval_set else name: _number(score)
        for (eval_set, name), score in run.scores.items()
    }


def _totals(run: Run) -> dict[str, str]:
    steps, total = run.steps, run.total_steps
    seconds = np.nansum(steps["seconds"])
    finished = run.last_step >= total if total else run.final_scores is not None
    state = "cut short" if run.cut_short else "finished" if finished else "unfinished"
    totals = {
        "state": "stopped early" if run.stopped_early else state,
        "steps": f"{run.last_step:,}" + (f" of {total:,}" if total and not finished else ""),
        "skipped": f"{int(steps['skipped'].sum()):,}",
        "time in steps": str(timedelta(seconds=round(seconds))),
    }
    if seconds > 0:
        totals["samples/s"] = _number(np.nansum(steps["samples"]) / seconds)
        if run.has_other_items:
            totals["items/s"] = _number(run.rate("items"))
        if math.isfinite(mfu := run.rate("seconds_at_peak")):
            totals["MFU"] = f"{mfu:.1%}"
        totals["data wait"] = f"{run.data_wait:.0%}"
    if peak := np.nan_to_num(steps["peak_memory_bytes"]).max(initial=0):
        totals["peak memory"] = format_bytes(peak)
    return totals


def _number(value: float) -> str:
    if not math.isfinite(value):
        return "not finite"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
