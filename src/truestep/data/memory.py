"""What the training data remembers from one epoch to the next, and how a resume brings it back.

A sampler or a stream is made anew for a resumed run, and must be as the unbroken run's would be.
The states of its generators and its `state_dict` are saved as each epoch begins. If a pass
changes anything else in it, the earlier epochs are read again. Fingerprints show if that failed.
"""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from truestep._support.stateful import SavedState, Stateful
from truestep.data.epochs import Epochs, Record, replay
from truestep.data.snapshot import Snapshot
from truestep.data.states import keeps_own_place, load_generators, states_of, unsavable_in

logger = logging.getLogger("truestep")


class DataMemory(Stateful):
    """Follows the training data through its passes, over all calls of `train`.

    Attributes:
        told: The parts whose `set_epoch` training has called, and its latest epoch.
    """

    def __init__(self) -> None:
        self.record: Record | None = None
        self.told: tuple[list[Any], int] = [], 0
        self._epochs: Epochs | None = None
        self._as_given: Snapshot | None = None
        self._as_pass_began: tuple[Snapshot, int] | None = None
        self._has_moved = False
        self._ready_for: int | None = None
        self._finished_with: Any = None
        self._open: tuple[Any, Any, Any] | None = None
        self._has_warned = self._is_own = False

    def read(self, epochs: Epochs, epoch: int, *, is_resumed: bool) -> Iterator[Any]:
        """The items of that epoch, as the unbroken run has them. `is_resumed`: inside it."""
        record = self._follow(epochs, epoch, is_resumed)
        is_in_step, self._ready_for = self._ready_for == epoch, None
        if is_in_step:
            states = epochs.states()
        else:
            self._catch_up(epochs, record, epoch, check=not is_resumed)
            states = record.states.get(epoch) or states_of(epochs.data, streams=False)
        record.states[epoch] = states
        record.forget_before(epoch - 1)
        self._as_pass_began = (began := epochs.snapshot()), epoch
        unsaved = epochs.snapshot_of_the_unsaved() if epochs.loads_samples else began

        fingerprint = 0
        for place, item in enumerate(epochs.read_from({} if is_in_step else states, epoch)):
            fingerprint = epochs.folded(fingerprint, place, item)
            yield item

        record = self.record or record
        record.changing = record.changing or unsaved.change(epoch) or unsaved.iterator
        if epochs.loads_samples:
            record.changing = record.changing or unsavable_in(epochs.data)
        if not (epochs.loads_samples and keeps_own_place(epochs.data)):
            record.fingerprints[epoch] = fingerprint
        self._note_movement()
        self._as_pass_began, self._ready_for = None, epoch + 1

    def _follow(self, epochs: Epochs, epoch: int, is_resumed: bool) -> Record:
        finished_with, self._finished_with = self._finished_with, None
        is_other = finished_with is not None and finished_with is not epochs.data
        if self.record is None or self.record.first > epoch or (is_other and not is_resumed):
            self.record = Record(first=epoch)
        if self._epochs is None or self._epochs.data is not epochs.data:
            self._as_given, self._has_moved, self._ready_for = epochs.snapshot(), False, None
        self._epochs, self._is_own = epochs, epochs.is_own_share
        return self.record

    def _note_movement(self) -> None:
        if self._as_pass_began and self._epochs and not self._has_moved:
            began, epoch = self._as_pass_began
            self._has_moved = bool(began.change(epoch) or self._epochs.snapshot().iterator)

    def _catch_up(self, epochs: Epochs, record: Record, epoch: int, *, check: bool) -> None:
        """Take the data through as much of the earlier epochs as it remembers."""
        assert self._as_given is not None
        if self._has_moved:
            self._as_given.restore()
        last = epoch - 1
        if last < record.first:
            return
        if not record.changing:
            is_same = epochs.loads_samples or not check or replay(epochs, record, [last])
        elif epochs.loads_samples:
            is_same = self._replay_stream(epochs, record, last)
        else:
            is_same = replay(epochs, record, range(record.first, epoch))
        if not is_same:
            self.warn_of_other_order(last)

    def _replay_stream(self, epochs: Epochs, record: Record, last: int) -> bool:
        logger.warning(
            "Reading earlier epochs of the data again, since a pass changes %s%s. To resume at "
            "once, give it state_dict and load_state_dict.",
            type(epochs.data).__name__,
            record.changing,
        )
        # Often what changes is only scratch, and the last pass alone shows that.
        before = epochs.snapshot()
        if last > record.first and not before.iterator:
            if replay(epochs, record, [last]):
                return True
            before.restore()
        return replay(epochs, record, range(record.first, last + 1))

    def warn_of_other_order(self, epoch: int) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "The data of epoch %d is not what it was before training stopped, so this run "
                "differs from an unbroken one, and may miss or repeat samples. Unless you changed "
                "the data, look for a split or a shuffle without a seed, or for a position that "
                "is kept outside the sampler or stream.",
                epoch + 1,
            )

    @contextlib.contextmanager
    def rewound(self, epochs: Epochs) -> Iterator[int]:
        """Inside, the data is as training first got it. Gives the epoch in which that was."""
        now, record = epochs.snapshot(), self.record or Record(first=0)
        try:
            if self._as_given and self._epochs and self._epochs.data is epochs.data:
                self._as_given.restore()
            load_generators(epochs.data, record.states.get(record.first, {}))
            yield record.first
        finally:
            now.restore()

    def keep_open(self, data: Any, key: Any, reading: Any) -> None:
        """Note a pass that has begun, for a later `train` to go on with."""
        self._open = data, key, reading

    def opened(self, data: Any, key: Any) -> Any:
        """What `keep_open` was last given, if it was for the same data and key."""
        if self._open is None or self._open[0] is not data or self._open[1] != key:
            return None
        self._finished_with = None
        return self._open[2]

    def pause(self) -> None:
        """As `train` ends: let go of the open pass, unless it can't simply be read again."""
        self._note_movement()
        if self._open and not (self._has_moved or isinstance(self._open[0], Iterator)):
            self._open = None

    def finish_with(self, data: Any) -> None:
        """Training on `data` has got as far as was asked. Any other is new, and no copy of it."""
        self._finished_with = data

    def _saved(self) -> dict[str, Any]:
        epochs, record = self._epochs, self.record
        if record and epochs and self._ready_for is not None:
            record.states[self._ready_for] = epochs.states()
        return vars(record.copy()) if record else {}

    def shared_state(self) -> dict[str, Any]:
        record = {} if self._is_own else self._saved()
        return {"data": {"record": record}}

    def rank_state(self) -> dict[str, Any]:
        return {"own_data": self._saved()} if self._is_own else {}

    def restore(self, saved: SavedState) -> None:
        fields = saved.entries.get("own_data", saved.entries["data"]["record"])
        self.record = Record(**fields).copy() if fields else None
        self._is_own = "own_data" in saved.entries
        if self.record and "seed" in saved.changed_options:
            self.record.fingerprints.clear()
        self._finished_with, self._has_warned = None, False
