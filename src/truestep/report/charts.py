"""The report's Plotly charts. Each chart overlays all the runs.

A figure is built as the plain data that plotly.js reads. Plotly's Python classes would take ten
times as long, to validate it, and training waits while a report is drawn.
"""

import base64
import html
import json
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from truestep.report.curves import StepBins
from truestep.report.runs import Run
from truestep.report.spikes import StepOutliers

COLOURS = ("#2563eb", "#ea580c", "#059669", "#9333ea", "#0891b2", "#a16207", "#db2777", "#64748b")
MAX_SCORE_CHARTS = 9
MAX_LOGGED_CHARTS = 24
NOTABLE_WAIT = 0.05
"""The data-wait chart is shown if any run spent at least this fraction of its time waiting."""
_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "star")
_GLYPHS = "●■◆▲★"
_LOG_AXIS_SPAN = 100


@dataclass
class Chart:
    """A figure, with the heading and the note that the page shows above it."""

    title: str
    note: str = ""
    traces: list[dict[str, Any]] = field(default_factory=list)
    layout: dict[str, Any] = field(default_factory=dict)

    def to_json(self) -> str:
        return json.dumps({"data": self.traces, "layout": self.layout}, default=_encoded)

    def set_y_axis(self, **options: Any) -> None:
        """Set these options of the y axis, other than those that are None."""
        given = {name: value for name, value in options.items() if value is not None}
        self.layout.setdefault("yaxis", {}).update(given)


def _encoded(value: np.ndarray | np.generic) -> Any:
    """Return an array as one of plotly.js's typed arrays, and a NumPy scalar as a number."""
    if not (value.ndim and value.size):
        return value.tolist()
    return {"dtype": "f8", "bdata": base64.b64encode(value.astype("<f8").tobytes()).decode()}


