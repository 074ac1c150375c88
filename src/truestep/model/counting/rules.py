"""The ways in which a batch's items can be counted."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from truestep._support.samples import count_samples
from truestep._support.tensors import HostCopy
from truestep._support.tree import items_of
from truestep.errors import InputError
from truestep.model.objectives.alignment import IGNORED_LABEL, is_integer
from truestep.model.objectives.base import BaseObjective, Count, Weight, is_sequence, target_of
from truestep.model.objectives.plain import LossFunction

Path = tuple[Any, ...]

MISSING = float("nan")
"""The count of a batch that lacks the tensor which a rule counts."""

_OTHER_PADDING = (0, 1, -1, 255)
"""Labels that losses are often told to ignore, beside -100."""

_MOST_SEARCHED = 2**18
"""A larger tensor of floats is an input, and not worth searching for NaN at every step."""

_ELEMENTWISE_LOSSES = (
    *(nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss),
    *(nn.BCELoss, nn.BCEWithLogitsLoss),
)


class Rule(NamedTuple):
    """A way to count that can be measured, as plain values that a checkpoint can hold.

    Attributes:
        kind: "samples", as the loader drew them; "rows", as the batch holds them; "sum", for a
            loss that is no mean; or, of the tensor at `path`, its "elements", its "numbers" that
            are not NaN, the sum of its "lengths", its "labels" other than `ignored`, or its
            "later labels", which leave out the first position too.
    """

    kind: str
    path: Path = ()
    ignored: int = IGNORED_LABEL

    @property
    def summed(self) -> bool:
        return self.kind == "sum"

    @property
    def counts_elements(self) -> bool:
        return self.kind == "elements"

    def items_in(self, batch: Any, samples: float) -> Weight:
        if self.kind in ("samples", "sum"):
            return samples
        if self.kind == "rows":
            return count_samples(batch)
        tensor = _at(self.path, batch)
        if not isinstance(tensor, Tensor) or tensor.ndim < 1 + (self.kind == "later labels"):
            return MISSING
        if self.kind == "lengths":
            return tensor.clamp(min=0).sum()
        if self.kind == "elements":
            return tensor.numel()
        if self.kind == "numbers":
            return (~tensor.isnan()).sum()
        return count_other_than(self.ignored, tensor[:, 1:] if "later" in self.kind else tensor)

    def __str__(self) -> str:
        tensor = "batch" + "".join(f"[{key!r}]" for key in self.path)
        labels = f"a mean over the entries of {tensor} other than {self.ignored}"
        return {
            "samples": "a mean over samples",
            "rows": "a mean over the batch's rows",
            "sum": "a sum",
            "elements": f"a mean over the elements of {tensor}",
            "numbers": f"a mean over the entries of {tensor} that are not NaN",
            "lengths": f"a mean over as many items as {tensor} adds up to",
            "labels": labels,
            "later labels": f"{labels}, from the second position on",
        }[self.kind]


SAMPLES, ROWS, SUM = Rule("samples"), Rule("rows"), Rule("sum")


@dataclasses.dataclass(frozen=True, eq=False)
class GivenRule:
    """A function of the batch that counts its items. `option` names it in errors."""

    option: str
    function: Callable[[Any], Weight]
    summed: bool = False
    counts_elements: bool = False

    def items_in(self, batch: Any, samples: float) -> Weight:
        return self.function(batch)


AnyRule = Rule | GivenRule


def count_items(rule: AnyRule, batch: Any, samples: float) -> Weight:
    count = rule.items_in(batch, samples)
    return count if count is MISSING else checked_count(getattr(rule, "option", "count"), count)


def checked_count(option: str, count: Any) -> Weight:
    """`count` as a float, or as a scalar tensor if reading it would make the host wait."""
    if type(count) is int and count >= 0:
        return float(count)
    if isinstance(count, Tensor) and count.numel() == 1:
        if not count.is_cpu:
            return count.detach().reshape(())
        count = count.reshape(()).tolist()
    if isinstance(count, Tensor) or not hasattr(count, "__float__") or not 0 <= count < np.inf:
        raise InputError(f"{option} must give one count of at least 0, got {count!r}.")
    return float(count)


def count_other_than(ignored: int, labels: Tensor) -> Tensor | int:
    if labels.is_cpu and not labels.is_floating_point():
        # NumPy takes a tenth of the time, which shows in a small network's step.
        return int(np.count_nonzero(labels.long().numpy() != ignored))
    return ((labels if labels.is_floating_point() else labels.long()) != ignored).sum()


def declared_rules(
    objective: BaseObjective, loss_weight: Callable[[Any], Weight] | None
) -> dict[str | None, AnyRule]:
    """The rules that need no measuring, by term. The one under None is that of every term."""
    count = objective.count
    if loss_weight is not None:
        if count != "auto":
            raise InputError(
                f"loss_weight contradicts {type(objective).__name__}, which has its own count. "
                "Leave one of them out."
            )
        summed = isinstance(objective, LossFunction) and objective.reduction == "sum"
        return {None: GivenRule("loss_weight", loss_weight, summed)}
    if isinstance(objective, LossFunction):
        known = _rule_of_loss(objective)
        return {None: known} if known else {}
    if isinstance(count, Mapping):
        named = {name: own for name, own in count.items() if own != "auto"}
        return {name: _rule_of(f"count[{name!r}]", own) for name, own in named.items()}
    return {} if count == "auto" else {None: _rule_of("count", count)}


def _rule_of(option: str, count: Count) -> AnyRule:
    return Rule(count) if isinstance(count, str) else GivenRule(option, count)


def _rule_of_loss(objective: LossFunction) -> AnyRule | None:
    """What a loss says that it counts, or what PyTorch documents for it."""
    loss, summed = objective.loss, objective.reduction == "sum"
    forward = getattr(type(loss), "forward", None)
    of_target = getattr(loss, "loss_weight", None)
    if callable(of_target):
        pass
    elif forward in (nn.CrossEntropyLoss.forward, nn.NLLLoss.forward):
        of_target = _ClassTargets(loss)
    elif any(forward is kind.forward for kind in _ELEMENTWISE_LOSSES):
        of_target = Tensor.numel
    else:
        return SUM if summed else None
    return GivenRule(
        "The loss's loss_weight",
        lambda batch: of_target(objective.target_of(batch)),
        summed,
        counts_elements=of_target is Tensor.numel,
    )


class _ClassTargets:
    """Counts what a cross-entropy or NLL module divides by."""

    def __init__(self, loss: Any) -> None:
        self._loss, self._class_weights = loss, HostCopy()

    def __call__(self, target: Tensor) -> Weight:
        loss = self._loss
        if not is_integer(target):
            return target.numel() // target.shape[min(1, target.ndim - 1)]
        if loss.weight is None:
            return count_other_than(loss.ignore_index, target)
        counted = target.long() != loss.ignore_index
        weights = self._class_weights.beside(loss.weight, target)
        return (weights[target.long() * counted] * counted).sum()


def likeliest_rule(batch: Any, causal: bool) -> Rule:
    """The guess that weighs a batch until a rule has been measured, and if none fits."""
    if isinstance(batch, Mapping) and is_integer(batch.get("shift_labels")):
        return Rule("labels", ("shift_labels",))
    target = target_of(batch)
    if not is_integer(target) or not target.ndim:
        return SAMPLES
    path = ("labels" if isinstance(batch, Mapping) else len(batch) - 1,)
    return Rule("later labels" if causal and target.ndim > 1 else "labels", path)


def candidate_rules(objective: BaseObjective, batch: Any, guess: Rule) -> list[Rule]:
    """The rules worth testing on a batch like this one, likeliest first."""
    tensors = dict(_tensors_by_path(batch, (), count_samples(batch)))
    if isinstance(batch, Mapping) and "labels" in batch:
        targets = {path: t for path, t in tensors.items() if "label" in str(path[0])}
    elif isinstance(objective, LossFunction):
        targets = {path: t for path, t in tensors.items() if path[0] == len(batch) - 1}
    else:
        targets = tensors
    rules = [guess, SAMPLES, ROWS]
    for path, tensor in tensors.items():
        if path in targets:
            rules += _rules_of_target(path, tensor)
        elif any(t.shape[:2] == tensor.shape[:2] for t in targets.values()) and _is_mask(tensor):
            rules += _rules_of_labels(path, tensor, 0)
    return list(dict.fromkeys([*rules, SUM]))


def _rules_of_target(path: Path, tensor: Tensor) -> list[Rule]:
    if is_integer(tensor):
        values = (IGNORED_LABEL, *_OTHER_PADDING)
        rules = [rule for value in values for rule in _rules_of_labels(path, tensor, value)]
        return [*rules, Rule("lengths", path)] if tensor.ndim == 1 else rules
    rules = [Rule("elements", path)]
    if tensor.numel() <= _MOST_SEARCHED or tensor.isnan().any():
        rules.append(Rule("numbers", path))
    return rules + (_rules_of_labels(path, tensor, 0) if _is_mask(tensor) else [])


def _rules_of_labels(path: Path, tensor: Tensor, ignored: int) -> list[Rule]:
    kinds = ("labels", "later labels") if tensor.ndim == 2 and tensor.shape[1] > 1 else ("labels",)
    return [Rule(kind, path, ignored) for kind in kinds]


def _is_mask(tensor: Tensor) -> bool:
    return bool(((tensor == 0) | (tensor == 1)).all())


def is_far_fetched(rule: Rule, batch: Any) -> bool:
    """Whether a rule takes a sample's class for padding or a length, which few losses do."""
    unusual = rule.kind == "lengths" or rule.ignored != IGNORED_LABEL
    return unusual and getattr(_at(rule.path, batch), "ndim", 0) == 1


def _at(path: Path, value: Any) -> Any:
    for key in path:
        value = dict(items_of(value) or ()).get(key)
    return value


def _tensors_by_path(value: Any, path: Path, rows: int) -> Iterator[tuple[Path, Tensor]]:
    """Leaves out the lists inside a batch whose entries are a sample each."""
    if isinstance(value, Tensor):
        if value.ndim and not value.is_sparse:
            yield path, value
        return
    is_inner_list = isinstance(value, list | tuple) and (path or not is_sequence(value))
    if is_inner_list and not all(getattr(item, "shape", ())[:1] == (rows,) for item in value):
        return
    for key, item in items_of(value) or ():
        yield from _tensors_by_path(item, (*path, key), rows)
