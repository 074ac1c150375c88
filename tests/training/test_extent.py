"""Items, the length of a run and the share of it that is done, through changes of a step's size."""

import itertools

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import truestep as ts
from support import ranks, tiny
from support.devices import LateDevice
from support.measured_runs import Seen, by_progress, on_ranks, read_loss, with_ignored


class Stream(IterableDataset):
    def __iter__(self):
        return iter(zip(*tiny.samples(22), strict=True))

    def __len__(self):
        return 22


class OwnLoader:
    def __init__(self, size):
        self._batches = list(DataLoader(tiny.dataset(24), size))

    def __iter__(self):
        return iter(self._batches)

    def __len__(self):
        return len(self._batches)


KINDS = {
    "indexed": lambda size: DataLoader(tiny.dataset(22), size, shuffle=True),
    "batch sampler": lambda size: DataLoader(
        tiny.dataset(22), batch_sampler=[b.tolist() for b in torch.arange(22).split(size)]
    ),
    "stream": lambda size: DataLoader(Stream(), size),
    "list": lambda size: list(DataLoader(tiny.dataset(22), size)),
    "own loader": OwnLoader,
}


def shares_before(amounts, total):
    return [done / total for done in itertools.accumulate([0, *amounts[:-1]])]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("size", "accumulation"), [(2, 1), (4, 2)])
def test_progress_and_the_count_of_steps_follow_a_changed_step(kind, size, accumulation, caplog):
    first, seen = by_progress(), Seen()
    first.train(3, KINDS[kind](4), callbacks=[seen], max_steps=8)
    second, data = by_progress(gradient_accumulation_steps=accumulation), KINDS[kind](size)
    restore = tiny.Calls("on_train_setup", lambda t: t.load_state_dict(first.state_dict()))
    counts = []
    count = tiny.Calls(
        "on_train_begin", lambda t: counts.extend(t.count_steps(n, data) for n in (1, 2, 3))
    )
    history = second.train(3, data, callbacks=[restore, count, seen])

    samples = seen.column("samples")
    assert seen.column("lr") == pytest.approx(shares_before(samples, sum(samples)))
    assert counts == [summary["step"] for summary in history]
    assert seen.total_steps == second.global_step
    assert second.items_seen == sum(samples)
    assert "lr_schedule" not in caplog.text


def test_dropped_samples_are_no_part_of_the_run():
    seen = Seen()
    by_progress().train(2, DataLoader(tiny.dataset(11), 4, drop_last=True), callbacks=[seen])
    assert seen.column("lr") == [0, 0.25, 0.5, 0.75]


@pytest.mark.parametrize("sink", [False, pytest.param(True, marks=pytest.mark.cuda)])
def test_progress_under_max_steps_counts_skipped_steps(sink, replays):
    data, seen = tiny.batches(8), Seen()
    data[5] = tiny.poisoned(data[5])
    trainer = by_progress(device="cuda" if sink else "cpu", sink=sink)
    trainer.train(None, data, callbacks=[seen], max_steps=16)
    assert seen.column("lr") == [step / 16 for step in range(16)]
    assert sum(seen.column("skipped")) == 2
    assert bool(replays) == sink


@pytest.mark.parametrize("loss", [None, read_loss()], ids=["known", "read"])
def test_a_run_ends_with_the_step_that_reaches_max_items(loss, tmp_path):
    data, seen = with_ignored(4), Seen()
    for max_steps in (3, None, None):
        trainer = by_progress(loss=loss, device=LateDevice())
        callbacks = [seen, ts.Checkpoint(tmp_path)]
        trainer.train(None, data, callbacks=callbacks, max_steps=max_steps, max_items=4e1)
    assert seen.column("items") == [8, 7, 6, 8, 8, 7]
    assert seen.column("lr") == shares_before(seen.column("items"), 40)
    assert repr(trainer.items_seen) == "44"


@pytest.mark.parametrize(
    ("loss", "limit"), [(None, {"max_items": 80}), (read_loss(), {"max_steps": 12})]
)
def test_counting_items_makes_no_step_wait(loss, limit):
    device, waits = LateDevice(), []
    watch = tiny.Calls("on_step_end", lambda *_: waits.append(device.waits))
    by_progress(loss=loss, device=device).train(None, with_ignored(20), callbacks=[watch], **limit)
    assert waits == [0] * 12


def test_ranks_agree_on_progress_and_items():
    for rates, total_steps, rates_by_items, items in ranks.run(2, on_ranks):
        assert (rates, total_steps) == (shares_before([8, 4, 2] * 2, 28), 6)
        assert (rates_by_items, items) == (shares_before([15, 14, 13], 40), 42)


def test_progress_is_refused_where_the_run_has_no_known_length():
    trainer = by_progress()
    with pytest.raises(ts.InputError, match="needs data with a length"):
        trainer.train(1, iter(tiny.batches(2)))
    trainer.train(None, iter(tiny.batches(2)), max_steps=1)
    with pytest.raises(ts.InputError, match="needs the length of the run"):
        trainer.step(tiny.samples(4))
    with pytest.raises(ts.InputError, match="must be a function of the share"):
        by_progress(lr_schedule=[0.1, 0.01])
    optimizer = trainer.optimizers[0]
    with pytest.raises(ts.InputError, match="got a StepLR"):
        trainer.set_lr_schedule(torch.optim.lr_scheduler.StepLR(optimizer, 1))
    assert trainer.global_step == 1


def test_lengths_may_be_shares_of_the_run():
    s = ts.schedules
    for schedule, rates in [
        (s.warmup(s.polynomial(1, 0.5), 0.5), [0, 0.5, 1, 0.5]),
        (s.ramp(s.multi_step(1, [0.75]), 0.5), [0, 0.5, 1, 0.1]),
    ]:
        by_progress(lr_schedule=schedule).train(1, tiny.batches(4), callbacks=[seen := Seen()])
        assert seen.column("lr") == pytest.approx(rates)


def test_a_run_that_ends_with_many_steps_at_a_rate_of_0_is_warned_of_once(recwarn):
    for schedule in ([0] * 11 + [0.1], [0.1] * 9 + [0], ts.schedules.wsd(0.1, 1, 0.02, 0.2)):
        assert not recwarn
        tiny.trainer_for(tiny.mlp(), lr_schedule=schedule).train(1, tiny.batches(12))
    (warning,) = recwarn
    assert "from update 0" in str(warning.message) and "'progress'" in str(warning.message)
