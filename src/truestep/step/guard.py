"""Keeping a step all-or-nothing when it raises or is interrupted."""

import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truestep._support.interrupts import DelayedInterrupt
from truestep._support.stateful import SavedState, Stateful, Write
from truestep.errors import CheckpointError
from truestep.parallel.ranks import Ranks
from truestep.step.totals import TermNames


class StepOutput(NamedTuple):
    """What a `Step` returns, without having waited for the device.

    The tensor `figures` stacks the fields of `Figures`, such as the loss and the gradient norm, and
    then the terms in `names`. `outputs` are the network's for the last batch.
    """

    figures: Tensor
    names: TermNames
    outputs: Any


class StepGuard(Stateful):
    """A context around each step and its hooks, which keeps an exception from leaving half a step.

    An update is a list of writes: to the weights, the EMA, the loss scale and so on. An exception
    before the first write undoes the work. After that write the step is completed, and the
    exception is raised when the context is left. Ctrl-C is delayed in the same way, except during
    forward and backward, where it acts at once.

    A step with several phases (objectives with their own optimizers) has an update for each.

    Attributes:
        finished: By index, the outputs of this step's phases that are done. If a later phase
            raises they are kept, and the next call of the step continues after them.
        is_partial: Whether a phase has made some of its writes but not all. If an exception leaves
            it so, the trainer refuses to step or save until a state is loaded.
    """

    def __init__(self, ranks: Ranks) -> None:
        self.finished: dict[int, StepOutput] = {}
        self.is_partial = False
        self._ranks, self._depth, self._cause = ranks, 0, ""
        self._held: BaseException | None = None

    def __enter__(self) -> None:
        if not self._depth:
            if self._cause:
                raise RuntimeError(f"The trainer can't go on. {self._explanation()}")
            self._interrupt = DelayedInterrupt().__enter__()
        self._depth += 1

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._depth -= 1
        if error is not None and self.is_partial and not self._cause:
            self._cause = repr(error)
            error.add_note(self._explanation())
        if not self._depth:
            held, self._held = self._held, None
            self._interrupt.__exit__()
            if held is not None and error is None:
                raise held

    def interruptible(self) -> "_Interruptible":
        """Return a context for forward and backward, inside which Ctrl-C acts at once."""
        self.is_partial = False  # Capturing a CUDA graph sets this without making any write.
        return _Interruptible(self._interrupt)

    def write(self, writes: Sequence[Write]) -> None:
        """Call each of `writes`, the functions that together apply a step's update.

        If the first raises, nothing has changed and the error propagates. If a later one raises, a
        single process tries it again and makes the rest, and the error is raised when the guard is
        left. With several ranks it propagates at once.
        """
        made: list[Any] = []
        try:
            self.is_partial = True
            # All in C, so that no signal's handler can raise between a write and its record.
            made.extend(map(operator.call, writes))
        except BaseException as error:
            if not made:
                self.is_partial = False
                raise
            if self._ranks.size > 1:  # The other ranks would not repeat a write's collective.
                raise
            made.extend(map(operator.call, writes[len(made) :]))
            self._held = self._held or error

    def end_phase(self, index: int, output: StepOutput) -> None:
        self.finished[index], self.is_partial = output, False

    def begin_hooks(self) -> None:
        """Let a second Ctrl-C act at once, since the step is complete and only its hooks remain."""
        self._interrupt.max_delayed_presses = 1

    @contextlib.contextmanager
    def holding_errors(self) -> Iterator[None]:
        """Catch an exception in the block, and raise it once the step is complete."""
        try:
            yield
        except BaseException as error:
            self._held = self._held or error

    def _explanation(self) -> str:
        return (
            f"An update was cut short by {self._cause}, and could be neither undone nor completed. "
            "Resume from a checkpoint with a new trainer, or call trainer.load_state_dict."
        )

    def shared_state(self) -> dict[str, Any]:
        if self._cause:
            raise CheckpointError(f"The trainer's state can't be saved. {self._explanation()}")
        phases = {index: [out.figures.tolist(), *out.names] for index, out in self.finished.items()}
        return {"finished_phases": phases} if phases else {}

    def restore(self, saved: SavedState) -> None:
        self.is_partial, self._cause, device = False, "", self._ranks.device
        self.finished = {
            index: StepOutput(
                torch.tensor(figures, dtype=device.widest, device=device.location),
                TermNames(*names),
                None,
            )
            for index, (figures, *names) in saved.entries.get("finished_phases", {}).items()
        }


class _Interruptible(NamedTuple):
    interrupt: DelayedInterrupt

    def __enter__(self) -> None:
        self.interrupt.is_delaying, self.interrupt.max_delayed_presses = False, 1

    def __exit__(self, *error: Any) -> None:
        self.interrupt.is_delaying, self.interrupt.max_delayed_presses = True, 2
