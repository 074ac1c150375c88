"""The state that the training data carries between epochs, and how a resume restores it.

A resumed run builds its sampler or stream anew, and that must reach the state that it would have in
an uninterrupted run. The states of its generators and its `state_dict` are saved as each epoch
begins. If reading an epoch changes anything else in it, the earlier epochs are read again.
Fingerprints show if that failed.
"""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from truestep._support.stateful import SavedState, Stateful
from truestep.data.epochs import DataRecord, EpochReader, replay
from truestep.data.identity import DataIdentity, Difference
from truestep.data.snapshot import DataSnapshot
from truestep.data.states import is_stateful_stream, load_generators, states_of, unsavable_in
from truestep.errors import CheckpointError

logger = logging.getLogger("truestep")


class DataMemory(Stateful):
    """The tracker that saves the training sampler's or stream's state, and restores it on resume.

    One instance lasts over all epochs and all calls of `train`.

    Args:
        allows_changes: Whether to warn, rather than raise, if a resumed run's training data is
            another split of its dataset.

    Attributes:
        record: What a checkpoint holds about the data, or None before the first epoch.
        last_set_epoch: The objects whose `set_epoch` training calls, and the latest epoch.
    """

    def __init__(self, allows_changes: bool = False) -> None:
        self._allows_changes = allows_changes
        self._unchecked_marks: dict[str, Any] = {}
        self.record: DataRecord | None = None
        self.last_set_epoch: tuple[list[Any], int] = [], 0
        self._reader: EpochReader | None = None
        self._as_given: DataSnapshot | None = None
        self._as_pass_began: tuple[DataSnapshot, int] | None = None
        self._has_moved = False
        self._ready_for: int | None = None
        self._finished_with: Any = None
        self._open: tuple[Any, Any, Any] | None = None
        self._has_warned = self._is_presharded = False

    def read(self, reader: EpochReader, epoch: int, *, is_resumed: bool) -> Iterator[Any]:
        """Yield the items of `epoch` as an uninterrupted run gets them, recording the state.

        Args:
            is_resumed: Whether training resumes in the middle of this epoch.
        """
        record = self._follow(reader, epoch, is_resumed)
        is_in_step, self._ready_for = self._ready_for == epoch, None
        if is_in_step:
            states = reader.states()
        else:
            self._catch_up(reader, record, epoch, check=not is_resumed)
            states = record.states.get(epoch) or states_of(reader.data, streams=False)
        record.states[epoch] = states
        record.forget_before(epoch - 1)
        self._as_pass_began = (began := reader.snapshot()), epoch
        unsaved = reader.snapshot_without_streams() if reader.loads_samples else began

        fingerprint = 0
        for place, item in enumerate(reader.read_from({} if is_in_step else states, epoch)):
            fingerprint = reader.next_fingerprint(fingerprint, place, item)
            yield item

        record = self.record or record
        record.changing = record.changing or unsaved.change(epoch) or unsaved.iterator
        if reader.loads_samples:
            record.changing = record.changing or unsavable_in(reader.data)
        if not (reader.loads_samples and is_stateful_stream(reader.data)):
            record.fingerprints[epoch] = fingerprint
        self._note_movement()
        self._as_pass_began, self._ready_for = None, epoch + 1

    def _follow(self, reader: EpochReader, epoch: int, is_resumed: bool) -> DataRecord:
        """Make `reader` the tracked data, and return the `DataRecord` to use for `epoch`.

        A new record is started at the first epoch, or if `train` was given new data at the start of
        an epoch. After a restore, the data is first checked against the checkpoint's fingerprints.
        """
        finished_with, self._finished_with = self._finished_with, None
        is_other = finished_with is not None and finished_with is not reader.data
        if not is_other and reader.is_presharded == self._is_presharded:
            self._check_identity(reader.identity, epoch)
        self._unchecked_marks = {}
        if self.record is None or self.record.first > epoch or (is_other and not is_resumed):
            self.record = DataRecord(first=epoch)
        if self._reader is None or self._reader.data is not reader.data:
            self._as_given, self._has_moved, self._ready_for = reader.snapshot(), False, None
        self._reader, self._is_presharded = reader, reader.is_presharded
        self.record.marks = reader.identity.marks
        return self.record

    def _check_identity(self, identity: DataIdentity, epoch: int) -> None:
        """Compare the data with the restored checkpoint's fingerprints of it.

        Another train/validation split raises `CheckpointError`, unless changes are allowed. Any
        other difference gives a warning.
        """
        difference = identity.difference_from(self._unchecked_marks)
        if difference is Difference.SPLIT and not self._allows_changes:
            raise CheckpointError(
                "The training data is another part of its dataset than before training stopped, so "
                "going on would mix validation samples into training. Split as at the first start: "
                "give random_split a seeded generator, and sort any list of files. To go on with "
                "this data, set allow_changed_data=True, an option of create_trainer."
            )
        if difference:
            self.warn_of_other_order(epoch)

    def _note_movement(self) -> None:
        """Set `_has_moved` if this epoch's reading has changed the sampler's or stream's state.

        Data that holds an iterator counts as changed, since its position can't be compared.
        """
        if self._as_pass_began and self._reader and not self._has_moved:
            began, epoch = self._as_pass_began
            self._has_moved = bool(began.change(epoch) or self._reader.snapshot().iterator)

    def _catch_up(
        self, reader: EpochReader, record: DataRecord, epoch: int, *, check: bool
    ) -> None:
        """Bring the data to its state at the start of `epoch`, rereading earlier epochs if needed.

        With `check`, a sampler's previous epoch is read anyway, to compare its fingerprint.
        """
        assert self._as_given is not None
        if self._has_moved:
            self._as_given.restore()
        last = epoch - 1
        if last < record.first:
            return
        if not record.changing:
            is_same = reader.loads_samples or not check or replay(reader, record, [last])
        elif reader.loads_samples:
            is_same = self._replay_stream(reader, record, last)
        else:
            is_same = replay(reader, record, range(record.first, epoch))
        if not is_same:
            self.warn_of_other_order(last)

    def _replay_stream(self, reader: EpochReader, record: DataRecord, last: int) -> bool:
        """Reread a stream's epochs up to `last`, and return whether their fingerprints matched."""
        logger.warning(
            "Reading earlier epochs of the data again, since a pass changes %s%s. To resume at "
            "once, give it state_dict and load_state_dict.",
            type(reader.data).__name__,
            record.changing,
        )
        # Often only a temporary value changes. Then the last epoch alone matches its fingerprint.
        before = reader.snapshot()
        if last > record.first and not before.iterator:
            if replay(reader, record, [last]):
                return True
            before.restore()
        return replay(reader, record, range(record.first, last + 1))

    def warn_of_other_order(self, epoch: int) -> None:
        """Warn, once, that the data of `epoch` differs from what it was before the resume."""
        self._warn_once(
            f"The data of epoch {epoch + 1} is not what it was before training stopped, so this "
            "run differs from an unbroken one, and may miss or repeat samples. Unless you changed "
            "the data, look for a shuffle without a seed, a list of files that is not sorted, or a "
            "position that is kept outside the sampler or stream."
        )

    def warn_of_other_batches(self, epoch: int) -> None:
        """Warn, once, that a batch sampler groups the samples of a resumed `epoch` differently."""
        self._warn_once(
            "Changed since the checkpoint, and applied: the batch sampler gives other batches. "
            f"Epoch {epoch + 1} goes on with the samples that it has not had yet. Unless you "
            "changed the size of a batch, look for a shuffle without a seed."
        )

    def warn_of_changed_stream(self, stream: Any) -> None:
        """Warn, once, that a resumed stream gives other samples after its saved `state_dict`."""
        self._warn_once(
            f"Changed since the checkpoint, and applied: {type(stream).__name__} gives other "
            "samples, from its saved state_dict on. Unless you changed the stream, look for a "
            "shuffle without a seed."
        )

    def _warn_once(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning("%s", message)

    @contextlib.contextmanager
    def rewound(self, reader: EpochReader) -> Iterator[int]:
        """Reset the data to its state when training on it began, and restore it on exit.

        Yields the number of the epoch in which that training began.
        """
        now, record = reader.snapshot(), self.record or DataRecord(first=0)
        try:
            if self._as_given and self._reader and self._reader.data is reader.data:
                self._as_given.restore()
            load_generators(reader.data, record.states.get(record.first, {}))
            yield record.first
        finally:
            now.restore()

    def keep_open(self, data: Any, key: Any, reading: Any) -> None:
        """Keep `reading`, an epoch in progress, so that a later `train` call can continue it."""
        self._open = data, key, reading

    def opened(self, data: Any, key: Any) -> Any:
        """Return what `keep_open` last kept if it was for this data and key, or else None."""
        if self._open is None or self._open[0] is not data or self._open[1] != key:
            return None
        self._finished_with = None
        return self._open[2]

    def pause(self) -> None:
        """Drop the epoch that `keep_open` kept, as `train` ends, if it can simply be read again.

        It is kept if reading has changed the data's state, or if the data is a one-shot iterator.
        """
        self._note_movement()
        if self._open and not (self._has_moved or isinstance(self._open[0], Iterator)):
            self._open = None

    def finish_with(self, data: Any, identity: DataIdentity) -> None:
        """Record that `train` has completed on `data`, so that the next call can detect new data.

        If the next call gets another object, that is treated as new data, and is not advanced to
        the recorded state. Nothing is recorded if a restored checkpoint has another `identity`: a
        restarted script is then repeating an earlier, finished call, and the checkpoint's record
        belongs to the data of a later call.
        """
        if not self._unchecked_marks or self._unchecked_marks == identity.marks:
            self._finished_with = data

    def _saved(self) -> dict[str, Any]:
        reader, record = self._reader, self.record
        if record and reader and self._ready_for is not None:
            record.states[self._ready_for] = reader.states()
        return vars(record.copy()) if record else {}

    def shared_state(self) -> dict[str, Any]:
        record = {} if self._is_presharded else self._saved()
        return {"data": {"record": record}}

    def rank_state(self) -> dict[str, Any]:
        return {"own_data": self._saved()} if self._is_presharded else {}

    def restore(self, saved: SavedState) -> None:
        fields = saved.entries.get("own_data", saved.entries["data"]["record"])
        self.record = DataRecord(**fields).copy() if fields else None
        self._is_presharded = "own_data" in saved.entries
        self._unchecked_marks = self.record.marks if self.record else {}
        if self.record and "seed" in saved.changed_options:
            self.record.fingerprints.clear()
        self._finished_with, self._has_warned = None, False
