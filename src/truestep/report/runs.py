"""Reading a run's log, settings, summary and findings, even while the run is in progress."""

import json
import math
from array import array
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from pydantic_core import from_json

from truestep.errors import InputError
from truestep.migrations.run_folders import migrate_config
from truestep.recipes.common.findings import FILE_NAME, Finding, Findings, Gallery
from truestep.recipes.config.given import flatten
from truestep.recipes.config.yaml_file import read_yaml
from truestep.report.images import galleries

LOG_NAME = "metrics.jsonl"
PARENT_NAME = "parent.json"
MOST_SAMPLES = 4
COLUMNS = (
    "step",
    "loss",
    "skipped",
    "loss_scale",
    "grad_norm",
    "lr",
    "samples",
    "seconds",
    "data_seconds",
)
OPTIONAL_COLUMNS = ("items", "peak_memory_bytes", "mfu")
"""The columns that a step's row may lack."""

Scores = dict[tuple[str, str], float]
"""Scores keyed by (evaluation set, score name). The set is "" if the run has only one."""


@dataclass
class Start:
    """One start or resume of training: its step, Unix time, trainer options and platform."""

    step: int
    total_steps: int | None
    time: float
    settings: dict[str, str]
    platform: dict[str, str]


@dataclass
class Parent:
    """The run from whose checkpoint another run was started, as a branch.

    It has the parent's folder name, the checkpoint's step, and the Unix time of the parent's first
    start, which identifies the parent's log.
    """

    name: str
    step: int
    log_time: float | None


@dataclass
class Run:
    """Everything that the report shows about one run, as read from the run's files."""

    steps: dict[str, np.ndarray]
    """For each name of a column, an array with one value per step. A null or a gap is NaN."""
    evaluations: list[tuple[int, Scores]]
    starts: list[Start]
    terms: dict[str, np.ndarray]
    """Each named loss term's value per step, aligned with `steps`. A missing value is NaN."""
    values: dict[str, dict[int, float]]
    """The numbers that callbacks have logged, by name and then by step."""
    images: list[Gallery]
    skipped_spikes: list[int]
    """The steps that `skip_spikes` has skipped."""
    skipped_samples: dict[int, tuple[int, list[str]]]
    """For each skipped step, the number of its samples in the log, and the first few names."""
    checksums: dict[int, dict[str, Any]] = field(default_factory=dict)
    """The "grad_checksum" and the "fingerprint" of each step that has either."""
    findings: list[Finding] = field(default_factory=list)
    config: dict[str, str] = field(default_factory=dict)
    final_scores: Scores | None = None
    stopped_early: bool = False
    cut_short: bool = False
    """Whether `--max-steps` ended the run before its last epoch or item."""
    parent: Parent | None = None

    @property
    def first_step(self) -> int:
        """The number of steps before the log's first row. It is 0 unless training began elsewhere.

        For example, a run that was branched from another's checkpoint starts at that step.
        """
        return int(self.steps["step"][0]) - 1 if len(self.steps["step"]) else 0

    def parent_among(self, runs: Mapping[str, "Run"]) -> str | None:
        """Return the key in `runs` of the run that this one was branched from, or None.

        The parent is recognised by the start time in its log, so its folder may have been renamed.
        """
        began = self.parent and self.parent.log_time
        return next(
            (n for n, run in runs.items() if run.starts and run.starts[0].time == began), None
        )

    @property
    def last_step(self) -> int:
        return int(self.steps["step"][-1]) if len(self.steps["step"]) else 0

    @property
    def total_steps(self) -> int | None:
        return self.starts[-1].total_steps if self.starts else None

    @property
    def data_wait(self) -> float:
        """The fraction of the total step time that was spent waiting for data."""
        seconds = np.nansum(self.steps["seconds"])
        return min(np.nansum(self.steps["data_seconds"]) / seconds, 1) if seconds > 0 else 0

    def rate(self, column: str) -> float:
        """Return a column's sum a second over the steps that have it, or NaN if there are none."""
        is_known = np.isfinite(self.steps[column])
        seconds = np.nansum(self.steps["seconds"][is_known])
        return self.steps[column][is_known].sum() / seconds if seconds > 0 else math.nan

    @property
    def has_other_items(self) -> bool:
        """Whether the loss is a mean over something other than samples, such as tokens."""
        items = self.steps["items"]
        return bool((np.isfinite(items) & (items != self.steps["samples"])).any())

    @property
    def scores(self) -> Scores:
        """The last evaluation's scores, updated with the final scores in the summary."""
        latest = self.evaluations[-1][1] if self.evaluations else {}
        return latest | (self.final_scores or {})


def find_runs(folder: Path) -> list[Path]:
    """Return the run folders one or two levels below `folder`, or [] if it is itself a run."""
    if not folder.is_dir() or (folder / LOG_NAME).exists():
        return []
    logs = [*folder.glob(f"*/{LOG_NAME}"), *folder.glob(f"*/*/{LOG_NAME}")]
    return sorted(log.parent for log in logs)


def read_run(path: Path) -> Run:
    """Read a run folder, or a lone log file. The run may still be in progress."""
    log = path / LOG_NAME if path.is_dir() else path
    if not log.is_file():
        found = f"has no {LOG_NAME}" if path.is_dir() else "does not exist"
        raise InputError(
            f"{str(path)!r} {found}. Give the folder of a run that has begun to train, "
            "a folder of such runs, or a file that JsonLinesLog wrote."
        )
    run = _read_log(log)
    if path.is_dir():
        config, summary = path / "config.yaml", path / "summary.json"
        if config.is_file():
            run.config = _as_text(migrate_config(read_yaml(config).values))
        if summary.is_file():
            _add_summary(run, summary)
        if (path / FILE_NAME).is_file():
            _add_findings(run, path / FILE_NAME)
        if (path / PARENT_NAME).is_file():
            run.parent = _read_parent(path / PARENT_NAME)
    return run


