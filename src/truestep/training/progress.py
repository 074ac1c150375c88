"""The position of the loop over epochs, as a part of the checkpoint."""

import copy
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from truestep._support.stateful import Change, SavedState, Stateful
from truestep.data.source import Cursor
from truestep.devices.randomness import preserved
from truestep.errors import CheckpointError


@dataclasses.dataclass
class Progress(Stateful):
    """The training loop's position, which checkpoints save.

    It includes the work still due after the last step, since a signal can stop the loop before it.

    Attributes:
        epoch: How many epochs are finished.
        cursor: The position in the current epoch's data. It is empty before the epoch's first step.
        cursor_is_own: Whether each rank has different data, and so a different cursor.
        exhausted: Whether the epoch's last step is done, though its summary is not.
        eval_due: Whether an evaluation has yet to follow the last step.
        scores: The scores of this epoch's latest evaluation.
        step_scores: The step of the latest evaluation, and its scores.
        history: The summary of each finished epoch.
        complete_cursor: For a stream, a function that is called before a save. It adds to `cursor`
            a fingerprint of the next samples, and returns whether the stream has ended.
        evaluates_epochs: Whether an evaluation follows the end of this epoch.
        may_read_ahead: Whether `complete_cursor` may read the next samples early. It may not if an
            `on_step_begin` hook could still change them.
    """

    epoch: int = 0
    cursor: Cursor = dataclasses.field(default_factory=dict)
    cursor_is_own: bool = False
    exhausted: bool = False
    eval_due: bool = False
    scores: dict[str, Any] | None = None
    step_scores: tuple[int, dict[str, Any]] | None = None
    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.complete_cursor: Callable[[bool], bool] | None = None
        self.evaluates_epochs = self.may_read_ahead = True

    def end_epoch(self, summary: dict[str, Any]) -> None:
        self.history.append(summary)
        self.epoch, self.complete_cursor = self.epoch + 1, None
        self.cursor, self.cursor_is_own, self.exhausted, self.scores = {}, False, False, None

    def shared_state(self) -> dict[str, Any]:
        has_ended = False
        if self.complete_cursor is not None and not self.exhausted:
            with preserved():
                has_ended = self.complete_cursor(self.may_read_ahead) and not self.cursor_is_own
        # A finished epoch's summary does not change, so the history, which grows, is not copied.
        rest = dataclasses.asdict(dataclasses.replace(self, history=[]))
        if has_ended:
            rest |= {"exhausted": True, "eval_due": self.eval_due or self.evaluates_epochs}
        return {"progress": rest | {"history": list(self.history)}}

    def rank_state(self) -> dict[str, Any]:
        return {"cursor": self.cursor} if self.cursor_is_own else {}

    def changes(self, saved: SavedState) -> Iterable[Change]:
        then, settings = Progress(**saved.entries["progress"]), saved.entries["settings"]
        changed = saved.changed_options
        if then.cursor and not then.exhausted:
            if "seed" in changed:
                raise CheckpointError(
                    f"it is inside an epoch whose order follows from seed={changed['seed'].then}, "
                    f"and this run has seed={changed['seed'].now}"
                )
            if "data_is_sharded" in changed or (then.cursor_is_own and saved.ranks_changed):
                raise CheckpointError(
                    f"it is inside an epoch with data_is_sharded={then.cursor_is_own} on "
                    f"{settings['world_size']} ranks, whose shares can't be divided anew"
                )
        return ()

    def restore(self, saved: SavedState) -> None:
        self.step_scores = None
        vars(self).update(copy.deepcopy(saved.entries["progress"]), complete_cursor=None)
        self.cursor = copy.deepcopy(saved.entries.get("cursor", self.cursor))
