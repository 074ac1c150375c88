"""Reading what a run has written so far."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from pydantic_core import from_json
from ruamel.yaml import YAML, YAMLError

from truestep.errors import InputError

LOG_NAME = "metrics.jsonl"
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
MAX_CONFIG_BYTES = 1 << 20
MAX_SETTINGS = 100_000
_CHUNK_ROWS = 10_000

Scores = dict[tuple[str, str], float]
"""By evaluation set, which is "" where there is only one, and by name."""


@dataclass
class Start:
    """A start or a resume of training."""

    step: int
    total_steps: int | None
    time: float
    settings: dict[str, str]
    platform: dict[str, str]


@dataclass
class Run:
    path: Path
    steps: dict[str, np.ndarray]
    """An array for each of `COLUMNS`, with NaN where the log has null."""
    evaluations: list[tuple[int, Scores]]
    starts: list[Start]
    config: dict[str, str]
    final_scores: Scores | None

    @property
    def last_step(self) -> int:
        return int(self.steps["step"][-1]) if len(self.steps["step"]) else 0

    @property
    def total_steps(self) -> int | None:
        return self.starts[-1].total_steps if self.starts else None

    @property
    def scores(self) -> Scores:
        """The newest scores. A summary is stale once a finished run has been extended."""
        latest = self.evaluations[-1][1] if self.evaluations else {}
        return latest | (self.final_scores or {})


def read_run(path: Path) -> Run:
    """Read a run folder, or a log on its own. The run may still be in progress."""
    log = path / LOG_NAME if path.is_dir() else path
    if not log.is_file():
        found = f"has no {LOG_NAME}" if path.is_dir() else "does not exist"
        raise InputError(
            f"{str(path)!r} {found}. Give the folder of a run that has begun to train, "
            "or a file that JsonLinesLog wrote."
        )
    run = _read_log(log)
    if path.is_dir():
        run.path = path
        config, summary = path / "config.yaml", path / "summary.json"
        if config.is_file():
            run.config = _read_config(config)
        if summary.is_file():
            run.final_scores = _read_final_scores(summary, run.last_step)
    return run


def _read_log(path: Path) -> Run:
    pick = itemgetter(*COLUMNS)
    chunks, rows = [], []
    evaluations, starts = [], []
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            try:
                # Several times as fast as the standard library's parser.
                row = from_json(line)
                event = row["event"]
                if event == "step":
                    rows.append(pick(row))
                    if len(rows) == _CHUNK_ROWS:
                        chunks.append(np.array(rows, dtype=float))
                        rows.clear()
                elif event == "eval":
                    evaluations.append((int(row["step"]), _scores(row["eval"])))
                elif event in ("start", "resume"):
                    starts.append(_start(row))
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                # A line without its end is being written now, or was when the run was killed.
                if line.strip() and line.endswith("\n"):
                    raise InputError(
                        f"{path}:{number}: not a row of a truestep log ({error!r}). "
                        "If the file is such a log, delete that line."
                    ) from error
    try:
        chunks.append(np.array(rows, dtype=float).reshape(-1, len(COLUMNS)))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path}: a step holds something other than numbers ({error}).") from error
    steps = dict(zip(COLUMNS, np.concatenate(chunks).T, strict=True))
    return Run(path, steps, evaluations, starts, {}, None)


def _start(row: dict[str, Any]) -> Start:
    machine = {"device": row["device"], "ranks": row["world_size"], "threads": row["threads"]}
    return Start(
        step=int(row["step"]),
        total_steps=row["total_steps"] and int(row["total_steps"]),
        time=float(row["time"]),
        settings=_as_text(row["settings"]),
        platform=_as_text(row["versions"] | machine),
    )


def _scores(scores: Mapping[str, Any], eval_set: str = "") -> Scores:
    found: Scores = {}
    for name, value in scores.items():
        if isinstance(value, Mapping):
            found |= _scores(value, f"{eval_set}/{name}" if eval_set else name)
        elif value is None or isinstance(value, int | float):
            found[eval_set, name] = math.nan if value is None else float(value)
    return found


def _read_final_scores(path: Path, last_step: int) -> Scores | None:
    try:
        summary = from_json(path.read_text(encoding="utf-8-sig"))
        if summary.get("step", last_step) < last_step:
            return None
        return _scores(summary.get("eval") or {})
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged ({error}). Delete it to report without it.") from error


def _read_config(path: Path) -> dict[str, str]:
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise ValueError(f"it is larger than {MAX_CONFIG_BYTES:,} bytes")
        return _as_text(YAML(typ="safe").load(path.read_text(encoding="utf-8-sig")) or {})
    except (YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"Can't read {path}: {error}. Delete it to report without it.") from error


def _as_text(settings: Any) -> dict[str, str]:
    """Nested settings on one level, under dotted names, as they would be typed."""
    if not isinstance(settings, Mapping):
        raise ValueError("settings must be a mapping of names to values")
    # YAML's aliases let a short file stand for an endless one.
    budget = iter(range(MAX_SETTINGS))

    def spell(value: Any) -> str:
        if next(budget, None) is None:
            raise ValueError(f"it holds more than {MAX_SETTINGS:,} values")
        if isinstance(value, Mapping):
            return "{" + ", ".join(f"{key}: {spell(item)}" for key, item in value.items()) + "}"
        if isinstance(value, list | tuple):
            return "[" + ", ".join(map(spell, value)) + "]"
        if isinstance(value, bool):
            return str(value).lower()
        return "null" if value is None else str(value)

    def walk(mapping: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, str]]:
        for key, value in mapping.items():
            if isinstance(value, Mapping) and value:
                yield from walk(value, f"{prefix}{key}.")
            else:
                yield f"{prefix}{key}", spell(value)

    return dict(walk(settings, ""))