def _read_log(path: Path) -> Run:
    pick, names = itemgetter(*COLUMNS), (*COLUMNS, *OPTIONAL_COLUMNS)
    figures = array("d")
    evaluations, starts, spikes = [], [], []
    samples: dict[int, tuple[int, list[str]]] = {}
    checksums: dict[int, dict[str, Any]] = {}
    terms: dict[str, array[float]] = defaultdict(lambda: array("d"))  # row, value, row, ...
    values: dict[str, dict[int, float]] = defaultdict(dict)
    images: dict[str, dict[int, str]] = defaultdict(dict)
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            try:
                # pydantic's JSON parser is several times as fast as the standard library's.
                row = from_json(line)
                event = row["event"]
                if event == "step":
                    picked = (*pick(row), *map(row.get, OPTIONAL_COLUMNS))
                    figures.fromlist([math.nan if x is None else x for x in picked])
                    if row["skipped"]:
                        spikes += [int(row["step"])] if row.get("spike") else []
                        samples[int(row["step"])] = _samples(row)
                    if keys := row.keys() & ("grad_checksum", "fingerprint"):
                        checksums[int(row["step"])] = {key: row[key] for key in keys}
                    for name, value in (row.get("terms") or {}).items():
                        terms[name].fromlist([len(figures) // len(names) - 1, _number(value)])
                elif event == "value":
                    values[str(row["name"])][int(row["step"])] = _number(row["value"])
                elif event == "image":
                    images[str(row["name"])][int(row["step"])] = str(row["path"])
                elif event == "eval":
                    evaluations.append((int(row["step"]), _scores(row["eval"])))
                elif event in ("start", "resume"):
                    starts.append(_start(row))
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                # A line with no newline is still being written, or the run was killed during it.
                if line.strip() and line.endswith("\n"):
                    raise InputError(
                        f"{path}:{number}: not a row of a truestep log ({error!r}). "
                        "If the file is such a log, delete that line."
                    ) from error
    columns = np.frombuffer(figures).reshape(-1, len(names)).T
    steps = dict(zip(names, columns, strict=True))
    steps["seconds_at_peak"] = steps["mfu"] * steps["seconds"]
    return Run(
        steps,
        evaluations,
        starts,
        terms={name: _by_row(pairs, columns.shape[1]) for name, pairs in terms.items()},
        values=dict(values),
        images=list(galleries(path.parent, images)),
        skipped_spikes=spikes,
        skipped_samples=samples,
        checksums=checksums,
    )


def _samples(row: dict[str, Any]) -> tuple[int, list[str]]:
    """Return how many samples a step's log row lists, and the names of the first few."""
    indices = row.get("sample_indices") or []
    pairs = zip(indices[:MOST_SAMPLES], row.get("sample_names") or indices, strict=False)
    return len(indices), [str(index if name is None else name) for index, name in pairs]


def _number(value: float | None) -> float:
    return math.nan if value is None else float(value)


def _by_row(pairs: "array[float]", rows: int) -> np.ndarray:
    """Turn flattened (row, value) pairs into an array of length `rows`, with NaN elsewhere."""
    indices, values = np.frombuffer(pairs).reshape(-1, 2).T
    column = np.full(rows, np.nan)
    column[indices.astype(int)] = values
    return column


def _start(row: dict[str, Any]) -> Start:
    machine = {key: row[key] for key in ("device", "world_size", "threads")}
    return Start(
        step=int(row["step"]),
        total_steps=row["total_steps"] and int(row["total_steps"]),
        time=float(row["time"]),
        settings=_as_text(row["settings"]),
        platform=_as_text(row["versions"] | machine),
    )


def _scores(scores: Mapping[str, Any], eval_set: str = "") -> Scores:
    """Flatten nested evaluation results to their scalar scores. Lists are left out."""
    found: Scores = {}
    for name, value in scores.items():
        if isinstance(value, Mapping):
            found |= _scores(value, f"{eval_set}/{name}" if eval_set else name)
        elif value is None or isinstance(value, int | float):
            found[eval_set, name] = _number(value)
    return found


def _add_summary(run: Run, path: Path) -> None:
    try:
        summary = from_json(path.read_text(encoding="utf-8-sig"))
        # The summary is stale if the run was resumed and trained past the summary's step.
        if summary.get("step", run.last_step) >= run.last_step:
            run.final_scores = _scores(summary.get("eval") or {})
            run.stopped_early = bool(summary.get("stopped"))
            epochs = run.config.get("epochs", "")
            run.cut_short = epochs.isdecimal() and summary.get("epoch", math.inf) < int(epochs)
            if "max_items" in summary:
                run.cut_short = summary["items"] < summary["max_items"]
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged ({error}). Delete it to report without it.") from error


def _add_findings(run: Run, path: Path) -> None:
    try:
        findings = Findings.model_validate_json(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path} is damaged. Delete it to report without it.") from error
    if findings.step >= run.last_step:
        run.findings = findings.sections


def _read_parent(path: Path) -> Parent:
    try:
        record = from_json(path.read_text(encoding="utf-8-sig"))
        return Parent(Path(record["run"]).name, int(record["step"]), record["log_time"])
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"{path} is damaged. Delete it to report without it.") from error


def _as_text(settings: Mapping[str, Any]) -> dict[str, str]:
    """Flatten nested settings to dotted keys, with each value written as a user would type it."""
    return {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in flatten(settings).items()
    }
