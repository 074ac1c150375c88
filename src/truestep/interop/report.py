"""The report in which `load_weights` says what it did with each tensor."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from truestep.interop.faults import printable

Shape = tuple[int, ...]


@dataclass
class WeightReport:
    """What `load_weights` did with each tensor of a file and of the network.

    `str(report)` is a summary with a few names of each kind. The fields have all the names.

    Attributes:
        path: The file, folder or URL that was read.
        format: "truestep", "safetensors", "PyTorch", "MindSpore" or "Paddle".
        matched: The network's `state_dict` keys that were loaded.
        renamed: Maps a tensor's name in the file to its key in the network, where the two differ.
        reshaped: Maps a key of the network to what was done to make its tensor fit: it was
            transposed, joined from two halves, reshaped or set to zero.
        left_out: Maps each entry of the file that is not a weight to load, such as optimizer state,
            to the reason.
        mismatched: Maps a key of the network to `(shape in the file, shape in the network)`, where
            the shapes differ. These tensors were not loaded.
        missing: The network's keys that the file lacks.
        unexpected: The file's weights that the network lacks.
        frozen: The network's frozen weights that a `trainable_only` checkpoint does not hold. They
            keep their present values.
        stem_pool: The path of the max-pool layer that was given MindSpore's padding, or None. The
            weights score worse without that padding.
    """

    path: Path | str
    format: str
    matched: list[str] = field(default_factory=list)
    renamed: dict[str, str] = field(default_factory=dict)
    reshaped: dict[str, str] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    mismatched: dict[str, tuple[Shape, Shape]] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    frozen: list[str] = field(default_factory=list)
    stem_pool: str | None = None

    def problems(self) -> list[str]:
        """Return a line of text each for any mismatched, missing and unexpected weights."""
        shapes = [
            f"{name} is {list(in_file)} in the file and {list(in_network)} in the network"
            for name, (in_file, in_network) in self.mismatched.items()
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
    """Return the summary line "3 <title>: a, b, c" in a list, or [] if there are no `items`.

    Only the first `shown` items are named.
    """
    names = list(items)
    listed = ", ".join(printable(name[:200]) for name in names[:shown])
    more = f" and {len(names) - shown} more" if len(names) > shown else ""
    return [f"  {len(names)} {title}: {listed}{more}"] if names else []
