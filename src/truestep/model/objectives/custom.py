"""The objectives that users write themselves."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from truestep._support.checks import check_choice, check_function
from truestep.errors import InputError
from truestep.model.objectives.base import (
    UNNAMED,
    BaseObjective,
    Count,
    PassResult,
    Runner,
    TrainingRunner,
    describe,
    read_loss,
)
from truestep.model.objectives.figures import log
from truestep.model.objectives.plain import logits_of


class Objective(BaseObjective):
    """A loss that a function of yours computes from the network and a batch. Pass it as `loss`.

    Args:
        compute: A function `compute(network, batch)` that may call the network, or its parts, as
            often as it likes. It returns a scalar, a `Loss`, or a dict of named scalars, which are
            added up. If the dict has the key "loss", that is the loss and the rest are logged.
        count: How many items a batch's loss is the mean of, which decides its share of a step.
            "auto" reads that from the loss. Otherwise give "samples", "sum" for a loss that is no
            mean, a function of the batch, or a dict with one of these for each named term.
    """

    has_own_terms = True

    def __init__(
        self, compute: Callable[[Any, Any], Any], *, count: Count | Mapping[str, Count] = "auto"
    ) -> None:
        self.compute = check_function("compute", compute, "(network, batch)")
        self.functions = (compute,)
        if isinstance(count, Mapping):
            self.count = {name: _checked(f"count[{name!r}]", c) for name, c in count.items()}
        else:
            self.count = _checked("count", count)

    def training_pass(
        self, runner: TrainingRunner, batch: Any, keep_outputs: bool, reads: bool = False
    ) -> PassResult:
        returned, outputs = runner.call(self.compute, batch, keep_outputs=keep_outputs, reads=reads)
        returned, parts = returned if reads else (returned, None)
        return self.score(runner, (returned, outputs), batch)._replace(parts=parts)

    def forward(self, runner: Runner, batch: Any) -> Any:
        return runner.call(self.compute, batch)

    def score(self, runner: Runner, output: Any, batch: Any) -> PassResult:
        returned, network_outputs = output
        return _read(returned, "compute", network_outputs[-1] if network_outputs else None)

    def prediction(self, output: Any) -> Any:
        _, network_outputs = output
        if len(network_outputs) != 1:
            raise InputError(
                f"compute called the network {len(network_outputs)} times, so it is not clear what "
                "the metrics should score. Pass eval_step=f(network, batch), which returns their "
                "(output, target)."
            )
        return logits_of(network_outputs[0])


class WholeStep(BaseObjective):
    """A loss that compares samples, as InfoNCE does, over the whole step. Pass it as `loss`.

    The update is that of one batch with all the step's samples, but takes the memory of one batch.
    For that, each batch of a rank except its last is encoded twice, with the same random numbers.

    Args:
        encode: A function `encode(network, batch)` that returns a tensor, or a tuple of tensors,
            with a row for each sample.
        loss: A function `loss(network, *rows)` that gets the rows of all batches and ranks, in
            fp32 and in the data's order. It returns a scalar, or a dict of scalars to add up.
    """

    count = "samples"
    has_own_terms = True

    def __init__(self, encode: Callable[[Any, Any], Any], loss: Callable[..., Any]) -> None:
        self.encode = check_function("encode", encode, "(network, batch)")
        self.loss = check_function("WholeStep's loss", loss, "(network, *rows)")
        self.functions = (encode, loss)

    def forward(self, runner: Runner, batch: Any) -> tuple[Tensor, ...]:
        returned, _ = runner.call(self.encode, batch)
        rows = tuple(returned) if isinstance(returned, list | tuple) else (returned,)
        for tensor in rows or [returned]:
            if not (isinstance(tensor, Tensor) and tensor.ndim):
                raise InputError(
                    "encode must return a tensor or a tuple of them, with a row for each sample, "
                    f"got {describe(tensor)}."
                )
        return rows

    def score(self, runner: Runner, output: Any, batch: Any) -> PassResult:
        result = _read(runner.call_uncast(self.loss, *output), "WholeStep's loss", None)
        if result.late_count is not None:
            raise InputError("WholeStep's loss is that of the step, so it needs no truestep.Loss.")
        return result

    def prediction(self, output: Any) -> Any:
        return output[0] if len(output) == 1 else output


def _checked(option: str, count: Any) -> Count:
    if callable(count):
        return count
    if not isinstance(count, str):
        raise TypeError(
            f"{option} must be 'auto', 'samples', 'sum' or a function of the batch, got {count!r}."
        )
    return check_choice(option, count, ("auto", "samples", "sum"))


def _read(returned: Any, source: str, outputs: Any) -> PassResult:
    result = read_loss(returned, source, outputs)
    if isinstance(returned, Mapping) and UNNAMED in returned:
        for name, value in returned.items():
            if name != UNNAMED and (
                isinstance(value, int | float) or describe(value) == "shape ()"
            ):
                log(name, value)
    return result
