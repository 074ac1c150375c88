"""The planner's result, and the table that it prints as."""

import dataclasses
import textwrap
from collections.abc import Sequence

from truestep.planning.estimates import Estimate


@dataclasses.dataclass(frozen=True, repr=False)
class ParallelPlan(Estimate):
    """The layout that `plan_parallelism` has chosen, with all the attributes of an `Estimate`.

    Pass `strategy=plan.strategy, **plan.options` to `create_trainer`, and give the loader
    `plan.batch_size`. Printing a plan shows a table of the layouts, and the reasons for the choice.

    Attributes:
        samples: The number of samples in a step, over all ranks: `samples_per_step`, or else the
            given batch on every rank, times any accumulation. Every layout keeps this number.
        weighed: An `Estimate` for each layout that was compared, the chosen layout among them.
        room: The bytes that a rank may use, which is its memory less the headroom.
        reasons: Sentences on why this layout was chosen, and on what was assumed.
    """

    samples: int
    weighed: list[Estimate]
    room: int
    reasons: list[str]

    def __repr__(self) -> str:
        return report(self.weighed, self.room, self, self.reasons)


def report(
    weighed: Sequence[Estimate], room: int, chosen: Estimate | None, reasons: Sequence[str]
) -> str:
    """Return a text table of the compared layouts `weighed`, followed by the sentences `reasons`.

    Each grouping of the ranks gets one row: the `chosen` layout if it has that grouping, else its
    cheapest layout that fits in `room` bytes, else the one that needs the least memory.
    """

    def preference(each: Estimate) -> tuple[bool, int, float]:
        is_chosen = chosen is not None and each.layout == chosen.layout
        return not is_chosen, max(each.bytes_per_rank, room), each.cost

    ranked = sorted(weighed, key=preference)
    shown = {each.layout.division: each for each in reversed(ranked)}.values()
    rows: list[tuple[str, ...]] = [
        ("Strategy", "Recompute", "Batches", "State", "Peak", "Sent", "Cost", "")
    ]
    for each in sorted(shown, key=preference):
        layout = each.layout
        verdict = "fits" if each.bytes_per_rank <= room else "too large"
        rows.append(
            (
                str(layout.division),
                "yes" if layout.recomputes else "no",
                f"{layout.passes} x {layout.batch_size}",
                *map(in_units, (each.state_bytes, each.bytes_per_rank, each.traffic_bytes)),
                f"{each.cost / ranked[0].cost:.2f}",
                "chosen" if chosen is not None and each is ranked[0] else verdict,
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(
            f"{cell:{side}{width}}"
            for cell, side, width in zip(row, "<<>>>>><", widths, strict=True)
        ).rstrip()
        for row in rows
    ]
    sentences = (textwrap.fill(f"- {reason}", 96, subsequent_indent="  ") for reason in reasons)
    return "\n".join([*lines, "", *sentences])


def in_units(nbytes: float) -> str:
    """Return a number of bytes as text with a decimal unit, such as "1.25 GB"."""
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= 0.9995 * size:
            return f"{nbytes / size:.3g} {unit}"
    return f"{nbytes:.0f} B"
