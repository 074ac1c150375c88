"""Formatting a step's explanation, as lines for the terminal or as values for JSON."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

from truestep.explain.replay import Replayed
from truestep.training.explanation.findings import SampleFinding

MOST_LAYERS = 3
TOLERANCE = 0.01
"""The relative difference allowed between replay and log. Thread counts change the rounding."""

STANDS_OUT = 1.5
"""The top sample is named as the cause if its share exceeds this many times the second's."""


def matches_log(replayed: Replayed) -> bool | None:
    """Return whether the replay gave the logged loss and gradient norm, or None if not logged."""
    if (logged := replayed.logged) is None:
        return None
    pairs = (replayed.loss, logged.loss), (replayed.grad_norm, logged.grad_norm)
    return all(
        math.isclose(now, then, rel_tol=0 if replayed.is_reproducible else TOLERANCE)
        or not (math.isfinite(now) or math.isfinite(then))
        for now, then in pairs
    )


def as_values(replayed: Replayed) -> dict[str, Any]:
    """Return the explanation as plain values, for `--json`."""
    found = replayed.explanation
    return {
        "step": found.step,
        "epoch": found.epoch,
        "loss": replayed.loss,
        "grad_norm": replayed.grad_norm,
        "logged": replayed.logged and dataclasses.asdict(replayed.logged),
        "matches_log": matches_log(replayed),
        "from_step": replayed.start,
        "not_finite": found.not_finite,
        "layers": found.layers,
        "samples": [dataclasses.asdict(each) | {"fault": each.fault} for each in found.samples],
    }


def as_lines(replayed: Replayed, top: int) -> Iterator[str]:
    """Yield the explanation as lines of text, with a table of the `top` most suspect samples."""
    found, logged = replayed.explanation, replayed.logged
    outcome = f"was {logged.outcome}" if logged else "is the one after the log's last"
    yield f"Step {found.step}, in epoch {found.epoch}, {outcome}."
    if logged:
        yield f"  loss           {_number(logged.loss)}{_typically(logged.typical_loss)}"
        yield f"  gradient norm  {_number(logged.grad_norm)}{_typically(logged.typical_grad_norm)}"
    yield _comparison(replayed)
    yield ""
    yield _verdict(found.samples)
    yield from _table(found.samples[:top])
    yield ""
    if found.not_finite:
        yield f"The first thing that is not finite is {found.not_finite}."
    elif not math.isfinite(replayed.loss + replayed.grad_norm):
        yield "Without the loss scale and tuning it is finite. `truestep doctor` finds the layer."
    if found.layers:
        yield "Layers, by their share of the squared gradient norm:"
        for label, share in list(found.layers.items())[:MOST_LAYERS]:
            yield f"  {share:4.0%}  {label}"


def _comparison(replayed: Replayed) -> str:
    """Return a sentence on whether the replay matches the log, and if not, the likely reason."""
    origin = f"the checkpoint of step {replayed.start}" if replayed.start else "the start"
    if matches_log(replayed):
        exactly = ", to the last bit" if replayed.is_reproducible else ""
        return f"Run again from {origin}, it gives the same figures{exactly}."
    text = (
        f"Run again from {origin}, its loss is {_number(replayed.loss)} and its gradient norm "
        f"{_number(replayed.grad_norm)}."
    )
    if replayed.logged is None:
        return text
    cause = (
        f"the run had {replayed.ranks} ranks, each with its own dropout and BatchNorm"
        if replayed.ranks > 1 and not replayed.is_reproducible
        else "the settings, the data, the code or the device have changed since"
    )
    return f"{text}\nThat differs from the log, so what follows is only a guide: {cause}."


def _verdict(samples: Sequence[SampleFinding]) -> str:
    """Return the sentence that names the likeliest cause. `samples` has the most suspect first."""
    first, count = samples[0], len(samples)
    broken = sum(not sample.is_finite for sample in samples)
    if broken > max(count / 2, 1):
        return f"{broken} of its {count} samples are not finite, so look for a cause they share:"
    if first.fault:
        return f"Of its {count} samples, {_called(first)} is the likeliest cause: {first.fault}."
    if first.loss is None:
        return f"Its {count} samples can't be run one at a time, so they are in their own order:"
    if count > 1 and first.share > STANDS_OUT * samples[1].share:
        return f"Of its {count} samples, {_called(first)} weighs most: it is hard, or mislabelled."
    return f"None of its {count} samples stands out. These weigh most:"


def _called(sample: SampleFinding) -> str:
    """Return how to refer to a sample: by its name, its index, or its position in the step."""
    if sample.index is None:
        return f"number {sample.position + 1} of the step"
    return _one_line(sample.name) if sample.name else f"index {sample.index}"


def _table(samples: Sequence[SampleFinding]) -> Iterator[str]:
    columns = {
        "index": [f"#{s.position + 1}" if s.index is None else str(s.index) for s in samples],
        "loss": [_number(s.loss) for s in samples],
        "gradient norm": [_number(s.grad_norm) for s in samples],
        "share": [f"{s.share:.0%}" if s.is_finite and s.loss is not None else "" for s in samples],
    }
    widths = [max(map(len, [heading, *cells])) for heading, cells in columns.items()]
    remarks = [": ".join(filter(None, (_one_line(s.name or ""), s.fault))) for s in samples]
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    for cells, remark in zip(rows, ["", *remarks], strict=True):
        yield f"  {'  '.join(map(str.rjust, cells, widths))}  {remark}".rstrip()


def _one_line(name: str) -> str:
    return name.replace("\n", "\\n")


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.4g}" if math.isfinite(value) else "not finite"


def _typically(value: float) -> str:
    return f"  (typically {value:.4g})" if math.isfinite(value) else ""
