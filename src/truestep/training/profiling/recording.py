"""The profile of consecutive steps: their parts, layers, FLOPs and memory, and a trace."""

import contextlib
from pathlib import Path
from typing import Any

from truestep.training.own_loop import OwnLoop
from truestep.training.profiling.flops import FlopMeter
from truestep.training.profiling.parts import PartTimer
from truestep.training.profiling.timeline import PARTS, Place, Timeline
from truestep.training.profiling.trace import Trace
from truestep.training.run import Run


class Recording:
    """Profiles the steps of a run from `start` to `finish`. Call both between two steps.

    Create it a step before `start` where possible, so that it sees the end of that step.
    """

    def __init__(self, run: Run, meter: FlopMeter) -> None:
        self._run, self._meter, self._ranks = run, meter, run.runner.engine.ranks
        self._timeline = Timeline(self._ranks.device)
        self._timer = PartTimer(run, self._timeline, self._untraced)
        self._trace: Trace | None = None
        self._flops: list[float] = []

    @property
    def steps(self) -> list[int]:
        """The numbers of the steps that have been profiled."""
        return self._timeline.steps

    @property
    def has_started(self) -> bool:
        return self._trace is not None

    def start(self, *, is_after_step: bool) -> None:
        """Begin to profile the next step. `is_after_step` is False before a run's first step."""
        if self._trace is None:
            self._meter.count_all()
            self._trace = Trace(self._ranks.device)
        is_in_users_loop = isinstance(self._run, OwnLoop) and not is_after_step
        part = "data" if is_in_users_loop else "hooks"
        self._timeline.start(self._run.runner.counters.steps + 1, part)

    def end_step(self) -> None:
        """End the step that has just run, together with its hooks."""
        self._timeline.end_step(self._run.runner.counters.steps)
        if self._meter.flops is not None:
            self._flops.append(self._meter.flops)

    def _untraced(self) -> contextlib.AbstractContextManager[Any]:
        return self._trace.paused() if self._trace else contextlib.nullcontext()

    def finish(self, trace_path: Path) -> dict[str, Any] | None:
        """Stop, write the trace, and return the figures. Return None if no step has ended."""
        self._timeline.stop()
        self._timer.close()
        peak_memory = self._ranks.device.peak_memory_bytes()  # Writing the trace takes memory.
        has_trace = self._trace is not None and self._trace.stop(trace_path if self.steps else None)
        if not self.steps:
            return None
        by_place, timer = self._timeline.seconds(), self._timer
        seconds = {p: sum((s for (q, _), s in by_place.items() if q == p), 0.0) for p in PARTS}
        return {
            "steps": [self.steps[0], self.steps[-1]],
            "device": self._ranks.device.name,
            "step_seconds": sum(seconds.values()),
            "seconds": seconds,
            "flops_per_step": round(sum(self._flops) / len(self._flops)) if self._flops else None,
            "peak_memory_bytes": peak_memory,
            "operators_per_step": round(timer.operators / len(self.steps)),
            "replayed_steps": timer.replayed_steps,
            "is_compiled": timer.layers.has_compiled,
            "trace": trace_path.name if has_trace else None,
            "layers": self._layers(by_place),
        }

    def _layers(self, by_place: dict[Place, float]) -> list[dict[str, Any]]:
        """Return an entry for each module that has run, with the slowest first."""
        layers: list[dict[str, Any]] = [
            {"name": path, "type": kind}
            | {part: by_place.get((part, path), 0.0) for part in ("forward", "backward")}
            for path, kind in self._timer.layers.kinds.items()
            if ("forward", path) in by_place
        ]
        return sorted(layers, key=lambda layer: -layer["forward"] - layer["backward"])
