"""What becomes of a step that raises or is interrupted."""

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
    """What a step leaves: its `Figures` and then its terms in one tensor, and the last outputs."""

    figures: Tensor
    names: TermNames
    outputs: Any


class StepGuard(Stateful):
    """Surrounds each step and its hooks, so that an exception never leaves a part of a step.

    Up to a phase's first write, an exception undoes the phase. From then on the step is completed,
    and the exception is raised as the guard is left. Ctrl-C waits for that too, but in the passes.

    Attributes:
        finished: By place, the phases of this step that are done. If a later one raises they
            stay, and the step goes on after them when it is next asked for.
        is_partial: Whether a phase has written some of its changes and not all. If an exception
            leaves it so, the trainer neither steps nor saves until a state is loaded.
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
        """Surrounds the passes, in which Ctrl-C need not wait."""
        self.is_partial = False  # A capture of the step makes no write, though it seems to.
        return _Interruptible(self._interrupt)

    def write(self, writes: Sequence[Write]) -> None:
        """Make all these writes, or raise after none. One that fails later gets a second try."""
        made: list[Any] = []
        try:
            self.is_partial = True
            # All in C, so that no signal's handler can raise between a kernel and the note of it.
            made.extend(map(operator.call, writes))
        except BaseException as error:
            if not made:
                self.is_partial = False
                raise
            if self._ranks.size > 1:  # A write may hold a collective, which others have left.
                raise
            made.extend(map(operator.call, writes[len(made) :]))
            self._held = self._held or error

    def end_phase(self, place: int, output: StepOutput) -> None:
        self.finished[place], self.is_partial = output, False

    def begin_hooks(self) -> None:
        """The step is complete and counted, so a second Ctrl-C need no longer wait."""
        self._interrupt.max_delayed_presses = 1

    @contextlib.contextmanager
    def holding_errors(self) -> Iterator[None]:
        """An exception ends this block, but is raised only once the step is complete."""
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
        phases = {place: [out.figures.tolist(), *out.names] for place, out in self.finished.items()}
        return {"finished_phases": phases} if phases else {}

    def restore(self, saved: SavedState) -> None:
        self.is_partial, self._cause, device = False, "", self._ranks.device
        self.finished = {
            place: StepOutput(
                torch.tensor(figures, dtype=device.widest, device=device.location),
                TermNames(*names),
                None,
            )
            for place, (figures, *names) in saved.entries.get("finished_phases", {}).items()
        }


class _Interruptible(NamedTuple):
    interrupt: DelayedInterrupt

    def __enter__(self) -> None:
        self.interrupt.is_delaying, self.interrupt.max_delayed_presses = False, 1

    def __exit__(self, *error: Any) -> None:
        self.interrupt.is_delaying, self.interrupt.max_delayed_presses = True, 2
