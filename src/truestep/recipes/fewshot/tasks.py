"""Few-shot tasks drawn from a split, and the accuracy over them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.data import Dataset

from truestep.errors import InputError
from truestep.recipes.fewshot.leo import Adapted
from truestep.recipes.fewshot.sources import Split


def check_enough(split: Split, ways: int, shots: int, queries: int) -> None:
    """Raise `InputError` unless `split` has enough classes, and examples of each, for a task."""
    if len(split.classes) < ways:
        raise InputError(
            f"{split.origin} has {len(split.classes)} classes, but a task needs ways={ways}. "
            "Add classes, or lower ways."
        )
    if small := [name for name, rows in split.classes.items() if len(rows) < shots + queries]:
        more = f" {len(small) - 1} more classes have too few." if len(small) > 1 else ""
        raise InputError(
            f"{split.origin}: the class {small[0]!r} has {len(split.classes[small[0]])} examples, "
            f"but a task needs {shots + queries} (shots={shots} and queries={queries}).{more} "
            "Add examples, or lower queries."
        )


class Tasks(Dataset[tuple[Tensor, Tensor, Tensor]]):
    """A dataset of `count` random few-shot tasks, drawn from each class's (n, D) vectors.

    An item is the support set (ways, shots, D), the queries (ways x queries, D) and the queries'
    labels. A task is drawn when it is indexed. The trainer seeds each draw by the sample's
    position, and in training also by the epoch, so every evaluation sees the same tasks and every
    epoch sees new tasks.
    """

    def __init__(
        self, classes: Sequence[Tensor], count: int, ways: int, shots: int, queries: int
    ) -> None:
        self.classes = classes
        self.count = count
        self.ways, self.shots, self.queries = ways, shots, queries

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor, Tensor]:
        chosen = [self.classes[i] for i in torch.randperm(len(self.classes))[: self.ways].tolist()]
        needed = self.shots + self.queries
        vectors = torch.stack(
            [examples[torch.randperm(len(examples))[:needed]] for examples in chosen]
        )
        labels = torch.arange(self.ways).repeat_interleave(self.queries)
        return vectors[:, : self.shots], vectors[:, self.shots :].flatten(0, 1), labels


class TaskAccuracy:
    """A metric of mean accuracy per task, with the half-width of its 95% confidence interval.

    It scores LEO after adaptation, LEO before adaptation, and the nearest-centroid baseline.
    """

    NAMES = ("accuracy", "unadapted_accuracy", "centroid_accuracy")

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._tasks: list[Tensor] = []

    def update(self, output: Adapted, target: Tensor) -> None:
        logits = torch.stack(
            [output.adapted_logits, output.unadapted_logits, output.centroid_logits]
        )
        self._tasks.append((logits.argmax(dim=-1) == target).float().mean(dim=-1))

    def compute(self) -> dict[str, float]:
        scores = {}
        for name, tasks in zip(self.NAMES, torch.cat(self._tasks, 1).cpu().double(), strict=True):
            scores[name] = tasks.mean().item()
            scores[f"{name}_ci95"] = 1.96 * tasks.std().item() / math.sqrt(len(tasks))
        return scores