@dataclass
class _RunPlotter:
    """A helper that adds one run's traces to charts, in the run's colour and under its name."""

    index: int
    name: str
    run: Run
    bins: StepBins
    _curves: dict[int, dict[str, tuple[Any, Any]]] = field(default_factory=dict)
    """The x and y values of the lines that were added, by the chart's id and then by label."""

    def add(self, chart: Chart, x: Any, y: Any, label: str = "", /, **style: Any) -> None:
        if "fill" not in style and "customdata" not in style:  # Neither a band nor marks.
            self._curves.setdefault(id(chart), {})[label] = x, y
        self._add_trace(chart, x, y, label, **style)

    def _add_trace(self, chart: Chart, x: Any, y: Any, label: str, /, **style: Any) -> None:
        style.setdefault("mode", "lines")
        style["line"] = {"color": colour(self.index), "width": 1.6} | style.get("line", {})
        # Plotly interprets HTML tags and entities in a trace's name.
        name = html.escape(f"{self.name} {label}".strip(), quote=False)
        trace = {"type": "scatter", "x": x, "y": y, "name": name, "meta": self.index}
        chart.traces.append(trace | style)

    def add_fork(self, chart: Chart, parent: "_RunPlotter") -> None:
        """Draw a line from the parent run's curve to the start of each of this run's curves.

        This run was branched from a checkpoint of `parent`. A ring marks the step of that
        checkpoint.
        """
        step = self.run.first_step
        for label, (x, y) in self._curves.get(id(chart), {}).items():
            parents_x, parents_y = parent._curves.get(id(chart), {}).get(label, ((), ()))
            if len(x) and len(parents_x) and parents_x[0] <= step <= parents_x[-1]:
                self._add_trace(
                    chart,
                    np.array([step, x[0]]),
                    np.array([np.interp(step, parents_x, parents_y), y[0]]),
                    f"{label} fork".strip(),
                    mode="lines+markers",
                    marker={"symbol": "circle-open", "size": [10, 0], "opacity": 1},
                    line={"dash": "dot" if label else "solid"},
                    hoverinfo="skip",
                )

    def add_spread(self, chart: Chart, values: np.ndarray) -> None:
        """Plot each bin's mean of per-step `values`, in a band from its minimum to its maximum."""
        lowest, mean, highest = self.bins.spread(values)
        known = np.isfinite(mean)
        step = self.bins.step[known]
        if self.bins.width > 1:
            band = np.append(step, step[::-1]), np.append(lowest[known], highest[known][::-1])
            fill: dict[str, Any] = {
                "fill": "toself",
                "fillcolor": colour(self.index),
                "opacity": 0.14,
            }
            self.add(chart, *band, line={"width": 0}, hoverinfo="skip", **fill)
        self.add(chart, step, mean[known], mode="markers" if len(step) == 1 else "lines")

    def add_values(self, chart: Chart, points: dict[int, float]) -> None:
        steps = sorted(points)
        mode = "lines+markers" if len(steps) <= 60 else "lines"
        self.add(chart, np.array(steps), np.array([points[step] for step in steps]), mode=mode)

    def add_score(self, chart: Chart, score: str, eval_sets: list[str], dash: str) -> None:
        """Plot the history of the evaluation score `score`, with one trace per evaluation set."""
        history = dict(self.run.evaluations)
        # The summary adds scores that are computed only once. It may describe the best checkpoint,
        # so it must not replace the scores that were logged at the last step.
        last = self.run.last_step
        history[last] = (self.run.final_scores or {}) | history.get(last, {})
        for position, eval_set in enumerate(eval_sets):
            key = eval_set, score
            points = {step: scores[key] for step, scores in history.items() if key in scores}
            if points:
                self.add(
                    chart,
                    np.array(list(points)),
                    np.array(list(points.values())),
                    eval_set or "eval",
                    mode="lines+markers" if len(points) <= 60 else "lines",
                    line={"dash": dash},
                    marker={
                        "symbol": _SYMBOLS[position % len(_SYMBOLS)],
                        "size": 8,
                        "line": {"color": "white", "width": 1},
                    },
                )


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def draw_charts(runs: dict[str, Run]) -> list[Chart]:
    """Return the report's charts for the named runs, without charts that would show nothing."""
    plotters = [
        _RunPlotter(index, name, run, StepBins(run, runs.get(run.parent_among(runs) or "")))
        for index, (name, run) in enumerate(runs.items())
        if run.last_step
    ]
    if not plotters:
        return []
    keys = [key for plotter in plotters for key in plotter.run.scores]
    eval_sets = list(dict.fromkeys(eval_set for eval_set, _ in keys))
    key_to_sets = "  ".join(
        f"{_GLYPHS[position % len(_GLYPHS)]} {eval_set or 'evaluation'}"
        for position, eval_set in enumerate(eval_sets)
    )
    # Scores for each class, such as `iou/road`, are too many for a chart each.
    names = dict.fromkeys(name for _, name in keys if name != "loss" and "/" not in name)
    term_names = dict.fromkeys(name for plotter in plotters for name in plotter.run.terms)
    value_names = dict.fromkeys(name for plotter in plotters for name in plotter.run.values)
    alone = [name for name in names if name not in term_names and not name.endswith("_ci95")]
    scores = [Chart(name, key_to_sets) for name in alone[:MAX_SCORE_CHARTS]]
    loss = Chart("Loss", f"━ training  {key_to_sets}")
    terms = [Chart(name, loss.note if name in names else "training") for name in term_names]
    values = [Chart(name, "logged") for name in value_names]
    rate, norm = Chart("Learning rate"), Chart("Gradient norm", "before clipping")
    skips = sum(int(plotter.run.steps["skipped"].sum()) for plotter in plotters)
    scale = Chart("Loss scale", f"✕ skipped steps ({skips:,})" if skips else "no step was skipped")
    speed = Chart("Throughput", "samples a second")
    items = Chart("Items a second", "tokens or pixels that the loss covers")
    mfu = Chart("MFU", "share of the devices' peak rate")
    waiting = Chart("Waiting for data", "share of the step's time")

    for plotter in plotters:
        bins = plotter.bins
        plotter.add_spread(loss, plotter.run.steps["loss"])
        plotter.add_score(loss, "loss", eval_sets, dash="dot")
        for chart in scores:
            plotter.add_score(chart, chart.title, eval_sets, dash="solid")
        for chart in terms:
            if chart.title in plotter.run.terms:
                plotter.add_spread(chart, plotter.run.terms[chart.title])
            plotter.add_score(chart, chart.title, eval_sets, dash="dot")
        for chart in values:
            if chart.title in plotter.run.values:
                plotter.add_values(chart, plotter.run.values[chart.title])
        plotter.add(rate, *bins.outline("lr"))
        plotter.add(scale, *bins.outline("loss_scale"), line={"shape": "hv"})
        _mark_skips(plotter, scale)
        plotter.add_spread(norm, plotter.run.steps["grad_norm"])
        _mark_spikes(plotter, norm)
        plotter.add(speed, bins.step, bins.ratio("samples", "seconds"))
        plotter.add(items, bins.step, bins.ratio("items", "seconds"))
        plotter.add(mfu, bins.step, bins.ratio("seconds_at_peak", "seconds"))
        plotter.add(waiting, bins.step, bins.ratio("data_seconds", "seconds").clip(max=1))

    by_name = {plotter.name: plotter for plotter in plotters}
    for plotter in plotters:
        if parent := by_name.get(plotter.run.parent_among(runs) or ""):
            for chart in (loss, *scores, *terms, *values, rate, norm):
                plotter.add_fork(chart, parent)

    conditional = [
        (rate, _varies(rate)),
        (scale, skips or _varies(scale)),
        (norm, _varies(norm)),
        (speed, True),
        (items, any(plotter.run.has_other_items for plotter in plotters)),
        (mfu, any(plotter.run.rate("seconds_at_peak") > 0 for plotter in plotters)),
        (waiting, any(plotter.run.data_wait >= NOTABLE_WAIT for plotter in plotters)),
    ]
    charts = [loss, *scores, *[*terms, *values][:MAX_LOGGED_CHARTS]]
    charts += [chart for chart, shown in conditional if shown]
    for chart in charts:
        _lay_out(chart, plotters)
    for chart in (loss, *terms):
        _use_log_axis(chart, least_span=1)
    _use_log_axis(norm, least_span=_LOG_AXIS_SPAN)
    rate.set_y_axis(rangemode="tozero", tickformat=".3~g")
    for chart in (speed, items):
        chart.set_y_axis(rangemode="tozero", tickformat="~s", hoverformat=",.1f")
    for chart in (waiting, mfu):
        chart.set_y_axis(rangemode="tozero", tickformat=".1~%", hoverformat=".1%")
    _tick_in_powers_of_two(scale)
    return charts


