"""What `load_weights` did with each tensor."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from truestep.interop.faults import printable

Shape = tuple[int, ...]


@dataclass
class WeightReport:
    """What `load_weights` did with each tensor of a file and of the network.

    `str(report)` gives a summary with a few names of each kind; the fields have them all.
    """

    path: Path | str
    format: str
    matched: list[str] = field(default_factory=list)
    """The network's tensors that were loaded."""
    renamed: dict[str, str] = field(default_factory=dict)
    """The file's name to the network's, where they differ."""
    reshaped: dict[str, str] = field(default_factory=dict)
    """The network's name to what was done: transposed, joined, reshaped or set to zero."""
    left_out: dict[str, str] = field(default_factory=dict)
    """The file's entries that are not weights to load, each with the reason."""
    mismatched: dict[str, tuple[Shape, Shape]] = field(default_factory=dict)
    """The network's name to the file's shape and the network's. These were not loaded."""
    missing: list[str] = field(default_factory=list)
    """The network's tensors that the file lacks."""
    unexpected: list[str] = field(default_factory=list)
    """The file's weights that the network lacks."""
    frozen: list[str] = field(default_factory=list)
    """The network's frozen weights, which a `trainable_only` checkpoint does not hold."""
    stem_pool: str | None = None
    """The max-pool that was given MindSpore's padding, without which the weights score worse."""

    def problems(self) -> list[str]:
        """A line for each way in which the file and the network disagree."""
        shapes = [
            f"{name} is {list(theirs)} in the file and {list(ours)} in the network"
            for name, (theirs, ours) in self.mismatched.items()
        ]
        return [
            *_line("of another shape, not loaded", shapes),
            *_line("missing from the file", self.missing),
            *_line("not in the network", self.unexpected),
        ]

    def __str__(self) -> str:
        by_reason = defaultdict(list)
        for name, reason in self.left_out.items():
            by_reason[reason].append(name)
        lines = [
            f"Matched {len(self.matched)} tensors from {self.path} ({self.format}).",
            *_line("renamed", (f"{old} -> {new}" for old, new in self.renamed.items())),
            *_line("reshaped", (f"{name} ({how})" for name, how in self.reshaped.items())),
            *(
                line
                for why, names in by_reason.items()
                for line in _line(f"left out, {why}", names)
            ),
            *_line("frozen, kept as they are", self.frozen),
            *self.problems(),
        ]
        if self.stem_pool:
            lines.append(
                f"  {self.stem_pool} now pads as MindSpore does. Wherever these weights are used, "
                "it must be MaxPool2d(3, 2, padding=0, ceil_mode=True)."
            )
        return "\n".join(lines)


def _line(title: str, items: Iterable[str], shown: int = 4) -> list[str]:
    names = list(items)
    listed = ", ".join(printable(name[:200]) for name in names[:shown])
    more = f" and {len(names) - shown} more" if len(names) > shown else ""
    return [f"  {len(names)} {title}: {listed}{more}"] if names else []