def _use_log_axis(chart: Chart, least_span: float) -> None:
    """Make the y axis logarithmic if the positive values span more than a factor of `least_span`.

    A chart with a negative value stays linear. At a zero, the line drops out of the chart.
    """
    lowest, highest = _extremes(chart, only_positive=True)
    if _extremes(chart)[0] >= 0 and highest > least_span * lowest:
        decades = math.log10(highest) - math.log10(lowest)
        # Plotly's "D1" ticks every digit, and "D2" the digits 1, 2 and 5.
        digits = "D2" if decades > 1 else "D1" if decades > 0.5 else None
        ticks = math.ceil(decades / 6) if decades > 2 else digits
        chart.set_y_axis(type="log", dtick=ticks, tickformat="~g")
        chart.note += "  log scale"


def _varies(chart: Chart) -> bool:
    lowest, highest = _extremes(chart)
    return lowest < highest


def _mark_skips(plotter: _RunPlotter, chart: Chart) -> None:
    steps, scales, counts = plotter.bins.skips()
    if len(steps):
        plotter.add(
            chart,
            steps,
            scales,
            "skips",
            mode="markers",
            marker={"symbol": "x-thin", "size": 8, "line": {"color": "#dc2626", "width": 2}},
            customdata=counts,
            hovertemplate="%{customdata} from step %{x:,}",
        )


def _mark_spikes(plotter: _RunPlotter, chart: Chart) -> None:
    is_spike, skipped = StepOutliers(plotter.run).is_spike, plotter.run.steps["skipped"] > 0
    kinds = {"skipped": (skipped, "x-thin", "✕"), "applied": (~skipped, "triangle-up-open", "△")}
    for outcome, (chosen, symbol, glyph) in kinds.items():
        steps, norms, counts = plotter.bins.marks(is_spike & chosen, "grad_norm")
        if not len(steps):
            continue
        if glyph not in chart.note:
            chart.note += f"  {glyph} spike, {outcome}"
        red = {"color": "#dc2626", "line": {"color": "#dc2626", "width": 2}}
        plotter.add(
            chart,
            steps,
            norms,
            f"spikes, {outcome}",
            mode="markers",
            marker={"symbol": symbol, "size": 8, **red},
            customdata=counts,
            hovertemplate="%{customdata} from step %{x:,}, at %{y:.3g}",
        )


def _lay_out(chart: Chart, plotters: list[_RunPlotter]) -> None:
    """Apply the common style to `chart`, and draw a dashed vertical line at each resume."""
    first = min(plotter.run.first_step for plotter in plotters)
    steps = [first, first + 1.02 * (max(plotter.run.last_step for plotter in plotters) - first)]
    grid = {"gridcolor": "#eef1f5", "zeroline": False, "ticklabelstandoff": 4}
    resumes = [
        {
            "type": "line",
            "name": str(plotter.index),
            "yref": "paper",
            "x0": step,
            "x1": step,
            "y0": 0,
            "y1": 1,
            "line": {"color": colour(plotter.index), "width": 1, "dash": "dash"},
            "opacity": 0.5,
        }
        for plotter in plotters
        for step in sorted({start.step for start in plotter.run.starts} - {0})
    ]
    chart.layout.update(
        showlegend=False,
        hovermode="x unified",
        hoverlabel={"namelength": 40, "bgcolor": "white"},
        font={"family": "system-ui, sans-serif", "size": 11, "color": "#566173"},
        margin={"l": 52, "r": 12, "t": 8, "b": 26},
        xaxis={**grid, "range": steps, "hoverformat": ",", "tickformat": "~s"},
        yaxis={**grid, "hoverformat": ".5~g", "automargin": True},
        shapes=resumes,
    )


def _extremes(chart: Chart, *, only_positive: bool = False) -> tuple[float, float]:
    """Return the lowest and highest finite y value in `chart`, or (1, 1) if there is none."""
    values = np.concatenate([trace["y"] for trace in chart.traces])
    values = values[np.isfinite(values) & ((values > 0) | (not only_positive))]
    return (values.min(), values.max()) if len(values) else (1.0, 1.0)


def _tick_in_powers_of_two(chart: Chart) -> None:
    low, high = (math.log2(max(value, 1)) for value in _extremes(chart))
    powers = range(math.floor(low), math.ceil(high) + 1, math.ceil((high - low + 1) / 6))
    chart.set_y_axis(
        type="log",
        range=[(low - 0.7) * math.log10(2), (high + 0.7) * math.log10(2)],
        tickvals=[2.0**power for power in powers],
        ticktext=[f"2<sup>{power}</sup>" if power else "1" for power in powers],
        hoverformat=",",
    )
